"""What expansions build with. Each function works on traced values and on arrays alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes

from .. import ops
from ..core.registry import Op
from ..program.trace import Value, trace_region
from ..types.convert import convert, extremes
from ..types.dtypes import KIND, S32, DType
from ..types.shape import array_shape
from ..values.literal import Literal


def full(number: Any, dtype: DType, dims: Sequence[int] = ()) -> Value:
    scalar = ops.constant(value=Literal(convert(number, dtype)))
    return spread(scalar, dims) if dims else scalar


def like(number: Any, x: Value) -> Value:
    return full(number, x.dtype, x.shape)


def spread(x: Value, dims: Sequence[int], axes: Iterable[int] = ()) -> Value:
    """`x` broadcast to these sizes, with its own axes at `axes`."""
    return ops.broadcast(x, dims=tuple(dims), dimensions=tuple(axes))


def positions(dims: Sequence[int], axis: int) -> Value:
    return ops.iota(dtype=S32, dims=tuple(dims), iota_dimension=axis)


def as_type(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else ops.convert(x, dtype=dtype)


def saturated(x: Value, dtype: DType) -> Value:
    """A conversion as a GPU's libraries make it: to the nearest integer, and to the largest f8 in place of overflow."""
    if KIND[x.dtype] == "f" and KIND[dtype] in "iu":
        x = ops.round_nearest_even(x)
    elif KIND[x.dtype] == KIND[dtype] == "f" and dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = ops.clamp(like(-largest, x), x, like(largest, x))
    elif KIND[dtype] == "i" and dtype.itemsize < x.dtype.itemsize:
        low, high = extremes(dtype)
        x = ops.clamp(like(low, x), x, like(high, x))
    return as_type(x, dtype)


def scaled(x: Value, factor: complex) -> Value:
    return x if factor == 1 else ops.multiply(x, like(factor, x))


def scalar_like(scalar: Value, x: Value) -> Value:
    """An array of one element, in the type and the sizes of `x`."""
    return spread(as_type(reshaped(scalar), x.dtype), x.shape)


def reshaped(x: Value, *dims: int) -> Value:
    return x if tuple(x.shape) == dims else ops.reshape(x, dims=dims)


def transposed(x: Value, *axes: int) -> Value:
    return x if axes == tuple(range(x.ndim)) else ops.transpose(x, dimensions=axes)


def grouped(x: Value, *groups: Sequence[int]) -> Value:
    """`x` with one axis for each group of its axes."""
    x_in_order = transposed(x, *(axis for group in groups for axis in group))
    return reshaped(x_in_order, *(math.prod(x.shape[axis] for axis in group) for group in groups))


def reduced(op: Op, x: Value, initial: Any, axes: Iterable[int]) -> Value:
    body = trace_region(op, [array_shape(x.dtype)] * 2)
    return ops.reduce(x, convert(initial, x.dtype), dimensions=tuple(axes), to_apply=body)


def total(x: Value, *axes: int) -> Value:
    return reduced(ops.add, x, 0, axes)


def largest_magnitude(x: Value, axes: Iterable[int] | None = None) -> Value:
    return reduced(ops.maximum, ops.abs_(x), 0, range(x.ndim) if axes is None else axes)


def product(lhs: Value, rhs: Value, dtype: DType, contracting: tuple[Sequence[int], ...], batch: int = 0) -> Value:
    """A dot whose first `batch` axes are those of the batch."""
    return ops.dot(
        lhs,
        rhs,
        dtype=dtype,
        lhs_contracting_dims=tuple(contracting[0]),
        rhs_contracting_dims=tuple(contracting[1]),
        lhs_batch_dims=tuple(range(batch)),
        rhs_batch_dims=tuple(range(batch)),
    )
