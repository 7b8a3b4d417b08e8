"""Real and complex arithmetic under one set of operators, so that each algorithm is written once."""

from __future__ import annotations

from collections.abc import Iterable

from ..llvm.writer import Operand, Value


def multiply_add(a: Value, b: Operand, c: Value) -> Value:
    """In one rounding, where the machine has an instruction for that."""
    return a.function.intrinsic("fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return x.function.intrinsic("sqrt", x)


def larger(x: Value, y: Value) -> Value:
    """`y`, if either is NaN."""
    return (x > y).select(x, y)


def with_sign(x: Value, of: Value) -> Value:
    return x.function.intrinsic("copysign", x, of)


class Numeric:
    """One number in each lane. `parts` has its real part, and its imaginary one if it is complex."""

    def __init__(self, parts: Iterable[Value]) -> None:
        self.parts = tuple(parts)
        self.real, self.imag = self.parts[0], self.parts[-1]

    def like(self, real: Value | float) -> Numeric:
        """A real number, in this one's type."""
        return Numeric((self.real.like(real), *(part.like(0) for part in self.parts[1:])))

    def conjugate(self) -> Numeric:
        return Numeric((self.real, *(-part for part in self.parts[1:])))

    def __neg__(self) -> Numeric:
        return Numeric(-part for part in self.parts)

    def __add__(self, other: Numeric) -> Numeric:
        return Numeric(x + y for x, y in zip(self.parts, other.parts))

    def __sub__(self, other: Numeric) -> Numeric:
        return Numeric(x - y for x, y in zip(self.parts, other.parts))

    def __mul__(self, other: Numeric | Value) -> Numeric:
        if isinstance(other, Value):
            return Numeric(part * other for part in self.parts)
        return (self * other.real).plus_imaginary_terms(self, other)

    def plus_product(self, x: Numeric, y: Numeric) -> Numeric:
        return self.plus_scaled(x, y.real).plus_imaginary_terms(x, y)

    def plus_scaled(self, x: Numeric, factor: Operand) -> Numeric:
        return Numeric(multiply_add(part, factor, own) for part, own in zip(x.parts, self.parts))

    def minus_product(self, x: Numeric, y: Numeric) -> Numeric:
        return self.plus_product(-x, y)

    def plus_imaginary_terms(self, x: Numeric, y: Numeric) -> Numeric:
        if len(self.parts) == 1:
            return self
        return Numeric((multiply_add(-x.imag, y.imag, self.real), multiply_add(x.real, y.imag, self.imag)))

    def reciprocal(self) -> Numeric:
        """By Smith's method, as in BLAS: no square is formed that might overflow."""
        if len(self.parts) == 1:
            return Numeric((1.0 / self.real,))
        real, imaginary = self.parts
        is_flat = abs(real) >= abs(imaginary)
        long = is_flat.select(real, imaginary)
        ratio = is_flat.select(imaginary, real) / long
        scale = 1.0 / (long * multiply_add(ratio, ratio, ratio.like(1)))
        return Numeric((is_flat.select(scale, ratio * scale), -is_flat.select(ratio * scale, scale)))

    def size(self) -> Value:
        """|real| + |imaginary|, by which LAPACK chooses pivots."""
        return sum(map(abs, self.parts[1:]), abs(self.real))

    def squared(self) -> Value:
        """The square of its magnitude."""
        total = self.real * self.real
        for part in self.parts[1:]:
            total = multiply_add(part, part, total)
        return total


def choose(condition: Value, on_true: Numeric, on_false: Numeric) -> Numeric:
    return Numeric(map(condition.select, on_true.parts, on_false.parts))
