"""A fusion as a task over tiles: each tile runs every stage, with what lies between them in the thread's scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.dtypes import is_narrow_float, working_type
from ...ir.graph import Instruction
from ...ir.memory import ALIGNMENT
from ...ir.shape import Shape, order_of, physical_order
from ...ir.tiling import Tiling
from ..threads import WORKERS
from .arrays import Array
from .elements import Elements
from .indices import ZERO, Index
from .llvm import Function, Unit, Value
from .nest import Nest, Span
from .stages import Root, Stage, plan_loops, plan_stages
from .threads import TASK

CACHED_TILE = 1 << 12  # elements of one member, when several stages read a tile
WIDE_TILE = 1 << 16  # before rows are cut into columns, which waste cache lines
STREAMED_TILE = 1 << 14
PARALLEL_WORK = 1 << 17  # elements times their cost, from which a second thread pays
MAX_PARTIALS = 16


class Partial(NamedTuple):
    """A reduction that tiles leave unfinished, in shared scratch."""

    output: int
    shape: Shape  # the reduction's operand's, with one element for each tile along the reduced axes
    offset: int


class Task(NamedTuple):
    """Its arguments are the inputs, the outputs, and then the shared scratch."""

    name: str
    count: int
    parallel: bool
    scratch_bytes: int
    partials: list[Partial]
    shared_bytes: int


def _padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _extent(size: int, wanted: int, multiple: int = 1) -> int:
    """About `wanted`, and a divisor of `size` if one is near, since even tiles need no masks."""
    wanted = max(wanted // multiple, 1) * multiple
    if wanted >= size:
        return size
    near = range(wanted, max(wanted // 2, wanted - 64 * multiple), -multiple)
    return next((n for n in near if size % n == 0), wanted)


class TaskWriter:
    def __init__(
        self,
        unit: Unit,
        name: str,
        members: Sequence[Instruction],
        inputs: Sequence[Instruction],
        outputs: Sequence[Instruction],
        shapes: Sequence[Shape],
        tiling: Tiling,
    ) -> None:
        """`shapes` are those of the outputs' buffers."""
        self.f = f = Function(unit, name, TASK)
        self.pointers = [f.load(f.parameters[0].offset(8 * n), "ptr") for n in range(len(inputs) + len(outputs) + 1)]
        self.inputs = {x: Array.dense(pointer, x.shape) for x, pointer in zip(inputs, self.pointers)}
        self.outputs = list(map(Array.dense, self.pointers[len(inputs) :], shapes))
        self.stages, self.tiling, self.members = plan_stages(members, outputs, tiling), tiling, members
        self.scratch: dict[Root, Array] = {}
        self.partials: dict[Root, Partial] = {}
        self.scratch_bytes = self.shared_bytes = 0
        self.cuts: dict[int, tuple[int, int]] = {}  # an axis of the tiling: its size, and a tile's extent

    def write(self) -> Task:
        f, stages = self.f, self.stages
        if len(stages) == 1:  # nothing is kept, so the nest is free to choose its own tiles
            self._plan(stages[0], [self._target(stages[0], root) for root in stages[0].roots], self.inputs)
            self._cut_stream(stages[0])
        else:
            self._cut_for_cache()
        targets = [[self._target(stage, root) for root in stage.roots] for stage in stages]
        stored = dict(self.inputs)
        for stage, arrays in zip(stages, targets) if len(stages) > 1 else ():
            self._plan(stage, arrays, stored)
            stored |= self._kept(stage, arrays)
        work = sum(stage.space.size * stage.cost for stage in stages)
        scatter = next((root.value for root in stages[-1].roots if root.value.op is ops.scatter), None)
        shares = (
            WORKERS
            if scatter and work >= PARALLEL_WORK and len(stages) == 1 and _owned_axis(scatter) is not None
            else 1
        )
        count = shares * math.prod(-(-size // extent) for size, extent in self.cuts.values())
        elements = Elements(f, dict(self.inputs), inline=max(stage.space.size for stage in stages) > 8)
        elements.fits_i32 = all(max(x.shape.dims, default=0) < 2**30 for x in (*self.members, *self.inputs))
        if count == 1:
            self._tile(elements, targets, f.value("i64", 0), shares)
        else:
            with f.loop(f.parameters[1], f.parameters[2], name="tile") as loop:
                self._tile(elements, targets, loop.index, shares)
        f.do("ret void")
        parallel = count > 1 and work >= PARALLEL_WORK
        return Task(f.name, count, parallel, self.scratch_bytes, list(self.partials.values()), self.shared_bytes)

    def _plan(self, stage: Stage, targets: list[Array], stored: dict[Instruction, Array]) -> None:
        plan_loops(stage, stored, targets, self._extents(stage), self.f.unit.vector_bytes)

    def _extents(self, stage: Stage) -> dict[int, int]:
        return {stage.tiled[at]: extent for at, (_, extent) in self.cuts.items()}

    def _cut_for_cache(self) -> None:
        rest = largest = max(stage.space.size for stage in self.stages)
        for at, size in enumerate(self.tiling.sizes):
            minor = any(
                stage.tiled[at] == physical_order(stage.space)[0]
                for stage in self.stages
                if stage.space.size == largest
            )
            wanted = (WIDE_TILE if minor and rest > size else CACHED_TILE) * size // rest
            extent = _extent(size, wanted, 16 if wanted >= 16 else 1)
            if extent < size:
                self.cuts[at], rest = (size, extent), rest // size * extent

    def _cut_stream(self, stage: Stage) -> None:
        """Cut the axes that nothing reduces, from the outside in; the others only if that leaves too few tiles."""
        stage.tiled, rest = tuple(range(stage.space.rank)), stage.space.size
        if rest * stage.cost < PARALLEL_WORK or stage.roots[0].value.op is ops.scatter:
            return
        reduced = {axis for root in stage.roots if root.reduces for axis in root.value.attrs["dimensions"]}
        tile = max(min(STREAMED_TILE, rest // 8), 1)
        for axis in sorted(stage.order, key=lambda axis: axis in reduced):
            size, pieces = stage.dims[axis], stage.space.size // rest
            wanted, multiple = tile * size // rest, stage.lanes if axis in (stage.vector, *stage.blocked) else 1
            if axis == stage.vector and rest > size:
                wanted = max(wanted, 4096)  # short runs waste the prefetcher
            if axis in reduced:
                wanted = size if pieces >= 4 * WORKERS and size < 1 << 20 else max(wanted, -(-size // MAX_PARTIALS))
            if (extent := _extent(size, wanted, multiple)) < size:
                self.cuts[axis], rest = (size, extent), rest // size * extent

    def _target(self, stage: Stage, root: Root) -> Array:
        """Where a root is written, by the axes of its nest."""
        x, space, extents = root.value, stage.space, self._extents(stage)
        reduced = x.attrs["dimensions"] if root.reduces else ()
        dtype = working_type(x.shape.dtype) if is_narrow_float(x.shape.dtype) and not _only_moves(x) else x.shape.dtype
        if root.output is None:
            dims = [1 if axis in reduced else extents.get(axis, size) for axis, size in enumerate(space.dims)]
            start, self.scratch_bytes = (
                self.scratch_bytes,
                self.scratch_bytes + _padded(math.prod(dims) * dtype.itemsize),
            )
            order = sorted(order_of(space), key=lambda axis: dims[axis] < 8)  # a short axis would starve the lanes
            return Array.dense(self.f.parameters[3].offset(start), Shape(dtype, dims, order))
        output = self.outputs[root.output]
        if not root.reduces:
            return output
        kept = iter(output.strides)
        strides = [0 if axis in reduced else next(kept) for axis in range(space.rank)]
        if dtype == x.shape.dtype and not extents.keys() & set(reduced):
            return output._replace(strides=tuple(strides))
        # Partial results keep the output's order, so that axes that were joined for it stay joined.
        dims = [
            size if a not in reduced else -(-(stage.dims or space.dims)[a] // extents[a]) if a in extents else 1
            for a, size in enumerate(space.dims)
        ]
        shape = Shape(dtype, dims, sorted(range(space.rank), key=lambda axis: (axis in reduced, strides[axis])))
        offset = (
            self.partials[root].offset
            if root in self.partials and self.partials[root].shape.nbytes >= shape.nbytes
            else self.shared_bytes
        )
        self.partials[root] = Partial(root.output, shape, offset)
        self.shared_bytes = max(self.shared_bytes, offset + _padded(shape.nbytes))
        return Array(self.pointers[-1].offset(offset), dtype, tuple(strides))

    def _kept(self, stage: Stage, targets: Sequence[Array]) -> dict[Instruction, Array]:
        """What later stages load, by its own axes."""
        kept = {}
        for (x, output, reduces), array in zip(stage.roots, targets):
            if output is None:
                axes = [a for a in range(stage.space.rank) if not reduces or a not in x.attrs["dimensions"]]
                corner = tuple(array.corner[a] for a in axes) if array.corner else ()
                kept[x] = array._replace(strides=tuple(array.strides[a] for a in axes), corner=corner)
        return kept

    def _tile(self, elements: Elements, targets: list[list[Array]], number: Value, shares: int) -> None:
        f, spans, pieces, rest = self.f, {}, {}, number
        order = list(self.cuts) if len(self.stages) > 1 else sorted(self.cuts, key=self.stages[0].order.index)
        for at in reversed(order):
            size, extent = self.cuts[at]
            pieces[at], rest = (
                (rest, rest) if at == order[0] else (rest % -(-size // extent), rest // -(-size // extent))
            )
            start = Index.of(pieces[at]).times(extent)
            stop = (
                start.plus(extent)
                if size % extent == 0
                else Index.of(f.intrinsic("smin", start.plus(extent).first(f), size))
            )
            spans[at] = Span(start, stop, math.gcd(size, extent))
        for stage, arrays in zip(self.stages, targets):
            box = [Span.whole(size) for size in stage.dims]
            for at, span in spans.items():
                box[stage.tiled[at]] = span
            corner = tuple(span.start for span in box)
            arrays = [
                array._replace(corner=corner) if root.output is None else array
                for root, array in zip(stage.roots, arrays)
            ]
            for slot, root in enumerate(stage.roots):
                if root in self.partials:
                    strides, offset = Array.dense(None, self.partials[root].shape).strides, ZERO
                    for at, piece in pieces.items():
                        if stage.tiled[at] in root.value.attrs["dimensions"]:
                            offset = offset.plus(Index.of(piece).times(strides[stage.tiled[at]]))
                    arrays[slot] = arrays[slot]._replace(pointer=arrays[slot].address(offset))
            nest = Nest(elements, stage, arrays, box, set(self.partials))
            if shares > 1 and (axis := _owned_axis(stage.roots[0].value)) is not None:
                size = stage.roots[0].value.shape.dims[axis]
                nest.owned = axis, number * size // shares, (number + 1) * size // shares
            nest.emit()
            elements.arrays |= self._kept(stage, arrays)


def _only_moves(x: Instruction) -> bool:
    return x.op in (ops.copy, ops.select, ops.concatenate, ops.pad, ops.gather, ops.bitcast_convert)


def _owned_axis(scatter: Instruction) -> int | None:
    """An axis that threads can share out: each applies, in order, the updates that land in its part."""
    indexed, collapsed = scatter.attrs["scatter_dims_to_operand_dims"], scatter.attrs["inserted_window_dims"]
    rows = scatter.operands[2].shape.size * len(indexed) >= 8 * scatter.operands[1].shape.size
    return next((axis for axis in indexed if rows and axis in collapsed and scatter.shape.dims[axis] >= WORKERS), None)
