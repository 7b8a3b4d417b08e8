"""The general convolution: strided, padded, dilated and grouped."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.registry import Layouts, define
from ..core.traits import IndexMap, Trait
from ..support.errors import require
from ..types.convert import convert
from ..types.dtypes import Array, DType
from ..types.layout import inverse
from ..types.shape import Ints, Shape, array_shape
from .products import accumulator_type, matmul
from .reductions import running_type
from .rules import require_axes, require_kind
from .windows import WINDOW_ATTRS, WindowAxis, padded, window_axes, window_counts, windows_of

_PATCH_BYTES = 1 << 21  # about this much of the operand is unfolded at a time, so that it stays in cache
_LEAST_ROWS = 256  # or BLAS would spend its time on packing the kernel
_WHOLE = WindowAxis(1, 1, 0, 0)


def _convolution_shape(
    lhs: Shape,
    rhs: Shape,
    *,
    dtype: DType,
    lhs_spec: Ints,
    rhs_spec: Ints,
    out_spec: Ints,
    rhs_reversal: Ints,
    feature_group_count: int,
    batch_group_count: int,
    **window: Ints,
) -> Shape:
    rank = len(lhs_spec)
    require(2 <= rank == len(rhs_spec) == len(out_spec), "the three specs must name equally many axes, two or more")
    lhs = lhs.with_rank(rank)
    rhs = rhs.with_rank(rank)
    out = array_shape(dtype, [None] * rank)
    for name, spec, shape in (("lhs_spec", lhs_spec, lhs), ("rhs_spec", rhs_spec, rhs), ("out_spec", out_spec, out)):
        require_kind(shape, "biufc")
        require_axes(spec, shape, name)
    require(
        len(rhs_reversal) == rank - 2 and set(rhs_reversal) <= {0, 1}, "rhs_reversal is 0 or 1 for each spatial axis"
    )
    require(min(feature_group_count, batch_group_count) == 1, "the group counts must be positive, and one of them 1")
    batch, features, *space = (lhs.dims[axis] for axis in lhs_spec)
    outputs, inputs, *kernel = (rhs.dims[axis] for axis in rhs_spec)
    groups = feature_group_count * batch_group_count
    for size, count, what in ((batch, batch_group_count, "batch size"), (outputs, groups, "count of output features")):
        require((size or 0) % count == 0, "the {} {} does not divide into {} groups", what, size, count)
    fits = None in (features, inputs) or features == inputs * feature_group_count
    require(fits, "{} input features are not {} group(s) of the kernel's {}", features, feature_group_count, inputs)
    counts = window_counts(space, {"window_size": [1 if size is None else size for size in kernel], **window})
    counts = [None if size is None else count for size, count in zip(kernel, counts)]
    dims = [None if batch is None else batch // batch_group_count, outputs, *counts]
    return out.with_dims(dims[at] for at in inverse(out_spec))


def _convolution_index_maps(
    lhs: Shape, rhs: Shape, *, lhs_spec: Ints, rhs_spec: Ints, out_spec: Ints, lhs_dilate: Ints, **_: Any
) -> list[IndexMap]:
    """The reduction size is a mean, since the holes of a dilated input are not read."""
    size = math.prod(rhs.dims[axis] or 0 for axis in rhs_spec[1:]) // math.prod(lhs_dilate)
    along = dict(zip(lhs_spec, out_spec))
    unknown = (None,) * lhs.rank
    of_input = IndexMap(tuple(map(along.get, range(lhs.rank))), unknown, unknown, size, once=False)
    return [of_input, IndexMap.following(map({rhs_spec[0]: out_spec[1]}.get, range(rhs.rank)), size, once=False)]


@define(
    "convolution",
    "lhs: L, rhs: R -> y: dtype",
    "dtype: type",
    "lhs_spec: list(int)",
    "rhs_spec: list(int)",
    "out_spec: list(int)",
    *WINDOW_ATTRS[1:],
    "rhs_reversal: list(int)",
    "feature_group_count: int = 1",
    "batch_group_count: int = 1",
    shape=_convolution_shape,
    layouts=Layouts.FREE,
    index_maps=_convolution_index_maps,
    minor_axes=lambda *_, lhs_spec, rhs_spec, out_spec, **__: (lhs_spec[1:2], rhs_spec[:2], out_spec[1:2]),
    traits=[Trait.CONTRACTS],
)
def convolution(lhs: Array, rhs: Array, *, dtype: DType, **attrs: Any) -> Array:
    """The specs list (batch, feature, *space) of the operand and the result, and (out, in, *space) of the kernel."""
    wide = accumulator_type(lhs.dtype, rhs.dtype, dtype)
    x = convert(lhs, wide).transpose(attrs["lhs_spec"])
    kernel = convert(rhs, wide).transpose(attrs["rhs_spec"])
    kernel = np.flip(kernel, tuple(axis for axis, flips in enumerate(attrs["rhs_reversal"], 2) if flips))
    window = window_axes({"window_size": kernel.shape[2:], **attrs})
    groups = attrs["feature_group_count"] * attrs["batch_group_count"]
    batch = len(x) // attrs["batch_group_count"]
    outputs, inputs = kernel.shape[:2]
    space = x.shape[2:]
    result = np.zeros((batch, *map(WindowAxis.positions, window, space), outputs), wide)
    if result.size and kernel.size:
        if attrs["batch_group_count"] > 1:
            x = x.reshape(groups, batch, inputs, *space).swapaxes(0, 1)
        x = np.moveaxis(x.reshape(batch, groups, inputs, *space), (1, 2), (-2, -1))
        window = [_WHOLE, *window, _WHOLE, _WHOLE]
        patches = windows_of(np.ascontiguousarray(padded(x, 0, window)), window)
        kernel = np.moveaxis(kernel.reshape(groups, outputs // groups, *kernel.shape[1:]), (1, 2), (-1, -2))
        _multiply_patches(patches[0, *[slice(None)] * len(space), 0, 0], np.ascontiguousarray(kernel), result)
    return convert(np.moveaxis(result, -1, 1).transpose(inverse(attrs["out_spec"])), dtype)


def _multiply_patches(patches: Array, kernel: Array, result: Array) -> None:
    """[*taps, batch, *space, group, in] times [group, *taps, in, out], into a zeroed [batch, *space, group * out]."""
    groups, *taps, inputs, outputs = kernel.shape
    if inputs == outputs == 1 and groups > 1:  # depthwise: there is no matrix to multiply by
        total = result.astype(running_type(result.dtype, math.prod(taps)), copy=False)
        for tap in np.ndindex(*taps):
            total += patches[tap][..., 0] * kernel[(slice(None), *tap, 0, 0)]
        result[...] = total
        return
    rank = len(taps)
    depth = math.prod(taps) * inputs
    patches = patches.transpose(2 * rank + 1, *range(rank, 2 * rank + 1), *range(rank), 2 * rank + 2)
    for block in _blocks(result.shape[:-1], max(_LEAST_ROWS, _PATCH_BYTES // (groups * depth * kernel.itemsize))):
        rows = np.ascontiguousarray(patches[:, *block]).reshape(groups, -1, depth)
        out = result[block].reshape(-1, groups, outputs).swapaxes(0, 1)
        matmul(rows, kernel.reshape(groups, depth, outputs), out=out)


def _blocks(dims: Ints, limit: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cut a row-major array into contiguous pieces of at most `limit` elements."""
    axis = next(axis for axis in range(len(dims)) if math.prod(dims[axis + 1 :]) <= limit)
    step = limit // math.prod(dims[axis + 1 :])
    for outer in np.ndindex(dims[:axis]):
        yield from ((*outer, slice(start, start + step)) for start in range(0, dims[axis], step))
