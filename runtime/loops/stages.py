"""A fusion as a sequence of loop nests, its stages: which members are kept in scratch, and which share a nest.

A nest computes each element from the inputs by recursion, so a member needs memory only if that would be wrong or
wasteful. A softmax, `e = exp(x - x.max(1)); e / e.sum(1)`, takes three stages over each tile of rows:

1. The maximum is kept, since no element of `e` can be computed before its row's is complete.
2. The sum is kept for the same reason. So is `e`, which two stages need and which is too costly to compute twice.
3. The quotient is written to the output.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.plan.tiling import Tiling, is_view, reads_in_step, space_of
from ...ir.types.shape import Shape
from ..llvm import elementwise

# Machine instructions. Anything cheaper is computed again wherever it is needed: a store and a load cost about as much.
_WORTH_KEEPING = 8
_MOST_COST = 1 << 20  # costs are summed along every path, which can grow exponentially
_STEP_COST = 2  # of one step of a dot or a window, or of one test of a position


class Root(NamedTuple):
    """Something that a nest writes."""

    value: Instruction
    output: int | None  # which of the fusion's outputs it is; None if it is kept in scratch
    reduces: bool = False  # the nest runs over the value's operand, and sums it up

    @property
    def looped(self) -> Instruction:
        """The value that the nest computes at each of its positions."""
        x = self.value
        if x.has(Trait.UPDATES):
            return x.update
        return x.operands[0] if self.reduces else x

    @property
    def reduced(self) -> tuple[int, ...]:
        return self.value.attrs["dimensions"] if self.reduces else ()


class Stage(NamedTuple):
    """One loop nest."""

    roots: list[Root]
    space: Shape  # what it loops over
    tiled: tuple[int, ...]  # its axis for each axis of the tiling

    @property
    def scatter(self) -> Instruction | None:
        return self.roots[0].value if self.roots[0].value.op is ops.scatter else None


def reads_per_element(x: Instruction) -> int:
    """How many elements of an operand a nest reads for one element of `x`."""
    return 1 if x.op is ops.reduce else x.reduction_size  # the nest itself runs over a reduce's operand


def own_cost(x: Instruction) -> int:
    """Machine instructions for one vector of results, without those of its operands."""
    if x.op.elementwise:
        return elementwise.cost(x)
    return 0 if is_view(x) or x.op is ops.copy else _STEP_COST * reads_per_element(x)


def plan_stages(
    members: Sequence[Instruction], outputs: Sequence[Instruction], tiling: Tiling, in_place: Set[int]
) -> list[Stage]:
    """The outputs that are `in_place` wait for the last nest of their size, which is the last to read their inputs."""
    read = {operand for member in members for operand in member.operands}
    kept = {x for x in members if _has_own_nest(x) and x in read}
    kept |= _worth_keeping(members, _stages(members, outputs, tiling, kept, in_place), kept, tiling)
    return _stages(members, outputs, tiling, kept, in_place)


def _has_own_nest(x: Instruction) -> bool:
    """A sum must be complete before it is read, and a dot wants its lanes along another axis than its readers may."""
    return x.op is ops.reduce or (x.op is ops.dot and x.reduction_size > 1)


def _in_step(x: Instruction, operand: Instruction) -> bool:
    """Whether `x` reads this operand at its own position in the nest."""
    return (reads_in_step(x) or x.op is ops.reduce) and operand.shape.dims == space_of(x).dims


def _stages(
    members: Sequence[Instruction],
    outputs: Sequence[Instruction],
    tiling: Tiling,
    kept: set[Instruction],
    in_place: Set[int],
) -> list[Stage]:
    """Each root runs at the first level that has what it reads. Roots of one level and one space share a nest.

    In a softmax, `e` is computed at level 1, where its sum can already take it element by element. That sum is also
    computed at level 1, but nothing can read it before level 2.
    """
    computed_at: dict[Instruction, int] = {}  # the first level at which a member can be computed
    ready_in_step: dict[Instruction, int] = {}  # at which a nest can read it at the nest's own position
    ready_anywhere: dict[Instruction, int] = {}  # and at any position
    found: dict[tuple[int, Hashable], Stage] = {}

    def add(root: Root, level: int) -> None:
        x = root.value
        space = root.looped.shape
        tiled = tiling.axes.get(x, ())
        if x.op is ops.reduce and not root.reduces:
            # It is copied from scratch, and the tiling names its operand's axes.
            along = x.index_maps()[0].along
            tiled = tuple(along[axis] or 0 for axis in tiled)
        alone = x if x.op is ops.dot or x.has(Trait.UPDATES) else None
        found.setdefault((level, (space.dims, tiled, alone)), Stage([], space, tiled)).roots.append(root)

    for x in members:
        ready = ((ready_in_step if _in_step(x, y) else ready_anywhere).get(y, 0) for y in x.operands)
        level = max(ready, default=0)
        computed_at[x] = level
        if x in kept:
            add(Root(x, output=None, reduces=x.op is ops.reduce), level)
            ready_in_step[x] = level + 1 if _has_own_nest(x) else level
            ready_anywhere[x] = level + 1
        else:
            ready_in_step[x] = level
            ready_anywhere[x] = max((ready_anywhere.get(y, 0) for y in x.operands), default=0)
    last_levels: dict[Hashable, int] = {}  # by size
    for x in (*outputs, *kept):
        dims = space_of(x).dims
        last_levels[dims] = max(last_levels.get(dims, 0), computed_at.get(x, 0))
    for number, x in enumerate(outputs):
        level = ready_in_step.get(x, 0)
        if number in in_place:
            level = max(level, last_levels[x.shape.dims])
        add(Root(x, number, reduces=x.op is ops.reduce and x not in kept), level)
    return [found[key] for key in sorted(found, key=lambda key: key[0])]


def _total_costs(members: Sequence[Instruction], kept: set[Instruction]) -> dict[Instruction, int]:
    """Of each member and all that is computed for it."""
    costs: dict[Instruction, int] = {}
    for x in members:
        of_operands = sum(costs.get(y, 0) for y in set(x.operands) - kept)
        costs[x] = min(own_cost(x) + of_operands, _MOST_COST)
    return costs


def _worth_keeping(
    members: Sequence[Instruction], stages: list[Stage], kept: set[Instruction], tiling: Tiling
) -> set[Instruction]:
    """Members that are costly, and would otherwise be computed several times.

    A site is a place in the code that computes a member. Each stage is the site of its roots, and sites pass from
    readers to operands. In `e = exp(x); e[1:] - e[:-1]`, each slice reads `e` at a position of its own, which makes
    two sites of one.
    """
    costs = _total_costs(members, kept)
    sites: dict[Instruction, set[Hashable]] = {x: set() for x in members}
    for number, stage in enumerate(stages):
        for root in stage.roots:
            if root.value in sites and (root.output is None or root.value not in kept):
                sites[root.value].add(number)
    broadcast: set[Instruction] = set()  # each of their elements is computed many times at one site
    more: set[Instruction] = set()
    for x in reversed(members):
        may_keep = x in tiling.axes and x not in kept and not is_view(x) and x.op is not ops.reduce
        if x in broadcast:
            pays = costs[x] >= _WORTH_KEEPING or (costs[x] > 1 and x.shape.size > 1)
        else:
            pays = costs[x] >= _WORTH_KEEPING and len(sites[x]) > 1
        if may_keep and pays:
            more.add(x)
            sites[x] = {x}
            broadcast.discard(x)
        for operand in sites.keys() & set(x.operands) - kept:
            shares_site = _in_step(x, operand) or operand.shape.size == 1
            sites[operand] |= sites[x] if shares_site else {(x, site) for site in sites[x]}
            spreads = x.shape.size > operand.shape.size and x.op not in (ops.concatenate, ops.pad)
            if x in broadcast or spreads:
                broadcast.add(operand)
    return more
