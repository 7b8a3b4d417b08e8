"""Which NumPy calls give an elementwise op's exact bits, or for an elementary function, stay within 4 ULPs of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.core.registry import apply
from ...ir.ops.elementwise import DIRECTIONS
from ...ir.types.convert import widen
from ...ir.types.dtypes import BF16, BITS, F16, F32, KIND, Array, DType, is_narrow_float, unsigned_type
from ...ir.values.literal import values_of

ArrayFunction = Callable[..., Any]  # takes the operands, which broadcast, and then the array to fill, which may be one

# The ufunc, the kinds of type on which it is right, and Python's operator for it on NumPy scalars.
_UFUNCS: dict[str, tuple[np.ufunc, str, str | None]] = {
    "add": (np.add, "biuf", "{} + {}"),
    "subtract": (np.subtract, "iuf", "{} - {}"),
    "multiply": (np.multiply, "biuf", "{} * {}"),
    "divide": (np.divide, "f", "{} / {}"),
    "negate": (np.negative, "iuf", "-{}"),
    "and": (np.bitwise_and, "biu", "{} & {}"),
    "or": (np.bitwise_or, "biu", "{} | {}"),
    "xor": (np.bitwise_xor, "biu", "{} ^ {}"),
    "not": (np.invert, "biu", "~{}"),
    "abs": (np.absolute, "iuf", "abs({})"),
    "remainder": (np.fmod, "f", None),
    "shift-left": (np.left_shift, "iu", "{} << {}"),
    "shift-right-logical": (np.right_shift, "u", "{} >> {}"),
    "shift-right-arithmetic": (np.right_shift, "i", "{} >> {}"),
    "is-finite": (np.isfinite, "f", None),
    "round-nearest-even": (np.rint, "f", None),
    "exponential": (np.exp, "f", None),
    "exponential-minus-one": (np.expm1, "f", None),
    "log-plus-one": (np.log1p, "f", None),
    "sine": (np.sin, "f", None),
    "cosine": (np.cos, "f", None),
    **{name: (getattr(np, name), "f", None) for name in ("floor", "ceil", "sqrt", "log", "tanh")},
}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
# Python for the common cases of ops on scalars that have no such operator.
_GUARDED = {
    "select": "{1} if {0} else {2}",
    "maximum": "{0} if {0} > {1} else {1} if {0} < {1} or {0} == {1} != 0 else {reference}",
    "minimum": "{0} if {0} < {1} else {1} if {0} > {1} or {0} == {1} != 0 else {reference}",
    "clamp": "{1} if {0} < {1} < {2} else {reference}",
    "divide": "{0} // {1} if {0} >= 0 < {1} else {reference}",
    "remainder": "{0} % {1} if {0} >= 0 < {1} else {reference}",
}
_FEW = 1024  # below this many elements, the fewest calls win


def held_type(dtype: DType) -> DType:
    return F32 if is_narrow_float(dtype) else dtype


def needs_rounding(op: str, dtype: DType) -> bool:
    """Whether the op, computed in f32, may give a value that `dtype` lacks."""
    if op in ("negate", "abs") and dtype in (BF16, F16):
        return False
    return is_narrow_float(dtype) and op not in ("maximum", "minimum", "select", "clamp")


def _kind(x: Instruction) -> str:
    """That of the operands' type, or "?" for the narrow integers, which NumPy cannot compute with."""
    dtype = x.operands[-1].shape.dtype
    return "?" if KIND[dtype] in "iu" and BITS[dtype] < 8 else KIND[dtype]


def _ufunc(x: Instruction) -> tuple[np.ufunc, str | None] | None:
    if x.op is ops.compare and not x.attrs["total_order"] and _kind(x) in "biuf":
        return DIRECTIONS[x.attrs["direction"]], f"{{}} {_COMPARISONS[x.attrs['direction']]} {{}}"
    ufunc, kinds, operator = _UFUNCS.get(x.op.name, (np.add, "", None))
    return (ufunc, operator) if _kind(x) in kinds else None


def scalar_expression(x: Instruction) -> str:
    """A template for the op on NumPy scalars, with fields for the operands, the `dtype` and the `reference` call."""
    given = x.operands[-1].shape.dtype
    dtype = x.shape.dtype
    if _kind(x) not in "biuf" or is_narrow_float(given):
        return "{reference}"
    if found := _ufunc(x):
        return found[1] or f"np.{found[0].__name__}({', '.join(['{}'] * len(x.operands))})"
    if x.op is ops.convert and dtype.kind in "iuf" and not is_narrow_float(dtype) and BITS[dtype] >= 8:
        return "{reference}" if given.kind == "f" != dtype.kind else "{0}.astype({dtype})"
    return _GUARDED.get(x.op.name, "{reference}")


def function_for(x: Instruction) -> ArrayFunction | None:
    """For operands that are held as `held_type` says."""
    name = x.op.name
    kind = _kind(x)
    if found := _ufunc(x):
        return found[0]
    if kind not in "biuf":
        return None
    constants = [None if y is None else widen(values_of(y)).item() for y in map(constant_behind, x.operands)]
    if name in ("maximum", "minimum"):
        return _extremum(name, kind, constants)
    if name == "clamp":
        low, _, high = constants
        at_least = _extremum("maximum", kind, [None, low])
        at_most = _extremum("minimum", kind, [None, high])
        return functools.partial(_clamp, at_least, at_most)
    if name in ("divide", "remainder") and (constants[1] or 0) > 0:
        return _quotient if name == "divide" else _remainder
    if name == "select":
        return _select
    precise = held_type(x.shape.dtype) == F32 or name in ("rsqrt", "power")
    return _ELEMENTARY.get(name) if kind == "f" and precise else None


def _bits(x: Array) -> Array:
    return x.view(unsigned_type(x.dtype))


def _select(pred: Array, on_true: Array, on_false: Array, out: Array) -> None:
    """By arithmetic on the bits: `np.where` branches on each element."""
    if out.size < _FEW:
        out[...] = np.where(pred, on_true, on_false)
        return
    changes = np.bitwise_xor(_bits(on_true), _bits(on_false), np.empty_like(_bits(out)))
    changes *= pred.astype(changes.dtype) if pred.size < out.size else pred
    np.bitwise_xor(changes, _bits(on_false), _bits(out))


def _extremum(name: str, kind: str, constants: list[Any]) -> ArrayFunction:
    pick, side = (np.maximum, 1) if name == "maximum" else (np.minimum, -1)
    at = next((at for at, constant in enumerate(constants) if constant is not None), None)
    if kind != "f":
        return lambda x, y, out: pick(x, y, out=out)
    bound = np.nan if at is None else constants[at]
    if not (abs(bound) > 0 or (bound == 0 and side == 1 and not np.signbit(bound))):
        return _maximum if name == "maximum" else _minimum
    low, high = (bound, side * np.inf)[::side]

    def clip(x: Array, y: Array, out: Array) -> None:
        """NumPy's `clip` is vectorized for a scalar bound, and its `maximum` is not."""
        if out.size < _FEW:
            pick(x, y, out=out)
        else:
            (x if at else y).clip(low, high, out)
        if bound == 0:
            out += 0  # turns -0 into +0

    return clip


def _maximum(x: Array, y: Array, out: Array) -> None:
    """Negative only if both are: NumPy takes either of two zeros."""
    keep = (_bits(x) & _bits(y)) | (1 << 8 * out.itemsize - 1) - 1
    np.bitwise_and(_bits(np.maximum(x, y, out=out)), keep, _bits(out))


def _minimum(x: Array, y: Array, out: Array) -> None:
    sign = (_bits(x) | _bits(y)) & 1 << 8 * out.itemsize - 1
    np.bitwise_or(_bits(np.minimum(x, y, out=out)), sign, _bits(out))


def _clamp(at_least: ArrayFunction, at_most: ArrayFunction, low: Array, x: Array, high: Array, out: Array) -> None:
    raised = np.empty_like(out)
    at_least(x, low, raised)
    at_most(raised, high, out)


def _quotient(x: Array, divisor: Array, out: Array) -> None:
    """By a positive constant, toward zero. NumPy's division by one is quick, but rounds down."""
    np.floor_divide(x + (x >> 8 * x.itemsize - 1 & divisor - 1) if x.dtype.kind == "i" else x, divisor, out)


def _remainder(x: Array, divisor: Array, out: Array) -> None:
    _quotient(x, divisor, multiples := np.empty_like(out))
    np.subtract(x, np.multiply(multiples, divisor, multiples), out)


def _rsqrt(x: Array, out: Array) -> None:
    np.divide(1, np.sqrt(x, out), out)


def _logistic(x: Array, out: Array) -> None:
    """In f64, where exp(-x) overflows only once the result is zero in f32."""
    wide = np.negative(x, np.empty_like(out, np.float64))
    np.exp(wide, wide)
    wide += 1
    out[...] = np.divide(1, wide, wide)


# The polynomial in x^2 that makes tanh(x + x * p) closest to erf(x), in relative error, from 0 to 3.92.
_ERF = np.array(
    [5.4241807e-09, 2.7507767e-08, -4.7939334e-06, 8.459348e-05, -0.0006148312, -0.0001952956, 0.10276987, 0.12837924],
    F32,
)


def _erf(x: Array, out: Array) -> None:
    x.clip(-4, 4, out)
    square = out * out
    p = square * _ERF[0]
    for coefficient in _ERF[1:-1]:
        p += coefficient
        p *= square
    p += _ERF[-1]
    p *= out
    np.tanh(np.add(p, out, p), out)


def _power(x: Array, y: Array, out: Array) -> None:
    if (y == 0.5).any():  # NumPy may take this for sqrt, which differs at -0 and -inf
        out[...] = apply(ops.power, [x, y], {})
    else:
        np.power(x, y, out)


_ELEMENTARY: dict[str, ArrayFunction] = {"rsqrt": _rsqrt, "logistic": _logistic, "erf": _erf, "power": _power}
