"""Reading what users pass as NumPy arrays of our element types."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from ..support.errors import BadShape, BadType, BadValue, Error, hint_for_jax
from ..types import dtypes
from ..types.convert import convert
from ..types.dtypes import KIND, NAME, DType, as_dtype
from .resources import Resource, resource_array, resource_in
from .strings import string_array


def as_array(value: Any) -> Any:
    """What a kernel can take: an array of a known element type in native byte order, or a tuple of such."""
    if isinstance(value, tuple):
        return tuple(map(as_array, value))
    _refuse_mask(value)
    try:
        array = np.asarray(value)
    except Error:
        raise
    except (TypeError, ValueError) as error:
        raise BadType(f"cannot read a {type(value).__name__} as an array: {error}{hint_for_jax(value)}") from None
    if array.dtype == dtypes.STRING and not all(isinstance(item, bytes) for item in array.flat):
        if isinstance(value, np.ndarray | list):
            raise BadType(f"cannot read this {type(value).__name__} as an array: the dtype object is for `bytes` alone")
        cause = f"this {type(value).__name__} is neither an array nor a tuple, list or dict of arrays"
        raise BadType(cause + hint_for_jax(value))
    if array.dtype == dtypes.RESOURCE:
        resource_in(array)
    if array.dtype in NAME:
        return array
    return array.astype(as_dtype(array.dtype))


def as_array_like(value: Any, dtype: DType | None) -> Any:
    """`as_array`, except that a Python scalar is weak: it takes `dtype`, if that is of its kind or a wider one."""
    if dtype is None or type(value) not in (bool, int, float, complex):
        return as_array(value)
    return array_from(value, dtype) if weakly_fits(np.dtype(type(value)), dtype) else as_array(value)


def weakly_fits(weak: DType, dtype: DType) -> bool:
    wider = {"b": "biufc", "i": "iufc", "u": "iufc", "f": "fc", "c": "c", "o": ""}
    return KIND[dtype] in wider[KIND[weak]]


def array_from(values: Any, dtype: Any = None) -> np.ndarray:
    """`values` as an array of a known element type, which may be `values` itself. A conversion rounds once."""
    target = None if dtype is None else as_dtype(dtype)
    _refuse_mask(values)
    try:
        array = resource_array(values) if isinstance(values, Resource) else np.asarray(values)
    except Error:
        raise
    except (TypeError, ValueError) as error:
        raise BadShape(f"cannot read this {type(values).__name__} as an array: {error}") from None
    from_python = isinstance(values, list | tuple | int | str | bytes)
    if target == dtypes.STRING or (target is None and from_python and array.dtype.kind in "SU"):
        return string_array(values)
    if from_python and target is not None and KIND[target] in "iu":
        array = _exact_integers(values, array, target)
    if from_python and array.dtype == object and all(isinstance(item, int | float) for item in array.flat):
        if target is None or any(sys.float_info.max < abs(item) < math.inf for item in array.flat):
            raise BadValue("an integer past 64 bits needs a floating dtype, and must lie in the range of f64")
        array = array.astype(dtypes.F64)
    if array.dtype == object and not all(isinstance(item, bytes) for item in array.flat):
        raise BadType("the dtype object is not supported, unless every element is `bytes`")
    source = as_dtype(array.dtype)
    if source == dtypes.RESOURCE:
        resource_in(array)
    if target is not None and target != source and "o" in (KIND[source], KIND[target]):
        raise BadType(f"{NAME[source]} does not convert to {NAME[target]}")
    return convert(array.astype(source, copy=False), source if target is None else target)


def _exact_integers(values: Any, guess: np.ndarray, dtype: DType) -> np.ndarray:
    """NumPy reads `[2**63, 1]` as floats. Python's integers must arrive whole, or not at all."""
    exact = np.array(values, object)
    if not all(isinstance(item, int) for item in exact.flat):
        return guess
    low, high = dtypes.integer_range(dtype)
    for item in exact.flat:
        if not low <= item <= high:
            raise BadValue(f"{item} does not fit in {NAME[dtype]}")
    return exact.astype(dtypes.working_type(dtype))


def _refuse_mask(values: Any) -> None:
    # Only a subclass is worth a look, since `np.ma` takes milliseconds to load.
    if type(values) is not np.ndarray and isinstance(values, np.ndarray) and np.ma.isMaskedArray(values):
        raise BadType("a masked array would lose its mask: pass `x.filled(value)`")
