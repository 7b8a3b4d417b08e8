"""The elementwise functions of `mnp`, which promote and broadcast. All infer through unknown sizes and ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.registry import Op
from ....ir.program.trace import Value
from ....ir.signatures.arguments import refuse_out
from ....ir.support.errors import require
from ....ir.types.dtypes import BITS, F32, F64, KIND, PRED, S32, S64, U8, DType
from .. import lax
from ..arrays.delegated import make_ufuncs
from ..arrays.dispatch import polymorphic
from ..arrays.promotion import aligned, apply, choose, convert, dtype_of, filled, inexact, numeric, operand, promote
from ..lax.elementwise import in_f32
from ..lax.reductions import log_add_exp

Widen = Callable[[DType], DType] | None


def _meaning(meaning: Op | Callable[..., Value]) -> Callable[..., Value]:
    return functools.partial(apply, meaning) if isinstance(meaning, Op) else meaning


def _unary(name: str, meaning: Any, to: Widen = None, keeps: str = "") -> Callable[..., Value]:
    """`to` gives the type that it computes in. It leaves operands of the kinds in `keeps` as they are."""
    compute = _meaning(meaning)

    def function(x: Any, /) -> Value:
        (x,) = promote(x, to=to)
        return x if KIND[x.dtype] in keeps else compute(x)

    return polymorphic(function, name)


def _binary(name: str, meaning: Any, to: Widen = None) -> Callable[..., Value]:
    compute = _meaning(meaning)

    def function(x1: Any, x2: Any, /) -> Value:
        return compute(*aligned(x1, x2, to=to))

    return polymorphic(function, name)


def _truth(_: DType) -> DType:
    return PRED


def _by_parts(test: Callable[[Value], Value], join: Op, on_integers: bool) -> Callable[[Value], Value]:
    """A test on floats, for every type."""

    def function(x: Value) -> Value:
        if KIND[x.dtype] == "c":
            return join(test(ops.real(x)), test(ops.imag(x)))
        return test(x) if KIND[x.dtype] == "f" else lax.full_like(x, on_integers, PRED)

    return function


def _logical(name: str, op: Op) -> Callable[..., Value]:
    def function(x1: Any, x2: Any, /) -> Value:
        return op(*aligned(convert(x1, PRED), convert(x2, PRED)))

    return polymorphic(function, name)


def _comparison(name: str, direction: str) -> Callable[..., Value]:
    def compare(x: Value, y: Value) -> Value:
        if KIND[x.dtype] == "c" and direction not in ("EQ", "NE"):
            a, b = ops.real(x), ops.real(y)
            return ops.select(a == b, compare(ops.imag(x), ops.imag(y)), compare(a, b))
        return ops.compare(x, y, direction=direction)

    return _binary(name, compare)


def _sign_bit(x: Value) -> Value:
    if KIND[x.dtype] != "f":
        return x < 0
    x = x if BITS[x.dtype] >= 16 else convert(x, F32)
    return lax.bitcast_convert_type(x, f"s{BITS[x.dtype]}") < 0


def _copysign(x: Value, y: Value) -> Value:
    return choose(_sign_bit(y), -abs(x), abs(x))


def _remainder(x: Value, y: Value) -> Value:
    """With the sign of the divisor. Integers give 0 for a divisor of 0."""
    y = choose(y == 0, 1, y) if KIND[y.dtype] in "iu" else y
    rest = lax.rem(x, y)
    return choose(((rest < 0) != (y < 0)) & (rest != 0), rest + y, rest)


def _fmod(x: Value, y: Value) -> Value:
    return lax.rem(*promote(x, choose(y == 0, 1, y) if KIND[y.dtype] in "iu" else y, to=numeric))


def _floor_divide(x: Value, y: Value) -> Value:
    if KIND[x.dtype] == "u":
        return lax.div(x, y)
    rest = lax.rem(x, y)
    if KIND[x.dtype] == "i":
        quotient = lax.div(x, y)
        return choose((lax.sign(x) != lax.sign(y)) & (rest != 0), quotient - 1, quotient)
    quotient = choose(y == 0, x, x - rest) / y
    return lax.round(choose((rest != 0) & (lax.sign(y) != lax.sign(rest)), quotient - 1, quotient))


def _hypot(x: Value, y: Value) -> Value:
    large = maximum(abs(x), abs(y))
    small = minimum(abs(x), abs(y))
    length = choose(large == 0, large, large * sqrt(1 + square(small / large)))
    return choose(isinf(x) | isinf(y), math.inf, length)


def _logarithm(base: int) -> Callable[[Value], Value]:
    """In f64, so that the division costs narrower types no accuracy."""

    def function(x: Value) -> Value:
        wide = convert(x, F64) if KIND[x.dtype] == "f" else x
        return convert(log(wide) / math.log(base), x.dtype, x.weak_type)

    return function


def _sinc(x: Value) -> Value:
    angle = math.pi * x
    return choose(x == 0, 1, choose(isinf(x), 0, sin(angle) / angle))


def _gcd(x: Value, y: Value) -> Value:
    def step(pair: tuple[Value, Value]) -> tuple[Value, Value]:
        a, b = pair
        return choose(b != 0, b, a), choose(b != 0, lax.rem(a, b), b)

    require(KIND[x.dtype] in "iu", "gcd and lcm take integers, not {}", x.dtype)
    return lax.while_loop(lambda pair: (pair[1] != 0).any(), step, (abs(x), abs(y)))[0]


def _lcm(x: Value, y: Value) -> Value:
    divisor = _gcd(x, y)
    return choose(divisor == 0, divisor, abs(x) * lax.div(abs(y), divisor))


def _right_shift(x: Value, count: Value) -> Value:
    return apply(ops.shift_right_logical if KIND[x.dtype] == "u" else ops.shift_right_arithmetic, x, count)


def _is_infinite(x: Value) -> Value:
    return ~ops.is_finite(x) & (x == x)


abs = absolute = _unary("abs", ops.abs_, keeps="bu")
acos = arccos = _unary("arccos", ops.acos, inexact)
acosh = arccosh = _unary("arccosh", ops.acosh, inexact)
asin = arcsin = _unary("arcsin", ops.asin, inexact)
asinh = arcsinh = _unary("arcsinh", ops.asinh, inexact)
atan = arctan = _unary("arctan", lax.atan, inexact)
atanh = arctanh = _unary("arctanh", ops.atanh, inexact)
bitwise_count = _unary("bitwise_count", lambda x: convert(ops.popcnt(abs(x)), U8), numeric)
bitwise_invert = bitwise_not = invert = _unary("invert", ops.not_)
cbrt = _unary("cbrt", ops.cbrt, inexact)
ceil = _unary("ceil", ops.ceil, keeps="biu")
conj = conjugate = _unary("conjugate", lax.conj, keeps="biuf")
cos = _unary("cos", ops.cosine, inexact)
cosh = _unary("cosh", ops.cosh, inexact)
deg2rad = radians = _unary("deg2rad", lambda x: x * (math.pi / 180), inexact)
exp = _unary("exp", ops.exponential, inexact)
exp2 = _unary("exp2", lax.exp2, inexact)
expm1 = _unary("expm1", ops.exponential_minus_one, inexact)
fabs = _unary("fabs", ops.abs_, inexact)
floor = _unary("floor", ops.floor, keeps="biu")
imag = _unary("imag", lambda x: lax.imag(x) if KIND[x.dtype] == "c" else filled(x, 0))
isfinite = _unary("isfinite", _by_parts(ops.is_finite, ops.and_, True))
iscomplex = _unary("iscomplex", lambda x: imag(x) != 0)
isinf = _unary("isinf", _by_parts(_is_infinite, ops.or_, False))
isnan = _unary("isnan", lambda x: x != x)
isneginf = _unary("isneginf", lambda x: isinf(x) & (x < 0))
isposinf = _unary("isposinf", lambda x: isinf(x) & (x > 0))
isreal = _unary("isreal", lambda x: imag(x) == 0)
log = _unary("log", ops.log, inexact)
log10 = _unary("log10", _logarithm(10), inexact)
log1p = _unary("log1p", ops.log_plus_one, inexact)
log2 = _unary("log2", _logarithm(2), inexact)
logical_not = _unary("logical_not", ops.not_, _truth)
negative = _unary("negative", ops.negate)
positive = _unary("positive", operand)
rad2deg = degrees = _unary("rad2deg", lambda x: x * (180 / math.pi), inexact)
real = _unary("real", ops.real, keeps="biuf")
reciprocal = _unary("reciprocal", lax.reciprocal, inexact)
rint = _unary("rint", lambda x: round(x), lambda dtype: dtype if KIND[dtype] in "fc" else F64)
sign = _unary("sign", ops.sign)
signbit = _unary("signbit", _sign_bit)
sin = _unary("sin", ops.sine, inexact)
sinc = _unary("sinc", functools.partial(in_f32, _sinc), inexact)
sinh = _unary("sinh", ops.sinh, inexact)
sqrt = _unary("sqrt", ops.sqrt, inexact)
square = _unary("square", lax.square, numeric)
tan = _unary("tan", ops.tan, inexact)
tanh = _unary("tanh", ops.tanh, inexact)
trunc = _unary("trunc", lambda x: choose(x < 0, ceil(x), floor(x)), keeps="biu")

add = _binary("add", ops.add)
atan2 = arctan2 = _binary("arctan2", ops.atan2, inexact)
bitwise_and = _binary("bitwise_and", ops.and_)
bitwise_left_shift = left_shift = _binary("left_shift", ops.shift_left, numeric)
bitwise_or = _binary("bitwise_or", ops.or_)
bitwise_right_shift = right_shift = _binary("right_shift", _right_shift, numeric)
bitwise_xor = _binary("bitwise_xor", ops.xor)
copysign = _binary("copysign", _copysign, inexact)
divide = true_divide = _binary("true_divide", ops.divide, inexact)
divmod = _binary("divmod", lambda x, y: (_floor_divide(x, y), _remainder(x, y)), numeric)
float_power = _binary("float_power", ops.power, inexact)
floor_divide = _binary("floor_divide", _floor_divide, numeric)
fmax = _binary("fmax", lambda x, y: choose((x > y) | isnan(y), x, y))
fmin = _binary("fmin", lambda x, y: choose((x < y) | isnan(y), x, y))
fmod = _binary("fmod", _fmod)
gcd = _binary("gcd", _gcd)
heaviside = _binary("heaviside", lambda x, y: choose(x < 0, 0, choose(x > 0, 1, choose(isnan(x), x, y))), inexact)
hypot = _binary("hypot", functools.partial(in_f32, _hypot), inexact)
lcm = _binary("lcm", _lcm)
logaddexp = _binary("logaddexp", functools.partial(in_f32, log_add_exp), inexact)
logaddexp2 = _binary("logaddexp2", functools.partial(in_f32, lambda x, y: log_add_exp(x, y, math.log(2))), inexact)
maximum = _binary("maximum", ops.maximum)
minimum = _binary("minimum", ops.minimum)
mod = remainder = _binary("remainder", _remainder, numeric)
multiply = _binary("multiply", ops.multiply)
nextafter = _binary("nextafter", lax.nextafter, inexact)
subtract = _binary("subtract", ops.subtract)

equal = _comparison("equal", "EQ")
not_equal = _comparison("not_equal", "NE")
less = _comparison("less", "LT")
less_equal = _comparison("less_equal", "LE")
greater = _comparison("greater", "GT")
greater_equal = _comparison("greater_equal", "GE")
logical_and = _logical("logical_and", ops.and_)
logical_or = _logical("logical_or", ops.or_)
logical_xor = _logical("logical_xor", ops.xor)


@polymorphic
def power(x1: Any, x2: Any, /) -> Value:
    if isinstance(x2, int | np.integer):
        return lax.integer_pow(promote(x1, to=numeric)[0], int(x2))
    if KIND[dtype_of(x1)] in "fc" and KIND[dtype_of(x2)] in "iu":
        x2 = convert(x2, dtype_of(x1), weak=True)
    return apply(ops.power, *aligned(x1, x2, to=numeric))


pow = power


@polymorphic
def clip(arr: Any, /, min: Any = None, max: Any = None) -> Value:
    x = operand(arr) if min is None else maximum(min, arr)
    return x if max is None else minimum(max, x)


@polymorphic
def round(a: Any, decimals: int = 0, out: None = None) -> Value:
    refuse_out(out)
    x = operand(a)
    if KIND[x.dtype] in "biu":
        require(decimals >= 0, "integers cannot be rounded to {} decimals", decimals)
        return x
    if KIND[x.dtype] == "c":
        return lax.complex(round(real(x), decimals), round(imag(x), decimals))
    if decimals == 0:
        return apply(ops.round_nearest_even, x)
    return in_f32(lambda wide: round(wide * 10.0**decimals) / 10.0**decimals, x)


around = round


@polymorphic
def angle(z: Any, deg: bool = False) -> Value:
    turned = arctan2(imag(z), real(z)) if KIND[dtype_of(z)] in "fc" else arctan2(0, convert(z, F64))
    return rad2deg(turned) if deg else turned


@polymorphic
def modf(x: Any, /) -> tuple[Value, Value]:
    (x,) = promote(x, to=inexact)
    whole = trunc(x)
    return copysign(choose(isinf(x), 0, x - whole), x), whole


@polymorphic
def ldexp(x1: Any, x2: Any, /) -> Value:
    require(KIND[dtype_of(x2)] in "biu", "the exponent must be an integer, not {}", dtype_of(x2))
    (x,) = promote(x1, to=inexact)
    exponent = clip(convert(x2, S64), -2200, 2200)
    third = exponent // 3  # no factor overflows by itself
    scaled = convert(x, F64) * 2.0 ** (exponent - 2 * third) * 2.0**third * 2.0**third
    return convert(scaled, x.dtype, x.weak_type)


@polymorphic
def frexp(x: Any, /) -> tuple[Value, Value]:
    (x,) = promote(x, to=inexact)
    wide = convert(x, F64)
    tiny = abs(wide) < 2.0**-1022
    bits = lax.bitcast_convert_type(choose(tiny, wide * 2.0**64, wide), S64)
    exponent = choose(isfinite(x) & (x != 0), (bits >> 52 & 0x7FF) - choose(tiny, 1086, 1022), 0)
    return ldexp(x, -exponent), convert(exponent, S32)


@polymorphic
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    x = operand(x)
    if KIND[x.dtype] == "c":
        return lax.complex(*(nan_to_num(part, copy, nan, posinf, neginf) for part in (real(x), imag(x))))
    if KIND[x.dtype] != "f":
        return x
    info = ml_dtypes.finfo(x.dtype)
    high = float(info.max) if posinf is None else posinf
    low = float(info.min) if neginf is None else neginf
    return select([isnan(x), isposinf(x), isneginf(x)], [convert(new, x.dtype) for new in (nan, high, low)], x)


@polymorphic
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Value:
    require(len(condlist) == len(choicelist) > 0, "select needs as many choices as conditions, and at least one")
    result, *choices = promote(default, *choicelist)
    for condition, choice in zip(reversed(condlist), reversed(choices)):
        result = choose(condition, choice, result)
    return result


@polymorphic
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Value:
    a, b = aligned(a, b, to=inexact)
    close = (a == b) | (isfinite(b) & (abs(a - b) <= atol + rtol * abs(b)))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


make_ufuncs(add, bitwise_and, bitwise_or, bitwise_xor, logaddexp, logaddexp2, logical_and, logical_or, logical_xor)
make_ufuncs(maximum, minimum, multiply, negative, subtract)

__all__ = ["abs", "absolute", "acos", "acosh", "add", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan"]
__all__ += ["arctan2", "arctanh", "around", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_count"]
__all__ += ["bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor"]
__all__ += ["cbrt", "ceil", "clip", "conj", "conjugate", "copysign", "cos", "cosh", "deg2rad", "degrees", "divide"]
__all__ += ["divmod", "equal", "exp", "exp2", "expm1", "fabs", "float_power", "floor", "floor_divide", "fmax", "fmin"]
__all__ += ["fmod", "frexp", "gcd", "greater", "greater_equal", "heaviside", "hypot", "imag", "invert", "isclose"]
__all__ += ["iscomplex", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal", "lcm", "ldexp", "left_shift"]
__all__ += ["less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2", "logical_and"]
__all__ += ["logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod", "modf", "multiply", "nan_to_num"]
__all__ += ["negative", "nextafter", "not_equal", "positive", "pow", "power", "rad2deg", "radians", "real"]
__all__ += ["reciprocal", "remainder", "right_shift", "rint", "round", "select", "sign", "signbit", "sin", "sinc"]
__all__ += ["sinh", "sqrt", "square", "subtract", "tan", "tanh", "true_divide", "trunc"]
