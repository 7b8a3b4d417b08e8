"""What a reduction by one associative op starts from, and the type that it runs in."""

from __future__ import annotations

import math

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import single_op
from ...ir.core.registry import Op
from ...ir.ops.reductions import running_type
from ...ir.types.dtypes import KIND, DType, integer_range


def reducer(x: Instruction) -> Op:
    op = single_op(x.regions[0])
    assert op is not None
    return op


def total_type(x: Instruction, steps: int) -> DType:
    """The type for a reduction's running value, if that takes so many steps. Only a sum gains from a wider one."""
    dtype = x.shape.dtype
    return running_type(dtype, steps if reducer(x) is ops.add else 1) if KIND[dtype] == "f" else dtype


def identity(op: Op, dtype: DType) -> float:
    """What changes nothing, to the last bit, when it is combined with any value."""
    kind = KIND[dtype]
    if op not in (ops.maximum, ops.minimum):
        return {"add": -0.0 if kind == "f" else 0, "multiply": 1, "and": -1}.get(op.name, 0)
    if kind == "f":
        return math.inf if op is ops.minimum else -math.inf
    return (0, 1)[op is ops.minimum] if kind == "b" else integer_range(dtype)[op is ops.minimum]
