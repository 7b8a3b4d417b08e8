"""The axes of a loop along which no element ever meets another, as along the one that `vmap` adds.

We call a position along such an axis a lane. `vmap` makes a `while` run until all lanes are done, and keeps the state
of those that are done:

    while any(running(state)): state = where(running(state), step(state), state)

That `any` is the one place where lanes may meet. It decides only how many trips they sit through, so a tile of lanes
may stop as soon as its own are done.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction, backward_slice, walk
from ...ir.core.regions import scalar_constant, single_op
from ...ir.program.cse_keys import cse_key
from ...ir.types.dtypes import PRED
from ..cleanup.loop_state import has_plain_state
from .links import links_of

LeafAxis = tuple[Instruction, int, int]  # a value, one of its leaves, and an axis of that
LaneAxes = dict[tuple[Instruction, int], int]  # the axis of each leaf that has lanes

_MOST_MOVES = 6  # between a test and the selection that it drives


def lane_axes(loop: Instruction) -> list[LaneAxes]:
    """Each way in which the loop falls apart into lanes."""
    inside = walk([loop], CONTROL_FLOW)
    if not all(_is_plain(x) for x in inside if x.has(CONTROL_FLOW)):
        return []
    sets = _AxisSets()
    tests = {test for x in inside if x.op is ops.while_ for test in _tests_of_lanes(x)}
    for x in inside:
        if x is not loop or x.op is ops.while_:
            sets.add(x, is_test=x in tests)
    found: dict[LeafAxis, LaneAxes] = {}
    spoiled = set(map(sets.find, sets.whole))
    for x in inside:
        for leaf, shape in enumerate(x.shape.leaves()):
            for axis in range(shape.rank):
                lanes = found.setdefault(first := sets.find((x, leaf, axis)), {})
                if lanes.setdefault((x, leaf), axis) != axis:
                    spoiled.add(first)
    on_state = dict.fromkeys(
        sets.find((loop, slot, axis)) for slot, x in enumerate(loop.shape.elements) for axis in range(x.rank)
    )
    return [found[first] for first in on_state if first not in spoiled]


def _is_plain(x: Instruction) -> bool:
    """Whether its regions take flat tuples, to which one more element can be added."""
    regions = x.regions
    wholes = [region.parameters[0].shape for region in regions]
    if x.op is ops.call or not all(y.is_tuple and not any(z.is_tuple for z in y.elements) for y in wholes):
        return False
    if x.op is ops.while_:
        return has_plain_state(x)
    parameters = [region.parameters[0] for region in regions]
    taken_apart = all(not y.is_root and all(z.op is ops.get_tuple_element for z in y.users) for y in parameters)
    return taken_apart and all(y.op is ops.tuple_ for y in x.operands[1:])


class _AxisSets:
    """Union-find over the axes that must be cut together."""

    def __init__(self) -> None:
        self._merged: dict[LeafAxis, LeafAxis] = {}
        self._first_leaves: dict[Instruction, list[int]] = {}  # of each element of a tuple
        self.whole: list[LeafAxis] = []  # those that some op needs whole

    def find(self, axis: LeafAxis) -> LeafAxis:
        first = axis
        while first in self._merged:
            first = self._merged[first]
        while axis != first:
            self._merged[axis], axis = first, self._merged[axis]
        return first

    def _unite(self, a: LeafAxis, b: LeafAxis) -> None:
        if (a := self.find(a)) != (b := self.find(b)):
            self._merged[a] = b

    def _same(self, x: Instruction, y: Instruction, first_leaf: int = 0) -> None:
        """`x` is the leaves of `y` from this one on."""
        for leaf, shape in enumerate(x.shape.leaves()):
            for axis in range(shape.rank):
                self._unite((x, leaf, axis), (y, first_leaf + leaf, axis))

    def add(self, x: Instruction, is_test: bool) -> None:
        if x.has(CONTROL_FLOW):
            for region, (given,) in x.calls():
                self._same(region.parameters[0], x if x.op is ops.while_ else given)
                self._same(region.root, region.root if region is x.attrs.get("condition") else x)
            self._same(x.operands[0], x if x.op is ops.while_ else x.operands[0])
        elif x.op is ops.get_tuple_element:
            whole = x.operands[0]
            if whole not in self._first_leaves:
                self._first_leaves[whole] = [0, *itertools.accumulate(len(y.leaves()) for y in whole.shape.elements)]
            self._same(x, whole, self._first_leaves[whole][x.attrs["index"]])
        elif x.op in (ops.tuple_, ops.opt_barrier):
            first = 0
            for operand in x.operands:
                self._same(operand, x, first)
                first += len(operand.shape.leaves())
        elif not is_test and x.op not in (ops.parameter, ops.constant):
            self._add_op(x)

    def _add_op(self, x: Instruction) -> None:
        leaves = range(len(x.shape.leaves()))
        linked = set()
        for link in links_of(x):
            if link.result is not None:
                places = [(slot, 0, axis) for slot, axis in enumerate(link.operands) if axis is not None]
                linked.update(places := places + [(-1, leaf, link.result) for leaf in leaves])
                for slot, leaf, axis in places:
                    self._unite((x if slot < 0 else x.operands[slot], leaf, axis), (x, 0, link.result))
        for slot, y in enumerate([x, *x.operands], -1):
            for leaf, shape in enumerate(y.shape.leaves()):
                self.whole += [(y, leaf, axis) for axis in range(shape.rank) if (slot, leaf, axis) not in linked]


def _tests_of_lanes(loop: Instruction) -> Iterator[Instruction]:
    """The `any` in its condition, if further trips change nothing that is seen of a lane for which that is false."""
    condition, body = loop.regions
    same = _ValueNumbers(loop)
    fixed = {slot for slot, x in enumerate(body.root.operands) if _slot_of(x) == slot}
    seen = {x.attrs["index"] for x in loop.users} - fixed
    for test in _conjuncts(condition.root):
        if _is_any(test) and (test.is_root or len(test.uses) == 1):
            running = _behind_moves(test.operands[0])
            needed = {_slot_of(x) for x in backward_slice([running])} - fixed - {None}
            if all(_is_kept(body, slot, same, same.of(running)) for slot in seen | needed):
                yield test


def _conjuncts(x: Instruction) -> list[Instruction]:
    is_only_tested = x.is_root or len(x.uses) == 1
    return [y for operand in x.operands for y in _conjuncts(operand)] if x.op is ops.and_ and is_only_tested else [x]


def _is_any(x: Instruction) -> bool:
    if x.op is not ops.reduce or x.shape.is_tuple or x.shape.dims or x.shape.dtype != PRED:
        return False
    first = scalar_constant(x.operands[1])
    return single_op(x.regions[0]) in (ops.or_, ops.maximum) and first is not None and not first


def _slot_of(x: Instruction) -> int | None:
    return x.attrs["index"] if x.op is ops.get_tuple_element and x.operands[0].op is ops.parameter else None


def _behind_moves(x: Instruction) -> Instruction:
    for _ in range(_MOST_MOVES):
        x = x.operands[0] if x.op in (ops.broadcast, ops.reshape) else x
    return x


def _is_kept(body: Computation, slot: int | None, same: _ValueNumbers, running: int) -> bool:
    new = body.root.operands[slot or 0]
    if new.op is not ops.select or _slot_of(new.operands[2]) != slot:
        return False
    return same.of(_behind_moves(new.operands[0])) == running


class _ValueNumbers:
    """Equal for values of the condition and of the body that are the same function of the state."""

    def __init__(self, loop: Instruction) -> None:
        self._loop = loop
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Instruction, int] = {}

    def of(self, x: Instruction) -> int:
        for y in [] if x in self._known else backward_slice([x]):
            if y not in self._known:
                self._known[y] = self._numbers.setdefault(self._key(y), len(self._numbers))
        return self._known[x]

    def _key(self, x: Instruction) -> Hashable:
        """What has been moved out of the body counts as what it was there."""
        slot = _slot_of(x)
        if slot is not None and _slot_of(self._loop.regions[1].root.operands[slot]) == slot:
            return self._outer_key(self._loop.operands[0].operands[slot], _MOST_MOVES)
        return x if x.has_effects else (cse_key(x), *(self._known[y] for y in x.operands))

    def _outer_key(self, x: Instruction, depth: int) -> Hashable:
        if not depth or not (x.op.elementwise or x.op in (ops.broadcast, ops.constant)):
            return x
        keys = (self._outer_key(y, depth - 1) for y in x.operands)
        return cse_key(x), *(self._numbers.setdefault(key, len(self._numbers)) for key in keys)
