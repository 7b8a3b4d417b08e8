"""LLVM never ends the process, whatever becomes of llvmlite's private names, of memory, or of the caller."""

import subprocess
import sys
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest

import minormajor as mm
from minormajor.runtime.llvm import engine

X = np.arange(5, dtype=np.float32)


def test_without_llvmlites_private_names_it_still_compiles(monkeypatch):
    monkeypatch.setattr(engine, "_unlocked_calls", lambda: None)
    assert mm.jit(lambda x: x * 7 - 2, "native")(X).tolist() == (X * 7 - 2).tolist()


def test_llvm_takes_nothing_over_on_the_thread_that_runs_signals_handlers(monkeypatch):
    threads = set()
    for name in ("parse_assembly", "create_mcjit_compiler", "create_context"):
        real = getattr(llvm, name)
        monkeypatch.setattr(llvm, name, lambda *args, real=real: threads.add(threading.current_thread()) or real(*args))
    mm.jit(lambda x: x * 7 - 3, "native")(X)
    assert threads and threading.main_thread() not in threads


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_where_memory_may_not_be_executable_auto_stays_on_numpy_and_native_says_why():
    script = """if True:
        import ctypes, sys, numpy as np, minormajor as mm
        from minormajor.frontend.jit import auto
        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
            sys.exit(77)
        auto._compile_cost = lambda _: 0
        assert mm.jit(lambda x: x + 1)(np.ones(2))[0] == 2
        try:
            mm.jit(lambda x: x + 1, "native")(np.ones(2))
        except mm.Error as error:
            print(error)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this kernel cannot forbid executable memory")
    assert done.returncode == 0 and "may not make memory executable" in done.stdout
