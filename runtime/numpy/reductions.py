"""Plain reductions of a tile. NumPy's own pay a toll for each row, so short rows take other ways."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from ...ir.dtypes import DType
from ...ir.layout import inverse
from ...ir.ops.reductions import with_zero_signs
from .blocks import BLOCK, has_negative_zero, memory_order

Array = np.ndarray
_FEW = 2048  # elements
_SHORT_ROW, _LONG_ROW = 64, 256
_LONGEST_SUM = 4096  # for BLAS, whose error grows with the length; NumPy adds pairwise


def reduce_into(ufunc: np.ufunc, x: Array, axes: tuple[int, ...], initial: Array | None, out: Array) -> None:
    rest = x
    if x.size >= _FEW:
        by_blas = ufunc is np.add and x.dtype.kind == "f" and x.size <= 2 * BLOCK
        # BLAS starts from +0, which would show in a sum of nothing but -0.
        rest = _shrunk(ufunc, x, axes, by_blas and initial is not None and not np.signbit(initial))
    ufunc.reduce(rest, axes, out.dtype, out, False, initial if initial is None else initial[()])
    if ufunc in (np.maximum, np.minimum) and out.dtype.kind == "f" and np.count_nonzero(out) < out.size:
        operands = [x] if initial is None else [x, initial]
        if any(map(has_negative_zero, operands)):
            out[...] = with_zero_signs(lambda f, x, first=None: f.reduce(x, axes, initial=first), ufunc, *operands)


def _shrunk(ufunc: np.ufunc, x: Array, axes: tuple[int, ...], by_blas: bool) -> Array:
    """`x` with its most minor run of reduced axes done, and left at size 1; or else as it is."""
    order = memory_order(x)[::-1]
    dense = x.transpose(order)
    runs = itertools.groupby((axis for axis in reversed(order) if x.shape[axis] > 1), axes.__contains__)
    run = next((list(group) for reduced, group in runs if reduced), None)
    if run is None or not dense.flags.c_contiguous:
        return x
    length, width = math.prod(x.shape[axis] for axis in run), x.strides[run[0]] // x.itemsize
    if width >= _LONG_ROW or (width == 1 and length > _LONGEST_SUM):
        return x
    stack = dense.reshape(-1, length, width)
    done = _reduce_rows(ufunc, stack[..., 0], by_blas) if width == 1 else _reduce_columns(ufunc, stack, by_blas)
    return done.reshape([1 if axis in run else x.shape[axis] for axis in order]).transpose(inverse(order))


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
            return _ones(stack.dtype)[:length] @ stack
        half = length // 2
        folded = ufunc(stack[:, :half], stack[:, half : 2 * half])
        if length % 2:
            ufunc(folded[:, :1], stack[:, -1:], out=folded[:, :1])
        stack = folded
    return stack
