"""Block scaling, as in the MX formats: each block of an array's elements is multiplied by one element of a scale."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from .. import ops
from ..core.registry import define
from ..program.trace import Value
from ..support.errors import require
from ..types.dtypes import BITS, BY_NAME, F32, DType
from ..types.layout import ceil_div
from ..types.shape import Shape
from .building import as_type, largest_magnitude, like, product, reshaped, scalar_like, spread, transposed
from .meanings import Written, meaning

_BF16 = BY_NAME["bf16"]
_MX_SCALE = BY_NAME["f8e8m0fnu"]
_MX_BLOCK = 32
_NVFP4_BLOCK = 16


def _scaled_dot_shape(lhs: Shape, rhs: Shape, lhs_scale: Shape, rhs_scale: Shape, **attrs: Any) -> Shape:
    for x, scale in ((lhs, lhs_scale), (rhs, rhs_scale)):
        if x.is_static and scale.is_static and scale.rank:
            divides = all(size == count or (count and size % count == 0) for size, count in zip(x.dims, scale.dims))
            require(x.rank == scale.rank and divides, "the sizes of the scale {} must divide those of {}", scale, x)
    return ops.dot.shape(lhs, rhs, **attrs)


@define(
    "scaled-dot",
    "lhs: L, rhs: R, lhs_scale: A, rhs_scale: B -> y: dtype",
    "dtype: type",
    "lhs_batch_dims: list(int) = []",
    "lhs_contracting_dims: list(int) = []",
    "rhs_batch_dims: list(int) = []",
    "rhs_contracting_dims: list(int) = []",
    shape=_scaled_dot_shape,
    expands=True,
)
def scaled_dot(lhs: Value, rhs: Value, lhs_scale: Value, rhs_scale: Value, **attrs: Any) -> Value:
    """A dot of two arrays whose blocks are first multiplied by their scales. As in XLA, a scalar means no scale."""
    factors = [
        _dequantized(x, scale, _common_type(x.dtype, scale.dtype)) if scale.ndim else x
        for x, scale in ((lhs, lhs_scale), (rhs, rhs_scale))
    ]
    dtype = _common_type(*(x.dtype for x in factors))
    return ops.dot(*(as_type(x, dtype) for x in factors), **attrs)


def _common_type(a: DType, b: DType) -> DType:
    """The wider type, and at least bf16."""
    if max(BITS[a], BITS[b]) < BITS[_BF16]:
        return _BF16
    return F32 if a != b and BITS[a] == BITS[b] else max(a, b, key=BITS.__getitem__)


def _repeated(scale: Value, dims: tuple[int, ...]) -> Value:
    """Each element of a scale, over its block."""
    pairs = [size for whole, count in zip(dims, scale.shape) for size in (count, whole // max(count, 1))]
    return reshaped(spread(scale, pairs, range(0, len(pairs), 2)), *dims)


def _dequantized(x: Value, scale: Value, dtype: DType) -> Value:
    return ops.multiply(as_type(x, dtype), _repeated(as_type(scale, dtype), x.shape))


@meaning("__op$dequantize")
def _dequantize(written: Written, x: Value, scale: Value) -> Value:
    return _dequantized(x, scale, written.shape.dtype)


@meaning("__op$quantize")
def _quantize(written: Written, x: Value) -> Value:
    """A block's scale takes its largest magnitude to the largest power of two that the narrow type has."""
    narrow, scales = written.results
    largest = largest_magnitude(reshaped(x, *scales.dims, x.shape[-1] // scales.dims[-1]), [x.ndim])
    power = 2.0 ** (ml_dtypes.finfo(narrow.dtype).maxexp - 1)
    scale = as_type(ops.divide(largest, like(power, largest)), scales.dtype)
    return as_type(ops.divide(x, _repeated(as_type(scale, x.dtype), x.shape)), narrow.dtype), scale


@meaning("__op$block_scaled_dot")
def _block_scaled_dot(written: Written, lhs: Value, rhs: Value, *scales: Value) -> Value:
    """The right factor may lack a scale. A third scale is one number for the whole result."""
    block = int(written.config("block_scaled_dot_backend_config").get("block_size", 0))
    dtype = written.shape.dtype
    factors = [_dequantized(x, _unpadded(scale, x, block), dtype) for x, scale in zip((lhs, rhs), scales)]
    return _along_last_axes(factors[0], factors[1] if len(factors) > 1 else rhs, dtype, *scales[2:])


@meaning("__cudnn$blockScaledDot")
def _cudnn_scaled_dot(written: Written, lhs: Value, rhs: Value, *scales: Value) -> Value:
    block = _MX_BLOCK if scales[0].dtype == _MX_SCALE else _NVFP4_BLOCK
    factors = [_dequantized(x, _unpadded(_unswizzled(scale), x, block), F32) for x, scale in zip((lhs, rhs), scales)]
    y = _along_last_axes(factors[0], factors[1], F32, *scales[2:])
    return written.with_workspace(as_type(y, written.results[0].dtype))


def _along_last_axes(lhs: Value, rhs: Value, dtype: DType, overall: Value | None = None) -> Value:
    y = product(lhs, rhs, dtype, ([lhs.ndim - 1], [rhs.ndim - 1]), batch=lhs.ndim - 2)
    return y if overall is None else ops.multiply(y, scalar_like(overall, y))


def _unpadded(scale: Value, x: Value, block: int) -> Value:
    """A scale may have spare rows, and if the size of a block is stated spare columns too."""
    limits = (*x.shape[:-1], ceil_div(x.shape[-1], block) if block else scale.shape[-1])
    return ops.slice_(scale, starts=(0,) * x.ndim, limits=limits, strides=(1,) * x.ndim)


def _unswizzled(scale: Value) -> Value:
    """cuDNN stores scales in tiles of 128 rows by 4 columns. In one, rows 0, 32, 64 and 96 come first, then 1, 33..."""
    *_, rows, columns = scale.shape
    tiles = reshaped(scale, scale.size // (rows * columns), rows // 128, columns // 4, 32, 4, 4)
    return reshaped(transposed(tiles, 0, 1, 4, 3, 2, 5), *scale.shape)
