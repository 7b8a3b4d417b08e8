"""Planning a fusion's loops: which members are kept in scratch, which share a loop nest, and how each nest runs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import ops
from ...ir.graph import Instruction
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.products import dot_axes
from ...ir.shape import Shape, order_of
from ...ir.tiling import Tiling, is_view, space_of
from . import elementwise
from .arrays import NEAR, Array

WORTH_KEEPING = 8  # machine instructions: anything cheaper is computed again wherever it is needed
TINY = 16  # elements of a nest that may be written out one by one


class Root(NamedTuple):
    """Something that a nest writes."""

    value: Instruction
    output: int | None  # None for scratch
    reduces: bool = False


class Access(NamedTuple):
    """How a load or a store moves with each axis of a nest; None where it jumps about."""

    strides: tuple[int | None, ...]
    weight: int  # how many times it happens for one element
    direct: bool  # it is a load that is made once for each element, whatever the position


@dataclass
class Stage:
    """One loop nest."""

    roots: list[Root]
    space: Shape
    tiled: tuple[int, ...]  # its axis for each axis of the tiling
    dims: list[int] = field(default_factory=list)  # those of `space`, once neighbours in memory have been joined
    order: list[int] = field(default_factory=list)  # of the loops, from the outside in
    vector: int | None = None
    lanes: int = 1
    blocked: list[int] = field(default_factory=list)  # axes along which some operand is consecutive
    cost: int = 0  # machine instructions for one vector


def loop_space(root: Root) -> Shape:
    x = root.value
    if x.op is ops.dynamic_update_slice or x.op is ops.scatter:
        return x.operands[1 if x.op is ops.dynamic_update_slice else 2].shape
    return space_of(x) if root.reduces else x.shape


def _own_cost(x: Instruction) -> int:
    return elementwise.cost(x) if x.op.elementwise else 0 if is_view(x) or x.op is ops.copy else 4 * _repeats(x)


def _repeats(x: Instruction) -> int:
    """How many operand elements go into one of the result's."""
    if x.op is ops.dot:
        return math.prod(x.operands[0].shape.dims[axis] for axis in x.attrs["lhs_contracting_dims"])
    return math.prod(x.attrs["window_size"]) if x.op is ops.reduce_window else 1


def _in_step(x: Instruction, operand: Instruction) -> bool:
    """Whether `x` reads this operand at its own loop position."""
    same = x.op.elementwise or x.op in (ops.copy, ops.bitcast_convert, ops.reduce)
    return same and operand.shape.dims == space_of(x).dims


def plan_stages(members: Sequence[Instruction], outputs: Sequence[Instruction], tiling: Tiling) -> list[Stage]:
    inside = set(members)
    read = {operand for member in members for operand in member.operands}
    kept = {x for x in members if x.op in (ops.reduce, ops.dot) and x in read and x in tiling.axes}
    if len(members) > 1:
        kept |= _worth_keeping(members, _stages(members, outputs, tiling, kept), kept, tiling, inside)
    return _stages(members, outputs, tiling, kept)


def _stages(
    members: Sequence[Instruction], outputs: Sequence[Instruction], tiling: Tiling, kept: set[Instruction]
) -> list[Stage]:
    here: dict[Instruction, int] = {}  # the first level that can have a member's value at its own position
    anywhere: dict[Instruction, int] = {}
    found: dict[Hashable, tuple[int, Stage]] = {}

    def add(root: Root, level: int) -> None:
        x, space = root.value, loop_space(root)
        tiled = tiling.axes.get(x, ())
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
        add(Root(x, number, x.op is ops.reduce and x in here and x not in kept), here.get(x, 0))
    return [stage for _, stage in sorted(found.values(), key=lambda entry: entry[0])]


def _worth_keeping(
    members: Sequence[Instruction],
    stages: list[Stage],
    kept: set[Instruction],
    tiling: Tiling,
    inside: set[Instruction],
) -> set[Instruction]:
    """Members that would otherwise be computed several times, and are dear."""
    costs: dict[Instruction, int] = {}
    for x in members:
        costs[x] = min(_own_cost(x) + sum(costs.get(y, 0) for y in set(x.operands) if y not in kept), 1 << 20)
    sites: dict[Instruction, set[Hashable]] = {x: set() for x in members}  # where each is evaluated
    repeated: set[Instruction] = set()
    for number, stage in enumerate(stages):
        for root in stage.roots:
            if root.value in inside and (root.reduces or root.output is None or root.value not in kept):
                sites[root.value].add(number)
    more: set[Instruction] = set()
    for x in reversed(members):
        if x in kept:
            sites[x] = {
                site
                for site in sites[x]
                if isinstance(site, int) and any(r.value is x and r.output is None for r in stages[site].roots)
            }
            repeated.discard(x)
        elif x in tiling.axes and not is_view(x) and x.op is not ops.reduce:
            dear = costs[x] >= WORTH_KEEPING or (x in repeated and costs[x] > 1 and x.shape.size > 1)
            if dear and (len(sites[x]) > 1 or x in repeated):
                more.add(x)
                sites[x] = {x}
                repeated.discard(x)
        for operand in x.operands:
            if operand in inside:
                # Views of one element, however many, read it at the one position.
                same = _in_step(x, operand) or operand.shape.size == 1
                sites[operand] |= sites[x] if same else {(x, site) for site in sites[x]}
                if x in repeated or (x.shape.size > operand.shape.size and x.op not in (ops.concatenate, ops.pad)):
                    repeated.add(operand)
    return more


class _Survey:
    """What one nest reads, found by following each of its axes back through the members."""

    def __init__(self, stage: Stage, stored: Mapping[Instruction, Array]) -> None:
        self.stored, self.rank = stored, stage.space.rank
        self.accesses: list[Access] = []
        self.cost, self.widest, self.joins = 0, 1, False
        self.counted: set[int] = set()  # axes whose index is itself used, so that they cannot be joined
        self._seen: set[Hashable] = set()

    def visit(
        self, x: Instruction, axes: Sequence[tuple[int, int | None] | None], weight: int = 1, direct: bool = True
    ) -> None:
        """`axes` gives, for each axis of the nest, the axis of `x` that it moves along and by how much."""
        if (key := (x, *axes)) in self._seen:
            return
        self._seen.add(key)
        self.widest = max(self.widest, x.shape.dtype.itemsize if x.shape.size > 1 and any(axes) else 1)
        if x in self.stored:
            return self.note(self.stored[x], axes, weight, direct)
        self.cost += _own_cost(x) * weight // _repeats(x)
        if not (x.op.elementwise or is_view(x) or x.op in (ops.copy, ops.bitcast_convert)) or x.op is ops.iota:
            self.counted |= {at for at, axis in enumerate(axes) if axis}
            self.joins |= x.op in (ops.concatenate, ops.pad)
            direct = False
        for slot, operand in enumerate(x.operands):
            moves = self._moves(x, slot) if operand.shape.dims else {}
            passed = [
                (move[0], None if axis[1] is None or move[1] is None else axis[1] * move[1])
                if axis and (move := moves.get(axis[0]))
                else None
                for axis in axes
            ]
            self.visit(operand, passed, weight * _repeats(x), direct)

    def note(self, array: Array, axes: Sequence[tuple[int, int | None] | None], weight: int, direct: bool) -> None:
        strides = (0 if not axis else None if axis[1] is None else array.strides[axis[0]] * axis[1] for axis in axes)
        self.accesses.append(Access(tuple(strides), weight, direct))

    def _moves(self, x: Instruction, slot: int) -> dict[int, tuple[int, int | None]]:
        """For each axis of `x`: the operand's axis, and its step."""
        if x.op in (ops.gather, ops.scatter):
            axes = IndexAxes.of(x.attrs)
            listing = axes.listing(x.operands[1].shape.rank)
            if slot == 1:
                return {ours: (theirs, 1) for theirs, ours in listing.items()}
            spanned = {ours: (theirs, 1) for ours, theirs in zip(axes.window, axes.spanned(x.operands[0].shape.rank))}
            return {**spanned, **dict.fromkeys(listing.values(), (0, None))}
        steps: Sequence[int | None] = x.attrs.get("strides") or x.attrs.get("window_stride") or (1,) * x.shape.rank
        if x.op is ops.reverse:
            steps = [-1 if axis in x.attrs["dimensions"] else 1 for axis in range(x.shape.rank)]
        elif x.op is ops.pad:
            steps = [None if gap else 1 for gap in x.attrs["interior"]]
        targets = range(x.shape.rank) if x.op is ops.reduce_window else x.axis_maps()[slot]
        return {ours: (theirs, steps[ours]) for theirs, ours in enumerate(targets) if ours is not None}


def plan_loops(
    stage: Stage,
    stored: Mapping[Instruction, Array],
    targets: Sequence[Array],
    extents: Mapping[int, int],
    vector_bytes: int,
) -> None:
    """Fill in how `stage` runs. `extents` are a tile's, on the axes that are cut. A reduction's target has the nest's axes."""
    space, survey = stage.space, _Survey(stage, stored)
    own = [(axis, 1) if size > 1 else None for axis, size in enumerate(space.dims)]
    allowed, reductions = set(range(space.rank)), []
    for (x, _, reduces), target in zip(stage.roots, targets):
        if x.op is ops.scatter:
            moves = survey._moves(x, 0)
            survey.note(target, [axis and moves.get(axis[0]) for axis in own], 2, False)
            allowed, survey.counted = set(x.attrs["update_window_dims"]), set(range(space.rank))
        else:
            survey.note(target, own, not reduces, False)
        inner = (
            x.operands[0]
            if reduces
            else x.operands[{"scatter": 2, "dynamic-update-slice": 1}[x.op.name]]
            if x.op in (ops.scatter, ops.dynamic_update_slice)
            else x
        )
        survey.visit(inner, own, direct=x.op is not ops.scatter)
        survey.widest = max(survey.widest, target.dtype.itemsize)
        reductions += [set(x.attrs["dimensions"])] if reduces else []
    stage.cost, stage.dims = survey.cost + len(survey.accesses), list(space.dims)
    order = [axis for axis in order_of(space) if space.dims[axis] > 1]
    _join_axes(stage, order, survey, {*survey.counted, *extents}, reductions)
    sizes = {axis: extents.get(axis, stage.dims[axis]) for axis in order}
    full = vector_bytes // max(survey.widest, 4)
    # A vector load must wait for the scalar stores that it spans, and the next step for a masked store.
    written_out = space.size <= TINY and (survey.joins or (space.size not in (4, 8, 16) and stage.cost <= 40))
    options = [(_time(stage, survey, axis, sizes, full, reductions), axis) for axis in order if axis in allowed]
    best = min(options, key=lambda option: option[0], default=None)
    stage.order = order[::-1]
    if stage.roots[0].value.op is ops.scatter:  # updates apply in row-major order
        stage.order = sorted(order, key=lambda axis: (axis in allowed, axis))
    if best is None or written_out or best[0] >= _scalar_time(stage, survey, full):
        return
    vector = stage.vector = best[1]
    stage.lanes = min(full, 1 << (sizes[vector] - 1).bit_length())
    if stage.lanes == full and allowed == set(range(space.rank)):
        stage.blocked = list(
            dict.fromkeys(
                filter(
                    lambda axis: axis is not None,
                    (_consecutive_axis(access, vector, sizes, full) for access in survey.accesses),
                )
            )
        )[:2]  # pyright: ignore[reportAttributeAccessIssue]
    # Short sums stay in registers; others run in the order of memory.
    summed = [
        axis for axis in stage.order if reductions and all(axis in axes for axes in reductions) and axis != vector
    ]
    inner = (
        summed
        if math.prod(sizes[axis] for axis in summed) <= 32 and not any(vector in axes for axes in reductions)
        else []
    )
    inner = [axis for axis in inner if axis not in stage.blocked]
    stage.order = [*(axis for axis in stage.order if axis != vector and axis not in inner), vector, *inner]
    plain = all(access.strides[vector] in (0, 1) for access in survey.accesses)
    if plain and stage.cost <= 12 and not survey.counted:  # wider than a register, to keep several sums in flight
        stage.lanes *= next(
            n
            for n in (4, 2, 1)
            if n == 1
            or (sizes[vector] % (n * stage.lanes) == 0 and sizes[vector] >= 64 * n)
            or sizes[vector] >= 1024 * n
        )


def _join_axes(stage: Stage, order: list[int], survey: _Survey, apart: set[int], reductions: list[set[int]]) -> None:
    """Run on from one axis into the next, where every array does."""
    at = 0
    while at + 1 < len(order):
        minor, major = order[at : at + 2]
        follows = all(
            (step := access.strides[minor]) is not None and access.strides[major] == step * stage.dims[minor]
            for access in survey.accesses
        )
        if follows and not {minor, major} & apart and all((minor in axes) == (major in axes) for axes in reductions):
            stage.dims[minor], stage.dims[major] = stage.dims[minor] * stage.dims[major], 1
            del order[at + 1]
        else:
            at += 1


def _consecutive_axis(access: Access, vector: int, sizes: Mapping[int, int], lanes: int) -> int | None:
    """The axis along which to load a square of an operand whose lanes lie far apart."""
    stride = access.strides[vector]
    if not access.direct or stride is None or abs(stride) <= NEAR:
        return None
    return next((axis for axis, size in sizes.items() if access.strides[axis] == 1 and size >= lanes // 2), None)


def _time(
    stage: Stage, survey: _Survey, axis: int, sizes: Mapping[int, int], lanes: int, reductions: list[set[int]]
) -> float:
    """Machine instructions for one element, if the lanes run along `axis`."""
    vectors, time = -(-sizes[axis] // lanes), survey.cost
    for access in survey.accesses:
        stride, weight = access.strides[axis], access.weight or 1 / vectors
        if stride in (0, 1):
            time += weight
        elif stride is not None and abs(stride) <= NEAR and access is not survey.accesses[0]:
            time += weight * (abs(stride) + 1)
        else:
            time += weight * (
                8 if _consecutive_axis(access, axis, sizes, lanes) is not None else 2 * min(lanes, sizes[axis])
            )
    return (time * vectors + 12 * sum(axis in axes for axes in reductions)) / sizes[axis]


def _scalar_time(stage: Stage, survey: _Survey, lanes: int) -> float:
    x, time = stage.roots[0].value, survey.cost + sum(access.weight for access in survey.accesses) + 1
    if x.op is ops.dot and (summed := dot_axes("lhs", x.operands[0].shape.rank, x.attrs).contracting):
        length = x.operands[0].shape.dims[summed[-1]]  # then the lanes run along the sum
        return time / min(length, lanes) + 12 if length >= 8 else time
    return time
