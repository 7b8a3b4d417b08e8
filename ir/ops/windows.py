"""Sliding windows, and the ops that reduce over them or pick from them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import regions
from ..core.graph import Computation
from ..core.interpreter import evaluate_mapped
from ..core.registry import Attrs, Layouts, apply, define
from ..core.traits import SCALAR, IndexMap, Trait
from ..support.errors import require
from ..types.convert import convert, extremes, widen
from ..types.dtypes import PRED, Array
from ..types.shape import Ints, Shape, array_shape
from ..types.sizes import larger
from ..types.tuples import one_or_tuple
from ..values.memory import require_fits
from .indexing import apply_updates, strided
from .movement import pad
from .reductions import (
    SHORT_RUN,
    Combiner,
    combiner,
    fold,
    halves,
    one_or_several,
    reduced_input,
    running_type,
    ufunc_of,
    with_zero_signs,
)
from .rules import require_body, same_axes

_FIELDS = ("window_size", "window_stride", "pad_low", "pad_high", "lhs_dilate", "rhs_dilate")
WINDOW_ATTRS = tuple(f"{name}: list(int)" for name in _FIELDS)


class WindowAxis(NamedTuple):
    """How windows slide along one axis. The operand is dilated, then padded."""

    size: int
    stride: int
    low: int
    high: int
    lhs_dilate: int = 1
    rhs_dilate: int = 1

    @property
    def span(self) -> int:
        return larger((self.size - 1) * self.rhs_dilate + 1, 0)

    def padded(self, size: int) -> int:
        return self.low + larger((size - 1) * self.lhs_dilate + 1, 0) + self.high

    def positions(self, size: int) -> int:
        """How many windows fit."""
        padded = self.padded(size)
        return (padded - self.span) // self.stride + 1 if padded >= larger(self.span, 1) else 0


def window_axes(attrs: Attrs) -> list[WindowAxis]:
    return [WindowAxis(*fields) for fields in zip(*(attrs[name] for name in _FIELDS if name in attrs))]


def window_counts(dims: Sequence[int | None], attrs: Attrs) -> list[int | None]:
    """Check a window against these sizes, and count its positions on each axis."""
    for name in _FIELDS:
        values = attrs.get(name, (1,) * len(dims))
        require(len(values) == len(dims), "{} {} must have {} entries", name, list(values), len(dims))
        require("pad" in name or all(n > 0 for n in values), "{} {} must be positive", name, list(values))
        require(all(-(2**48) < n < 2**48 for n in values), "{} {} is too large", name, list(values))
    for size, axis in zip(dims, window_axes(attrs)):
        require(axis.span < 2**60 and axis.padded(size or 0) < 2**60, "the dilation is too large")
    return [None if size is None else axis.positions(size) for size, axis in zip(dims, window_axes(attrs))]


def padded(x: Array, fill: Any, window: Sequence[WindowAxis]) -> Array:
    if all((axis.low, axis.high, axis.lhs_dilate) == (0, 0, 1) for axis in window):
        return x
    require_fits(x.itemsize * math.prod(map(WindowAxis.padded, window, x.shape)), "the padded operand")
    low, high, interior = zip(*((axis.low, axis.high, axis.lhs_dilate - 1) for axis in window))
    return apply(pad, [x, fill], {"low": low, "high": high, "interior": interior})


def windows_of(x: Array, window: Sequence[WindowAxis]) -> Array:
    """A view of a padded array. Its first axes run inside a window, and its last ones from window to window."""
    counts = [(size - axis.span) // axis.stride + 1 for size, axis in zip(x.shape, window)]
    inside = [step * axis.rhs_dilate * (axis.size > 1) for step, axis in zip(x.strides, window)]
    across = [step * axis.stride * (count > 1) for step, axis, count in zip(x.strides, window, counts)]
    return strided(x, [*(axis.size for axis in window), *counts], inside + across)


def _reduce_window_shape(*operands: Shape, to_apply: Computation, **window: Ints) -> Shape:
    x, types = reduced_input(operands, to_apply)
    dims = window_counts(x.with_rank(len(window["window_size"])).dims, window)
    return one_or_tuple([array_shape(dtype, dims) for dtype in types])


def _reduce_window_index_maps(*operands: Shape, window_size: Ints, window_stride: Ints, **_: Any) -> list[IndexMap]:
    apart = all(size <= stride for size, stride in zip(window_size, window_stride))
    sliding = IndexMap.shifting([None] * len(window_size), window_stride)
    count = len(operands) // 2
    return [sliding._replace(reduction_size=math.prod(window_size), once=apart)] * count + [SCALAR] * count


@define(
    "reduce-window",
    "xs: Ts, inits: Us -> y",
    *WINDOW_ATTRS,
    "to_apply: func",
    shape=_reduce_window_shape,
    layouts=Layouts.ALONG,
    index_maps=_reduce_window_index_maps,
    traits=[Trait.REDUCES],
)
def reduce_window(*operands: Array, to_apply: Computation, **attrs: Ints) -> Any:
    """Combine the initial values, once and first, with each window's elements. As in XLA, padding is skipped."""
    xs, inits = halves(operands)
    window = window_axes(attrs)
    dims = tuple(map(WindowAxis.positions, window, xs[0].shape))
    if 0 in dims or not xs[0].size:
        return one_or_several([np.broadcast_to(init, dims) for init in inits])
    if ufunc := ufunc_of(to_apply):
        prefixes = regions.cumulative(xs[0].shape, attrs)
        run = functools.partial(_accumulate, *prefixes) if prefixes else functools.partial(_pool, window)
        return convert(with_zero_signs(run, ufunc, widen(xs[0]), widen(inits[0])), xs[0].dtype)
    combine = combiner(to_apply)
    xs = [padded(x, init, window) for x, init in zip(xs, inits)]
    if xs[0] is not operands[0]:
        combine = functools.partial(_skipping_padding, combine)
        xs = [*xs, padded(np.ones(operands[0].shape, PRED), False, window)]
        inits = [*inits, np.array(True)]
    if (count := math.prod(attrs["window_size"])) <= SHORT_RUN:
        results = fold(combine, [windows_of(x, window).reshape(count, *dims) for x in xs], inits)
    else:
        results = combine(inits, _slide(combine, xs, window))
    return one_or_several(results[: len(operands) // 2])


def _accumulate(axis: int, backwards: bool, ufunc: np.ufunc, x: Array, init: Array) -> Array:
    flips = (axis,) if backwards else ()
    totals = np.flip(x, flips)
    if ufunc is np.add and (dtype := running_type(x.dtype, x.shape[axis])) != x.dtype:
        totals = totals.astype(dtype)
        result = ufunc.accumulate(totals, axis, out=totals)
    else:
        result = ufunc.accumulate(totals, axis, x.dtype)
    return np.flip(ufunc(init, result, out=result), flips)


def _pool(window: Sequence[WindowAxis], ufunc: np.ufunc, x: Array, init: Array) -> Array:
    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [ufunc(left[0], right[0])]

    if x.dtype.kind == "c" and ufunc is np.multiply:  # 1 is no identity for an infinite complex number
        real = padded(np.ones(x.shape, PRED), False, window)
        skipping = functools.partial(_skipping_padding, combine)
        return skipping([init, np.array(True)], _slide(skipping, [padded(x, 1, window), real], window))[0]
    return ufunc(init, _slide(combine, [padded(x, _identity(ufunc, x.dtype), window)], window)[0])


def _identity(ufunc: np.ufunc, dtype: np.dtype) -> Any:
    if ufunc in (np.maximum, np.minimum):
        return extremes(dtype)[ufunc is np.minimum]
    return -np.zeros((), dtype) if ufunc is np.add and dtype != PRED else np.array(ufunc.identity).astype(dtype)


def _skipping_padding(combine: Combiner, left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    """`combine`, for operands that end with a mask of which elements are real."""
    *firsts, has_first = left
    *seconds, has_second = right
    merged = zip(combine(firsts, seconds), firsts, seconds)
    return [*(np.where(has_first, np.where(has_second, ab, a), b) for ab, a, b in merged), has_first | has_second]


def _slide(combine: Combiner, xs: Sequence[Array], window: Sequence[WindowAxis]) -> Sequence[Array]:
    """Reduce the windows of padded arrays an axis at a time. Starting from the last keeps the index order."""
    for number, axis in reversed(list(enumerate(window))):
        if (axis.size, axis.stride) != (1, 1):
            xs = [x.swapaxes(0, number) for x in _slide_first(combine, [x.swapaxes(0, number) for x in xs], axis)]
    return xs


def _slide_first(combine: Combiner, xs: Sequence[Array], axis: WindowAxis) -> Sequence[Array]:
    room = len(xs[0]) - axis.span + 1
    if axis.size * len(range(0, room, axis.stride)) <= SHORT_RUN * len(xs[0]):
        rest = [WindowAxis(1, 1, 0, 0)] * (xs[0].ndim - 1)
        return fold(combine, [windows_of(x, [axis, *rest])[(slice(None), *[0] * len(rest))] for x in xs])
    # Long windows that overlap are put together from runs of 1, 2, 4, ... elements, which all of them share.
    parts = []
    start = 0
    for bit in range(axis.size.bit_length()):
        step = axis.rhs_dilate << bit
        if axis.size >> bit & 1:
            parts.append([x[start : start + room : axis.stride] for x in xs])
            start += step
        if axis.size >> bit > 1:
            xs = combine([x[:-step] for x in xs], [x[step:] for x in xs])
    return functools.reduce(combine, parts)


def _select_and_scatter_shape(
    x: Shape, source: Shape, init: Shape, *, select: Computation, scatter: Computation, **window: Ints
) -> Shape:
    reduced_input([x, init], scatter)
    require_body(select, [x.dtype] * 2, [PRED], "the selection")
    x = x.with_rank(len(window["window_size"]))
    wanted = x.with_dims(window_counts(x.dims, window))
    require(source.is_compatible_with(wanted), "the source must be {}, one element for each window", wanted)
    return x


@define(
    "select-and-scatter",
    "x: T, source: T, init: T -> y: T",
    *WINDOW_ATTRS[:4],
    "select: func",
    "scatter: func",
    shape=_select_and_scatter_shape,
    layouts=Layouts.ALONG,
    index_maps=same_axes,
)
def select_and_scatter(
    x: Array, source: Array, init: Array, *, select: Computation, scatter: Computation, **attrs: Ints
) -> Array:
    """Each window keeps its pick while `select(pick, next)` holds, skipping padding, and sends it a source element."""
    window = window_axes(attrs)
    result = np.broadcast_to(init, x.shape)
    if not source.size or not x.size:
        return result
    values = windows_of(padded(x, init, window), window)
    places = windows_of(padded(np.arange(x.size).reshape(x.shape), -1, window), window)
    offsets = ((*offset, ...) for offset in np.ndindex(attrs["window_size"]))
    first = next(offsets)
    value = values[first]
    place = places[first]
    for offset in offsets:
        (keeps,) = evaluate_mapped(select, [value, values[offset]])
        keeps = (keeps & (place >= 0)) | (places[offset] < 0)
        value, place = np.where(keeps, value, values[offset]), np.where(keeps, place, places[offset])
    return apply_updates(scatter, [result], place[place >= 0], [source[place >= 0]])[0]
