"""Plain reductions of a tile: NumPy's own, with a wider total for a long sum, and with -0 below +0."""

from __future__ import annotations

import math

import numpy as np

from ...ir.ops.reductions import LONGEST_RUN, running_type, with_zero_signs
from ...ir.types.dtypes import Array, DType
from ...ir.types.shape import Ints

_EXTREMA = (np.maximum, np.minimum)


def reduce_into(ufunc: np.ufunc, x: Array, axes: Ints, initial: Array | None, out: Array) -> None:
    start = None if initial is None else initial[()]
    if x.size > LONGEST_RUN and ufunc is np.add and (wide := _total_type(x, axes)) != out.dtype:
        out[...] = ufunc.reduce(x, axes, wide, initial=start)
    else:
        ufunc.reduce(x, axes, out.dtype, out, initial=start)
    if ufunc in _EXTREMA and out.dtype.kind == "f" and np.count_nonzero(out) < out.size:
        operands = [x] if initial is None else [x, initial]
        if any(map(_has_negative_zero, operands)):
            out[...] = with_zero_signs(lambda f, x, first=None: f.reduce(x, axes, initial=first), ufunc, *operands)


def _total_type(x: Array, axes: Ints) -> DType:
    """NumPy adds pairwise while the elements are adjacent. Along any other axis it keeps a running total."""
    if x.dtype.kind not in "fc":
        return x.dtype
    adjacent = 1
    for axis in sorted(axes, key=x.strides.__getitem__):
        if x.strides[axis] == adjacent * x.itemsize:
            adjacent *= x.shape[axis]
    return running_type(x.dtype, math.prod(x.shape[axis] for axis in axes) // max(adjacent, 1))


def _has_negative_zero(x: np.ndarray) -> bool:
    """Without one, NumPy's extrema are ours. Read as an integer, it is the lowest of all."""
    return np.minimum.reduce(x.view(f"i{x.itemsize}"), None, initial=0) == -1 << (8 * x.itemsize - 1)
