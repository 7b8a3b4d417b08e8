"""Reshaping, transposing, joining, splitting and padding."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ...ir import ops
from ...ir.dtypes import F64, KIND, S64, as_dtype
from ...ir.errors import require
from ...ir.shape import Ints, Shape
from ...ir.trace import Node, Tracer, Value
from .. import lax
from ..array_functions import partial_shapes
from ..array_functions.arguments import axes_of, axis_of, integers, one_of, other_axes, refuse_out, replaced
from ..array_functions.dispatch import exports, polymorphic, public
from ..array_functions.partial_shapes import broadcast_dims, for_each_axis, numpy_level, shape_of
from ..array_functions.promotion import broadcast, convert, like, operand, permuted, promote, reshaped, stretch
from ..lax.movement import without_axes


@polymorphic
def shape(a: Any) -> Any:
    return a._instruction.shape.dims if isinstance(a, Tracer | Node) else np.shape(a)


@polymorphic
def ndim(a: Any) -> Any:
    return None if shape(a) is None else len(shape(a))


@public
def size(a: Any, axis: Any = None) -> int:
    return math.prod(shape(a)[at] for at in axes_of(axis, ndim(a)))


@numpy_level("reshape", "x: T -> y: T", "sizes: list(int)", shape=partial_shapes.reshape)
def _reshape(x: Value, *, sizes: Ints) -> Value:
    """A reshape in which one size may be -1."""
    return reshaped(x, partial_shapes.reshape(shape_of(x), sizes=sizes).dims)


@polymorphic
def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Value:
    if one_of(order, "CF", "the order") == "F":
        return transpose(_reshape(transpose(a), sizes=integers(shape)[::-1]))
    return _reshape(operand(a), sizes=integers(shape))


@polymorphic
def ravel(a: Any, order: str = "C") -> Value:
    x = operand(a)
    return x if x.ndim == 1 else reshape(x, -1, order)


@numpy_level("transpose", "x: T -> y: T", shape=lambda x: x.subshape(step=-1))
def _reverse_axes(x: Value) -> Value:
    """`x` with its axes in reverse order."""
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
    moved, rest = dict(zip(destinations, sources)), iter(other_axes(sources, x.ndim))
    return permuted(x, [moved[axis] if axis in moved else next(rest) for axis in range(x.ndim)])


@polymorphic
def expand_dims(a: Any, axis: Any) -> Value:
    return lax.expand_dims(a, axis)


@polymorphic
def squeeze(a: Any, axis: Any = None) -> Value:
    return without_axes(operand(a), axes=() if axis is None else integers(axis), every=axis is None)


@numpy_level("broadcast-to", "x: T -> y: T", "sizes: list(int)", shape=partial_shapes.broadcast_to)
def _broadcast_to(x: Value, *, sizes: Ints) -> Value:
    """A broadcast that aligns the last axes."""
    return stretch(x, partial_shapes.broadcast_to(shape_of(x), sizes=sizes).dims)


@polymorphic
def broadcast_to(array: Any, shape: Any) -> Value:
    return _broadcast_to(operand(array), sizes=integers(shape))


@polymorphic
def broadcast_arrays(*args: Any) -> list[Value]:
    return list(broadcast([operand(x) for x in args]))


@public
def broadcast_shapes(*shapes: Any) -> Ints:
    return broadcast_dims(*map(integers, shapes))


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


@numpy_level("concatenate", "parts: N * T -> y: T", "axis: int", shape=partial_shapes.concatenate)
def _concatenate(*parts: Value, axis: int) -> Value:
    """A concatenation whose axis may count from the end."""
    axis = axis_of(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else ops.concatenate(*parts, dimension=axis)


@polymorphic
def concatenate(arrays: Any, axis: int | None = 0, dtype: Any = None) -> Value:
    parts = _members(arrays, dtype)
    return _concatenate(*map(ravel, parts), axis=0) if axis is None else _concatenate(*parts, axis=axis)


@polymorphic
def concat(arrays: Any, /, *, axis: int | None = 0) -> Value:
    return concatenate(arrays, axis)


@numpy_level("stack", "parts: N * T -> y: T", "axis: int", shape=partial_shapes.stack)
def _stack(*parts: Value, axis: int) -> Value:
    """Arrays of one shape, joined along a new axis."""
    each = partial_shapes.expand_dims(functools.reduce(Shape.merge, map(shape_of, parts)), axes=(axis,))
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
    axis, cuts = axis_of(axis, x.ndim), indices_or_sections
    if not np.ndim(cuts):
        require(cuts > 0 and x.shape[axis] is not None, "cannot cut axis {} of {} into {} sections", axis, x, cuts)
        each, extra = divmod(x.shape[axis], cuts)
        cuts = [number * each + min(number, extra) for number in range(1, cuts)]
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise((0, *integers(cuts), None))]


@polymorphic
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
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
    shifts, axes = list(shift) if isinstance(shift, tuple | list) or ndim(shift) else [shift], integers(axis)
    (count,) = broadcast_dims((len(shifts),), (len(axes),))
    for amount, at in zip(shifts * count, (axes * count)[:count]):
        length = x.shape[axis_of(at, x.ndim)]
        if length and isinstance(amount, Tracer):
            x = lax.dynamic_slice_in_dim(concatenate([x, x], at), length - convert(amount, S64) % length, length, at)
        elif length and (cut := -operator.index(amount) % length):
            x = concatenate(lax.split(x, (cut, length - cut), at)[::-1], at)
    return x


@public
def tile(A: Any, reps: Any) -> Value:
    x, counts = operand(A), integers(reps)
    rank = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape))
    copies = lax.broadcast_in_dim(x, sum(pairs, ()), range(2 * (rank - x.ndim) + 1, 2 * rank, 2))
    return reshaped(copies, [count * length for count, length in pairs])


@public
def repeat(a: Any, repeats: Any, axis: int | None = None, *, total_repeat_length: int | None = None) -> Value:
    x = ravel(a) if axis is None else operand(a)
    axis = axis_of(axis or 0, x.ndim)
    length, before = x.shape[axis], (slice(None),) * axis
    if total_repeat_length is not None:
        ends = broadcast_to(repeats, (length,)).cumsum()
        return x[(*before, (lax.iota(S64, total_repeat_length)[:, None] >= ends).sum(1))]
    if np.ndim(repeats):
        return x[(*before, np.repeat(np.arange(length), repeats))]
    dims = (*x.shape[: axis + 1], operator.index(repeats), *x.shape[axis + 1 :])
    copies = lax.broadcast_in_dim(x, dims, other_axes((axis + 1,), len(dims)))
    return reshaped(copies, replaced(x.shape, axis, length * dims[axis + 1]))


@numpy_level("pad", "x: T, value: T -> y: T", "low: list(int)", "high: list(int)", shape=partial_shapes.pad)
def _pad(x: Value, value: Value, *, low: Ints, high: Ints) -> Value:
    """Padding with a constant, where one width may stand for every axis."""
    edges = zip(for_each_axis(low, shape_of(x)), for_each_axis(high, shape_of(x)))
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
def pad(array: Any, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Value:
    x, widths = operand(array), np.atleast_2d(pad_width)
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
    dims, value, whole = (width, *rows.shape[1:]), 0 if option is None else option, KIND[rows.dtype] in "iu"
    if mode in _PAD_STATISTICS:
        value = getattr(rows[:option], _PAD_STATISTICS[mode])(0)
        value = value.round() if whole else value
    elif mode == "linear_ramp":
        share = like(lax.broadcasted_iota(F64, dims, 0)) / max(width, 1)
        value = value * (1 - share) + share * rows[0]
        value = lax.floor(value) if whole else value
    elif mode != "constant" and one_of(option or "even", ("even", "odd"), "reflect_type") == "odd" and len(rows) > 1:
        skipped, longer = int(mode == "reflect"), rows
        while len(longer) < len(rows) + width:
            longer = concatenate([2 * longer[0] - flip(longer[skipped : len(rows)], 0), longer])
        value = longer[-len(rows) - width : -len(rows)]
    elif mode != "constant":
        value = rows[np.pad(np.arange(len(rows)), (width, 0), cast(Any, mode))[:width]]
    return stretch(convert(value, rows.dtype, rows.weak_type), dims)


__all__ = exports(globals())
