"""Sorting by a comparator, and the k largest or smallest elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import regions
from ..core.graph import Computation
from ..core.interpreter import evaluate_mapped
from ..core.registry import Layouts, define
from ..support.errors import require
from ..types.convert import bits_of, convert, extremes, total_order_key, widen
from ..types.dtypes import BITS, KIND, PRED, S32, U32, U64, Array, DType, unsigned_type
from ..types.shape import Ints, Shape
from ..types.tuples import one_or_tuple
from .reductions import one_or_several
from .rules import common_sizes, ranked, require_axes, require_body, require_kind, same_axes

_SHORT_ROW = 50
_FEW_POSITIONS = 4


def _twice(values: Sequence[Any]) -> list[Any]:
    return [value for value in values for _ in range(2)]


def _sort_shape(*xs: Shape, dimension: int, is_stable: bool, to_apply: Computation) -> Shape:
    sizes = common_sizes(xs)
    require_axes([dimension], sizes, "the dimension")
    require_body(to_apply, _twice([x.dtype for x in xs]), [PRED], "the comparator")
    return one_or_tuple([sizes.with_dtype(x.dtype) for x in xs])


@define(
    "sort",
    "xs: Ts -> y",
    "dimension: int",
    "is_stable: bool = false",
    "to_apply: func",
    shape=_sort_shape,
    layouts=Layouts.ALONG,
    index_maps=same_axes,
    minor_axes=lambda *xs, dimension, **_: [(dimension,)],
)
def sort(*xs: Array, dimension: int, is_stable: bool, to_apply: Computation) -> Any:
    """Reorder all operands alike along one axis. It is stable whether or not that is asked for."""
    if xs[0].shape[dimension] < 2 or not xs[0].size:
        return one_or_several(xs)
    rows = [x.swapaxes(dimension, -1) for x in xs]
    keys = regions.sort_keys(to_apply)
    if keys and len(keys) == len(xs) == 1 and keys[0].operand == 0:
        step = -1 if keys[0].descending else 1
        return _sorted_values(rows[0][..., ::step])[..., ::step].swapaxes(dimension, -1)
    order = _order_by_keys(keys, rows) if keys else None
    if order is None:
        order = _order_by_merging(to_apply, rows)
    return one_or_several([_take(x, order).swapaxes(dimension, -1) for x in rows])


def _partial_sort_shape(*xs: Shape, dimension: int, starts: Ints, limits: Ints, to_apply: Computation) -> Shape:
    whole = _sort_shape(*xs, dimension=dimension, is_stable=True, to_apply=to_apply).leaves()
    dims = list(ranked(whole[0]).dims)
    size = dims[dimension]
    require(0 < len(starts) == len(limits), "starts {} and limits {} must name one or more runs", starts, limits)
    for start, limit in zip(starts, limits):
        require(0 <= start < limit and (size is None or limit <= size), "[{}:{}] is no run of the axis", start, limit)
    dims[dimension] = sum(limits) - sum(starts)
    return one_or_tuple([x.with_dims(dims) for x in whole])


def picks_from_short_rows(length: int, count: int) -> bool:
    """Whether a partial sort that gives `count` elements of each row is best done on many rows side by side."""
    return length <= _SHORT_ROW and count <= min(_FEW_POSITIONS, length // 2)


def _partial_sort_minor_axes(x: Shape, *_: Shape, dimension: int, starts: Ints, limits: Ints, **__: Any) -> list[Ints]:
    if picks_from_short_rows(x.dims[dimension], sum(limits) - sum(starts)):
        return [tuple(axis for axis in reversed(range(x.rank)) if axis != dimension)]
    return [(dimension,)]


@define(
    "partial-sort",
    "xs: Ts -> y",
    "dimension: int",
    "starts: list(int)",
    "limits: list(int)",
    "to_apply: func",
    shape=_partial_sort_shape,
    layouts=Layouts.ALONG,
    index_maps=same_axes,
    minor_axes=_partial_sort_minor_axes,
)
def partial_sort(*xs: Array, dimension: int, starts: Ints, limits: Ints, to_apply: Computation) -> Any:
    """Some runs of what `sort` gives, one after another. Native code makes it of a sort that is read only there."""
    assert sort.kernel
    whole = sort.kernel(*xs, dimension=dimension, is_stable=True, to_apply=to_apply)
    positions = np.concatenate([np.arange(start, limit) for start, limit in zip(starts, limits)])
    return one_or_several([x.take(positions, dimension) for x in (whole if len(xs) > 1 else [whole])])


def _take(rows: Array, order: Array) -> Array:
    """`np.take_along_axis` on the last axis, which is several times slower."""
    starts = np.arange(0, rows.size, rows.shape[-1]).reshape(*rows.shape[:-1], 1)
    return rows.ravel().take(order + starts)


def _sorted_values(rows: Array) -> Array:
    """A stable sort by NumPy's unstable one. Only zeros and NaNs tie and still differ: those are put back in order."""
    wide = widen(rows)
    ordered = np.array(wide, order="C")
    ordered.sort()
    result = ordered.astype(rows.dtype, copy=False)
    if KIND[rows.dtype] == "f":
        if (zeros := wide == 0).any():
            result[ordered == 0] = rows[zeros]
        if np.isnan(ordered[..., -1]).any():
            result[np.isnan(ordered)] = rows[np.isnan(wide)]
    return result


def _ranks(x: Array) -> Array:
    """Unsigned integers in the same order; for floats, the total order."""
    if KIND[x.dtype] == "f":
        return total_order_key(x)
    bits = bits_of(widen(x))
    return bits ^ bits.dtype.type(1 << (8 * x.itemsize - 1)) if KIND[x.dtype] == "i" else bits


def _with_positions(ranks: Array) -> Array:
    """Ranks of up to 32 bits above their positions. No two are equal, so NumPy's quick sort serves as a stable one."""
    packed = np.left_shift(ranks, 32, dtype=U64, order="C")
    packed |= np.arange(ranks.shape[-1], dtype=U64)
    return packed


def _stable_order(ranks: Array) -> Array:
    if ranks.dtype != U32 or ranks.shape[-1] > 2**32:
        return np.argsort(ranks, kind="stable")
    packed = _with_positions(ranks)
    packed.sort()
    packed &= 2**32 - 1
    return packed.view(np.int64)


def _order_by_keys(keys: Sequence[regions.SortKey], rows: Sequence[Array]) -> Array | None:
    order = None
    for key in reversed(keys):
        (values,) = evaluate_mapped(key.function, _twice(rows))
        if KIND[values.dtype] == "f" and not key.total_order:
            values = widen(values) + 0  # makes one zero of two
            if np.isnan(values).any():
                return None
        ranks = ~_ranks(values) if key.descending else _ranks(values)
        order = _stable_order(ranks) if order is None else _take(order, _stable_order(_take(ranks, order)))
    return order


def _order_by_merging(comparator: Computation, rows: Sequence[Array]) -> Array:
    """A merge sort of all rows at once. Each element of a right run finds its place in the left by binary search."""
    size = rows[0].shape[-1]
    flat = [x.ravel() for x in rows]
    order = np.arange(rows[0].size).reshape(-1, size)
    for level in range((size - 1).bit_length()):
        width = 1 << level
        right = np.flatnonzero(np.arange(size) & width)
        left_start = right & -2 * width
        moving = order[:, right]
        values = [x[moving] for x in flat]
        passed = np.broadcast_to(left_start, moving.shape)
        for step in [*(width >> shift for shift in range(1, level + 1)), 1]:
            probe = _take(order, passed + (step - 1))
            (less,) = evaluate_mapped(comparator, [y for x, value in zip(flat, values) for y in (value, x[probe])])
            passed = passed + step * ~less
        # The running maximum changes nothing for a true order, and keeps the places distinct for any other.
        places = np.maximum.accumulate(passed, axis=1) + (right - left_start - width)
        taken = np.zeros(order.shape, bool)
        np.put_along_axis(taken, places, True, axis=1)
        staying = np.delete(order, right, axis=1)
        order[taken] = moving.ravel()
        order[~taken] = staying.ravel()
    return (order % size).reshape(rows[0].shape)


def _topk_shape(x: Shape, *, k: int, largest: bool) -> Shape:
    require_kind(ranked(x).with_rank_at_least(1), "biuf")
    size = x.dims[-1]
    require(k >= 0 and (size is None or k <= size), "k = {} must lie between 0 and the last size", k)
    require(size is None or size <= 2**31, "the last axis is too long for s32 indices")
    values = x.with_dims((*x.dims[:-1], k))
    return Shape.tuple_of([values, values.with_dtype(S32)])


@define(
    "topk",
    "x: T -> y",
    "k: int",
    "largest: bool = true",
    shape=_topk_shape,
    layouts=Layouts.ALONG,
    index_maps=same_axes,
    minor_axes=lambda x, **_: [(x.rank - 1,)],
)
def topk(x: Array, *, k: int, largest: bool) -> tuple[Array, Array]:
    """The values and s32 indices of the best k on the last axis, in the total order. Ties go to the lower index."""
    if not x.size or not k:
        return x[..., :k], np.empty((*x.shape[:-1], k), S32)
    ranks = ~_ranks(x) if largest else _ranks(x)
    if x.itemsize == 8:
        order = _stable_order(ranks)[..., :k]
    else:
        packed = _with_positions(ranks)
        packed.partition(k - 1)
        order = (np.sort(packed[..., :k]) & (2**32 - 1)).view(np.int64)
    return np.take_along_axis(x, order, -1), order.astype(S32)


def last_in_order(key: regions.SortKey, dtype: DType) -> Any:
    """Of an operand that is sorted as np.sort does, or in reverse."""
    return math.nan if KIND[dtype] == "f" and not key.descending else extremes(dtype)[not key.descending]


def worst_for_topk(dtype: DType, largest: bool) -> np.ndarray | None:
    """In the total order, that is a NaN with all its other bits set. None for the narrowest floats."""
    if KIND[dtype] != "f":
        return convert(extremes(dtype)[not largest], dtype)
    bits = 2 ** (BITS[dtype] - (not largest)) - 1
    return np.array(bits, unsigned_type(dtype)).view(dtype) if BITS[dtype] >= 16 else None
