"""Bitcasts that can observe tiles. Back ends keep every array dense, so these spell the tiles out as other ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.registry import Op
from ..signatures.signature import Signature
from ..support.errors import Unsupported, require
from ..types.dtypes import BITS, KIND, PRED, U8, unsigned_type
from ..types.layout import ceil_div, inverse, padded_size, storage_of
from ..types.shape import Ints, Shape, order_of
from ..types.tiles import TileSplit, cuts_of, placement
from .elementwise import convert
from .movement import bitcast_convert, pad, reshape, slice_, transpose


def physical_sizes(shape: Shape) -> Ints:
    """Major to minor."""
    return tuple(shape.dims[axis] for axis in reversed(order_of(shape)))


def _stored_bits(shape: Shape) -> int:
    return storage_of(shape.layout).element_bits or 8 * shape.dtype.itemsize


def _is_dense(shape: Shape) -> bool:
    storage = storage_of(shape.layout)
    return not storage.tiles and not storage.element_bits and storage.tail_alignment == 1


@functools.lru_cache(maxsize=4096)
def _placement(shape: Shape) -> object:
    return placement(
        physical_sizes(shape), storage_of(shape.layout).tiles, 8 * shape.dtype.itemsize, _stored_bits(shape)
    )


def tiles_cancel(operand: Shape, result: Shape) -> bool:
    """Whether a bitcast between these static shapes gives the same values with their tiles as it would without."""
    return operand.nbytes == result.nbytes and (not operand.size or _placement(operand) == _placement(result))


def observes_tiles(operand: Shape, result: Shape) -> bool:
    """Whether `bitcast`, written between these shapes, stands for a `tiled_bitcast`."""
    if not all(not shape.is_tuple and shape.is_static for shape in (operand, result)):
        return False
    if _is_dense(operand) and _is_dense(result):
        return False
    # If only the dense sizes agree, the text left tiles out on one side, and cannot mean the others.
    return operand.padded_nbytes == result.padded_nbytes and not tiles_cancel(operand, result)


def _tiled_bitcast_shape(x: Shape, *, operand: Shape, result: Shape) -> Shape:
    require(
        all(not shape.is_tuple and shape.is_static for shape in (operand, result)), "it takes arrays of known sizes"
    )
    require(x.is_compatible_with(operand), "its operand must be {}", operand)
    require(x.dtype == result.dtype or {KIND[x.dtype], KIND[result.dtype]} <= set("biuf"), "it cannot make {}", result)
    require(operand.padded_nbytes == result.padded_nbytes, "{} bytes cannot fill {}", operand.padded_nbytes, result)
    return result


def _expansion(x: Any, *, operand: Shape, result: Shape) -> Any:
    memory = _stored(x, operand)
    if (operand.dtype, _stored_bits(operand)) != (result.dtype, _stored_bits(result)):
        memory = _from_bytes(_to_bytes(memory, operand), result)
    return _loaded(memory, result)


# It is in no registry, since nobody builds one but the reader of text.
tiled_bitcast = Op(
    "tiled-bitcast",
    Signature(["x: T"], [], ["T: type", "operand: shape", "result: shape"]),
    shape=_tiled_bitcast_shape,
    expand=_expansion,
    builtin=True,
    doc="The same bytes under another shape, where tiles make a difference. Padding holds zeros.",
)


def _stored(x: Any, shape: Shape) -> Any:
    """The elements as a vector, in the order of the layout, and with its padding."""
    x = transpose(x, dimensions=order_of(shape)[::-1])
    for cut in _cuts(shape):
        x = _resized(reshape(x, dims=cut.whole + cut.sizes), _padded(cut))
        x = transpose(reshape(x, dims=_split(cut)), dimensions=_blocks_first(cut))
    return _resized(reshape(x, dims=(math.prod(x.shape),)), (_room(shape),))


def _loaded(memory: Any, shape: Shape) -> Any:
    """The inverse of `_stored`."""
    cuts = _cuts(shape)
    x = _resized(memory, (math.prod(cuts[-1].result if cuts else shape.dims),))
    for cut in reversed(cuts):
        x = transpose(reshape(x, dims=cut.result), dimensions=inverse(_blocks_first(cut)))
        x = _resized(reshape(x, dims=_padded(cut)), cut.whole + cut.sizes)
    return transpose(reshape(x, dims=physical_sizes(shape)), dimensions=inverse(order_of(shape)[::-1]))


def _cuts(shape: Shape) -> list[TileSplit]:
    return cuts_of(physical_sizes(shape), storage_of(shape.layout).tiles)


def _room(shape: Shape) -> int:
    return padded_size(shape.dims, shape.layout) if shape.layout else shape.size


def _padded(cut: TileSplit) -> Ints:
    return cut.whole + tuple(count * step for count, step in zip(cut.counts, cut.tile))


def _split(cut: TileSplit) -> Ints:
    """Each cut axis as two: which block, and where in it."""
    return cut.whole + tuple(size for pair in zip(cut.counts, cut.tile) for size in pair)


def _blocks_first(cut: TileSplit) -> Ints:
    axes = range(len(cut.result))
    start = len(cut.whole)
    return (*axes[:start], *axes[start::2], *axes[start + 1 :: 2])


def _resized(x: Any, dims: Sequence[int]) -> Any:
    """Cut short, or padded with zeros, at the end of each axis."""
    zeros = (0,) * len(dims)
    kept = tuple(map(min, x.shape, dims))
    if kept != tuple(x.shape):
        x = slice_(x, starts=zeros, limits=kept, strides=(1,) * len(dims))
    if kept != tuple(dims):
        added = tuple(size - have for size, have in zip(dims, kept))
        x = pad(x, np.zeros((), x.dtype), low=zeros, high=added, interior=zeros)
    return x


def _bytes_an_element(shape: Shape) -> int:
    """0 if several elements are packed into a byte."""
    bits = _stored_bits(shape)
    if bits == BITS[shape.dtype] and bits in (2, 4):
        return 0
    if bits % 8 or bits < BITS[shape.dtype]:
        raise Unsupported(f"a bitcast cannot read {shape} as another type: its elements do not fill whole bytes")
    return bits // 8


def _to_bytes(vector: Any, shape: Shape) -> Any:
    count = vector.shape[0]
    width = _bytes_an_element(shape)
    if not width:
        packed = 8 // BITS[shape.dtype]
        rows = ceil_div(count, packed)
        return bitcast_convert(reshape(_resized(vector, (rows * packed,)), dims=(rows, packed)), dtype=U8)
    if shape.dtype == PRED or BITS[shape.dtype] < 8:
        vector = convert(vector, dtype=unsigned_type(shape.dtype))
    rows = reshape(bitcast_convert(vector, dtype=U8), dims=(count, shape.dtype.itemsize))
    return reshape(_resized(rows, (count, width)), dims=(count * width,))


def _from_bytes(data: Any, shape: Shape) -> Any:
    width = _bytes_an_element(shape)
    if not width:
        parts = bitcast_convert(data, dtype=shape.dtype)
        return reshape(parts, dims=(math.prod(parts.shape),))
    count = data.shape[0] // width
    rows = _resized(reshape(data, dims=(count, width)), (count, shape.dtype.itemsize))
    if shape.dtype == PRED or BITS[shape.dtype] < 8:
        return convert(reshape(rows, dims=(count,)), dtype=shape.dtype)
    return reshape(bitcast_convert(rows, dtype=shape.dtype), dims=(count,))
