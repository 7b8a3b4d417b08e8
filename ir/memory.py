"""The runtime's allocator: aligned, counted, and quick to refuse what cannot fit."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque

import numpy as np

from .errors import TooLarge
from .layout import has_layout, unflatten
from .shape import Shape, order_of

ALIGNMENT = 64
PHYSICAL_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 1 << 40
# Fresh pages cost more to touch than most kernels cost to run, so a few large blocks are kept for the next call.
_KEEP_FROM, _KEEP_TOTAL = 1 << 17, 1 << 27


def require_fits(nbytes: int, what: object) -> None:
    if nbytes > PHYSICAL_MEMORY:
        raise TooLarge(f"{what} needs {nbytes:,} bytes, which is too large for a memory of {PHYSICAL_MEMORY:,}")


class Allocator:
    def __init__(self) -> None:
        self._reset_lock()
        self._live = self._peak = 0
        self._spare: list[np.ndarray] = []
        self._released: deque[np.ndarray] = deque()  # a finalizer may run anywhere, so it takes no lock

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()

    def allocate(self, nbytes: int) -> np.ndarray:
        """Uninitialized bytes. They count as live until the last view of them dies."""
        require_fits(nbytes, "a buffer")
        with self._lock:
            self._collect()
            at = next((i for i, block in enumerate(self._spare) if block.size == nbytes), None)
            block = _aligned(nbytes) if at is None else self._spare.pop(at)
            self._live += nbytes
            self._peak = max(self._peak, self._live)
        handle = np.frombuffer(block.data, np.uint8) if nbytes else block[:]  # views name this as their base
        weakref.finalize(handle, self._release, block).atexit = False
        return handle

    def _release(self, block: np.ndarray) -> None:
        if _KEEP_FROM <= block.size <= _KEEP_TOTAL and len(self._released) < 16:
            self._released.append(block)
        else:
            self._released.append(np.broadcast_to(np.uint8(0), block.shape))  # its size alone

    def _collect(self) -> None:
        while self._released:
            block = self._released.popleft()
            self._live -= block.size
            if block.flags.writeable:
                self._spare.append(block)
        while sum(block.size for block in self._spare) > _KEEP_TOTAL or len(self._spare) > 32:
            del self._spare[0]

    def usage(self, reset_peak: bool = False) -> tuple[int, int]:
        """Live bytes, and the most that were live since the peak was last reset."""
        with self._lock:
            self._collect()
            usage = self._live, self._peak
            if reset_peak:
                self._peak = self._live
        return usage


def _aligned(nbytes: int) -> np.ndarray:
    try:
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    except MemoryError:
        raise TooLarge(f"there is not enough memory for {nbytes:,} bytes") from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start:][:nbytes]


ALLOCATOR = Allocator()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ALLOCATOR._reset_lock)


def empty(shape: Shape) -> np.ndarray:
    """An uninitialized array with the strides that its layout says."""
    if shape.dtype.hasobject:
        require_fits(shape.nbytes, shape)
        return unflatten(np.empty(shape.size, shape.dtype), shape.dims, order_of(shape))
    return unflatten(ALLOCATOR.allocate(shape.nbytes).view(shape.dtype), shape.dims, order_of(shape))


def is_ready(array: np.ndarray, shape: Shape) -> bool:
    """Whether a back end can borrow this argument as it is."""
    return array.flags.aligned and has_layout(array, order_of(shape))


def copy_of(array: np.ndarray, shape: Shape) -> np.ndarray:
    """The same elements in fresh memory, in the layout of `shape`."""
    copy = empty(shape)
    copy[...] = array
    return copy


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
