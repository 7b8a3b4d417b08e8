"""A fusion as a task over tiles: each tile runs every stage, with what lies between them in the thread's scratch.

A sum whose axis is cut cannot be finished by any one tile. For `x.sum(0)` on f32[100000,4], cut into 16 tiles of rows,
each tile writes its own row of an f32[16,4] in shared scratch: a `PartialSum`. A second task then sums those rows. So
the order of a sum depends on the cuts, and not on which thread ran which tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.plan.machine import Machine
from ...ir.plan.tiling import Tiling
from ...ir.types.dtypes import S64, DType, is_narrow_float, working_type
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape, order_of
from ...ir.values.memory import aligned_size
from .affine import ZERO, Index, Memory, MemRef
from .cuts import PARALLEL_WORK, Cut, Cuts, Span, cut_for_cache, cut_for_threads
from .nests import Nest
from .nodes import Count, Expression, Task, arithmetic, compute, load
from .reductions import total_type
from .schedule import Schedule, Scheduler
from .stages import Root, Stage, plan_stages
from .tiling import Stages

T = TypeVar("T")

_PREFETCH_FROM = 1 << 22  # bytes of an array: a smaller one is likely to be in some cache already
_ROOM = 2  # how many times longer than its extent an axis usually is
_CALLS_UP_TO = 8  # elements of a nest in which an elementary function is a call, to save compiling it again
_SHORT_AXIS = 8  # in scratch, an axis shorter than this goes major, where it cannot starve the lanes
_FITS_32_BITS = 2**30  # sizes, with room for the offsets that are added to an index
_OWNED_FROM = 16  # elements of a scatter's window. Each thread reads every index, which only long rows make up for.


class FusionJob(NamedTuple):
    """What one task computes. `shapes` are those of the outputs' buffers."""

    members: Sequence[Instruction]
    inputs: Sequence[Instruction]
    outputs: Sequence[Instruction]
    shapes: Sequence[Shape]
    tiling: Tiling
    in_place: frozenset[int] = frozenset()  # the outputs that share an input's memory
    # For each axis that a member loops over, the input that says how much of it is needed, if not all.
    extents: Mapping[Instruction, Sequence[Instruction | None]] = {}
    # By input, or by an output's number: for each axis, the input that holds its stride, if only the run knows that.
    strides: Mapping[Instruction | int, Sequence[Instruction | None]] = {}


class PartialSum(NamedTuple):
    """A reduction that tiles leave unfinished, in shared scratch."""

    output: int
    shape: Shape  # the reduction's operand's, with one element for each tile along the reduced axes
    offset: int


class LoweredFusion(NamedTuple):
    """The task's arguments are the inputs, the outputs, and then the shared scratch."""

    task: Task
    shared_bytes: int
    partials: Sequence[PartialSum]
    # If tiles past an extent need not run: the input that holds it, its factor, and their cut.
    first_cut: tuple[int, int, Cut] | None


def lower_fusion(name: str, job: FusionJob, machine: Machine) -> LoweredFusion:
    """The stages are scheduled and given their memory. They are no loops until the passes have run."""
    lowering = _FusionLowering(job, machine)
    task = lowering.task(name)
    return LoweredFusion(task, lowering.shared_bytes, list(lowering.partials.values()), lowering.first_cut())


def limits_of_root(root: Root, extents: Mapping[Instruction, Sequence[T | None]]) -> dict[int, T]:
    """By the axes of its nest."""
    x = root.value
    own = extents.get(x, ())[: x.shape.rank if x.op is ops.select else None]
    if x.op is ops.reduce and not root.reduces:
        own = [extent for axis, extent in enumerate(own) if axis not in x.attrs["dimensions"]]
    return {axis: extent for axis, extent in enumerate(own) if extent}


def limits_of_shown(extents: Mapping[Instruction, Sequence[T | None]]) -> dict[Instruction, dict[int, T]]:
    """Of what each selection shows, along the axes on which the selection itself goes further."""
    halves = {x: zip(own, own[x.shape.rank :]) for x, own in extents.items() if x.op is ops.select}
    return {x: {at: b for at, (a, b) in enumerate(pairs) if b and a != b} for x, pairs in halves.items()}


class _FusionLowering:
    def __init__(self, job: FusionJob, machine: Machine) -> None:
        self.job = job
        self.machine = machine
        self.inputs = {x: MemRef.dense(Memory(f"in{at}", at), x.shape) for at, x in enumerate(job.inputs)}
        self.outputs = [MemRef.dense(Memory(f"out{at}", len(job.inputs) + at), x) for at, x in enumerate(job.shapes)]
        self._strides = {x: load(self.inputs[x].at(())) for axes in job.strides.values() for x in axes if x}
        for key, strides in job.strides.items():
            arrays: Any = self.outputs if isinstance(key, int) else self.inputs
            arrays[key] = arrays[key]._replace(scales=[x and _scaling(self._strides[x]) for x in strides])
        self.stages = plan_stages(job.members, job.outputs, job.tiling, job.in_place)
        extents = {x for axes in job.extents.values() for x in axes if x}
        self._loaded = {x: Index.of(load(self.inputs[x].at(()))) for x in extents}
        self._shown = limits_of_shown(job.extents)
        self.cuts: Cuts = {}
        self.schedules: list[Schedule] = []  # one for each stage
        self.targets: dict[Root, MemRef] = {}  # where each root is written, by the axes of its nest
        self.total_types: dict[Root, DType] = {}  # of the sums that are too long for the usual one
        self.partials: dict[Root, PartialSum] = {}
        self.scratch_bytes = 0
        self.shared_bytes = 0

    def task(self, name: str) -> Task:
        if len(self.stages) == 1:
            self._plan_one_stage()
        else:
            self._plan_several_stages()
        work = round(sum(stage.space.size * schedule.work for stage, schedule in zip(self.stages, self.schedules)))
        may_share = work >= PARALLEL_WORK and len(self.stages) == 1
        owned = _owned_axis(self.stages[0], self.machine.threads) if may_share else None
        partials = {root: partial.shape for root, partial in self.partials.items()}
        longest = max(max(x.shape.dims, default=0) for x in (*self.job.members, *self.job.inputs))
        return Task(
            name,
            [Stages(self.cuts, owned, partials, list(self._strides.values()), self._nests())],
            work,
            self.scratch_bytes,
            inlines_functions=max(stage.space.size for stage in self.stages) > _CALLS_UP_TO,
            has_short_axes=longest < _FITS_32_BITS,
        )

    def first_cut(self) -> tuple[int, int, Cut] | None:
        at, cut = next(iter(self.cuts.items()), (0, None))
        if cut is None or self.partials:
            return None
        found = set()
        for stage, schedule in zip(self.stages, self.schedules):
            for limits in map(self._own_limits, stage.roots):
                loops = {schedule.loop_along(axis, stage.space.dims[axis]): x for axis, x in limits.items()}
                found.add(next(((x, steps) for (axis, steps), x in loops.items() if axis == stage.tiled[at]), None))
        first, *others = found
        return (self.job.inputs.index(first[0]), first[1], cut) if first and not others else None

    def _own_limits(self, root: Root) -> dict[int, Instruction]:
        return limits_of_root(root, self.job.extents)

    def _stops(self, stage: Stage, schedule: Schedule, roots: Sequence[Root]) -> dict[int, Index]:
        """Where the last of them stops, along each axis on which all do."""
        limits = list(map(self._own_limits, roots))
        stops = {}
        for axis in (axis for axis in limits[0] if all(axis in own for own in limits)):
            stops[axis], *others = (self._loaded[extent] for extent in dict.fromkeys(own[axis] for own in limits))
            for other in others:
                stops[axis] = stops[axis].plus(arithmetic("clamp", other.minus(stops[axis]), stage.space.dims[axis]))
        loops = (schedule.loop_along(axis, stage.space.dims[axis]) for axis in stops)
        return {axis: stop.times(steps) for (axis, steps), stop in zip(loops, stops.values())}

    def _nests(self) -> list[Nest]:
        busiest = max(self.schedules, key=lambda schedule: math.prod(schedule.dims) * schedule.cost)
        nests = []
        sources = self.inputs
        shown = {x: {at: self._loaded[y] for at, y in own.items()} for x, own in self._shown.items()}
        for stage, schedule in zip(self.stages, self.schedules):
            spans = list(map(Span.whole, schedule.dims))
            targets = {root: self.targets[root] for root in stage.roots}
            upcoming = self._upcoming(stage, schedule, is_busiest=schedule is busiest)
            nest = Nest(stage, schedule, spans, sources, targets, self.partials.keys(), upcoming=upcoming)
            if self.job.extents:
                sums = {root: self._stops(stage, schedule, [root]) for root in stage.roots if root.reduces}
                nest = replace(nest, stops=self._stops(stage, schedule, stage.roots), sum_stops=sums, shown=shown)
            nests.append(nest)
            sources = sources | self._kept(stage)
        return nests

    def _plan_one_stage(self) -> None:
        """Nothing is kept, so the nest is free to cut any of its own axes, after it has been scheduled."""
        (stage,) = self.stages
        stage = self.stages[0] = stage._replace(tiled=tuple(range(stage.space.rank)))
        self.targets = {root: self._output(root) for root in stage.roots}
        schedule = self._schedule(stage, self.inputs)
        self.schedules.append(schedule)
        self.cuts = cut_for_threads(stage, schedule)
        self._widen_long_sums(stage, schedule)
        self._place_roots(stage, schedule.dims)

    def _plan_several_stages(self) -> None:
        self.cuts = cut_for_cache(self.stages, self.job.tiling.sizes, self.machine)
        stored = dict(self.inputs)
        for stage in self.stages:
            self._place_roots(stage, stage.space.dims)
            self.schedules.append(self._schedule(stage, stored))
            if self._widen_long_sums(stage, self.schedules[-1]):
                self._place_roots(stage, stage.space.dims)
            stored |= self._kept(stage)

    def _widen_long_sums(self, stage: Stage, schedule: Schedule) -> bool:
        """Gives whether there were any."""
        for root in stage.roots:
            if root.reduces:
                dtype = total_type(root.value, schedule.longest_run(root.reduced, self._extents(stage)))
                if dtype != total_type(root.value, 1):
                    self.total_types[root] = dtype
        return not self.total_types.keys().isdisjoint(stage.roots)

    def _held_type(self, root: Root) -> DType:
        """A narrow float waits in f32, unless it was only moved and so must keep its very bits."""
        x = root.value
        only_moved = x.has(Trait.MOVES) or x.op is ops.select
        waits = is_narrow_float(x.shape.dtype) and not only_moved
        return self.total_types.get(root, working_type(x.shape.dtype) if waits else x.shape.dtype)

    def _extents(self, stage: Stage) -> dict[int, int]:
        """A tile's size on each axis of this stage that is cut."""
        return {stage.tiled[at]: cut.extent for at, cut in self.cuts.items()}

    def _schedule(self, stage: Stage, stored: dict[Instruction, MemRef]) -> Schedule:
        targets = [self.targets[root] for root in stage.roots]
        limited = {axis for root in stage.roots for axis in self._own_limits(root)}
        return Scheduler(stage, stored, targets, self._extents(stage), self.machine, limited, self._shown).schedule()

    def _output(self, root: Root) -> MemRef:
        """A reduction's gets the nest's axes, with strides of 0 on those that it sums."""
        assert root.output is not None
        output = self.outputs[root.output]
        if not root.reduces:
            return output
        kept = iter(output.strides)
        axes = range(root.looped.shape.rank)
        return output._replace(strides=tuple(0 if axis in root.reduced else next(kept) for axis in axes))

    def _place_roots(self, stage: Stage, joined_dims: Sequence[int]) -> None:
        extents = self._extents(stage)
        for root in stage.roots:
            if root.output is None:
                self.targets[root] = self._in_scratch(root, stage.space, extents)
                continue
            output = self.targets[root] = self._output(root)
            rounds_later = self._held_type(root) != output.dtype
            if root.reduces and (rounds_later or extents.keys() & set(root.reduced)):
                self.targets[root] = self._as_partial(root, stage.space, joined_dims, extents)

    def _in_scratch(self, root: Root, space: Shape, extents: dict[int, int]) -> MemRef:
        sizes = dict(enumerate(space.dims)) | extents | dict.fromkeys(root.reduced, 1)
        order = sorted(order_of(space), key=lambda axis: sizes[axis] < _SHORT_AXIS)
        shape = Shape(self._held_type(root), sizes.values(), order)
        name = f"kept{[*dict.fromkeys([*self.targets, root])].index(root)}"
        array = MemRef.dense(Memory(name, None, self.scratch_bytes), shape)
        self.scratch_bytes += aligned_size(shape.nbytes)
        return array

    def _as_partial(self, root: Root, space: Shape, joined_dims: Sequence[int], extents: dict[int, int]) -> MemRef:
        assert root.output is not None
        strides = self._output(root).strides
        pieces = {axis: ceil_div(joined_dims[axis], extents.get(axis, joined_dims[axis])) for axis in root.reduced}
        # The output's order, so that axes that were joined for it stay joined.
        order = sorted(range(space.rank), key=lambda axis: (axis in pieces, strides[axis]))
        shape = Shape(self._held_type(root), [pieces.get(axis, size) for axis, size in enumerate(space.dims)], order)
        self.partials[root] = PartialSum(root.output, shape, self.shared_bytes)
        array = MemRef(
            Memory(f"partial{root.output}", len(self.inputs) + len(self.outputs), self.shared_bytes),
            shape.dtype,
            strides,
        )
        self.shared_bytes += aligned_size(shape.nbytes)
        return array

    def _kept(self, stage: Stage) -> dict[Instruction, MemRef]:
        """What later stages load from scratch, by each value's own axes."""
        kept = {}
        for root in stage.roots:
            if root.output is None:
                array = self.targets[root]
                axes = [axis for axis in range(stage.space.rank) if axis not in root.reduced]
                kept[root.value] = array._replace(strides=tuple(array.strides[axis] for axis in axes))
        return kept

    def _sums_pieces_of_rows(self, stage: Stage, order: Sequence[int]) -> bool:
        if len(order) < 2 or not any(order[-2] in root.reduced for root in stage.roots):
            return False
        return any(stage.tiled[at] == order[-1] for at in self.cuts)

    def _upcoming(self, stage: Stage, schedule: Schedule, is_busiest: bool) -> list[MemRef]:
        """The large arrays, further on. To fetch that part while this one computes hides the wait for memory."""
        if is_busiest and len(self.stages) > 1 and self.cuts:  # the next tile
            at, cut = next(reversed(self.cuts.items()))
            ahead = {stage.tiled[at]: cut.extent}
        elif schedule.blocked and schedule.vector is not None:  # more rows at once than a prefetcher follows
            ahead = {schedule.vector: 2 * schedule.lanes}
        elif self._sums_pieces_of_rows(stage, schedule.order):  # a prefetcher loses its way at the end of each
            ahead = {schedule.order[-2]: 2}
        else:
            return []
        space = stage.space
        corner = tuple(Index(-ahead.get(axis, 0)) for axis in range(space.rank))
        least = _PREFETCH_FROM * _ROOM ** len(self._stops(stage, schedule, stage.roots))
        shapes = (*(x.shape for x in self.inputs), *self.job.shapes)
        return [
            array._replace(corner=corner)
            for array, shape in zip((*self.inputs.values(), *self.outputs), shapes)
            if shape.nbytes >= least and (shape.dims, shape.layout) == (space.dims, space.layout)
        ]


def _scaling(stride: Expression) -> Callable[[Index], Index]:
    return lambda index: index if index == ZERO else Index.of(compute(ops.multiply, S64, Count(S64, index), stride))


def _owned_axis(stage: Stage, threads: int) -> int | None:
    """An axis of a scatter that threads can share out: each applies, in order, the updates that land in its part."""
    if (scatter := stage.scatter) is None:
        return None
    indexed = scatter.attrs["scatter_dims_to_operand_dims"]
    if stage.space.size * len(indexed) < _OWNED_FROM * scatter.operands[1].shape.size:
        return None
    collapsed = scatter.attrs["inserted_window_dims"]
    return next((axis for axis in indexed if axis in collapsed and scatter.shape.dims[axis] >= threads), None)
