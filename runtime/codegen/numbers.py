"""Real and complex arithmetic under one set of operators, so that each algorithm is written once."""

from __future__ import annotations

from dataclasses import dataclass

from ..llvm.writer import Value


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """In one rounding, where the machine has an instruction for that."""
    return a.function.intrinsic("fmuladd", a, b, c)


def sqrt(x: Value) -> Value:
    return x.function.intrinsic("sqrt", x)


def larger(x: Value, y: Value) -> Value:
    """`y`, if either is NaN."""
    return (x > y).select(x, y)


def with_sign(x: Value, of: Value) -> Value:
    return x.function.intrinsic("copysign", x, of)


@dataclass(frozen=True)
class Numeric:
    """One number in each lane. `parts` has its real part, and its imaginary one if it is complex."""

    parts: tuple[Value, ...]

    @property
    def real(self) -> Value:
        return self.parts[0]

    def like(self, real: Value | float) -> Numeric:
        """A real number, in this one's type."""
        return Numeric((self.real.like(real), *(part.like(0) for part in self.parts[1:])))

    def conjugate(self) -> Numeric:
        return Numeric((self.real, *(-part for part in self.parts[1:])))

    def __neg__(self) -> Numeric:
        return Numeric(tuple(-part for part in self.parts))

    def __sub__(self, other: Numeric) -> Numeric:
        return Numeric(tuple(x - y for x, y in zip(self.parts, other.parts)))

    def __mul__(self, other: Numeric | Value) -> Numeric:
        if isinstance(other, Value):
            return Numeric(tuple(part * other for part in self.parts))
        return (self * other.real)._plus_imaginary_terms(self, other)

    def plus_product(self, x: Numeric, y: Numeric) -> Numeric:
        total = Numeric(tuple(multiply_add(part, y.real, own) for part, own in zip(x.parts, self.parts)))
        return total._plus_imaginary_terms(x, y)

    def minus_product(self, x: Numeric, y: Numeric) -> Numeric:
        return self.plus_product(-x, y)

    def _plus_imaginary_terms(self, x: Numeric, y: Numeric) -> Numeric:
        if len(self.parts) == 1:
            return self
        real, imaginary = self.parts
        return Numeric((multiply_add(-x.parts[1], y.parts[1], real), multiply_add(x.real, y.parts[1], imaginary)))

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
    return Numeric(tuple(map(condition.select, on_true.parts, on_false.parts)))
