"""Writing a loop over the tiles of a grid.

Tiles of 4 over 10 rows start at 0, 4 and 6: the last one steps back, so that all have one shape. They are written to
rows 0, 4 and 8 of an array of 12, so that no two trips write the same place, and rows 8 and 9 are dropped afterwards.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir import ops
from ...ir.program.control_flow import switch, while_loop
from ...ir.program.trace import Value
from ...ir.types.convert import convert
from ...ir.types.dtypes import S32, DType
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape
from ..lower.building import full, spread

AxesOnGrid = tuple[int | None, ...]  # for each axis of a grid, the axis of an array that runs along it

_NEAR = 1.5  # how much a tile may differ from the size that is wanted, so as to divide its axis


class GridAxis(NamedTuple):
    """An array's axis that runs along it has a whole number of elements to each unit."""

    units: int
    extent: int  # of a tile, in units

    @staticmethod
    def near(units: int, wanted: int, multiple: int = 1) -> GridAxis:
        """With tiles that divide it, if such are near the size that is wanted."""
        wanted = min(wanted, units)
        sizes = range(math.ceil(wanted / _NEAR), int(wanted * _NEAR) + 1)
        divisors = [size for size in sizes if units % size == 0]
        even = [size for size in divisors if size % multiple == 0 or size == units]
        even = even or [size for size in divisors if 2 * size % multiple == 0]
        return GridAxis(units, min(even, key=lambda size: abs(math.log(size / wanted)), default=wanted))

    @property
    def count(self) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        return ceil_div(self.units, self.extent)

    @property
    def overlap(self) -> int:
        """How far the last tile steps back."""
        return -self.units % self.extent


Grid = Sequence[GridAxis]


def tile_dims(dims: Sequence[int], cut: AxesOnGrid, grid: Grid) -> tuple[int, ...]:
    sizes = list(dims)
    for axis, along in zip(cut, grid):
        if axis is not None:
            sizes[axis] = dims[axis] // along.units * along.extent
    return tuple(sizes)


def _index(number: int) -> Value:
    return np.array(number, S32)


def times(x: Value, factor: int) -> Value:
    return x if factor == 1 else ops.multiply(x, _index(factor))


def counted_from(start: Value, dtype: DType, dims: Sequence[int], axis: int) -> Value:
    counts = ops.iota(dtype=S32, dims=dims, iota_dimension=axis)
    return ops.convert(ops.add(counts, spread(start, dims)), dtype=dtype)


class GridTile(NamedTuple):
    """One tile, inside the loop."""

    grid: Grid
    starts: Sequence[Value]  # along each axis, in units
    numbers: Sequence[Value] = ()

    @staticmethod
    def of_trip(grid: Grid, trip: Value) -> GridTile:
        """The last axis changes fastest."""
        numbers = []
        for at, along in enumerate(grid):
            number = ops.divide(trip, _index(math.prod(inner.count for inner in grid[at + 1 :])))
            numbers.append(ops.remainder(number, _index(along.count)) if at else number)
        starts = [times(number, along.extent) for number, along in zip(numbers, grid)]
        last = (along.units - along.extent if along.overlap else None for along in grid)
        starts = [x if most is None else ops.minimum(x, _index(most)) for x, most in zip(starts, last)]
        return GridTile(grid, starts, numbers)

    def corner(self, dims: Sequence[int], cut: AxesOnGrid) -> list[Value]:
        corner = [_index(0)] * len(dims)
        for axis, along, start in zip(cut, self.grid, self.starts):
            if axis is not None:
                corner[axis] = times(start, dims[axis] // along.units)
        return corner

    def of(self, whole: Value, cut: AxesOnGrid) -> Value:
        sizes = tile_dims(whole.shape, cut, self.grid)
        if sizes == tuple(whole.shape):
            return whole
        return ops.dynamic_slice(whole, *self.corner(whole.shape, cut), dynamic_slice_sizes=sizes)

    def of_iota(self, shape: Shape, axis: int, cut: AxesOnGrid) -> Value:
        dims = tile_dims(shape.dims, cut, self.grid)
        if axis not in cut:
            return ops.iota(dtype=shape.dtype, dims=dims, iota_dimension=axis)
        return counted_from(self.corner(shape.dims, cut)[axis], shape.dtype, dims, axis)

    def without_overlap(self, x: Value, at: int, axis: int) -> Value:
        """For a sum over the grid's axis `at`: zero where the tile before has been."""
        along = self.grid[at]
        if not along.overlap:
            return x
        repeated = ops.subtract(times(self.numbers[at], along.extent), self.starts[at])
        first = spread(times(repeated, x.shape[axis] // along.extent), x.shape)
        is_new = ops.compare(ops.iota(dtype=S32, dims=x.shape, iota_dimension=axis), first, direction="GE")
        return ops.select(is_new, x, full(-0.0, x.dtype, x.shape))


class TiledOutput(NamedTuple):
    """An array that the tiles make together. For each axis of the grid that it lacks, it gets a new one in front."""

    shape: Shape
    cut: AxesOnGrid
    # Or else each tile's part is combined with what is there, so the trips must run in order.
    combine: Callable[[Value, Value], Value] | None = None
    first: Value | None = None  # in each element
    ends: Mapping[int, Value] = {}  # by axis, where its padding begins

    @property
    def stacked(self) -> list[int]:
        """Those axes of the grid."""
        return [at for at, axis in enumerate(self.cut) if axis is None and not self.combine]

    def blank(self, dims: Sequence[int]) -> Value:
        return spread(convert(0, self.shape.dtype) if self.first is None else self.first, dims)


def over_tiles(
    grid: Grid, outputs: Sequence[TiledOutput], compute: Callable[[GridTile], Sequence[Value]]
) -> list[Value]:
    """Inside a trace. `compute` gives each output's tile."""

    def room(output: TiledOutput) -> list[int]:
        dims = list(tile_dims(output.shape.dims, output.cut, grid))
        for axis, along in zip(output.cut, grid):
            if axis is not None:
                dims[axis] *= along.count
        return [*(grid[at].count for at in output.stacked), *dims]

    def placed(tile: GridTile, output: TiledOutput, whole: Value, part: Value) -> Value:
        corner = [_index(0)] * output.shape.rank
        for axis, number in zip(output.cut, tile.numbers):
            if axis is not None:
                corner[axis] = times(number, part.shape[axis])
        corner = [*(tile.numbers[at] for at in output.stacked), *corner]
        part = ops.reshape(part, dims=(1,) * len(output.stacked) + part.shape)
        if output.combine:
            part = output.combine(ops.dynamic_slice(whole, *corner, dynamic_slice_sizes=part.shape), part)
        return part if part.shape == whole.shape else ops.dynamic_update_slice(whole, part, *corner)

    def body(trip: Value, *wholes: Value) -> list[Value]:
        tile = GridTile.of_trip(grid, trip)
        parts = zip(outputs, wholes, _unless_padding(tile, outputs, compute), strict=True)
        return [ops.add(trip, _index(1)), *(placed(tile, *each) for each in parts)]

    def goes_on(trip: Value, *_: Value) -> Value:
        return ops.compare(trip, _index(math.prod(along.count for along in grid)), direction="LT")

    _, *results = while_loop(goes_on, body, [_index(0), *(x.blank(room(x)) for x in outputs)])
    return [_trimmed(result, output, grid) for result, output in zip(results, outputs)]


def _unless_padding(
    tile: GridTile, outputs: Sequence[TiledOutput], compute: Callable[[GridTile], Sequence[Value]]
) -> Sequence[Value]:
    if not any(x.ends for x in outputs):
        return compute(tile)

    def left_of(x: TiledOutput) -> dict[int, Value]:
        return {axis: ops.subtract(end, tile.corner(x.shape.dims, x.cut)[axis]) for axis, end in x.ends.items()}

    def computed() -> list[Value]:
        lengths = [{axis: ops.opt_barrier(left) for axis, left in left_of(x).items()} for x in outputs]
        return list(map(only_before, compute(tile), lengths))

    def blank() -> list[Value]:
        return [x.blank(tile_dims(x.shape.dims, x.cut, tile.grid)) for x in outputs]

    most = functools.reduce(
        ops.maximum, (functools.reduce(ops.minimum, left_of(x).values()) for x in outputs if x.ends)
    )
    return switch(ops.convert(ops.compare(most, _index(0), direction="GT"), dtype=S32), [blank, computed], ())


def only_before(x: Value, ends: Mapping[int, Value]) -> Value:
    for axis, end in ends.items():
        counts = ops.iota(dtype=S32, dims=x.shape, iota_dimension=axis)
        x = ops.select(ops.compare(counts, spread(end, x.shape), direction="LT"), x, full(0, x.dtype, x.shape))
    return x


def _trimmed(x: Value, output: TiledOutput, grid: Grid) -> Value:
    for axis, along in zip(output.cut, grid):
        if axis is not None and along.overlap:
            repeated = output.shape.dims[axis] // along.units * along.overlap
            axis += len(output.stacked)
            last = x.shape[axis] // along.count * (along.count - 1)
            parts = _range_of(x, axis, 0, last), _range_of(x, axis, last + repeated, x.shape[axis])
            x = ops.concatenate(*parts, dimension=axis)
    return x


def _range_of(x: Value, axis: int, start: int, stop: int) -> Value:
    starts = tuple(start * (at == axis) for at in range(x.ndim))
    limits = tuple(stop if at == axis else size for at, size in enumerate(x.shape))
    return ops.slice_(x, starts=starts, limits=limits, strides=(1,) * x.ndim)
