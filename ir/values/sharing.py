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
from .memory import ALLOCATOR

_CHUNK = 1 << 16  # elements that are read at a time, so that a buffer for them stays in the cache
_POOLED_FROM = 1 << 14  # bytes. A smaller constant weighs less than the graph that holds it.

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
    """Keep calls from writing over this memory, though it be donated. A program or a later trace will read it."""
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


def is_numpys(array: np.ndarray) -> bool:
    """Whether NumPy allocated its memory. Then a read-only flag does not bind earlier views, and can be lifted."""
    return _root(array).base is None


def is_frozen(array: np.ndarray) -> bool:
    """Whether it is read-only, and so is all that it is a view of."""
    holder: Any = array
    while holder is not None:
        if isinstance(holder, memoryview):
            if not holder.readonly:
                return False
            holder = holder.obj
        elif isinstance(holder, bytearray) or (isinstance(holder, np.ndarray) and holder.flags.writeable):
            return False
        else:
            holder = getattr(holder, "base", None)
    return True


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The bytes of its elements in the order of memory, without the repeats of a broadcast."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    operand_flags: Any = ["readonly", "contig"]
    chunks: Any = np.nditer(distinct, flags, operand_flags, order="K", buffersize=_CHUNK)
    return (chunk.view(np.uint8) for chunk in chunks)


def checksum(array: np.ndarray) -> int:
    total = 0
    for chunk in _chunks(array):
        total = zlib.crc32(chunk.data, total)
    return total


class Pool:
    """Finds an array by its contents, for as long as something else keeps it alive. Nobody may write to them."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()

    def equal_to(self, array: np.ndarray, its_checksum: int) -> np.ndarray | None:
        found = self._arrays.get((array.dtype, array.shape, array.strides, its_checksum))
        if found is None or byte_bounds(found) == byte_bounds(array):
            return found
        return found if all(map(np.array_equal, _chunks(found), _chunks(array))) else None

    def add(self, array: np.ndarray, its_checksum: int) -> None:
        self._arrays[array.dtype, array.shape, array.strides, its_checksum] = array


_COPIES = Pool()


def constant_copy(array: np.ndarray) -> np.ndarray:
    """A row-major copy that nobody may write to. Equal ones are one, so specializations share their weights."""
    copy = array.copy()
    copy.flags.writeable = False
    if copy.nbytes < _POOLED_FROM or copy.dtype.hasobject:
        return copy
    its_checksum = checksum(copy)
    found = _COPIES.equal_to(copy, its_checksum)
    if found is not None:
        return found
    _COPIES.add(copy, its_checksum)
    return copy


def constant_in_layout(array: np.ndarray, minor_to_major: Sequence[int]) -> np.ndarray:
    """A constant's own array if it is aligned and has this layout, or else a shared copy that is and does."""
    if array.flags.aligned and has_layout(array, minor_to_major):
        return array
    major_to_minor = minor_to_major[::-1]
    return constant_copy(array.transpose(major_to_minor)).transpose(inverse(major_to_minor))
