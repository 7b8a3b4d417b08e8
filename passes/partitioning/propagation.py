"""A sharding for every array, spread from the written ones through the ops, forwards and backwards.

As in XLA, a sharding only ever grows, and it crosses the ops that keep their elements before it crosses any other.
So in `w - rate * (x.T @ dy)` the gradient is split as `w` is, and not as the product's operands would have it.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Computation, Instruction
from ...ir.ops.opaque import written_attribute
from ...ir.types.shape import Shape
from ...ir.types.tuples import element_leaves
from .factors import Factor, factors_of
from .shardings import MeshAxis, Sharding, Split, parts_of, replicated, written_shardings

_TO_LOCAL = ("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape")
_TO_GLOBAL = ("SPMDShardToFullShape", "xla.sdy.LocalToGlobalShape")
_CHANGING_RANKS = (ops.dot, ops.convolution, ops.reduce, ops.gather, ops.scatter)


@dataclass(eq=False)
class Placement:
    """The sharding of one array. Values that only name the array share it."""

    shape: Shape
    sharding: Sharding
    is_fixed: bool = False
    ties: list[_Tie] = field(default_factory=list)


class _Tie(NamedTuple):
    placements: tuple[Placement, ...]
    factors: tuple[Factor, ...]
    priority: int  # the lowest first
    number: int  # its place in the program


def enters_manual_code(x: Instruction) -> bool:
    """Inside a `shard_map`, shapes are one device's already."""
    return written_attribute(x, "custom_call_target").strip('"') in _TO_LOCAL


def leaves_manual_code(x: Instruction) -> bool:
    return written_attribute(x, "custom_call_target").strip('"') in _TO_GLOBAL


def is_made_anywhere(x: Instruction) -> bool:
    """Each reader can make its own part of it, so it tells nothing about their shardings."""
    return x.op is ops.iota or (x.op is ops.broadcast and not x.operands[0].shape.rank) or x.op is ops.constant


def splits_of(factors: Sequence[Factor], shardings: Sequence[Sharding], order: Iterable[int]) -> list[Split]:
    """One for each factor. The arrays have their say in this order, and no axis of the mesh serves two factors."""
    splits: list[Split] = [()] * len(factors)
    for array in order:
        for at, factor in enumerate(factors):
            for axis in (axis for owner, axis in factor.places if owner == array):
                splits[at] = _grown(splits, at, shardings[array][axis], factor.divides)
    return splits


def _grown(splits: Sequence[Split], at: int, wish: Split, divides: int = 0) -> Split:
    """`splits[at]`, with as much more of `wish` as is free."""
    split = splits[at]
    if wish[: len(split)] != split:
        return split
    for axis in wish[len(split) :]:
        if any(axis in other for other in splits) or divides % parts_of((*split, axis)):
            break
        split = (*split, axis)
    return split


def sharding_between(whole: Shape, part: Shape, known: Sharding, mesh: Sequence[MeshAxis]) -> Sharding:
    """One that makes this part of the whole, along the mesh axes of `known` where they will do."""
    splits: list[Split] = [()] * whole.rank
    for at, (size, local) in enumerate(zip(whole.dims, part.dims)):
        for axis in (*known[at], *mesh):
            if local and (size // local) % parts_of((*splits[at], axis)) == 0:
                splits[at] = _grown(splits, at, (*splits[at], axis))
    return tuple(splits)


class Propagation:
    def __init__(self, entry: Computation, mesh: Split) -> None:
        self.placements: dict[Instruction, list[Placement]] = {}  # one for each leaf
        self._mesh = mesh
        self._ties: list[_Tie] = []
        self._visit(entry)
        self._spread()

    def of(self, values: Iterable[Instruction]) -> list[Placement]:
        return [placement for x in values for placement in self.placements[x]]

    def _visit(self, computation: Computation) -> None:
        for x in computation:
            if x in self.placements:  # the parameter of a loop's body
                continue
            if x.op is ops.get_tuple_element and "sharding" not in x.annotations:
                self.placements[x] = self._handed_on(x)
                continue
            own = self.placements[x] = self._new(x)
            if x.op in (ops.tuple_, ops.get_tuple_element, ops.opt_barrier) or (x.op is ops.copy and x.shape.is_tuple):
                self._tie_leaves(self._handed_on(x), own)
            elif x.has(CONTROL_FLOW):
                self._visit_regions(x)
            elif leaves_manual_code(x):
                self._leave_manual_code(x)
            elif not is_made_anywhere(x):
                repeats = x.op is ops.broadcast and x.shape.size > x.operands[0].shape.size
                priority = 2 if repeats else int(x.op in _CHANGING_RANKS)
                self._tie(self.of([*x.operands, x]), factors_of(x), priority)

    def _handed_on(self, x: Instruction) -> list[Placement]:
        leaves = self.of(x.operands)
        return (
            leaves[element_leaves(x.operands[0].shape, x.attrs["index"])] if x.op is ops.get_tuple_element else leaves
        )

    def _new(self, x: Instruction) -> list[Placement]:
        is_fixed = is_made_anywhere(x) or enters_manual_code(x)
        return [
            Placement(leaf, written or replicated(leaf), is_fixed or written is not None)
            for leaf, written in zip(x.shape.leaves(), written_shardings(x))
        ]

    def _visit_regions(self, x: Instruction) -> None:
        own = self.placements[x]
        for region, arguments in x.calls():
            for parameter, argument in zip(region.parameters, arguments):
                self.placements[parameter] = own if x.op is ops.while_ else self._new(parameter)
                self._tie_leaves(self.placements[argument], self.placements[parameter])
            self._visit(region)
            if region is not x.attrs.get("condition"):
                self._tie_leaves(self.placements[region.root], own)

    def _leave_manual_code(self, x: Instruction) -> None:
        for part, whole in zip(self.of(x.operands), self.placements[x]):
            if not whole.is_fixed:
                whole.sharding = sharding_between(whole.shape, part.shape, whole.sharding, self._mesh)
                whole.is_fixed = True

    def _tie_leaves(self, first: Sequence[Placement], second: Sequence[Placement]) -> None:
        for pair in zip(first, second):
            self._tie(pair, [Factor(((0, axis), (1, axis))) for axis in range(pair[0].shape.rank)], 0)

    def _tie(self, placements: Sequence[Placement], factors: Sequence[Factor], priority: int) -> None:
        if factors:
            self._ties.append(_Tie(tuple(placements), tuple(factors), priority, len(self._ties)))
            for placement in placements:
                placement.ties.append(self._ties[-1])

    def _spread(self) -> None:
        pending = [(tie.priority, tie.number) for tie in self._ties]
        heapq.heapify(pending)
        waiting = set(pending)
        while pending:
            waiting.remove(key := heapq.heappop(pending))
            for placement in _unify(self._ties[key[1]]):
                for key in {(tie.priority, tie.number) for tie in placement.ties} - waiting:
                    waiting.add(key)
                    heapq.heappush(pending, key)


def _unify(tie: _Tie) -> list[Placement]:
    """Gives the placements that have grown. Each takes what it can from the others, and from the largest first."""
    placements = tie.placements
    wishes = defaultdict(list)
    for factor in tie.factors:
        for (source, at), (target, axis) in itertools.permutations(factor.places, 2):
            if (wish := placements[source].sharding[at]) and not placements[target].is_fixed:
                wishes[placements[target]].append((-placements[source].shape.size, axis, wish, factor.divides))
    changed = []
    for placement, offers in wishes.items():
        splits = list(placement.sharding)
        for _, axis, wish, divides in sorted(offers, key=lambda offer: offer[0]):
            if placement.shape.dims[axis] > 1:
                splits[axis] = _grown(splits, axis, wish, divides)
        if tuple(splits) != placement.sharding:
            placement.sharding = tuple(splits)
            changed.append(placement)
    return changed
