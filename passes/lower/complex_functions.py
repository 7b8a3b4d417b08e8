"""Each elementwise op on complex numbers, as a formula in their real and imaginary parts.

The interpreter's infinities, NaNs and zeros are those of Annex G of the C standard where NumPy calls the C library,
and else those of NumPy's own formulas. So most functions here end by mending the cases that their formula misses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from ...ir import ops
from ...ir.core.registry import Op
from ...ir.types.dtypes import F32, F64, S32
from .complex_parts import Expr, Parts, where

_LN2 = math.log(2)
_HUGE = 2.0**100  # beside this 1 is lost, and its square is still an f64
_MOST_MULTIPLIED = 100  # NumPy raises to a whole power below this by multiplying
# Above 2**first or below its inverse, squares are summed after scaling by 2**second, which is even.
_SQUARING = {F32: (60, 88), F64: (500, 600)}
# Above the first, an exponential nears overflow. Twice the second more, and even a subnormal times it overflows.
_GROWTH = {F32: (88, 64), F64: (709, 680)}
_FLAT_TANH = 20  # from here on, an f64's tanh is 1


# Arithmetic.


def add(z: Parts, w: Parts) -> Parts:
    return Parts(z.real + w.real, z.imag + w.imag)


def subtract(z: Parts, w: Parts) -> Parts:
    return Parts(z.real - w.real, z.imag - w.imag)


def negate(z: Parts) -> Parts:
    return Parts(-z.real, -z.imag)


def multiply(z: Parts, w: Parts) -> Parts:
    real = z.real.apply(ops.add_products, w.real, z.imag, w.imag, subtracts=True)
    return Parts(real, z.real.apply(ops.add_products, w.imag, z.imag, w.real))


def _smith_quotient(z: Parts, w: Parts) -> Parts:
    """By Smith's method: the divisor's smaller part is first divided by its larger."""
    flat = abs(w.real) >= abs(w.imag)
    large, small = where(flat, w, w.swapped())
    first, second = where(flat, z, z.swapped())
    ratio = small / large
    scale = 1 / (large + small * ratio)
    cross = first * ratio
    usual = Parts(first + second * ratio, flat.select(second - cross, cross - second)).scaled(scale)
    return where(w.equals(0), z.scaled(math.inf), usual)


def divide(z: Parts, w: Parts) -> Parts:
    vanishes = z.real.is_finite() & z.imag.is_finite() & w.is_infinite()
    return where(vanishes, z.like(0), _smith_quotient(z, w))


class _SquaredMagnitude:
    """The squared magnitude of a number that is first scaled into the range where that is safe."""

    def __init__(self, z: Parts) -> None:
        limit, self._shift = _SQUARING[z.real.dtype]
        size = abs(z.real) + abs(z.imag)
        self._is_large = size > 2.0**limit
        self._is_small = size < 2.0**-limit
        self._model = size
        self.scale = self.by_shift(lambda shift: 2.0**-shift)
        x, y = z.scaled(self.scale)
        self.value = z.is_infinite().select(math.inf, x * x + y * y)

    def by_shift(self, number: Callable[[int], float]) -> Expr:
        """A function of the n for which the number was divided by 2**n."""
        otherwise = self._is_small.select(number(-self._shift), self._model.like(number(0)))
        return self._is_large.select(number(self._shift), otherwise)


def magnitude(z: Parts) -> Expr:
    square = _SquaredMagnitude(z)
    return square.value.apply(ops.sqrt) * square.by_shift(lambda shift: 2.0**shift)


def sign(z: Parts) -> Parts:
    size = magnitude(z)
    return where(z.equals(0), z, Parts(z.real / size, z.imag / size))


def sqrt(z: Parts) -> Parts:
    x, y = z
    square = _SquaredMagnitude(z)
    mean = (abs(x) * square.scale + square.value.apply(ops.sqrt)) * 0.5
    large = mean.apply(ops.sqrt) * square.by_shift(lambda shift: 2.0 ** (shift // 2))
    small = large.equals(0).select(0, abs(y) / (large + large))
    roots = where(x < 0, Parts(small, large), Parts(large, small))
    roots = where(y.is_infinite(), z.like(complex(math.inf, math.inf)), roots)
    return Parts(roots.real, roots.imag.times_sign_of(y))


# Order.


def compare(z: Parts, w: Parts, *, direction: str, total_order: bool = False) -> Expr:
    if direction == "NE":
        return z.real.compare("NE", w.real) | z.imag.compare("NE", w.imag)
    by_imag = z.real.equals(w.real) & z.imag.compare(direction, w.imag)
    if direction == "EQ":
        return by_imag
    return by_imag | (z.real.compare(direction[0] + "T", w.real) & ~(z.imag.is_nan() | w.imag.is_nan()))


def _extremum(direction: str, z: Parts, w: Parts) -> Parts:
    wins = z.real.equals(w.real).select(z.imag.compare(direction, w.imag), z.real.compare(direction, w.real))
    return where(wins, z, w)


def clamp(low: Parts, z: Parts, high: Parts) -> Parts:
    return _extremum("LT", _extremum("GT", z, low), high)


# Exponentials.


def _growing(x: Expr) -> tuple[Expr, Callable[[Expr], Expr]]:
    """x less some d, so that its exponential is finite; and what multiplies by exp(d)."""
    limit, step = _GROWTH[x.dtype]
    once = x > limit
    twice = x > limit + step
    first, second = (taken.select(math.exp(step), x.like(1)) for taken in (once, twice))
    return x - twice.select(2 * step, once.select(step, x.like(0))), lambda factor: factor * first * second


def _unit(angle: Expr) -> Parts:
    return Parts(angle.apply(ops.cosine), angle.apply(ops.sine))


def exp(z: Parts) -> Parts:
    x, y = z
    rest, grown = _growing(x)
    size = rest.apply(ops.exponential)
    cosine, sine = _unit(y)
    usual = Parts(grown(size * cosine), y.equals(0).select(y, grown(size * sine)))
    limit = Parts(size, (x < 0).select(size.times_sign_of(y), math.nan))
    return where(x.is_infinite() & ~y.is_finite(), limit, usual)


def expm1(z: Parts) -> Parts:
    x, y = z
    grown = x.apply(ops.exponential_minus_one)
    half = (y * 0.5).apply(ops.sine)
    cosine, sine = _unit(y)
    return where(y.equals(0), Parts(grown, y), Parts(grown * cosine - half * 2 * half, x.apply(ops.exponential) * sine))


def logistic(z: Parts) -> Parts:
    falls = z.real < 0
    small = exp(where(falls, z, negate(z)))
    return _smith_quotient(where(falls, small, z.like(1)), add(z.like(1), small))


def _hyperbolic(z: Parts, real: Op, imag: Op) -> Parts:
    """(real(|x|) cos y, imag(|x|) sin y)"""
    rest, grown = _growing(abs(z.real))
    cosine, sine = _unit(z.imag)
    product = Parts(grown(rest.apply(real) * cosine), grown(rest.apply(imag) * sine))
    return Parts((rest.equals(math.inf) & cosine.is_nan()).select(math.inf, product.real), product.imag)


def sinh(z: Parts) -> Parts:
    x, y = z
    real, imag = _hyperbolic(z, ops.sinh, ops.cosh)
    real = y.is_finite().select(real.times_sign_of(x), x.equals(0).select(x, real))
    return Parts(real, y.equals(0).select(y, imag))


def cosh(z: Parts) -> Parts:
    x, y = z
    real, imag = _hyperbolic(z, ops.cosh, ops.sinh)
    imag = y.equals(0).select(y, imag)
    imag = x.is_nan().select(imag, imag.times_sign_of(x))
    return Parts(real, (x.equals(0) & ~y.is_finite()).select(0, imag))


def tanh(z: Parts) -> Parts:
    x, y = z
    cosine, sine = _unit(y)
    odd = x.apply(ops.sinh)
    slope = x.apply(ops.tanh)
    below = cosine.apply(ops.fma, cosine, odd * odd)
    usual = Parts(slope.apply(ops.fma, sine * sine / below, slope), sine * cosine / below)
    flat = Parts(x.apply(ops.sign), sine * cosine * 4 * (abs(x) * -2).apply(ops.exponential))
    wild = ~y.is_finite()
    real, imag = where((abs(x) > _FLAT_TANH) & ~wild, flat, usual)
    limit = Parts(flat.real, x.like(0).times_sign_of(y))
    return where(x.is_infinite() & wild, limit, Parts(x.equals(0).select(x, real), y.equals(0).select(y, imag)))


def _turned(function: Callable[[Parts], Parts]) -> Callable[[Parts], Parts]:
    """f(i z) / i, for an odd f that is real on the real axis: sin of sinh, say."""
    return lambda z: function(z.swapped()).swapped()


# Logarithms and powers.


def _log_magnitude(z: Parts) -> Expr:
    square = _SquaredMagnitude(z)
    far = square.value.apply(ops.log) * 0.5 + square.by_shift(lambda shift: shift * _LN2)
    x, y = Parts(abs(z.real), abs(z.imag))
    large, small = where(x > y, Parts(x, y), Parts(y, x))
    excess = (large - 1).apply(ops.fma, large + 1, small * small)
    return ((excess > -0.5) & (excess < 3)).select(excess.apply(ops.log_plus_one) * 0.5, far)


def log(z: Parts) -> Parts:
    return Parts(_log_magnitude(z), z.imag.apply(ops.atan2, z.real))


def log1p(z: Parts) -> Parts:
    x, y = z
    near = (x * (x + 2) + y * y).apply(ops.log_plus_one) * 0.5
    far = magnitude(Parts(x + 1, y)).apply(ops.log)
    return Parts((x * x + y * y < 0.25).select(near, far), y.apply(ops.atan2, x + 1))


def _recovering_product(z: Parts, w: Parts) -> Parts:
    """C's product, in which an infinity times a number is an infinity even if both parts came out as NaN."""

    def direction(factor: Parts) -> Parts:
        is_infinite = factor.is_infinite()
        units = (part.is_infinite().select(part.apply(ops.sign), 0) for part in factor)
        return where(is_infinite, Parts(*units), Parts(*(part.is_nan().select(0, part) for part in factor)))

    usual = multiply(z, w)
    overflows = z.scaled(w.real).is_infinite() | z.scaled(w.imag).is_infinite()
    lost = usual.real.is_nan() & usual.imag.is_nan() & (z.is_infinite() | w.is_infinite() | overflows)
    return where(lost, multiply(direction(z), direction(w)).scaled(math.inf), usual)


def _whole_power(z: Parts, exponent: Expr) -> Parts:
    count = abs(exponent).astype(S32)
    square = multiply(z, z)
    product = z.like(1)
    factor = z
    for bit in range(_MOST_MULTIPLIED.bit_length()):
        product = where(count.apply(ops.and_, 1 << bit) > 0, multiply(product, factor), product)
        factor = multiply(factor, factor)
    product = where(exponent < 0, _smith_quotient(z.like(1), product), product)
    for number, value in enumerate((z, square, multiply(z, square)), 1):  # these never meet the 1 above
        product = where(exponent.equals(number), value, product)
    return product


def _power(z: Parts, w: Parts) -> Parts:
    is_whole = w.imag.equals(0) & w.real.equals(w.real.apply(ops.floor)) & (abs(w.real) < _MOST_MULTIPLIED)
    usual = where(is_whole, _whole_power(z, w.real), exp(_recovering_product(w, log(z))))
    of_zero = (w.real > 0).select(z.real.like(0), math.nan)
    return where(w.equals(0), z.like(1), where(z.equals(0), Parts(of_zero, of_zero), usual))


def power(z: Parts, w: Parts) -> Parts:
    return where(z.equals(1), z, _power(z, w))


# Inverses.


def _arcs(z: Parts) -> tuple[Expr, Expr, Expr]:
    """The real parts of asin and acos, and the size of their imaginary parts, from the roots of 1 - z and 1 + z."""
    x, y = z.real, abs(z.imag)
    below = sqrt(Parts(1 - x, y))
    above = sqrt(Parts(x + 1, y))
    huge = (abs(x) > _HUGE) | (y > _HUGE)
    run = huge.select(y, below.real * above.real + below.imag * above.imag)
    sine = x.equals(0).select(x, x.apply(ops.atan2, run))
    angle = huge.select(y, below.real).apply(ops.atan2, huge.select(x, above.real))
    cosine = x.equals(0).select(math.pi / 2, huge.select(angle, angle * 2))
    rise = (below.real * above.imag + below.imag * above.real).apply(ops.asinh)
    return sine, cosine, huge.select(_log_magnitude(z) + _LN2, rise)


def asin(z: Parts) -> Parts:
    real, _, rise = _arcs(z)
    return Parts(real, rise.times_sign_of(z.imag))


def acos(z: Parts) -> Parts:
    _, real, rise = _arcs(z)
    return Parts(real, -rise.times_sign_of(z.imag))


def acosh(z: Parts) -> Parts:
    _, angle, rise = _arcs(z)
    return Parts(rise, z.imag.is_nan().select(angle, angle.times_sign_of(z.imag)))


def atanh(z: Parts) -> Parts:
    x, y = abs(z.real), abs(z.imag)
    gap = 1 - x
    real = (x * 4 / gap.apply(ops.fma, gap, y * y)).apply(ops.log_plus_one) * 0.25
    real = (x.equals(1) & (y < 1 / _HUGE)).select((_LN2 - y.apply(ops.log)) * 0.5, real)
    imag = (y * 2).apply(ops.atan2, gap.apply(ops.fma, x + 1, -(y * y))) * 0.5
    size = magnitude(z.scaled(0.5))
    far = Parts(z.is_infinite().select(0, x * 0.25 / size / size), y.is_nan().select(y, math.pi / 2))
    real, imag = where(size > _HUGE, far, Parts(real, imag))
    return Parts(x.equals(0).select(x, real).times_sign_of(z.real), imag.times_sign_of(z.imag))


def atan2(y: Parts, x: Parts) -> Parts:
    size = sqrt(add(multiply(x, x), multiply(y, y)))
    return multiply(x.like(-1j), log(_smith_quotient(add(x, multiply(x.like(1j), y)), size)))


def _in_f64(function: Callable[..., Parts]) -> Callable[..., Parts]:
    return lambda *operands: function(*(z.astype(F64) for z in operands)).astype(operands[0].real.dtype)


# Each takes the operands and the attributes. A real result is a `Expr`.
FORMULAS: dict[Op, Callable[..., Parts | Expr]] = {
    ops.add: add,
    ops.subtract: subtract,
    ops.negate: negate,
    ops.multiply: multiply,
    ops.abs_: magnitude,
    ops.compare: compare,
    ops.select: where,
    ops.maximum: functools.partial(_extremum, "GT"),
    ops.minimum: functools.partial(_extremum, "LT"),
    ops.clamp: clamp,
    ops.sqrt: sqrt,
    ops.exponential: exp,
    ops.log: log,
    ops.divide: _in_f64(divide),
    ops.sign: _in_f64(sign),
    ops.rsqrt: _in_f64(lambda z: divide(z.like(1), sqrt(z))),
    ops.cbrt: _in_f64(lambda z: _power(z, z.like(1 / 3))),
    ops.power: _in_f64(power),
    ops.exponential_minus_one: _in_f64(expm1),
    ops.exp2: _in_f64(lambda z: exp(z.scaled(_LN2))),
    ops.log2: _in_f64(lambda z: log(z).scaled(math.log2(math.e))),
    ops.log_plus_one: _in_f64(log1p),
    ops.logistic: _in_f64(logistic),
    ops.sinh: _in_f64(sinh),
    ops.cosh: _in_f64(cosh),
    ops.tanh: _in_f64(tanh),
    ops.sine: _in_f64(_turned(sinh)),
    ops.cosine: _in_f64(lambda z: cosh(Parts(-z.imag, z.real))),
    ops.tan: _in_f64(_turned(tanh)),
    ops.asin: _in_f64(asin),
    ops.acos: _in_f64(acos),
    ops.asinh: _in_f64(_turned(asin)),
    ops.acosh: _in_f64(acosh),
    ops.atanh: _in_f64(atanh),
    ops.atan2: _in_f64(atan2),
}
