"""Writing the loop IR with `with` blocks. Every loop that is not a library kernel's is made here."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .affine import ZERO, Element, Index, Variable
from .nodes import Accumulate, Accumulator, Assign, Expression, If, Let, Loop, Statement, Store, Vector, arithmetic

UNROLLED_BOX = 9  # positions of a window, or of a short sum, that are written out


class Builder:
    def __init__(self) -> None:
        self.statements: list[Statement] = []

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)

    @contextlib.contextmanager
    def inside(self, statement: Any) -> Iterator[None]:
        """What is added meanwhile becomes the statement's body."""
        outer = self.statements
        self.statements = []
        yield
        outer.append(dataclasses.replace(statement, body=self.statements))
        self.statements = outer

    def let(self, value: Expression) -> Expression:
        self.add(Let(value))
        return value

    def named(self, index: Index) -> Index:
        """Computes here whatever of the index is not affine."""
        for term, _ in index.terms:
            if isinstance(term, Expression):
                self.let(term)
        return index

    def store(self, elements: Sequence[Element], values: Sequence[Expression]) -> None:
        self.add(Store(elements, values))

    def assign(
        self, accumulators: Sequence[Accumulator], values: Sequence[Expression], is_masked: bool = False
    ) -> None:
        self.add(Assign(accumulators, values, is_masked))

    @contextlib.contextmanager
    def loop(self, variable: Variable, start: Index | int, stop: Index | int, **options: Any) -> Iterator[Index]:
        with self.inside(Loop(variable, ZERO.plus(start), ZERO.plus(stop), **options)):
            yield Index.of(variable)

    @contextlib.contextmanager
    def vector(self, name: str, start: Index, lanes: int, count: Index | None = None) -> Iterator[Index]:
        with self.inside(Vector(variable := Variable(name, is_along_lanes=True), start, lanes, count=count)):
            yield Index.of(variable)

    def when(self, condition: Expression | None) -> contextlib.AbstractContextManager[None]:
        return self.inside(If(condition)) if condition else contextlib.nullcontext()

    @contextlib.contextmanager
    def accumulating(self, initial: Sequence[Expression], **options: Any) -> Iterator[list[Accumulator]]:
        accumulators = [Accumulator(Variable("total"), value.dtype) for value in initial]
        with self.inside(Accumulate(accumulators, initial, **options)) if initial else contextlib.nullcontext():
            yield accumulators

    @contextlib.contextmanager
    def tiles(self, counts: Mapping[int, int]) -> Iterator[dict[int, Index]]:
        """The parallel loop over a grid. Gives a tile's number along each axis. The last changes fastest."""
        total = math.prod(counts.values())
        loop = self.loop(Variable("tile"), 0, total, kind="parallel") if total > 1 else contextlib.nullcontext(ZERO)
        with loop as rest:
            numbers = {}
            left = total
            for axis, count in reversed(list(counts.items())):
                numbers[axis] = (
                    self.named(rest if count == left else arithmetic("mod", rest, count)) if count > 1 else ZERO
                )
                left //= count
                rest = arithmetic("div", rest, count)
            yield numbers

    def box(self, sizes: Sequence[int], ways: int = 1, most: int | None = None) -> Iterator[tuple[list[Index], int]]:
        """For a `for` statement: each position in row-major order, and which of some accumulators is to take it.

        The inner axes are written out, up to `most` positions. So are `ways` neighbours along the last axis, whose
        steps can then overlap.
        """
        if not sizes:
            yield [], 0
            return
        size, *inner = sizes
        step = 1 if inner else ways
        looped = 0 if math.prod(sizes) <= (UNROLLED_BOX if most is None else most) or size == 1 else size // step * step

        def from_here(index: Index, way: int) -> Iterator[tuple[list[Index], int]]:
            return (([index, *rest], way + turn) for rest, turn in self.box(inner, ways, most))

        if looped:
            with self.loop(Variable("k"), 0, looped, step=step) as first:
                for way in range(step):
                    yield from from_here(first.plus(way), way)
        for number in range(looped, size):
            yield from from_here(Index(number), number % step)
