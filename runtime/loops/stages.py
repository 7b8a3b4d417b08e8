"""A fusion as a sequence of loop nests: which members are kept in scratch, and which share a nest."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.plan.tiling import Tiling, is_view, space_of
from ...ir.types.shape import Shape
from . import elementwise

WORTH_KEEPING = 8  # machine instructions: anything cheaper is computed again wherever it is needed


class Root(NamedTuple):
    """Something that a nest writes."""

    value: Instruction
    output: int | None  # None for scratch
    reduces: bool = False

    @property
    def looped(self) -> Instruction:
        """The value that the nest computes at each of its positions."""
        x = self.value
        if x.op in (ops.dynamic_update_slice, ops.scatter):
            return x.operands[1 if x.op is ops.dynamic_update_slice else 2]
        return x.operands[0] if self.reduces else x

    @property
    def reduced(self) -> tuple[int, ...]:
        return self.value.attrs["dimensions"] if self.reduces else ()


class Stage(NamedTuple):
    """One loop nest."""

    roots: list[Root]
    space: Shape
    tiled: tuple[int, ...]  # its axis for each axis of the tiling

    @property
    def scatter(self) -> Instruction | None:
        return self.roots[0].value if self.roots[0].value.op is ops.scatter else None


def repeats(x: Instruction) -> int:
    """How many elements of an operand go into one of the result's."""
    return x.index_maps()[0].terms if x.op in (ops.dot, ops.reduce_window) else 1


def own_cost(x: Instruction) -> int:
    """Machine instructions for one vector of results, without those of its operands."""
    if x.op.elementwise:
        return elementwise.cost(x)
    return 0 if is_view(x) or x.op is ops.copy else 2 * repeats(x)


def plan_stages(members: Sequence[Instruction], outputs: Sequence[Instruction], tiling: Tiling) -> list[Stage]:
    read = {operand for member in members for operand in member.operands}
    kept = {x for x in members if x.op in (ops.reduce, ops.dot) and x in read}
    kept |= _worth_keeping(members, _stages(members, outputs, tiling, kept), kept, tiling)
    return _stages(members, outputs, tiling, kept)


def _in_step(x: Instruction, operand: Instruction) -> bool:
    """Whether `x` reads this operand at its own position in the nest."""
    same = x.op.elementwise or x.op in (ops.copy, ops.bitcast_convert, ops.reduce)
    return same and operand.shape.dims == space_of(x).dims


def _stages(
    members: Sequence[Instruction], outputs: Sequence[Instruction], tiling: Tiling, kept: set[Instruction]
) -> list[Stage]:
    """Each root runs at the first level that has what it reads. Roots of one level and one space share a nest."""
    here: dict[Instruction, int] = {}  # the first level that can have a member's value at its own position
    anywhere: dict[Instruction, int] = {}  # and at any position
    found: dict[Hashable, tuple[int, Stage]] = {}

    def add(root: Root, level: int) -> None:
        x, space, tiled = root.value, root.looped.shape, tiling.axes.get(root.value, ())
        if x.op is ops.reduce and not root.reduces:
            tiled = tuple(x.axis_maps()[0][axis] or 0 for axis in tiled)
        alone = x if x.op in (ops.dot, ops.scatter, ops.dynamic_update_slice) else None
        found.setdefault((level, space.dims, tiled, alone), (level, Stage([], space, tiled)))[1].roots.append(root)

    for x in members:
        here[x] = max([(here if _in_step(x, y) else anywhere).get(y, 0) for y in x.operands], default=0)
        anywhere[x] = max([anywhere.get(y, 0) for y in x.operands], default=0)
        if x in kept:
            add(Root(x, None, x.op is ops.reduce), here[x])
            anywhere[x] = here[x] + 1
            here[x] += x.op in (ops.reduce, ops.dot)
    for number, x in enumerate(outputs):
        add(Root(x, number, x.op is ops.reduce and x not in kept), here.get(x, 0))
    return [stage for _, stage in sorted(found.values(), key=lambda entry: entry[0])]


def _worth_keeping(
    members: Sequence[Instruction], stages: list[Stage], kept: set[Instruction], tiling: Tiling
) -> set[Instruction]:
    """Members that are dear, and would otherwise be computed several times."""
    costs: dict[Instruction, int] = {}
    for x in members:
        costs[x] = min(own_cost(x) + sum(costs.get(y, 0) for y in set(x.operands) - kept), 1 << 20)
    sites: dict[Instruction, set[Hashable]] = {x: set() for x in members}  # where each is computed
    for number, stage in enumerate(stages):
        for root in stage.roots:
            if root.value in sites and (root.output is None or root.value not in kept):
                sites[root.value].add(number)
    repeated: set[Instruction] = set()  # behind a broadcast
    more: set[Instruction] = set()
    for x in reversed(members):
        if x in tiling.axes and x not in kept and not is_view(x) and x.op is not ops.reduce:
            dear = costs[x] >= WORTH_KEEPING or (x in repeated and costs[x] > 1 and x.shape.size > 1)
            if dear and (len(sites[x]) > 1 or x in repeated):
                more.add(x)
                sites[x] = {x}
                repeated.discard(x)
        for operand in sites.keys() & set(x.operands) - kept:
            same = _in_step(x, operand) or operand.shape.size == 1
            sites[operand] |= sites[x] if same else {(x, site) for site in sites[x]}
            if x in repeated or (x.shape.size > operand.shape.size and x.op not in (ops.concatenate, ops.pad)):
                repeated.add(operand)
    return more
