"""The gamma functions that JAX calls out for, without SciPy. `llvm.elementwise` calls them."""

from __future__ import annotations

import math
from fractions import Fraction

from ..llvm.writer import Function, Unit, Value
from .symbols import call_c

_ROOT = Fraction("1.4616321449683623412626595423257213284682")  # of digamma
_SHIFT = 10  # from which the series below is exact in f64
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
# For large y, digamma(y) = log(y) - P(1 / y). These are P's coefficients, from the first power on.
_SERIES = (1 / 2, *[term for n, number in enumerate(_BERNOULLI, 1) for term in (number / (2 * n), 0.0)][:-1])


def define(unit: Unit, symbol: str, name: str) -> None:
    f = Function(unit, symbol, {"x": "double", "unused": "i32"}, "double", flags="")
    f.ret({"gammaln": _lgamma, "psi": _digamma}[name](f.parameters[0]))


def _lgamma(x: Value) -> Value:
    """Plain `lgamma` writes the sign to a global variable."""
    return call_c(x.function, "lgamma_r", "double", x, x.function.alloca(4))


def _digamma(x: Value) -> Value:
    f = x.function
    f.ret_if(x.equals(math.inf), lambda: x)
    f.ret_if(x.equals(0), lambda: -1.0 / x)
    f.ret_if(x > 0, lambda: _digamma_of_positive(x))
    fraction = x - f.intrinsic("rint", x)
    reflected = _digamma_of_positive(1.0 - x) - math.pi / call_c(f, "tan", "double", fraction * math.pi)
    return fraction.equals(0).select(math.nan, reflected)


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
    return total + call_c(x.function, "log1p", "double", distance * v)
