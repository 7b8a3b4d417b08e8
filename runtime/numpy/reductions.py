"""Plain reductions of a tile. NumPy's own pay a toll for each row, so short rows take other ways."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ...ir.ops.products import matmul
from ...ir.ops.reductions import LONGEST_RUN, running_type, with_zero_signs
from ...ir.types.dtypes import Array, DType
from ...ir.types.layout import dense_strides, inverse
from ...ir.types.shape import Ints
from .blocks import LARGEST_TILE, has_negative_zero

_EXTREMA = (np.maximum, np.minimum)
_FEW = 2048  # elements
_SHORT_ROW = 64  # shorter rows are transposed, and reduced as columns
_LONG_ROW = 256  # columns that are enough for NumPy's own loop
_LONGEST_SUM = 4 * LONGEST_RUN  # for BLAS, which keeps at least four totals along a row; NumPy adds pairwise


def reduce_into(ufunc: np.ufunc, x: Array, axes: Ints, initial: Array | None, out: Array) -> None:
    rest = x
    start = None if initial is None else initial[()]
    if x.size >= _FEW and (run := _minor_run(x.shape, x.strides, x.itemsize, axes)):
        by_blas = ufunc is np.add and x.dtype.kind == "f" and x.size <= LARGEST_TILE
        by_blas = by_blas and start is not None and math.copysign(1, start) > 0  # it would turn a sum of -0 into +0
        stack = x.transpose(run.order).reshape(run.stack)
        rest = (_reduce_rows if stack.ndim == 2 else _reduce_columns)(ufunc, stack, by_blas)
        rest = rest.reshape(run.rest).transpose(run.back)
    if rest.size > LONGEST_RUN and ufunc is np.add and (wide := _total_type(rest, axes)) != out.dtype:
        out[...] = ufunc.reduce(rest, axes, wide, initial=start)
    else:
        ufunc.reduce(rest, axes, out.dtype, out, initial=start)
    if ufunc in _EXTREMA and out.dtype.kind == "f" and np.count_nonzero(out) < out.size:
        operands = [x] if initial is None else [x, initial]
        if any(map(has_negative_zero, operands)):
            out[...] = with_zero_signs(lambda f, x, first=None: f.reduce(x, axes, initial=first), ufunc, *operands)


def _total_type(x: Array, axes: Ints) -> DType:
    """NumPy adds pairwise while the terms are adjacent. Along any other axis it keeps a running total."""
    if x.dtype.kind not in "fc":
        return x.dtype
    adjacent = 1
    for axis in sorted(axes, key=x.strides.__getitem__):
        if x.strides[axis] == adjacent * x.itemsize:
            adjacent *= x.shape[axis]
    return running_type(x.dtype, math.prod(x.shape[axis] for axis in axes) // max(adjacent, 1))


class _Run(NamedTuple):
    """A dense array around its most minor stretch of reduced axes."""

    order: Ints  # major to minor
    back: Ints
    stack: Ints  # the sizes before the stretch, of it, and after it if there are any
    rest: Ints  # what is left to reduce, in `order`


@functools.lru_cache(maxsize=1024)
def _minor_run(dims: Ints, strides: Ints, itemsize: int, axes: Ints) -> _Run | None:
    """None where NumPy's own way is as good."""
    minor_to_major = sorted(range(len(dims)), key=strides.__getitem__)
    steps = dense_strides(dims, minor_to_major)
    real = [axis for axis in minor_to_major if dims[axis] > 1]
    run = next((list(group) for reduced, group in itertools.groupby(real, axes.__contains__) if reduced), None)
    if run is None or any(strides[axis] != steps[axis] * itemsize for axis in real):
        return None
    length = math.prod(dims[axis] for axis in run)
    width = steps[run[0]]
    order = tuple(minor_to_major[::-1])
    if width >= _LONG_ROW or (width == 1 and length > _LONGEST_SUM):
        return None
    stack = (-1, length) if width == 1 else (-1, length, width)
    return _Run(order, inverse(order), stack, tuple(1 if axis in run else dims[axis] for axis in order))


@functools.cache
def _ones(dtype: DType) -> Array:
    return np.ones(_LONGEST_SUM, dtype)


def _reduce_rows(ufunc: np.ufunc, rows: Array, by_blas: bool) -> Array:
    length = rows.shape[1]
    if by_blas:
        return rows.dot(_ones(rows.dtype)[:length])
    if length < _SHORT_ROW:
        return ufunc.reduce(rows.T.copy(), 0, rows.dtype, initial=None)
    return ufunc.reduceat(rows.ravel(), np.arange(0, rows.size, length), dtype=rows.dtype)


def _reduce_columns(ufunc: np.ufunc, stack: Array, by_blas: bool) -> Array:
    """Along the middle axis. Folding it in half makes one long row of many short ones."""
    while (length := stack.shape[1]) > 1:
        if by_blas and length <= _LONGEST_SUM:
            return matmul(_ones(stack.dtype)[None, :length], stack)
        half = length // 2
        folded = ufunc(stack[:, :half], stack[:, half : 2 * half])
        if length % 2:
            ufunc(folded[:, :1], stack[:, -1:], out=folded[:, :1])
        stack = folded
    return stack
