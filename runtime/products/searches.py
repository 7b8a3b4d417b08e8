"""Searching an array for a NaN or an infinity, which a fast path may treat differently from the reference kernel."""

from __future__ import annotations

import math

from ...ir.types.dtypes import F32, F64, DType
from ..llvm.conversions import storage_type
from ..llvm.writer import Function, Unit, Value
from .gemm_kernels import read


def is_not_finite(array: Value, dtype: DType, index: Value, lanes: int = 1) -> Value:
    number = read(array.offset(index, storage_type(dtype)), dtype, F64 if dtype == F64 else F32, lanes)
    return abs(number).compare("uge", math.inf)


def any_not_finite(array: Value, dtype: DType, count: Value | int) -> Value:
    """Among `count` real floats."""
    f = array.function
    return f.call(f.unit.link(find_not_finite, dtype), "i32", array, f.value("i64", count)).compare("ne", 0)


def find_not_finite(unit: Unit, name: str, dtype: DType) -> None:
    f = Function(unit, name, {"array": "ptr", "count": "i64"}, "i32", flags="")
    array, count = f.parameters
    lanes = unit.vector_bytes // max(dtype.itemsize, F32.itemsize)
    whole = count & -lanes
    with f.loop(0, whole, lanes, [f.value("i32", 0, lanes)]) as i:
        i.carried = [i.carried[0] | is_not_finite(array, dtype, i.index, lanes).resize("i32", signed=True)]
    with f.loop(whole, count, carried=[(i.carried[0] < 0).any()]) as i:
        i.carried = [i.carried[0] | is_not_finite(array, dtype, i.index)]
    f.do(f"ret {i.carried[0].resize('i32')}")
