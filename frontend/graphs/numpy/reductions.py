"""Reductions, means and cumulative sums."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from ....ir import ops
from ....ir.ops import deferred
from ....ir.program.trace import Value, type_of
from ....ir.signatures.arguments import axes_of, axis_of, integers, one_of, refuse_out, replaced
from ....ir.support.errors import require
from ....ir.types.dtypes import BF16, F16, F32, KIND, PRED, S64, U64, DType, as_dtype, real_type, working_type
from ....ir.types.shape import Ints
from .. import lax
from ..arrays.dispatch import LeftToJax, numpy_level, polymorphic, public
from ..arrays.promotion import broadcast, choose, convert, dtype_of, inexact, operand, promote, reshaped, stretch
from ..lax.reductions import accumulate, identity, reduce_with
from . import elementwise
from .elementwise import isnan
from .shaping import concatenate, ravel


def _over(axis: Any, keepdims: bool) -> dict[str, Any]:
    return {"axes": () if axis is None else integers(axis), "every": axis is None, "keepdims": bool(keepdims)}


@numpy_level(deferred.reduce)
def _reduce(x: Value, *, by: str, needs_element: bool, **over: Any) -> Value:
    axes = axes_of(None if over["every"] else over["axes"], x.ndim)
    lacks_element = needs_element and builtins.any(x.shape[axis] < 1 for axis in axes)
    require(not lacks_element, "an empty axis has no {}: give `initial`", by)
    return reshaped(reduce_with(deferred.COMBINERS[by], x, axes), deferred.reduced(type_of(x), **over).dims)


@numpy_level(deferred.count)
def _count(x: Value, *, axes: Ints, every: bool) -> Value:
    return convert(math.prod(x.shape[axis] for axis in axes_of(None if every else axes, x.ndim)), S64)


def _reduction(op: Any, x: Value, axis: Any, out: None, keepdims: bool, initial: Any = None, mask: Any = None) -> Value:
    refuse_out(out)
    needs_element = initial is None and op in (ops.maximum, ops.minimum)
    if mask is not None:
        require(not needs_element, "`where` needs `initial` too, since a {} has no identity", op.name)
        x = choose(mask, x, identity(op, x.dtype))
    result = _reduce(x, by=op.name, needs_element=needs_element, **_over(axis, keepdims))
    return result if initial is None else op(*broadcast([convert(initial, x.dtype), result]))


def _widest_integer(dtype: DType) -> DType:
    return {"b": S64, "i": S64, "u": U64}.get(KIND[dtype], dtype)


def _countable(dtype: DType) -> DType:
    return S64 if dtype == PRED else dtype


def _without_nan(a: Any, replacement: Any) -> Value:
    x = operand(a)
    return choose(isnan(x), replacement, x) if KIND[x.dtype] in "fc" else x


def _total(name: str, op: Any, nan: int | None = None) -> Callable[..., Value]:
    def function(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
        promote_integers: bool = True,
    ) -> Value:
        result = (
            (_widest_integer if promote_integers else _countable)(dtype_of(a)) if dtype is None else as_dtype(dtype)
        )
        # Spelled as JAX spells it, or XLA would accumulate this graph in 16 bits and `compare` would blame the sum.
        wide = F32 if dtype is None and result in (F16, BF16) else result
        x = convert(a if nan is None else _without_nan(a, nan), wide)
        return convert(_reduction(op, x, axis, out, keepdims, initial, where), result)

    return polymorphic(function, name)


def _extremum(name: str, op: Any, skips_nan: bool = False) -> Callable[..., Value]:
    def function(
        a: Any, axis: Any = None, out: None = None, keepdims: bool = False, initial: Any = None, where: Any = None
    ) -> Value:
        x = convert(a, dtype_of(a))
        if not skips_nan or KIND[x.dtype] not in "fc":
            return _reduction(op, x, axis, out, keepdims, initial, where)
        result = _reduction(op, _without_nan(x, identity(op, x.dtype)), axis, out, keepdims, initial, where)
        return choose(all(isnan(x), axis, keepdims=keepdims), math.nan, result) if initial is None else result

    return polymorphic(function, name)


def _quantifier(name: str, op: Any) -> Callable[..., Value]:
    def function(a: Any, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Any = None) -> Value:
        return _reduction(op, convert(a, PRED), axis, out, keepdims, None, where)

    return polymorphic(function, name)


sum = _total("sum", ops.add)
nansum = _total("nansum", ops.add, nan=0)
prod = _total("prod", ops.multiply)
nanprod = _total("nanprod", ops.multiply, nan=1)
max = amax = _extremum("max", ops.maximum)
min = amin = _extremum("min", ops.minimum)
nanmax = _extremum("nanmax", ops.maximum, True)
nanmin = _extremum("nanmin", ops.minimum, True)
all = _quantifier("all", ops.and_)
any = _quantifier("any", ops.or_)


def _samples(x: Value, axis: Any, keepdims: bool, mask: Any) -> Any:
    """The divisor of a mean: an int where it is known."""
    if mask is not None:
        return sum(broadcast([convert(mask, PRED), x])[0], axis, keepdims=keepdims)
    sizes: list[Any] = [None] if x.ndim is None else [x.shape[at] for at in axes_of(axis, x.ndim)]
    return _count(x, axes=_over(axis, False)["axes"], every=axis is None) if None in sizes else math.prod(sizes)


def _mean_types(a: Any, dtype: Any) -> tuple[DType, DType]:
    """The type of a mean, and the one that it is computed in."""
    result = inexact(dtype_of(a)) if dtype is None else as_dtype(dtype)
    return result, working_type(result)


@polymorphic
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False, *, where: Any = None
) -> Value:
    result, wide = _mean_types(a, dtype)
    x = convert(a, wide)
    total = _reduction(ops.add, x, axis, out, keepdims, None, where)
    return convert(lax.div(*broadcast([total, convert(_samples(x, axis, keepdims, where), wide)])), result)


_mean = mean  # var has an argument of that name


@polymorphic
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = None,
    mean: Any = None,
    correction: Any = None,
) -> Value:
    require(correction is None or ddof == 0, "give ddof or correction, not both")
    result, _ = _mean_types(a, dtype)
    x = convert(a, dtype_of(a) if KIND[dtype_of(a)] == "c" else working_type(inexact(result)))
    centred = x - (_mean(x, axis, keepdims=True, where=where) if mean is None else mean)
    squares = (centred * elementwise.conj(centred)).real
    total = _reduction(ops.add, squares, axis, out, keepdims, None, where)
    freedom = _samples(x, axis, keepdims, where) - (ddof if correction is None else correction)
    variance = total / convert(freedom, total.dtype)
    return convert(variance if (freedom > 0) is True else choose(freedom > 0, variance, math.nan), real_type(result))


def _like(model: Callable[..., Value], name: str, body: Callable[..., Value]) -> Callable[..., Value]:
    """A public function with the signature of `model`."""
    return polymorphic(functools.wraps(model)(body), name)


def _skipping_nan(function: Callable[..., Value]) -> Callable[..., Value]:
    def masked(a: Any, *args: Any, where: Any = None, **kwargs: Any) -> Value:
        return function(a, *args, where=~isnan(a) if where is None else ~isnan(a) & where, **kwargs)

    return _like(function, f"nan{function.__name__}", masked)


std = _like(var, "std", lambda *args, **kwargs: lax.sqrt(var(*args, **kwargs)))
nanmean, nanvar, nanstd = map(_skipping_nan, (mean, var, std))


@polymorphic
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, keepdims: bool = False) -> Any:
    x, weights = promote(a, True if weights is None else weights, to=inexact)
    if weights.ndim == 1 and x.ndim != 1:
        if not type_of(x).is_static:
            raise LeftToJax
        weights = lax.broadcast_in_dim(weights, x.shape, axes_of(axis, x.ndim))
    total = sum(broadcast([weights, x])[0], axis, keepdims=keepdims)
    result = sum(x * weights, axis, keepdims=keepdims) / total
    return (result, total) if returned else result


@polymorphic
def ptp(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Value:
    return max(a, axis, out, keepdims) - min(a, axis, out, keepdims)


@polymorphic
def count_nonzero(a: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return sum(convert(a, PRED), axis, keepdims=keepdims)


@polymorphic
def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Value:
    return all(elementwise.isclose(a, b, rtol, atol, equal_nan))


@polymorphic
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Value:
    """Unknown sizes must turn out equal, as in any elementwise op of `lax`."""
    a, b = promote(a1, a2)
    if not type_of(a).is_compatible_with(type_of(b)):
        return operand(False)
    is_equal = ops.compare(a, b, direction="EQ")
    return all(is_equal | (isnan(a) & isnan(b)) if equal_nan else is_equal)


@numpy_level(deferred.argmax)
def _argmax(x: Value, *, largest: bool, **over: Any) -> Value:
    flat, (axis,) = (ravel(x), (0,)) if over["every"] else (x, over["axes"])
    found = (lax.argmax if largest else lax.argmin)(flat, axis, S64)
    return reshaped(found, deferred.reduced(type_of(x), **over).dims)


def _position(name: str, largest: bool, skips_nan: bool = False) -> Callable[..., Value]:
    def function(a: Any, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Value:
        refuse_out(out)
        x = convert(a, dtype_of(a))
        over = _over(axis if axis is None else operator.index(axis), bool(keepdims))
        if not skips_nan:
            return _argmax(x, largest=largest, **over)
        found = _argmax(_without_nan(x, -math.inf if largest else math.inf), largest=largest, **over)
        return choose(all(isnan(x), axis, keepdims=keepdims), -1, found)

    return polymorphic(function, name)


argmax = _position("argmax", True)
nanargmax = _position("nanargmax", True, skips_nan=True)
argmin = _position("argmin", False)
nanargmin = _position("nanargmin", False, skips_nan=True)


@numpy_level(deferred.accumulate)
def _accumulate(x: Value, *, by: str, axis: int) -> Value:
    return accumulate(deferred.COMBINERS[one_of(by, deferred.COMBINERS, "a reduction's op")], x, axis)


def _cumulative(name: str, op: Any, nan: int | None = None) -> Callable[..., Value]:
    def function(a: Any, axis: int | None = None, dtype: Any = None, out: None = None) -> Value:
        refuse_out(out)
        dtype = _countable(dtype_of(a)) if dtype is None else as_dtype(dtype)
        x = convert(a if nan is None else _without_nan(a, nan), dtype)
        return _accumulate(ravel(x) if axis is None or x.ndim == 0 else x, by=op.name, axis=axis or 0)

    return polymorphic(function, name)


cumsum = _cumulative("cumsum", ops.add)
nancumsum = _cumulative("nancumsum", ops.add, nan=0)
cumprod = _cumulative("cumprod", ops.multiply)
nancumprod = _cumulative("nancumprod", ops.multiply, nan=1)


def _array_api_cumulative(name: str, op: Any, default: Callable[[DType], DType]) -> Callable[..., Value]:
    def function(x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Value:
        x = convert(x, as_dtype(dtype) if dtype is not None else default(dtype_of(x)))
        require(axis is not None or x.ndim == 1, "{} needs an axis for {}", name, x)
        edges = replaced([(0, 0, 0)] * x.ndim, axis_of(axis or 0, x.ndim), (int(include_initial), 0, 0))
        return lax.pad(accumulate(op, x, axis or 0), identity(op, x.dtype), edges)

    return public(function, name)


cumulative_sum = _array_api_cumulative("cumulative_sum", ops.add, _widest_integer)
cumulative_prod = _array_api_cumulative("cumulative_prod", ops.multiply, _countable)


@public
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    x = operand(a)
    axis = axis_of(axis, x.ndim)
    require(n >= 0, "the order of a difference must not be negative, but is {}", n)
    if n:
        parts = [operand(part) for part in (prepend, x, append) if part is not None]
        x = concatenate([part if part.ndim else stretch(part, replaced(x.shape, axis, 1)) for part in parts], axis)
    for _ in range(n):
        later, earlier = (x[(slice(None),) * axis + (part,)] for part in (slice(1, None), slice(-1)))
        x = later != earlier if x.dtype == PRED else later - earlier
    return x


__all__ = ["all", "allclose", "amax", "amin", "any", "argmax", "argmin", "array_equal", "average", "count_nonzero"]
__all__ += ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff", "max", "mean", "min", "nanargmax"]
__all__ += ["nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum"]
__all__ += ["nanvar", "prod", "ptp", "std", "sum", "var"]
