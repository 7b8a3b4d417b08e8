"""Powers with a constant exponent, from products, quotients and square roots.

No formula rounds more than three times, counting each rounding as often as it is multiplied in. Nor does one overflow
or underflow on the way, unless its result does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from ...ir.types.dtypes import F64, DType
from .interleaved import concatenated
from .writer import Value

_LANES = 16  # of the estimate
_HIGHEST_IN_DOUBLE = 6  # a higher power of an f32 may leave f64's range
_ROOM_FOR_SUBNORMALS = {"float": 2.0**-26, "double": 2.0**-55}


def _root(x: Value) -> Value:
    """Unlike `sqrt`, a power of 1/2 takes -0 to 0, and minus infinity to infinity."""
    return x.equals(-math.inf).select(math.inf, x.function.intrinsic("sqrt", x + 0.0))


def _squared(x: Value) -> Value:
    return x * x


def _inverse_cube_of_root(x: Value) -> Value:
    """The divisor is scaled towards 1, since it may overflow or be subnormal where the quotient is finite."""
    size = abs(x)
    room = _ROOM_FOR_SUBNORMALS[x.element]
    scale = (size > 1.0).select(size.like(room), 1 / room)
    return scale / (size * scale * _root(x))


def _by_estimate(x: Value) -> Value:
    """The same from AVX-512's estimate r of the inverse root, which leaves the divider idle.

    With `e = 1 - x * r * r`, that is `r**3 * (1 + 1.5 * e)`. Special values make it NaN.
    """
    f = x.function
    if x.element != "float" or x.lanes % _LANES or "avx512dq" not in f.unit.features:
        return _inverse_cube_of_root(x)
    parts = [x.shuffle(range(at, at + _LANES)) for at in range(0, x.lanes, _LANES)]
    every = f.value("i16", -1)
    estimate = concatenated([f.call("llvm.x86.avx512.rsqrt14.ps.512", y.type, y, y, every, pure=True) for y in parts])
    square = estimate * estimate
    cube = square * estimate
    result = f.intrinsic("fma", cube, f.intrinsic("fma", -x, square, 1.0) * 1.5, cube)
    half = x.lanes // 2  # one comparison finds a NaN in either of two registers
    pair = (result.shuffle(range(half)), result.shuffle(range(half, x.lanes))) if half >= _LANES else (result, result)
    with f.when(pair[0].compare("uno", pair[1]).any(), [result], rarely=True) as block:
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
