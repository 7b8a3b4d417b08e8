"""Sorting, order statistics and searching."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....ir.ops import deferred
from ....ir.program.trace import Node, Tracer, Value, type_of
from ....ir.signatures.arguments import axes_of, axis_of, integers, one_of, refuse_out
from ....ir.support.errors import BadType, require
from ....ir.types.bounds import limits
from ....ir.types.dtypes import PRED, S32, S64
from ....ir.types.sizes import MAX_SIZE
from .. import lax
from ..arrays.dispatch import numpy_level, polymorphic, public
from ..arrays.promotion import choose, convert, dtype_of, inexact, operand, promote, reshaped
from ..lax.reductions import sorts_before
from .creation import zeros
from .elementwise import isnan
from .shaping import flip, moveaxis, ravel, stack


@numpy_level(deferred.sort)
def _sort(x: Value, *, axis: int, descending: bool, positions: bool) -> Value:
    axis = axis_of(axis, x.ndim)
    flipped = (axis,) if descending else ()
    if not positions:
        return flip(lax.sort(x, axis), flipped)
    counts = lax.broadcasted_iota(S64, x.shape, axis)
    return flip(lax.sort((flip(x, flipped), flip(counts, flipped)), axis)[1], flipped)


@polymorphic
def sort(a: Any, axis: int | None = -1, *, stable: bool = True, descending: bool = False) -> Value:
    x = ravel(a) if axis is None else operand(a)
    return _sort(x, axis=axis or 0, descending=bool(descending), positions=False)


@polymorphic
def argsort(
    a: Any, axis: int | None = -1, *, stable: bool = True, descending: bool = False, dtype: Any = None
) -> Value:
    x = convert(ravel(a) if axis is None else a, dtype_of(a))
    return _sort(x, axis=axis or 0, descending=bool(descending), positions=True).astype(dtype or S64)


@public
def quantile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Value:
    refuse_out(out)
    (x,) = promote(a, to=inexact)
    (q,) = promote(q, to=inexact)
    axes = axes_of(axis, x.ndim)
    count = math.prod(x.shape[at] for at in axes)
    kept = [n for at, n in enumerate(x.shape) if at not in axes]
    require(count, "an empty axis has no quantile")
    rows = sort(reshaped(moveaxis(x, axes, range(len(axes))), (count, *kept)), 0)
    place = q * (count - 1)
    low, high = (rows[convert(edge(place), S64).clip(0)] for edge in (lax.floor, lax.ceil))
    share = reshaped(place - lax.floor(place), q.shape + (1,) * len(kept))
    methods = {
        "linear": lambda: convert(low, q.dtype) * (1 - share) + convert(high, q.dtype) * share,
        "lower": lambda: low,
        "higher": lambda: high,
        "nearest": lambda: choose(share <= 0.5, low, high),
        "midpoint": lambda: (low + high) * 0.5,
    }
    result = choose(isnan(rows[-1]), math.nan, convert(methods[one_of(method, methods, "the method")](), x.dtype))
    sizes = [1 if at in axes else size for at, size in enumerate(x.shape)] if keepdims else kept
    return reshaped(result, (*q.shape, *sizes))


@public
def percentile(a: Any, q: Any, *args: Any, **kwargs: Any) -> Value:
    return quantile(a, operand(q) / 100, *args, **kwargs)


@public
def median(a: Any, axis: Any = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False) -> Value:
    return quantile(a, 0.5, axis, out, method="midpoint", keepdims=keepdims)


@polymorphic
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None, *, method: str = "scan") -> Value:
    """A binary search for every value at once, in a step for each bit of the size."""
    table, values = promote(a if sorter is None else operand(a)[sorter], v)
    require(table.ndim == 1, "searchsorted looks in a vector, not in {}", table)
    left = one_of(side, ("left", "right"), "the side") == "left"
    found = lax.full_like(values, 0, S64)
    (most,) = limits(type_of(table))
    most = MAX_SIZE if most is None else most
    size = lax.dimension_size(table, 0) if table.size is None else table.size
    for bit in reversed(range(most.bit_length())):
        further = found + (1 << bit)
        probe = table[further - 1]
        passed = sorts_before([probe], [values]) if left else ~sorts_before([values], [probe])
        found = choose(passed & (further <= size), further, found)
    return convert(found, S32 if most < 2**31 else S64)


@public
def unravel_index(indices: Any, shape: Any) -> tuple[Value, ...]:
    dims = integers(shape)
    flat = operand(indices)
    flat = flat.clip(-math.prod(dims), math.prod(dims) - 1)
    return tuple(flat // math.prod(dims[axis + 1 :]) % size for axis, size in enumerate(dims))


@public
def nonzero(a: Any, *, size: int | None = None, fill_value: Any = None) -> tuple[Value, ...]:
    if size is None and isinstance(a, Tracer | Node):
        raise BadType(f"the result's size would depend on the values of {a!r}: give `size`")
    size = int(np.count_nonzero(a)) if size is None else size
    mask = convert(a, PRED)
    require(mask.ndim, "nonzero needs at least one axis")
    flat = ravel(mask)
    found = (zeros(size, S64) - 1).at[choose(flat, flat.cumsum() - 1, size)].set(lax.iota(S64, flat.size))
    fills = fill_value if isinstance(fill_value, tuple) else [0 if fill_value is None else fill_value] * mask.ndim
    positions = zip(unravel_index(found, mask.shape), fills, strict=True)
    return tuple(choose(found < 0, fill, position) for position, fill in positions)


@public
def flatnonzero(a: Any, *, size: int | None = None, fill_value: Any = None) -> Value:
    return nonzero(a.ravel(), size=size, fill_value=fill_value)[0]


@public
def argwhere(a: Any, *, size: int | None = None, fill_value: Any = None) -> Value:
    if operand(a).ndim == 0:
        return argwhere(a.reshape(1) if hasattr(a, "reshape") else np.reshape(a, 1), size=size)[:, :0]
    return stack(nonzero(a, size=size, fill_value=fill_value), 1)


@polymorphic
def where(condition: Any, x: Any = None, y: Any = None, /, *, size: int | None = None, fill_value: Any = None) -> Any:
    require((x is None) == (y is None), "where takes a condition, and both values or neither")
    return nonzero(condition, size=size, fill_value=fill_value) if x is None else choose(condition, x, y)


__all__ = ["argsort", "argwhere", "flatnonzero", "median", "nonzero", "percentile", "quantile", "searchsorted", "sort"]
__all__ += ["unravel_index", "where"]
