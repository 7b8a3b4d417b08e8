"""Uses of ops that are too rare to have native code of their own, as ops that have."""

from __future__ import annotations

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.ops.products import accumulator_type
from ...ir.ops.reductions import halves
from ...ir.program.control_flow import inline
from ...ir.program.program import Program
from ...ir.program.trace import Value, trace_region
from ...ir.types.dtypes import BITS, BY_NAME, KIND, PRED, S32, S64, DType
from ...ir.types.shape import array_shape
from ...ir.types.tuples import pack
from ..cleanup.rewriting import apply_rules
from .building import full, like, on_tracers, reduced, spread
from .random_bits import bits_from_hashes, numbers_from_bits


def lower_rare_ops(program: Program) -> bool:
    return apply_rules(program, _RULES, "lower-rare-ops")


def _reads_empty(x: Instruction) -> bool:
    return any(operand.shape.size == 0 for operand in x.operands) and any(leaf.size for leaf in x.shape.leaves())


@on_tracers
def without_empty_operands(x: Instruction, *operands: Value) -> Value | None:
    """An op that reads no element gives its initial value, its filler, zero, or what it would have updated."""
    if not _reads_empty(x):
        return None
    dims = x.shape.leaves()[0].dims
    if x.has(Trait.REDUCES):
        return pack([spread(initial, dims) for initial in halves(operands)[1]])
    if x.op in (ops.pad, ops.select_and_scatter):
        return spread(operands[-1], dims)
    if x.op is ops.convolution and operands[1].size:
        return _convolve_padding(x, *operands)
    if x.has(Trait.CONTRACTS):
        return full(0, x.shape.dtype, dims)
    if x.op is ops.concatenate:
        return ops.concatenate(*(part for part in operands if part.size), **x.attrs)
    if operands[-1].size and x.op is ops.scatter:  # only its index vectors are empty
        return None
    return pack(operands[: len(x.shape.leaves())])


def _convolve_padding(x: Instruction, lhs: Value, rhs: Value) -> Value:
    """One zero of its padding replaces an empty image, so that a weight that is not finite still gives NaN."""
    space = [lhs.shape[axis] for axis in x.attrs["lhs_spec"][2:]]
    pad_high = tuple(high if size else high - 1 for high, size in zip(x.attrs["pad_high"], space))
    zeros = full(0, lhs.dtype, [max(size, 1) for size in lhs.shape])
    return ops.convolution(zeros, rhs, **{**x.attrs, "pad_high": pad_high})


@on_tracers
def count_true_products(x: Instruction, lhs: Value, rhs: Value) -> Value | None:
    """A product of preds -> whether any pair is true"""
    if x.shape.dtype != PRED or any(KIND[y.dtype] in "fc" for y in (lhs, rhs)):
        return None
    counter = S32 if max(lhs.size, rhs.size) < 2**32 else S64
    truths = (ops.convert(ops.convert(y, dtype=PRED), dtype=counter) for y in (lhs, rhs))
    return ops.convert(x.op(*truths, **{**x.attrs, "dtype": counter}), dtype=PRED)


@on_tracers
def multiply_without_sum(x: Instruction, *operands: Value) -> Value | None:
    """einsum("ij,jk->ijk", a, b) -> 0 + a[:, :, None] * b, which fuses and takes any layouts"""
    wide = accumulator_type(*(y.shape.dtype for y in (*x.operands, x)))
    if x.attrs["lhs_contracting_dims"] or KIND[wide] != "f":
        return None
    factors = []
    for operand, along in zip(operands, x.axis_maps()):
        targets = [axis for axis in along if axis is not None]
        order = tuple(sorted(range(operand.ndim), key=targets.__getitem__))
        turned = ops.transpose(ops.convert(operand, dtype=wide), dimensions=order)
        factors.append(ops.broadcast(turned, dims=x.shape.dims, dimensions=tuple(sorted(targets))))
    product = ops.multiply(*factors)
    return ops.convert(ops.add(product, like(0, product)), dtype=x.shape.dtype)


@on_tracers
def map_as_elementwise(x: Instruction, *operands: Value) -> Value | None:
    """map(f, xs) -> f's own ops on whole arrays, or else a window of one element whose body ignores its total"""
    (body,) = x.regions
    dims = x.shape.dims
    if not all((y.op.elementwise or y.op in (ops.parameter, ops.constant)) and y.shape.dims == () for y in body):
        return _map_as_window(x, operands)
    values = dict(zip(body.parameters, operands))
    for y in body:
        if y.op is ops.constant:
            values[y] = spread(y.attrs["value"], dims)
        elif y not in values:
            values[y] = y.op(*(values[operand] for operand in y.operands), **y.attrs)
    return values[body.root]


def _map_as_window(x: Instruction, operands: tuple[Value, ...]) -> Value:
    arrays = [full(0, x.shape.dtype, x.shape.dims), *operands]
    count = len(arrays)

    def body(*scalars: Value) -> Value:
        elements = scalars[count + 1 :]
        return (inline(x.regions[0], elements), *elements)

    ones = (1,) * x.shape.rank
    zeros = (0,) * x.shape.rank
    window = dict.fromkeys(("window_size", "window_stride", "lhs_dilate", "rhs_dilate"), ones)
    region = trace_region(body, [array_shape(array.dtype) for array in arrays] * 2)
    initial = (np.zeros((), array.dtype) for array in arrays)
    results = ops.reduce_window(*arrays, *initial, **window, pad_low=zeros, pad_high=zeros, to_apply=region)
    return ops.get_tuple_element(results, index=0)


@on_tracers
def regroup_by_shifts(x: Instruction, operand: Value) -> Value | None:
    """A bitcast-convert between widths -> shifts of the wider type"""
    old = operand.dtype
    new = x.shape.dtype
    if BITS[old] == BITS[new] or "c" in (KIND[old], KIND[new]):
        return None
    bits = ops.bitcast_convert(operand, dtype=_unsigned(old))
    wide = np.dtype(f"u{max(old.itemsize, new.itemsize)}")
    dims = x.shape.dims if BITS[old] > BITS[new] else operand.shape
    counts = ops.iota(dtype=wide, dims=dims, iota_dimension=len(dims) - 1)
    shifts = ops.multiply(counts, like(min(BITS[old], BITS[new]), counts))
    if BITS[old] > BITS[new]:
        whole = ops.broadcast(ops.convert(bits, dtype=wide), dims=dims, dimensions=tuple(range(operand.ndim)))
        regrouped = ops.shift_right_logical(whole, shifts)
    else:
        regrouped = reduced(ops.or_, ops.shift_left(ops.convert(bits, dtype=wide), shifts), wide.type(0), len(dims) - 1)
    return ops.bitcast_convert(ops.convert(regrouped, dtype=_unsigned(new)), dtype=new)


def _unsigned(dtype: DType) -> DType:
    """With as many bits, even if that is part of a byte."""
    return BY_NAME[f"u{BITS[dtype]}"]


_READING_EMPTY = (
    "concatenate",
    "dynamic-update-slice",
    "pad",
    "reduce",
    "reduce-window",
    "scatter",
    "select-and-scatter",
)
_RULES = {
    **{name: [without_empty_operands] for name in _READING_EMPTY},
    "dot": [without_empty_operands, count_true_products, multiply_without_sum],
    "convolution": [without_empty_operands, count_true_products],
    "map": [map_as_elementwise],
    "bitcast-convert": [regroup_by_shifts],
    "rng-bit-generator": [bits_from_hashes],
    "rng": [numbers_from_bits],
}
