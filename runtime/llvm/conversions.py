"""Element types in memory and in registers, and conversions between them, as `ir/types/convert.py` has them.

A narrow float lives in a register as the f32 of the same value, and an integer of under 8 bits as a byte.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...ir.types.dtypes import (
    BF16,
    BITS,
    F16,
    F32,
    F64,
    KIND,
    PRED,
    DType,
    integer_range,
    is_narrow_float,
    unsigned_type,
)
from .spelling import width
from .writer import Value

# The fields of an f32.
_SIGN = 0x80000000
_EXPONENT = 0x7F800000
_MANTISSA_BITS = 23

_TABLE_LANES = 16  # AVX-512 looks up each lane in a vector of so many f32


def storage_type(dtype: DType) -> str:
    if dtype == F32:
        return "float"
    return "double" if dtype == F64 else f"i{8 * dtype.itemsize}"


def register_type(dtype: DType) -> str:
    if dtype == PRED:
        return "i1"
    return "float" if is_narrow_float(dtype) else storage_type(dtype)


class _Format(NamedTuple):
    """What tells one narrow float from another, as ml_dtypes has it."""

    dropped: int  # mantissa bits that f32 has and this lacks
    smallest_normal: float
    largest: float
    overflow: float  # what a larger number becomes: infinity, NaN, or the largest
    sign: int  # the sign's bit, or 0
    nan: int | None  # a NaN's bits
    largest_bits: int
    has_zero: bool

    @property
    def rebias(self) -> int:
        """An f32's bits, less this format's bits shifted into the same place."""
        return (round(math.log2(self.smallest_normal)) + 126) << _MANTISSA_BITS

    @property
    def has_negative_zero(self) -> bool:
        return self.sign not in (0, self.nan)


@functools.cache
def _format(dtype: DType) -> _Format:
    info = ml_dtypes.finfo(dtype)
    with np.errstate(all="ignore"):
        samples = np.array([np.inf, np.nan, 0, float(info.max)], F32).astype(dtype)
    overflow, nan, zero, largest = samples.astype(F32).tolist()
    bits = samples.view(unsigned_type(dtype)).tolist()
    return _Format(
        dropped=_MANTISSA_BITS - info.nmant,
        smallest_normal=2.0**info.minexp,
        largest=largest,
        overflow=overflow,
        sign=1 << (info.bits - 1) if float(info.min) < 0 else 0,
        nan=bits[1] if math.isnan(nan) else None,
        largest_bits=bits[3],
        has_zero=zero == 0,
    )


def is_nan(x: Value) -> Value:
    return x.compare("uno", x)


def _in_hardware(value: Value, dtype: DType) -> bool:
    return dtype == F16 and not value.function.unit.features.isdisjoint({"f16c", "neon"})


def wrapped(value: Value, dtype: DType) -> Value:
    """An integer with the bits that `dtype` lacks made copies of its sign, or cleared."""
    unused = 8 - BITS[dtype]
    if unused <= 0:
        return value
    return (value << unused).binary("ashr", unused) if KIND[dtype] == "i" else value & (0xFF >> unused)


def decode(raw: Value, dtype: DType) -> Value:
    """From `storage_type` to `register_type`."""
    if dtype == PRED:
        return raw.compare("ne", 0)
    if not is_narrow_float(dtype):
        return wrapped(raw, dtype)
    if _in_hardware(raw, dtype):
        return raw.as_float().cast("fpext", "float")
    if dtype == BF16:
        return (raw.resize("i32") << 16).as_float()
    form = _format(dtype)
    if BITS[dtype] == 8 and form.sign and form.largest / form.smallest_normal < 2**30 and _in_hardware(raw, F16):
        return _decode_as_f16(raw, form)
    code = raw.resize("i32")
    if 1 << BITS[dtype] == raw.lanes == _TABLE_LANES and "avx512f" in raw.function.unit.features:
        numbers = np.arange(_TABLE_LANES, dtype=np.uint8).view(dtype).astype(np.float32)
        table = raw.function.vector("float", numbers.tolist())
        return raw.function.call("llvm.x86.avx512.permvar.sf.512", table.type, table, code, pure=True)
    unsigned = code & (form.sign - 1) if form.sign else code
    if form.has_zero:
        # Read as if normal, a subnormal lies halfway between its value and the smallest normal.
        as_normal = ((unsigned << form.dropped) + form.rebias).as_float()
        as_subnormal = as_normal + as_normal - form.smallest_normal
        x = (as_subnormal < as_normal).select(as_subnormal, as_normal)
    else:
        x = code.equals(0).select(form.smallest_normal, (code << form.dropped).as_float())
    if form.nan is not None:
        x = (code.equals(form.nan) if form.nan == form.sign else unsigned > form.largest_bits).select(math.nan, x)
    if math.isinf(form.overflow):
        x = unsigned.equals(form.largest_bits + 1).select(math.inf, x)
    return (x.bits | (code << (32 - BITS[dtype])) & _SIGN).as_float() if form.sign else x


def _decode_as_f16(raw: Value, form: _Format) -> Value:
    """An f8 whose exponents fit in f16's is an f16 in all but its bias, and the hardware knows f16's subnormals."""
    shift = form.dropped - 13
    half = (raw.resize("i16", signed=True) << shift) & (0x8000 | 0x7F << shift)
    if form.nan == form.sign:
        half = half.equals(0x8000).select(0xFE00, half)
    else:  # infinity has no mantissa, and each NaN has one
        half = ((half & 0x7FFF) > form.largest_bits << shift).select(half | 0x7C00, half)
    return decode(half, F16) * (form.smallest_normal * 2**14)


def encode(value: Value, dtype: DType) -> Value:
    """From `register_type` to `storage_type`. The value must be one of `dtype`'s."""
    storage = storage_type(dtype)
    if dtype == PRED:
        return value.resize(storage)
    if not is_narrow_float(dtype):
        return value & ((1 << BITS[dtype]) - 1) if BITS[dtype] < 8 else value
    if _in_hardware(value, dtype):
        return value.cast("fptrunc", "half").bits
    if dtype == BF16:
        return (value.bits >> 16).resize(storage)
    form = _format(dtype)
    x = abs(value)
    if form.has_zero:
        halfway = (x + form.smallest_normal) * 0.5
        code = ((halfway > x).select(halfway, x).bits - form.rebias) >> form.dropped
    else:
        code = x.bits >> form.dropped
    if math.isinf(form.overflow):
        code = value.function.intrinsic("umin", code, form.largest_bits + 1)
    if form.nan is not None:
        code = is_nan(value).select(form.nan, code)
    return (code | (value.bits >> (32 - BITS[dtype])) & form.sign).resize(storage)


def rounded(value: Value, dtype: DType, short_nans: bool = False) -> Value:
    """An f32 rounded to nearest even in a narrow float type, and still an f32. Other types' values stay as they are.

    `short_nans` promises that a NaN has no payload beyond `dtype`'s, as after arithmetic on that type's values.
    """
    if not is_narrow_float(dtype):
        return value
    if _in_hardware(value, dtype):
        return value.cast("fptrunc", "half").cast("fpext", "float")
    if dtype == BF16:
        bits = value.bits + 0x7FFF + ((value.bits >> 16) & 1)
        return ((bits if short_nans else is_nan(value).select(value.bits | 0x400000, bits)) & 0xFFFF0000).as_float()
    form = _format(dtype)
    x = abs(value)
    intrinsic = value.function.intrinsic
    if not form.has_zero:  # powers of two alone, of which the least is subnormal in f32
        power = ((x.bits + 0x400000) & _EXPONENT).as_float()
        power = (x < 1.5 * form.smallest_normal).select(form.smallest_normal, power)
        return ((value > 0) & (x < 1.5 * form.largest)).select(power, math.nan)
    # Adding a number whose last bit is worth one step of the narrow type makes the hardware round to that step.
    lowest, highest = (int(np.float32(limit).view(np.uint32)) for limit in (form.smallest_normal, form.largest))
    exponent = intrinsic("umin", intrinsic("umax", x.bits, lowest), highest) & _EXPONENT
    shifter = (exponent + (form.dropped << _MANTISSA_BITS)).as_float()
    x = x + shifter - shifter
    x = (x > form.largest).select(form.overflow, x)
    if not form.sign:
        return (value < 0).select(math.nan, x)
    if form.nan is None:  # ml_dtypes makes it a zero of the other sign
        x = is_nan(value).select(0.0, x)
        value = is_nan(value).select(-value, value)
    x = intrinsic("copysign", x, value)
    return x if form.has_negative_zero else x + 0.0


def convert(value: Value, source: DType, target: DType) -> Value:
    if source == target:
        return value
    signed = KIND[source] == "i"
    element = register_type(target)
    if target == PRED:
        return value.compare("une" if value.is_float else "ne", 0)
    if KIND[target] != "f":
        return _saturated(value, target) if value.is_float else wrapped(value.resize(element, signed), target)
    if is_narrow_float(target) and not (target in (BF16, F16) and KIND[source] in "iu" and source.itemsize == 1):
        return rounded(_f32_rounded_to_odd(value, signed), target)
    if value.is_float:
        return value.cast("fpext" if target == F64 else "fptrunc", element)
    return integer_to_float(value, signed, element)


def integer_to_float(value: Value, signed: bool, element: str) -> Value:
    if width(value.element) < 32:  # every CPU converts from s32
        value = value.resize("i32", signed)
        signed = True
    return value.cast("sitofp" if signed else "uitofp", element)


def _saturated(x: Value, dtype: DType) -> Value:
    low, high = integer_range(dtype)
    opcode = "fptoui" if low == 0 and BITS[dtype] >= 32 else "fptosi"
    whole = x.cast(opcode, f"i{max(32, BITS[dtype])}")  # poison out of range, where it is never selected
    whole = (x >= high).select(high, (x > low).select(whole, low))
    return (is_nan(x).select(0, whole) if low else whole).resize(register_type(dtype))


def _f32_rounded_to_odd(x: Value, signed: bool) -> Value:
    """An inexact result gets its last bit set, so that rounding it again to fewer bits is as good as rounding once."""
    if x.element == "float":
        return x
    if width(x.element) < 32:
        return integer_to_float(x, signed, "float")
    if x.element == "i64":  # f64 must hold it first: fold the low bits into a sticky one
        sticky = (x | (x & 0x7FF) + 0x7FF) & ~0x7FF
        x = (abs(x) if signed else x).compare("ult", 2**53).select(x, sticky)
    x = x if x.is_float else integer_to_float(x, signed, "double")
    nearest = x.cast("fptrunc", "float")
    back = nearest.cast("fpext", "double")
    toward_zero = nearest.bits - (abs(back) > abs(x)).resize("i32")
    return (toward_zero | back.compare("one", x).resize("i32")).as_float()
