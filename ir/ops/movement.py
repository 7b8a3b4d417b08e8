"""Ops that make arrays or move their elements, and compute nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.registry import Layouts, define
from ..core.traits import SCALAR, IndexMap, Trait, Updates
from ..support.errors import BadValue, require
from ..types import convert as conversions
from ..types.convert import bits_of
from ..types.dtypes import BITS, KIND, U8, Array, DType, unsigned_type
from ..types.layout import Layout, dense_strides, flatten, inverse, unflatten
from ..types.shape import Ints, Shape, array_shape
from ..types.sizes import larger
from ..values.literal import Literal, values_of
from .rules import ranked, require_axes, require_inside, require_kind, same_positions, static

_VIEW = (Trait.VIEW, Trait.MOVES)


@define(
    "constant",
    "-> y",
    "value: tensor",
    shape=lambda *, value: value.shape,
    layouts=Layouts.FREE,
    index_maps=same_positions,
    traits=[*_VIEW, Trait.NAMES_MEMORY],
)
def constant(*, value: Literal) -> Array:
    return values_of(value)


@define(
    "elided-constant",
    "-> y: dtype",
    "dtype: type",
    "dims: list(int)",
    shape=lambda *, dtype, dims: array_shape(dtype, dims),
    layouts=Layouts.FREE,
    stateful=True,  # so that no pass folds it, or takes two of them for one
)
def elided_constant(*, dtype: DType, dims: Ints) -> Array:
    """A constant that a dump printed as `{...}`. It can be studied, and cannot run."""
    raise BadValue(
        f"this {array_shape(dtype, dims)} constant was printed as {{...}}, so the module cannot run: dump it with "
        "XLA_FLAGS=--xla_dump_large_constants=true, or print it with HloPrintOptions.print_large_constants"
    )


def _iota_shape(*, dtype: DType, dims: Ints, iota_dimension: int) -> Shape:
    shape = array_shape(dtype, dims)
    require_kind(shape, "biufc")
    require_axes([iota_dimension], shape, "iota_dimension")
    return shape


@define(
    "iota",
    "-> y: dtype",
    "dtype: type",
    "dims: list(int)",
    "iota_dimension: int",
    shape=_iota_shape,
    layouts=Layouts.FREE,
    index_maps=same_positions,
    traits=[Trait.VIEW],
)
def iota(*, dtype: DType, dims: Ints, iota_dimension: int) -> Array:
    counts = conversions.convert(np.arange(dims[iota_dimension] if math.prod(dims) else 0), dtype)
    if not counts.size:
        return np.zeros(dims, dtype)
    return np.broadcast_to(counts.reshape(-1, *[1] * (len(dims) - iota_dimension - 1)), dims)


def _broadcast_shape(x: Shape, *, dims: Ints, dimensions: Ints) -> Shape:
    result = x.with_dims(dims)
    require_axes(dimensions, result, "dimensions")
    for size, axis in zip(x.with_rank(len(dimensions)).dims, dimensions):
        require(size in (None, 1, dims[axis]), "size {} cannot broadcast to {}", size, dims[axis])
    return result


def _broadcast_index_maps(x: Shape, *, dims: Ints, dimensions: Ints) -> list[IndexMap]:
    along = (axis if size == dims[axis] else None for size, axis in zip(x.dims, dimensions))
    return [IndexMap.following(along, once=x.size is not None and math.prod(dims) <= x.size)]


@define(
    "broadcast",
    "x: T -> y: T",
    "dims: list(int)",
    "dimensions: list(int)",
    shape=_broadcast_shape,
    layouts=Layouts.NEAR,
    index_maps=_broadcast_index_maps,
    traits=[*_VIEW, Trait.REARRANGES],
)
def broadcast(x: Array, *, dims: Ints, dimensions: Ints) -> Array:
    """Operand axis i becomes axis `dimensions[i]`, and stretches if its size is 1."""
    new = [axis for axis in range(len(dims)) if axis not in dimensions]
    return np.broadcast_to(np.expand_dims(x.transpose(inverse(dimensions)), new), dims)


def _reshape_shape(x: Shape, *, dims: Ints) -> Shape:
    result = x.with_dims(dims)
    require(x.size in (None, result.size), "{} elements cannot fill {}", x.size, result)
    return result


@define(
    "reshape",
    "x: T -> y: T",
    "dims: list(int)",
    shape=_reshape_shape,
    layouts=Layouts.BITCAST,
    traits=[Trait.REARRANGES],
)
def reshape(x: Array, *, dims: Ints) -> Array:
    return x.reshape(dims)


def _transpose_shape(x: Shape, *, dimensions: Ints) -> Shape:
    x = x.with_rank(len(dimensions))
    require_axes(dimensions, x, "the permutation")
    return Shape(x.dtype, [x.dims[a] for a in dimensions], None, tuple(x.bounds[a] for a in dimensions))


@define(
    "transpose",
    "x: T -> y: T",
    "dimensions: list(int)",
    shape=_transpose_shape,
    layouts=Layouts.BITCAST,
    index_maps=lambda x, *, dimensions: [IndexMap.following(inverse(dimensions))],
    traits=[*_VIEW, Trait.REARRANGES],
)
def transpose(x: Array, *, dimensions: Ints) -> Array:
    return x.transpose(dimensions)


def _bitcast_shape(x: Shape, *, dtype: DType, dims: Ints, operand_order: Ints, order: Ints) -> Shape:
    result = Shape(dtype, dims, order)
    static(x).with_layout(operand_order)
    require(x.dtype == dtype or {KIND[x.dtype], KIND[dtype]} <= set("iufc"), "it cannot make {}", result)
    require(x.dtype == dtype or min(BITS[x.dtype], BITS[dtype]) >= 8, "it cannot change a type of part of a byte")
    require(x.nbytes == result.nbytes, "{} bytes cannot fill {}", x.nbytes, result)
    return result


def _bitcast_index_maps(x: Shape, *, dtype: DType, dims: Ints, operand_order: Ints, order: Ints) -> list[IndexMap]:
    """An axis lives on where one of the result has its size and its stride."""
    targets = {key: axis for axis, key in enumerate(zip(dims, dense_strides(dims, order))) if key[0] != 1}
    keys = zip(x.dims, dense_strides(x.dims, operand_order))
    return [IndexMap.following(targets.get(key) if dtype == x.dtype else None for key in keys)]


@define(
    "bitcast",
    "x: T -> y: dtype",
    "dtype: type",
    "dims: list(int)",
    "operand_order: list(int)",
    "order: list(int)",
    shape=_bitcast_shape,
    layouts=Layouts.DECLARED,
    index_maps=_bitcast_index_maps,
    traits=_VIEW,
)
def bitcast(x: Array, *, dtype: DType, dims: Ints, operand_order: Ints, order: Ints) -> Array:
    """The same bytes under another shape. The two orders are the layouts that text shows on its operand and result."""
    return unflatten(flatten(x, operand_order).view(dtype), dims, order)


def _bitcast_convert_shape(x: Shape, *, dtype: DType) -> Shape:
    require_kind(x, "biufc")
    kinds = {KIND[x.dtype], KIND[dtype]}
    old = BITS[x.dtype]
    new = BITS[dtype]
    require(x.dtype == dtype or kinds <= set("iuf") or kinds == {"c"}, "it cannot make {}", Shape(dtype))
    require(max(old, new) % min(old, new) == 0, "{} bits do not regroup into {}", old, new)
    if old == new or x.dims is None:
        return x.with_dtype(dtype)
    if old > new:
        return array_shape(dtype, (*x.dims, old // new))
    require(x.rank and x.dims[-1] in (None, new // old), "its last axis must have size {}", new // old)
    return array_shape(dtype, x.dims[:-1])


def _bitcast_convert_index_maps(x: Shape, *, dtype: DType) -> list[IndexMap]:
    return [IndexMap.following((*range(x.rank - 1), None) if BITS[dtype] > BITS[x.dtype] else range(x.rank))]


@define(
    "bitcast-convert",
    "x: T -> y: dtype",
    "dtype: type",
    shape=_bitcast_convert_shape,
    layouts=Layouts.ALONG,
    index_maps=_bitcast_convert_index_maps,
    traits=[Trait.MOVES],
)
def bitcast_convert(x: Array, *, dtype: DType) -> Array:
    """Each element's bits as another type. Between widths, a last axis holds the parts, the lowest bits first."""
    old, new = BITS[x.dtype], BITS[dtype]
    if old == new:
        return (bits_of(x) if old < 8 else x).view(dtype)
    if min(old, new) >= 8:
        regrouped = np.ascontiguousarray(x[..., None] if old > new else x).view(dtype)
        return regrouped if old > new else regrouped[..., 0]
    wide = unsigned_type(x.dtype if old > new else dtype)
    shifts = np.arange(0, max(old, new), min(old, new), dtype=wide)
    if old > new:
        return ((bits_of(x)[..., None] >> shifts) & ((1 << new) - 1)).astype(U8).view(dtype)
    return np.asarray(np.bitwise_or.reduce(bits_of(x).astype(wide) << shifts, axis=-1)).view(dtype)


@define(
    "copy",
    "x: T -> y: T",
    shape=lambda x: x,
    layouts=Layouts.FREE,
    index_maps=same_positions,
    traits=[Trait.MOVES, Trait.REARRANGES],
)
def copy(x: Array) -> Array:
    """The same values in another buffer: the only op that changes a layout."""
    return x


@define(
    "layout-constraint",
    "x: T -> y: T",
    "order: list(int)",
    target="LayoutConstraint",
    layouts=Layouts.DECLARED,
    shape=lambda x, *, order: (x.with_rank(len(order)) if x.dims is None else x).with_layout(Layout(order)),
)
def layout_constraint(x: Array, *, order: Ints) -> Array:
    """The same value, pinned to a minor-to-major order."""
    return x


def _slice_shape(x: Shape, *, starts: Ints, limits: Ints, strides: Ints) -> Shape:
    require(len(starts) == len(limits) == len(strides), "starts, limits and strides differ in length")
    for size, start, limit, stride in zip(x.with_rank(len(starts)).dims, starts, limits, strides):
        valid = 0 <= start <= limit and (size is None or limit <= size) and stride > 0
        require(valid, "[{}:{}:{}] is no slice of an axis of size {}", start, limit, stride, size)
    return x.with_dims((limit - start + stride - 1) // stride for start, limit, stride in zip(starts, limits, strides))


@define(
    "slice",
    "x: T -> y: T",
    "starts: list(int)",
    "limits: list(int)",
    "strides: list(int)",
    shape=_slice_shape,
    layouts=Layouts.ALONG,
    index_maps=lambda x, *, starts, limits, strides: [IndexMap.shifting(starts, strides)],
    traits=[*_VIEW, Trait.REARRANGES],
)
def slice_(x: Array, *, starts: Ints, limits: Ints, strides: Ints) -> Array:
    return x[(*map(slice, starts, limits, strides), ...)]


def _require_window(x: Shape, sizes: Sequence[int | None], starts: Sequence[Shape]) -> None:
    require(len(starts) == len(sizes) == ranked(x).rank, "it needs one start and one size for each axis")
    for start in starts:
        require_kind(start.with_rank(0), "iu")
    require_inside(x, sizes)


def clamped_window(dims: Ints, sizes: Ints, starts: Sequence[Any]) -> tuple[Any, ...]:
    """The index of a window, moved back to where it fits."""
    corners = (min(max(int(start), 0), whole - size) for start, whole, size in zip(starts, dims, sizes))
    return (*(slice(corner, corner + size) for corner, size in zip(corners, sizes)), ...)


def _dynamic_slice_shape(x: Shape, *starts: Shape, dynamic_slice_sizes: Ints) -> Shape:
    _require_window(x, dynamic_slice_sizes, starts)
    return x.with_dims(dynamic_slice_sizes)


@define(
    "dynamic-slice",
    "x: T, starts: N * I -> y: T",
    "I: type = DT_INT32",  # a scalar has no starts to infer it from
    "dynamic_slice_sizes: list(int)",
    shape=_dynamic_slice_shape,
    layouts=Layouts.ALONG,
    index_maps=lambda x, *starts, **_: [IndexMap.shifting([None] * x.rank), *[SCALAR] * len(starts)],
    traits=[*_VIEW, Trait.INDEXES],
)
def dynamic_slice(x: Array, *starts: Array, dynamic_slice_sizes: Ints) -> Array:
    return x[clamped_window(x.shape, dynamic_slice_sizes, starts)]


def _dynamic_update_slice_shape(x: Shape, update: Shape, *starts: Shape) -> Shape:
    _require_window(x, ranked(update).dims, starts)
    return x


def _update_index_maps(x: Shape, update: Shape, *starts: Shape) -> list[IndexMap]:
    return [IndexMap.following(range(x.rank)), IndexMap.shifting([None] * update.rank), *[SCALAR] * len(starts)]


@define(
    "dynamic-update-slice",
    "x: T, update: T, starts: N * I -> y: T",
    "I: type = DT_INT32",  # a scalar has no starts to infer it from
    shape=_dynamic_update_slice_shape,
    layouts=Layouts.ALONG,
    index_maps=_update_index_maps,
    traits=[Trait.INDEXES],
    updates=Updates(slot=1, reads_old=False),
)
def dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[clamped_window(x.shape, update.shape, starts)] = update
    return result


def _concatenate_shape(*parts: Shape, dimension: int) -> Shape:
    require(parts, "it needs an operand")
    rest = parts[0].with_dims(None)
    sizes = []
    for part in parts:
        require_axes([dimension], part, "the dimension")
        rest = rest.merge(part.with_dims(None if axis == dimension else n for axis, n in enumerate(part.dims)))
        sizes.append(part.dims[dimension])
    total = None if None in sizes else sum(sizes)
    return rest.with_dims(total if axis == dimension else size for axis, size in enumerate(rest.dims))


def _concatenate_index_maps(*parts: Shape, dimension: int) -> list[IndexMap]:
    """Each part is read where its position is in bounds."""
    offsets = itertools.accumulate((part.dims[dimension] or 0 for part in parts), initial=0)
    axes = range(parts[0].rank)
    return [IndexMap.shifting(-offset * (axis == dimension) for axis in axes) for _, offset in zip(parts, offsets)]


@define(
    "concatenate",
    "parts: N * T -> y: T",
    "dimension: int",
    shape=_concatenate_shape,
    layouts=Layouts.ALONG,
    index_maps=_concatenate_index_maps,
    traits=[Trait.MOVES],
)
def concatenate(*parts: Array, dimension: int) -> Array:
    return np.concatenate(parts, dimension)


def padded_size(size: int, low: int, high: int, interior: int) -> int:
    return low + high + size + (interior and larger(size - 1, 0) * interior)


def _pad_shape(x: Shape, value: Shape, *, low: Ints, high: Ints, interior: Ints) -> Shape:
    value.with_rank(0)
    require(len(low) == len(high) == len(interior), "low, high and interior differ in length")
    require(min(interior, default=0) >= 0, "the interior padding {} is negative", list(interior))
    require(all(-(2**48) < amount < 2**48 for amount in low + high + interior), "the padding is too large")
    edges = zip(x.with_rank(len(low)).dims, low, high, interior)
    return x.with_dims(None if size is None else padded_size(size, *amounts) for size, *amounts in edges)


def pad_slices(dims: Ints, low: Ints, high: Ints, interior: Ints) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Which elements survive negative padding, and where in the result they go."""
    kept = []
    placed = []
    for size, before, after, gap in zip(dims, low, high, interior):
        step = gap + 1
        first = min(size, max(0, -(before // step)))
        count = max(0, size - max(0, -(after // step)) - first)
        start = max(before + first * step, 0)
        kept.append(slice(first, first + count))
        placed.append(slice(start, start + (count - 1) * step + 1, step) if count else slice(0, 0))
    return tuple(kept), tuple(placed)


def _pad_index_maps(x: Shape, value: Shape, *, low: Ints, high: Ints, interior: Ints) -> list[IndexMap]:
    starts = (None if gap else -before for before, gap in zip(low, interior))
    return [IndexMap.shifting(starts, (None if gap else 1 for gap in interior)), SCALAR]


@define(
    "pad",
    "x: T, value: T -> y: T",
    "low: list(int)",
    "high: list(int)",
    "interior: list(int)",
    shape=_pad_shape,
    layouts=Layouts.ALONG,
    index_maps=_pad_index_maps,
    traits=[Trait.MOVES],
)
def pad(x: Array, value: Array, *, low: Ints, high: Ints, interior: Ints) -> Array:
    result = np.full(tuple(map(padded_size, x.shape, low, high, interior)), value, x.dtype)
    kept, placed = pad_slices(x.shape, low, high, interior)
    result[(*placed, ...)] = x[(*kept, ...)]
    return result


def _reverse_shape(x: Shape, *, dimensions: Ints) -> Shape:
    require_axes(dimensions, x, "dimensions")
    return x


def _reverse_index_maps(x: Shape, *, dimensions: Ints) -> list[IndexMap]:
    starts = ((size and size - 1) if axis in dimensions else 0 for axis, size in enumerate(x.dims))
    return [IndexMap.shifting(starts, (-1 if axis in dimensions else 1 for axis in range(x.rank)))]


@define(
    "reverse",
    "x: T -> y: T",
    "dimensions: list(int)",
    shape=_reverse_shape,
    layouts=Layouts.ALONG,
    index_maps=_reverse_index_maps,
    traits=[*_VIEW, Trait.REARRANGES],
)
def reverse(x: Array, *, dimensions: Ints) -> Array:
    return np.flip(x, dimensions) if dimensions else x
