"""The names of element types, and questions about them."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ...ir.dtypes import KIND, NUMERIC, DType, as_dtype
from ...ir.trace import Node, Tracer, Value
from ..array_functions.dispatch import exports, polymorphic
from ..array_functions.promotion import common_type
from .creation import asarray
from .shaping import ndim

_ABSTRACT = {
    np.generic: "biufc",
    np.number: "iufc",
    np.integer: "iu",
    np.signedinteger: "i",
    np.unsignedinteger: "u",
    np.inexact: "fc",
    np.floating: "f",
    np.complexfloating: "c",
}


class _ScalarType(type):
    """Like `np.float32`, it stands for its dtype and converts when it is called; but it also takes tracers."""

    dtype: DType

    def __call__(cls, x: Any) -> Value:
        return asarray(x, cls.dtype)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.dtype.type or (isinstance(other, np.dtype) and other == cls.dtype)

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)


_SCALAR_TYPES = {dtype.name: _ScalarType(dtype.name, (), {"dtype": dtype}) for dtype in NUMERIC}
_ALIASES = {
    "bool_": "bool",
    "complex_": "complex128",
    "uint": "uint64",
    "int_": "int64",
    "float_": "float64",
    "single": "float32",
    "double": "float64",
}
TYPE_NAMES: dict[str, Any] = {
    **_SCALAR_TYPES,
    **{alias: _SCALAR_TYPES[name] for alias, name in _ALIASES.items()},
    **{abstract.__name__: abstract for abstract in _ABSTRACT},
}


def _example(like: Any) -> Any:
    """A value that promotes as `like` does, which is a value or a type."""
    if any(like is kind for kind in (bool, int, float, complex)):
        return like(0)
    return np.zeros((), as_dtype(like)) if isinstance(like, str | type | np.dtype) else like


@polymorphic
def result_type(*args: Any) -> DType:
    return common_type(*map(_example, args))[0]


@polymorphic
def promote_types(a: Any, b: Any) -> DType:
    return result_type(a, b)


@polymorphic
def issubdtype(arg1: Any, arg2: Any) -> bool:
    kinds = _ABSTRACT.get(arg1) if isinstance(arg1, type) else None
    if isinstance(arg2, type) and arg2 in _ABSTRACT:
        return set(kinds or KIND[as_dtype(arg1)]) <= set(_ABSTRACT[arg2])
    return kinds is None and as_dtype(arg1) == as_dtype(arg2)


@polymorphic
def finfo(dtype: Any) -> Any:
    return ml_dtypes.finfo(result_type(dtype))


@polymorphic
def iinfo(int_type: Any) -> Any:
    return ml_dtypes.iinfo(result_type(int_type))


@polymorphic
def iscomplexobj(x: Any) -> bool:
    return KIND[result_type(x)] == "c"


@polymorphic
def isscalar(element: Any) -> bool:
    arraylike = isinstance(element, Tracer | Node) or hasattr(element, "__array__")
    return ndim(element) == 0 if arraylike else np.isscalar(element)


__all__ = exports(globals())
