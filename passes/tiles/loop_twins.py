"""The copy of a loop that runs on one tile of its lanes."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction
from ...ir.program.trace import Trace, emit, instruction_of
from ...ir.types.shape import Shape
from .grids import Grid, GridTile, tile_dims
from .lanes import LaneAxes
from .links import resized_attributes


class TileOfRegions:
    """Copies regions for one tile of lanes. Each takes where the tile starts as one more element of its tuple."""

    def __init__(self, lanes: LaneAxes, grid: Grid) -> None:
        self._lanes = lanes
        self._grid = grid

    def attributes(self, x: Instruction, given: Sequence[Shape]) -> dict[str, object]:
        if x.op is ops.while_:
            condition, body = x.regions
            return {"condition": self._region(condition, given[0]), "body": self._region(body, given[0], carries=True)}
        return {"branch_computations": tuple(map(self._region, x.regions, given))}

    def _region(self, old: Computation, given: Shape, carries: bool = False) -> Computation:
        trace = Trace(location=old.root.location)
        new = trace.computation
        whole = instruction_of(trace.parameter(given))
        start = emit(new, ops.get_tuple_element, [whole], {"index": len(given.elements) - 1}, old.root.location)
        twins = {old.parameters[0]: whole}
        for x in old:
            if x not in twins:
                twins[x] = self._twin(x, [twins[y] for y in x.operands], start)
        new.root = twins[old.root]
        if carries:
            new.root = _with_start(partial := new.root, start)
            partial.erase_if_dead()
        return new

    def _twin(self, x: Instruction, operands: list[Instruction], start: Instruction) -> Instruction:
        new = start.parent
        assert new is not None
        cut = (self._lanes.get((x, 0)),)
        if x.has(CONTROL_FLOW):
            first = x.op is ops.conditional
            partial = operands[first:]
            operands[first:] = [_with_start(y, start) for y in partial]
            attrs = self.attributes(x, [y.shape for y in operands[first:]])
            return emit(new, x.op, operands, attrs, x.location)
        if x.op in (ops.constant, ops.iota) and cut != (None,):
            with Trace(new, location=x.location).active() as trace:
                tile = GridTile(self._grid, [trace.wrap(start)])
                if x.op is ops.iota:
                    return instruction_of(tile.of_iota(x.shape, x.attrs["iota_dimension"], cut))
                return instruction_of(tile.of(trace.wrap(new.insert(x.clone(()))), cut))
        dims = () if x.shape.is_tuple else tile_dims(x.shape.dims, cut, self._grid)
        return emit(new, x.op, operands, resized_attributes(x, operands, dims), x.location)


def _with_start(whole: Instruction, start: Instruction) -> Instruction:
    assert start.parent is not None
    return emit(start.parent, ops.tuple_, [*whole.operands, start], {}, whole.location)
