"""A matrix in compressed sparse rows, times a dense one."""

from __future__ import annotations

import contextlib

from ...ir import ops
from ...ir.ops.reductions import LONGEST_RUN, running_type
from ...ir.types.dtypes import KIND, S64, DType, real_type
from ..loops.affine import ZERO, Element, Index, MemRef, Variable
from ..loops.nodes import Cast, Combine, Expression, MultiplyAdd, Number, Task, cast, compute, in_bounds, load
from .sweeps import Sweep, emitter

_COST = 8  # of a multiply-add, whose factor is fetched by its index
_VECTORS = 4  # of a row that are summed at a time


@emitter
def emit(sweep: Sweep) -> Task:
    """It refuses an index that is out of order or out of range."""
    x = sweep.x
    values, row_starts, columns, dense = sweep.operands
    stored, height, rows = x.operands[0].shape.size, x.operands[3].shape.dims[0], x.shape.dims[0]
    width = x.shape.size // rows
    dtype = real_type(x.shape.dtype)
    is_complex = KIND[x.shape.dtype] == "c"

    def index(array: MemRef, at: Index) -> Index:
        return sweep.named(Index.of(Cast(S64, "index", load(array.at((at,))))))

    def parts(z: Element, lanes: int, wide: DType) -> list[Expression]:
        if is_complex and lanes > 1:
            return [cast("exact", compute(part, dtype, load(z)), wide) for part in (ops.real, ops.imag)]
        return [cast("exact", load(part), wide) for part in z.parts()]

    def sum_columns(start: Index, count: int, wide: DType) -> None:
        lanes = 1 << (count - 1).bit_length()
        with sweep.vector("j", start, lanes, Index(count)) if lanes > 1 else contextlib.nullcontext(start) as column:
            with (
                sweep.accumulating([Number(wide, 0)] * (1 + is_complex), lanes=lanes) as totals,
                sweep.loop(Variable("entry"), first, last) as entry,
                sweep.refusing_unless(in_bounds((source := index(columns, entry), height))),
            ):
                a, b = parts(values.at((entry,)), 1, wide), parts(dense.at((source, column)), lanes, wide)
                sums: list[Expression] = [Combine(wide, ops.multiply, a[0], y) for y in b]
                if is_complex:
                    turned = compute(ops.negate, wide, a[1]), a[1]
                    sums = [MultiplyAdd(wide, *terms) for terms in zip(turned, b[::-1], sums)]
                sweep.assign(totals, [Combine(wide, ops.add, total.read(), y) for total, y in zip(totals, sums)])
            sums = [cast("convert", total.read(), dtype) for total in totals]
            sweep.put((row, column), [compute(ops.complex_, x.shape.dtype, *sums)] if is_complex else sums)

    step = _VECTORS * sweep.most_lanes
    with sweep.over({0: rows}) as indices:
        row = indices[0]
        first, last, zero = (index(row_starts, at) for at in (row, row.plus(1), ZERO))
        with sweep.refusing_unless(in_bounds((last, stored + 1), (first, last.plus(1)), (zero, 1))):
            for fewest, most in ((0, LONGEST_RUN), (LONGEST_RUN + 1, stored))[: 1 + (stored > LONGEST_RUN)]:
                wide = running_type(dtype, most) if KIND[dtype] == "f" else dtype
                with sweep.when(in_bounds((last.minus(first).plus(-fewest), most + 1))):
                    if width >= step:
                        with sweep.loop(Variable("first"), 0, width - width % step, step=step) as start:
                            sum_columns(start, step, wide)
                    if width % step:
                        sum_columns(Index(width - width % step), width % step, wide)
    return sweep.task(_COST * (stored * width + x.shape.size))
