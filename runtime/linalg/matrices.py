"""Matrices and loops for the algorithms. One text of them gives loops over memory, or straight code on registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...ir.types.dtypes import KIND, S32, real_type
from ..codegen.numbers import Numeric
from ..llvm.conversions import register_type
from ..llvm.writer import Function, Value
from .problems import Extent

Subscript = Any  # a Python integer in unrolled code, and otherwise maybe an i64


class Loops(NamedTuple):
    f: Function
    unrolled: bool = False

    def span(self, start: Subscript, stop: Subscript, backwards: bool = False) -> Iterator[Subscript]:
        """For a `for` statement. Its body may hand nothing to the next round, except through a `Matrix`."""
        if self.unrolled:
            yield from range(start, stop)[:: -1 if backwards else 1]
            return
        with self.f.loop(start, stop) as loop:
            yield (start + stop - 1) - loop.index if backwards else loop.index

    def fold(
        self, start: Subscript, stop: Subscript, values: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        """`values = step(index, *values)` for each index."""
        if self.unrolled:
            for index in range(start, stop):
                values = step(index, *values)
            return values
        with self.f.loop(start, stop, carried=values) as loop:
            loop.carried = list(step(loop.index, *loop.carried))
        return loop.carried

    def total(self, start: Subscript, stop: Subscript, first: Value, term: Callable[[Subscript], Value]) -> Value:
        return self.fold(start, stop, [first], lambda index, total: [total + term(index)])[0]

    def minus_dot(
        self, first: Numeric, start: Subscript, stop: Subscript, factors: Callable[[Subscript], tuple[Numeric, Numeric]]
    ) -> Numeric:
        return self.fold_numbers(start, stop, [first], lambda at, sums: [sums[0].minus_product(*factors(at))])[0]

    def fold_numbers(
        self, start: Subscript, stop: Subscript, numbers: Sequence[Numeric], step: Callable[..., Sequence[Numeric]]
    ) -> list[Numeric]:
        """`numbers = step(index, numbers)` for each index."""
        if not numbers or (isinstance(start, int) and isinstance(stop, int) and start >= stop):
            return list(numbers)
        size = len(numbers[0].parts)

        def joined(parts: Sequence[Value]) -> list[Numeric]:
            return [Numeric(parts[at : at + size]) for at in range(0, len(parts), size)]

        def split(numbers: Sequence[Numeric]) -> list[Value]:
            return [part for number in numbers for part in number.parts]

        return joined(self.fold(start, stop, split(numbers), lambda index, *parts: split(step(index, joined(parts)))))

    def least(self, x: Subscript, y: Subscript) -> Subscript:
        return min(x, y) if isinstance(x, int) and isinstance(y, int) else self.f.intrinsic("smin", x, y)

    def integer(self, index: Subscript, lanes: int) -> Value:
        """As LAPACK's 32 bits."""
        return self.f.value("i32", index if isinstance(index, int) else index.resize("i32"), lanes)


class Matrix:
    """Column-major, with each real number of it a vector: lane l belongs to matrix l of a group.

    With one lane that is LAPACK's own layout. Unrolled code keeps the elements in registers until `flush`.
    """

    def __init__(self, loops: Loops, part: Extent, pointer: Value, lanes: int = 1) -> None:
        self.rows = part.rows
        self.columns = part.columns
        self.pointer = pointer
        self._loops = loops
        self._lanes = lanes
        self._element = "i32" if part.dtype == S32 else register_type(real_type(part.dtype))
        self._parts = 2 if KIND[part.dtype] == "c" else 1
        self._held: dict[int, Numeric] = {}
        self._changed: dict[int, None] = {}

    def __getitem__(self, at: Subscript) -> Numeric:
        position = self._position(at)
        if not self._loops.unrolled:
            return self._load(position)
        if position not in self._held:
            self._held[position] = self._load(position)
        return self._held[position]

    def __setitem__(self, at: Subscript, value: Numeric | Value | float) -> None:
        position = self._position(at)
        number = value if isinstance(value, Numeric) else self.number(value)
        if self._loops.unrolled:
            self._held[position] = number
            self._changed[position] = None
        else:
            self._store(position, number)

    def number(self, real: Value | float) -> Numeric:
        """A real number, in the type of the elements."""
        parts = (real, 0)[: self._parts]
        return Numeric(self._loops.f.value(self._element, part, self._lanes) for part in parts)

    def positions(self) -> Iterator[Subscript]:
        """One index for each element, in the order of memory."""
        return self._loops.span(0, self.rows * self.columns)

    def flush(self) -> None:
        for position in self._changed:
            self._store(position, self._held[position])
        self._held.clear()
        self._changed.clear()

    def _position(self, at: Subscript) -> Subscript:
        return at[0] + at[1] * self.rows if isinstance(at, tuple) else at

    def _places(self, position: Subscript) -> list[Value]:
        first = self.pointer.offset(position * (self._parts * self._lanes), self._element)
        return [first.offset(part * self._lanes, self._element) for part in range(self._parts)]

    def _load(self, position: Subscript) -> Numeric:
        f = self._loops.f
        return Numeric(f.load(place, self._element, self._lanes) for place in self._places(position))

    def _store(self, position: Subscript, number: Numeric) -> None:
        for place, part in zip(self._places(position), number.parts):
            self._loops.f.store(place, part.spread(self._lanes))


class Transposed:
    """A view, for algorithms that serve both triangles or both sides."""

    def __init__(self, matrix: Matrix) -> None:
        self.rows = matrix.columns
        self.columns = matrix.rows
        self._matrix = matrix

    def __getitem__(self, at: tuple[Subscript, Subscript]) -> Numeric:
        return self._matrix[at[::-1]]

    def __setitem__(self, at: tuple[Subscript, Subscript], value: Numeric | Value | float) -> None:
        self._matrix[at[::-1]] = value


def transposed_if(condition: bool, matrix: Matrix) -> Matrix | Transposed:
    return Transposed(matrix) if condition else matrix
