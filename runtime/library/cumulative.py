"""Cumulative sums and their kin: a running total down an array, or by doubling within a vector along its minor axis."""

from __future__ import annotations

from ...ir.core.graph import Instruction
from ...ir.core.regions import cumulative
from ...ir.plan.tiling import is_plain_reduction
from ...ir.types.dtypes import working_type
from ...ir.types.shape import physical_order, strides_of
from ..loops import nodes
from ..loops.affine import ZERO, Index, Variable
from ..loops.nodes import AcrossLanes, Combine, Task, cast
from ..loops.reductions import reducer, total_type
from .sweeps import Sweep, emitter

_COST = 4  # machine instructions for a vector
_WIDE_ROW = 256  # elements that lie within one step along the axis
_VECTORS_ACROSS = 4  # of such a row, which are summed side by side
_OUTER, _ALONG, _INNER = range(3)


def applies(x: Instruction) -> bool:
    if not is_plain_reduction(x) or not x.shape.size:
        return False
    operand = x.operands[0].shape
    return bool(cumulative(operand.dims, x.attrs)) and physical_order(operand) == physical_order(x.shape)


@emitter
def emit(sweep: Sweep) -> Task:
    """It sees its arrays as [outer, along, inner]."""
    x = sweep.x
    op = reducer(x)
    dtype = x.shape.dtype
    axis, backwards = cumulative(x.shape.dims, x.attrs) or (0, False)
    length = x.shape.dims[axis]
    inner = strides_of(x.shape)[axis]
    outer = x.shape.size // (length * inner)
    lanes = sweep.most_lanes * (_VECTORS_ACROSS if inner >= _WIDE_ROW else 1)
    source, target = (
        array._replace(strides=(length * inner, inner, 1)) for array in (sweep.operands[0], *sweep.results)
    )
    wide = total_type(x, length // lanes if inner == 1 else length)
    start = cast("exact", nodes.load(sweep.operands[1].at(())), wide)

    def position(indices: dict[int, Index], along: Index) -> tuple[Index, ...]:
        return indices[_OUTER], along.times(-1).plus(length - 1) if backwards else along, indices.get(_INNER, ZERO)

    def within_vector(indices: dict[int, Index], total: nodes.Accumulator, first: Index, count: Index | None) -> None:
        """One total serves all the lanes, so only it need be wide."""
        working = working_type(dtype)
        with sweep.vector("i", first, lanes, count) as along:
            at = position(indices, along)
            running = AcrossLanes(working, "before", op, cast("exact", nodes.load(source.at(at)), working))
            result = Combine(working, op, cast("convert", total.read(), working), running)
            sweep.store([target.at(at)], [cast("convert", result, dtype)])
            last = cast("exact", AcrossLanes(working, "last", op, running), wide)
            sweep.assign([total], [Combine(wide, op, total.read(), last)])

    if inner == 1:
        whole = length - length % lanes
        with sweep.over({_OUTER: outer}) as indices, sweep.accumulating([start]) as (total,):
            with sweep.loop(Variable("first"), 0, whole, step=lanes) as first:
                within_vector(indices, total, first, None)
            if whole < length:
                within_vector(indices, total, Index(whole), Index(length - whole))
    else:
        columns = sweep.over({_OUTER: outer, _INNER: inner}, _INNER, lanes)
        rows = sweep.loop(Variable("i"), 0, length)
        with columns as indices, sweep.accumulating([start], lanes=lanes) as (total,), rows as along:
            at = position(indices, along)
            sweep.assign([total], [Combine(wide, op, total.read(), cast("exact", nodes.load(source.at(at)), wide))])
            sweep.store([target.at(at)], [cast("convert", total.read(), dtype)])
    return sweep.task(_COST * x.shape.size)
