"""Reshaping, transposing, joining and splitting."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.ops import deferred
from ....ir.program.trace import Node, Tracer, Value, instruction_of, type_of
from ....ir.signatures.arguments import axes_of, axis_of, integers, one_of, other_axes, refuse_out, replaced
from ....ir.support.errors import require
from ....ir.types.dtypes import S64, as_dtype
from ....ir.types.shape import Ints, Shape
from .. import lax
from ..arrays.dispatch import LeftToJax, numpy_level, polymorphic, public
from ..arrays.promotion import broadcast, convert, operand, permuted, promote, reshaped, stretch
from ..lax.movement import without_axes


@polymorphic
def shape(a: Any) -> Any:
    return instruction_of(a).shape.dims if isinstance(a, Tracer | Node) else np.shape(a)


@polymorphic
def ndim(a: Any) -> Any:
    return None if shape(a) is None else len(shape(a))


@public
def size(a: Any, axis: Any = None) -> int:
    return math.prod(shape(a)[at] for at in axes_of(axis, ndim(a)))


@numpy_level(deferred.reshape)
def _reshape(x: Value, *, sizes: Ints) -> Value:
    return reshaped(x, deferred.reshape.shape(type_of(x), sizes=sizes).dims)


@polymorphic
def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Value:
    if one_of(order, "CF", "the order") == "F":
        return transpose(_reshape(transpose(a), sizes=integers(shape)[::-1]))
    return _reshape(operand(a), sizes=integers(shape))


@polymorphic
def ravel(a: Any, order: str = "C") -> Value:
    x = operand(a)
    return x if x.ndim == 1 else reshape(x, -1, order)


@numpy_level(deferred.transpose)
def _reverse_axes(x: Value) -> Value:
    return permuted(x, range(x.ndim)[::-1])


@polymorphic
def transpose(a: Any, axes: Sequence[int] | None = None) -> Value:
    x = operand(a)
    return _reverse_axes(x) if axes is None else permuted(x, axes_of(axes, len(integers(axes))))


@polymorphic
def permute_dims(a: Any, /, axes: Sequence[int]) -> Value:
    return transpose(a, axes)


@polymorphic
def swapaxes(a: Any, axis1: int, axis2: int) -> Value:
    x = operand(a)
    first, second = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return permuted(x, replaced(replaced(range(x.ndim), first, second), second, first))


@polymorphic
def matrix_transpose(x: Any, /) -> Value:
    return swapaxes(x, -1, -2)


@polymorphic
def moveaxis(a: Any, source: Any, destination: Any) -> Value:
    x = operand(a)
    sources, destinations = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    require(len(sources) == len(destinations), "{} and {} must name as many axes", source, destination)
    moved = dict(zip(destinations, sources))
    rest = iter(other_axes(sources, x.ndim))
    return permuted(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.ndim)])


@polymorphic
def expand_dims(a: Any, axis: Any) -> Value:
    return lax.expand_dims(a, axis)


@polymorphic
def squeeze(a: Any, axis: Any = None) -> Value:
    return without_axes(operand(a), axes=() if axis is None else integers(axis), every=axis is None)


@numpy_level(deferred.broadcast_to)
def _broadcast_to(x: Value, *, sizes: Ints) -> Value:
    return stretch(x, deferred.broadcast_to.shape(type_of(x), sizes=sizes).dims)


@polymorphic
def broadcast_to(array: Any, shape: Any) -> Value:
    return _broadcast_to(operand(array), sizes=integers(shape))


@polymorphic
def broadcast_arrays(*args: Any) -> list[Value]:
    return list(broadcast([operand(x) for x in args]))


@public
def broadcast_shapes(*shapes: Any) -> Ints:
    return deferred.broadcast_dims(*map(integers, shapes))


def _at_least(name: str, *new_axes: Ints) -> Callable[..., Any]:
    """`new_axes[n]` is what an array of rank n gains."""

    def function(*arys: Any) -> Any:
        arrays = [expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in map(operand, arys)]
        return arrays[0] if len(arrays) == 1 else arrays

    return public(function, name)


atleast_1d = _at_least("atleast_1d", (0,))
atleast_2d = _at_least("atleast_2d", (0, 1), (0,))
atleast_3d = _at_least("atleast_3d", (0, 1, 2), (0, 2), (2,))


def _members(arrays: Any, dtype: Any) -> list[Value]:
    arrays = list(arrays)
    require(arrays, "there must be at least one array to join")
    return promote(*arrays) if dtype is None else [convert(x, as_dtype(dtype)) for x in arrays]


@numpy_level(deferred.concatenate)
def _concatenate(*parts: Value, axis: int) -> Value:
    axis = axis_of(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else ops.concatenate(*parts, dimension=axis)


@polymorphic
def concatenate(arrays: Any, axis: int | None = 0, dtype: Any = None) -> Value:
    parts = _members(arrays, dtype)
    return _concatenate(*map(ravel, parts), axis=0) if axis is None else _concatenate(*parts, axis=axis)


@polymorphic
def concat(arrays: Any, /, *, axis: int | None = 0) -> Value:
    return concatenate(arrays, axis)


@numpy_level(deferred.stack)
def _stack(*parts: Value, axis: int) -> Value:
    each = deferred.expand_dims.shape(functools.reduce(Shape.merge, map(type_of, parts)), axes=(axis,))
    return _concatenate(*[reshaped(part, each.dims) for part in parts], axis=axis)


@polymorphic
def stack(arrays: Any, axis: int = 0, out: None = None, dtype: Any = None) -> Value:
    refuse_out(out)
    return _stack(*_members(arrays, dtype), axis=axis)


@public
def vstack(tup: Any, dtype: Any = None) -> Value:
    return concatenate([atleast_2d(x) for x in tup], 0, dtype)


@public
def hstack(tup: Any, dtype: Any = None) -> Value:
    parts = [atleast_1d(x) for x in tup]
    return concatenate(parts, 0 if all(x.ndim == 1 for x in parts) else 1, dtype)


@public
def dstack(tup: Any, dtype: Any = None) -> Value:
    return concatenate([atleast_3d(x) for x in tup], 2, dtype)


@public
def column_stack(tup: Any) -> Value:
    return concatenate([x if ndim(x) > 1 else reshape(x, (-1, 1)) for x in tup], 1)


@polymorphic
def append(arr: Any, values: Any, axis: int | None = None) -> Value:
    return concatenate([arr, values], axis)


@polymorphic
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    x = operand(ary)
    axis = axis_of(axis, x.ndim)
    cuts = indices_or_sections
    if not np.ndim(cuts):
        if x.shape[axis] is None:
            raise LeftToJax
        require(cuts > 0, "cannot cut axis {} of {} into {} sections", axis, x, cuts)
        each, extra = divmod(x.shape[axis], cuts)
        cuts = [number * each + min(number, extra) for number in range(1, cuts)]
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise((0, *integers(cuts), None))]


@polymorphic
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if not np.ndim(indices_or_sections) and type_of(operand(ary)).dim(axis) is None:
        raise LeftToJax
    parts = array_split(ary, indices_or_sections, axis)
    even = np.ndim(indices_or_sections) or parts[0].shape == parts[-1].shape
    require(even, "axis {} of the shape {} does not split into {} equal parts", axis, shape(ary), indices_or_sections)
    return parts


@public
def vsplit(ary: Any, indices_or_sections: Any) -> list[Value]:
    return split(ary, indices_or_sections, 0)


@public
def hsplit(ary: Any, indices_or_sections: Any) -> list[Value]:
    return split(ary, indices_or_sections, 1 if ndim(ary) > 1 else 0)


@public
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Value, ...]:
    x = operand(x)
    return tuple(lax.index_in_dim(x, at, axis, keepdims=False) for at in range(x.shape[axis_of(axis, x.ndim)]))


@polymorphic
def flip(m: Any, axis: Any = None) -> Value:
    x = operand(m)
    return lax.rev(x, axes_of(axis, x.ndim))


@polymorphic
def flipud(m: Any) -> Value:
    return flip(m, 0)


@polymorphic
def fliplr(m: Any) -> Value:
    return flip(m, 1)


@public
def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Value:
    first, second = axes_of(axes, ndim(m))
    flipped = flip(m, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@public
def roll(a: Any, shift: Any, axis: Any = None) -> Value:
    x = operand(a)
    if axis is None:
        return reshaped(roll(ravel(x), shift, 0), x.shape)
    shifts = list(shift) if isinstance(shift, tuple | list) or ndim(shift) else [shift]
    axes = integers(axis)
    (count,) = deferred.broadcast_dims((len(shifts),), (len(axes),))
    for amount, at in zip(shifts * count, (axes * count)[:count]):
        length = x.shape[axis_of(at, x.ndim)]
        if length and isinstance(amount, Tracer):
            x = lax.dynamic_slice_in_dim(concatenate([x, x], at), length - convert(amount, S64) % length, length, at)
        elif length and (cut := -operator.index(amount) % length):
            x = concatenate(lax.split(x, (cut, length - cut), at)[::-1], at)
    return x


@public
def tile(A: Any, reps: Any) -> Value:
    x = operand(A)
    counts = integers(reps)
    rank = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape))
    copies = lax.broadcast_in_dim(x, sum(pairs, ()), range(2 * (rank - x.ndim) + 1, 2 * rank, 2))
    return reshaped(copies, [count * length for count, length in pairs])


@public
def repeat(a: Any, repeats: Any, axis: int | None = None, *, total_repeat_length: int | None = None) -> Value:
    x = ravel(a) if axis is None else operand(a)
    axis = axis_of(axis or 0, x.ndim)
    length = x.shape[axis]
    before = (slice(None),) * axis
    if total_repeat_length is not None:
        ends = broadcast_to(repeats, (length,)).cumsum()
        return x[(*before, (lax.iota(S64, total_repeat_length)[:, None] >= ends).sum(1))]
    if np.ndim(repeats):
        return x[(*before, np.repeat(np.arange(length), repeats))]
    dims = (*x.shape[: axis + 1], operator.index(repeats), *x.shape[axis + 1 :])
    copies = lax.broadcast_in_dim(x, dims, other_axes((axis + 1,), len(dims)))
    return reshaped(copies, replaced(x.shape, axis, length * dims[axis + 1]))


__all__ = ["append", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes"]
__all__ += ["broadcast_to", "column_stack", "concat", "concatenate", "dstack", "expand_dims", "flip", "fliplr"]
__all__ += ["flipud", "hsplit", "hstack", "matrix_transpose", "moveaxis", "ndim", "permute_dims", "ravel", "repeat"]
__all__ += ["reshape", "roll", "rot90", "shape", "size", "split", "squeeze", "stack", "swapaxes", "tile", "transpose"]
__all__ += ["unstack", "vsplit", "vstack"]
