"""Element types. Each is a NumPy dtype, known in text by HLO's name for it."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ..support.errors import BadType, hint_for_jax

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]

PRED, S8, S32, S64, U8, U32, U64 = map(np.dtype, ("?", "i1", "i4", "i8", "u1", "u4", "u8"))
F16, F32, F64, C64, C128 = map(np.dtype, ("f2", "f4", "f8", "c8", "c16"))
BF16 = np.dtype(ml_dtypes.bfloat16)
STRING = np.dtype(object)  # each element is a `bytes`
RESOURCE = np.dtype([("resource", object)])
TOKEN = np.dtype([("token", "u1")])


def _integers(letter: str, prefix: str) -> dict[str, DType]:
    return {
        f"{letter}{n}": np.dtype(getattr(ml_dtypes if n < 8 else np, f"{prefix}{n}")) for n in (2, 4, 8, 16, 32, 64)
    }


_SMALL_FLOATS = {
    name.replace("float", "f").replace("_", ""): np.dtype(getattr(ml_dtypes, name))
    for name in dir(ml_dtypes)
    if name.startswith(("float4_", "float6_", "float8_"))
}
_BY_KIND: dict[str, dict[str, DType]] = {
    "b": {"pred": PRED},
    "i": _integers("s", "int"),
    "u": _integers("u", "uint"),
    "f": {**_SMALL_FLOATS, "f16": F16, "bf16": BF16, "f32": F32, "f64": F64},
    "c": {"c64": C64, "c128": C128},
    "o": {"string": STRING, "resource": RESOURCE, "token": TOKEN},
}
BY_NAME = {name: dtype for types in _BY_KIND.values() for name, dtype in types.items()}
NAME = {dtype: name for name, dtype in BY_NAME.items()}
# NumPy's own `dtype.kind` calls most of ml_dtypes "V". Here: b(ool), i(nt), u(nsigned), f(loat), c(omplex), o(paque).
KIND = {dtype: kind for kind, types in _BY_KIND.items() for dtype in types.values()}
NUMERIC = tuple(dtype for dtype, kind in KIND.items() if kind != "o")
_INFO = {"f": ml_dtypes.finfo, "i": ml_dtypes.iinfo, "u": ml_dtypes.iinfo}
BITS = {dtype: _INFO[kind](dtype).bits if kind in _INFO else 8 * dtype.itemsize for dtype, kind in KIND.items()}
_CANONICAL = {dtype: dtype for dtype in NAME}


def as_dtype(like: Any) -> DType:
    """The element type for a dtype, a scalar type, or a name (HLO's first, then NumPy's), in native byte order."""
    if isinstance(like, str) and like in BY_NAME:
        return BY_NAME[like]
    try:
        dtype = np.dtype(like)
    except (TypeError, ValueError):
        raise BadType(f"{like!r} is not an element type{hint_for_jax(like)}") from None
    known = _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if known is None:
        raise BadType(f"the dtype {dtype} is not supported")
    return known


def is_narrow_float(dtype: DType) -> bool:
    return KIND[dtype] == "f" and dtype.itemsize < 4


def working_type(dtype: DType) -> DType:
    """The type that NumPy computes and accumulates `dtype` in: f32 for narrow floats, a byte for narrow integers."""
    return _WORKING.get(dtype, dtype)


_WORKING = {dtype: F32 for dtype in NUMERIC if is_narrow_float(dtype)} | {
    dtype: S8 if KIND[dtype] == "i" else U8 for dtype in NUMERIC if KIND[dtype] in "iu" and BITS[dtype] < 8
}


def real_type(dtype: DType) -> DType:
    if dtype == C64:
        return F32
    return F64 if dtype == C128 else dtype


def unsigned_type(dtype: DType) -> DType:
    """The unsigned integer that fills as many bytes."""
    return np.dtype(f"u{dtype.itemsize}")


def integer_range(dtype: DType) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)
