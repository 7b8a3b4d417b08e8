"""Copies and conversions of arrays, on threads if they are large. Each function is `f(x, out)`, for any strides."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ...ir.types.convert import convert
from ...ir.types.dtypes import F16, F32, KIND, Array, DType, integer_range, is_narrow_float, unsigned_type
from ...ir.types.layout import memory_order
from .blocks import blockwise, scratch

Conversion = Callable[[Array, Array], None]

LARGE_COPY = 1 << 14  # elements


def _cast(x: Array, out: Array) -> None:
    out[...] = x


def copy(x: Array, out: Array) -> None:
    """`x` broadcasts to `out`, and has its type."""
    if out.itemsize <= 2:  # ml_dtypes's own loop is slow
        bits = unsigned_type(x.dtype)
        x = x.view(bits)
        out = out.view(bits)
    blockwise(_cast, x, out)


@functools.cache
def rounder(dtype: DType) -> Conversion:
    """From f32 to the nearest value of `dtype`, held in f32. `out` may be `x`."""
    return functools.partial(blockwise, lambda x, out: _cast(x.astype(dtype), out))


@functools.cache
def converter(source: DType, target: DType) -> Conversion:
    """From any numeric type to any other."""
    if source == target:
        return copy
    kinds = KIND[source] + KIND[target]
    built_in = source.kind + target.kind == kinds and F16 not in (source, target)
    narrows_or_widens = F32 in (source, target) and (is_narrow_float(source) or is_narrow_float(target))
    if narrows_or_widens or (built_in and kinds not in ("fi", "fu", "ci", "cu", "cf", "cb")):
        return functools.partial(blockwise, _cast)
    low, high = integer_range(target) if built_in and kinds in ("fi", "fu") else (1, 0)

    def by_reference(x: Array, out: Array) -> None:
        inside = low < high and x.size > 0 and low - 1 < float(x.min()) and float(x.max()) < high + 1
        out[...] = x if inside else convert(x, target)  # nothing saturates, and nothing is NaN

    return functools.partial(blockwise, by_reference)


def converted(x: Array, dtype: DType) -> Array:
    """`x` itself if it has this type, or else scratch memory in the same order."""
    if x.dtype == dtype:
        return x
    result = scratch(x.shape, dtype, memory_order(x))
    converter(x.dtype, dtype)(x, result)
    return result
