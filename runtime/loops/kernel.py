"""A fusion as a task over tiles: each tile runs every stage, with what lies between them in the thread's scratch."""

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
from ...ir.types.shape import Shape, order_of, physical_order
from ...ir.values.memory import aligned_size
from ..host.threads import WORKERS
from ..llvm.abi import TASK
from ..llvm.writer import Function, Unit, Value
from .accesses import Array
from .elements import Elements
from .indices import ZERO, Index, Position
from .nest import Nest, Span
from .schedule import Schedule, Scheduler
from .stages import Root, Stage, plan_stages

CACHED_TILE = 1 << 12  # elements of one member, when several stages read a tile
WIDE_TILE = 1 << 16  # and before its rows are cut into columns, which waste cache lines
STREAMED_TILE = 1 << 14
PARALLEL_WORK = 1 << 17  # elements times their cost, from which a second thread pays
PREFETCH_FROM = 1 << 22  # bytes of an array
MAX_PARTIALS = 16


class Job(NamedTuple):
    """What one task computes. `shapes` are those of the outputs' buffers."""

    members: Sequence[Instruction]
    inputs: Sequence[Instruction]
    outputs: Sequence[Instruction]
    shapes: Sequence[Shape]
    tiling: Tiling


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


class _Cut(NamedTuple):
    size: int
    extent: int  # of a tile

    @staticmethod
    def near(size: int, wanted: int, multiple: int) -> _Cut:
        """Tiles of about `wanted`, and even ones if such are near, since those need no masks."""
        wanted = min(max(wanted // multiple, 1) * multiple, size) if wanted < size else size
        below = range(wanted, max(wanted // 2, wanted - 64 * multiple), -multiple)
        return _Cut(size, next((extent for extent in below if size % extent == 0), wanted))

    @property
    def pieces(self) -> int:
        return ceil_div(self.size, self.extent)

    def span(self, piece: Value) -> Span:
        start = Index.of(piece).times(self.extent)
        stop = start.plus(self.extent)
        if self.size % self.extent:
            stop = Index.of(piece.function.intrinsic("smin", stop.first(piece.function), self.size))
        return Span(start, stop, math.gcd(*self))


class TaskWriter:
    def __init__(self, unit: Unit, name: str, job: Job) -> None:
        self.f = f = Function(unit, name, TASK)
        count = len(job.inputs) + len(job.outputs) + 1
        *pointers, self.shared = (f.load(f.parameters[0].offset(8 * number), "ptr") for number in range(count))
        self.inputs = {x: Array.dense(pointer, x.shape) for x, pointer in zip(job.inputs, pointers)}
        self.outputs = list(map(Array.dense, pointers[len(job.inputs) :], job.shapes))
        self.job, self.stages = job, plan_stages(job.members, job.outputs, job.tiling)
        self.cuts: dict[int, _Cut] = {}  # by axis of the tiling, from the outside in
        self.schedules: list[Schedule] = []
        self.targets: dict[Root, Array] = {}  # by the axes of their nests
        self.partials: dict[Root, Partial] = {}
        self.scratch_bytes = self.shared_bytes = 0

    def write(self) -> Task:
        f, job = self.f, self.job
        if len(self.stages) == 1:
            self._plan_stream()
        else:
            self._plan_for_cache()
        work = sum(stage.space.size * schedule.cost for stage, schedule in zip(self.stages, self.schedules))
        owned = _owned_axis(self.stages[0]) if work >= PARALLEL_WORK and len(self.stages) == 1 else None
        count = math.prod(cut.pieces for cut in self.cuts.values()) if owned is None else WORKERS
        elements = Elements(
            f,
            dict(self.inputs),
            inline=max(stage.space.size for stage in self.stages) > 8,
            short_axes=all(max(x.shape.dims, default=0) < 2**30 for x in (*job.members, *job.inputs)),
        )
        if count == 1:
            self._tile(elements, f.value("i64", 0), owned)
        else:
            with f.loop(f.parameters[1], f.parameters[2], name="tile") as loop:
                self._tile(elements, loop.index, owned)
        f.do("ret void")
        partials = list(self.partials.values())
        return Task(f.name, count, work, self.scratch_bytes, self.shared_bytes, partials)

    # Planning.

    def _plan_for_cache(self) -> None:
        largest = max((stage.space for stage in self.stages), key=lambda space: space.size)
        stage, rest = next(stage for stage in self.stages if stage.space is largest), largest.size
        for at, size in enumerate(self.job.tiling.sizes):
            narrows = stage.tiled[at] == physical_order(largest)[0] and rest > size
            wanted = (WIDE_TILE if narrows else CACHED_TILE) * size // rest
            rest = self._cut(at, _Cut.near(size, wanted, 16 if wanted >= 16 else 1), rest)
        stored = dict(self.inputs)
        for stage in self.stages:
            self._place(stage, stage.space.dims)
            self.schedules.append(self._schedule(stage, stored))
            stored |= self._kept(stage, ())

    def _plan_stream(self) -> None:
        """Nothing is kept, so the nest chooses its own tiles: on axes that nothing reduces, if those give enough."""
        stage = self.stages[0] = self.stages[0]._replace(tiled=tuple(range(self.stages[0].space.rank)))
        self.targets = {root: self._output(root) for root in stage.roots}
        self.schedules = [schedule := self._schedule(stage, self.inputs)]
        reduced, rest = {axis for root in stage.roots for axis in root.reduced}, stage.space.size
        tile, worth_it = min(STREAMED_TILE, rest // 8), rest * schedule.cost >= PARALLEL_WORK and not stage.scatter
        for axis in sorted(schedule.order, key=reduced.__contains__) if worth_it else ():
            size, enough = schedule.dims[axis], stage.space.size // rest >= 4 * WORKERS
            wanted = tile * size // rest
            if axis == schedule.vector and rest > size:
                wanted = max(wanted, 4096)  # short runs waste the prefetcher
            if axis in schedule.blocked:
                wanted = max(wanted, 2 * schedule.lanes)  # neighbouring squares share cache lines
            if axis in reduced:
                wanted = size if enough and size < 1 << 20 else max(wanted, ceil_div(size, MAX_PARTIALS))
            multiple = schedule.lanes if axis in (schedule.vector, *schedule.blocked) else 1
            rest = self._cut(axis, _Cut.near(size, wanted, multiple), rest)
        self.cuts = {axis: self.cuts[axis] for axis in schedule.order if axis in self.cuts}
        self._place(stage, schedule.dims)

    def _cut(self, at: int, cut: _Cut, elements: int) -> int:
        """Gives how many of a tile's `elements` are left."""
        if cut.pieces > 1:
            self.cuts[at] = cut
        return elements // cut.size * cut.extent

    def _extents(self, stage: Stage) -> dict[int, int]:
        return {stage.tiled[at]: cut.extent for at, cut in self.cuts.items()}

    def _schedule(self, stage: Stage, stored: dict[Instruction, Array]) -> Schedule:
        targets = [self.targets[root] for root in stage.roots]
        return Scheduler(stage, stored, targets, self._extents(stage), self.f.unit.vector_bytes).schedule()

    def _output(self, root: Root) -> Array:
        assert root.output is not None
        output, rank = self.outputs[root.output], root.looped.shape.rank
        if not root.reduces:
            return output
        kept = iter(output.strides)
        return output._replace(strides=tuple(0 if axis in root.reduced else next(kept) for axis in range(rank)))

    def _place(self, stage: Stage, joined: Sequence[int]) -> None:
        """Find the memory that each root is written to."""
        extents, space = self._extents(stage), stage.space
        for root in stage.roots:
            dtype = _held_type(root.value)
            if root.output is None:
                sizes = dict(enumerate(space.dims)) | extents | dict.fromkeys(root.reduced, 1)
                short = {axis for axis, size in sizes.items() if size < 8}  # these would starve the lanes
                order = sorted(order_of(space), key=short.__contains__)
                shape = Shape(dtype, sizes.values(), order)
                self.targets[root] = Array.dense(self.f.parameters[3].offset(self.scratch_bytes), shape)
                self.scratch_bytes += aligned_size(shape.nbytes)
                continue
            self.targets[root] = output = self._output(root)
            if root.reduces and (dtype != output.dtype or extents.keys() & set(root.reduced)):
                pieces = {axis: ceil_div(joined[axis], extents.get(axis, joined[axis])) for axis in root.reduced}
                # The output's order, so that axes that were joined for it stay joined.
                order = sorted(range(space.rank), key=lambda axis: (axis in pieces, output.strides[axis]))
                shape = Shape(dtype, [pieces.get(axis, size) for axis, size in enumerate(space.dims)], order)
                self.partials[root] = Partial(root.output, shape, self.shared_bytes)
                self.targets[root] = Array(self.shared.offset(self.shared_bytes), dtype, output.strides)
                self.shared_bytes += aligned_size(shape.nbytes)

    def _kept(self, stage: Stage, corner: Position) -> dict[Instruction, Array]:
        """What later stages load, by its own axes."""
        kept = {}
        for root in stage.roots:
            if root.output is None:
                array, axes = self.targets[root], [a for a in range(stage.space.rank) if a not in root.reduced]
                strides, start = tuple(array.strides[a] for a in axes), corner and tuple(corner[a] for a in axes)
                kept[root.value] = array._replace(strides=strides, corner=start)
        return kept

    # Writing.

    def _tile(self, elements: Elements, number: Value, owned: int | None) -> None:
        pieces, rest = {}, number
        for at, cut in reversed(self.cuts.items()):
            pieces[at], rest = rest % cut.pieces, rest // cut.pieces
        busiest = max(self.schedules, key=lambda schedule: math.prod(schedule.dims) * schedule.cost)
        for stage, schedule in zip(self.stages, self.schedules):
            here = {stage.tiled[at]: piece for at, piece in pieces.items()}
            box = [Span.whole(size) for size in schedule.dims]
            for at, cut in self.cuts.items():
                box[stage.tiled[at]] = cut.span(pieces[at])
            corner = tuple(span.start for span in box)
            targets = {root: self._in_tile(root, corner, here) for root in stage.roots}
            nest = Nest(elements, stage, schedule, targets, box, set(self.partials))
            if owned is not None:
                size = stage.roots[0].value.shape.dims[owned]
                nest.owned = owned, number * size // WORKERS, (number + 1) * size // WORKERS
            if schedule is busiest and len(self.stages) > 1 and self.cuts:
                at, cut = next(reversed(self.cuts.items()))
                nest.upcoming = self._upcoming(stage, stage.tiled[at], cut.extent)
            elif schedule.blocked and schedule.vector is not None:  # more rows at once than a prefetcher follows
                nest.upcoming = self._upcoming(stage, schedule.vector, 2 * schedule.lanes)
            nest.emit()
            elements.arrays |= self._kept(stage, corner)

    def _in_tile(self, root: Root, corner: Position, pieces: dict[int, Value]) -> Array:
        target = self.targets[root]
        if root in self.partials:
            parts = Array.dense(target.pointer, self.partials[root].shape)
            ours = (Index.of(pieces[a]) if a in pieces and a in root.reduced else ZERO for a in range(len(corner)))
            return target._replace(pointer=parts.address(parts.offset(tuple(ours))))
        return target._replace(corner=corner) if root.output is None else target

    def _upcoming(self, stage: Stage, along: int, distance: int) -> list[Array]:
        """The large arrays, further on. To fetch that part while this one computes hides the wait for memory."""
        corner = tuple(Index(-distance * (axis == along)) for axis in range(stage.space.rank))
        shapes = (*(x.shape for x in self.inputs), *self.job.shapes)
        return [
            array._replace(corner=corner)
            for array, shape in zip((*self.inputs.values(), *self.outputs), shapes)
            if shape.nbytes >= PREFETCH_FROM and (shape.dims, shape.layout) == (stage.space.dims, stage.space.layout)
        ]


def _held_type(x: Instruction) -> DType:
    """A narrow float waits in f32, unless it was only moved and so must keep its very bits."""
    return (
        working_type(x.shape.dtype)
        if is_narrow_float(x.shape.dtype) and not (x.has(Trait.MOVES) or x.op is ops.select)
        else x.shape.dtype
    )


def _owned_axis(stage: Stage) -> int | None:
    """An axis of a scatter that threads can share out: each applies, in order, the updates that land in its part."""
    if (scatter := stage.scatter) is None:
        return None
    indexed, collapsed = scatter.attrs["scatter_dims_to_operand_dims"], scatter.attrs["inserted_window_dims"]
    rows = stage.space.size * len(indexed) >= 8 * scatter.operands[1].shape.size
    return next((axis for axis in indexed if rows and axis in collapsed and scatter.shape.dims[axis] >= WORKERS), None)
