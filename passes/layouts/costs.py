"""What the solver minimizes: time, counted in the bytes that a copy would move in that time.

Copies, padding and the strided reads that were timed have *prices*, which add up. An op may also have a *preference*,
in elements. That only settles ties between equal prices, so it never buys a copy.

The figures are from native code on an x86 server, with f32 matrices from 100 to 2,048 on a side.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir.plan.target import Target
from ...ir.support.errors import BadType, BadValue, Error, about
from ...ir.types.dtypes import KIND
from ...ir.types.layout import Layout, suffix_of
from ...ir.types.shape import Ints, Shape, order_of
from .orders import Order, with_order

BYTE = 1 << 40  # a byte of price, in the unit of preferences
UNKNOWN_TRIPS = 16  # a guess, for a loop whose trips cannot be counted
SMALL = 4096  # elements: 16 KiB of f32 stay in a first-level cache, so their strides cost nothing
STRIDED_ELEMENT = 4  # the preference against reading an element through a stride, where reading it once more is 1
READS_PER_COPY = 16  # a matrix times a vector loses 1/5 to 1/18 of a copy, if it reads across the contraction axis

_CACHE_LINE = 64  # bytes: a run this long wastes nothing
_JUMP = 4  # to start a shorter run takes about as long as to copy one f32...
_CACHED_JUMP = 12  # ...or three, where the copy would stay in a second-level cache,
_CACHED_UP_TO = 1 << 20  # bytes
_FAR_JUMP = 16  # ...or four to six,
_FAR_FROM = 4 << 20  # ...in an array of this many bytes
_STREAMED_PER_COPIED = 4  # bytes that are read in order while one is copied: a short jump costs no more than that
_MOST_PERMUTED_AXES = 4  # past this, only the two minor axes are varied in search of a cheap order


class Windows(NamedTuple):
    """What a slice, a gather or their updates touch of an array: `count` windows of these sizes."""

    dims: Ints
    itemsize: int
    sizes: Ints
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]

    def jump_price(self) -> int:
        size = math.prod(self.dims)
        if size > SMALL and size * self.itemsize <= _CACHED_UP_TO:
            return _CACHED_JUMP
        return _FAR_JUMP if size * self.itemsize >= _FAR_FROM else _JUMP

    def price(self, minor_to_major: Ints) -> int:
        """A column of a row-major f32[2048,2048] is 2,048 runs, 8 KiB apart. 512 columns cost as much as a copy."""
        run = 1
        stride = 1
        for axis in minor_to_major:
            if self.sizes[axis] > 1 and stride > run:  # the window goes on after a gap
                break
            run *= self.sizes[axis]
            stride *= self.dims[axis]
        else:
            return 0
        if run * self.itemsize >= _CACHE_LINE:
            return 0
        runs = self.count * math.prod(self.sizes) // run
        return runs * min(self.jump_price(), stride * self.itemsize // _STREAMED_PER_COPIED)

    def price_across(self, minor_axis: int) -> int:
        """That of taking one element from each window in turn. It stays in cache if the windows lie side by side."""
        jump = self.jump_price() if self.sizes[minor_axis] > 1 else _JUMP
        return self.count * math.prod(self.sizes) * jump


def call_users(target: Target, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Error as error:
        raise about(f"{what} of the target {target.name!r}", error) from error.__cause__
    except Exception as error:
        raise BadValue(f"{what} of the target {target.name!r} raised {type(error).__name__}: {error}") from error


@functools.lru_cache(maxsize=8192)
def with_tiles(target: Target, shape: Shape) -> Shape:
    """`shape`, with the target's tiles on each array that has none written. Scalars get none."""
    if shape.is_tuple:
        return shape.map_leaves(functools.partial(with_tiles, target))
    if target.tiles is None or not (shape.is_static and shape.dims) or KIND[shape.dtype] == "o":
        return shape
    if suffix_of(shape.layout):
        return shape
    ordered = shape.with_layout(order_of(shape))
    return ordered.with_layout(call_users(target, f"for {ordered}, `tiles`", _tiled_layout, target.tiles, ordered))


def _tiled_layout(tiles: Callable[[Shape], Any], shape: Shape) -> Layout:
    given = tiles(shape)
    if not isinstance(given, Layout):
        return Layout(order_of(shape), () if given is None else given)
    if given.minor_to_major != order_of(shape):
        raise BadValue(f"it must keep the order, but gave {given}")
    return given


@functools.lru_cache(maxsize=16384)
def price_of_writing(target: Target, shape: Shape, order: Order) -> int:
    """That of holding an array in one order, be it the first or a copy. `shape` has no layout."""
    laid = with_tiles(target, with_order(shape, order))
    if target.cost is None:
        return BYTE * laid.padded_nbytes
    cost = call_users(target, f"for {laid}, `cost`", target.cost, laid)
    if not isinstance(cost, numbers.Real) or not 0 <= float(cost) < math.inf:
        raise BadType(f"`cost` of the target {target.name!r} gave {cost!r} for {laid}, and not a finite number from 0")
    return max(1, round(float(cost) * BYTE))


@functools.lru_cache(maxsize=8192)
def cheapest_orders(target: Target, shape: Shape, near: Order) -> list[Order]:
    """Orders by their price, and among equals those that are most like `near` first."""
    varied = len(near) if len(near) <= _MOST_PERMUTED_AXES else 2
    orders = [(*minor, *(x for x in near if x not in minor)) for minor in itertools.permutations(near, varied)]
    return sorted(orders, key=functools.partial(price_of_writing, target, shape))
