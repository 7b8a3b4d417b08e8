"""Minor-to-major layouts, and NumPy views that have them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..support.errors import BadType, BadValue


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """The order of an array's axes in memory, fastest first: `Layout((1, 0))` is a row-major matrix."""

    minor_to_major: tuple[int, ...]
    _tiling: str  # what follows the colon in a TPU's layout: kept and printed, never acted on

    def __init__(self, minor_to_major: Iterable[int], _tiling: str = "") -> None:
        try:
            order = tuple(map(operator.index, minor_to_major))
        except TypeError:
            raise BadType(f"a layout is a sequence of axes, minor to major, not {minor_to_major!r}") from None
        for at, axis in enumerate(order):
            if not 0 <= axis < len(order):
                raise BadValue(f"invalid layout {order}: axis {axis} is out of range for rank {len(order)}")
            if axis in order[:at]:
                raise BadValue(f"invalid layout {order}: axis {axis} is repeated")
        object.__setattr__(self, "minor_to_major", order)
        object.__setattr__(self, "_tiling", _tiling)

    def __str__(self) -> str:
        return "{" + ",".join(map(str, self.minor_to_major)) + (self._tiling and f":{self._tiling}") + "}"

    def __repr__(self) -> str:
        return f"Layout({self.minor_to_major})"


@functools.lru_cache(maxsize=4096)
def layout_of(minor_to_major: tuple[int, ...]) -> Layout:
    return Layout(minor_to_major)


@functools.cache
def row_major(rank: int) -> Layout:
    return Layout(reversed(range(rank)))


def dense_strides(dims: Sequence[int], minor_to_major: Sequence[int]) -> tuple[int, ...]:
    """Each axis's step, in elements."""
    strides, step = [0] * len(dims), 1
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
