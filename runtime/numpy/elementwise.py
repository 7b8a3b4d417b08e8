"""Which NumPy calls give an elementwise op's exact bits, on the types that NumPy computes in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.dtypes import F32, KIND, DType
from ...ir.graph import Instruction
from ...ir.ops.elementwise import DIRECTIONS

Array = np.ndarray

# op: (ufunc, the kinds of type on which it is right, Python's operator for it on NumPy scalars)
_UFUNCS = {
    "add": ("add", "biuf", "{} + {}"),
    "subtract": ("subtract", "iuf", "{} - {}"),
    "multiply": ("multiply", "biuf", "{} * {}"),
    "divide": ("divide", "f", "{} / {}"),
    "negate": ("negative", "iuf", "-{}"),
    "and": ("bitwise_and", "biu", "{} & {}"),
    "or": ("bitwise_or", "biu", "{} | {}"),
    "xor": ("bitwise_xor", "biu", "{} ^ {}"),
    "not": ("invert", "biu", "~{}"),
    "abs": ("absolute", "iuf", None),
    "remainder": ("fmod", "f", None),
    "shift-left": ("left_shift", "iu", None),
    "shift-right-logical": ("right_shift", "u", None),
    "shift-right-arithmetic": ("right_shift", "i", None),
    "is-finite": ("isfinite", "f", None),
    "round-nearest-even": ("rint", "f", None),
    "exponential": ("exp", "f", None),
    "exponential-minus-one": ("expm1", "f", None),
    "log-plus-one": ("log1p", "f", None),
    "sine": ("sin", "f", None),
    "cosine": ("cos", "f", None),
    **{name: (name, "f", None) for name in ("floor", "ceil", "sqrt", "log", "tanh")},
}
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
# These give one of their operands, or something as narrow, so a narrow float needs no rounding after them.
EXACT = frozenset({"maximum", "minimum", "select", "clamp", "copy"})


def ufunc_for(x: Instruction, held: DType) -> tuple[str, str | None] | None:
    """The ufunc, and the operator if there is one, for operands that are held as `held`."""
    if x.op.name == "compare":
        direction = x.attrs["direction"]
        plain = not x.attrs["total_order"] and KIND[held] in "biuf"
        return (DIRECTIONS[direction].__name__, f"{{}} {_COMPARISONS[direction]} {{}}") if plain else None
    name, kinds, operator = _UFUNCS.get(x.op.name, ("", "", None))
    return (name, operator) if KIND[held] in kinds else None


def function_for(x: Instruction, held: DType) -> Callable[..., Any] | None:
    """A function of the operands and then the array to fill, which may be one of them."""
    name, kind = x.op.name, KIND[held]
    if name in ("maximum", "minimum") and kind in "biuf":
        return _EXTREMA[name][kind == "f"]
    if name == "select":
        return _select
    return {"rsqrt": _rsqrt, "logistic": _logistic}.get(name) if held == F32 else None


def _float_extremum(pick: np.ufunc, zeros: np.ufunc) -> Callable[[Array, Array, Array], None]:
    def extremum(x: Array, y: Array, out: Array) -> None:
        bits = f"u{out.itemsize}"  # NumPy gives one side's zero in a tie, so ask both ways
        other = pick(y, x)
        pick(x, y, out=out)
        zeros(out.view(bits), other.view(bits), out.view(bits))

    return extremum


_EXTREMA = {
    "maximum": (lambda x, y, out: np.maximum(x, y, out=out), _float_extremum(np.maximum, np.bitwise_and)),
    "minimum": (lambda x, y, out: np.minimum(x, y, out=out), _float_extremum(np.minimum, np.bitwise_or)),
}


def _select(pred: Array, on_true: Array, on_false: Array, out: Array) -> None:
    out[...] = np.where(pred, on_true, on_false)


def _rsqrt(x: Array, out: Array) -> None:
    np.sqrt(x, out)
    np.divide(1, out, out)


def _logistic(x: Array, out: Array) -> None:
    small = np.exp(-np.abs(x))
    np.divide(np.where(x < 0, small, 1), small + 1, out)


REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def reduce_into(ufunc: np.ufunc, x: Array, axes: tuple[int, ...], initial: Any, out: Array) -> None:
    """`out` keeps the reduced axes, with size 1. `initial` may be None."""
    if initial is None and ufunc is np.add:
        initial = -out.dtype.type(0) if out.dtype.kind == "f" else 0
    ufunc.reduce(x, axes, out.dtype, out, True, initial)
    if ufunc in (np.maximum, np.minimum) and out.dtype.kind == "f" and not out.all():
        wanted = out.dtype.type(0.0 if ufunc is np.maximum else -0.0)
        bits = f"u{out.itemsize}"
        present = (x.view(bits) == wanted.view(bits)).any(axes, keepdims=True)
        present |= initial is not None and initial.view(bits) == wanted.view(bits)
        np.copyto(out, np.where(present, wanted, -wanted), where=out == 0)
