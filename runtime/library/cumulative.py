"""Cumulative sums and their kin: a running total down an array, or by doubling within a vector along its minor axis.

A long axis is cut into pieces for the threads. One task finds each piece's total, and a second starts each piece from
the totals before it. The cuts depend on the sizes alone, so the results do not depend on the number of threads.
"""

from __future__ import annotations

import contextlib
import functools

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import cumulative
from ...ir.plan.tiling import is_plain_reduction
from ...ir.types.dtypes import KIND, working_type
from ...ir.types.layout import ceil_div
from ...ir.types.shape import physical_order, strides_of
from ..loops import nodes
from ..loops.affine import ZERO, Index, MemRef, Variable
from ..loops.nodes import AcrossLanes, Combine, Expression, Task, arithmetic, cast, in_bounds
from ..loops.reductions import identity, reducer, total_type
from .sweeps import Sweep, emitter, position_of

_COST = 4  # machine instructions for a vector
_WIDE_ROW = 256  # elements that lie within one step along the axis
_VECTORS_ACROSS = 4  # of such a row, which are summed side by side
_ENOUGH_TILES = 8  # with fewer, a long axis is cut
_SHORTEST_PIECE = 1 << 16  # elements
_MOST_PIECES = 64
_OUTER, _PIECE, _INNER = range(3)


def applies(x: Instruction) -> bool:
    if not is_plain_reduction(x) or not x.shape.size:
        return False
    operand = x.operands[0].shape
    return bool(cumulative(operand.dims, x.attrs)) and physical_order(operand) == physical_order(x.shape)


@emitter
def emit(sweep: Sweep) -> list[Task]:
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
    tiles = outer * ceil_div(inner, lanes)
    may_overflow = op is ops.multiply and KIND[dtype] == "f"  # as every other factor of 2, 1/2, 2, 1/2... would
    wanted = 1 if tiles >= _ENOUGH_TILES or may_overflow else min(length * inner // _SHORTEST_PIECE, _MOST_PIECES)
    extent = ceil_div(length, max(wanted, 1) * lanes) * lanes
    pieces = ceil_div(length, extent)
    across = inner > 1
    tasks = []
    end = sweep.stops.get(axis, Index(length))  # backwards too, since only the identity lies past it
    order = [other for other in physical_order(x.shape)[::-1] if x.shape.dims[other] > 1 or other == axis]
    sides = {_OUTER: order[: order.index(axis)], _INNER: order[order.index(axis) + 1 :]}
    runs = {key: {other: x.shape.dims[other] for other in side} for key, side in sides.items()}
    over = functools.partial(sweep.over, vector=_INNER if across else None, lanes=lanes, runs=runs)

    def position(indices: dict[int, Index], along: Index) -> tuple[Index, ...]:
        return indices[_OUTER], end.minus(along).plus(-1) if backwards else along, indices[_INNER]

    def span(indices: dict[int, Index], stop: Index) -> tuple[Index, Index]:
        first = indices[_PIECE].times(extent)
        if stop.is_constant:
            return first, arithmetic("min", first.plus(extent), stop.constant)
        return first, sweep.named(first.plus(arithmetic("clamp", stop.minus(first), extent)))

    def add(total: nodes.Accumulator, value: Expression) -> None:
        sweep.assign([total], [Combine(wide, op, total.read(), cast("exact", value, wide))])

    def within_vector(indices: dict[int, Index], total: nodes.Accumulator, first: Index, count: Index | None) -> None:
        """One total serves all the lanes, so only it need be wide."""
        working = working_type(dtype)
        with sweep.vector("i", first, lanes, count) as along:
            at = position(indices, along)
            running = AcrossLanes(working, "before", op, cast("exact", nodes.load(source.at(at)), working))
            result = Combine(working, op, cast("convert", total.read(), working), running)
            sweep.store([target.at(at)], [cast("convert", result, dtype)])
            add(total, AcrossLanes(working, "last", op, running))

    left_over = arithmetic("mod", end, lanes)
    whole = end if across else end.minus(left_over)
    totals = MemRef(sweep.shared((pieces - 1) * outer * inner * wide.itemsize), wide, (inner, outer * inner, 1))
    if pieces > 1:  # the last piece's total is never needed
        with over({_OUTER: outer, _PIECE: pieces - 1, _INNER: inner}) as indices:
            with (
                sweep.accumulating([nodes.Number(wide, identity(op, wide))], lanes=lanes) as (total,),
                sweep.loop(Variable("first"), *span(indices, whole), step=1 if across else lanes) as first,
                contextlib.nullcontext(first) if across else sweep.vector("i", first, lanes) as along,
            ):
                add(total, nodes.load(source.at(position(indices, along))))
            with contextlib.nullcontext() if across else sweep.vector("i", ZERO, lanes):
                value = total.read()
                if not across:
                    value = AcrossLanes(wide, "last", op, AcrossLanes(wide, "before", op, value))
                sweep.store([totals.at(position_of(indices))], [value])
        tasks.append(sweep.task(x.shape.size * _COST // 2))

    grid = over({_OUTER: outer, _PIECE: pieces, _INNER: inner})
    with grid as indices, sweep.accumulating([start], lanes=lanes if across else 1) as (total,):
        if pieces > 1:
            with sweep.loop(Variable("piece"), 0, indices[_PIECE]) as earlier:
                add(total, nodes.load(totals.at(position_of(indices, {_PIECE: earlier}))))
        if across:
            with sweep.loop(Variable("i"), *span(indices, end)) as along:
                at = position(indices, along)
                add(total, nodes.load(source.at(at)))
                sweep.store([target.at(at)], [cast("convert", total.read(), dtype)])
        else:
            with sweep.loop(Variable("first"), *span(indices, whole), step=lanes) as first:
                within_vector(indices, total, first, None)
            if left_over != ZERO:
                tests = [(whole.minus(indices[_PIECE].times(extent)), extent)] * (pieces > 1)
                tests += [(ZERO, left_over)] * (not end.is_constant)
                with sweep.when(in_bounds(*tests) if tests else None):
                    within_vector(indices, total, whole, left_over)
    return [*tasks, sweep.task(_COST * x.shape.size)]
