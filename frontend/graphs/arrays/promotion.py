"""Turning the operands of `mnp` and `lax` into tracers of one type and shape, by JAX's promotion lattice.

A Python scalar is weak: it takes the type of whatever it meets. So is a 64-bit tracer that was made of such alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from ....ir import ops
from ....ir.core.registry import Op, handler
from ....ir.ops import deferred
from ....ir.program.trace import Node, Tracer, Value, instruction_of, with_weak_type
from ....ir.support.errors import BadShape, BadType, BadValue
from ....ir.types import convert as conversions
from ....ir.types.dtypes import (
    BITS,
    BY_NAME,
    C128,
    F32,
    F64,
    KIND,
    NAME,
    PRED,
    S32,
    S64,
    DType,
    as_dtype,
    is_narrow_float,
)
from ....ir.types.shape import Ints
from ....ir.types.sizes import Size
from ....ir.values.arrays import as_array
from ....ir.values.literal import Literal, borrow
from .dispatch import lifted, numpy_level

_SCALARS = {bool: "pred", int: "int", Size: "int", float: "float", complex: "complex"}
_DEFAULTS = {"int": S64, "float": F64, "complex": C128}
_WEAK = {dtype: node for node, dtype in _DEFAULTS.items()}
_TINY_FLOATS = [NAME[dtype] for dtype, kind in KIND.items() if kind == "f" and dtype.itemsize == 1]
# Each type's next wider ones. Those of under a byte, and the 8-bit floats, lead nowhere.
_LATTICE = {
    "pred": ["int"],
    "int": ["u2", "u4", "u8", "s2", "s4", "s8"],
    "u8": ["u16", "s16"],
    "u16": ["u32", "s32"],
    "u32": ["u64", "s64"],
    "u64": ["float"],
    "s8": ["s16"],
    "s16": ["s32"],
    "s32": ["s64"],
    "s64": ["float"],
    "float": [*_TINY_FLOATS, "bf16", "f16", "complex"],
    "bf16": ["f32"],
    "f16": ["f32"],
    "f32": ["f64", "c64"],
    "f64": ["c128"],
    "complex": ["c64"],
    "c64": ["c128"],
}

# While this is set, a Python scalar that a narrow float cannot hold is rounded by an op, for `diagnose` to see.
shows_rounding: ContextVar[bool] = ContextVar("shows_rounding", default=False)


@functools.cache
def _at_or_above(node: str) -> frozenset[str]:
    return frozenset({node}).union(*map(_at_or_above, _LATTICE.get(node, ())))


@functools.lru_cache(maxsize=4096)
def _join(nodes: frozenset[str]) -> tuple[DType, bool]:
    common = frozenset.intersection(*map(_at_or_above, nodes))
    if not common:
        raise BadShape(f"{' and '.join(sorted(nodes))} have no common type: convert one with astype")
    least = max(common, key=lambda node: len(_at_or_above(node)))
    return (_DEFAULTS[least], True) if least in _DEFAULTS else (BY_NAME[least], False)


def _node(x: Any) -> str:
    if isinstance(x, Tracer):
        dtype = instruction_of(x).shape.dtype
        if dtype is None:
            raise BadType(f"expected an array, not the tuple {x!r}")
        return (x.weak_type and _WEAK.get(dtype)) or NAME[dtype]
    if type(x) in _SCALARS:
        return _SCALARS[type(x)]
    dtype = x.shape.dtype if isinstance(x, Node | Literal) else as_array(_array_like(x)).dtype
    return (getattr(x, "weak_type", False) and _WEAK.get(dtype)) or NAME[as_dtype(dtype)]


def _array_like(x: Any) -> Any:
    if not hasattr(x, "__array__") and not isinstance(x, Node | int | float | complex):
        cure = ": make it one with mnp.array" if isinstance(x, list | tuple) else ""
        raise BadType(f"expected an array or a scalar, not a {type(x).__name__}{cure}")
    return x


def common_type(*operands: Any) -> tuple[DType, bool]:
    """The type that operands promote to, and whether it is weak."""
    return _join(frozenset(map(_node, operands)))


def dtype_of(x: Any) -> DType:
    return common_type(x)[0]


def inexact(dtype: DType) -> DType:
    if KIND[dtype] in "fc":
        return dtype
    return F64 if BITS[dtype] == 64 else F32


def numeric(dtype: DType) -> DType:
    return S32 if dtype == PRED else dtype


@functools.lru_cache(maxsize=4096)
def _scalar(value: Any, _spelling: str, dtype: DType) -> Literal:
    """The spelling tells 0.0 from -0.0, and 1 from True."""
    if type(value) is int and not -(2**63) <= value < 2**64:
        if KIND[dtype] not in "fc":
            raise BadValue(f"the integer {value} does not fit in 64 bits")
        value = float(value)
    return borrow(conversions.convert(bool(value) if dtype == PRED else value, dtype))


def is_rounded_in(dtype: DType, number: float) -> bool:
    """Whether this is a narrow float type that cannot hold the number."""
    return is_narrow_float(dtype) and number == number and float(conversions.convert(float(number), dtype)) != number


def convert(x: Any, dtype: DType, weak: bool = False) -> Value:
    """A tracer of this type. A Python scalar becomes a constant of it directly, so that it is rounded once."""
    weak = weak and dtype in _WEAK
    if shows_rounding.get() and type(x) in (int, float) and is_rounded_in(dtype, x):
        x = ops.convert(lifted(_scalar(x, repr(x), F64)), dtype=dtype)
    elif type(x) is Size:
        x = deferred.size_value(x, dtype)
    elif type(x) in _SCALARS:
        x = lifted(_scalar(x, repr(x), dtype))
    else:
        x = x if isinstance(x, Tracer) else lifted(_array_like(x))
        if instruction_of(x).shape.dtype != dtype:
            is_nonzero = dtype == PRED and KIND[x.dtype] == "c"  # HLO's convert would look at the real part alone
            x = ops.compare(x, filled(x, 0), direction="NE") if is_nonzero else ops.convert(x, dtype=dtype)
    return x if x.weak_type == weak else with_weak_type(x, weak)


def operand(x: Any) -> Value:
    """A tracer for anything that counts as an array."""
    return x if isinstance(x, Tracer) else convert(x, *common_type(x))


def promote(*operands: Any, to: Callable[[DType], DType] | None = None) -> list[Value]:
    """Tracers of one type: the common one, or what `to` makes of that."""
    dtype, weak = common_type(*operands)
    dtype = to(dtype) if to else dtype
    return [convert(x, dtype, weak) for x in operands]


def match(*operands: Any) -> list[Value]:
    """Promotion for `lax`, where only weak operands give way."""
    dtype, weak = common_type(*operands)
    if any(node not in _DEFAULTS and node != NAME[dtype] for node in map(_node, operands)):
        raise BadShape(f"lax needs operands of one type, not {[str(dtype_of(x)) for x in operands]}: mnp promotes")
    return [convert(x, dtype, weak) for x in operands]


def apply(op: Op, *operands: Value, **attrs: Any) -> Value:
    """Record an op on tracers. Its result is weak if they all are."""
    result = handler.get()(op, operands, attrs)
    return like(result, *operands) if operands[0].weak_type else result


def like(result: Value, *sources: Value) -> Value:
    """Make a new tracer weak if all of `sources` are."""
    result.weak_type = all(x.weak_type for x in sources) and result.dtype in _WEAK
    return result


def stretch(x: Value, dims: Ints) -> Value:
    """Broadcast to known sizes, as NumPy aligns them: at the end."""
    old = instruction_of(x).shape.dims
    if old == dims:
        return x
    return apply(ops.broadcast, x, dims=dims, dimensions=tuple(range(len(dims) - len(old), len(dims))))


@numpy_level(deferred.broadcast)
def broadcast_with(x: Value, *others: Value) -> Value:
    return stretch(x, deferred.broadcast_dims(x.shape, *(other.shape for other in others)))


def broadcast(operands: Sequence[Value]) -> Sequence[Value]:
    """Tracers of one shape."""
    shapes = [instruction_of(x).shape for x in operands]
    if all(shape.is_static for shape in shapes):
        dims = deferred.broadcast_dims(*[shape.dims for shape in shapes])
        return [stretch(x, dims) for x in operands]
    larger = ([other for other in operands if _may_stretch(x, other)] for x in operands)
    return [broadcast_with(x, *others) if others else x for x, others in zip(operands, larger)]


def _may_stretch(x: Value, other: Value) -> bool:
    if instruction_of(other) is instruction_of(x) or other.ndim == 0:
        return False
    if x.ndim is None or other.ndim is None or other.ndim > x.ndim:
        return True
    return any(theirs is None or theirs not in (1, ours) for ours, theirs in zip(x.shape[::-1], other.shape[::-1]))


def aligned(*operands: Any, to: Callable[[DType], DType] | None = None) -> Sequence[Value]:
    """Tracers of one type and one shape, ready for an elementwise op."""
    return broadcast(promote(*operands, to=to))


def choose(condition: Any, x: Any, y: Any) -> Value:
    """NumPy's `where`."""
    condition, x, y = broadcast([convert(condition, PRED), *promote(x, y)])
    return like(ops.select(condition, x, y), x)


def filled(x: Value, value: Any) -> Value:
    """`value` in the type and shape of `x`."""
    return broadcast([convert(value, x.dtype, x.weak_type), x])[0]


def reshaped(x: Value, dims: Sequence[int]) -> Value:
    return x if x.shape == tuple(dims) else apply(ops.reshape, x, dims=tuple(dims))


def permuted(x: Value, axes: Sequence[int]) -> Value:
    same = x.ndim == len(axes) and all(at == axis for at, axis in enumerate(axes))
    return x if same else apply(ops.transpose, x, dimensions=tuple(axes))
