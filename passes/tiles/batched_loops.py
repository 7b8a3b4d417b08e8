"""A loop whose lanes never meet, such as one under `vmap`, runs whole on one tile of lanes after another.

The tile's state stays in the cache or in registers, threads need not wait for each other on every trip, and a tile
stops when its own lanes are done.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction, walk
from ...ir.core.traits import Trait
from ...ir.plan.target import Abilities
from ...ir.program.trace import Trace, Value, emit, instruction_of, trace_before, type_of
from ...ir.types.shape import Shape
from ..cleanup.trip_counts import trip_count
from .grids import Grid, GridAxis, GridTile, TiledOutput, over_tiles, tile_dims
from .lanes import LaneAxes, lane_axes
from .links import resized_attributes, runs_in_a_tile

_VECTOR = 16  # lanes: the fewest in a tile, unless each is long
_LONG_LANE = 1 << 10  # elements of a value
_TILE = 1 << 9  # elements of the largest value, which leaves room for some ten in the first-level cache
_DIVERGENT_TILE = 1 << 6  # the same, where a tile waits for its slowest lane
_LEAST_WORK = 1 << 18  # elements that all trips compute together
_WORTH_COPYING = 8  # and for each element of the state
_USUAL_TRIPS = 16  # of a loop that does not say
_STEP_WORK = 8  # in elements, for each op, whatever its size
_PACKING_WORK = 8  # for each element of a product's operand that all lanes share
_PRODUCTS_IN_AN_ELEMENT = 4  # multiply-adds that take as long as an element of another op
_MOST_REPEATED = 0.25  # of a tile's work, which every tile does again
_MOST_STATE = 1 << 22  # bytes of a tile


def tile_batched_loop(loop: Instruction, abilities: Abilities) -> bool:
    inside = walk([loop], CONTROL_FLOW)
    computed = [x for x in inside if not x.has(Trait.NAMES_MEMORY) and not x.has(CONTROL_FLOW)]
    trips = [trip_count(x) for x in inside if x.op is ops.while_]
    rounds = (_USUAL_TRIPS if trips[0] is None else trips[0]) * max((count or 1 for count in trips[1:]), default=1)
    if rounds < 2 or not all(x.shape.is_static for x in inside):
        return False
    copied = sum(leaf.size for leaf in loop.shape.leaves())  # into the tiles, or out of them
    if rounds * sum(map(_work, computed)) < max(_LEAST_WORK, _WORTH_COPYING * copied):
        return False
    if max((_touched(x).size for x in computed), default=0) < 2 * _VECTOR or loop.has_effects:
        return False
    grids = ((lanes, _grid_for(loop, computed, lanes, diverges=None in trips)) for lanes in lane_axes(loop))
    lanes, along = next(((lanes, along) for lanes, along in grids if along), (None, None))
    if not lanes or not along or not all(runs_in_a_tile(x, abilities) for x in computed):
        return False
    return _rewrite(loop, lanes, [along])


def _touched(x: Instruction) -> Shape:
    return (x.update if x.has(Trait.UPDATES) else x.operands[0] if x.op is ops.reduce else x).shape.leaves()[0]


def _work(x: Instruction) -> float:
    if x.has(Trait.VIEW) or not x.shape.leaves():
        return 0
    return _touched(x).size * (max(x.reduction_size / _PRODUCTS_IN_AN_ELEMENT, 1) if x.has(Trait.CONTRACTS) else 1)


def _grid_for(loop: Instruction, computed: Sequence[Instruction], lanes: LaneAxes, diverges: bool) -> GridAxis | None:
    units = math.gcd(*(x.shape.leaves()[leaf].dims[axis] for (x, leaf), axis in lanes.items()))
    own = [x for x in computed if (x, 0) in lanes]
    if not own or units < 2:
        return None
    shared = (y for x in own if x.has(Trait.CONTRACTS) for y in x.operands if (y, 0) not in lanes)
    repeated = sum(_work(x) for x in computed if (x, 0) not in lanes and x.op is not ops.reduce)
    repeated += _PACKING_WORK * sum(y.shape.size for y in shared) + _STEP_WORK * sum(map(bool, map(_work, own)))
    lane = max(_touched(x).size for x in own) / units
    least = 1 if lane >= _LONG_LANE else _VECTOR
    wanted = max(repeated / _MOST_REPEATED / max(sum(map(_work, own)) / units, 1), least)
    wanted = max(wanted, min((_DIVERGENT_TILE if diverges else _TILE) / lane, units / 4))
    along = GridAxis.near(units, least * math.ceil(wanted / least), least)
    state = sum(x.nbytes for slot, x in enumerate(loop.shape.elements) if (loop, slot) in lanes)
    is_even = along.overlap <= _MOST_REPEATED * units
    return along if along.count > 1 and is_even and state * along.extent <= _MOST_STATE * units else None


def _rewrite(loop: Instruction, lanes: LaneAxes, grid: Grid) -> bool:
    """What has no lanes must not be read afterwards, since every tile would give it."""
    elements = loop.users
    if not elements or any((loop, x.attrs["index"]) not in lanes for x in elements):
        return False
    initial = loop.operands[0].operands
    with trace_before(loop) as outer:

        def first_state(tile: GridTile, slot: int) -> Value:
            x = initial[slot]
            cut = (lanes.get((loop, slot)),)
            if x.op is ops.broadcast and not x.operands[0].shape.dims:
                return ops.broadcast(outer.wrap(x.operands[0]), dims=tile_dims(x.shape.dims, cut, grid), dimensions=())
            return tile.of(outer.wrap(x), cut)

        def compute(tile: GridTile) -> list[Value]:
            state = ops.tuple_(*(first_state(tile, slot) for slot in range(len(initial))), *tile.starts)
            regions = _TileOfRegions(lanes, grid).attributes(loop, [type_of(state)] * 2)
            final = ops.while_(state, **regions)
            return [ops.get_tuple_element(final, index=x.attrs["index"]) for x in elements]

        outputs = [TiledOutput(x.shape.without_layout(), (lanes[loop, x.attrs["index"]],)) for x in elements]
        results = [outer.lift(x) for x in over_tiles(grid, outputs, compute)]
    for element, result in zip(elements, results):
        element.replace_with(result)
        element.erase_if_dead()
    return True


class _TileOfRegions:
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
