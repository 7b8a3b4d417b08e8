"""Conversion between element types: one rounding, saturation into integers, and wrapping between them."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ..support.errors import BadType
from .dtypes import BITS, F32, F64, KIND, NAME, U8, DType, integer_range, is_narrow_float, unsigned_type, working_type


def widen(x: Any) -> np.ndarray:
    """`x` in a type that NumPy computes in. Exact."""
    x = np.asarray(x)
    return x.astype(working_type(x.dtype), copy=False)


def convert(x: Any, dtype: DType) -> np.ndarray:
    x = np.asarray(x)
    if x.dtype == dtype:
        return x
    with np.errstate(all="ignore"):
        source = KIND[x.dtype]
        target = KIND[dtype]
        x = widen(x)
        if source == "c" and target != "c":
            x = x.real
            source = "f"
        if target == "b":
            return np.asarray(x != 0)
        if target in "iu":
            x = _saturate(x, dtype) if source == "f" else x
            return x.astype(working_type(dtype), copy=False).astype(dtype, copy=False)
        return (_f32_rounded_to_odd(x) if is_narrow_float(dtype) else x).astype(dtype)


def _saturate(x: np.ndarray, dtype: DType) -> np.ndarray:
    low, high = integer_range(dtype)
    wide = working_type(dtype)
    x = x.astype(F64)
    inside = np.where((x > low) & (x < high), x, 0).astype(wide)
    return np.where(x >= high, wide.type(high), np.where(x <= low, wide.type(low), inside))


def _f32_rounded_to_odd(x: np.ndarray) -> np.ndarray:
    """An inexact result gets its last bit set, so that rounding it again to fewer bits is as good as rounding once."""
    if x.dtype == F32 or x.dtype.itemsize < 4:
        return x.astype(F32, copy=False)
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:  # f64 must hold it first: fold the low bits into a sticky one
        sticky = np.where(x & 0x7FF, (x | 0xFFF) ^ 0x7FF, x)
        x = np.where(np.abs(x.astype(F64)) < 2.0**53, x, sticky)
    x = x.astype(F64, copy=False)
    nearest = x.astype(F32)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x))
    return np.asarray(toward_zero | ((nearest != x) & (x == x))).view(F32)


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value of a real type, as Python's numbers."""
    if KIND[dtype] in "biu":
        return (False, True) if KIND[dtype] == "b" else integer_range(dtype)
    if KIND[dtype] != "f":
        raise BadType(f"{NAME[dtype]} has no lowest or highest value")
    info = ml_dtypes.finfo(dtype)
    return (-np.inf, np.inf) if np.isinf(widen(convert(np.inf, dtype))) else (float(info.min), float(info.max))


def bits_of(x: Any) -> np.ndarray:
    """The bits of each real element as an unsigned integer, with the unused bits of a narrow type clear."""
    x = np.asarray(x)
    raw = x.view(unsigned_type(x.dtype))
    return np.asarray(raw & U8.type((1 << BITS[x.dtype]) - 1)) if BITS[x.dtype] < 8 else raw


def total_order_key(x: Any) -> np.ndarray:
    """Unsigned integers that sort as -NaN < -inf < ... < -0 < +0 < ... < inf < NaN."""
    x = np.asarray(x)
    raw = bits_of(x)
    sign = raw.dtype.type(1 << (BITS[x.dtype] - 1))
    name = NAME[x.dtype]
    if name.endswith("fnu"):  # there is no sign bit
        return raw
    if name.endswith("fnuz"):  # the one NaN has the bits of -0
        return np.where(raw & sign, -raw & (sign - 1), raw | sign)
    if x.itemsize > 1:
        return np.asarray(raw ^ (-(raw >> (BITS[x.dtype] - 1)) | sign))
    return np.where(raw & sign, ~raw & (sign - 1), raw | sign)
