"""The two instruments of a profile: the CPU's own counter, and a thread that notes which step is running."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np

from ..codegen.launcher import Launcher
from ..llvm.abi import WORD
from ..llvm.cpu import read_clock
from ..llvm.engine import LoadedCode
from ..llvm.writer import FOREVER, Function, Unit, Value
from .linking import load_for_good, python_symbols
from .trips import IS_CALLER

UNMARKED = -1  # in place of a step's number: no sample counts
_PERIOD = 150  # microseconds between samples. To wake takes a few, from a core that the program may want.


class Probes:
    """Writes the code that keeps a record of words. Where threads share a loop's trips, the record `is_shared`."""

    def __init__(self, launcher: Launcher, record: Value, is_shared: bool) -> None:
        self._launcher = launcher
        self._f = launcher.f
        self._record = record
        self._is_shared = is_shared

    def add(self, word: int, amount: Value | int) -> None:
        place = self._record.offset(word * WORD)
        if self._is_shared:
            self._f.atomic("add", place, amount)
        else:
            self._f.store(place, self._f.load(place, "i64") + amount)

    def mark(self, word: int, number: int) -> None:
        with self._on_the_calling_thread():
            self._f.do(f"store volatile i64 {number}, {self._record.offset(word * WORD)}, align 8")

    @contextlib.contextmanager
    def clocking(self, ticks: int, timings: int | None = None) -> Iterator[None]:
        """Adds a block's time to one word, and 1 to another."""
        start = read_clock(self._f)
        yield
        taken = read_clock(self._f) - start
        with self._on_the_calling_thread():
            self.add(ticks, taken)
            if timings is not None:
                self.add(timings, 1)

    @contextlib.contextmanager
    def counting(self, word: int) -> Iterator[Callable[[], None]]:
        """Gives what adds 1. Until the block ends the count is on the stack, where it may become a register."""
        f = self._f
        count = f.on_stack(0)
        yield lambda: f.store(count, f.load(count, "i64") + 1)
        self.add(word, f.load(count, "i64"))

    def _on_the_calling_thread(self) -> contextlib.AbstractContextManager[object]:
        """Its time alone adds up to the call's."""
        return self._f.when(self._launcher.word(IS_CALLER, "i64") > 0) if self._is_shared else contextlib.nullcontext()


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
    f.ret()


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
