"""Making arrays."""

from __future__ import annotations

import array as buffers
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from ....ir import ops
from ....ir.program.trace import Node, Tracer, Value, type_of
from ....ir.signatures.arguments import integers, one_of, replaced
from ....ir.support.errors import require
from ....ir.types import convert as conversions
from ....ir.types.dtypes import F32, F64, KIND, PRED, S32, S64, as_dtype, integer_range
from ....ir.types.layout import ceil_div
from ....ir.values.arrays import as_array
from ....ir.values.memory import require_fits
from .. import lax
from ..arrays.dispatch import LeftToJax, polymorphic, public
from ..arrays.promotion import aligned, choose, common_type, convert, filled, inexact, operand, reshaped
from .shaping import broadcast_to, moveaxis, stack


def _nested(sequence: Any, dtype: Any) -> Value:
    """A list of lists of scalars and arrays."""
    leaves = optree.tree_leaves(sequence, none_is_leaf=True)
    if dtype is None:
        dtype = common_type(*{(type(x), getattr(x, "dtype", None)): x for x in leaves}.values())[0] if leaves else F64
    if any(isinstance(leaf, Tracer | Node) for leaf in leaves):
        return stack([asarray(item, dtype) for item in sequence])
    if KIND[dtype] in "iu":
        low, high = integer_range(dtype)
        require(all(low <= x <= high for x in leaves if type(x) is int), "an integer does not fit in {}", dtype)
        return operand(np.array(sequence, dtype) if all(type(x) is int for x in leaves) else _read(sequence, dtype))
    return operand(_read(sequence, dtype))


def _read(sequence: Any, dtype: Any) -> np.ndarray:
    return conversions.convert(as_array(list(sequence)), dtype)


@polymorphic
def asarray(a: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None) -> Value:
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(a, list | tuple | range):
        return _nested(list(a), dtype)
    if isinstance(a, buffers.array | bytearray | memoryview):
        a = np.asarray(memoryview(a))
    if type(a) is int and dtype is not None and KIND[dtype] in "iu":
        low, high = integer_range(dtype)
        require(low <= a <= high, "the integer {} does not fit in {}", a, dtype)
    return operand(a) if dtype is None else convert(a, dtype)


@polymorphic
def array(object: Any, dtype: Any = None, copy: bool = True, order: str | None = "K", ndmin: int = 0) -> Value:
    x = asarray(object, dtype)
    return lax.expand_dims(x, range(ndmin - x.ndim)) if ndmin and ndmin > x.ndim else x


@polymorphic
def astype(x: Any, dtype: Any, /, *, copy: bool = False) -> Value:
    return convert(x, as_dtype(dtype))


@polymorphic
def copy(a: Any, order: str | None = None) -> Value:
    return operand(a)


@public
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    scalar = dtype is not None and not isinstance(fill_value, list | tuple)
    return broadcast_to(astype(fill_value, dtype) if scalar else asarray(fill_value, dtype), shape)


@polymorphic
def full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Value:
    if not getattr(fill_value, "ndim", 0):
        return lax.full_like(a, fill_value, dtype, shape)
    if shape is None and not type_of(operand(a)).is_static:
        raise LeftToJax
    return full(operand(a).shape if shape is None else shape, fill_value, common_type(a)[0] if dtype is None else dtype)


def _constant(name: str, value: int) -> tuple[Callable[..., Value], Callable[..., Value]]:
    def function(shape: Any, dtype: Any = None) -> Value:
        return lax.full(shape, value, as_dtype(dtype))

    def function_like(a: Any, dtype: Any = None, shape: Any = None) -> Value:
        return lax.full_like(a, value, dtype, shape)

    return public(function, name), polymorphic(function_like, f"{name}_like")


zeros, zeros_like = _constant("zeros", 0)
ones, ones_like = _constant("ones", 1)
empty, empty_like = _constant("empty", 0)


@public
def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Value:
    require(start is not None, "arange got None, as an unknown size shows in a shape: use lax.dimension_size")
    start, stop, step = (operator.index(n) if isinstance(n, Tracer) else n for n in (start, stop, step))
    bounds = [bound for bound in (start, stop, step) if bound is not None]
    dtype = common_type(*bounds)[0] if dtype is None else as_dtype(dtype)
    given: Any = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (n.item() if hasattr(n, "item") else n for n in given)
    step = 1 if step is None else step
    require(step != 0, "the step of arange must not be zero")
    whole = all(isinstance(n, int) for n in (start, stop, step))
    size = max(0, ceil_div(stop - start, step) if whole else math.ceil((stop - start) / step))
    if (start, step) == (0, 1):
        return lax.iota(dtype, size)
    if whole:
        counts = lax.iota(S64, size)
        return convert((counts if step == 1 else counts * step) + start, dtype)
    require_fits(size * 8, "arange")
    return convert(np.arange(start, stop, step, dtype=dtype if dtype.kind in "iuf" else F64), dtype)


@public
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    num = operator.index(num)
    require(num >= 0, "the number of samples must not be negative, but is {}", num)
    dtype = inexact(common_type(start, stop)[0]) if dtype is None else as_dtype(dtype)
    start, stop = aligned(convert(start, inexact(dtype)), convert(stop, inexact(dtype)))
    intervals = num - 1 if endpoint else num
    share = lax.broadcasted_iota(start.dtype, (num, *start.shape), 0) / max(intervals, 1)
    samples = start * (1 - share) + stop * share
    samples = moveaxis(lax.floor(samples) if KIND[dtype] in "iu" else samples, 0, axis)
    step = (stop - start) / intervals if intervals > 0 else filled(start, math.nan)
    return (convert(samples, dtype), step) if retstep else convert(samples, dtype)


@public
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Value:
    dtype = inexact(common_type(start, stop)[0]) if dtype is None else as_dtype(dtype)
    return convert(base ** linspace(start, stop, num, endpoint, dtype=inexact(dtype), axis=axis), dtype)


def _diagonal_mask(direction: str, rows: int, columns: int | None, k: Any) -> Value:
    """Compares the row plus `k` with the column."""
    dims = integers((rows, rows if columns is None else columns))
    row, column = (lax.broadcasted_iota(S32 if max(dims) < 2**30 else S64, dims, axis) for axis in range(2))
    if not isinstance(k, Tracer):
        k = max(-dims[0], min(dims[1], *integers(k)))
    return ops.compare(*aligned(row if type(k) is int and k == 0 else row + k, column), direction=direction)


@public
def eye(N: int, M: int | None = None, k: Any = 0, dtype: Any = None) -> Value:
    return astype(_diagonal_mask("EQ", N, M, k), dtype)


@public
def identity(n: int, dtype: Any = None) -> Value:
    return eye(n, dtype=dtype)


@public
def tri(N: int, M: int | None = None, k: Any = 0, dtype: Any = None) -> Value:
    return astype(_diagonal_mask("GE", N, M, k), F32 if dtype is None else dtype)


def _matrices(m: Any) -> Value:
    x = operand(m)
    require(x.ndim >= 2, "a triangle needs at least two axes, not {}", x)
    return x


@public
def tril(m: Any, k: Any = 0) -> Value:
    x = _matrices(m)
    return choose(tri(x.shape[-2], x.shape[-1], k, PRED), x, convert(0, x.dtype, x.weak_type))


@public
def triu(m: Any, k: Any = 0) -> Value:
    x = _matrices(m)
    return choose(tri(x.shape[-2], x.shape[-1], k - 1, PRED), convert(0, x.dtype, x.weak_type), x)


@public
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    x = moveaxis(a, (axis1, axis2), (-2, -1))
    *batch, rows, columns = x.shape
    size = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = offset if offset >= 0 else -offset * columns
    return reshaped(x, (*batch, rows * columns))[..., start : start + size * (columns + 1) : columns + 1]


@public
def diag(v: Any, k: int = 0) -> Value:
    x = operand(v)
    require(x.ndim in (1, 2), "diag takes a vector or a matrix, not {}", x)
    if x.ndim == 2:
        return diagonal(x, k)
    size = x.shape[0] + abs(k)
    zero = convert(0, x.dtype)
    return choose(eye(size, k=k, dtype=PRED), lax.pad(x, zero, [(max(k, 0), max(-k, 0), 0)]), zero)


@public
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> list[Value]:
    vectors = [operand(x) for x in xi]
    axes = list(range(len(xi)))
    require(all(x.ndim == 1 for x in vectors), "meshgrid takes vectors, not {}", vectors)
    if one_of(indexing, ("xy", "ij"), "indexing") == "xy":
        axes[:2] = axes[1::-1]
    dims = [vectors[axis].size for axis in axes]
    return [
        lax.broadcast_in_dim(x, replaced([1] * len(axes), axis, x.size) if sparse else dims, (axis,))
        for x, axis in zip(vectors, axes)
    ]


@public
def indices(dimensions: Any, dtype: Any = None, sparse: bool = False) -> Any:
    vectors = [lax.iota(S64 if dtype is None else dtype, size) for size in dimensions]
    grids = meshgrid(*vectors, sparse=sparse, indexing="ij")
    return tuple(grids) if sparse else stack(grids)


__all__ = ["arange", "array", "asarray", "astype", "copy", "diag", "diagonal", "empty", "empty_like", "eye", "full"]
__all__ += ["full_like", "identity", "indices", "linspace", "logspace", "meshgrid", "ones", "ones_like", "tri", "tril"]
__all__ += ["triu", "zeros", "zeros_like"]
