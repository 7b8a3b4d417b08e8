"""Questions about element types."""

from __future__ import annotations

import abc
from typing import Any

import ml_dtypes
import numpy as np

from ....ir.program.trace import Node, Tracer
from ....ir.types.dtypes import KIND, DType, as_dtype
from ..arrays.dispatch import polymorphic
from ..arrays.promotion import common_type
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


class ndarray(abc.ABC):  # noqa: B024
    """For `isinstance`: an array, traced or not."""


ndarray.register(np.ndarray)
ndarray.register(Tracer)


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


__all__ = ["finfo", "iinfo", "iscomplexobj", "isscalar", "issubdtype", "ndarray", "promote_types", "result_type"]
