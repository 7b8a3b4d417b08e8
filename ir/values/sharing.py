"""Who shares memory: arguments with each other and with constants, and constants that are equal."""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..types.layout import has_layout, inverse
from .memory import ALLOCATOR, require_fits

_CHUNK = 1 << 16  # elements that are read at a time, so that a buffer for them stays in the cache
_POOLED_FROM = 1 << 14  # bytes. A smaller constant weighs less than the graph that holds it.
_ORDER_KEPT_FROM = 1 << 20  # bytes. Layout assignment takes a smaller constant to be in any order that suits it.

# The arrays that jit functions close over, by their ids. A foreign one lies in memory that other arrays may alias.
_Roots = dict[int, weakref.ref[np.ndarray]]
_closed_over: _Roots = {}
_closed_over_foreign: _Roots = {}


def _root(array: np.ndarray) -> np.ndarray:
    """The array that this one is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _is_foreign(root: np.ndarray) -> bool:
    """Whether neither NumPy nor we allocated its memory for it. Only addresses, which are slow to get, then tell."""
    return root.base is not None and not ALLOCATOR.has_lent(root)


def close_over(array: np.ndarray) -> None:
    """Keep calls from writing over this memory, though it be donated. A later trace will read it."""
    root = _root(array)
    roots = _closed_over_foreign if _is_foreign(root) else _closed_over
    roots[id(root)] = weakref.ref(root, functools.partial(roots.pop, id(root)))


def read_elsewhere(arrays: Sequence[np.ndarray], numbers: frozenset[int]) -> frozenset[int]:
    """Which of the arrays with these numbers may share memory with another, or with what a function closes over."""
    roots = list(map(_root, arrays))
    ids = set(map(id, roots))
    is_apart = len(ids) == len(roots) and not any(map(_is_foreign, roots))
    if is_apart and not _closed_over_foreign and _closed_over.keys().isdisjoint(ids):
        return frozenset()
    shared = frozenset() if is_apart else numbers & _overlapping(arrays)
    return shared | {at for at in numbers if _is_closed_over(arrays[at], roots[at])}


def _overlapping(arrays: Sequence[np.ndarray]) -> set[int]:
    found: set[int] = set()
    reach = 0  # the highest address so far
    furthest = 0  # the array that reaches it
    for low, high, at in sorted((*byte_bounds(array), at) for at, array in enumerate(arrays) if array.size):
        if low < reach:
            found |= {at, furthest}
        if high > reach:
            reach = high
            furthest = at
    return found


def _is_closed_over(array: np.ndarray, root: np.ndarray) -> bool:
    if id(root) in _closed_over:
        return True
    references = [*_closed_over_foreign.values(), *(_closed_over.values() if _is_foreign(root) else ())]
    others = (reference() for reference in references)
    return any(other is not None and np.may_share_memory(array, other) for other in others)


def distinct(array: np.ndarray) -> np.ndarray:
    """Without the repeats of a broadcast."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def _chunks(*arrays: np.ndarray) -> Iterator[Any]:
    """Contiguous runs of elements in the order of memory: of one array, or a tuple of runs of several."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    operand_flags: Any = [["readonly", "contig"]] * len(arrays)
    return np.nditer(arrays, flags, operand_flags, order="K", buffersize=_CHUNK)


def have_same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    """Of two arrays of one type and shape."""
    return all(a.tobytes() == b.tobytes() for a, b in _chunks(distinct(first), distinct(second)))


# Row-major copies by type, shape and checksum, for as long as a graph or a compiled program holds them.
_copies: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def _shared_copy(array: np.ndarray) -> np.ndarray:
    """A row-major copy that nobody may write to. Equal ones are one, so specializations share their weights."""
    if array.nbytes < _POOLED_FROM or array.dtype.hasobject:
        return _frozen_copy(array)
    require_fits(array.nbytes, "a constant")
    checksum = 0
    for chunk in _chunks(array):
        checksum = zlib.crc32(chunk.view(np.uint8).data, checksum)
    key = array.dtype, array.shape, checksum
    copy = _copies.get(key)
    if copy is None or not have_same_bits(copy, array):
        copy = _copies[key] = _frozen_copy(array)
    return copy


def _frozen_copy(array: np.ndarray) -> np.ndarray:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _copy_in_order(array: np.ndarray, major_to_minor: Sequence[int]) -> np.ndarray:
    return _shared_copy(array.transpose(major_to_minor)).transpose(inverse(major_to_minor))


def constant_copy(array: np.ndarray) -> np.ndarray:
    """A shared, read-only copy. A large one keeps the order of its axes in memory, so `w` and `w.T` have one copy."""
    if array.nbytes < _ORDER_KEPT_FROM:
        return _shared_copy(array)
    major_to_minor = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    copy = _copy_in_order(distinct(array), major_to_minor)
    return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)


def constant_in_layout(array: np.ndarray, minor_to_major: Sequence[int]) -> np.ndarray:
    """A constant's own array if it is aligned and has this layout, or else a shared copy that is and does."""
    if array.flags.aligned and has_layout(array, minor_to_major):
        return array
    return _copy_in_order(array, minor_to_major[::-1])
