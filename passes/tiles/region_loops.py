"""The loop that runs a region by tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import single_op
from ...ir.core.registry import Op
from ...ir.ops.products import accumulator_type
from ...ir.program.control_flow import while_loop
from ...ir.program.trace import Trace, Value, current_trace, instruction_of, trace_before, trace_region
from ...ir.types.convert import convert
from ...ir.types.dtypes import PRED, DType
from ...ir.types.shape import array_shape
from ..lower.building import full, reduced
from .grids import AxesOnGrid, Grid, GridTile, TiledOutput, over_tiles, tile_dims
from .hidden_columns import HiddenColumns, Skipping
from .links import resized_attributes
from .padding import PaddedParts
from .regions import Links, TiledRegion, TiledValue, operand_cut, result_cut
from .shifts import Shifts


def tile_of_op(x: Instruction, links: Links, operands: list[Value], tile: GridTile) -> Value:
    cut = result_cut(links)
    if x.op is ops.iota:
        return tile.of_iota(x.shape, x.attrs["iota_dimension"], cut)
    dims = () if x.shape.is_tuple else tile_dims(x.shape.dims, cut, tile.grid)
    attrs = dict(resized_attributes(x, list(map(instruction_of, operands)), dims))
    summed = [(at, link) for at, link in enumerate(links) if link and link.result is None]
    if summed and _combiner(x) is ops.add:
        for at, link in summed:
            pairs = zip(operands, link.operands)
            operands = [y if axis is None else tile.without_overlap(y, at, axis) for y, axis in pairs]
        if x.op is ops.dot:
            attrs["dtype"] = _partial_type(x)
        else:
            operands[1] = convert(-0.0, x.shape.dtype)
    return x.op(*operands, **attrs)


def run_by_tiles(
    region: TiledRegion,
    grid: Grid,
    in_order: bool = False,
    hidden: HiddenColumns | None = None,
    tile_of: Callable[[Instruction, Links, list[Value], GridTile], Value] = tile_of_op,
    padding: PaddedParts | None = None,
) -> dict[Instruction, Instruction]:
    """Put the loop in the members' place, and give what stands for each of them in its body.

    An output that sums over the grid is added up from trip to trip if they run `in_order`. Otherwise each tile keeps
    its own part, and the parts are added up afterwards.
    """
    computation = region.last.parent
    assert computation is not None
    anchor = region.last.next
    for x in region.waiting:
        x.unlink()
        computation.insert(x, anchor)
    tiles: dict[TiledValue, Value] = {}
    with trace_before(region.last) as outer:
        sums = [_Sum(x, cut, grid, in_order, outer.wrap) for x, cut in region.outputs]
        outputs = [each.output for each in sums]
        if padding:
            ends = [{at: end for at, end in padding.ends(x, outer).items() if at in cut} for x, cut in region.outputs]
            outputs = [x._replace(ends=own) for x, own in zip(outputs, ends)] if all(ends) else outputs
            if hidden and (end := padding.ends(hidden.select, outer).get(hidden.axes[hidden.select])) is not None:
                hidden = hidden._replace(end=end)

        def compute(tile: GridTile, skipping: Skipping | None = None) -> list[Value]:
            trace = current_trace()
            assert trace is not None

            def plain(x: Instruction, cut: AxesOnGrid) -> Value:
                if (x, cut) not in tiles:
                    tiles[x, cut] = tile.of(trace.wrap(trace.lift(outer.wrap(x))), cut)
                return tiles[x, cut]

            shifts = Shifts(region, outer, tile, skipping and skipping.start, plain, tile_of)
            for (x, cut), links in region.members.items():
                columns = hidden.along_columns(x) if hidden and hidden.may_shift else {}
                slots = enumerate(x.operands)
                operands = [shifts.of(y, operand_cut(links, slot), columns.get(slot)) for slot, y in slots]
                tiles[x, cut] = tile_of(x, links, skipping.operands_for(x, operands) if skipping else operands, tile)
                instruction_of(tiles[x, cut]).location = x.location
            return [tiles[output] for output in region.outputs]

        wholes = _skipping(hidden, outer, grid, outputs, compute) if hidden else over_tiles(grid, outputs, compute)
        results = [outer.lift(each.finished(whole)) for each, whole in zip(sums, wholes)]
    for (x, _), result in zip(region.outputs, results):
        x.replace_with(result)
    for x, _ in reversed(region.members):
        x.erase_if_dead()
    return {x: instruction_of(tiles[x, cut]) for x, cut in region.members}


def _skipping(
    hidden: HiddenColumns,
    outer: Trace,
    grid: Grid,
    outputs: Sequence[TiledOutput],
    compute: Callable[[GridTile, Skipping], list[Value]],
) -> list[Value]:
    """Once with hidden columns skipped, and again with all of them if a tile says that it was wrong."""
    bounds = hidden.bounds(outer)
    verdicts = TiledOutput(array_shape(PRED), (None,) * len(grid), first=np.True_)

    def attempt(_: Value, skips: Value, *__: Value) -> list[Value]:
        def with_verdict(tile: GridTile) -> list[Value]:
            skipping = Skipping(hidden, tile, bounds, skips)
            return [*compute(tile, skipping), skipping.was_right()]

        *wholes, were_right = over_tiles(grid, [*outputs, verdicts], with_verdict)
        return [ops.not_(reduced(ops.and_, were_right, np.True_, *range(len(grid)))), np.False_, *wholes]

    blanks = (full(0, x.shape.dtype, [*(grid[at].count for at in x.stacked), *x.shape.dims]) for x in outputs)
    return while_loop(lambda goes_on, *_: goes_on, attempt, [np.True_, hidden.may_skip(outer), *blanks])[2:]


def _combiner(x: Instruction) -> Op:
    return (x.op is ops.reduce and single_op(x.regions[0])) or ops.add


def _partial_type(x: Instruction) -> DType:
    return accumulator_type(*(y.shape.dtype for y in (*x.operands, x))) if x.op is ops.dot else x.shape.dtype


class _Sum:
    """How an output is put together, if it reduces some of the grid's axes."""

    def __init__(
        self, x: Instruction, cut: AxesOnGrid, grid: Grid, in_order: bool, wrap: Callable[[Instruction], Value]
    ) -> None:
        self._x = x
        self._stacked = 0 if in_order else cut.count(None)  # new axes in front
        self.output = TiledOutput(x.shape.without_layout(), cut)
        if None not in cut:
            return
        dtype = _partial_type(x)
        self._first = wrap(x.operands[1]) if x.op is ops.reduce else convert(0, dtype)
        if in_order:
            self.output = TiledOutput(array_shape(dtype, x.shape.dims), cut, _combiner(x), self._first)
        else:
            self.output = TiledOutput(array_shape(dtype, x.shape.dims), cut)

    def finished(self, whole: Value) -> Value:
        if self._stacked:
            body = trace_region(_combiner(self._x), [array_shape(whole.dtype)] * 2)
            whole = ops.reduce(whole, self._first, dimensions=tuple(range(self._stacked)), to_apply=body)
        return whole if whole.dtype == self._x.shape.dtype else ops.convert(whole, dtype=self._x.shape.dtype)
