"""The functions of `lax` that make arrays or move their elements."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.ops import deferred
from ....ir.program.trace import Value, type_of
from ....ir.signatures.arguments import axis_of, integers, replaced
from ....ir.support.errors import BadIndex, BadType, require
from ....ir.types.dtypes import BITS, KIND, S64, U64, as_dtype, integer_range
from ....ir.types.layout import Layout
from ....ir.types.shape import Ints
from ....ir.types.sizes import Size, as_size, larger, smaller
from ..arrays import promotion
from ..arrays.dispatch import jax_traces_for_us, numpy_level, polymorphic, public
from ..arrays.promotion import apply, common_type, convert, filled, like, match, permuted, reshaped, stretch

_array = promotion.operand  # JAX calls most first arguments `operand`


class _KnownSize(int):
    def astype(self, dtype: Any) -> Any:
        return sys.modules["jax"].numpy.asarray(int(self), dtype)


def _size_on_jax(x: Any, axis: int) -> Any:
    size = np.shape(x)[axis]
    return _KnownSize(size) if isinstance(size, int) else size


@functools.partial(public, partial=True, under_jax=_size_on_jax)
def dimension_size(x: Any, axis: int) -> Value:
    """The size of an axis as an s32 scalar, even where it is unknown. `mnp` and `lax` also take it as a size."""
    x = _array(x)
    return ops.get_dimension_size(x, dimension=operator.index(axis) if x.ndim is None else axis_of(axis, x.ndim))


@public
def iota(dtype: Any, size: int) -> Value:
    return broadcasted_iota(dtype, (size,), 0)


@public
def broadcasted_iota(dtype: Any, shape: Sequence[int], dimension: int) -> Value:
    return ops.iota(dtype=as_dtype(dtype), dims=integers(shape), iota_dimension=dimension)


@public
def full(shape: Sequence[int], fill_value: Any, dtype: Any = None) -> Value:
    value = _array(fill_value) if dtype is None else convert(fill_value, as_dtype(dtype))
    require(value.ndim == 0, "full takes a scalar to fill with, not {}", type_of(value))
    return stretch(value, integers(shape))


@polymorphic
def full_like(x: Any, fill_value: Any, dtype: Any = None, shape: Sequence[int] | None = None) -> Value:
    value = convert(fill_value, *(common_type(x) if dtype is None else (as_dtype(dtype), False)))
    if shape is None and not hasattr(x, "_instruction"):  # its sizes are known, and it need not become a constant
        shape = getattr(x, "shape", ())
    return promotion.broadcast([value, _array(x)])[0] if shape is None else full(shape, value)


@public
def broadcast(operand: Any, sizes: Sequence[int]) -> Value:
    x = _array(operand)
    return stretch(x, integers(sizes) + x.shape)


@public
def broadcast_in_dim(operand: Any, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> Value:
    x = _array(operand)
    dims = integers(shape)
    axes = integers(broadcast_dimensions)
    same = x.shape == dims and axes == tuple(range(x.ndim))
    return x if same else apply(ops.broadcast, x, dims=dims, dimensions=axes)


@public
def reshape(operand: Any, new_sizes: Sequence[int], dimensions: Sequence[int] | None = None) -> Value:
    return reshaped(_array(operand) if dimensions is None else transpose(operand, dimensions), integers(new_sizes))


@public
def collapse(operand: Any, start_dimension: int, stop_dimension: int | None = None) -> Value:
    x = _array(operand)
    axes = range(x.ndim)[start_dimension:stop_dimension]
    require(axes.start <= axes.stop, "cannot collapse the axes from {} to {}", start_dimension, stop_dimension)
    return reshaped(x, (*x.shape[: axes.start], math.prod(x.shape[axes.start : axes.stop]), *x.shape[axes.stop :]))


@polymorphic
def transpose(operand: Any, permutation: Sequence[int]) -> Value:
    return permuted(_array(operand), integers(permutation))


@polymorphic
def rev(operand: Any, dimensions: Sequence[int]) -> Value:
    x = _array(operand)
    axes = integers(dimensions)
    return apply(ops.reverse, x, dimensions=axes) if axes else x


@numpy_level(deferred.expand_dims)
def _expand_dims(x: Value, *, axes: Ints) -> Value:
    return reshaped(x, deferred.expand_dims.shape(type_of(x), axes=axes).dims)


@polymorphic
def expand_dims(array: Any, dimensions: Sequence[int]) -> Value:
    return _expand_dims(_array(array), axes=integers(dimensions))


@numpy_level(deferred.squeeze)
def without_axes(x: Value, **attrs: Any) -> Value:
    return reshaped(x, deferred.squeeze.shape(type_of(x), **attrs).dims)


@polymorphic
def squeeze(array: Any, dimensions: Sequence[int]) -> Value:
    return without_axes(_array(array), axes=integers(dimensions), every=False)


@polymorphic
def concatenate(operands: Sequence[Any], dimension: int) -> Value:
    require(len(operands), "concatenate needs at least one array")
    parts = match(*operands)
    axis_of(dimension, parts[0].ndim)
    return parts[0] if len(parts) == 1 else apply(ops.concatenate, *parts, dimension=dimension)


@public
def split(operand: Any, sizes: Sequence[int], axis: int = 0) -> list[Value]:
    x = _array(operand)
    sizes = integers(sizes)
    fits = sum(sizes) == x.shape[axis_of(axis, x.ndim)] and min(sizes) >= 0
    require(fits, "the sizes {} do not add up to axis {} of {}", sizes, axis, type_of(x))
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_in_dim(x, start, limit, axis=axis) for start, limit in ends]


@polymorphic
def pad(operand: Any, padding_value: Any, padding_config: Sequence[Sequence[int]]) -> Value:
    x, value = match(operand, padding_value)
    config = [integers(amounts) for amounts in padding_config]
    require(all(len(amounts) == 3 for amounts in config), "each axis takes (low, high, interior), not {}", config)
    if len(config) == x.ndim and not any(map(any, config)):
        return x
    low, high, interior = (tuple(amounts[part] for amounts in config) for part in range(3))
    return apply(ops.pad, x, value, low=low, high=high, interior=interior)


@polymorphic
def slice(
    operand: Any, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None = None
) -> Value:
    x = _array(operand)
    starts = integers(start_indices)
    limits = integers(limit_indices)
    ones = (1,) * len(starts)
    steps = ones if strides is None else integers(strides)
    whole = limits == x.shape and starts == (0,) * x.ndim and steps == ones
    return x if whole else apply(ops.slice_, x, starts=starts, limits=limits, strides=steps)


@public
def slice_in_dim(
    operand: Any, start_index: int | None, limit_index: int | None, stride: int = 1, axis: int = 0
) -> Value:
    x = _array(operand)
    axis = axis_of(axis, x.ndim)
    size = x.shape[axis]
    start, limit = (n + size if n < 0 else n for n in (start_index or 0, size if limit_index is None else limit_index))
    starts, strides = replaced([0] * x.ndim, axis, start), replaced([1] * x.ndim, axis, stride)
    return slice(x, starts, replaced(x.shape, axis, limit), strides)


@public
def index_in_dim(operand: Any, index: int, axis: int = 0, keepdims: bool = True) -> Value:
    x = _array(operand)
    size = x.shape[axis_of(axis, x.ndim)]
    if not -size <= index < size:
        raise BadIndex(f"index {index} is out of bounds for axis {axis} of size {size}")
    row = slice_in_dim(x, index % size, index % size + 1, axis=axis)
    return row if keepdims else squeeze(row, (axis,))


def position(index: Any, size: int, wrap: bool = True) -> Any:
    """An index that counts from the front, as an int if it is known, and else in a type that can hold `size`."""
    if isinstance(index, int | np.integer | Size):
        return larger(-1, smaller(size, as_size(index) + (size if wrap and index < 0 else 0)))
    index = _array(index)
    if KIND[index.dtype] not in "iu":
        raise BadType(f"an index must be an integer, not {index.dtype}")
    signed = KIND[index.dtype] == "i"
    if index.dtype == U64:
        index = apply(ops.minimum, index, filled(index, size))
    if not signed or BITS[index.dtype] < 32 or size > integer_range(index.dtype)[1]:
        index = convert(index, S64)
    if not (signed and wrap):
        return index
    negative = ops.compare(index, filled(index, 0), direction="LT")
    return ops.select(negative, ops.add(index, filled(index, size)), index)


def corner(positions: Sequence[Any], dims: Ints) -> list[Value]:
    """Positions as tracers of one type."""
    types = {index.dtype for index in positions if not isinstance(index, int | Size)}
    dtype = types.pop() if len(types) == 1 and all(size < 2**31 for size in dims) else S64
    known = {index: convert(index, dtype) for index in positions if isinstance(index, int)}
    return [known[index] if isinstance(index, int) else convert(index, dtype) for index in positions]


def _starts(x: Value, indices: Any, wraps: Any) -> list[Value]:
    require(len(indices) == x.ndim, "{} takes {} start indices, not {}", type_of(x), x.ndim, len(indices))
    wraps = [wraps] * x.ndim if isinstance(wraps, bool) else wraps
    return corner(list(map(position, indices, x.shape, wraps)), x.shape)


@public
def dynamic_slice(
    operand: Any, start_indices: Any, slice_sizes: Sequence[int], *, allow_negative_indices: Any = True
) -> Value:
    x = _array(operand)
    starts = _starts(x, start_indices, allow_negative_indices)
    return like(ops.dynamic_slice(x, *starts, dynamic_slice_sizes=integers(slice_sizes)), x)


@public
def dynamic_update_slice(operand: Any, update: Any, start_indices: Any, *, allow_negative_indices: Any = True) -> Value:
    x, update = match(operand, update)
    return like(ops.dynamic_update_slice(x, update, *_starts(x, start_indices, allow_negative_indices)), x)


@public
def dynamic_slice_in_dim(
    operand: Any, start_index: Any, slice_size: int, axis: int = 0, *, allow_negative_indices: bool = True
) -> Value:
    x = _array(operand)
    axis = axis_of(axis, x.ndim)
    starts = replaced([0] * x.ndim, axis, start_index)
    sizes = replaced(x.shape, axis, slice_size)
    return dynamic_slice(x, starts, sizes, allow_negative_indices=allow_negative_indices)


@public
def dynamic_index_in_dim(
    operand: Any, index: Any, axis: int = 0, keepdims: bool = True, *, allow_negative_indices: bool = True
) -> Value:
    row = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return row if keepdims else squeeze(row, (axis,))


@public
def dynamic_update_slice_in_dim(
    operand: Any, update: Any, start_index: Any, axis: int, *, allow_negative_indices: bool = True
) -> Value:
    x = _array(operand)
    starts = replaced([0] * x.ndim, axis_of(axis, x.ndim), start_index)
    return dynamic_update_slice(x, update, starts, allow_negative_indices=allow_negative_indices)


@public
def dynamic_update_index_in_dim(
    operand: Any, update: Any, index: Any, axis: int, *, allow_negative_indices: bool = True
) -> Value:
    x, update = match(operand, update)
    update = update if update.ndim == x.ndim else expand_dims(update, (axis,))
    return dynamic_update_slice_in_dim(x, update, index, axis, allow_negative_indices=allow_negative_indices)


def _order(layout: Layout | Sequence[int]) -> Ints:
    return (layout if isinstance(layout, Layout) else Layout(layout)).minor_to_major


def _with_layout_on_jax(x: Any, layout: Layout | Sequence[int]) -> Any:
    """The pin is for our passes, so XLA gets none. JAX carries it to a gradient, and around a mapped axis."""
    if not jax_traces_for_us():
        return x
    from jax.experimental import layout as theirs

    order = _order(layout)
    require(len(order) == np.ndim(x), "the layout {} does not fit an array of rank {}", order, np.ndim(x))
    return theirs.with_layout_constraint(x, theirs.Layout(major_to_minor=order[::-1]))


@functools.partial(public, partial=True, under_jax=_with_layout_on_jax)
def with_layout(x: Any, layout: Layout | Sequence[int]) -> Value:
    """The same value, pinned to a minor-to-major order."""
    return apply(ops.layout_constraint, _array(x), order=_order(layout))


__all__ = ["broadcast", "broadcast_in_dim", "broadcasted_iota", "collapse", "concatenate", "dynamic_index_in_dim"]
__all__ += ["dynamic_slice", "dynamic_slice_in_dim", "dynamic_update_index_in_dim", "dynamic_update_slice"]
__all__ += ["dynamic_update_slice_in_dim", "expand_dims", "full", "full_like", "index_in_dim", "iota", "pad", "reshape"]
__all__ += ["dimension_size", "rev", "slice", "slice_in_dim", "split", "squeeze", "transpose", "with_layout"]
