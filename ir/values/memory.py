"""The runtime's allocator: aligned, counted, and quick to refuse what cannot fit."""

from __future__ import annotations

import threading
import weakref

import numpy as np

from ..support.errors import TooLarge
from ..support.platform import PHYSICAL_MEMORY, at_fork
from ..types.layout import ceil_div, has_layout, unflatten
from ..types.shape import Shape, order_of, strides_of

ALIGNMENT = 64
# Fresh pages cost more to touch than most kernels cost to run, so a few blocks are kept for the next call.
_KEEP_BLOCKS, _KEEP_BYTES = 32, 1 << 27


def require_fits(nbytes: int, what: object) -> None:
    if nbytes > PHYSICAL_MEMORY:
        raise TooLarge(f"{what} needs {nbytes:,} bytes, which is too large for a memory of {PHYSICAL_MEMORY:,}")


def aligned_size(nbytes: int) -> int:
    """The room that this many bytes take, if what follows them is to be aligned."""
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


class Allocator:
    def __init__(self) -> None:
        self.reset_lock()
        self._live = self._peak = 0
        self._spare: list[np.ndarray] = []
        self._lent: dict[int, tuple[object, np.ndarray]] = {}  # by the id of the weak reference that watches each

    def reset_lock(self) -> None:
        self._lock = threading.RLock()  # the collector may release a block in the middle of `allocate`

    def allocate(self, nbytes: int) -> np.ndarray:
        """Uninitialized bytes. They count as live until the last view of them dies."""
        with self._lock:
            spare, self._spare = self._spare, []
            at = next((at for at in reversed(range(len(spare))) if spare[at].size == nbytes), None)
            block = None if at is None else spare.pop(at)
            self._spare[:0] = spare
            if block is None:
                block = _aligned(nbytes)
            self._live += nbytes
            self._peak = max(self._peak, self._live)
        handle = np.frombuffer(block.data, np.uint8) if nbytes else block[:]  # the base of every view
        watcher = weakref.ref(handle, self._release)
        self._lent[id(watcher)] = watcher, block
        return handle

    def _release(self, watcher: object) -> None:
        _, block = self._lent.pop(id(watcher))
        with self._lock:
            self._live -= block.size
            if block.size <= _KEEP_BYTES:
                self._spare.append(block)
            while len(self._spare) > _KEEP_BLOCKS or sum(map(len, self._spare)) > _KEEP_BYTES:
                del self._spare[0]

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
