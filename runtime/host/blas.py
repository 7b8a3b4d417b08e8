"""The guard that holds BLAS to one thread, for NumPy's products and for native code's calls of LAPACK alike.

OpenBLAS's threads spin long after a call, on the cores that ours need next, and their number changes its sums.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import threadpoolctl

from ...ir.support.platform import at_fork

_CONTROLS = (  # the getter and the setter of a count that is the whole process's
    *(
        (f"{prefix}openblas_get_num_threads{suffix}", f"{prefix}openblas_set_num_threads{suffix}")
        for prefix in ("scipy_", "")
        for suffix in ("", "64_", "_64")
    ),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
)

_lock = threading.RLock()


class Hold(ctypes.Structure):
    """Keeps one library's count of threads at 1, from the first caller that comes inside to the last that leaves."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("lock", "inside", "saved"))

    def __init__(self, read: Any, write: Any) -> None:
        self.read = read
        self.write = write
        self._native: Callable[[int], None] | None = None

    def count(self, change: int) -> None:
        """1 to come inside, and -1 to leave."""
        with _lock:
            if self._native:
                return self._native(change)
            if not self.inside:
                self.saved = self.read()
                self.write(1)
            self.inside += change
            if not self.inside and self.read() == 1:  # or else the user has set it meanwhile
                self.write(self.saved)

    def hand_over(self, address: int) -> None:
        """Native code cannot wait for the GIL. So once it shares this hold, all callers count through its function."""
        with _lock:
            self._native = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(address)

    def forget_other_threads(self) -> None:
        if self.inside:
            self.write(self.saved)
        self.lock = self.inside = 0


_holds: dict[int | None, Hold] = {}  # by the setter's address, since NumPy and SciPy may share a library


def hold_on(library: ctypes.CDLL) -> Hold | None:
    """None if neither it nor what it links has a count of threads that we know."""
    for names in _CONTROLS:
        if all(hasattr(library, name) for name in names):
            fresh = Hold(*(getattr(library, name) for name in names))
            return _holds.setdefault(ctypes.cast(fresh.write, ctypes.c_void_p).value, fresh)
    return None


def loaded_libraries() -> list[Any]:
    """threadpoolctl's controller for each. To look takes milliseconds."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _is_per_thread(library: Any) -> bool:
    """For MKL and OpenMP, that depends on their versions and on threadpoolctl's. So it is tried."""
    if library.internal_api == "openblas" and library.threading_layer != "openmp":
        return False
    before = library.get_num_threads()
    other = threading.Thread(target=library.set_num_threads, args=[1 if before != 1 else 2])
    other.start()
    other.join()
    is_unchanged = library.get_num_threads() == before
    library.set_num_threads(before)
    return is_unchanged


@functools.cache
def _libraries() -> list[tuple[Any, Hold | None]]:
    """Each with its hold, unless every thread has a count of its own."""

    def shared_hold(library: Any) -> Hold:
        return hold_on(library.dynlib) or _holds.setdefault(id(library), _own_hold(library))

    return [(library, None if _is_per_thread(library) else shared_hold(library)) for library in loaded_libraries()]


def _own_hold(library: Any) -> Hold:
    return Hold(library.get_num_threads, library.set_num_threads)


class _SerialBlas(threading.local):
    """The calls of NumPy's BLAS that a thread makes inside stay on that thread."""

    @functools.cached_property
    def _holds(self) -> list[Hold]:
        with _lock:
            return [hold or _own_hold(library) for library, hold in _libraries()]

    def __enter__(self) -> None:
        for hold in self._holds:
            hold.count(1)

    def __exit__(self, *_: object) -> None:
        for hold in self._holds:
            hold.count(-1)


serial_blas = _SerialBlas()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for hold in _holds.values():
        hold.forget_other_threads()


at_fork(after_in_child=_after_fork)
