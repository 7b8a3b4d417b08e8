"""Elementwise ops. Each computes in a wide enough type and rounds to its result type once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from ..core.registry import Layouts, Op, define
from ..core.traits import Trait
from ..support.errors import require
from ..types import convert as conversions
from ..types.convert import bits_of, total_order_key, widen
from ..types.dtypes import (
    BITS,
    C64,
    C128,
    F16,
    F32,
    F64,
    KIND,
    PRED,
    S64,
    U64,
    Array,
    DType,
    real_type,
    unsigned_type,
    working_type,
)
from ..types.shape import Shape
from .rules import require_kind, same_positions

_FEW_FOR_ERF = 1024  # elements that Python's own `erf` takes one by one
_SAFE_EXPONENT = 400  # of each factor: the product and its rounding error are then normal f64s
_ROUNDS_TO_INFINITY = 2**1024 - 2**970  # the largest f64, and half of its last place


def _define(name: str, form: str, *attrs: str, **fields: Any) -> Callable[[Callable[..., Any]], Op]:
    return define(name, form, *attrs, elementwise=True, layouts=Layouts.ALONG, index_maps=same_positions, **fields)


def _rule(kinds: str, result: Callable[[DType], DType] = lambda dtype: dtype) -> Callable[..., Shape]:
    def shape(first: Shape, *others: Shape, **_: Any) -> Shape:
        require_kind(first, kinds)
        return functools.reduce(Shape.merge, others, first).with_dtype(result(first.dtype))

    return shape


def _arithmetic(
    name: str,
    arity: int,
    kinds: str,
    function: Callable[..., Any],
    *,
    precise: bool = False,
    real: bool = False,
    **flags: Any,
) -> Op:
    """An op that is `function` on widened operands; on f64 if it is `precise`. Complex operands go as c128."""
    result = real_type if real else lambda dtype: dtype

    def kernel(*operands: Array) -> Array:
        dtype = operands[0].dtype
        real_wide = F64 if precise else working_type(dtype)
        wide = C128 if KIND[dtype] == "c" else real_wide
        value = function(*[widen(x).astype(wide, copy=False) for x in operands])
        return conversions.convert(value, result(dtype))

    form = "x: T -> " if arity == 1 else "x: T, y: T -> "
    return _define(name, form + ("z" if real else "z: T"), shape=_rule(kinds, result), **flags)(kernel)


def _from_parts(real: Any, imaginary: Any) -> Array:
    z = np.empty(np.broadcast_shapes(np.shape(real), np.shape(imaginary)), C64 if real.dtype == F32 else C128)
    z.real, z.imag = real, imaginary
    return z


def _multiply(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":  # NumPy's own loop contracts to FMA on some lanes
        return _from_parts(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)
    return x * y


def _divide(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":  # NumPy makes NaN of a number over some infinities
        return np.where(np.isfinite(x) & np.isinf(y), 0, x / y)
    if x.dtype.kind == "f":
        return x / y
    return np.where(y == 0, ~x.dtype.type(0), (x - _remainder(x, y)) // y)


def _remainder(x: Array, y: Array) -> Array:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":  # NumPy takes a broadcast exponent of 0.5 for sqrt, which differs at -0 and -inf
        return np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), np.power(x, y))
    if x.dtype.kind != "i":
        return np.where(x == 1, x, np.power(x, y))
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.where(np.abs(x) == 1, np.power(x, y & 1), 0))


def _extremum(pick: np.ufunc, beats: Callable[[Any, Any], Any], zeros: np.ufunc) -> Callable[[Array, Array], Array]:
    def function(x: Array, y: Array) -> Array:
        if x.dtype.kind == "c":
            return np.where(np.where(x.real == y.real, beats(x.imag, y.imag), beats(x.real, y.real)), x, y)
        if x.dtype.kind == "f":  # equal operands may differ in the sign of zero
            return np.where(x == y, np.asarray(zeros(bits_of(x), bits_of(y))).view(x.dtype), pick(x, y))
        return pick(x, y)

    return function


def _sign(x: Array) -> Array:
    if x.dtype.kind == "c":
        return np.where(x == 0, x, _from_parts(x.real / np.abs(x), x.imag / np.abs(x)))
    return np.where(x == 0, x, np.sign(x))


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _logistic(x: Array) -> Array:
    return np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def _atan2(y: Array, x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.arctan2(y, x)
    return -1j * np.log((x + 1j * y) / np.sqrt(_multiply(x, x) + _multiply(y, y)))


def _log1p(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.log1p(x)
    near_zero = _from_parts(np.log1p(x.real * (2 + x.real) + x.imag**2) / 2, np.arctan2(x.imag, 1 + x.real))
    return np.where(np.abs(x) < 0.5, near_zero, np.log1p(x))


def _expm1(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.expm1(x)
    return np.where(x.imag == 0, _from_parts(np.expm1(x.real), x.imag), np.expm1(x))


def _cbrt(x: Array) -> Array:
    return np.power(x, 1 / 3) if x.dtype.kind == "c" else np.cbrt(x)


add = _arithmetic("add", 2, "biufc", np.add, commutative=True, traits=[Trait.ASSOCIATIVE])
subtract = _arithmetic("subtract", 2, "iufc", np.subtract)
multiply = _arithmetic("multiply", 2, "biufc", _multiply, commutative=True, traits=[Trait.ASSOCIATIVE])
divide = _arithmetic("divide", 2, "iufc", _divide)
remainder = _arithmetic("remainder", 2, "iuf", _remainder)
maximum = _arithmetic(
    "maximum", 2, "biufc", _extremum(np.maximum, operator.gt, np.bitwise_and), traits=[Trait.ASSOCIATIVE]
)
minimum = _arithmetic(
    "minimum", 2, "biufc", _extremum(np.minimum, operator.lt, np.bitwise_or), traits=[Trait.ASSOCIATIVE]
)
negate = _arithmetic("negate", 1, "iufc", np.negative)
abs_ = _arithmetic("abs", 1, "iufc", np.abs, real=True)
sign = _arithmetic("sign", 1, "iufc", _sign)
floor = _arithmetic("floor", 1, "f", np.floor)
ceil = _arithmetic("ceil", 1, "f", np.ceil)
round_nearest_even = _arithmetic("round-nearest-even", 1, "f", np.rint)
round_nearest_afz = _arithmetic("round-nearest-afz", 1, "f", _round_away)
sqrt = _arithmetic("sqrt", 1, "fc", np.sqrt)
real = _arithmetic("real", 1, "fc", np.real, real=True)
imag = _arithmetic("imag", 1, "fc", np.imag, real=True)
and_ = _arithmetic("and", 2, "biu", np.bitwise_and, commutative=True, traits=[Trait.ASSOCIATIVE])
or_ = _arithmetic("or", 2, "biu", np.bitwise_or, commutative=True, traits=[Trait.ASSOCIATIVE])
xor = _arithmetic("xor", 2, "biu", np.bitwise_xor, commutative=True, traits=[Trait.ASSOCIATIVE])
not_ = _arithmetic("not", 1, "biu", np.invert)

exponential = _arithmetic("exponential", 1, "fc", np.exp, precise=True)
exponential_minus_one = _arithmetic("exponential-minus-one", 1, "fc", _expm1, precise=True)
log = _arithmetic("log", 1, "fc", np.log, precise=True)
log_plus_one = _arithmetic("log-plus-one", 1, "fc", _log1p, precise=True)
logistic = _arithmetic("logistic", 1, "fc", _logistic, precise=True)
rsqrt = _arithmetic("rsqrt", 1, "fc", lambda x: _divide(np.ones((), x.dtype), np.sqrt(x)), precise=True)
cbrt = _arithmetic("cbrt", 1, "fc", _cbrt, precise=True)
sine = _arithmetic("sine", 1, "fc", np.sin, precise=True)
cosine = _arithmetic("cosine", 1, "fc", np.cos, precise=True)
tan = _arithmetic("tan", 1, "fc", np.tan, precise=True)
tanh = _arithmetic("tanh", 1, "fc", np.tanh, precise=True)
sinh = _arithmetic("sinh", 1, "fc", np.sinh, precise=True)
cosh = _arithmetic("cosh", 1, "fc", np.cosh, precise=True)
asin = _arithmetic("asin", 1, "fc", np.arcsin, precise=True)
acos = _arithmetic("acos", 1, "fc", np.arccos, precise=True)
asinh = _arithmetic("asinh", 1, "fc", np.arcsinh, precise=True)
acosh = _arithmetic("acosh", 1, "fc", np.arccosh, precise=True)
atanh = _arithmetic("atanh", 1, "fc", np.arctanh, precise=True)
atan2 = _arithmetic("atan2", 2, "fc", _atan2, precise=True)
exp2 = _arithmetic("exp2", 1, "fc", np.exp2, precise=True)
log2 = _arithmetic("log2", 1, "fc", np.log2, precise=True)


@_define("erf", "x: T -> z: T", shape=_rule("f"))
def erf(x: Array) -> Array:
    # Loading SciPy takes longer than most first results. The two functions differ only in the last bit of an f64.
    if x.size <= _FEW_FOR_ERF and x.dtype != F64:
        return conversions.convert(np.vectorize(math.erf, otypes=[F64])(widen(x)), x.dtype)
    from scipy import special

    return conversions.convert(special.erf(widen(x).astype(F64)), x.dtype)


def _special(target: str, function: str, at_minus_infinity: float) -> Op:
    """A function of SciPy's that JAX calls out for."""

    def kernel(x: Array) -> Array:
        from scipy import special

        wide = widen(x).astype(F64)
        result = np.where(wide == -np.inf, at_minus_infinity, getattr(special, function)(wide))
        return conversions.convert(result, x.dtype)

    fields = {
        "shape": _rule("f"),
        "elementwise": True,
        "layouts": Layouts.ALONG,
        "index_maps": same_positions,
        "doc": f"`scipy.special.{function}`.",
    }
    return define(target, "x: T -> z: T", target=target, **fields)(kernel)


lgamma = _special("cpu_lgamma_ffi", "gammaln", np.inf)
digamma = _special("cpu_digamma_ffi", "digamma", np.nan)


@_define("fma", "x: T, y: T, addend: T -> z: T", shape=_rule("f"))
def fma(x: Array, y: Array, addend: Array) -> Array:
    """x * y + addend, rounded once."""
    a, b, c = np.broadcast_arrays(*(widen(operand).astype(F64) for operand in (x, y, addend)))
    if x.dtype != F64:  # then the product is exact
        return conversions.convert(_sum_rounded_to_odd(a * b, c), x.dtype)
    # Boldo and Melquiond's emulation, which holds far from overflow and underflow.
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    product = a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, sum_error = _two_sum(product, c)
    result = np.array(total + _sum_rounded_to_odd(sum_error, product_error))
    finite = np.isfinite(a) & np.isfinite(b)
    exact = ~(finite & np.isfinite(c)) | (a == 0) | (b == 0)
    np.copyto(result, np.where(finite & ~np.isfinite(c), c, total), where=exact)
    extreme = ~exact & (np.abs(np.frexp([a, b, np.sqrt(np.abs(c))])[1]).max(0) > _SAFE_EXPONENT)
    result[extreme] = list(map(_fma_of_fractions, a[extreme], b[extreme], c[extreme]))
    return result


@_define("add-products", "a: T, b: T, c: T, d: T -> z: T", "subtracts: bool = false", shape=_rule("f"))
def add_products(a: Array, b: Array, c: Array, d: Array, *, subtracts: bool) -> Array:
    """a * b ± c * d: one part of a complex product. Each product may be rounded, but overflows only where f64 does."""
    first, second = (widen(x).astype(F64) * widen(y) for x, y in ((a, b), (c, d)))
    return conversions.convert(first - second if subtracts else first + second, a.dtype)


def _split(x: Array) -> tuple[Array, Array]:
    """Two halves whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    total = np.asarray(x + y)
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _sum_rounded_to_odd(x: Array, y: Array) -> Array:
    total, error = _two_sum(x, y)
    return np.where((np.abs(error) > 0) & (bits_of(total) & 1 == 0), np.nextafter(total, error * np.inf), total)


def _fma_of_fractions(x: float, y: float, addend: float) -> float:
    exact = Fraction(x) * Fraction(y) + Fraction(addend)
    if abs(exact) < _ROUNDS_TO_INFINITY:
        return float(exact)
    return math.inf if exact > 0 else -math.inf


@_define("mulhi", "x: T, y: T -> z: T", shape=_rule("iu"), commutative=True)
def mulhi(x: Array, y: Array) -> Array:
    """The upper half of the product at twice the width."""
    wide = S64 if KIND[x.dtype] == "i" else U64
    a, b = widen(x).astype(wide), widen(y).astype(wide)
    if x.dtype != wide:
        return conversions.convert(a * b >> BITS[x.dtype], x.dtype)
    a_high, a_low = np.divmod(a, 2**32)
    b_high, b_low = np.divmod(b, 2**32)
    middle = a_high * b_low + (bits_of(a_low * b_low) >> 32).astype(wide)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + middle % 2**32 >> 32)


@_define("power", "x: T, y: T -> z: T", shape=_rule("iufc"))
def power(x: Array, y: Array) -> Array:
    wide = {"f": F64, "c": C128}.get(KIND[x.dtype], widen(x).dtype)
    return conversions.convert(_power(widen(x).astype(wide), widen(y).astype(wide)), x.dtype)


def _from_bits(bits: Any, dtype: DType) -> Array:
    return np.asarray(bits).astype(unsigned_type(dtype)).astype(dtype)


@_define("shift-left", "x: T, count: T -> z: T", shape=_rule("iu"))
def shift_left(x: Array, count: Array) -> Array:
    return _from_bits(bits_of(x) << bits_of(count), x.dtype)


@_define("shift-right-logical", "x: T, count: T -> z: T", shape=_rule("iu"))
def shift_right_logical(x: Array, count: Array) -> Array:
    return _from_bits(bits_of(x) >> bits_of(count), x.dtype)


@_define("shift-right-arithmetic", "x: T, count: T -> z: T", shape=_rule("iu"))
def shift_right_arithmetic(x: Array, count: Array) -> Array:
    signed = np.dtype(f"i{x.itemsize}")
    unused = 8 * x.itemsize - BITS[x.dtype]
    extended = np.asarray(bits_of(x) << unused).view(signed) >> unused
    return _from_bits(extended >> np.minimum(bits_of(count), BITS[x.dtype] - 1).astype(signed), x.dtype)


@_define("popcnt", "x: T -> z: T", shape=_rule("iu"))
def popcnt(x: Array) -> Array:
    return _from_bits(np.bitwise_count(bits_of(x)), x.dtype)


@_define("count-leading-zeros", "x: T -> z: T", shape=_rule("iu"))
def count_leading_zeros(x: Array) -> Array:
    smeared = functools.reduce(lambda bits, step: bits | (bits >> step), (1, 2, 4, 8, 16, 32), bits_of(x))
    return _from_bits(BITS[x.dtype] - np.bitwise_count(smeared), x.dtype)


@_define("is-finite", "x: T -> z", shape=_rule("f", lambda _: PRED))
def is_finite(x: Array) -> Array:
    return np.isfinite(widen(x))


def _complex_type(dtype: DType) -> DType:
    require(dtype in (F32, F64), "complex numbers are made of f32 or f64")
    return C64 if dtype == F32 else C128


complex_ = _define("complex", "real: T, imaginary: T -> z", shape=_rule("f", _complex_type))(_from_parts)

DIRECTIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _compare_shape(x: Shape, y: Shape, *, direction: str, total_order: bool) -> Shape:
    require(direction in DIRECTIONS, "the direction {!r} is none of {}", direction, list(DIRECTIONS))
    return _rule("f" if total_order else "biufc", lambda _: PRED)(x, y)


@_define("compare", "x: T, y: T -> z", "direction: string", "total_order: bool = false", shape=_compare_shape)
def compare(x: Array, y: Array, *, direction: str, total_order: bool) -> Array:
    key = total_order_key if total_order else widen
    return DIRECTIONS[direction](key(x), key(y))


def _or_scalar(full: Shape, other: Shape) -> Shape:
    return full if other.rank in (0, None) else full.merge(other)


def _select_shape(pred: Shape, on_true: Shape, on_false: Shape) -> Shape:
    require_kind(pred, "b")
    return _or_scalar(_rule("biufco")(on_true, on_false), pred)


@_define("select", "pred: P, on_true: T, on_false: T -> z: T", shape=_select_shape)
def select(pred: Array, on_true: Array, on_false: Array) -> Array:
    return np.where(pred, on_true, on_false)


def _clamp_shape(low: Shape, x: Shape, high: Shape) -> Shape:
    return _or_scalar(_or_scalar(_rule("biufc")(x), low), high)


@_define("clamp", "low: T, x: T, high: T -> z: T", shape=_clamp_shape)
def clamp(low: Array, x: Array, high: Array) -> Array:
    assert minimum.kernel and maximum.kernel
    return minimum.kernel(maximum.kernel(x, low), high)


def _convert_shape(x: Shape, *, dtype: DType) -> Shape:
    require(KIND[dtype] != "o", "nothing converts to {}", Shape(dtype))
    return _rule("biufc", lambda _: dtype)(x)


@_define("convert", "x: T -> z: dtype", "dtype: type", shape=_convert_shape)
def convert(x: Array, *, dtype: DType) -> Array:
    return conversions.convert(x, dtype)


def _reduce_precision_shape(x: Shape, *, exponent_bits: int, mantissa_bits: int) -> Shape:
    require(exponent_bits >= 1 and mantissa_bits >= 0, "it needs an exponent bit, and no negative count")
    return _rule("f")(x)


@_define("reduce-precision", "x: T -> z: T", "exponent_bits: int", "mantissa_bits: int", shape=_reduce_precision_shape)
def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Round as if to a float of fewer bits, which flushes its subnormals."""
    dtype = x.dtype
    if x.itemsize == 1:  # these have no infinity to carry into, so as in XLA they go by way of a type that has
        x = conversions.convert(x, F16 if float(ml_dtypes.finfo(dtype).max) < 2**16 else F32)
    info = ml_dtypes.finfo(x.dtype)
    bits = bits_of(x)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = (bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) >> dropped << dropped
    wide = widen(np.asarray(bits).view(x.dtype))
    if exponent_bits < info.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        magnitude = np.where(np.abs(wide) >= 2.0 ** (bias + 1), np.inf, np.abs(wide))
        wide = np.copysign(np.where(magnitude < 2.0 ** (1 - bias), 0, magnitude), wide)
    return conversions.convert(np.where(np.isnan(widen(x)), widen(x) if mantissa_bits else np.inf, wide), dtype)
