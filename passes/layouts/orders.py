"""Orders: the part of a layout that the solver chooses.

Only axes longer than 1 show in memory, so an order ranks those alone, numbered from 0. `f32[4,1,6]{0,1,2}` has the
order (0, 1): of its two long axes, the first is minor.
"""

from __future__ import annotations

import functools

from ...ir.types.layout import row_major
from ...ir.types.shape import Ints, Shape, physical_order

Order = tuple[int, ...]


def long_axes(dims: Ints) -> Ints:
    if 0 in dims:
        return ()
    return tuple(axis for axis, size in enumerate(dims) if size != 1)


@functools.lru_cache(maxsize=8192)
def order_in(shape: Shape) -> Order:
    """The order that a shape has. It is () where all layouts are alike, or where a size is unknown."""
    axes = long_axes(shape.dims) if shape.is_static else ()
    if len(axes) < 2:
        return ()
    return tuple(map(axes.index, physical_order(shape)))


@functools.lru_cache(maxsize=8192)
def with_order(shape: Shape, order: Order) -> Shape:
    """The inverse of `order_in`. Axes of size 1 stay where row-major order has them."""
    if shape.dims is None:
        return shape
    axes = long_axes(shape.dims) if order else ()
    placed = (axes[at] for at in order)
    return shape.with_layout(tuple(next(placed) if axis in axes else axis for axis in plain_order(shape.rank)))


def plain_order(rank: int) -> Order:
    return row_major(rank).minor_to_major
