"""Elementary functions of f32 and f64 vectors. A lane's result depends on no other lane, and on the CPU only
for whether it has FMA.

The polynomials are minimax for the relative error of the function that they end up in. They were fitted by Remez's
exchange on 300 Chebyshev nodes, in 60 digits, and rounded to their type. `benchmarks/ulps.py` measures the results.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction

from ...ir.types.dtypes import F64, DType
from .interleaved import concatenated
from .primitives import (
    at_least,
    at_most,
    cancelling_fma,
    fma,
    info,
    lane_by_lane,
    patched,
    polynomial,
    power_of_two,
    scaled,
    split,
)
from .writer import Value

Coefficients = dict[str, tuple[float, ...]]


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split()))


def _table(f32: str, f64: str) -> Coefficients:
    return {"float": _numbers(f32), "double": _numbers(f64)}


# Constants as sums of floats, each what the ones before it miss.
_LN2 = _table("0.6931472 -1.9046542e-09", "0.6931471805599453 2.3190468138462996e-17")
_HALF_PI = _table(
    "1.5707964 -4.371139e-08 -1.7151245e-15", "1.5707963267948966 6.123233995736766e-17 -1.4973849048591698e-33"
)
# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2
_EXP = _table(
    "0.49999997 0.16666543 0.0416672 0.008366579 0.0013882493",
    """0.5000000000000006 0.16666666666666588 0.041666666666576126 0.008333333333389798 0.001388888893179061
    0.0001984126971877801 2.4801504983318028e-05 2.7557407417294233e-06 2.762615985190402e-07 2.505393123550771e-08""",
)
# (log(1 + f) - f) / f**2, for -1/4 <= f <= 1/2
_LOG = _numbers("-0.5 0.33333454 -0.25000054 0.19990608 -0.1664777 0.14482045 -0.13162182 0.10448285 -0.04490952")
# (2 atanh(s) / s - 2) / s**2 in s**2, for |s| <= 1/5. Both are evaluated in f64: the first is what f32's power needs.
_ATANH = _table(
    "0.666666630962087 0.40000860753776674 0.285071292726063 0.24098514824175288",
    """0.666666666666666 0.40000000000056635 0.28571428555843603 0.22222224294367077 0.18181666017323878
    0.15391106933636886 0.13173688826662633 0.1384240356547856""",
)
# (sin(r) / r - 1) / r**2 and (cos(r) - 1) / r**2 in r**2, for |r| <= 1.02 pi / 4
_SIN = _table(
    "-0.16666654 0.008332096 -0.00019505627",
    """-0.16666666666666624 0.008333333333320264 -0.00019841269827991346 2.755731303746775e-06
    -2.5050652713024363e-08 1.5890551367756273e-10""",
)
_COS = _table(
    "-0.5 0.04166664 -0.001388713 2.4412086e-05",
    """-0.5 0.041666666666666574 -0.0013888888888869719 2.4801587286728968e-05 -2.7557313557952275e-07
    2.0875615561776535e-09 -1.135408942075145e-11""",
)
# (atan(q) / q - 1) / q**2 in q**2, for |q| <= 1
_ATAN = _table(
    "-0.33333153 0.19993767 -0.14211003 0.106657885 -0.0755174 0.04320619 -0.016364936 0.0029203428",
    """-0.3333333333333307 0.19999999999951754 -0.1428571428258832 0.11111111007347463 -0.09090907007874996
    0.07692279889643826 -0.06666404428492752 0.05880529836299023 -0.05253526904416923 0.04722348795211258
    -0.042192447957292094 0.036643187074920744 -0.02990579443495882 0.021987140393864558 -0.013902640187253405
    0.007197930526676575 -0.0028856327489501276 0.0008315677362239693 -0.0001522129001497382 1.3230176894033232e-05""",
)
# -log(erfc(a)) / a - 1, for 0 <= a <= 4 in f32 and 6 in f64, past which erf rounds to 1
_ERF = _table(
    """0.12837917 0.63661957 0.102776304 -0.019147826 -0.00016948425 0.0016756381 -0.0006373301 0.00011884795
    -9.385962e-06""",
    """0.1283791670955125 0.6366197723676105 0.10277260330009923 -0.01912844696371186 -0.00020919522424355286
    0.0016962104940546063 -0.0005901466686059945 2.5954792761084486e-05 6.429088594870117e-05 -2.9324933868793665e-05
    2.797573695229553e-06 3.563052092681708e-06 -2.4285706667265607e-06 8.529862960202362e-07 -1.7375065158564068e-07
    8.243592174278713e-09 7.819728419882235e-09 -3.1615336056025566e-09 6.825280051623722e-10 -9.566023796933317e-11
    8.7362203973157e-12 -4.762782044388634e-13 1.181912041785766e-14""",
)


def _sqrt(x: Value) -> Value:
    return x.function.intrinsic("sqrt", x)


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return x.function.intrinsic("copysign", magnitude, x)


def _reduced(x: Value, period: Coefficients) -> tuple[Value, Value, Value]:
    """x = n * period + r, for the nearest whole n. Gives r, n, and an integer whose low bits are n's."""
    shifter = 1.5 * 2.0 ** info(x).nmant
    shifted = fma(x, 1 / math.fsum(period["double"]), shifter)
    n = shifted - shifter
    for part in period[x.element][:-1]:
        x = cancelling_fma(n, -part, x)
    x = fma(n, -period[x.element][-1], x)
    return x, n, shifted.bits


def _negligible(x: Value) -> float:
    """exp(-this) is lost beside 1."""
    return (info(x).nmant + 3) * math.log(2)


# Exponentials.


def _exp(x: Value, halved: bool = False, can_overflow: bool = True) -> Value:
    form = info(x)
    r, n, _ = _reduced(at_most(x, (form.maxexp + 2) * math.log(2)) if can_overflow else x, _LN2)
    vanishes = x < (form.minexp - form.nmant - 2) * math.log(2)
    return scaled(vanishes.select(0.0, polynomial(r, (1, 1, *_EXP[x.element]))), n - 1.0 if halved else n)


def exp(x: Value) -> Value:
    return _exp(x)


def exp2(x: Value) -> Value:
    form = info(x)
    x = at_least(at_most(x, form.maxexp + 1), form.minexp - form.nmant - 2)
    n = x.function.intrinsic("rint", x)
    return scaled(polynomial((x - n) * math.log(2), (1, 1, *_EXP[x.element])), n)


def _moderate_expm1(x: Value) -> Value:
    """For an x whose exponential is a normal number. The sign of a zero is lost."""
    r, _, n = _reduced(x, _LN2)
    scale = power_of_two(n)
    return fma(fma(r * r, polynomial(r, _EXP[x.element]), r), scale, scale - 1.0)


def expm1(x: Value) -> Value:
    usual = _with_sign_of(x, _moderate_expm1(at_least(x, -_negligible(x))))
    return patched(usual, x > (info(x).maxexp - 2) * math.log(2), lambda: exp(x))


def logistic(x: Value) -> Value:
    small = _exp(-abs(x), can_overflow=False)
    return (x < 0).select(small, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    grown = _moderate_expm1(at_most(abs(x + x), _negligible(x) + 2))
    return _with_sign_of(x, grown / (grown + 2.0))


def sinh(x: Value) -> Value:
    grown = _moderate_expm1(abs(x))
    usual = (grown + grown / (grown + 1.0)) * 0.5
    return _with_sign_of(x, patched(usual, abs(x) > _negligible(x), lambda: _exp(abs(x), halved=True)))


def cosh(x: Value) -> Value:
    half = _exp(abs(x), halved=True)
    return half + 0.25 / half


def erf(x: Value) -> Value:
    a = at_most(abs(x), 4 if x.element == "float" else 6)
    return _with_sign_of(x, _moderate_expm1(-fma(a, polynomial(a, _ERF[x.element]), a)))


# Logarithms and powers.


def _log_parts(x: Value) -> tuple[Value, Value, Value, Value]:
    """e, f, a and b, such that log(x) = e log(2) + f + a b, where the last term is the smallest."""
    fraction, exponent = split(x)
    f = fraction - 1.0
    if x.element == "float":
        return exponent, f, f, f * polynomial(f, _LOG)
    s = f / (f + 2.0)  # log(1 + f) = 2 atanh(s), and 2 s = f - s f
    return exponent, f, s, fma(s * s, polynomial(s * s, _ATANH["double"]), -f)


def log(x: Value) -> Value:
    exponent, f, a, b = _log_parts(x)
    return fma(exponent, math.log(2), fma(a, b, f))


def log2(x: Value) -> Value:
    exponent, f, a, b = _log_parts(x)
    return fma(f, 1 / math.log(2), a * b * (1 / math.log(2))) + exponent


def log1p(x: Value) -> Value:
    total = x + 1.0
    lost = (x - (total - 1.0)) / total
    exponent, f, a, b = _log_parts(total)
    return _with_sign_of(x, fma(exponent, math.log(2), fma(a, b, lost.equals(lost).select(lost, 0.0)) + f))


def _log1p_unless_huge(usual: Value, x: Value) -> Value:
    """log(1 + usual); for a huge x, where `usual` may have overflowed, log(2 x)."""
    huge = x > 2.0 ** (info(x).nmant + 2)
    return log1p(huge.select(x, usual)) + huge.select(x.like(math.log(2)), 0.0)


def asinh(x: Value) -> Value:
    a = abs(x)
    return _with_sign_of(x, _log1p_unless_huge(fma(a, a / (_sqrt(fma(a, a, 1)) + 1.0), a), a))


def acosh(x: Value) -> Value:
    above = x - 1.0
    return (x < 1).select(math.nan, _log1p_unless_huge(above + _sqrt(fma(above, above, above + above)), x))


def atanh(x: Value) -> Value:
    a = abs(x)
    twice = (a > 1).select(math.nan, a + a)
    return _with_sign_of(x, log1p(fma(twice, a / (1.0 - a), twice)) * 0.5)


def rsqrt(x: Value) -> Value:
    return 1.0 / _sqrt(x)


def cbrt(x: Value) -> Value:
    a = abs(x)
    rough = _exp(log(a) * (1 / 3), can_overflow=False)
    refined = fma(a / (rough * rough) - rough, 1 / 3, rough)  # one step of Newton's method
    return ((a > 0) & (a < math.inf)).select(_with_sign_of(x, refined), x)


def power(x: Value, y: Value) -> Value:
    if x.element == "double":
        return lane_by_lane("pow", x, y)
    # exp(y log|x|) in f64, with f32's short polynomials. A result that f32 holds exactly comes out exact.
    fraction, exponent, wide_y = (part.cast("fpext", "double") for part in (*split(abs(x)), y))
    s = (fraction - 1.0) / (fraction + 1.0)
    logarithm = fma(s, polynomial(s * s, (2, *_ATANH["float"])), exponent * math.log(2))
    r, _, n = _reduced(at_least(at_most(logarithm * wide_y, 120), -120), {"double": _LN2["double"][:1]})
    size = (polynomial(r, (1, 1, *_EXP["float"])) * power_of_two(n)).cast("fptrunc", "float")

    def with_special_cases() -> Value:
        whole, halves_whole = (part.equals(x.function.intrinsic("trunc", part)) for part in (y, y * 0.5))
        is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf))
        signed = (whole & ~halves_whole).select(_with_sign_of(x, size), size)
        return is_one.select(1.0, ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, signed))

    return patched(size, (x.bits < 0) | size.compare("uno", size), with_special_cases)


# Powers with a constant exponent, from products, quotients and square roots. No formula rounds more than three times,
# counting each rounding as often as it is multiplied in. Nor does one overflow or underflow unless its result does.

_LANES = 16  # of the estimate
_HIGHEST_IN_DOUBLE = 6  # a higher power of an f32 may leave f64's range
_ROOM_FOR_SUBNORMALS = {"float": 2.0**-26, "double": 2.0**-55}


def _root(x: Value) -> Value:
    """Unlike `sqrt`, a power of 1/2 takes -0 to 0, and minus infinity to infinity."""
    return x.equals(-math.inf).select(math.inf, _sqrt(x + 0.0))


def _squared(x: Value) -> Value:
    return x * x


def _inverse_cube_of_root(x: Value) -> Value:
    """The divisor is scaled towards 1, since it may overflow or be subnormal where the quotient is finite."""
    size = abs(x)
    room = _ROOM_FOR_SUBNORMALS[x.element]
    scale = (size > 1.0).select(size.like(room), 1 / room)
    return scale / (size * scale * _root(x))


def _registers_of(x: Value) -> list[Value]:
    return [x.shuffle(range(at, at + _LANES)) for at in range(0, x.lanes, _LANES)]


def _by_estimate(x: Value) -> Value:
    """The same from AVX-512's estimate r of the inverse root, which leaves the divider idle.

    With `e = 1 - x * r * r`, that is `r**3 * (1 + 1.5 * e)`. Special values make it NaN.
    """
    f = x.function
    if x.element != "float" or x.lanes % _LANES or "avx512dq" not in f.unit.features:
        return _inverse_cube_of_root(x)
    parts = _registers_of(x)
    every = f.value("i16", -1)
    estimate = concatenated([f.call("llvm.x86.avx512.rsqrt14.ps.512", y.type, y, y, every, pure=True) for y in parts])
    square = estimate * estimate
    cube = square * estimate
    result = f.intrinsic("fma", cube, f.intrinsic("fma", x * -1.5, square, 1.5), cube)
    parts = _registers_of(result)
    are_nan = (a.compare("uno", b) for a, b in zip(parts[::2], parts[1::2] or parts))  # each tests two registers
    with f.when(functools.reduce(operator.or_, are_nan).any(), [result], rarely=True) as block:
        block.carried = [result.compare("uno", result).select(_inverse_cube_of_root(x), result)]
    return block.carried[0]


_FORMULAS: dict[float, Callable[[Value], Value]] = {
    -2: lambda x: _squared(1.0 / x),
    -1.5: _by_estimate,
    -1: lambda x: 1.0 / x,
    -0.5: lambda x: 1.0 / _root(x),
    0.25: lambda x: _root(_root(x)),
    0.5: _root,
    1: lambda x: x,
    1.5: lambda x: abs(x) * _root(x),
    2: _squared,
    2.5: lambda x: x * x * _root(x),
    3: lambda x: x * x * x,
    4: lambda x: _squared(x * x),
}


def _in_double(exponent: float, x: Value) -> Value:
    wide = x.cast("fpext", "double")
    whole, half = divmod(abs(exponent), 1)
    factors = [*[abs(wide)] * int(whole), _root(wide)] if half else [wide] * int(whole)
    product = functools.reduce(operator.mul, factors)
    return (product if exponent > 0 else 1.0 / product).cast("fptrunc", "float")


def constant_power(exponent: float | None, dtype: DType) -> Callable[[Value], Value] | None:
    """None if this exponent needs a logarithm."""
    if not exponent or exponent in _FORMULAS:
        return _FORMULAS.get(exponent or 0)
    is_short = dtype != F64 and abs(exponent) <= _HIGHEST_IN_DOUBLE and 2 * exponent % 1 == 0
    return functools.partial(_in_double, exponent) if is_short else None


# Trigonometry.

_FAR_FROM_ZERO = {"float": 2.0**17, "double": 2.0**30}  # beyond it, `_HALF_PI` has too few digits


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """The sine and cosine of what is left of |x| after a whole number of quarter turns, and that number's low bits."""
    r, _, turns = _reduced(abs(x), _HALF_PI)
    square = r * r
    sine = fma(r * square, polynomial(square, _SIN[x.element]), r)
    return sine, polynomial(square, (1, *_COS[x.element])), turns


def _periodic(name: str, x: Value, magnitude: Value, sign: Value) -> Value:
    """`magnitude`, negated where the top bit of `sign` is set. Far from 0, only libm's pi is long enough."""
    usual = (magnitude.bits ^ (sign & x.like(-0.0).bits)).as_float()
    return patched(usual, abs(x) > _FAR_FROM_ZERO[x.element], lambda: lane_by_lane(name, x))


def sin(x: Value) -> Value:
    sine, cosine, turns = _quarter_turns(x)
    return _periodic("sin", x, (turns & 1).equals(0).select(sine, cosine), x.bits ^ (turns << (info(x).bits - 2)))


def cos(x: Value) -> Value:
    sine, cosine, turns = _quarter_turns(x)
    return _periodic("cos", x, (turns & 1).equals(0).select(cosine, sine), (turns + 1) << (info(x).bits - 2))


def tan(x: Value) -> Value:
    sine, cosine, turns = _quarter_turns(x)
    even = (turns & 1).equals(0)
    ratio = even.select(sine, cosine) / even.select(cosine, sine)
    return _periodic("tan", x, ratio, x.bits ^ (turns << (info(x).bits - 1)))


def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    q = steep.select(run, rise) / steep.select(rise, run)
    q = rise.equals(run).select(rise.equals(0).select(x.like(0), 1.0), q)  # also 0 / 0 and inf / inf
    angle = fma(q * (q * q), polynomial(q * q, _ATAN[x.element]), q)
    backward = x.bits < 0
    turns = steep.select(1.0, backward.select(x.like(2), 0.0))
    high, low, _ = _HALF_PI[x.element]
    return _with_sign_of(y, fma(turns, high, fma(turns, low, (steep ^ backward).select(-angle, angle))))


def asin(x: Value) -> Value:
    return atan2(x, _sqrt(cancelling_fma(-x, x, 1)))


def acos(x: Value) -> Value:
    return atan2(_sqrt(cancelling_fma(-x, x, 1)), x)


# The gamma functions of f64 that JAX calls out for. They are SciPy's, except in an exported library.

_ROOT = Fraction("1.4616321449683623412626595423257213284682")  # of digamma
_SHIFT = 10  # from which the series below is exact in f64
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
# For large y, digamma(y) = log(y) - P(1 / y). These are P's coefficients, from the first power on.
_SERIES = (1 / 2, *[term for n, number in enumerate(_BERNOULLI, 1) for term in (number / (2 * n), 0.0)][:-1])


def lgamma(x: Value) -> Value:
    return x.equals(-math.inf).select(math.inf, lane_by_lane("lgamma" if _is_exported(x) else "special.gammaln", x))


def digamma(x: Value) -> Value:
    found = x.function.outlined("digamma", _digamma, x) if _is_exported(x) else lane_by_lane("special.psi", x)
    return x.equals(-math.inf).select(math.nan, found)


def _is_exported(x: Value) -> bool:
    return bool(x.function.unit.machine.library)


def _digamma(x: Value) -> Value:
    direct = _digamma_of_positive((x > 0).select(x, 1.0 - x))
    fraction = x - x.function.intrinsic("rint", x)
    reflected = fraction.equals(0).select(math.nan, direct - math.pi / lane_by_lane("tan", fraction * math.pi))
    return x.equals(math.inf).select(x, x.equals(0).select(-1.0 / x, (x > 0).select(direct, reflected)))


def _digamma_of_positive(x: Value) -> Value:
    """As digamma(x) - digamma(root), whose terms all have the sign of x - root, so that nothing cancels.

    Both arguments are shifted up by the recurrence. With u and v for the reciprocals of the shifted ones, the rest is
    log(v / u) - (P(u) - P(v)), and Horner's rule gives the quotient (P(u) - P(v)) / (u - v) with no subtraction.
    """
    root = float(_ROOT)
    distance = x - root - float(_ROOT - Fraction(root))
    u = 1.0 / (x + float(_SHIFT))
    v = 1 / (root + _SHIFT)
    at_v = 0.0
    quotient = x.like(0)
    for coefficient in reversed(_SERIES):
        at_v = at_v * v + coefficient
        quotient = quotient * u + at_v
    total = distance * u * v * quotient
    for step in reversed(range(_SHIFT)):
        total += distance / (x + float(step)) / (root + step)
    return total + log1p(distance * v)
