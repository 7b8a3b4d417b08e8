"""Exact conversions between f32 and the narrower floats, by tables and integer arithmetic.

NumPy's and ml_dtypes's own casts take one element at a time. Each function here is `f(x, out)`, for any strides.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ...ir.types.convert import convert
from ...ir.types.dtypes import (
    BF16,
    F16,
    F32,
    KIND,
    U32,
    U64,
    Array,
    DType,
    integer_range,
    is_narrow_float,
    unsigned_type,
)
from ...ir.types.layout import memory_order
from .blocks import blockwise, scratch
from .movement import copy

Conversion = Callable[[Array, Array], None]

_U16 = np.dtype("u2")
_FEW = 2048  # below this many elements, one slow call beats several quick ones
# A ufunc takes an array with no axes sooner than a Python number.
_ONE, _SIXTEEN, _BELOW_HALF, _LOW, _HIGH, _EXPONENT, _SIGN = (
    np.array(bits, U32) for bits in (1, 16, 0x7FFF, 0xFFFF, 0xFFFF0000, 0x7F800000, 0x80000000)
)


def _cast(x: Array, out: Array) -> None:
    out[...] = x


def _by_size(few: Conversion, many: Conversion) -> Conversion:
    def conversion(x: Array, out: Array) -> None:
        if out.size < _FEW:
            few(x, out)
        else:
            blockwise(many, x, out)

    return conversion


def look_up(table: Array, x: Array, out: Array) -> None:
    """The table's entry for the bits of each element."""
    x = x.view(unsigned_type(x.dtype))
    bits = unsigned_type(out.dtype)
    x = x if x.shape == out.shape else np.broadcast_to(x, out.shape)
    if not out.flags.c_contiguous:  # `take` works in row-major order, and copies whatever is not
        order = memory_order(out)[::-1]
        x = x.transpose(order)
        out = out.transpose(order)
    table.view(bits).take(x, out=out.view(bits), mode="wrap")


def _widen_bf16(x: Array, out: Array) -> None:
    bits = out.view(U32)
    bits[...] = x.view(_U16)
    np.left_shift(bits, _SIXTEEN, bits)


def _carried_to_bf16(x: Array) -> Array:
    """Bits whose upper halves are `x` rounded to bf16."""
    bits = x.view(U32)
    carried = np.right_shift(bits, _SIXTEEN)
    np.bitwise_and(carried, _ONE, carried)
    np.add(carried, _BELOW_HALF, carried)
    np.add(carried, bits, carried)
    if (top := np.maximum.reduce(x, None)) != top:  # a NaN's payload may vanish, or carry into the sign
        np.copyto(carried, bits & _SIGN | 0x7FC00000, where=np.isnan(x))
    return carried


def _narrow_to_bf16(x: Array, out: Array) -> None:
    carried = _carried_to_bf16(x)
    out.view(_U16)[...] = np.right_shift(carried, _SIXTEEN, carried)


def _round_to_bf16(x: Array, out: Array) -> None:
    np.bitwise_and(_carried_to_bf16(x), _HIGH, out.view(U32))


def _round_to_f16(x: Array, out: Array) -> None:
    """Adding a number with 13 more bits before the point makes the hardware drop the last 13."""
    bits = x.view(U32)
    binade = np.bitwise_and(bits, _EXPONENT).view(F32)
    if np.maximum.reduce(binade, None) >= 2.0**15:  # something may overflow, or is not finite
        out[...] = x.astype(F16)
        return
    signs = np.bitwise_and(bits, _SIGN)
    binade.clip(2.0**-14, 2.0**15, binade)
    binade *= 1.5 * 2**13
    np.add(x, binade, out)
    np.subtract(out, binade, out)
    np.bitwise_or(out.view(U32), signs, out.view(U32))


def _upper_halves(x: Array) -> Array:
    """Each float's upper 16 bits, the last set if any lower one is: all that rounding to 8 bits or fewer depends on."""
    bits = x.view(U32)
    sticky = np.bitwise_and(bits, _LOW)
    np.add(sticky, _LOW, sticky)
    np.bitwise_or(sticky, bits, sticky)
    return np.right_shift(sticky, _SIXTEEN, sticky)


def every_value(dtype: DType) -> Array:
    """All that a type of one or two bytes holds, in the order of their bits."""
    return np.arange(256**dtype.itemsize, dtype=unsigned_type(dtype)).view(dtype)


@functools.cache
def _by_bits(dtype: DType) -> Array:
    return convert(every_value(dtype), F32)


@functools.cache
def _by_pair(dtype: DType) -> Array:
    """Two bytes at a time take half as long."""
    return _by_bits(dtype)[np.arange(1 << 16, dtype=_U16).view("u1")].view(U64)


@functools.cache
def _by_upper_half(dtype: DType, stored: DType) -> Array:
    return convert(convert((np.arange(1 << 16, dtype=U32) << 16).view(F32), dtype), stored)


@functools.cache
def widener(dtype: DType) -> Conversion:
    """From `dtype` to f32."""

    def by_table(x: Array, out: Array) -> None:
        alike = x.flags.forc and out.strides == tuple(4 * step for step in x.strides)
        if x.itemsize == 1 and alike and not x.size % 2:
            look_up(_by_pair(dtype), x.ravel("K").view(_U16), out.ravel("K").view(U64))
        else:
            look_up(_by_bits(dtype), x, out)

    return _by_size(_cast, _widen_bf16 if dtype == BF16 else by_table)


@functools.cache
def narrower(dtype: DType) -> Conversion:
    """From f32 to `dtype`, rounding once."""

    def by_table(x: Array, out: Array) -> None:
        look_up(_by_upper_half(dtype, dtype), _upper_halves(x), out)

    return _by_size(_cast, {BF16: _narrow_to_bf16, F16: _cast}.get(dtype, by_table))


@functools.cache
def rounder(dtype: DType) -> Conversion:
    """From f32 to the nearest value of `dtype`, held in f32. `out` may be `x`."""

    def by_casts(x: Array, out: Array) -> None:
        out[...] = x.astype(dtype)

    def by_table(x: Array, out: Array) -> None:
        look_up(_by_upper_half(dtype, F32), _upper_halves(x), out)

    return _by_size(by_casts, {BF16: _round_to_bf16, F16: _round_to_f16}.get(dtype, by_table))


@functools.cache
def converter(source: DType, target: DType) -> Conversion:
    """From any numeric type to any other."""
    if source == F32 and is_narrow_float(target):
        return narrower(target)
    if target == F32 and is_narrow_float(source):
        return widener(source)
    if source == target:
        return copy
    kinds = KIND[source] + KIND[target]
    built_in = source.kind + target.kind == kinds and F16 not in (source, target)
    if built_in and kinds not in ("fi", "fu", "ci", "cu", "cf", "cb"):
        return _by_size(_cast, _cast)
    low, high = integer_range(target) if built_in and kinds in ("fi", "fu") else (1, 0)

    def by_reference(x: Array, out: Array) -> None:
        inside = low < high and x.size > 0 and low - 1 < float(x.min()) and float(x.max()) < high + 1
        out[...] = x if inside else convert(x, target)  # nothing saturates, and nothing is NaN

    return _by_size(by_reference, by_reference)


def converted(x: Array, dtype: DType) -> Array:
    """`x` itself if it has this type, or else scratch memory in the same order."""
    if x.dtype == dtype:
        return x
    result = scratch(x.shape, dtype, memory_order(x))
    converter(x.dtype, dtype)(x, result)
    return result
