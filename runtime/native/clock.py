"""The two instruments of a profile: the CPU's own counter, and a thread that notes which step is running."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator

import numpy as np

from ..llvm.engine import LoadedCode
from ..llvm.writer import FOREVER, Function, Unit, Value
from .linking import load_for_good, python_symbols

UNMARKED = -1  # in place of a step's number: no sample counts
_PERIOD = 150  # microseconds between samples. To wake takes a few, from a core that the program may want.


def read_clock(f: Function) -> Value:
    """Ticks at a steady rate, in some ten nanoseconds. ARM keeps its cycle counter from users, but not its timer."""
    if "neon" not in f.unit.features:
        return f.call("llvm.readcyclecounter", "i64")
    name = "llvm.read_volatile_register.i64"
    f.unit.declarations[name] = f"declare i64 @{name}(metadata)"
    return f.emit("i64", 1, f'call i64 @{name}(metadata !{{!"cntvct_el0"}})', pure=False)


def _define_sample(unit: Unit) -> None:
    """Until the lock is released. Taking a mark clears it, so a program that has lost its core is counted once."""
    f = Function(unit, "sample", {"lock": "ptr", "mark": "ptr", "counts": "ptr"}, flags="")
    lock, mark, counts = f.parameters
    go_on, done = map(f.label, ("go_on", "done"))
    with f.loop(0, FOREVER):
        is_over = f.call("PyThread_acquire_lock_timed", "i32", lock, f.value("i64", _PERIOD), f.value("i32", 0))
        f.branch(is_over.equals(0), go_on, done)
        f.begin(go_on)
        number = f.emit("i64", 1, f"atomicrmw xchg {mark}, i64 {UNMARKED} monotonic", pure=False)
        with f.when(number >= 0):
            count = counts.offset(number, "i64")
            f.store(count, f.load(count, "i64") + 1)
    f.jump(done)
    f.begin(done)
    f.do("ret void")


def _define(unit: Unit) -> None:
    _define_sample(unit)
    f = Function(unit, "ticks", {}, "i64", flags="")
    f.do(f"ret {read_clock(f)}")


@functools.cache
def _code() -> LoadedCode:
    return load_for_good(_define, python_symbols("PyThread_acquire_lock_timed"))


def ticks() -> int:
    return ctypes.PYFUNCTYPE(ctypes.c_int64)(_code().address("ticks"))()


@contextlib.contextmanager
def sampling(mark: np.ndarray, counts: np.ndarray) -> Iterator[None]:
    """Meanwhile, add one to `counts[mark[0]]` at intervals. That needs no GIL, which a brief program keeps."""
    pointer = ctypes.c_void_p
    python = ctypes.pythonapi
    sample = ctypes.CFUNCTYPE(None, pointer, pointer, pointer)(_code().address("sample"))
    lock = pointer(ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", python))())
    python.PyThread_acquire_lock(lock, 1)

    def run() -> None:  # it keeps both arrays alive, even if Ctrl-C cuts the wait below short
        sample(lock, mark.ctypes.data, counts.ctypes.data)

    thread = threading.Thread(target=run, name="minormajor-sampler", daemon=True)
    try:
        thread.start()
        yield
    finally:
        python.PyThread_release_lock(lock)
    thread.join()
    python.PyThread_free_lock(lock)
