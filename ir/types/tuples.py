"""Between nested tuples, of values or of shapes, and flat lists of their leaves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .shape import Shape, TupleShape


def leaves_of(value: Any) -> list[Any]:
    """The arrays of a nested tuple, in order."""
    return [leaf for part in value for leaf in leaves_of(part)] if isinstance(value, tuple) else [value]


def nest(shape: Shape, leaves: Iterator[Any]) -> Any:
    """The inverse of `leaves_of`."""
    return tuple(nest(element, leaves) for element in shape.elements) if shape.is_tuple else next(leaves)


def pack(values: Sequence[Any]) -> Any:
    """Several results are a tuple, and a single one is itself."""
    return values[0] if len(values) == 1 else tuple(values)


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    """The shape of what `pack` gives."""
    return shapes[0] if len(shapes) == 1 else TupleShape(shapes)


def with_leaves(shape: Shape, leaves: Iterable[Shape]) -> Shape:
    """The same nesting of tuples, around other leaves."""
    remaining = iter(leaves)
    return shape.map_leaves(lambda _: next(remaining))


def element_leaves(whole: Shape, index: int) -> slice:
    """Where one element's leaves lie among those of a tuple."""
    return slice(*_leaf_offsets(whole)[index : index + 2])


@functools.lru_cache(maxsize=256)
def _leaf_offsets(whole: Shape) -> list[int]:
    return [0, *itertools.accumulate(len(element.leaves()) for element in whole.elements)]


def leaf_paths(shape: Shape) -> list[tuple[int, ...]]:
    """For each leaf, the indices that lead to it."""
    if not shape.is_tuple:
        return [()]
    return [(at, *path) for at, element in enumerate(shape.elements) for path in leaf_paths(element)]
