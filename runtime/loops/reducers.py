"""The scalar bodies of reductions and scatters, on values in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.regions import single_op
from ...ir.core.registry import Op
from ...ir.types.convert import bits_of
from ...ir.types.dtypes import KIND, DType, integer_range
from ...ir.values.literal import values_of
from ..llvm.conversions import decode, register_type, storage_type
from ..llvm.writer import Function, Value
from . import elementwise


def constant(f: Function, x: Instruction) -> Value:
    """A constant of one element, in its storage type."""
    element, values = storage_type(x.shape.dtype), values_of(x.attrs["value"]).reshape(())
    if element in ("float", "double") and not np.isnan(values):
        return f.value(element, float(values))
    return f.value(f"i{8 * values.itemsize}", int(bits_of(values))).cast("bitcast", element)


def call_region(region: Computation, arguments: Sequence[Value]) -> Value:
    """A body of elementwise ops on values in registers."""
    values, f = dict(zip(region.parameters, arguments)), arguments[0].function
    for x in region:
        if x.op is ops.constant:
            values[x] = decode(constant(f, x), x.shape.dtype)
        elif x not in values:
            values[x] = elementwise.apply(x, [values[operand] for operand in x.operands])
    return values[region.root]


def reducer(x: Instruction) -> Op:
    op = single_op(x.regions[0])
    assert op is not None
    return op


def identity(f: Function, op: Op, dtype: DType) -> Value:
    """What changes nothing, to the last bit, when it is combined with any value."""
    kind, element = KIND[dtype], register_type(dtype)
    if op.name in ("maximum", "minimum"):
        limits = (-math.inf, math.inf) if kind == "f" else (0, 1) if kind == "b" else integer_range(dtype)
        return f.value(element, limits[op.name == "minimum"])
    return f.value(element, {"add": -0.0 if kind == "f" else 0, "multiply": 1, "and": -1}.get(op.name, 0))


def horizontal(op: Op, dtype: DType, vector: Value) -> Value:
    while (half := vector.lanes // 2) >= 1:
        vector = elementwise.combine(op, dtype, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector
