"""The numbers in a value that depends on constants and sizes alone, such as the shape operand of a dynamic op."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..core.graph import Instruction
from ..core.interpreter import run
from ..core.regions import scalar_constant
from ..ops import deferred
from ..types.bounds import is_symbolic
from ..types.dtypes import BITS, KIND
from ..types.sizes import larger, smaller

_MOST_IN_A_SIZE = 256  # instructions


class _NoSizeError(Exception):
    """The value depends on the program's data."""


def _sign(x: Any) -> int:
    return 1 if x > 0 else -1 if x < 0 else 0


def _magnitude(x: Any) -> Any:
    return x if x >= 0 else -x


def _quotient(a: Any, b: Any) -> Any:
    """HLO's division rounds toward zero."""
    return _magnitude(a) // _magnitude(b) * (1 if (a >= 0) == (b >= 0) else -1)


_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.negate: operator.neg,
    ops.abs_: _magnitude,
    ops.sign: _sign,
    ops.divide: _quotient,
    ops.remainder: lambda a, b: _magnitude(a) % _magnitude(b) * (1 if a >= 0 else -1),
    ops.maximum: larger,
    ops.minimum: smaller,
    ops.clamp: lambda low, x, high: smaller(larger(x, low), high),
    ops.convert: lambda x: x,
}
_COMPARISONS = {
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": lambda a, b: a >= b and a <= b,
    "NE": lambda a, b: a > b or a < b,
}
# Python's `//` and `%`, as JAX and `mnp` spell them. Followed op by op, they would need guards on the remainder.
_FLOORING = {
    "select(and(NE(sign(a),sign(b)),NE(remainder(a,b),0)),subtract(divide(a,b),1),divide(a,b))": operator.floordiv,
    "select(and(NE(LT(remainder(a,b),0),LT(b,0)),NE(remainder(a,b),0)),add(remainder(a,b),b),remainder(a,b))": (
        operator.mod
    ),
}


def size_values(x: Instruction, captured: Mapping[Instruction, Instruction] | None = None) -> tuple[Any, ...] | None:
    """Its elements as ints and symbolic sizes, or None. `captured` has the outer value behind a region's parameter."""
    try:
        return tuple(_SizeFolder(captured or {}, _size_in_shape).value(x).ravel().tolist())
    except (_NoSizeError, RecursionError):
        return None


def _size_in_shape(x: Instruction) -> Any:
    if (size := x.operands[0].shape.dim(x.attrs["dimension"])) is None:
        raise _NoSizeError
    return size


def measured_sizes(x: Instruction, captured: Mapping[Instruction, Instruction]) -> list[Instruction]:
    """The `get-dimension-size` ops behind an integer that is plain arithmetic on those and on constants; or none."""
    found = [x] if not x.shape.is_tuple and KIND[x.shape.dtype] == "i" else []
    for y in found:
        is_arithmetic = y.op in _ARITHMETIC or y.op in (ops.and_, ops.compare, ops.constant, ops.select)
        if y.op is deferred.get_dimension_size:
            continue
        if y.shape.dims != () or KIND[y.shape.dtype] not in "bi" or not (is_arithmetic or y in captured):
            return []
        if len(found) > _MOST_IN_A_SIZE:
            return []
        found += [z for z in dict.fromkeys([captured[y]] if y in captured else y.operands) if z not in found]
    return [y for y in found if y.op is deferred.get_dimension_size]


def size_from(
    x: Instruction, captured: Mapping[Instruction, Instruction], measure: Callable[[Instruction], Any]
) -> Any:
    """Such an integer, from what `measure` gives for each of those ops: an int, or one of JAX's symbolic sizes."""
    return _SizeFolder(captured, measure).value(x).item()


class _SizeFolder:
    """A value that holds a symbolic size is an array of objects. Any other is computed by the ops' own kernels."""

    def __init__(self, captured: Mapping[Instruction, Instruction], measure: Callable[[Instruction], Any]) -> None:
        self._measure = measure
        self._captured = captured
        self.value = functools.cache(self._computed)

    def _computed(self, x: Instruction) -> Any:
        if x in self._captured:
            return self.value(self._captured[x])
        if x.op is deferred.symbolic_size:
            return np.array(x.attrs["size"], object)
        if x.op is deferred.get_dimension_size:
            return _held(self._measure(x), x)
        if x.op is ops.parameter or x.has_effects or is_symbolic(x.shape):
            raise _NoSizeError
        if x.op is ops.select and x.shape.dims == ():
            _, _, plain = x.operands
            if plain.op in (ops.divide, ops.remainder) and (divide := _FLOORING.get(_formula(x, plain.operands))):
                a, b = (self.value(y).item() for y in plain.operands)
                if not (isinstance(a, int) and isinstance(b, int)):
                    return _held(divide(a, b), x)
            return self.value(x.operands[1 if self.value(x.operands[0]) else 2])
        operands = list(map(self.value, x.operands))
        if not any(isinstance(operand, np.ndarray) and operand.dtype == object for operand in operands):
            with np.errstate(all="ignore"):
                return run(x, operands)
        result = _on_symbols(x, [np.asarray(operand, object) for operand in operands])
        return result.astype(x.shape.dtype) if all(isinstance(n, int | np.bool_) for n in result.flat) else result


def _formula(x: Instruction, leaves: Sequence[Instruction], depth: int = 5) -> str:
    if x in leaves:
        return "ab"[leaves.index(x)]
    if (constant := scalar_constant(x)) is not None:
        return str(constant)
    operands = ",".join(_formula(y, leaves, depth - 1) for y in x.operands) if depth else "..."
    return f"{x.attrs.get('direction', x.op.name)}({operands})"


def _held(size: Any, x: Instruction) -> np.ndarray:
    holder = np.empty((), x.shape.dtype if isinstance(size, int) else object)
    holder.fill(size)
    return holder


def _on_symbols(x: Instruction, operands: list[Any]) -> np.ndarray:
    if x.op in (ops.broadcast, ops.concatenate, ops.reshape, ops.slice_, ops.transpose):
        return run(x, operands)
    if x.op is ops.compare:
        function = _COMPARISONS[x.attrs["direction"]]
    elif x.op in _ARITHMETIC and KIND[x.shape.dtype] == "i" and BITS[x.shape.dtype] >= 32:
        function = _ARITHMETIC[x.op]
    else:
        raise _NoSizeError
    result = np.empty(x.shape.dims, object)
    for at, numbers in enumerate(np.broadcast(*operands, result)):
        result.reshape(-1)[at] = function(*numbers[:-1])
    return result
