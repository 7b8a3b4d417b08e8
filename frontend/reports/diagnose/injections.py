"""Each symptom, done on purpose to a program that is otherwise wide. The error that follows is that symptom's own."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import ml_dtypes

from ....ir import ops
from ....ir.core.graph import Instruction
from ....ir.program.trace import Value
from ....ir.types.dtypes import DType
from .retyping import Injection, filled
from .symptoms import ABSORBED, CANCELLED, SUMS
from .tracked import ABSORPTION, CANCELLATION, OVERFLOW, ROUNDING, UNDERFLOW, Symptom


def injection_for(symptom: Symptom) -> Injection | None:
    """None if it happens inside the op, which must then run as it was written."""
    x = symptom.instruction
    if x.shape.is_tuple or (symptom.kind in (CANCELLATION, ABSORPTION) and x.op not in SUMS):
        return None
    if symptom.kind == CANCELLATION:
        return functools.partial(_cancelled, x, symptom.digits)
    if symptom.kind == ROUNDING:
        return lambda result, _: _rounded(result, x.shape.dtype)
    return functools.partial({OVERFLOW: _overflowed, UNDERFLOW: _underflowed, ABSORPTION: _absorbed}[symptom.kind], x)


def _overflowed(x: Instruction, result: Value, _: Sequence[Value]) -> Value:
    limit = filled(result, float(ml_dtypes.finfo(x.shape.dtype).max))
    return ops.select(_less(limit, ops.abs_(result)), _rounded(result, x.shape.dtype), result)


def _underflowed(x: Instruction, result: Value, _: Sequence[Value]) -> Value:
    limit = filled(result, float(ml_dtypes.finfo(x.shape.dtype).smallest_normal))
    return ops.select(_less(ops.abs_(result), limit), _rounded(result, x.shape.dtype), result)


def _cancelled(x: Instruction, digits: Sequence[int | None], result: Value, terms: Sequence[Value]) -> Value:
    larger = ops.maximum(*map(ops.abs_, terms))
    blurred = [y if bits is None else _to_bits(y, bits) for y, bits in zip(terms, digits)]
    return ops.select(_less(ops.abs_(result), _times(larger, CANCELLED)), x.op(*blurred), result)


def _absorbed(x: Instruction, result: Value, terms: Sequence[Value]) -> Value:
    """It loses what the sum's own rounding loses, and not what the terms had lost before."""
    info = ml_dtypes.finfo(x.shape.dtype)
    sizes = list(map(ops.abs_, terms))
    is_small = _less(ops.minimum(*sizes), _times(ops.maximum(*sizes), ABSORBED * float(info.eps)))
    is_small = ops.and_(is_small, ops.is_finite(result))
    total = x.op(*(_to_bits(y, info.nmant) for y in terms))
    return ops.select(is_small, ops.add(result, ops.subtract(_to_bits(total, info.nmant), total)), result)


def _less(x: Value, y: Value) -> Value:
    return ops.compare(x, y, direction="LT")


def _times(x: Value, factor: float) -> Value:
    return ops.multiply(x, filled(x, factor))


def _rounded(x: Value, dtype: DType) -> Value:
    return ops.convert(ops.convert(x, dtype=dtype), dtype=x.dtype)


def _to_bits(x: Value, bits: int) -> Value:
    """Fewer digits, in the same range."""
    return ops.reduce_precision(x, exponent_bits=ml_dtypes.finfo(x.dtype).nexp, mantissa_bits=bits)
