"""Which ops can follow a large value through one tile.

For `softmax(q @ k.T) @ v`, the seed is the first product, and the grid runs along its rows. Going forwards, every op
has a link along those rows, so all join. Going backwards, `q` is sliced, and `k` and `v` are needed whole. A mask that
is made from iotas is made again for each tile. In the gradient, `p.T @ g` sums over the rows. It joins too, but gives
only a part of its result for each tile, so nothing that reads it can join.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.traits import Trait
from ...ir.plan.target import Abilities
from .grids import AxesOnGrid
from .links import AxisLink, links_of, runs_in_a_tile

Links = tuple[AxisLink | None, ...]  # one for each axis of the grid
TiledValue = tuple[Instruction, AxesOnGrid]

_MOST_MEMBERS = 150
_MOST_MOVED = 2000  # instructions that must wait for the loop, which keeps the pass linear


def result_cut(links: Links) -> AxesOnGrid:
    return tuple([link and link.result for link in links])


def operand_cut(links: Links, slot: int) -> AxesOnGrid:
    return tuple([link and link.operands[slot] for link in links])


def is_cheap(x: Instruction) -> bool:
    return x.op.elementwise or x.op is ops.iota or x.has(Trait.REARRANGES)


class GraphFacts:
    """What is asked again and again of one computation."""

    def __init__(self, computation: Computation, abilities: Abilities) -> None:
        self.computation = computation
        self._abilities = abilities
        self._links: dict[Instruction, list[AxisLink]] = {}
        self.refresh()

    def refresh(self) -> None:
        self.positions = {x: position for position, x in enumerate(self.computation)}
        self.source_sizes: dict[Instruction, int] = {}  # of the largest array that it is cheaply made from
        for x in self.positions:
            own = sum(leaf.size for leaf in x.shape.leaves())
            sources = (self.source_sizes[y] for y in x.operands)
            self.source_sizes[x] = min(max(sources, default=0), own) if is_cheap(x) else own

    def links(self, x: Instruction) -> list[AxisLink]:
        if x not in self._links:
            links = links_of(x)
            self._links[x] = links if links and runs_in_a_tile(x, self._abilities) else []
        return self._links[x]

    def axis_of_element(self, x: Instruction, axis: int) -> int:
        """Of an element of a tuple that is cut along `axis`."""
        return axis


class TiledRegion(NamedTuple):
    units: Sequence[int]  # of each axis of the grid
    members: dict[TiledValue, Links]  # in order. A cheap one may come with several cuts.
    outputs: Sequence[TiledValue]
    waiting: Sequence[Instruction]  # what stands among the members, and needs an output
    last: Instruction
    followers: Set[Instruction]  # the seed, and the members that depend on it


def grow(seed: Instruction, axes: Sequence[int], facts: GraphFacts) -> TiledRegion | None:
    """The region in which the grid runs along these axes of the seed."""
    units = [seed.shape.dims[axis] for axis in axes]
    if (links := _links_for(seed, tuple(axes), units, facts)) is None:
        return None
    return grow_from(seed, links, units, seed.shape.size, facts)


def grow_from(
    seed: Instruction, links: Links, units: Sequence[int], large: int, facts: GraphFacts
) -> TiledRegion | None:
    """It takes in what makes or reads values with a `large` number of elements."""
    members, waiting = _forwards(seed, links, units, large, facts)
    last = next(reversed(members))
    leaving = (x for x in members if x.is_root or any(user not in members for user in x.users))
    outputs = [(x, result_cut(members[x])) for x in leaving]
    if any(x.shape.is_tuple for x, _ in outputs):
        return None
    waiting = [x for x in waiting if facts.positions[x] < facts.positions[last]]
    return TiledRegion(units, _backwards(members, large, units, facts), outputs, waiting, last, members.keys())


def _fits(x: Instruction, link: AxisLink, units: int) -> bool:
    axes = zip([*x.operands, x], [*link.operands, link.result])
    return all(y.shape.dims[axis] % units == 0 for y, axis in axes if axis is not None and not y.shape.is_tuple)


def _links_for(x: Instruction, cut: AxesOnGrid, units: Sequence[int], facts: GraphFacts) -> Links | None:
    """Those by which `x` gives a tile with this cut."""
    by_axis = {link.result: link for link in facts.links(x) if link.result is not None}
    if not all(axis is None or (axis in by_axis and _fits(x, by_axis[axis], size)) for axis, size in zip(cut, units)):
        return None
    return tuple([None if axis is None else by_axis[axis] for axis in cut])


def _updates_a_part(x: Instruction, facts: GraphFacts) -> bool:
    """Of an array that is in memory already."""
    return x.op is ops.dynamic_update_slice and x.update.shape.size < x.shape.size <= facts.source_sizes[x.operands[0]]


def _following(
    x: Instruction, members: Mapping[Instruction, Links], units: Sequence[int], facts: GraphFacts
) -> Links | None:
    """Those by which `x` takes the tiles of the members that it reads."""
    cuts = {slot: result_cut(members[y]) for slot, y in enumerate(x.operands) if y in members}
    if any(None in cut for cut in cuts.values()):  # a sum that is not finished
        return None
    if 0 not in cuts and _updates_a_part(x, facts):  # the tiles would copy all that it leaves in place
        return None
    if x.op is ops.get_tuple_element:
        return tuple([AxisLink((axis,), facts.axis_of_element(x, axis or 0)) for axis in cuts[0]])
    found = []
    for at, size in enumerate(units):
        matching = (
            link for link in facts.links(x) if all(link.operands[slot] == cut[at] for slot, cut in cuts.items())
        )
        if (link := next(matching, None)) is None or not _fits(x, link, size):
            return None
        found.append(link)
    return tuple(found)


def _forwards(
    seed: Instruction, first: Links, units: Sequence[int], least: int, facts: GraphFacts
) -> tuple[dict[Instruction, Links], list[Instruction]]:
    """All that reads a large member and can join, with the small values between. And what has to wait for those."""
    members = {seed: first}
    large = {seed}
    needed = {seed}
    waiting: dict[Instruction, None] = {}
    unseen = set(seed.users)  # readers of large members
    queue = sorted((facts.positions[x], x) for x in seed.users)
    queued = set(unseen)
    while unseen and len(waiting) < _MOST_MOVED:
        _, x = heapq.heappop(queue)
        unseen.discard(x)
        has_room = len(members) < _MOST_MEMBERS or x.op in (ops.get_tuple_element, ops.while_)
        may_join = has_room and not any(y in waiting for y in x.operands)
        links = _following(x, members, units, facts) if may_join else None
        if links is None and x.has_effects:
            break
        if links is None:
            waiting[x] = None
        else:
            members[x] = links
            if any(y in large for y in x.operands):
                needed.add(x)
                if x.shape.is_tuple or x.shape.size >= least:
                    large.add(x)
                    unseen.update(x.users)
        for user in set(x.users) - queued:
            queued.add(user)
            heapq.heappush(queue, (facts.positions[user], user))
    for x in reversed(members):
        needed.update(x.operands if x in needed else ())
    dropped = members.keys() - needed
    return {x: members[x] for x in members if x in needed}, sorted(
        [*waiting, *dropped], key=facts.positions.__getitem__
    )


def _backwards(
    joined: Mapping[Instruction, Links], large: int, units: Sequence[int], facts: GraphFacts
) -> dict[TiledValue, Links]:
    """Also what is cheap to make from smaller arrays, and the large values that only members read."""
    members: dict[TiledValue, Links] = {}
    cuts = {x: {result_cut(links): None} for x, links in joined.items()}
    queue = sorted((-facts.positions[x], x) for x in joined)
    inside = set(joined)
    while queue:
        _, x = heapq.heappop(queue)
        for cut in cuts[x]:
            links = joined.get(x)
            if links is None and not x.shape.is_tuple and len(members) < 2 * _MOST_MEMBERS:
                is_private = len(cuts[x]) == 1 and inside.issuperset(x.users) and not x.is_root
                widens = is_cheap(x) and not x.has(Trait.REARRANGES)
                is_made_here = is_private and (x.shape.size >= large or widens) and None not in cut
                is_remade = facts.source_sizes[x] < x.shape.size and any(axis is not None for axis in cut)
                links = _links_for(x, cut, units, facts) if is_made_here or is_remade else None
                inside |= {x} if links and is_private else set()
            if links is None:
                continue
            members[x, cut] = links
            for slot, y in enumerate(x.operands):
                if y not in cuts:
                    heapq.heappush(queue, (-facts.positions[y], y))
                cuts.setdefault(y, {})[operand_cut(links, slot)] = None
    return dict(reversed(members.items()))
