"""Affine indices, and the arrays that they index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...ir.types.dtypes import KIND, DType, real_type
from ...ir.types.shape import Shape, strides_of


class Variable:
    """The counter of a loop or of a vector. `axis` is the axis of the nest that it runs along, if any."""

    __slots__ = ("axis", "is_along_lanes", "name")

    def __init__(self, name: str, axis: int | None = None, is_along_lanes: bool = False) -> None:
        self.is_along_lanes = is_along_lanes
        self.name = name
        self.axis = axis


class Index(NamedTuple):
    """`constant + sum(term * factor) + lane * step`.

    In the IR a term is a variable or an expression of 64 bits, and `step` is 0. The emitter puts LLVM's values in place
    of the terms, and a vector's variable then adds to `step`, so that each load knows how its lanes lie in memory.
    """

    constant: int = 0
    terms: tuple[tuple[Any, int], ...] = ()
    step: int = 0

    @staticmethod
    def of(term: Any) -> Index:
        return Index(0, ((term, 1),))

    @property
    def is_constant(self) -> bool:
        return not self.terms and not self.step

    def factor_of(self, term: Any) -> int:
        return dict(self.terms).get(term, 0)

    def plus(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms, self.step) if other else self
        terms = self.terms or other.terms
        if self.terms and other.terms:
            factors = dict(self.terms)
            for term, factor in other.terms:
                factors[term] = factors.get(term, 0) + factor
            terms = tuple([(term, factor) for term, factor in factors.items() if factor])
        return Index(self.constant + other.constant, terms, self.step + other.step)

    def times(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else ZERO
        return Index(self.constant * factor, tuple([(term, n * factor) for term, n in self.terms]), self.step * factor)

    def minus(self, other: Index) -> Index:
        return self.plus(other.times(-1))

    def __add__(self, other: Index | int) -> Index:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.plus(other)

    def __mul__(self, factor: int) -> Index:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.times(factor)

    def __sub__(self, other: Index | int) -> Index:
        return self.plus(other * -1)

    def __rsub__(self, other: int) -> Index:
        return self.times(-1).plus(other)

    __radd__ = __add__
    __rmul__ = __mul__  # pyright: ignore[reportAssignmentType]


ZERO = Index()
Position = tuple[Index, ...]


class Memory(NamedTuple):
    """Bytes from `offset` on, in one of a task's arguments, or with no argument in its thread's scratch.

    A task can also have memory of its own: constant `contents`, or so many bytes of the stack for each name.
    """

    name: str
    argument: int | None
    offset: int = 0
    contents: bytes | None = None
    stack_bytes: int = 0


class MemRef(NamedTuple):
    """Elements in memory. The first of them is the one at `corner`, and lies `start` elements in."""

    memory: Memory
    dtype: DType
    strides: tuple[int, ...]
    corner: Position = ()
    start: Index = ZERO
    # For an axis whose stride only the run knows, what multiplies by that. `strides` then has the most that it can be.
    scales: Sequence[Callable[[Index], Index] | None] = ()

    @staticmethod
    def dense(memory: Memory, shape: Shape) -> MemRef:
        strides = tuple(stride * (size > 1) for stride, size in zip(strides_of(shape), shape.dims))
        return MemRef(memory, shape.dtype, strides)

    def offset(self, position: Position) -> Index:
        total = self.start
        for axis, (index, stride) in enumerate(zip(position, self.strides)):
            if stride:
                index = index.minus(self.corner[axis]) if self.corner else index
                scale = self.scales[axis] if self.scales else None
                total = total.plus(scale(index) if scale else index.times(stride))
        return total

    def at(self, position: Position) -> Element:
        return Element(self.memory, self.dtype, self.offset(position))


class Element(NamedTuple):
    """One place in memory, or one for each lane. `offset` counts elements."""

    memory: Memory
    dtype: DType
    offset: Index

    def after(self, count: Index | int) -> Element:
        return Element(self.memory, self.dtype, self.offset.plus(count))

    def parts(self) -> list[Element]:
        """The real and the imaginary part of a complex number. Any other number is its only part."""
        if KIND[self.dtype] != "c":
            return [self]
        real = Element(self.memory, real_type(self.dtype), self.offset.times(2))
        return [real, real.after(1)]
