"""Reductions that native code runs better as two: an argmax, which then fuses, and a long dot, which then threads."""

from __future__ import annotations

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.core.regions import arg_reduction, iota_axis
from ...ir.ops.products import accumulator_type
from ...ir.program.program import Program
from ...ir.program.trace import Trace, Value
from ...ir.types.dtypes import BITS, F32, F64, KIND, S32, S64
from ...ir.types.shape import array_shape
from ...ir.values.literal import values_of
from ..cleanup.rewriting import apply_rules
from .building import full, on_tracers, reduced, spread

_MOST_PIECES = 32
_LONG_SUM = 1 << 13  # products
_FEW_RESULTS = 1 << 12


def split_reductions(program: Program) -> bool:
    on_dots = [] if program.size_parameters else [sum_of_dots]  # in pieces, it could not stop at a size that varies
    return apply_rules(program, {"get-tuple-element": [first_of_extremum], "dot": on_dots}, "split-reductions")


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
        if shown := _shown_length(reduce):  # what is hidden can only tie with the first element
            is_shown = ops.compare(counts, spread(trace.wrap(shown), dims), direction="LT")
            candidates = ops.select(is_shown, candidates, full(np.iinfo(last.dtype).max, last.dtype, dims))
            last = ops.select(ops.compare(trace.wrap(shown), np.int32(0), direction="GT"), last, np.int32(0))
        first = reduced(ops.minimum, candidates, last, axis)
        return trace.lift(ops.convert(first, dtype=element.shape.dtype))


def _shown_length(reduce: Instruction) -> Instruction | None:
    """The n in argmax(where(iota < n, x, -inf)). To mask the second reduction too lets it stop at n."""
    x, _, worst, _ = reduce.operands
    if x.op is not ops.select or (mask := x.operands[0]).op is not ops.compare or mask.attrs["direction"] != "LT":
        return None
    counts, bound = mask.operands
    filler, start = map(constant_behind, (x.operands[2], worst))
    if filler is None or start is None or x.shape.size >= 2**31 or values_of(filler).item() != values_of(start).item():
        return None
    is_scalar = bound.op is ops.broadcast and bound.operands[0].shape.without_layout() == array_shape(S32)
    return bound.operands[0] if is_scalar and (iota_axis(counts),) == reduce.attrs["dimensions"] else None
