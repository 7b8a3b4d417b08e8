"""Shapes whose sizes vary: their bounds, and how those pass through an op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..support.errors import Error
from .shape import Dim, Shape
from .sizes import Size
from .tuples import with_leaves


def is_symbolic(shape: Shape) -> bool:
    """Whether any size in it is a polynomial (see `sizes.py`). Those count as known."""
    return any(Size in map(type, leaf.dims or ()) for leaf in shape.leaves())


def limits(shape: Shape) -> tuple[Dim, ...]:
    """Each size, or else its bound."""
    return tuple(bound if size is None else size for size, bound in zip(shape.dims, shape.bounds))


def at_bounds(shape: Shape) -> Shape:
    """The largest arrays that the shape allows. A size with no bound stays unknown."""
    return shape.map_leaves(lambda x: x if x.dims is None else x.with_dims(limits(x)).with_layout(x.layout))


def with_bounds(shape: Shape, bounds: Iterable[Dim]) -> Shape:
    """The array with these bounds on its unknown sizes, in place of any that it had."""
    kept = tuple(bound if size is None else None for size, bound in zip(shape.dims, bounds))
    return Shape(shape.dtype, shape.dims, shape.layout, kept)


def bounded_result(rule: Callable[..., Shape], operands: Sequence[Shape], result: Shape) -> Shape:
    """A result grows with its operands, so its bounds are its sizes at theirs.

    `result` is what `rule` gives for the operands. The bounds that it has already stay.
    """
    partial = [x for x in operands if not x.is_static]
    if any(x.is_tuple or x.dims is None for x in partial) or not any(any(x.bounds) for x in partial):
        return result
    if len(partial) > 1 and any(None in limits(x) for x in partial):
        return result  # an axis of size 1 may be stretched to one that has no bound
    found = [shape.leaves() for shape in _largest_results(rule, operands)]
    return with_leaves(result, (_bounded(leaf, [x[at] for x in found]) for at, leaf in enumerate(result.leaves())))


def _largest_results(rule: Callable[..., Shape], operands: Sequence[Shape]) -> Iterator[Shape]:
    """Sizes that must be equal may have different bounds. Then each axis is tried at its own, one by one."""
    with contextlib.suppress(Error):
        yield rule(*map(at_bounds, operands))
        return
    for number, x in enumerate(operands):
        for axis in (axis for axis, bound in enumerate(() if x.is_tuple else x.bounds) if bound is not None):
            largest = x.with_dims(x.bounds[at] if at == axis else size for at, size in enumerate(x.dims))
            with contextlib.suppress(Error):
                yield rule(*operands[:number], largest, *operands[number + 1 :])


def _bounded(leaf: Shape, largest: Sequence[Shape]) -> Shape:
    if leaf.dims is None or not (alike := [x.dims for x in largest if x.rank == leaf.rank]):
        return leaf
    found = (max((size for size in sizes if size is not None), default=None) for sizes in zip(*alike))
    return with_bounds(leaf, (theirs if own is None else own for own, theirs in zip(leaf.bounds, found)))
