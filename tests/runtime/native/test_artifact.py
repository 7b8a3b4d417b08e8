"""Native code belongs to no process: two emit the same, and one runs the other's bytes."""

import re
import subprocess
import sys

import numpy as np

import minormajor as mm
from minormajor.ir.module import program_of
from minormajor.runtime.native.artifact import Artifact
from minormajor.runtime.native.emitter import emit
from minormajor.runtime.native.loader import NativeRunner

# It has threads, shared kernels, a constant, a loop, a branch and a sort.
PROGRAM = """
import numpy as np
import minormajor as mm

def f(x):
    def step(i, x):
        y = mm.numpy.tanh(x @ np.tri(300, dtype=np.float32) / 300)
        return mm.lax.cond(i == 1, lambda: mm.numpy.sort(y), lambda: y + y.sum(0))

    return mm.lax.fori_loop(0, 3, step, x)

x = np.random.default_rng(0).random((300, 300), np.float32)
executable = mm.compile(mm.trace(f, x), "native")
"""
WRITE_ITS_BYTES = """
import sys
from minormajor.ir.module import program_of
from minormajor.runtime.native.emitter import emit
sys.stdout.buffer.write(emit(program_of(executable.module).plan).to_bytes())
"""


def test_another_process_emits_the_same_bytes_and_they_run_here():
    theirs = subprocess.check_output([sys.executable, "-c", PROGRAM + WRITE_ITS_BYTES])
    exec(compile(PROGRAM, "<string>", "exec"), ours := {})
    executable = ours["executable"]
    artifact = Artifact.from_bytes(theirs)
    assert artifact.source == executable.source
    assert theirs == emit(program_of(executable.module).plan).to_bytes()
    assert not re.search(r"inttoptr \(|@Py", artifact.source)
    (result,) = NativeRunner(artifact).run(ours["x"])
    np.testing.assert_array_equal(result, executable(ours["x"]))


def test_fusions_that_differ_only_in_constants_share_their_code():
    x = np.arange(600, dtype=np.float32).reshape(6, 100)
    executable = mm.compile(mm.trace(lambda x: [(x[:, i] + i) ** 2 // 3 for i in range(100)], x), "native")
    np.testing.assert_array_equal(executable(x), (x.T + np.arange(100)[:, None]) ** 2 // 3)
    assert executable.source.count("define ") < 12
