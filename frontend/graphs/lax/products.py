"""Dots, convolutions and Fourier transforms. `precision` is accepted and changes nothing: the numerics are fixed."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....ir import ops
from ....ir.program.trace import Value
from ....ir.signatures.arguments import integers, one_of
from ....ir.support.errors import require
from ....ir.types.dtypes import BITS, KIND, as_dtype
from ....ir.types.layout import ceil_div
from ....ir.types.shape import Ints
from ..arrays.dispatch import exported, polymorphic, public
from ..arrays.promotion import apply, common_type, convert, dtype_of, inexact, match, operand, promote
from .movement import rev
from .reductions import dilated, window_attrs


@exported
class Precision(enum.Enum):
    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


@exported
class FftType(enum.IntEnum):
    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


@exported
class ConvDimensionNumbers(NamedTuple):
    lhs_spec: Ints  # batch, feature, then the spatial axes
    rhs_spec: Ints  # output feature, input feature, then the spatial axes
    out_spec: Ints


def factors(lhs: Any, rhs: Any, preferred_element_type: Any) -> tuple[Value, Value, Any]:
    """The operands of a product, and its type. A narrow float stays as it is: a dot widens it exactly."""
    preferred = None if preferred_element_type is None else as_dtype(preferred_element_type)
    if all(KIND[dtype_of(x)] == "f" and not common_type(x)[1] for x in (lhs, rhs)):
        dtype = common_type(lhs, rhs)[0] if preferred is None else preferred
        return operand(lhs), operand(rhs), dtype
    dtype, weak = common_type(lhs, rhs)
    lhs, rhs = (convert(x, dtype, weak and preferred is None) for x in (lhs, rhs))
    return lhs, rhs, dtype if preferred is None else preferred


def _without_packed_integers(lhs: Any, rhs: Any) -> tuple[Any, Any]:
    """An integer of under 8 bits promotes to no other type, but as in JAX a dot takes it beside a wider one."""
    narrow, wide = sorted(map(dtype_of, (lhs, rhs)), key=BITS.__getitem__)
    are_strong = not any(common_type(x)[1] for x in (lhs, rhs))
    if are_strong and KIND[narrow] in "iu" and BITS[narrow] < min(8, BITS[wide]) and KIND[wide] != "b":
        return convert(lhs, wide), convert(rhs, wide)
    return lhs, rhs


@polymorphic
def dot_general(
    lhs: Any, rhs: Any, dimension_numbers: Any, precision: Any = None, preferred_element_type: Any = None
) -> Value:
    lhs, rhs, dtype = factors(*_without_packed_integers(lhs, rhs), preferred_element_type)
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    return apply(
        ops.dot,
        lhs,
        rhs,
        dtype=dtype,
        lhs_batch_dims=integers(lhs_batch),
        lhs_contracting_dims=integers(lhs_contracting),
        rhs_batch_dims=integers(rhs_batch),
        rhs_contracting_dims=integers(rhs_contracting),
    )


@polymorphic
def dot(
    lhs: Any, rhs: Any, *, dimension_numbers: Any = None, precision: Any = None, preferred_element_type: Any = None
) -> Value:
    lhs, rhs = operand(lhs), operand(rhs)
    if dimension_numbers is None:
        require({lhs.ndim, rhs.ndim} <= {1, 2}, "lax.dot takes vectors and matrices, not {} and {}", lhs, rhs)
        dimension_numbers = ((lhs.ndim - 1,), (0,)), ((), ())
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


@public
def batch_matmul(lhs: Any, rhs: Any, precision: Any = None) -> Value:
    lhs, rhs = match(lhs, rhs)
    require(lhs.ndim == rhs.ndim >= 2, "batch_matmul takes matrices of one rank, not {} and {}", lhs, rhs)
    batch = range(lhs.ndim - 2)
    return dot_general(lhs, rhs, (((lhs.ndim - 1,), (rhs.ndim - 2,)), (batch, batch)))


@public
def conv_dimension_numbers(lhs_shape: Ints, rhs_shape: Ints, dimension_numbers: Any) -> ConvDimensionNumbers:
    rank = len(lhs_shape)
    require(
        rank == len(rhs_shape) >= 2, "a convolution of {} with {} needs one rank, of 2 or more", lhs_shape, rhs_shape
    )
    if dimension_numbers is None:
        return ConvDimensionNumbers(*[tuple(range(rank))] * 3)
    if not all(isinstance(spec, str) for spec in dimension_numbers):
        return ConvDimensionNumbers(*map(integers, dimension_numbers))
    lhs, rhs, out = dimension_numbers
    spatial = "".join(letter for letter in rhs if letter not in "OI")
    pairs = (lhs, "NC" + spatial), (rhs, "OI" + spatial), (out, "NC" + spatial)
    valid = all(sorted(spec) == sorted(set(letters)) and len(spec) == rank for spec, letters in pairs)
    require(valid, "{} must each name the {} axes once, as ('NCHW', 'OIHW', 'NCHW') does", dimension_numbers, rank)
    return ConvDimensionNumbers(*(tuple(map(spec.index, letters)) for spec, letters in pairs))


@public
def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Value:
    lhs, rhs = match(lhs, rhs)
    numbers = conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)
    spread = lhs_dilation is not None and set(lhs_dilation) - {1}
    require(not (spread and isinstance(padding, str)), "with lhs_dilation, give the padding as (low, high) pairs")
    dims, window = (tuple(x.shape[axis] for axis in spec[2:]) for x, spec in zip((lhs, rhs), numbers))
    return apply(
        ops.convolution,
        lhs,
        rhs,
        dtype=lhs.dtype if preferred_element_type is None else as_dtype(preferred_element_type),
        rhs_reversal=(0,) * len(dims),
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        **numbers._asdict(),
        **window_attrs(dims, window, window_strides, padding, lhs_dilation, rhs_dilation),
    )


@public
def conv(
    lhs: Any, rhs: Any, window_strides: Any, padding: str, precision: Any = None, preferred_element_type: Any = None
) -> Value:
    return conv_general_dilated(lhs, rhs, window_strides, padding, preferred_element_type=preferred_element_type)


@public
def conv_with_general_padding(
    lhs: Any,
    rhs: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Value:
    window = window_strides, padding, lhs_dilation, rhs_dilation
    return conv_general_dilated(lhs, rhs, *window, preferred_element_type=preferred_element_type)


def _transposed_padding(window: int, stride: int, padding: str) -> tuple[int, int]:
    if one_of(padding, ("SAME", "VALID"), "the padding") == "VALID":
        return window - 1, max(window, stride) - 1
    total = window + stride - 2
    low = window - 1 if stride >= window else ceil_div(total, 2)
    return low, total - low


@public
def conv_transpose(
    lhs: Any,
    rhs: Any,
    strides: Sequence[int],
    padding: Any,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Value:
    lhs, rhs = match(lhs, rhs)
    spatial = "HWD"[: lhs.ndim - 2]
    ones = (1,) * (lhs.ndim - 2)
    channels_last = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    numbers = conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers or channels_last)
    outputs, inputs, *axes = numbers.rhs_spec
    if isinstance(padding, str):
        window = dilated([rhs.shape[axis] for axis in axes], rhs_dilation or ones)
        padding = [_transposed_padding(size, stride, padding) for size, stride in zip(window, strides)]
    if transpose_kernel:
        rhs = rev(rhs, axes)
        numbers = numbers._replace(rhs_spec=(inputs, outputs, *axes))
    window = ones, padding, strides, rhs_dilation
    return conv_general_dilated(lhs, rhs, *window, numbers, preferred_element_type=preferred_element_type)


@public
def fft(x: Any, fft_type: Any, fft_lengths: Sequence[int]) -> Value:
    name = one_of(fft_type.upper() if isinstance(fft_type, str) else fft_type.name, FftType.__members__, "fft_type")
    (x,) = promote(x, to=inexact)
    lengths = integers(fft_lengths)
    x = x if name == "RFFT" else convert(x, common_type(x, 1j)[0])
    return ops.fft(x, fft_type=name, fft_length=lengths) if lengths else x


__all__ = ["ConvDimensionNumbers", "FftType", "Precision", "batch_matmul", "conv", "conv_dimension_numbers"]
__all__ += ["conv_general_dilated", "conv_transpose", "conv_with_general_padding", "dot", "dot_general", "fft"]
