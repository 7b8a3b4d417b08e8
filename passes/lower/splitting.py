"""Reductions that native code runs better as two: an argmax, which then fuses, and a long dot, which then threads."""

from __future__ import annotations

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import arg_reduction
from ...ir.program.program import Program
from ...ir.program.trace import Trace, trace_before
from ...ir.types.dtypes import BITS, F32, F64, KIND, S32, S64
from ..cleanup.rewriting import apply_rules
from .building import reduced

_LONG_SUM, _FEW_RESULTS = 1 << 13, 1 << 12


def split_reductions(program: Program) -> bool:
    return apply_rules(program, {"get-tuple-element": [first_of_extremum], "dot": [sum_of_dots]}, "split-reductions")


def sum_of_dots(dot: Instruction) -> Instruction | None:
    """A dot with a long sum and few results -> the sum of a batch of shorter ones. The order of a sum is free."""
    (lhs, rhs), attrs, dtype = dot.operands, dot.attrs, dot.shape.dtype
    summed = attrs["lhs_contracting_dims"] + attrs["rhs_contracting_dims"]
    plain = len(summed) == 2 and not attrs["lhs_batch_dims"] and dtype in (F32, F64) and lhs.shape.dtype == dtype
    if not (plain and lhs.shape.is_static and rhs.shape.is_static and rhs.shape.dtype == dtype):
        return None
    length = lhs.shape.dims[summed[0]]
    pieces = next((count for count in range(32, 1, -1) if length % count == 0), None)
    if length < _LONG_SUM or not 0 < dot.shape.size <= _FEW_RESULTS or pieces is None:
        return None
    with trace_before(dot) as trace:
        split = [
            ops.reshape(trace.wrap(x), dims=(*x.shape.dims[:axis], pieces, length // pieces, *x.shape.dims[axis + 1 :]))
            for x, axis in zip(dot.operands, summed)
        ]
        axes = {f"{side}_batch_dims": (axis,) for side, axis in zip(("lhs", "rhs"), summed)}
        axes |= {f"{side}_contracting_dims": (axis + 1,) for side, axis in zip(("lhs", "rhs"), summed)}
        return trace.lift(reduced(ops.add, ops.dot(*split, dtype=dtype, **axes), dtype.type(0), 0))


def first_of_extremum(element: Instruction) -> Instruction | None:
    """argmax(x) -> min(where(x == max(x) or x is NaN, iota, last))"""
    reduce = element.operands[0]
    if element.attrs["index"] != 1 or not reduce.shape.is_static or not (name := arg_reduction(reduce)):
        return None
    (axis,), shape = reduce.attrs["dimensions"], reduce.operands[0].shape
    dims = shape.dims
    if len(reduce.uses) > 1 or BITS[shape.dtype] < 8:
        return None

    with Trace(element.parent, before=element, location=reduce.location).active() as trace:
        x, worst = trace.wrap(reduce.operands[0]), trace.wrap(reduce.operands[2])
        best = reduced(ops.maximum if name == "argmax" else ops.minimum, x, worst, axis)
        kept = tuple(other for other in range(len(dims)) if other != axis)
        found = ops.compare(x, ops.broadcast(best, dims=dims, dimensions=kept), direction="EQ")
        if KIND[shape.dtype] == "f":
            found = ops.or_(found, ops.compare(x, x, direction="NE"))
        last = np.array(dims[axis] - 1, S32 if dims[axis] < 2**31 else S64)
        counts = ops.iota(dtype=last.dtype, dims=dims, iota_dimension=axis)
        candidates = ops.select(found, counts, ops.broadcast(last, dims=dims, dimensions=()))
        first = reduced(ops.minimum, candidates, last, axis)
        return trace.lift(ops.convert(first, dtype=element.shape.dtype))
