"""`ragged-dot`: a dot in which one axis is cut into groups of given sizes, as in a mixture of experts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import ops
from ..core.registry import define
from ..ops.products import accumulator_type, dot_axes
from ..ops.rules import require_axes, require_kind
from ..program import control_flow
from ..program.trace import Value, trace_region, type_of
from ..support.errors import require
from ..types.dtypes import S32, S64, DType
from ..types.layout import ceil_div
from ..types.shape import Ints, Shape, array_shape
from .building import as_type, full, grouped, like, positions, product, reshaped, spread, total, transposed

_FEWEST_ROWS = 16  # in a tile
_MOST_ROWS = 192  # with which a product already spends little on reading its matrix


def _role(lhs_rank: int, ragged: int, attrs: dict[str, Any]) -> tuple[str, Ints, Ints]:
    """Whether the ragged axis is "batch", "free" or "contracting", and the axes of that role before and after it."""
    role, axes = next(pair for pair in dot_axes("lhs", lhs_rank, attrs)._asdict().items() if ragged in pair[1])
    return role, axes[: axes.index(ragged)], axes[axes.index(ragged) + 1 :]


def _ragged_shape(
    lhs: Shape, rhs: Shape, sizes: Shape, *, lhs_ragged_dims: Ints, rhs_group_dims: Ints, **attrs: Any
) -> Shape:
    require(lhs.is_static and rhs.is_static and sizes.is_static, "it needs arrays of known sizes")
    require_kind(sizes, "iu")
    require(len(lhs_ragged_dims) == 1 and sizes.rank, "it needs one ragged axis, and the size of each group")
    require_axes(lhs_ragged_dims, lhs, "the ragged axis")
    require_axes(attrs["rhs_batch_dims"] + attrs["rhs_contracting_dims"] + rhs_group_dims, rhs, "the rhs axes")
    dense = ops.dot.shape(lhs, rhs, **attrs)
    role, before, _ = _role(lhs.rank, lhs_ragged_dims[0], attrs)
    outer = tuple(lhs.dims[axis] for axis in (attrs["lhs_batch_dims"] if role != "batch" else ()) + before)
    require(sizes.dims[:-1] in ((), outer), "the group sizes {} must start with the sizes {}", sizes, list(outer))
    groups = sizes.dims[-1]
    if role != "free":
        require(not rhs_group_dims, "the right operand has a group axis only if the ragged axis is a free one")
        return dense if role == "batch" else dense.with_dims([groups, *dense.dims])
    require([rhs.dims[axis] for axis in rhs_group_dims] == [groups], "{} needs an axis of {} groups", rhs, groups)
    free = dot_axes("rhs", rhs.rank, attrs).free
    at = dense.rank - len(free) + free.index(rhs_group_dims[0])
    return dense.with_dims(dense.dims[:at] + dense.dims[at + 1 :])


@define(
    "ragged-dot",
    "lhs: L, rhs: R, group_sizes: G -> y: dtype",
    "dtype: type",
    "lhs_batch_dims: list(int) = []",
    "lhs_contracting_dims: list(int) = []",
    "rhs_batch_dims: list(int) = []",
    "rhs_contracting_dims: list(int) = []",
    "lhs_ragged_dims: list(int)",
    "rhs_group_dims: list(int) = []",
    shape=_ragged_shape,
    expands=True,
)
def ragged_dot(
    lhs: Value, rhs: Value, sizes: Value, *, lhs_ragged_dims: Ints, rhs_group_dims: Ints, **attrs: Any
) -> Value:
    """Each group of rows has its own right matrix; or, if the ragged axis is contracted, its own result."""
    ragged = {"lhs_ragged_dims": lhs_ragged_dims, "rhs_group_dims": rhs_group_dims}
    shape = _ragged_shape(*map(type_of, (lhs, rhs, sizes)), **ragged, **attrs)
    left, right = dot_axes("lhs", lhs.ndim, attrs), dot_axes("rhs", rhs.ndim, attrs)
    role, before, after = _role(lhs.ndim, lhs_ragged_dims[0], attrs)
    if role == "batch":
        return ops.dot(lhs, rhs, **attrs)
    if not (lhs.size and rhs.size and sizes.size):
        return full(0, shape.dtype, shape.dims)
    batch, outer = (math.prod(lhs.shape[axis] for axis in axes) for axes in (left.batch, before))
    length = lhs.shape[lhs_ragged_dims[0]]
    starts, ends = _bounds(sizes, batch * outer, length)
    tiles = GroupTiles(starts, ends, length, batch)
    rows = left.batch + before + lhs_ragged_dims
    if role == "free":
        free = [axis for axis in right.free if axis not in rhs_group_dims]
        matrices = grouped(rhs, right.batch + rhs_group_dims, right.contracting, free)
        y = each_by_its_matrix(tiles, grouped(lhs, rows, after, left.contracting), matrices, shape.dtype)
    else:
        cut = len(before) + 1
        rhs = grouped(rhs, right.batch + right.contracting[:cut], right.contracting[cut:], right.free)
        y = summed_by_group(tiles, grouped(lhs, rows, after, left.free), rhs, shape.dtype)
    return reshaped(y, *shape.dims)


class _RowTile(NamedTuple):
    first_row: Value
    is_in_group: Value  # for each of its rows
    matrix: Value  # the number of its group, counted through the batch


def _bounds(sizes: Value, stacks: int, length: int) -> list[Value]:
    """Where each group starts and ends, as two arrays of [stacks, groups]."""
    dims = stacks, sizes.shape[-1]
    sizes = as_type(spread(sizes, dims, [1]) if sizes.ndim == 1 else reshaped(sizes, *dims), S64)
    sizes = ops.clamp(like(0, sizes), sizes, like(length, sizes))
    ends = _running_totals(sizes)
    return [ops.subtract(ends, sizes), ends]


class GroupTiles:
    """Covers each group with tiles of one size, so that the work hardly grows with the number of groups.

    With tiles of 4 rows, groups of 6, 0 and 3 rows take the tiles at rows 0, 4 and 6, of which 4, 2 and 3 rows count.
    `starts` and `ends` are [batch * outer, groups], and each of their rows divides a ragged axis of this `length`.
    """

    def __init__(self, starts: Value, ends: Value, length: int, batch: int = 1) -> None:
        stacks, self.groups = dims = starts.shape
        self.batch = batch
        self._outer = stacks // batch
        self._all_rows = stacks * length
        count = math.prod(dims)
        half_a_group = ceil_div(length, 2 * self.groups * _FEWEST_ROWS) * _FEWEST_ROWS
        self.rows = min(length, half_a_group, _MOST_ROWS)
        starts, ends = (as_type(ops.clamp(like(0, x), x, like(length, x)), S32) for x in (starts, ends))
        offsets = ops.multiply(positions(dims, 0), like(length, ends))
        self._starts, self._ends = (reshaped(ops.add(x, offsets), count) for x in (starts, ops.maximum(starts, ends)))
        rounded_up = ops.add(ops.subtract(self._ends, self._starts), full(self.rows - 1, S32, [count]))
        needed = ops.divide(rounded_up, like(self.rows, rounded_up))
        self._first_trips = ops.subtract(_running_totals(needed), needed)
        self._trips = total(needed, 0)

    def fold(self, step: Callable[[_RowTile, Value], Value], initial: Value) -> Value:
        def goes_on(trip: Value, _: Value) -> Value:
            return ops.compare(trip, self._trips, direction="LT")

        def body(trip: Value, y: Value) -> list[Value]:
            return [ops.add(trip, _number(1)), step(self._tile(trip), y)]

        return control_flow.while_loop(goes_on, body, [_number(0), initial])[1]

    def _tile(self, trip: Value) -> _RowTile:
        have_begun = ops.compare(self._first_trips, spread(trip, self._first_trips.shape), direction="LE")
        group = ops.subtract(total(as_type(have_begun, S32), 0), _number(1))
        first_trip, start, end = (reshaped(_part(x, group, 1)) for x in (self._first_trips, self._starts, self._ends))
        start = ops.add(start, ops.multiply(ops.subtract(trip, first_trip), _number(self.rows)))
        first_row = ops.minimum(start, _number(self._all_rows - self.rows))
        dims = [self.rows]
        row = ops.add(positions(dims, 0), spread(first_row, dims))
        is_past_start = ops.compare(row, spread(start, dims), direction="GE")
        is_in_group = ops.and_(is_past_start, ops.compare(row, spread(end, dims), direction="LT"))
        earlier = ops.multiply(ops.divide(group, _number(self._outer * self.groups)), _number(self.groups))
        return _RowTile(first_row, is_in_group, ops.add(earlier, ops.remainder(group, _number(self.groups))))


def each_by_its_matrix(tiles: GroupTiles, x: Value, matrices: Value, dtype: DType) -> Value:
    """[rows, inner, k] times [batch * groups, k, n] gives [rows, inner, n], summed over the groups that a row is in."""
    wide = accumulator_type(x.dtype, matrices.dtype, dtype)

    def step(tile: _RowTile, y: Value) -> Value:
        matrix = reshaped(_part(matrices, tile.matrix, 1), *matrices.shape[1:])
        found = product(_part(x, tile.first_row, tiles.rows), matrix, wide, ([2], [0]))
        before = _part(y, tile.first_row, tiles.rows)
        return _with_part(y, tile.first_row, _in_group(tile, ops.add(before, found), before))

    return as_type(tiles.fold(step, full(0, wide, (*x.shape[:2], matrices.shape[2]))), dtype)


def summed_by_group(tiles: GroupTiles, lhs: Value, rhs: Value, dtype: DType) -> Value:
    """[rows, inner, m] times [rows, inner, n] gives [groups, batch, m, n]."""
    wide = accumulator_type(lhs.dtype, rhs.dtype, dtype)
    dims = lhs.shape[2], rhs.shape[2]

    def step(tile: _RowTile, y: Value) -> Value:
        a, b = (as_type(_part(x, tile.first_row, tiles.rows), wide) for x in (lhs, rhs))
        found = product(_in_group(tile, a, like(0, a)), _in_group(tile, b, like(0, b)), wide, ([0, 1], [0, 1]))
        return _with_part(y, tile.matrix, ops.add(_part(y, tile.matrix, 1), reshaped(found, 1, *dims)))

    sums = tiles.fold(step, full(0, wide, (tiles.batch * tiles.groups, *dims)))
    return as_type(transposed(reshaped(sums, tiles.batch, tiles.groups, *dims), 1, 0, 2, 3), dtype)


def _number(value: int) -> Value:
    return full(value, S32)


def _in_group(tile: _RowTile, x: Value, otherwise: Value) -> Value:
    return ops.select(spread(tile.is_in_group, x.shape, [0]), x, otherwise)


def _part(x: Value, start: Value, count: int) -> Value:
    return ops.dynamic_slice(x, start, *[_number(0)] * (x.ndim - 1), dynamic_slice_sizes=(count, *x.shape[1:]))


def _with_part(x: Value, start: Value, part: Value) -> Value:
    return ops.dynamic_update_slice(x, part, start, *[_number(0)] * (x.ndim - 1))


def _running_totals(x: Value) -> Value:
    """Along the last axis."""
    ones, zeros = (1,) * x.ndim, (0,) * x.ndim
    return ops.reduce_window(
        x,
        full(0, x.dtype),
        window_size=(*ones[1:], x.shape[-1]),
        window_stride=ones,
        pad_low=(*zeros[1:], x.shape[-1] - 1),
        pad_high=zeros,
        lhs_dilate=ones,
        rhs_dilate=ones,
        to_apply=trace_region(ops.add, [array_shape(x.dtype)] * 2),
    )
