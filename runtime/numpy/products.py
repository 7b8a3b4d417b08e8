"""Dots as BLAS calls on views. An array is copied only if its type or its strides leave no other way."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ...ir.core.graph import Instruction
from ...ir.ops.products import DotAxes, accumulator_type, dot_axes, matmul
from ...ir.ops.reductions import LONGEST_RUN
from ...ir.types.dtypes import F32, F64, KIND, Array, DType, integer_range
from ...ir.types.layout import dense_strides
from ...ir.types.shape import Shape, strides_of
from ..host.blas import serial_blas
from ..host.threads import parallel
from .blocks import Kernel, Slices, even_slices, scratch
from .conversions import converted, converter, copy

_PER_THREAD = 1 << 21  # the fewest multiply-adds that are worth waking a thread for
_MAX_TILES = 64  # of one result
_TILE_EDGE = 256  # rows or columns: a matrix that is already cut is cut no finer
_THIN = 8  # with no more rows or columns than this, a product is bound by memory
_LEAST_FREE = 32  # rows or columns that must be left when others become a batch; or else a copy is made


class _DotAxis(NamedTuple):
    size: int
    at: tuple[int | None, ...]  # which axis it is of the left operand, the right one and the result


class _BlasView(NamedTuple):
    """How one of the three arrays is seen as a stack of matrices."""

    order: tuple[int, ...]
    dims: tuple[int, ...]
    staged: tuple[int, ...] | None  # the axes, major to minor, of the copy that BLAS gets instead

    def view(self, x: Array) -> Array:
        return x.transpose(self.order).reshape(self.dims)

    def buffer_for(self, x: Array) -> Array:
        return x if self.staged is None else scratch(x.shape, x.dtype, self.staged[::-1])


def _axis_groups(shapes: tuple[Shape, ...], left: DotAxes, right: DotAxes) -> list[list[_DotAxis]]:
    """The batch, row, column and contracted axes, without those of size 1."""
    lhs, rhs, _ = shapes
    result = itertools.count()
    groups = (
        [_DotAxis(lhs.dims[a], (a, b, next(result))) for a, b in zip(left.batch, right.batch)],
        [_DotAxis(lhs.dims[a], (a, None, next(result))) for a in left.free],
        [_DotAxis(rhs.dims[b], (None, b, next(result))) for b in right.free],
        [_DotAxis(lhs.dims[a], (a, b, None)) for a, b in zip(left.contracting, right.contracting)],
    )
    return [[axis for axis in group if axis.size != 1] for group in groups]


def _as_matrices(shapes: tuple[Shape, ...], groups: list[list[_DotAxis]], staged: set[int]) -> list[_BlasView] | None:
    """The three arrays as BLAS can take them, if copying those in `staged` is enough.

    Axes read as one where they are `joined`: in each array, a step along the outer passes all of the inner. For
    "abk,kn->abn" in row-major, `a` and `b` join, and it is one product of [ab, k] and [k, n]. If the left operand lies
    as "bak" they do not, so `b` becomes a batch axis, unless that leaves too few rows.
    """
    strides = [strides_of(shape) for shape in shapes]

    def stride(axis: _DotAxis, side: int) -> int:
        return 0 if (at := axis.at[side]) is None else strides[side][at]

    def own(axes: list[_DotAxis], side: int) -> list[int]:
        return [at for axis in axes if (at := axis.at[side]) is not None]

    def completed(order: list[int], side: int) -> tuple[int, ...]:
        return (*(at for at in range(shapes[side].rank) if at not in order), *order)

    def joined(outer: _DotAxis, inner: _DotAxis) -> bool:
        return all(stride(outer, side) == stride(inner, side) * inner.size for side in range(3))

    leaders = sorted(range(3), key=staged.__contains__)

    def major_first(axis: _DotAxis) -> list[int]:
        return [-stride(axis, side) for side in leaders]

    batch, rows, columns, inner = (sorted(group, key=major_first) for group in groups)
    sides = ((rows, inner), (inner, columns), (rows, columns))
    copies: dict[int, tuple[int, ...]] = {}
    for side in staged:  # a copy keeps its source's minor axis minor where it can
        major, minor = sorted(sides[side], key=lambda axes: any(stride(axis, side) == 1 for axis in axes))
        copies[side] = completed(own(batch + major + minor, side), side)
        strides[side] = dense_strides(shapes[side].dims, copies[side][::-1])

    for free in (rows, columns):  # the outer ones, where they do not join up, count as batch axes
        while not all(itertools.starmap(joined, itertools.pairwise(free))):
            batch.append(free.pop(0))
            if math.prod(axis.size for axis in free) < _LEAST_FREE:
                return None
    if not all(itertools.starmap(joined, itertools.pairwise(inner))):
        return None
    views = []
    for side, (first, second) in enumerate(sides):
        if first and second and 1 not in (stride(first[-1], side), stride(second[-1], side)):
            return None
        dims = [1 if axis.at[side] is None else axis.size for axis in batch]
        dims += [math.prod(axis.size for axis in axes) for axes in (first, second)]
        views.append(_BlasView(completed(own(batch + first + second, side), side), tuple(dims), copies.get(side)))
    return views


@functools.lru_cache(maxsize=1024)
def _cheapest_views(shapes: tuple[Shape, ...], left: DotAxes, right: DotAxes) -> list[_BlasView]:
    groups = _axis_groups(shapes, left, right)
    choices = [set(staged) for count in range(4) for staged in itertools.combinations(range(3), count)]
    choices.sort(key=lambda staged: sum(shapes[side].size for side in staged))
    return next(views for staged in choices if (views := _as_matrices(shapes, groups, staged)))


def _is_tiny(work: int, dtype: DType, of_vectors: bool = False) -> bool:
    """Whether OpenBLAS keeps a product of so many multiply-adds on one thread anyway."""
    return work < (1 << 12 if of_vectors or dtype.kind == "c" else 1 << 17)


def _tiles(dims: tuple[int, ...], depth: int) -> list[Slices]:
    """Parts of a stack of results, one for each BLAS call. Each call packs its operands anew, so parts stay large."""
    counts = [1] * len(dims)
    *batch, rows, columns = dims
    work = math.prod(batch) * max(rows, _THIN) * max(columns, _THIN) * depth  # a thin product is bound by memory
    while work >= (total := math.prod(counts)) * _PER_THREAD * (8 if total > 1 else 2):
        sizes = [size // count for size, count in zip(dims, counts)]
        axis = next((axis for axis in range(len(batch)) if sizes[axis] > 1), -2 if sizes[-2] >= sizes[-1] else -1)
        if (axis < 0 and sizes[axis] < (2 * _TILE_EDGE if total > 1 else 16)) or total >= _MAX_TILES:
            break
        counts[axis] *= 2
    return list(itertools.product(*map(even_slices, dims, counts)))


def _stacked_product(views: list[_BlasView], wide: DType, converts: bool) -> Kernel:
    """A kernel that multiplies stacks of matrices. If it `converts`, they may have other types than `wide`."""
    lhs, rhs, out = (view.dims for view in views)
    whole = slice(None)
    if lhs[-1] == 1:
        in_place = np.multiply
    elif lhs[-1] <= LONGEST_RUN:
        in_place = np.matmul
    else:
        in_place = matmul

    def converting(a: Array, b: Array, c: Array) -> None:
        sums = c if c.dtype == wide else np.empty_like(c, wide)
        in_place(converted(a, wide), converted(b, wide), sums)
        if sums is not c:
            converter(wide, c.dtype)(sums, c)

    multiply = converting if converts else in_place
    if _is_tiny(math.prod(out) * lhs[-1], wide, out[-2:] == (1, 1)):
        return multiply

    def batch_of(tile: Slices, dims: tuple[int, ...]) -> Slices:
        return tuple(cut if size > 1 else whole for cut, size in zip(tile[:-2], dims))

    tiles = _tiles(out, lhs[-1])
    lefts: list[Slices] = [(*batch_of(tile, lhs), tile[-2]) for tile in tiles]
    rights: list[Slices] = [(*batch_of(tile, rhs), whole, tile[-1]) for tile in tiles]
    left_is_shared, right_is_shared = (parts.count(parts[0]) > 1 for parts in (lefts, rights))

    def product(a: Array, b: Array, c: Array) -> None:
        a = converted(a, wide) if left_is_shared else a
        b = converted(b, wide) if right_is_shared else b

        def multiply_tile(_: int, i: int) -> None:
            with serial_blas:
                multiply(a[lefts[i]], b[rights[i]], c[tiles[i]])

        parallel(multiply_tile, len(tiles))

    return product


def _sum_type(shapes: tuple[Shape, ...], depth: int) -> DType | None:
    """The type for BLAS. It takes no integers, but floats hold their sums exactly while these are small."""
    wide = accumulator_type(*(shape.dtype for shape in shapes))
    if KIND[wide] in "fc":
        return wide
    if any(KIND[shape.dtype] == "b" for shape in shapes):
        return None
    lhs, rhs, (lowest, highest) = (integer_range(shape.dtype) for shape in shapes)
    bound = depth * max(map(abs, lhs)) * max(map(abs, rhs))
    if bound > min(highest, 2**53) or (lowest == 0 and min(lhs + rhs) < 0):
        return None
    return F32 if bound <= 2**24 else F64


def _plain_product(shapes: tuple[Shape, ...], left: DotAxes, right: DotAxes) -> Kernel | None:
    """NumPy's own function, for a small product that is just what it means."""
    lhs, rhs, out = shapes
    plain = not left.batch and left.contracting == (lhs.rank - 1,) and right.contracting == (0,)
    plain = plain and max(lhs.rank, rhs.rank) == 2 and min(lhs.dims + rhs.dims) > 1  # np.dot skips a scalar zero
    if plain and rhs.dims[0] <= LONGEST_RUN and _is_tiny(out.size * rhs.dims[0], out.dtype):
        return np.ndarray.dot if strides_of(out)[-1] == 1 else np.matmul
    return None


@functools.lru_cache(maxsize=1024)
def _dot(shapes: tuple[Shape, ...], left: DotAxes, right: DotAxes, wide: DType) -> Kernel:
    converts = any(shape.dtype != wide for shape in shapes)
    if not converts and (plain := _plain_product(shapes, left, right)):
        return plain
    lhs, rhs, out = views = _cheapest_views(shapes, left, right)
    product = _stacked_product(views, wide, converts)
    if all(view.staged is None for view in views):
        return lambda a, b, c: product(lhs.view(a), rhs.view(b), out.view(c))

    def read(matrices: _BlasView, x: Array) -> Array:
        if (buffer := matrices.buffer_for(x)) is not x:
            copy(x, buffer)
        return matrices.view(buffer)

    def staged_dot(a: Array, b: Array, c: Array) -> None:
        sums = out.buffer_for(c)
        product(read(lhs, a), read(rhs, b), out.view(sums))
        if sums is not c:
            copy(sums, c)

    return staged_dot


def _describe(instruction: Instruction) -> tuple[tuple[Shape, ...], DotAxes, DotAxes, DType] | None:
    lhs, rhs, _ = shapes = (*(operand.shape for operand in instruction.operands), instruction.shape)
    left, right = dot_axes("lhs", lhs.rank, instruction.attrs), dot_axes("rhs", rhs.rank, instruction.attrs)
    wide = _sum_type(shapes, math.prod(lhs.dims[axis] for axis in left.contracting))
    return (shapes, left, right, wide) if wide is not None and lhs.size and rhs.size else None


def dot_kernel(instruction: Instruction) -> Kernel | None:
    description = _describe(instruction)
    return description and _dot(*description)


def dot_scratch(instruction: Instruction) -> int:
    if not (description := _describe(instruction)):
        return 0
    shapes, left, right, wide = description
    staged = sum(x.nbytes for x, view in zip(shapes, _cheapest_views(shapes, left, right)) if view.staged is not None)
    return staged + sum(x.size * wide.itemsize for x in shapes if x.dtype != wide)
