"""Reductions, windows and sorts. Their regions are spelled as JAX spells them, which the back ends recognize."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import optree

from ....ir import ops
from ....ir.core.graph import Computation
from ....ir.core.registry import Op
from ....ir.program.trace import Tracer, Value, trace_region, type_of, unpack
from ....ir.signatures.arguments import axis_of, integers, one_of, other_axes, replaced
from ....ir.support.errors import require
from ....ir.types.convert import extremes
from ....ir.types.dtypes import KIND, DType, as_dtype, real_type
from ....ir.types.layout import ceil_div, inverse
from ....ir.types.shape import Ints, array_shape
from ....ir.types.tuples import pack
from ..arrays import promotion
from ..arrays.dispatch import LeftToJax, polymorphic, public
from ..arrays.promotion import apply, choose, convert, filled, like, match, permuted
from .control import scan
from .elementwise import exp, in_f32, log1p, select
from .movement import broadcasted_iota, concatenate, expand_dims, pad, rev, slice_in_dim, squeeze


def identity(op: Op, dtype: DType) -> Value:
    """The constant that `op` leaves every element alone with."""
    if op in (ops.maximum, ops.minimum):
        limit = extremes(real_type(dtype))[op is ops.minimum]
        return convert(complex(limit, limit) if KIND[dtype] == "c" else limit, dtype)
    return convert({ops.multiply: 1, ops.and_: -1}.get(op, 0), dtype)


def _region(function: Callable[..., Value], operands: Sequence[Value]) -> Computation:
    return trace_region(function, [array_shape(x.dtype) for x in operands] * 2)


def _reduction(operands: Any, init_values: Any, computation: Callable[..., Any]) -> tuple[list[Value], Any, Any]:
    """The flat operands of a reduction over pytrees, its region, and the tree of its results."""
    leaves, tree = optree.tree_flatten(operands)
    inits, init_tree = optree.tree_flatten(init_values)
    require(tree == init_tree and leaves, "the operands are {}, but the initial values {}", tree, init_tree)
    arrays = list(map(promotion.operand, leaves))
    traced = [isinstance(init, Tracer) and not init.weak_type for init in inits]
    inits = [match(x, init)[1] if fixed else convert(init, x.dtype) for x, init, fixed in zip(arrays, inits, traced)]

    def combine(*scalars: Value) -> Value:
        halves = tree.unflatten(scalars[: len(leaves)]), tree.unflatten(scalars[len(leaves) :])
        results = optree.tree_leaves(computation(*halves))
        require(len(results) == len(leaves), "the computation gives {} results, not {}", len(results), len(leaves))
        results = [match(result, scalar)[0] for result, scalar in zip(results, scalars)]
        return pack(results)

    return [*arrays, *inits], _region(combine, arrays), tree


@public
def reduce(operands: Any, init_values: Any, computation: Callable[..., Any], dimensions: Sequence[int]) -> Any:
    flat, region, tree = _reduction(operands, init_values, computation)
    results = unpack(ops.reduce(*flat, dimensions=tuple(sorted(integers(dimensions))), to_apply=region))
    return tree.unflatten(map(like, results, flat))


def reduce_with(op: Op, x: Value, axes: Sequence[int]) -> Value:
    if not axes:
        return x
    return like(ops.reduce(x, identity(op, x.dtype), dimensions=tuple(sorted(axes)), to_apply=_region(op, [x])), x)


def _reduce(name: str, op: Op) -> Callable[..., Value]:
    def function(operand: Any, axes: Sequence[int]) -> Value:
        return reduce_with(op, promotion.operand(operand), integers(axes))

    return public(function, name)


reduce_sum = _reduce("reduce_sum", ops.add)
reduce_prod = _reduce("reduce_prod", ops.multiply)
reduce_max = _reduce("reduce_max", ops.maximum)
reduce_min = _reduce("reduce_min", ops.minimum)
reduce_and = _reduce("reduce_and", ops.and_)
reduce_or = _reduce("reduce_or", ops.or_)
reduce_xor = _reduce("reduce_xor", ops.xor)


def _position_of_extreme(operand: Any, axis: int, index_dtype: Any, direction: str) -> Value:
    (x,) = match(operand)
    dtype = as_dtype(index_dtype)
    axis = axis_of(axis, x.ndim)
    require(x.shape[axis] > 0, "an empty axis has no largest or smallest element")
    require(KIND[dtype] in "iu", "an index must be an integer, not {}", dtype)

    def better(value: Value, index: Value, best: Value, best_index: Value) -> tuple[Value, Value]:
        wins = ops.compare(value, best, direction=direction) | (value != value)
        comes_first = wins | ((value == best) & (index < best_index))
        return ops.select(wins, value, best), ops.select(comes_first, index, best_index)

    operands = x, broadcasted_iota(dtype, x.shape, axis)
    inits = identity(ops.maximum if direction == "GT" else ops.minimum, x.dtype), convert(0, dtype)
    both = ops.reduce(*operands, *inits, dimensions=(axis,), to_apply=_region(better, operands))
    return ops.get_tuple_element(both, index=1)


@public
def argmax(operand: Any, axis: int, index_dtype: Any) -> Value:
    return _position_of_extreme(operand, axis, index_dtype, "GT")


@public
def argmin(operand: Any, axis: int, index_dtype: Any) -> Value:
    return _position_of_extreme(operand, axis, index_dtype, "LT")


@public
def padtype_to_pads(
    in_shape: Sequence[int], window_shape: Sequence[int], window_strides: Sequence[int], padding: str
) -> list[tuple[int, int]]:
    kind = one_of(padding.upper(), ("VALID", "SAME", "SAME_LOWER"), "the padding")
    pads = []
    for size, window, stride in zip(*map(integers, (in_shape, window_shape, window_strides)), strict=True):
        total = 0 if kind == "VALID" else max(0, (ceil_div(size, stride) - 1) * stride + window - size)
        low = total - total // 2 if kind == "SAME_LOWER" else total // 2
        pads.append((low, total - low))
    return pads


def dilated(sizes: Sequence[int], factors: Sequence[int]) -> Ints:
    return tuple(max(0, (size - 1) * factor + 1) for size, factor in zip(sizes, factors, strict=True))


def window_attrs(
    dims: Ints, window: Ints, strides: Any, padding: Any, base_dilation: Any = None, window_dilation: Any = None
) -> dict[str, Ints]:
    """What HLO says of a window, apart from its size."""
    strides, lhs_dilate, rhs_dilate = (
        (1,) * len(dims) if given is None else integers(given) for given in (strides, base_dilation, window_dilation)
    )
    if isinstance(padding, str):
        padding = padtype_to_pads(dims, dilated(window, rhs_dilate), strides, padding)
    pairs = [integers(pair) for pair in padding]
    require(all(len(pair) == 2 for pair in pairs), "the padding is a name or (low, high) pairs, not {}", padding)
    low, high = (tuple(pair[side] for pair in pairs) for side in range(2))
    return dict(window_stride=strides, pad_low=low, pad_high=high, lhs_dilate=lhs_dilate, rhs_dilate=rhs_dilate)


@public
def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[..., Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Any = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    flat, region, tree = _reduction(operand, init_value, computation)
    window = integers(window_dimensions)
    attrs = window_attrs(flat[0].shape, window, window_strides, padding, base_dilation, window_dilation)
    results = unpack(ops.reduce_window(*flat, to_apply=region, window_size=window, **attrs))
    return tree.unflatten(map(like, results, flat))


def accumulate(op: Op, x: Value, axis: int, reverse: bool = False) -> Value:
    axis = axis_of(axis, x.ndim)
    size = x.shape[axis]
    if size == 0:
        return x
    padding = replaced([(0, 0)] * x.ndim, axis, (0, size - 1) if reverse else (size - 1, 0))
    return like(reduce_window(x, identity(op, x.dtype), op, replaced([1] * x.ndim, axis, size), None, padding), x)


def _cumulative(name: str, op: Op) -> Callable[..., Value]:
    def function(operand: Any, axis: int = 0, reverse: bool = False) -> Value:
        return accumulate(op, promotion.operand(operand), axis, reverse)

    return public(function, name)


cumsum = _cumulative("cumsum", ops.add)
cumprod = _cumulative("cumprod", ops.multiply)
cummax = _cumulative("cummax", ops.maximum)
cummin = _cumulative("cummin", ops.minimum)


def log_add_exp(x: Value, y: Value, scale: float = 1.0) -> Value:
    """log(exp(x) + exp(y)) with no overflow, in the base whose natural logarithm is `scale`."""
    large = apply(ops.maximum, x, y)
    gap = apply(ops.minimum, x, y) - large
    excess = log1p(exp(gap)) if scale == 1 else log1p(exp(gap * scale)) / scale
    result = choose(gap != gap, x + y, large + excess)
    if KIND[x.dtype] != "c":
        return result
    turn = 2 * math.pi / scale  # the principal value
    return result - 1j * turn * (result.imag / turn).round()


@public
def cumlogsumexp(operand: Any, axis: int = 0, reverse: bool = False) -> Value:
    return in_f32(lambda x: associative_scan(log_add_exp, x, reverse, axis), *match(operand))


@polymorphic
def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Every prefix, by combining neighbours, scanning those, and filling in the rest: linear work."""
    leaves, tree = optree.tree_flatten(optree.tree_map(promotion.operand, elems))
    axis = axis_of(axis, leaves[0].ndim)
    if any(x.shape[axis] is None for x in leaves):
        return _scan_in_order(fn, tree.unflatten(leaves), reverse, axis)
    if not all(type_of(x).is_static for x in leaves):
        raise LeftToJax
    require(len({x.shape[axis] for x in leaves}) == 1, "the arrays differ in size on axis {}", axis)

    def combine(left: list[Value], right: list[Value]) -> list[Value]:
        return optree.tree_leaves(fn(tree.unflatten(left), tree.unflatten(right)))

    def part(xs: list[Value], start: int, limit: int | None, stride: int = 1) -> list[Value]:
        return [slice_in_dim(x, start, limit, stride, axis) for x in xs]

    def spread(x: Value, start: int, size: int) -> Value:
        """`x` at every second place of `size`."""
        edges = replaced([(0, 0, 0)] * x.ndim, axis, (start, (size + 1 + start) % 2, 1))
        return pad(x, convert(0, x.dtype, x.weak_type), edges)

    def interleave(first: Value, even: Value, odd: Value, size: int) -> Value:
        even, odd = spread(concatenate([first, even], axis), 0, size), spread(odd, 1, size)
        return choose(broadcasted_iota("s64", even.shape, axis) & 1 == 0, even, odd)

    def prefixes(xs: list[Value]) -> list[Value]:
        size = xs[0].shape[axis]
        if size < 2:
            return xs
        odd = prefixes(combine(part(xs, 0, -1, 2), part(xs, 1, None, 2)))
        even = combine(part(odd, 0, (size - 1) // 2), part(xs, 2, None, 2))
        return list(map(functools.partial(interleave, size=size), part(xs, 0, 1), even, odd))

    flipped = (axis,) if reverse else ()
    return tree.unflatten(rev(x, flipped) for x in prefixes([rev(x, flipped) for x in leaves]))


def _scan_in_order(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool, axis: int) -> Any:
    """For an unknown length, which cannot be halved while tracing. `fn` gets one element of the axis at a time."""

    def to_front(x: Value) -> Value:
        return permuted(x, [axis, *other_axes((axis,), x.ndim)])

    def step(carry: Any, row: Any) -> Any:
        is_first, total = carry
        row = optree.tree_map(lambda x: expand_dims(x, (axis,)), row)
        total = optree.tree_map(functools.partial(select, is_first), row, fn(total, row))
        return (False, total), optree.tree_map(lambda x: squeeze(x, (axis,)), total)

    start = optree.tree_map(lambda x: x[(slice(None),) * axis + (0, None)], elems)
    totals = scan(step, (True, start), optree.tree_map(to_front, elems), reverse=reverse)[1]
    return optree.tree_map(lambda x: permuted(x, inverse([axis, *other_axes((axis,), x.ndim)])), totals)


def sort_keys(x: Value) -> list[Value]:
    """Keys whose total order is NumPy's: the zeros are equal, and every NaN comes last."""
    if KIND[x.dtype] == "c":
        return sort_keys(ops.real(x)) + sort_keys(ops.imag(x))
    if KIND[x.dtype] != "f":
        return [x]
    zero = filled(x, 0)
    return [ops.select(x != x, filled(x, float("nan")), ops.select(x == zero, zero, x))]


def sorts_before(left: Sequence[Value], right: Sequence[Value]) -> Value:
    """Lexicographic order, on the keys of two lists of operands."""
    result = None
    for x, y in reversed([pair for a, b in zip(left, right) for pair in zip(sort_keys(a), sort_keys(b))]):
        compare = functools.partial(ops.compare, x, y, total_order=KIND[x.dtype] == "f")
        less = compare(direction="LT")
        result = less if result is None else less | (compare(direction="EQ") & result)
    return result


@public
def sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    several = isinstance(operand, tuple | list)
    arrays = [promotion.operand(x) for x in (operand if several else [operand])]
    require(1 <= num_keys <= len(arrays), "num_keys must be from 1 to {}, not {}", len(arrays), num_keys)
    shapes = [array_shape(x.dtype) for x in arrays for _ in range(2)]
    comparator = trace_region(lambda *xs: sorts_before(xs[: 2 * num_keys : 2], xs[1 : 2 * num_keys : 2]), shapes)
    axis = axis_of(dimension, arrays[0].ndim)
    results = unpack(ops.sort(*arrays, dimension=axis, is_stable=bool(is_stable), to_apply=comparator))
    return tuple(map(like, results, arrays)) if several else like(results[0], arrays[0])


@public
def sort_key_val(keys: Any, values: Any, dimension: int = -1, is_stable: bool = True) -> tuple[Value, Value]:
    return sort((keys, values), dimension, is_stable)


@public
def top_k(operand: Any, k: int, *, axis: int = -1) -> tuple[Value, Value]:
    (x,) = match(operand)
    axis = axis_of(axis, x.ndim)
    last = x.ndim - 1
    swap = replaced(replaced(range(x.ndim), axis, last), last, axis)
    values, indices = unpack(ops.topk(permuted(x, swap), k=k, largest=True))
    return permuted(like(values, x), swap), permuted(indices, swap)


__all__ = ["argmax", "argmin", "associative_scan", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"]
__all__ += ["padtype_to_pads", "reduce", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod"]
__all__ += ["reduce_sum", "reduce_window", "reduce_xor", "sort", "sort_key_val", "top_k"]
