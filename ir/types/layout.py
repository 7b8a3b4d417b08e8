"""Minor-to-major layouts, and NumPy views that have them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..support.errors import BadType, BadValue
from .tiles import Storage, Tile, checked_count, checked_tiles, cuts_of, read_storage


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """The order of an array's axes in memory, fastest first: `Layout((1, 0))` is a row-major matrix.

    `tiles` are XLA's, such as `[(8, 128), (2, 1)]`, with -1 for its `*`. `element_bits` is the room that an element
    takes, where that is not its type's size.
    """

    minor_to_major: tuple[int, ...]
    _tiling: str  # all that follows the colon, as it was written

    def __init__(
        self,
        minor_to_major: Iterable[int],
        tiles: Iterable[Iterable[int]] = (),
        *,
        element_bits: int | None = None,
        memory_space: int = 0,
    ) -> None:
        try:
            order = tuple(map(operator.index, minor_to_major))
        except TypeError:
            raise BadType(f"a layout is a sequence of axes, minor to major, not {minor_to_major!r}") from None
        for at, axis in enumerate(order):
            if not 0 <= axis < len(order):
                raise BadValue(f"invalid layout {order}: axis {axis} is out of range for rank {len(order)}")
            if axis in order[:at]:
                raise BadValue(f"invalid layout {order}: axis {axis} is repeated")
        storage = Storage(
            tiles=checked_tiles(tiles),
            element_bits=None if element_bits is None else checked_count(element_bits, "element_bits"),
            memory_space=checked_count(memory_space, "memory_space"),
        )
        object.__setattr__(self, "minor_to_major", order)
        object.__setattr__(self, "_tiling", str(storage))

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return read_storage(self._tiling).tiles

    @property
    def element_bits(self) -> int | None:
        return read_storage(self._tiling).element_bits

    @property
    def memory_space(self) -> int:
        return read_storage(self._tiling).memory_space

    def __str__(self) -> str:
        return "{" + ",".join(map(str, self.minor_to_major)) + (self._tiling and f":{self._tiling}") + "}"

    def __repr__(self) -> str:
        fields = {"tiles": list(self.tiles), "element_bits": self.element_bits, "memory_space": self.memory_space}
        keywords = "".join(f", {name}={value}" for name, value in fields.items() if value)
        return f"Layout({self.minor_to_major}{keywords})"


def written_layout(minor_to_major: Iterable[int], suffix: str) -> Layout:
    """The layout that is written `{minor_to_major:suffix}`, and prints so again."""
    read_storage(suffix)  # refuses a malformed one
    layout = Layout(minor_to_major)
    object.__setattr__(layout, "_tiling", suffix)
    return layout


def suffix_of(layout: Layout | None) -> str:
    """All that a layout says beside its order, as it is written after the colon."""
    return layout._tiling if layout else ""  # noqa: SLF001  (this file is the class's own)


def storage_of(layout: Layout | None) -> Storage:
    return read_storage(suffix_of(layout))


def padded_size(dims: Sequence[int], layout: Layout) -> int:
    """How many elements an array has room for, padding included."""
    storage = storage_of(layout)
    cuts = cuts_of([dims[axis] for axis in reversed(layout.minor_to_major)], storage.tiles)
    count = math.prod(cuts[-1].result if cuts else dims)
    return ceil_div(count, storage.tail_alignment) * storage.tail_alignment


@functools.lru_cache(maxsize=4096)
def layout_of(minor_to_major: tuple[int, ...]) -> Layout:
    return Layout(minor_to_major)


@functools.cache
def row_major(rank: int) -> Layout:
    return Layout(reversed(range(rank)))


def dense_strides(dims: Sequence[int], minor_to_major: Sequence[int]) -> tuple[int, ...]:
    """Each axis's step, in elements."""
    strides = [0] * len(dims)
    step = 1
    for axis in minor_to_major:
        strides[axis] = step
        step *= max(dims[axis], 1)
    return tuple(strides)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def memory_order(array: np.ndarray) -> list[int]:
    """An array's axes, minor to major by their strides; row-major where these tie."""
    return sorted(reversed(range(array.ndim)), key=lambda axis: abs(array.strides[axis]))


def has_layout(array: np.ndarray, minor_to_major: Sequence[int]) -> bool:
    return array.transpose(minor_to_major[::-1]).flags.c_contiguous


def flatten(array: np.ndarray, minor_to_major: Sequence[int]) -> np.ndarray:
    """The elements in the order of a layout: a view if `array` has that layout."""
    return array.transpose(minor_to_major[::-1]).ravel()


def unflatten(flat: np.ndarray, dims: Sequence[int], minor_to_major: Sequence[int]) -> np.ndarray:
    """A view of `flat` as an array that has the given layout."""
    major_to_minor = minor_to_major[::-1]
    return flat.reshape([dims[axis] for axis in major_to_minor]).transpose(inverse(major_to_minor))


def laid_out(array: np.ndarray, minor_to_major: Sequence[int]) -> np.ndarray:
    """`array` itself if it has this layout, or else a copy that does."""
    if has_layout(array, minor_to_major):
        return array
    return unflatten(flatten(array, minor_to_major), array.shape, minor_to_major)
