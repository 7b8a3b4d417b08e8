"""The general matrix product, and one whose right operand is computed as it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.graph import Computation
from ..core.interpreter import evaluate_mapped
from ..core.registry import Attrs, Layouts, define
from ..core.traits import IndexMap, Trait
from ..support.errors import require
from ..types.convert import convert
from ..types.dtypes import F32, KIND, Array, DType, working_type
from ..types.shape import Ints, Shape, array_shape
from .reductions import LONGEST_RUN, running_type
from .rules import require_axes, require_body, require_kind

_FEWEST_LANES = 4  # totals that BLAS keeps for a sum whose elements are adjacent
_BLOCKED_FROM = 33  # rows and columns. OpenBLAS has kernels for smaller products that keep one total for a whole sum.
_BLOCKED_RUN = 1 << 17  # products, which BLAS sums in blocks of some hundreds


class DotAxes(NamedTuple):
    """One operand's axes by role. The result has the batch axes, then the left's free ones, then the right's."""

    batch: Ints
    free: Ints
    contracting: Ints


def dot_axes(side: str, rank: int, attrs: Attrs) -> DotAxes:
    batch = attrs[f"{side}_batch_dims"]
    contracting = attrs[f"{side}_contracting_dims"]
    return DotAxes(batch, tuple(axis for axis in range(rank) if axis not in batch + contracting), contracting)


def accumulator_type(lhs: DType, rhs: DType, result: DType) -> DType:
    """What products are summed in: the widest of the three types, and at least f32 among floats."""
    types = [working_type(dtype) for dtype in (lhs, rhs, result)]
    inexact = [dtype for dtype in types if KIND[dtype] in "fc"]
    return np.result_type(F32, *inexact) if inexact else types[2]


def _longest_run(a: Array, b: Array) -> int:
    """How much of the contraction axis of `a @ b` may be left to BLAS."""
    side = min(a.shape[-2], b.shape[-1])
    if side == 1 and a.strides[-1] == b.strides[-2] == a.itemsize:
        return _FEWEST_LANES * LONGEST_RUN
    return _BLOCKED_RUN if side >= _BLOCKED_FROM else LONGEST_RUN


def is_long_product(a: Array, b: Array) -> bool:
    reduction_size = a.shape[-1]
    return running_type(a.dtype, reduction_size) != a.dtype and reduction_size > _longest_run(a, b)


def matmul(a: Array, b: Array, out: Array | None = None) -> Array:
    """`np.matmul` of stacks of matrices. A long sum is cut into runs, whose results are added in a wider type."""
    if not is_long_product(a, b):
        return np.matmul(a, b, out=out)
    reduction_size = a.shape[-1]
    run = _longest_run(a, b)
    count = reduction_size // run
    whole = count * run
    a_runs = a[..., :whole].reshape(*a.shape[:-1], count, run).swapaxes(-2, -3)
    b_runs = b[..., :whole, :].reshape(*b.shape[:-2], count, run, b.shape[-1])
    total = np.matmul(a_runs, b_runs).sum(-3, running_type(a.dtype, reduction_size))
    if whole < reduction_size:
        total += a[..., whole:] @ b[..., whole:, :]
    if out is None:
        return total.astype(a.dtype)
    out[...] = total
    return out


def _dot_shape(lhs: Shape, rhs: Shape, *, dtype: DType, **attrs: Any) -> Shape:
    for side, shape in (("lhs", lhs), ("rhs", rhs)):
        require_kind(shape, "biufc")
        require_axes(attrs[f"{side}_batch_dims"] + attrs[f"{side}_contracting_dims"], shape, f"the {side} axes")
    require_kind(array_shape(dtype), "biufc")
    left, right = dot_axes("lhs", lhs.rank, attrs), dot_axes("rhs", rhs.rank, attrs)
    for role, ours, theirs in (("batch", left.batch, right.batch), ("contracted", left.contracting, right.contracting)):
        a, b = lhs.with_dims(lhs.dims[axis] for axis in ours), lhs.with_dims(rhs.dims[axis] for axis in theirs)
        require(a.is_compatible_with(b), "the {} sizes {} and {} differ", role, list(a.dims), list(b.dims))
    batch = [rhs.dims[b] if lhs.dims[a] is None else lhs.dims[a] for a, b in zip(left.batch, right.batch)]
    return array_shape(dtype, [*batch, *(lhs.dims[a] for a in left.free), *(rhs.dims[a] for a in right.free)])


def _dot_index_maps(lhs: Shape, rhs: Shape, **attrs: Any) -> list[IndexMap]:
    left, right = dot_axes("lhs", lhs.rank, attrs), dot_axes("rhs", rhs.rank, attrs)
    ours = {axis: at for at, axis in enumerate(left.batch + left.free)}
    theirs = {axis: at for at, axis in enumerate(right.batch)}
    theirs |= {axis: at for at, axis in enumerate(right.free, len(ours))}
    reduction_size = math.prod(lhs.dims[axis] or 0 for axis in left.contracting)
    return [
        IndexMap.following(map(along.get, range(x.rank)), reduction_size, once=False)
        for along, x in ((ours, lhs), (theirs, rhs))
    ]


@define(
    "dot",
    "lhs: L, rhs: R -> y: dtype",
    "dtype: type",
    "lhs_batch_dims: list(int) = []",
    "lhs_contracting_dims: list(int) = []",
    "rhs_batch_dims: list(int) = []",
    "rhs_contracting_dims: list(int) = []",
    shape=_dot_shape,
    layouts=Layouts.MATRIX,
    index_maps=_dot_index_maps,
    traits=[Trait.CONTRACTS],
)
def dot(lhs: Array, rhs: Array, **attrs: Any) -> Array:
    return _multiplied(lhs, rhs, **attrs)


def _multiplied(lhs: Array, rhs: Array, *, dtype: DType, **attrs: Any) -> Array:
    left, right = dot_axes("lhs", lhs.ndim, attrs), dot_axes("rhs", rhs.ndim, attrs)
    wide = accumulator_type(lhs.dtype, rhs.dtype, dtype)

    def matrices(x: np.ndarray, *groups: Ints) -> np.ndarray:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return np.ascontiguousarray(convert(x, wide).transpose(sum(groups, ()))).reshape(sizes)

    a = matrices(lhs, left.batch, left.free, left.contracting)
    b = matrices(rhs, right.batch, right.contracting, right.free)
    dims = [lhs.shape[axis] for axis in left.batch + left.free] + [rhs.shape[axis] for axis in right.free]
    return convert(matmul(a, b).reshape(dims), dtype)


def mapped_operand(parts: Sequence[Shape], region: Computation) -> Shape:
    """The right operand of a `mapped-dot`, which is never stored."""
    return array_shape(region.root.shape.dtype, [max(sizes) for sizes in zip(*(part.dims for part in parts))])


def _mapped_dot_shape(lhs: Shape, *parts: Shape, to_apply: Computation, **attrs: Any) -> Shape:
    require(parts and all(x.is_static and x.size for x in (lhs, *parts)), "it needs parts of known sizes, none empty")
    result = to_apply.root.shape
    require(not result.is_tuple, "the body must give one scalar, not {}", result)
    require_body(to_apply, [part.dtype for part in parts], [result.dtype], "the body")
    rhs = mapped_operand(parts, to_apply)
    for x in (lhs, rhs, *parts):
        require_kind(x, "biuf")
    require_kind(array_shape(attrs["dtype"]), "f")
    for part in parts:
        fits = part.rank == parts[0].rank and all(size in (1, whole) for size, whole in zip(part.dims, rhs.dims))
        require(fits, "the part {} must have the sizes {}, or 1 in their place", part, list(rhs.dims))
    return _dot_shape(lhs, rhs, **attrs)


def _mapped_dot_index_maps(lhs: Shape, *parts: Shape, to_apply: Computation, **attrs: Any) -> list[IndexMap]:
    rhs = mapped_operand(parts, to_apply)
    left, right = _dot_index_maps(lhs, rhs, **attrs)
    repeats = ([size < whole for size, whole in zip(part.dims, rhs.dims)] for part in parts)
    alongs = (tuple(None if is_repeated else at for is_repeated, at in zip(own, right.along)) for own in repeats)
    return [left, *(right._replace(along=along) for along in alongs)]


@define(
    "mapped-dot",
    "lhs: L, parts: Ts -> y: dtype",
    "dtype: type",
    "lhs_batch_dims: list(int) = []",
    "lhs_contracting_dims: list(int) = []",
    "rhs_batch_dims: list(int) = []",
    "rhs_contracting_dims: list(int) = []",
    "to_apply: func",
    shape=_mapped_dot_shape,
    layouts=Layouts.FREE,
    index_maps=_mapped_dot_index_maps,
    traits=[Trait.CONTRACTS],
)
def mapped_dot(lhs: Array, *parts: Array, to_apply: Computation, **attrs: Any) -> Array:
    """A dot whose right operand is a `map` of the parts, each repeated along its axes of size 1.

    Native code makes it of a dot that reads quantized weights, which it then widens as it loads them.
    """
    return _multiplied(lhs, evaluate_mapped(to_apply, parts)[0], **attrs)
