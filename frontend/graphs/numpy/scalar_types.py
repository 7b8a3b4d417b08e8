"""The names of element types."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np
from numpy import complexfloating, floating, generic, inexact, integer, number, signedinteger, unsignedinteger

from ....ir.program.trace import Value
from ....ir.types.dtypes import NUMERIC, DType
from .creation import asarray


class _ScalarType(type):
    """Like `np.float32`, it stands for its dtype and converts when it is called; but it also takes tracers."""

    dtype: DType

    def __call__(cls, x: Any) -> Value:
        return asarray(x, cls.dtype)

    def __eq__(cls, other: object) -> builtins.bool:
        return other is cls or other is cls.dtype.type or (isinstance(other, np.dtype) and other == cls.dtype)

    def __ne__(cls, other: object) -> builtins.bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)


BY_NAME: dict[str, Any] = {dtype.name: _ScalarType(dtype.name, (), {"dtype": dtype}) for dtype in NUMERIC}


def _named(names: str) -> list[Any]:
    return [BY_NAME[name] for name in names.split()]


bool = bool_ = BY_NAME["bool"]
int2, int4, int8, int16, int32, int64 = _named("int2 int4 int8 int16 int32 int64")
uint2, uint4, uint8, uint16, uint32, uint64 = _named("uint2 uint4 uint8 uint16 uint32 uint64")
bfloat16, float16, float32, float64 = _named("bfloat16 float16 float32 float64")
complex64, complex128 = _named("complex64 complex128")
float4_e2m1fn, float6_e2m3fn, float6_e3m2fn = _named("float4_e2m1fn float6_e2m3fn float6_e3m2fn")
float8_e3m4, float8_e4m3, float8_e4m3b11fnuz = _named("float8_e3m4 float8_e4m3 float8_e4m3b11fnuz")
float8_e4m3fn, float8_e4m3fnuz, float8_e5m2 = _named("float8_e4m3fn float8_e4m3fnuz float8_e5m2")
float8_e5m2fnuz, float8_e8m0fnu = _named("float8_e5m2fnuz float8_e8m0fnu")
int_ = int64
uint = uint64
single = float32
double = float64
float_ = float64
complex_ = complex128
csingle = complex64
cdouble = complex128

__all__ = ["bfloat16", "bool", "bool_", "complex64", "complex128", "complex_", "complexfloating", "double"]
__all__ += ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]
__all__ += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float16"]
__all__ += ["float32", "float64", "float_", "floating", "generic", "inexact", "int2", "int4", "int8", "int16", "int32"]
__all__ += ["int64", "int_", "integer", "number", "signedinteger", "single", "uint", "uint2", "uint4", "uint8"]
__all__ += ["cdouble", "csingle", "uint16", "uint32", "uint64", "unsignedinteger"]
