"""How the ops that combine or order elements leave the padding out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir import ops
from ...ir.core import regions
from ...ir.core.graph import Computation, Instruction
from ...ir.expansions.building import full
from ...ir.ops import deferred
from ...ir.ops.products import dot_axes
from ...ir.ops.reductions import halves
from ...ir.ops.sorting import last_in_order, worst_for_topk
from ...ir.program.control_flow import inline
from ...ir.program.trace import Value, trace_region, unpack
from ...ir.signatures.arguments import replaced
from ...ir.support.errors import Unsupported
from ...ir.types.convert import widen
from ...ir.types.dtypes import PRED, S32
from ...ir.types.shape import array_shape
from ...ir.types.sizes import Size, limits_of
from ...ir.values.literal import Literal
from .identities import has_zero, identity_of
from .movement import padded_by
from .padder import Padder, again, fitted, rule, varying_axes


def _zeroed(padder: Padder, x: Instruction, value: Value, axes: Sequence[int]) -> Value:
    if varying_axes(x, axes) and not has_zero(value.dtype):
        raise Unsupported(f"{value.dtype} has no zero to pad with")
    return padder.masked(value, x.shape.dims, axes, 0)


@rule(ops.dot)
def _dot(padder: Padder, x: Instruction, *factors: Value) -> Value:
    """Both are masked, since 0 times NaN is NaN.

    Beside a vector, so are a matrix's rows. That makes the product a sum, which reads the matrix without a padded copy.
    """
    left, right = (dot_axes(side, y.shape.rank, x.attrs) for side, y in zip(("lhs", "rhs"), x.operands))
    masked = []
    for y, value, own, other, theirs in zip(x.operands, factors, (left, right), x.operands[::-1], (right, left)):
        is_thin = all(other.shape.dims[axis] == 1 for axis in theirs.free) and has_zero(value.dtype)
        masked.append(_zeroed(padder, y, value, [*own.contracting, *own.free * is_thin]))
    return again(x, *masked)


@rule(ops.convolution)
def _convolution(padder: Padder, x: Instruction, lhs: Value, rhs: Value) -> Value:
    left, right = x.operands
    lhs_spec, rhs_spec = x.attrs["lhs_spec"], x.attrs["rhs_spec"]
    if varying_axes(right, rhs_spec[2:]):
        raise Unsupported("the kernel of this convolution varies in size")
    for count, axes in (("batch_group_count", lhs_spec[:1]), ("feature_group_count", lhs_spec[1:2])):
        if x.attrs[count] != 1 and (varying_axes(left, axes) or varying_axes(right, rhs_spec[:1])):
            raise Unsupported("the groups of this convolution vary in size")
    lhs = _zeroed(padder, left, lhs, lhs_spec[1:])
    lhs, attrs = _with_edges(padder, x, lhs, lhs_spec[2:], 0)
    return again(x, lhs, _zeroed(padder, right, rhs, rhs_spec[1:2]), **attrs)


def _with_edges(padder: Padder, x: Instruction, operand: Value, axes: Sequence[int], filler: Any) -> tuple[Value, Any]:
    """A window's padding that varies, as "SAME" does with a stride, is made part of the operand."""
    if not any(isinstance(amount, Size) for amount in x.attrs["pad_low"] + x.attrs["pad_high"]):
        return operand, {}
    if filler is None:
        raise Unsupported("the padding of this window varies, and its reducer has no identity")
    gaps = [dilation - 1 for dilation in x.attrs["lhs_dilate"]]
    edges = (dict(zip(axes, amounts)) for amounts in (x.attrs["pad_low"], x.attrs["pad_high"], gaps))
    amounts = ([by_axis.get(axis, 0) for axis in range(operand.ndim)] for by_axis in edges)
    operand = padded_by(padder, operand, x.operands[0].shape.dims, full(filler, operand.dtype), *amounts)
    return operand, {"pad_low": (0,) * len(axes), "pad_high": (0,) * len(axes), "lhs_dilate": (1,) * len(axes)}


@rule(ops.reduce)
def _reduce(padder: Padder, x: Instruction, *operands: Value) -> Any:
    (first, *others), inits = halves(operands)
    dims, axes, body = x.operands[0].shape.dims, x.attrs["dimensions"], x.attrs["to_apply"]
    if not varying_axes(x.operands[0], axes):
        return again(x, *operands)
    if regions.arg_reduction(x):  # it starts from the worst value, and a tie goes to the lower index
        return again(x, padder.masked(first, dims, axes, inits[0]), *others, *inits)
    if (identity := identity_of(body)) is not None:
        start = regions.scalar_constant(x.operands[1])
        filler = inits[0] if start is not None and widen(start) == identity else identity
        return again(x, padder.masked(first, dims, axes, filler), *inits)
    is_real = padder.masked(full(True, PRED, first.shape), dims, axes, False)
    first, *others = (padder.trimmed(y, dims) for y in (first, *others))
    results = again(x, first, *others, is_real, *inits, full(True, PRED), to_apply=_skipping_padding(body))
    return results[:-1]


def _skipping_padding(body: Computation) -> Computation:
    """The reducer for operands that end with whether they are real."""

    def combine(*scalars: Value) -> tuple[Value, ...]:
        (*left, has_left), (*right, has_right) = halves(scalars)
        merged = zip(unpack(inline(body, [*left, *right])), left, right)
        picked = (ops.select(has_right, ops.select(has_left, both, b), a) for both, a, b in merged)
        return *picked, ops.or_(has_left, has_right)

    shapes = [parameter.shape for parameter in halves(body.parameters)[0]]
    return trace_region(combine, [*shapes, array_shape(PRED)] * 2)


@rule(ops.reduce_window)
def _reduce_window(padder: Padder, x: Instruction, *operands: Value) -> Any:
    (first, *others), inits = halves(operands)
    dims = x.operands[0].shape.dims
    identity = identity_of(x.attrs["to_apply"])
    overhanging = [axis for axis in varying_axes(x.operands[0]) if limits_of(x.attrs["pad_high"][axis])[1] > 0]
    if overhanging and identity is None:
        raise Unsupported("this window hangs over the end of a size that varies, and its reducer has no identity")
    first = padder.masked(first, dims, overhanging, identity)
    if regions.cumulative(dims, x.attrs):
        attrs = {"window_size": padder.dims(x.attrs["window_size"])}
        longest = tuple(size - 1 for size in attrs["window_size"])
        attrs |= {name: longest for name in ("pad_low", "pad_high") if any(x.attrs[name])}
    elif any(isinstance(size, Size) for size in x.attrs["window_size"] + x.attrs["window_stride"]):
        raise Unsupported("this window varies in size")
    else:
        first, attrs = _with_edges(padder, x, first, range(first.ndim), identity)
    return again(x, first, *others, *inits, **attrs)


@rule(ops.select_and_scatter)
def _select_and_scatter(padder: Padder, x: Instruction, *operands: Value) -> Value:
    names = "window_size", "window_stride", "pad_low", "pad_high"
    if any([x.attrs[name][axis] for name in names] != [1, 1, 0, 0] for axis in varying_axes(x)):
        raise Unsupported("select-and-scatter has no rule for windows along a size that varies")
    return again(x, *(padder.trimmed(value, y.shape.dims) for value, y in zip(operands, x.operands)))


@rule(ops.sort)
def _sort(padder: Padder, x: Instruction, *arrays: Value) -> Any:
    """Every sort is stable, so padding that ties with the last element stays behind it."""
    dims, axes, comparator = x.operands[0].shape.dims, [x.attrs["dimension"]], x.attrs["to_apply"]
    if not varying_axes(x, axes):
        return again(x, *arrays)
    keys = regions.sort_keys(comparator)
    if keys and all(key.operand is not None for key in keys):
        masked = list(arrays)
        for key in keys:
            last = last_in_order(key, arrays[key.operand or 0].dtype)
            masked[key.operand or 0] = padder.masked(arrays[key.operand or 0], dims, axes, last)
        return again(x, *masked)

    def padding_last(left: Value, right: Value, *scalars: Value) -> Value:
        is_tie = ops.compare(left, right, direction="EQ")
        return ops.or_(ops.compare(left, right, direction="LT"), ops.and_(is_tie, inline(comparator, scalars)))

    is_padding = padder.masked(full(0, S32, arrays[0].shape), dims, axes, 1)
    region = trace_region(padding_last, [array_shape(S32)] * 2 + [y.shape for y in comparator.parameters])
    # With a NaN among them, the comparator might be no order.
    return again(x, is_padding, *(padder.masked(array, dims, axes, 0) for array in arrays), to_apply=region)[1:]


@rule(ops.topk)
def _topk(padder: Padder, x: Instruction, operand: Value) -> Any:
    if (worst := worst_for_topk(operand.dtype, x.attrs["largest"])) is None:
        raise Unsupported(f"topk has no rule for {operand.dtype} of a size that varies")
    operand = padder.masked(operand, x.operands[0].shape.dims, [operand.ndim - 1], ops.constant(value=Literal(worst)))
    k = padder.capacity(x.attrs["k"])
    return again(x, fitted(operand, replaced(operand.shape, operand.ndim - 1, max(k, operand.shape[-1]))), k=k)


@rule(ops.fft)
def _fft(padder: Padder, x: Instruction, operand: Value) -> Value:
    if any(isinstance(length, Size) for length in x.attrs["fft_length"]):
        raise Unsupported("the length of this fft varies")
    return again(x, padder.masked(operand, x.operands[0].shape.dims, range(operand.ndim), 0))


@rule(deferred.special)
def _special(padder: Padder, x: Instruction, *operands: Value) -> Value:
    """Some of them loop until every element has converged."""
    return again(x, *(padder.masked(operand, x.shape.dims, range(operand.ndim), 1) for operand in operands))
