"""Real and complex arithmetic under one set of operators, so that each algorithm is written once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

# A `Local` of the loop IR, or LLVM's `Value` in a library kernel. Both have the operators that are used here.
Real = Any


class Numeric:
    """One number in each lane. `parts` has its real part, and its imaginary one if it is complex."""

    def __init__(self, parts: Iterable[Real]) -> None:
        self.parts = tuple(parts)
        self.real, self.imag = self.parts[0], self.parts[-1]

    def like(self, real: Real) -> Numeric:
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

    def __mul__(self, other: Numeric | Real) -> Numeric:
        if not isinstance(other, Numeric):
            return Numeric(part * other for part in self.parts)
        return (self * other.real).plus_imaginary_terms(self, other)

    def plus_product(self, x: Numeric, y: Numeric) -> Numeric:
        return self.plus_scaled(x, y.real).plus_imaginary_terms(x, y)

    def plus_scaled(self, x: Numeric, factor: Real) -> Numeric:
        return Numeric(part.multiply_add(factor, own) for part, own in zip(x.parts, self.parts))

    def minus_product(self, x: Numeric, y: Numeric) -> Numeric:
        return self.plus_product(-x, y)

    def plus_imaginary_terms(self, x: Numeric, y: Numeric) -> Numeric:
        if len(self.parts) == 1:
            return self
        return Numeric(((-x.imag).multiply_add(y.imag, self.real), x.real.multiply_add(y.imag, self.imag)))

    def reciprocal(self) -> Numeric:
        """By Smith's method, as in BLAS: no square is formed that might overflow."""
        if len(self.parts) == 1:
            return Numeric((1.0 / self.real,))
        real, imaginary = self.parts
        is_flat = abs(real) >= abs(imaginary)
        long = is_flat.select(real, imaginary)
        ratio = is_flat.select(imaginary, real) / long
        scale = 1.0 / (long * ratio.multiply_add(ratio, ratio.like(1)))
        return Numeric((is_flat.select(scale, ratio * scale), -is_flat.select(ratio * scale, scale)))

    def size(self) -> Real:
        """|real| + |imaginary|, by which LAPACK chooses pivots."""
        return sum(map(abs, self.parts[1:]), abs(self.real))

    def squared(self) -> Real:
        """The square of its magnitude."""
        total = self.real * self.real
        for part in self.parts[1:]:
            total = part.multiply_add(part, total)
        return total


def choose(condition: Real, on_true: Numeric, on_false: Numeric) -> Numeric:
    return Numeric(map(condition.select, on_true.parts, on_false.parts))
