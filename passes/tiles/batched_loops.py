"""A loop whose lanes never meet, such as one under `vmap`, runs whole on one tile of lanes after another.

The tile's state stays in the cache or in registers, threads need not wait for each other on every trip, and a tile
stops when its own lanes are done. The tile also goes through what makes and reads a `scan`'s stacked arrays, and that
may be another loop, as the backward sweep of a gradient is.

To the region that grows around it, a loop's state is one value, and each way to cut it into lanes is one of its axes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction, walk
from ...ir.core.traits import Trait
from ...ir.plan.target import Abilities
from ...ir.program.program import Program
from ...ir.program.trace import Value, type_of
from ...ir.types.shape import Shape
from ..cleanup.trip_counts import trip_count
from .grids import GridAxis, GridTile
from .lanes import LaneAxes, lane_axes
from .links import AxisLink, runs_in_a_tile
from .loop_twins import TileOfRegions
from .padding import PaddedParts
from .region_loops import run_by_tiles, tile_of_op
from .regions import GraphFacts, Links, TiledRegion, grow_from

_VECTOR = 16  # lanes: the fewest in a tile, unless each is long
_LONG_LANE = 1 << 10  # elements of a value
_TILE = 1 << 9  # elements of the largest value, which leaves room for some ten in the first-level cache
_DIVERGENT_TILE = 1 << 6  # the same, where a tile waits for its slowest lane
_LEAST_WORK = 1 << 18  # elements that all trips compute together
_WORTH_COPYING = 8  # and for each element that is copied into the tiles or out of them
_USUAL_TRIPS = 16  # of a loop that does not say
_STEP_WORK = 8  # in elements, for each op, whatever its size
_PACKING_WORK = 8  # for each element of a product's operand that all lanes share
_PRODUCTS_IN_AN_ELEMENT = 4  # multiply-adds that take as long as an element of another op
_MOST_REPEATED = 0.25  # of a tile's work, which every tile does again
_MOST_STATE = 1 << 22  # bytes of a tile
_STACKED = 8  # elements to a lane, of the arrays that the region follows
_CACHE_SHARE = 0.5  # of the second level, for a tile's state


class _LoopCut(NamedTuple):
    """One way to cut a loop."""

    axes: LaneAxes
    units: int
    fewest: int  # lanes in a tile
    wanted: float
    lane_bytes: float  # of the state
    work: float


def tile_batched_loop(program: Program, loop: Instruction) -> bool:
    abilities = program.target.abilities
    ways = _ways_to_cut(loop, abilities, _LEAST_WORK)
    state = loop.operands[0]
    if not ways or loop.parent is None or len(state.uses) > 1:
        return False
    units = ways[0].units
    facts = _FactsWithLoops(loop.parent, abilities, loop, ways[0])
    region = grow_from(state, (facts.links(state)[0],), [units], _STACKED * units, facts)
    if region is None:
        return False
    loops = [facts.ways(x)[cut[0] or 0] for x, cut in region.members if x.op is ops.while_]
    if sum(lanes.work for lanes in loops) < _WORTH_COPYING * _copied(region):
        return False
    padding = PaddedParts(program, loop.parent)
    if not padding.allows(region) or padding.lies_across(region):
        return False
    padding.mask_inputs(region, facts)
    run_by_tiles(region, [_grid_axis(loops, abilities)], tile_of=facts.tile_of, padding=padding)
    return True


def _copied(region: TiledRegion) -> int:
    """Elements of the loops' states that they could have used where they lie."""
    inside = {x for x, _ in region.members}
    states = [(x, link) for (x, _), (link,) in region.members.items() if x.op is ops.tuple_ and link]
    given = [y for x, link in states for y, axis in zip(x.operands, link.operands) if axis is not None]
    taken = [x for x, _ in region.outputs if x.op is ops.get_tuple_element]
    return sum(x.shape.size for x in [*set(given) - inside, *taken])


def _ways_to_cut(loop: Instruction, abilities: Abilities, least_work: int) -> list[_LoopCut]:
    inside = walk([loop], CONTROL_FLOW)
    computed = [x for x in inside if not x.has(Trait.NAMES_MEMORY) and not x.has(CONTROL_FLOW)]
    trips = [trip_count(x) for x in inside if x.op is ops.while_]
    rounds = (_USUAL_TRIPS if trips[0] is None else trips[0]) * max((count or 1 for count in trips[1:]), default=1)
    if rounds < 2 or not all(x.shape.is_static for x in inside) or not loop.users:
        return []
    work = rounds * sum(map(_work, computed))
    if work < least_work or max((_touched(x).size for x in computed), default=0) < 2 * _VECTOR or loop.has_effects:
        return []
    ways = (_sized(loop, computed, axes, work, diverges=None in trips) for axes in lane_axes(loop))
    ways = [lanes for lanes in ways if lanes and _pays(loop, lanes, abilities)]
    return ways if ways and all(runs_in_a_tile(x, abilities) for x in computed) else []


def _touched(x: Instruction) -> Shape:
    return (x.update if x.has(Trait.UPDATES) else x.operands[0] if x.op is ops.reduce else x).shape.leaves()[0]


def _work(x: Instruction) -> float:
    if x.has(Trait.VIEW) or not x.shape.leaves():
        return 0
    return _touched(x).size * (max(x.reduction_size / _PRODUCTS_IN_AN_ELEMENT, 1) if x.has(Trait.CONTRACTS) else 1)


def _sized(
    loop: Instruction, computed: Sequence[Instruction], lanes: LaneAxes, work: float, diverges: bool
) -> _LoopCut | None:
    units = math.gcd(*(x.shape.leaves()[leaf].dims[axis] for (x, leaf), axis in lanes.items()))
    own = [x for x in computed if (x, 0) in lanes]
    if not own or units < 2:
        return None
    shared = (y for x in own if x.has(Trait.CONTRACTS) for y in x.operands if (y, 0) not in lanes)
    repeated = sum(_work(x) for x in computed if (x, 0) not in lanes and x.op is not ops.reduce)
    repeated += _PACKING_WORK * sum(y.shape.size for y in shared) + _STEP_WORK * sum(map(bool, map(_work, own)))
    lane = max(_touched(x).size for x in own) / units
    multiple = 1 if lane >= _LONG_LANE else _VECTOR
    fewest = max(repeated / _MOST_REPEATED / max(sum(map(_work, own)) / units, 1), multiple)
    wanted = min((_DIVERGENT_TILE if diverges else _TILE) / lane, units / 4)
    state = sum(x.nbytes for slot, x in enumerate(loop.shape.elements) if (loop, slot) in lanes)
    return _LoopCut(lanes, units, multiple * math.ceil(fewest / multiple), wanted, state / units, work)


def _grid_axis(loops: Sequence[_LoopCut], abilities: Abilities) -> GridAxis:
    cached = _CACHE_SHARE * abilities.machine.second_level_bytes / max(lanes.lane_bytes for lanes in loops)
    fewest = max(lanes.fewest for lanes in loops)
    wanted = max(min(cached, *(lanes.wanted for lanes in loops)), fewest)
    multiple = 1 if fewest % _VECTOR else _VECTOR
    return GridAxis.near(loops[0].units, multiple * math.ceil(wanted / multiple), multiple)


def _pays(loop: Instruction, lanes: _LoopCut, abilities: Abilities) -> bool:
    """What has no lanes must not be read afterwards, since every tile would give it."""
    along = _grid_axis([lanes], abilities)
    is_even = along.count > 1 and along.overlap <= _MOST_REPEATED * along.units
    fits = lanes.lane_bytes * along.extent <= _MOST_STATE
    return is_even and fits and all((loop, x.attrs["index"]) in lanes.axes for x in loop.users)


class _FactsWithLoops(GraphFacts):
    """Products stay outside: a tile of lanes is too small for them."""

    def __init__(self, computation: Computation, abilities: Abilities, first: Instruction, lanes: _LoopCut) -> None:
        super().__init__(computation, abilities)
        self._units = lanes.units
        self._ways = {first: [lanes]}

    def ways(self, loop: Instruction) -> list[_LoopCut]:
        if loop not in self._ways:
            self._ways[loop] = [x for x in _ways_to_cut(loop, self._abilities, 0) if x.units == self._units]
        return self._ways[loop]

    def links(self, x: Instruction) -> list[AxisLink]:
        if x.op is ops.while_:
            return [AxisLink((way,), way) for way in range(len(self.ways(x)))]
        if x.op is ops.tuple_ and len(x.uses) == 1 and (loop := x.users[0]).op is ops.while_:
            slots = range(len(x.operands))
            cuts = (tuple(lanes.axes.get((loop, slot)) for slot in slots) for lanes in self.ways(loop))
            return [AxisLink(cut, way) for way, cut in enumerate(cuts)]
        return [] if x.has(Trait.CONTRACTS) else super().links(x)

    def axis_of_element(self, x: Instruction, axis: int) -> int:
        whole = x.operands[0]
        return self.ways(whole)[axis].axes[whole, x.attrs["index"]] if whole.op is ops.while_ else axis

    def tile_of(self, x: Instruction, links: Links, operands: list[Value], tile: GridTile) -> Value:
        (link,) = links
        if x.op is ops.tuple_:
            return ops.tuple_(*operands, *tile.starts)
        if x.op is ops.while_ and link:
            twins = TileOfRegions(self.ways(x)[link.result or 0].axes, tile.grid)
            return ops.while_(*operands, **twins.attributes(x, [type_of(*operands)] * 2))
        return tile_of_op(x, links, operands, tile)
