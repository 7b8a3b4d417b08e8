"""Real arrays with Python's operators, so that a complex function reads as its formula."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from ...ir.program.trace import emit_before
from ...ir.types.convert import bits_of
from ...ir.types.dtypes import DType
from ...ir.values.literal import borrow, values_of


class Expr:
    """An instruction. What is computed from it goes before `anchor`, and a number takes its shape."""

    def __init__(self, value: Instruction, anchor: Instruction) -> None:
        self.value = value
        self.anchor = anchor

    @property
    def dtype(self) -> DType:
        return self.value.shape.dtype

    def like(self, other: Expr | float) -> Expr:
        if isinstance(other, Expr):
            return other
        return _constant(np.array(other, self.dtype), self.anchor).spread(self.value.shape.dims)

    def spread(self, dims: tuple[int, ...]) -> Expr:
        """A scalar in every position."""
        return self if self.value.shape.dims == dims else self.apply(ops.broadcast, dims=dims, dimensions=())

    def apply(self, op: Op, *others: Expr | float, **attrs: Any) -> Expr:
        operands = [self.like(other).value for other in others]
        return Expr(emit_before(self.anchor, op, self.value, *operands, **attrs), self.anchor)

    def astype(self, dtype: DType) -> Expr:
        return self if dtype == self.dtype else self.apply(ops.convert, dtype=dtype)

    def select(self, on_true: Expr | float, on_false: Expr | float) -> Expr:
        model = on_true if isinstance(on_true, Expr) else on_false
        assert isinstance(model, Expr)
        return self.apply(ops.select, model.like(on_true), model.like(on_false))

    def compare(self, direction: str, other: Expr | float) -> Expr:
        return self.apply(ops.compare, other, direction=direction)

    def equals(self, other: Expr | float) -> Expr:
        return self.compare("EQ", other)

    def is_nan(self) -> Expr:
        return self.compare("NE", self)

    def is_finite(self) -> Expr:
        return self.apply(ops.is_finite)

    def is_infinite(self) -> Expr:
        return abs(self).equals(math.inf)

    def times_sign_of(self, other: Expr) -> Expr:
        """Negated where the sign bit of `other` is set."""
        return other.apply(ops.compare, 0, direction="LT", total_order=True).select(-self, self)

    def __add__(self, other: Expr | float) -> Expr:
        return self.apply(ops.add, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.apply(ops.subtract, other)

    def __rsub__(self, other: float) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Expr | float) -> Expr:
        return self.apply(ops.multiply, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.apply(ops.divide, other)

    def __rtruediv__(self, other: float) -> Expr:
        return self.like(other) / self

    def __neg__(self) -> Expr:
        return self.apply(ops.negate)

    def __abs__(self) -> Expr:
        return self.apply(ops.abs_)

    def __lt__(self, other: Expr | float) -> Expr:
        return self.compare("LT", other)

    def __gt__(self, other: Expr | float) -> Expr:
        return self.compare("GT", other)

    def __ge__(self, other: Expr | float) -> Expr:
        return self.compare("GE", other)

    def __and__(self, other: Expr) -> Expr:
        return self.apply(ops.and_, other)

    def __or__(self, other: Expr) -> Expr:
        return self.apply(ops.or_, other)

    def __invert__(self) -> Expr:
        return self.apply(ops.not_)


class Parts(NamedTuple):
    """A complex array."""

    real: Expr
    imag: Expr

    def like(self, number: complex) -> Parts:
        return Parts(self.real.like(number.real), self.real.like(number.imag))

    def astype(self, dtype: DType) -> Parts:
        """`dtype` is that of each part."""
        return Parts(self.real.astype(dtype), self.imag.astype(dtype))

    def swapped(self) -> Parts:
        """i times the conjugate."""
        return Parts(self.imag, self.real)

    def scaled(self, factor: Expr | float) -> Parts:
        return Parts(self.real * factor, self.imag * factor)

    def equals(self, number: float) -> Expr:
        return self.real.equals(number) & self.imag.equals(0)

    def is_infinite(self) -> Expr:
        return self.real.is_infinite() | self.imag.is_infinite()

    def joined(self) -> Instruction:
        return self.real.apply(ops.complex_, self.imag).value


def where(condition: Expr, on_true: Parts, on_false: Parts) -> Parts:
    return Parts(*map(condition.select, on_true, on_false))


def _constant(values: np.ndarray, anchor: Instruction) -> Expr:
    """One number if all are alike, as the imaginary parts of what was real once are."""
    bits = bits_of(values)
    stored = values.flat[0] if (bits == bits.flat[0]).all() else values
    return Expr(emit_before(anchor, ops.constant, value=borrow(np.array(stored))), anchor).spread(values.shape)


def parts_of(z: Instruction, anchor: Instruction) -> Parts:
    """Of a complex value, for use before `anchor`."""
    if z.op is ops.complex_:
        return Parts(*(Expr(part, anchor) for part in z.operands))
    if z.op is ops.constant and z.shape.size:
        values = values_of(z.attrs["value"])
        return Parts(_constant(np.real(values), anchor), _constant(np.imag(values), anchor))
    whole = Expr(z, anchor)
    return Parts(whole.apply(ops.real), whole.apply(ops.imag))
