"""Our ops as plainer ones, where StableHLO lacks them or XLA gets them wrong."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ....ir import ops
from ....ir.core.graph import Instruction, leaves_in
from ....ir.core.registry import Op
from ....ir.ops.products import accumulator_type, mapped_operand
from ....ir.program.trace import Value, trace_region, type_of, unpack
from ....ir.support.errors import Unsupported
from ....ir.types import dtypes
from ....ir.types.dtypes import BITS, KIND, PRED, S32, working_type
from ....ir.types.layout import inverse
from ....ir.types.tuples import pack
from ...graphs.arrays.promotion import filled
from .importer import as_type
from .internals import has_op
from .threefry import in_plain_ops

# XLA runs these on types of part of a byte. Many others abort its process there.
_SAFE_BELOW_A_BYTE = {"constant", "convert", "bitcast-convert", "rng-bit-generator"}
_SAFE_BELOW_A_BYTE |= {"conditional", "opt-barrier", "while"}
_SAFE_BELOW_A_BYTE |= {"count-leading-zeros", "popcnt", "shift-right-arithmetic", "shift-right-logical"}


def guarded_division(instruction: Instruction) -> Callable[..., Value] | None:
    """XLA's constant folder in JAX 0.10 dies on an integer division by 0 or -1, so it must never see one."""
    op = instruction.op
    if op not in (ops.divide, ops.remainder) or KIND[instruction.shape.dtype] not in "iu":
        return None

    def divide(x: Value, y: Value) -> Value:
        one = filled(x, 1)
        all_ones = ops.not_(filled(x, 0))
        by_zero = ops.compare(y, filled(x, 0), direction="EQ")
        by_minus_one = ops.compare(y, all_ones, direction="EQ") if KIND[x.dtype] == "i" else by_zero
        result = op(x, ops.select(ops.or_(by_zero, by_minus_one), one, y))
        result = ops.select(by_minus_one, ops.negate(result), result)
        return ops.select(by_zero, all_ones if op is ops.divide else x, result)

    return divide


def on_whole_bytes(instruction: Instruction) -> Callable[..., Value] | None:
    """The instruction computed in wider types, if it touches one that XLA is not to be trusted with."""
    shapes = leaves_in([instruction, *instruction.operands])
    narrow = [shape for shape in shapes if BITS[shape.dtype] < 8]
    op = instruction.op
    for shape in narrow:
        if BITS[shape.dtype] == 6 or (op.name not in _SAFE_BELOW_A_BYTE and (op.region_attrs or op.target)):
            raise Unsupported(f"XLA cannot run {op.name} on {shape}: convert it to a wider type first")
    if not narrow or op.name in _SAFE_BELOW_A_BYTE:
        return None
    return functools.partial(_widened, op, [leaf.dtype for leaf in instruction.shape.leaves()])


def _widened(op: Op, results: Sequence[dtypes.DType], *operands: Value, **attrs: Any) -> Value:
    def wide(dtype: dtypes.DType) -> dtypes.DType:
        return working_type(dtype) if BITS[dtype] < 8 else dtype

    attrs |= {"dtype": wide(attrs["dtype"])} if "dtype" in attrs else {}
    values = tuple(map(as_type, unpack(op(*(as_type(x, wide(x.dtype)) for x in operands), **attrs)), results))
    return pack(values)


def plainer(instruction: Instruction) -> Callable[..., Value] | None:
    """The instruction as other ops, if StableHLO lacks it or XLA refuses it on these types."""
    name = instruction.op.name
    types = [x.shape.dtype for x in instruction.operands]
    result = instruction.shape.dtype
    if name in _NOT_IN_STABLEHLO:
        return _NOT_IN_STABLEHLO[name]
    if name in _NEWER and not has_op(name):
        return _NEWER[name]
    if name == "topk" and not instruction.attrs["largest"]:
        return _sorted_top_k
    if name == "partial-sort":
        return _sliced_sort
    if name == "mapped-dot":
        return _dot_of_a_map
    if name in ("convolution", "dot") and types[0] != types[1]:
        wide = accumulator_type(types[0], types[1], result)
        return lambda *xs, **attrs: instruction.op(*(as_type(x, wide) for x in xs), **attrs)
    if name == "iota" and result == PRED:
        return lambda **attrs: ops.convert(ops.iota(**attrs | {"dtype": S32}), dtype=PRED)
    if name in ("add", "multiply") and result == PRED:
        return ops.or_ if name == "add" else ops.and_
    if name in ("abs", "sign") and KIND[result] == "u":
        return lambda x: x if name == "abs" else ops.convert(ops.convert(x, dtype=PRED), dtype=result)
    if types and KIND.get(types[0]) == "c" and instruction.attrs.get("direction") not in ("EQ", "NE"):
        return _ON_COMPLEX.get(name)
    return None


def _compare_parts(x: Value, y: Value, *, direction: str, total_order: bool = False) -> Value:
    real, imaginary = (ops.compare(part(x), part(y), direction=direction) for part in (ops.real, ops.imag))
    return ops.select(ops.compare(ops.real(x), ops.real(y), direction="EQ"), imaginary, real)


def _clamp(low: Value, x: Value, high: Value) -> Value:
    low, high = (y if y.ndim else ops.broadcast(y, dims=x.shape, dimensions=()) for y in (low, high))
    return ops.minimum(ops.maximum(x, low), high)


def _regroup_complex(x: Value, *, dtype: dtypes.DType) -> Value:
    if dtype == x.dtype:
        return x
    return _pairs_as_complex(ops.bitcast_convert(_complex_as_pairs(x), dtype=dtypes.real_type(dtype)))


def _complex_as_pairs(x: Value) -> Value:
    parts = [ops.reshape(part(x), dims=(*x.shape, 1)) for part in (ops.real, ops.imag)]
    return ops.concatenate(*parts, dimension=x.ndim)


def _pairs_as_complex(x: Value) -> Value:
    dims = x.shape[:-1]
    ones = [1] * x.ndim
    parts = (ops.slice_(x, starts=[*[0] * len(dims), at], limits=[*dims, at + 1], strides=ones) for at in (0, 1))
    return ops.complex_(*(ops.reshape(part, dims=dims) for part in parts))


_NEWER: dict[str, Callable[..., Value]] = {  # than JAX 0.10
    "exp2": lambda x: ops.power(filled(x, 2), x),
    "log2": lambda x: ops.divide(ops.log(x), filled(x, math.log(2))),
    "fma": lambda x, y, addend: ops.add(ops.multiply(x, y), addend),
}
_ON_COMPLEX: dict[str, Callable[..., Value]] = {
    "compare": _compare_parts,
    "maximum": lambda x, y: ops.select(_compare_parts(x, y, direction="GT"), x, y),
    "minimum": lambda x, y: ops.select(_compare_parts(x, y, direction="LT"), x, y),
    "clamp": _clamp,
    "bitcast-convert": _regroup_complex,
    "cbrt": lambda x: ops.power(x, filled(x, 1 / 3)),
}


def _bitcast(x: Value, *, dtype: dtypes.DType, dims: Sequence[int], operand_order: Any, order: Any) -> Value:
    flat = ops.reshape(ops.transpose(x, dimensions=operand_order[::-1]), dims=(x.size,))
    if dtype != x.dtype:
        parts = dtype.itemsize // x.dtype.itemsize
        flat = ops.bitcast_convert(ops.reshape(flat, dims=(x.size // parts, parts)) if parts > 1 else flat, dtype=dtype)
    major_to_minor = order[::-1]
    physical = ops.reshape(flat, dims=[dims[axis] for axis in major_to_minor])
    return ops.transpose(physical, dimensions=inverse(major_to_minor))


def _sliced_sort(*xs: Value, dimension: int, starts: Sequence[int], limits: Sequence[int], to_apply: Any) -> Value:
    def run(x: Value, start: int, limit: int) -> Value:
        ends = [(start, limit) if axis == dimension else (0, size) for axis, size in enumerate(x.shape)]
        return ops.slice_(x, **dict(zip(("starts", "limits"), zip(*ends))), strides=(1,) * x.ndim)

    whole = unpack(ops.sort(*xs, dimension=dimension, is_stable=True, to_apply=to_apply))
    return pack([ops.concatenate(*(run(x, *ends) for ends in zip(starts, limits)), dimension=dimension) for x in whole])


def _dot_of_a_map(lhs: Value, *parts: Value, to_apply: Any, **attrs: Any) -> Value:
    dims = mapped_operand([type_of(part) for part in parts], to_apply).dims
    wholes = (ops.broadcast(part, dims=dims, dimensions=tuple(range(len(dims)))) for part in parts)
    return ops.dot(lhs, ops.map_(*wholes, to_apply=to_apply), **attrs)


def _sorted_top_k(x: Value, *, k: int, largest: bool) -> Value:
    def before(a: Value, b: Value, *_: Value) -> Value:
        return ops.compare(a, b, direction="GT" if largest else "LT", total_order=KIND[x.dtype] == "f")

    positions = ops.iota(dtype=S32, dims=x.shape, iota_dimension=x.ndim - 1)
    comparator = trace_region(before, [type_of(y).with_dims(()) for y in (x, x, positions, positions)])
    ranked = unpack(ops.sort(x, positions, dimension=x.ndim - 1, is_stable=True, to_apply=comparator))
    return tuple(ops.slice_(y, starts=[0] * x.ndim, limits=(*x.shape[:-1], k), strides=[1] * x.ndim) for y in ranked)


def _add_products(a: Value, b: Value, c: Value, d: Value, *, subtracts: bool) -> Value:
    return (ops.subtract if subtracts else ops.add)(ops.multiply(a, b), ops.multiply(c, d))


_NOT_IN_STABLEHLO: dict[str, Callable[..., Value]] = {
    "add-products": _add_products,
    "bitcast": _bitcast,
    "threefry": in_plain_ops,
}
