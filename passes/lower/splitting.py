"""Reductions that native code runs better as two: an argmax, which then fuses, and a long dot, which then threads."""

from __future__ import annotations

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import arg_reduction
from ...ir.ops.products import accumulator_type
from ...ir.program.program import Program
from ...ir.program.trace import Trace, Value
from ...ir.types.dtypes import BITS, F32, F64, KIND, S32, S64
from ..cleanup.rewriting import apply_rules
from .building import on_tracers, reduced

_MOST_PIECES = 32
_LONG_SUM = 1 << 13  # products
_FEW_RESULTS = 1 << 12


def split_reductions(program: Program) -> bool:
    return apply_rules(program, {"get-tuple-element": [first_of_extremum], "dot": [sum_of_dots]}, "split-reductions")


@on_tracers
def sum_of_dots(dot: Instruction, lhs: Value, rhs: Value) -> Value | None:
    """A long dot with too few results for threads to share -> the sum of a batch of shorter ones"""
    dtype = dot.shape.dtype
    length = dot.reduction_size
    contracted = dot.attrs["lhs_contracting_dims"] + dot.attrs["rhs_contracting_dims"]
    if length < _LONG_SUM or not 0 < dot.shape.size <= _FEW_RESULTS:
        return None
    if len(contracted) != 2 or dot.attrs["lhs_batch_dims"]:
        return None
    pieces = next((count for count in range(_MOST_PIECES, 1, -1) if length % count == 0), None)
    if pieces is None or dtype not in (F32, F64) or accumulator_type(lhs.dtype, rhs.dtype, dtype) != dtype:
        return None
    split = []
    axes = {}
    for side, x, axis in zip(("lhs", "rhs"), (lhs, rhs), contracted):
        split.append(ops.reshape(x, dims=(*x.shape[:axis], pieces, length // pieces, *x.shape[axis + 1 :])))
        axes[f"{side}_batch_dims"] = (axis,)
        axes[f"{side}_contracting_dims"] = (axis + 1,)
    return reduced(ops.add, ops.dot(*split, dtype=dtype, **axes), dtype.type(0), 0)


def first_of_extremum(element: Instruction) -> Instruction | None:
    """argmax(x) -> min(where(x == max(x) or x is NaN, iota, last))"""
    reduce = element.operands[0]
    if element.attrs["index"] != 1 or not reduce.shape.is_static or not (name := arg_reduction(reduce)):
        return None
    (axis,) = reduce.attrs["dimensions"]
    shape = reduce.operands[0].shape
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
