"""Other CPUs and systems than this one, as far as that needs no emulator."""

import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest
from in_native import check_native
from stresses import older_cpu

import minormajor as mm
from minormajor import numpy as mnp
from minormajor.runtime.llvm import engine
from minormajor.runtime.native import emitter

HOST = engine.host_machine()
x86 = pytest.mark.skipif(not HOST.is_x86, reason="the levels are those of x86")


@x86
def test_a_cpu_with_only_a_part_of_avx512_uses_none_of_it(monkeypatch):
    monkeypatch.delenv("MINORMAJOR_CPU", raising=False)
    with older_cpu("avx512f"):
        assert engine.host_machine().vector_bytes <= 32


@x86
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_choice_of_scalars_reads_nothing_past_them(dtype, monkeypatch):
    monkeypatch.setenv("MINORMAJOR_CPU", "avx2")
    monkeypatch.setattr(emitter, "_effort", lambda *_: engine.LEAST_EFFORT)
    check_native(lambda a, b: mnp.where(b != 0, a, b), np.array(2, dtype), np.array(3, dtype))


@x86
def test_each_level_has_its_width_and_adds_no_feature():
    assert [HOST.held_to(level).vector_bytes for level in ("sse4", "avx512")] == [16, 64]
    assert all(HOST.held_to(level).features <= HOST.features for level in ("sse4", "avx2", "avx512"))


@x86
@pytest.mark.parametrize(("level", "forbidden"), [("avx2", ("%zmm", "%k1", "vpternlog")), ("sse4", ("%ymm", "\tv"))])
def test_a_models_name_turns_on_no_instruction(level, forbidden, monkeypatch):
    masked = HOST._replace(model="znver4").held_to(level)  # as in a virtual machine that hides AVX-512
    monkeypatch.setattr(engine, "_detected", lambda: masked)
    monkeypatch.setenv("MINORMAJOR_CPU", level)
    module = mm.trace(lambda x: mnp.where(x > 0, mnp.tanh(x), x).sum(1), np.ones((9, 77), np.float32))
    source = mm.compile(module, "native").source
    assembly = engine._target_machine(masked, 2).emit_assembly(llvm.parse_assembly(source))
    assert "%xmm" in assembly and not any(word in assembly for word in forbidden)


WITHOUT_POSIX = """
import ctypes, os, numpy as np, llvmlite.binding, threadpoolctl, concurrent.futures.thread, logging, random
for name in ("register_at_fork", "sched_getaffinity", "sysconf"):
    vars(os).pop(name, None)
def refuse(*_, **__):
    raise TypeError("argument of type 'NoneType' is not iterable")
ctypes.CDLL = refuse
import minormajor as mm
x = np.ones((900, 900), np.float32)
executable = mm.compile(mm.trace(lambda x: x * 2 + 1, x))
while executable.backend != "native":
    assert executable(x).min() == 3
assert executable(x).min() == 3
"""


@pytest.mark.slow
def test_auto_moves_to_native_without_the_calls_that_windows_lacks():
    subprocess.run([sys.executable, "-c", WITHOUT_POSIX], check=True, timeout=200)
