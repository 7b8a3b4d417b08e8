"""Scratch is reserved for the threads that can have work, and not for all that there are."""

import os
import subprocess
import sys

ON_MANY_THREADS = """
import numpy as np
import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.runtime.native.emitter import emit
from minormajor.runtime.native.loader import LoadedProgram
scratch_bytes = lambda program: program.shared_offset - program.scratch_offset

for rows in (1, 3, 20):
    x = np.random.default_rng(rows).standard_normal((rows, 50_000), np.float32)
    executable = mm.compile(mm.trace(lambda x: mm.lax.top_k(x, 25_000)[0], x), "native")
    np.testing.assert_array_equal(executable(x), -np.sort(-x)[:, :25_000])
    print(scratch_bytes(LoadedProgram(emit(program_of(executable.module).plan), {})))
"""


def test_few_rows_take_scratch_for_few_threads():
    settings = os.environ | {"MINORMAJOR_THREADS": "16"}
    printed = subprocess.check_output([sys.executable, "-c", ON_MANY_THREADS], env=settings)
    one, three, twenty = map(int, printed.split())
    assert one > 0
    assert (three, twenty) == (3 * one, 16 * one)
