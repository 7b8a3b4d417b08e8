"""Ops that apply a region of scalars across arrays: `reduce` and `map`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core import regions
from ..core.graph import Computation
from ..core.interpreter import evaluate_mapped
from ..core.registry import Layouts, define
from ..core.traits import SCALAR, IndexMap, Trait
from ..support.errors import require
from ..types.convert import convert, widen
from ..types.dtypes import C64, C128, F32, F64, KIND, Array, DType, integer_range, working_type
from ..types.shape import Ints, Shape, array_shape
from ..types.tuples import one_or_tuple
from .rules import common_sizes, ranked, require_axes, require_body, same_positions

Combiner = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]

SHORT_RUN = 16  # so few elements are combined strictly left to right, as XLA does
# Each addition to a running total in f32 may be off by 2**-24 of it, and a sum may be off by 1e-4: that is 1,677
# additions. This many leave room for the few that join such runs.
LONGEST_RUN = 1024
_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def running_type(dtype: DType, additions: int) -> DType:
    """The type for a total of `dtype`'s values that takes so many additions, one after another."""
    dtype = working_type(dtype)
    return {F32: F64, C64: C128}.get(dtype, dtype) if additions > LONGEST_RUN else dtype


def reduced_input(operands: Sequence[Shape], body: Computation) -> tuple[Shape, list[DType]]:
    """Check a reduction's arrays, initial values and body. Gives the arrays' sizes and their types."""
    xs, inits = halves(operands)
    sizes = common_sizes(xs)
    types = [x.dtype for x in xs]
    for dtype, init in zip(types, inits):
        require(init.is_compatible_with(array_shape(dtype)), "the initial value {} must be {}", init, Shape(dtype))
    require_body(body, types * 2, types, "the body")
    return sizes, types


def halves(operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]


def one_or_several(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(map(np.asarray, results))


def ufunc_of(region: Computation) -> np.ufunc | None:
    """The associative NumPy function that a body is, but for the sign of a zero (see `with_zero_signs`)."""
    op = regions.single_op(region)
    if op is None or (op.name in ("maximum", "minimum") and KIND[region.root.shape.dtype] == "c"):
        return None
    return _UFUNCS.get(op.name)


def with_zero_signs(run: Callable[..., Any], ufunc: np.ufunc, *operands: Array) -> Array:
    """`run(ufunc, *operands)`, mended so that -0 counts as less than +0, which NumPy's extrema leave to chance."""
    result = np.asarray(run(ufunc, *operands))
    if ufunc in (np.maximum, np.minimum) and KIND[result.dtype] == "f" and (zeros := result == 0).any():
        negative = run(np.minimum if ufunc is np.maximum else np.maximum, *map(np.signbit, operands))
        return np.where(zeros, convert(np.where(negative, -0.0, 0.0), result.dtype), result)
    return result


def combiner(region: Computation) -> Combiner:
    return lambda left, right: evaluate_mapped(region, [*left, *right])


def fold(combine: Combiner, xs: Sequence[Array], start: Sequence[Array] | None = None) -> Sequence[Array]:
    """Combine along the first axis, in index order: neighbours pair up until few are left."""
    while (count := len(xs[0])) > SHORT_RUN:
        pairs = combine([x[: count - 1 : 2] for x in xs], [x[1::2] for x in xs])
        xs = [np.concatenate([pair, x[-1:]]) for pair, x in zip(pairs, xs)] if count % 2 else pairs
    rows = [[x[at, ...] for x in xs] for at in range(count)]
    return functools.reduce(combine, rows if start is None else [start, *rows])


def _reduce_shape(*operands: Shape, dimensions: Ints, to_apply: Computation) -> Shape:
    x, types = reduced_input(operands, to_apply)
    require_axes(dimensions, ranked(x), "dimensions")
    kept = [axis for axis in range(x.rank) if axis not in dimensions]
    return one_or_tuple([array_shape(dtype, [x.dims[axis] for axis in kept]) for dtype in types])


def _reduce_index_maps(*operands: Shape, dimensions: Ints, **_: Any) -> list[IndexMap]:
    axes = range(operands[0].rank)
    kept = {axis: at for at, axis in enumerate(axis for axis in axes if axis not in dimensions)}
    reduction_size = math.prod(operands[0].dims[axis] or 0 for axis in dimensions)
    count = len(operands) // 2
    return [IndexMap.following(map(kept.get, axes), reduction_size)] * count + [SCALAR] * count


@define(
    "reduce",
    "xs: Ts, inits: Us -> y",
    "dimensions: list(int)",
    "to_apply: func",
    shape=_reduce_shape,
    layouts=Layouts.NEAR,
    index_maps=_reduce_index_maps,
    traits=[Trait.REDUCES],
)
def reduce(*operands: Array, dimensions: Ints, to_apply: Computation) -> Any:
    """Combine the initial values, once and first, with the elements along `dimensions`."""
    xs, inits = halves(operands)
    x = xs[0]
    axes = tuple(sorted(dimensions))
    count = math.prod(x.shape[axis] for axis in axes)
    dims = [n for axis, n in enumerate(x.shape) if axis not in axes]

    def by_runs(x: Array) -> Array:
        return np.moveaxis(x, axes, range(len(axes))).reshape(count, *dims)

    def run(ufunc: np.ufunc, x: Array, init: Array) -> Any:
        first = next((axis for axis in axes if x.shape[axis] > 1), 0)
        if ufunc is np.add and x.dtype.kind in "fc" and SHORT_RUN < count != math.prod(x.shape[first:]):
            # NumPy adds pairwise only along the last axes. Along the others, its error grows with the count.
            return fold(lambda left, right: [left[0] + right[0]], [by_runs(x)], [init])[0]
        return ufunc.reduce(x, axes, x.dtype, initial=init[()])

    if ufunc := ufunc_of(to_apply):
        dense = np.asarray(widen(x), order="C")  # the order of a sum must not depend on strides
        return convert(with_zero_signs(run, ufunc, dense, widen(inits[0])), x.dtype)
    runs = list(map(by_runs, xs))
    if count > SHORT_RUN and (name := regions.arg_extremum(to_apply)):
        runs = _best_pair(name, *runs)
    return one_or_several(fold(combiner(to_apply), runs, [np.broadcast_to(init, dims) for init in inits]))


def _best_pair(name: str, values: Array, indices: Array) -> list[Array]:
    """What JAX's argmax or argmin body leaves of the first axis, as an axis of size 1."""
    wide = widen(values)
    first = getattr(np, name)(wide, 0, keepdims=True)
    best, index = np.take_along_axis(values, first, 0), np.take_along_axis(indices, first, 0)
    ties = wide == widen(best)
    if np.count_nonzero(ties) > np.count_nonzero(best == best):
        last = len(ties) - 1 - ties[::-1].argmax(0, keepdims=True)
        lowest = widen(indices).min(0, keepdims=True, where=ties, initial=integer_range(indices.dtype)[1])
        index = np.where(best == best, convert(lowest, indices.dtype), index)
        best = np.where(best == best, np.take_along_axis(values, last, 0), best)
    return [best, index]


def _map_shape(*xs: Shape, to_apply: Computation) -> Shape:
    sizes = common_sizes(xs)
    result = to_apply.root.shape
    require(not result.is_tuple, "the body must give one scalar, not {}", result)
    require_body(to_apply, [x.dtype for x in xs], [result.dtype], "the body")
    return sizes.with_dtype(result.dtype)


@define("map", "xs: Ts -> y", "to_apply: func", shape=_map_shape, layouts=Layouts.ALONG, index_maps=same_positions)
def map_(*xs: Array, to_apply: Computation) -> Array:
    """Apply a function on scalars at each position."""
    return evaluate_mapped(to_apply, xs)[0]
