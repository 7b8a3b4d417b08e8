"""The runtime's allocator: aligned, counted, and quick to refuse what cannot fit."""

from __future__ import annotations

import functools
import sys
import threading
import weakref

import numpy as np

from ..support.errors import TooLarge
from ..support.platform import at_fork
from ..support.quotas import usable_memory
from ..types.layout import ceil_div, has_layout, unflatten
from ..types.shape import Shape, order_of, strides_of

MEMORY_LIMIT = usable_memory()
ALIGNMENT = 64  # bytes: a cache line, and the widest vector
# Fresh pages cost more to touch than most kernels cost to run, so freed blocks are kept for the next call.
_KEPT_FROM = 1 << 12  # bytes: a page
_MOST_SPARE = 1 << 27  # bytes in all
_FREELY_SPARE = 1 << 25  # beyond it, spare blocks make way for each new one, so their sum follows the largest call


def require_fits(nbytes: int, what: object) -> None:
    if nbytes > MEMORY_LIMIT:
        raise TooLarge(f"{what} needs {nbytes:,} bytes, which is too large for a memory of {MEMORY_LIMIT:,}")


def aligned_size(nbytes: int) -> int:
    """The room that this many bytes take, if what follows them is to be aligned."""
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


class Allocator:
    def __init__(self) -> None:
        self.reset_lock()
        self._live = 0
        self._peak = 0
        self._spare: dict[int, list[np.ndarray]] = {}  # by size, the oldest size first
        self._spare_bytes = 0
        self._lent: dict[int, tuple[object, np.ndarray]] = {}  # by a handle's id: its watcher and its block
        self._is_exiting = sys.is_finalizing  # by then this module's names may be gone

    def reset_lock(self) -> None:
        self._lock = threading.RLock()  # the collector may release a block in the middle of any method

    def allocate(self, nbytes: int) -> np.ndarray:
        """Uninitialized bytes. They count as live until the last view of them dies."""
        with self._lock:
            block = self._take_spare(nbytes)
            if block is None:
                self.trim(max(_FREELY_SPARE, self._spare_bytes - nbytes))
                block = _aligned(nbytes)
            self._live += nbytes
            self._peak = max(self._peak, self._live)
        handle = np.frombuffer(block.data, np.uint8) if nbytes else block[:]  # the base of every view
        self._lent[id(handle)] = weakref.ref(handle, functools.partial(self._release, id(handle))), block
        return handle

    def has_lent(self, array: np.ndarray) -> bool:
        """Whether `allocate` gave this very array."""
        return id(array) in self._lent

    def trim(self, limit: int) -> None:
        """Give spare blocks back to the system, until no more than this many bytes are left."""
        with self._lock:
            for size in list(self._spare) if self._spare_bytes > limit else ():
                while self._spare_bytes > limit and self._take_spare(size) is not None:
                    pass

    def _take_spare(self, nbytes: int) -> np.ndarray | None:
        blocks = self._spare.get(nbytes)
        if not blocks:
            return None
        block = blocks.pop()
        self._spare_bytes -= nbytes
        if not blocks:
            self._spare.pop(nbytes, None)
        return block

    def _release(self, handle_id: int, _watcher: object) -> None:
        if self._is_exiting():
            return
        _, block = self._lent.pop(handle_id)
        with self._lock:
            self._live -= block.size
            if _KEPT_FROM <= block.size <= _MOST_SPARE:
                self._spare.setdefault(block.size, []).append(block)
                self._spare_bytes += block.size
                if self._spare_bytes > _MOST_SPARE:
                    self.trim(_MOST_SPARE)

    def usage(self, reset_peak: bool = False) -> tuple[int, int]:
        """Live bytes, and the most that were live since the peak was last reset."""
        with self._lock:
            usage = self._live, self._peak
            if reset_peak:
                self._peak = self._live
        return usage


def _aligned(nbytes: int) -> np.ndarray:
    require_fits(nbytes, "a buffer")
    try:
        raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    except MemoryError:
        raise TooLarge(f"there is not enough memory for {nbytes:,} bytes") from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start:][:nbytes]


ALLOCATOR = Allocator()
at_fork(after_in_child=ALLOCATOR.reset_lock)


def empty(shape: Shape) -> np.ndarray:
    """An uninitialized array with the strides that its layout says."""
    if shape.dtype.hasobject:
        require_fits(shape.nbytes, shape)
        return unflatten(np.empty(shape.size, shape.dtype), shape.dims, order_of(shape))
    strides = [stride * shape.dtype.itemsize for stride in strides_of(shape)]
    return np.ndarray(shape.dims, shape.dtype, ALLOCATOR.allocate(shape.nbytes), 0, strides)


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
