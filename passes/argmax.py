"""An argmax as two plain reductions, which fuse with their neighbours and need no iota in memory."""

from __future__ import annotations

import numpy as np

from ..ir import ops
from ..ir.dtypes import BITS, KIND, S32, DType
from ..ir.graph import Instruction
from ..ir.module import Module
from ..ir.regions import arg_reduction
from ..ir.registry import Op
from ..ir.shape import array_shape
from ..ir.trace import Trace, Value, trace_region
from .rewriting import apply_rules


def split_argmax(module: Module) -> bool:
    return apply_rules(module, {"get-tuple-element": [first_of_extremum]}, "split-argmax")


def first_of_extremum(element: Instruction) -> Instruction | None:
    """argmax(x) -> min(where(x == max(x) or x is NaN, iota, last))"""
    reduce = element.operands[0]
    if element.attrs["index"] != 1 or not reduce.shape.is_static or not (name := arg_reduction(reduce)):
        return None
    (axis,), shape = reduce.attrs["dimensions"], reduce.operands[0].shape
    dims = shape.dims
    if len(reduce.uses) > 1 or dims[axis] >= 2**31 or BITS[shape.dtype] < 8:
        return None

    def reduced(op: Op, x: Value, initial: Value, dtype: DType) -> Value:
        return ops.reduce(x, initial, dimensions=(axis,), to_apply=trace_region(op, [array_shape(dtype)] * 2))

    with Trace(element.parent, before=element, location=reduce.location).active() as trace:
        x, worst = trace.wrap(reduce.operands[0]), trace.wrap(reduce.operands[2])
        best = reduced(ops.maximum if name == "argmax" else ops.minimum, x, worst, shape.dtype)
        kept = tuple(other for other in range(len(dims)) if other != axis)
        found = ops.compare(x, ops.broadcast(best, dims=dims, dimensions=kept), direction="EQ")
        if KIND[shape.dtype] == "f":
            found = ops.or_(found, ops.compare(x, x, direction="NE"))
        last, counts = np.int32(dims[axis] - 1), ops.iota(dtype=S32, dims=dims, iota_dimension=axis)
        first = reduced(
            ops.minimum, ops.select(found, counts, ops.broadcast(last, dims=dims, dimensions=())), last, S32
        )
        return trace.lift(ops.convert(first, dtype=element.shape.dtype))
