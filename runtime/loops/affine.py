"""Indices as sums of loop variables, kept symbolic so that each load knows how its lanes lie in memory."""

from __future__ import annotations

from typing import NamedTuple

from ..llvm.writer import Function, Value


class Index(NamedTuple):
    """`constant + sum(value * factor) + lane * step`. A value is an i64, or a vector of them if a gather made it."""

    constant: int = 0
    terms: tuple[tuple[Value, int], ...] = ()
    step: int = 0

    @staticmethod
    def of(value: Value | int) -> Index:
        known = value if isinstance(value, int) else value.constant
        return Index(int(known)) if known is not None else Index(0, ((value, 1),))  # pyright: ignore[reportArgumentType]

    @property
    def is_constant(self) -> bool:
        return not self.terms and not self.step

    @property
    def is_scattered(self) -> bool:
        return any(value.lanes > 1 for value, _ in self.terms)

    @property
    def is_uniform(self) -> bool:
        return not self.step and not self.is_scattered

    def plus(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms, self.step)
        factors = dict(self.terms)
        for value, factor in other.terms:
            factors[value] = factors.get(value, 0) + factor
        terms = tuple((value, factor) for value, factor in factors.items() if factor)
        return Index(self.constant + other.constant, terms, self.step + other.step)

    def times(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else ZERO
        return Index(self.constant * factor, tuple((v, n * factor) for v, n in self.terms), self.step * factor)

    def minus(self, other: Index) -> Index:
        return self.plus(other.times(-1))

    def first(self, f: Function) -> Value:
        """Without `step`: the first lane's index, unless the lanes are scattered."""
        total = None
        for value, factor in self.terms:
            total = value * factor if total is None else total + value * factor
        return f.value("i64", self.constant) if total is None else total + self.constant

    def value(self, f: Function, lanes: int, element: str = "i64") -> Value:
        first = self.first(f).resize(element)
        return first + f.vector(element, [lane * self.step for lane in range(lanes)]) if self.step else first


ZERO = Index()
Position = tuple[Index, ...]


class Lanes(NamedTuple):
    """How many elements are computed at once, and which of them are real."""

    width: int = 1
    mask: Value | None = None
    active: Value | None = None  # set where the mask is only the end of a loop: the number of real lanes

    @property
    def maybe_real(self) -> list[int]:
        known = None if self.mask is None else self.mask.set_lanes
        return list(range(self.width)) if known is None else known

    def only(self, mask: Value) -> Lanes:
        """A mask that is known now stays so: it needs no masked load."""
        if self.mask is None:
            return Lanes(self.width, mask)
        if self.mask.set_lanes is None or mask.set_lanes is None:
            return Lanes(self.width, self.mask & mask)
        both = set(self.mask.set_lanes) & set(mask.set_lanes)
        return Lanes(self.width, mask.function.vector("i1", [lane in both for lane in range(self.width)]))


def first_lanes(count: int, active: Value) -> Lanes:
    f = active.function
    known = active.constant
    if known is not None:
        mask = None if known >= count else f.vector("i1", [lane < known for lane in range(count)])
        return Lanes(count, mask, active)
    return Lanes(count, f.vector("i32", range(count)) < active.resize("i32"), active)
