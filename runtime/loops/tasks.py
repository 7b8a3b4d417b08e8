"""A fusion as a task over tiles: each tile runs every stage, with what lies between them in the thread's scratch.

A sum whose axis is cut cannot be finished by any one tile. For `x.sum(0)` on f32[100000,4], cut into 16 tiles of rows,
each tile writes its own row of an f32[16,4] in shared scratch: a `Partial`. A second task then sums those rows. So the
order of a sum depends on the cuts, and not on which thread ran which tile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.plan.tiling import Tiling
from ...ir.types.dtypes import DType, is_narrow_float, working_type
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape, order_of
from ...ir.values.memory import aligned_size
from ..codegen.accesses import Array
from ..host.threads import WORKERS
from ..llvm.abi import TASK, WORD
from ..llvm.regions import total_type
from ..llvm.writer import Function, Unit, Value
from .affine import ZERO, Index, Position
from .cuts import PARALLEL_WORK, Cuts, cut_for_cache, cut_for_threads
from .elements import Elements
from .nests import Nest, Span
from .schedule import Schedule, Scheduler
from .stages import Root, Stage, plan_stages

_PREFETCH_FROM = 1 << 22  # bytes of an array: a smaller one is likely to be in some cache already
_CALLS_UP_TO = 8  # elements of a nest in which an elementary function is a call, to save compiling it again
_SHORT_AXIS = 8  # in scratch, an axis shorter than this goes major, where it cannot starve the lanes
_FITS_32_BITS = 2**30  # sizes, with room for the offsets that are added to an index
_OWNED_FROM = 8  # elements of a scatter's window. Each thread reads every index, which only long rows make up for.


class Job(NamedTuple):
    """What one task computes. `shapes` are those of the outputs' buffers."""

    members: Sequence[Instruction]
    inputs: Sequence[Instruction]
    outputs: Sequence[Instruction]
    shapes: Sequence[Shape]
    tiling: Tiling
    in_place: frozenset[int] = frozenset()  # the outputs that share an input's memory


class Partial(NamedTuple):
    """A reduction that tiles leave unfinished, in shared scratch."""

    output: int
    shape: Shape  # the reduction's operand's, with one element for each tile along the reduced axes
    offset: int


class Task(NamedTuple):
    """Its arguments are the inputs, the outputs, and then the shared scratch."""

    name: str
    tiles: int
    work: int  # elements, times the machine instructions for each
    scratch_bytes: int = 0
    shared_bytes: int = 0
    partials: Sequence[Partial] = ()

    @property
    def parallel(self) -> bool:
        return self.work >= PARALLEL_WORK


class TaskWriter:
    def __init__(self, unit: Unit, name: str, job: Job) -> None:
        self.f = f = Function(unit, name, TASK)
        arguments, self.start, self.stop, self.scratch = f.parameters
        count = len(job.inputs) + len(job.outputs) + 1
        *pointers, self.shared = (f.load(arguments.offset(WORD * number), "ptr") for number in range(count))
        self.job = job
        self.inputs = {x: Array.dense(pointer, x.shape) for x, pointer in zip(job.inputs, pointers)}
        self.outputs = list(map(Array.dense, pointers[len(job.inputs) :], job.shapes))
        self.stages = plan_stages(job.members, job.outputs, job.tiling, job.in_place)
        self.cuts: Cuts = {}
        self.schedules: list[Schedule] = []  # one for each stage
        self.targets: dict[Root, Array] = {}  # where each root is written, by the axes of its nest
        self.total_types: dict[Root, DType] = {}  # of the sums that are too long for the usual one
        self.partials: dict[Root, Partial] = {}
        self.scratch_bytes = 0
        self.shared_bytes = 0

    def write(self) -> Task:
        f = self.f
        if len(self.stages) == 1:
            self._plan_one_stage()
        else:
            self._plan_several_stages()
        work = round(sum(stage.space.size * schedule.work for stage, schedule in zip(self.stages, self.schedules)))
        owned = _owned_axis(self.stages[0]) if work >= PARALLEL_WORK and len(self.stages) == 1 else None
        tiles = math.prod(cut.pieces for cut in self.cuts.values()) if owned is None else WORKERS
        longest = max(max(x.shape.dims, default=0) for x in (*self.job.members, *self.job.inputs))
        elements = Elements(
            f,
            dict(self.inputs),
            inline=max(stage.space.size for stage in self.stages) > _CALLS_UP_TO,
            short_axes=longest < _FITS_32_BITS,
        )
        if tiles == 1:
            self._write_tile(elements, f.value("i64", 0), owned)
        else:
            with f.loop(self.start, self.stop, name="tile") as loop:
                self._write_tile(elements, loop.index, owned)
        f.do("ret void")
        return Task(f.name, tiles, work, self.scratch_bytes, self.shared_bytes, list(self.partials.values()))

    # Planning.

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
        self.cuts = cut_for_cache(self.stages, self.job.tiling.sizes)
        stored = dict(self.inputs)
        for stage in self.stages:
            self._place_roots(stage, stage.space.dims)
            self.schedules.append(self._schedule(stage, stored))
            if self._widen_long_sums(stage, self.schedules[-1]):
                self._place_roots(stage, stage.space.dims)
            stored |= self._kept(stage, corner=())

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

    def _schedule(self, stage: Stage, stored: dict[Instruction, Array]) -> Schedule:
        targets = [self.targets[root] for root in stage.roots]
        return Scheduler(stage, stored, targets, self._extents(stage), self.f.unit.vector_bytes).schedule()

    def _output(self, root: Root) -> Array:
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

    def _in_scratch(self, root: Root, space: Shape, extents: dict[int, int]) -> Array:
        sizes = dict(enumerate(space.dims)) | extents | dict.fromkeys(root.reduced, 1)
        order = sorted(order_of(space), key=lambda axis: sizes[axis] < _SHORT_AXIS)
        shape = Shape(self._held_type(root), sizes.values(), order)
        array = Array.dense(self.scratch.offset(self.scratch_bytes), shape)
        self.scratch_bytes += aligned_size(shape.nbytes)
        return array

    def _as_partial(self, root: Root, space: Shape, joined_dims: Sequence[int], extents: dict[int, int]) -> Array:
        assert root.output is not None
        strides = self._output(root).strides
        pieces = {axis: ceil_div(joined_dims[axis], extents.get(axis, joined_dims[axis])) for axis in root.reduced}
        # The output's order, so that axes that were joined for it stay joined.
        order = sorted(range(space.rank), key=lambda axis: (axis in pieces, strides[axis]))
        shape = Shape(self._held_type(root), [pieces.get(axis, size) for axis, size in enumerate(space.dims)], order)
        self.partials[root] = Partial(root.output, shape, self.shared_bytes)
        array = Array(self.shared.offset(self.shared_bytes), shape.dtype, strides)
        self.shared_bytes += aligned_size(shape.nbytes)
        return array

    def _kept(self, stage: Stage, corner: Position) -> dict[Instruction, Array]:
        """What later stages load from scratch, by each value's own axes. `corner` is where the tile starts."""
        kept = {}
        for root in stage.roots:
            if root.output is None:
                array = self.targets[root]
                axes = [axis for axis in range(stage.space.rank) if axis not in root.reduced]
                start = corner and tuple(corner[axis] for axis in axes)
                kept[root.value] = array._replace(strides=tuple(array.strides[axis] for axis in axes), corner=start)
        return kept

    # Writing.

    def _write_tile(self, elements: Elements, number: Value, owned: int | None) -> None:
        pieces = {}  # which piece of each cut this tile is
        rest = number
        for at, cut in reversed(self.cuts.items()):
            pieces[at] = rest % cut.pieces
            rest = rest // cut.pieces
        busiest = max(self.schedules, key=lambda schedule: math.prod(schedule.dims) * schedule.cost)
        for stage, schedule in zip(self.stages, self.schedules):
            spans = [Span.whole(size) for size in schedule.dims]
            for at, cut in self.cuts.items():
                spans[stage.tiled[at]] = cut.span(pieces[at])
            corner = tuple(span.start for span in spans)
            own_pieces = {stage.tiled[at]: piece for at, piece in pieces.items()}
            targets = {root: self._in_tile(root, corner, own_pieces) for root in stage.roots}
            nest = Nest(elements, stage, schedule, targets, spans, set(self.partials))
            if owned is not None:
                size = stage.roots[0].value.shape.dims[owned]
                nest.owned = owned, number * size // WORKERS, (number + 1) * size // WORKERS
            nest.upcoming = self._upcoming(stage, schedule, is_busiest=schedule is busiest)
            nest.emit()
            elements.arrays |= self._kept(stage, corner)

    def _in_tile(self, root: Root, corner: Position, pieces: dict[int, Value]) -> Array:
        """The part of a root's target that this tile writes."""
        target = self.targets[root]
        if root in self.partials:
            parts = Array.dense(target.pointer, self.partials[root].shape)
            summed = {axis: Index.of(piece) for axis, piece in pieces.items() if axis in root.reduced}
            ours = tuple(summed.get(axis, ZERO) for axis in range(len(corner)))
            return target._replace(pointer=parts.address(parts.offset(ours)))
        return target._replace(corner=corner) if root.output is None else target

    def _upcoming(self, stage: Stage, schedule: Schedule, is_busiest: bool) -> list[Array]:
        """The large arrays, further on. To fetch that part while this one computes hides the wait for memory."""
        if is_busiest and len(self.stages) > 1 and self.cuts:  # the next tile
            at, cut = next(reversed(self.cuts.items()))
            ahead = {stage.tiled[at]: cut.extent}
        elif schedule.blocked and schedule.vector is not None:  # more rows at once than a prefetcher follows
            ahead = {schedule.vector: 2 * schedule.lanes}
        else:
            return []
        space = stage.space
        corner = tuple(Index(-ahead.get(axis, 0)) for axis in range(space.rank))
        shapes = (*(x.shape for x in self.inputs), *self.job.shapes)
        return [
            array._replace(corner=corner)
            for array, shape in zip((*self.inputs.values(), *self.outputs), shapes)
            if shape.nbytes >= _PREFETCH_FROM and (shape.dims, shape.layout) == (space.dims, space.layout)
        ]


def _owned_axis(stage: Stage) -> int | None:
    """An axis of a scatter that threads can share out: each applies, in order, the updates that land in its part."""
    if (scatter := stage.scatter) is None:
        return None
    indexed = scatter.attrs["scatter_dims_to_operand_dims"]
    if stage.space.size * len(indexed) < _OWNED_FROM * scatter.operands[1].shape.size:
        return None
    collapsed = scatter.attrs["inserted_window_dims"]
    return next((axis for axis in indexed if axis in collapsed and scatter.shape.dims[axis] >= WORKERS), None)
