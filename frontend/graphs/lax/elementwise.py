"""The elementwise functions of `lax`, and its conversions. Operands share a type, and a rank unless scalar."""

from __future__ import annotations

import builtins
import enum
from collections.abc import Callable, Sequence
from typing import Any

from ....ir import ops
from ....ir.core.registry import Op
from ....ir.program.trace import Value
from ....ir.support.errors import require
from ....ir.types.dtypes import F32, KIND, PRED, as_dtype, is_narrow_float
from ..arrays.dispatch import exported, polymorphic
from ..arrays.promotion import apply, broadcast, convert, dtype_of, filled, like, match, operand


@exported
class RoundingMethod(enum.IntEnum):
    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


def alike(*operands: Any) -> Sequence[Value]:
    tracers = match(*operands)
    require(len({x.ndim for x in tracers} - {0, None}) <= 1, "lax needs operands of one rank, not {}", tracers)
    return broadcast(tracers)


def _unary(name: str, op: Op) -> Callable[..., Value]:
    def function(x: Any, *, accuracy: Any = None) -> Value:
        return apply(op, operand(x))

    return polymorphic(function, name)


def _binary(name: str, op: Op, **attrs: Any) -> Callable[..., Value]:
    def function(x: Any, y: Any) -> Value:
        return apply(op, *alike(x, y), **attrs)

    return polymorphic(function, name)


abs = _unary("abs", ops.abs_)
acos = _unary("acos", ops.acos)
acosh = _unary("acosh", ops.acosh)
asin = _unary("asin", ops.asin)
asinh = _unary("asinh", ops.asinh)
atanh = _unary("atanh", ops.atanh)
bitwise_not = _unary("bitwise_not", ops.not_)
cbrt = _unary("cbrt", ops.cbrt)
ceil = _unary("ceil", ops.ceil)
clz = _unary("clz", ops.count_leading_zeros)
cos = _unary("cos", ops.cosine)
cosh = _unary("cosh", ops.cosh)
erf = _unary("erf", ops.erf)
exp = _unary("exp", ops.exponential)
expm1 = _unary("expm1", ops.exponential_minus_one)
floor = _unary("floor", ops.floor)
imag = _unary("imag", ops.imag)
is_finite = _unary("is_finite", ops.is_finite)
log = _unary("log", ops.log)
log1p = _unary("log1p", ops.log_plus_one)
logistic = _unary("logistic", ops.logistic)
neg = _unary("neg", ops.negate)
population_count = _unary("population_count", ops.popcnt)
real = _unary("real", ops.real)
rsqrt = _unary("rsqrt", ops.rsqrt)
sign = _unary("sign", ops.sign)
sin = _unary("sin", ops.sine)
sinh = _unary("sinh", ops.sinh)
sqrt = _unary("sqrt", ops.sqrt)
tan = _unary("tan", ops.tan)
tanh = _unary("tanh", ops.tanh)

add = _binary("add", ops.add)
atan2 = _binary("atan2", ops.atan2)
bitwise_and = _binary("bitwise_and", ops.and_)
bitwise_or = _binary("bitwise_or", ops.or_)
bitwise_xor = _binary("bitwise_xor", ops.xor)
complex = _binary("complex", ops.complex_)
div = _binary("div", ops.divide)
max = _binary("max", ops.maximum)
min = _binary("min", ops.minimum)
mul = _binary("mul", ops.multiply)
mulhi = _binary("mulhi", ops.mulhi)
rem = _binary("rem", ops.remainder)
shift_left = _binary("shift_left", ops.shift_left)
shift_right_arithmetic = _binary("shift_right_arithmetic", ops.shift_right_arithmetic)
shift_right_logical = _binary("shift_right_logical", ops.shift_right_logical)
sub = _binary("sub", ops.subtract)
eq, ne, lt, le, gt, ge = (_binary(d.lower(), ops.compare, direction=d) for d in ("EQ", "NE", "LT", "LE", "GT", "GE"))


@polymorphic
def atan(x: Any) -> Value:
    x = operand(x)
    return atan2(x, 1) if KIND[x.dtype] != "c" else atanh(x * 1j) * -1j


@polymorphic
def exp2(x: Any, *, accuracy: Any = None) -> Value:
    require(KIND[dtype_of(x)] in "fc", "exp2 is not defined on {}", dtype_of(x))
    return pow(2, x)


@polymorphic
def pow(x: Any, y: Any) -> Value:
    if KIND[dtype_of(x)] in "fc" and KIND[dtype_of(y)] in "iu":
        y = convert(y, dtype_of(x), weak=True)
    return apply(ops.power, *alike(x, y))


@polymorphic
def integer_pow(x: Any, y: int) -> Value:
    """Multiplications, by squaring."""
    x = operand(x)
    result = None
    require(y >= 0 or KIND[x.dtype] in "fc", "an integer cannot be raised to the negative power {}", y)
    for place, bit in enumerate(reversed(f"{y:b}".lstrip("-"))):
        x = apply(ops.multiply, x, x) if place else x
        if bit == "1":
            result = x if result is None else apply(ops.multiply, result, x)
    if result is None:
        return filled(x, 1)
    return reciprocal(result) if y < 0 else result


@polymorphic
def square(x: Any) -> Value:
    return integer_pow(x, 2)


@polymorphic
def reciprocal(x: Any) -> Value:
    return div(1, x)


@polymorphic
def conj(x: Any) -> Value:
    return complex(real(x), neg(imag(x)) if KIND[dtype_of(x)] == "c" else 0)


@polymorphic
def round(x: Any, rounding_method: Any = RoundingMethod.AWAY_FROM_ZERO) -> Value:
    to_even = RoundingMethod(int(rounding_method)) is RoundingMethod.TO_NEAREST_EVEN
    return apply(ops.round_nearest_even if to_even else ops.round_nearest_afz, operand(x))


@polymorphic
def clamp(min: Any, x: Any, max: Any) -> Value:
    return apply(ops.clamp, *alike(min, x, max))


@polymorphic
def select(pred: Any, on_true: Any, on_false: Any) -> Value:
    cases = match(on_true, on_false)
    pred = operand(pred)
    return like(ops.select(broadcast([pred, cases[0]])[0] if pred.ndim == 0 else pred, *cases), *cases)


@polymorphic
def select_n(which: Any, *cases: Any) -> Value:
    """An index out of range picks the nearest case."""
    which = operand(which)
    require(cases and KIND[which.dtype] in "biu", "select_n takes a pred or an integer, and at least one case")
    require(which.dtype != PRED or len(cases) <= 2, "a pred cannot pick among {} cases", len(cases))
    result, *later = match(*cases)
    for number, case in enumerate(later, 1):
        result = select(which if which.dtype == PRED else ge(which, number), case, result)
    return result


@polymorphic
def convert_element_type(operand: Any, new_dtype: Any) -> Value:
    return convert(operand, as_dtype(new_dtype), weak=any(new_dtype is kind for kind in (int, float, builtins.complex)))


@polymorphic
def bitcast_convert_type(operand: Any, new_dtype: Any) -> Value:
    x = convert(operand, dtype_of(operand))
    dtype = as_dtype(new_dtype)
    return x if x.dtype == dtype else ops.bitcast_convert(x, dtype=dtype)


@polymorphic
def reduce_precision(operand: Any, exponent_bits: int, mantissa_bits: int) -> Value:
    return apply(ops.reduce_precision, *match(operand), exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)


def in_f32(function: Callable[..., Value], *operands: Value) -> Value:
    """A formula of several ops on narrow floats, with a single rounding to their type."""
    dtype = operands[0].dtype
    if not is_narrow_float(dtype):
        return function(*operands)
    return convert(function(*(convert(x, F32) for x in operands)), dtype)


__all__ = ["RoundingMethod", "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh"]
__all__ += ["bitcast_convert_type", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "cbrt", "ceil", "clamp"]
__all__ += ["clz", "complex", "conj", "convert_element_type", "cos", "cosh", "div", "eq", "erf", "exp", "exp2", "expm1"]
__all__ += ["floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max"]
__all__ += ["min", "mul", "mulhi", "ne", "neg", "population_count", "pow", "real", "reciprocal", "reduce_precision"]
__all__ += ["rem", "round", "rsqrt", "select", "select_n", "shift_left", "shift_right_arithmetic"]
__all__ += ["shift_right_logical", "sign", "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh"]
