"""Orders: the part of a layout that the solver chooses.

Only axes longer than 1 show in memory, so an order ranks those alone, numbered from 0. `f32[4,1,6]{0,1,2}` has the
order (0, 1): of its two long axes, the first is minor.

Under tiles every axis shows: f32[1000,1] fills 125 tiles of 8 by 128 in one layout, and 8 in the other. So for a target
with tiles, an order is the whole minor-to-major list.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...ir.plan.target import Target
from ...ir.types.layout import row_major
from ...ir.types.shape import Ints, Shape, order_of, physical_order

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
def whole_order_in(shape: Shape) -> Order:
    """The same, with axes of size 1."""
    return order_of(shape) if shape.is_static and shape.rank > 1 and shape.size else ()


def order_reader(target: Target) -> Callable[[Shape], Order]:
    return whole_order_in if target.tiles else order_in


def ranked_dims(shape: Shape, target: Target) -> Ints:
    """Sizes in which the axes that an order ranks are the long ones."""
    if target.tiles and 1 in shape.dims:
        return tuple(2 if size == 1 else size for size in shape.dims)
    return shape.dims


@functools.lru_cache(maxsize=8192)
def with_order(shape: Shape, order: Order) -> Shape:
    """The inverse of both readers. Axes that the order leaves out stay where row-major order has them."""
    if shape.dims is None:
        return shape
    if len(order) == shape.rank:
        return shape.with_layout(order)
    axes = long_axes(shape.dims) if order else ()
    placed = (axes[at] for at in order)
    return shape.with_layout(tuple(next(placed) if axis in axes else axis for axis in plain_order(shape.rank)))


def plain_order(rank: int) -> Order:
    return row_major(rank).minor_to_major
