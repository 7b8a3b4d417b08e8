"""`mnp.pad`, in each of its modes."""

from __future__ import annotations

import functools
from typing import Any, cast

import numpy as np

from ....ir.ops import deferred
from ....ir.program.trace import Tracer, Value, type_of
from ....ir.signatures.arguments import integers, one_of
from ....ir.support.errors import require
from ....ir.types.dtypes import F64, KIND
from ....ir.types.shape import Ints
from .. import lax
from ..arrays.dispatch import LeftToJax, numpy_level, polymorphic, public
from ..arrays.promotion import convert, like, operand, stretch
from .shaping import broadcast_to, concatenate, flip, moveaxis, ndim


@numpy_level(deferred.pad)
def _pad(x: Value, value: Value, *, low: Ints, high: Ints) -> Value:
    edges = zip(deferred.for_each_axis(low, type_of(x)), deferred.for_each_axis(high, type_of(x)))
    return lax.pad(x, value, [(before, after, 0) for before, after in edges])


def _pairs(given: Any, rank: int) -> Any:
    """A (before, after) pair for each axis."""
    return broadcast_to(given, (rank, 2)) if isinstance(given, Tracer) else np.broadcast_to(given, (rank, 2)).tolist()


_PAD_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean"}
_PAD_OPTIONS = {
    "constant": "constant_values",
    **dict.fromkeys(("empty", "edge", "wrap"), None),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_PAD_STATISTICS, "stat_length"),
    "linear_ramp": "end_values",
}


@polymorphic
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Value:
    if callable(mode) or mode == "median":
        raise LeftToJax
    x = operand(array)
    widths = np.atleast_2d(pad_width)
    option = kwargs.pop(_PAD_OPTIONS[one_of(mode, _PAD_OPTIONS, "the mode")] or "", None)
    require(not kwargs, "the mode {} takes no {}", mode, list(kwargs))
    valid = widths.ndim == 2 and widths.shape[1] in (1, 2) and (widths >= 0).all()
    require(valid, "pad_width must be (before, after) pairs with no negative, not {}", pad_width)
    if mode in ("constant", "empty") and not isinstance(option, list | tuple) and not ndim(option):
        value = convert(0 if option is None else option, x.dtype, x.weak_type)
        return _pad(x, value, low=integers(widths[:, 0]), high=integers(widths[:, -1]))
    return _pad_by_axis(x, widths, mode, option)


@functools.partial(public, name="pad")
def _pad_by_axis(x: Value, widths: np.ndarray, mode: str, option: Any) -> Value:
    for axis, (low, high) in enumerate(_pairs(widths, x.ndim)):
        if low + high:
            require(x.shape[axis] or mode == "constant", "an empty axis has nothing to pad with")
            before, after = (option, option) if isinstance(option, str | None) else _pairs(option, x.ndim)[axis]
            rows = moveaxis(x, axis, 0)
            margins = _margin(rows, low, mode, before), flip(_margin(flip(rows, 0), high, mode, after), 0)
            left, right = (moveaxis(margin, 0, axis) for margin in margins)
            x = concatenate([left, x, right], axis)
    return x


def _margin(rows: Value, width: int, mode: str, option: Any) -> Value:
    """What goes before the first row."""
    dims = (width, *rows.shape[1:])
    value = 0 if option is None else option
    whole = KIND[rows.dtype] in "iu"
    if mode in _PAD_STATISTICS:
        value = getattr(rows[:option], _PAD_STATISTICS[mode])(0)
        value = value.round() if whole else value
    elif mode == "linear_ramp":
        share = like(lax.broadcasted_iota(F64, dims, 0)) / max(width, 1)
        value = value * (1 - share) + share * rows[0]
        value = lax.floor(value) if whole else value
    elif mode != "constant" and one_of(option or "even", ("even", "odd"), "reflect_type") == "odd" and len(rows) > 1:
        skipped = int(mode == "reflect")
        longer = rows
        while len(longer) < len(rows) + width:
            longer = concatenate([2 * longer[0] - flip(longer[skipped : len(rows)], 0), longer])
        value = longer[-len(rows) - width : -len(rows)]
    elif mode != "constant":
        value = rows[np.pad(np.arange(len(rows)), (width, 0), cast(Any, mode))[:width]]
    return stretch(convert(value, rows.dtype, rows.weak_type), dims)


__all__ = ["pad"]
