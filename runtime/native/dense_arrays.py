"""Finding the arrays that need no padding: see `codegen/dense.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...ir import ops
from ...ir.core.graph import leaves_in
from ...ir.plan.steps import Plan, RunTimeExtent, Step
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape, physical_order, strides_of
from ..codegen import fusions
from ..codegen.dense import NO_DENSE_ARRAYS, DenseArrays, VaryingAxis
from ..codegen.reach import End, touches
from ..library import cumulative, sorting
from .lowerings import lowering_for

_MOST_LEAST_SIZE = 8  # an array that would ask for more is padded, so that the others stay dense in small calls
_BY_ROWS = (cumulative.emit, sorting.emit_sort, sorting.emit_top_k)


def dense_arrays(plan: Plan) -> DenseArrays:
    if not plan.sizes:
        return NO_DENSE_ARRAYS
    found = {buffer: list(_varying_axes(buffer.shape, sizes)) for buffer, sizes in plan.sizes.items()}
    least = {buffer: max(_least_for(1, axis.size) for axis in axes) for buffer, axes in found.items()}
    steps = list(plan.entry.all_steps())
    blocks = [plan.entry, *(block for step in steps for block in step.blocks)]
    moves = [move for block in blocks for move in block.leaving]
    moves += [move for step in steps for move in (*step.entering, *step.swaps)]
    refused = {buffer.owner for move in moves for buffer in (move.source, move.target)}
    for step in steps:
        buffers = [*step.reads, *step.writes]
        if step.blocks or not any(buffer.owner in found for buffer in buffers):
            continue
        shapes = leaves_in([*step.instruction.operands, step.instruction])
        extents = (extent for axes in step.extents.values() for extent in axes if extent)
        unclamped = max((_least_for(1, extent) for extent in extents), default=1)
        for number, ends in _touches(step, shapes):
            buffer = buffers[number]
            for axis in found.get(buffer.owner, ()):
                needed = None if buffer.whole else _least_within(axis, shapes[number], ends)
                least[buffer.owner] = max(least[buffer.owner], unclamped, needed or 1)
                refused.update([buffer.owner] if needed is None else ())
    kept = {
        buffer: axes for buffer, axes in found.items() if buffer not in refused and least[buffer] <= _MOST_LEAST_SIZE
    }
    return DenseArrays(kept, plan.arguments[-1], max(map(least.__getitem__, kept), default=1))


def _varying_axes(shape: Shape, sizes: Sequence[RunTimeExtent | None]) -> Iterator[VaryingAxis]:
    for stride, capacity, size in zip(strides_of(shape), shape.dims, sizes):
        if size:
            yield VaryingAxis(stride * shape.dtype.itemsize, capacity, size)


def _least_for(count: int, extent: RunTimeExtent) -> int:
    """The least size at which it is so long."""
    return max(ceil_div(count - extent.offset, extent.factor), 1)


def _touches(step: Step, shapes: Sequence[Shape]) -> Iterator[tuple[int, Sequence[End]]]:
    """By the number of each buffer that it reads, and then writes."""
    x = step.instruction
    lowering = lowering_for(x)
    emit = lowering and lowering.emit
    if emit is fusions.emit:
        yield from touches(*fusions.job_of(step))
        return
    stops = step.extents.get(x, ())
    for number, shape in enumerate(shapes):
        ends: list[End] = [None] * shape.rank
        # These kernels know their strides beforehand, so only the major axis may vary.
        if emit in _BY_ROWS and stops and (order := physical_order(shape)):
            is_cut_short = x.op is ops.topk and number and order[-1] == shape.rank - 1
            ends[order[-1]] = None if is_cut_short else stops[order[-1]]
        yield number, ends


def _least_within(axis: VaryingAxis, shape: Shape, ends: Sequence[End]) -> int | None:
    """The least size from which a step that goes so far stays within the axis. None if there is none."""
    if (own := axis.axis_in(shape)) is None or (end := ends[own]) is None:
        return None
    stride = strides_of(shape)[own] * shape.dtype.itemsize
    if isinstance(end, int):
        return _least_for(ceil_div(end * stride, axis.stride), axis.size)
    slack = axis.size.factor * axis.stride - end.factor * stride  # bytes that each unit of the size adds
    excess = end.offset * stride - axis.size.offset * axis.stride
    if end.size is not axis.size.size or slack < 0 or (not slack and excess > 0):
        return None
    return ceil_div(excess, slack) if excess > 0 else 1
