"""Writing an algorithm in the loop IR, with Python's operators for its arithmetic. This scales a vector in place:

    scale = 1 / b.load(norm)
    for i in b.span(0, n):
        b.put(x.after(i), b.load(x.after(i)) * scale)

Each operator adds a statement, so values are computed in the order that they are written.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from ...ir.plan.machine import Machine
from ...ir.types.dtypes import PRED, S8, S32, S64, DType
from ...ir.values.memory import aligned_size
from . import nodes
from .affine import ZERO, Element, Index, Memory, Variable
from .builder import Builder
from .nodes import Expression, Number, Task

Subscript = Any  # an `Index`, or a Python integer


@functools.cache
def _instruction(op: Op, dtype: DType, operand: DType, count: int, direction: str | None) -> Instruction:
    attrs = {"direction": direction, "total_order": False} if direction else {}
    return nodes.compute(op, dtype, *[Number(operand, 0)] * count, **attrs).instruction


def _binary(op: Op, is_reflected: bool = False) -> Callable[[Local, Local | float], Local]:
    return (lambda x, y: x.like(y).apply(op, x)) if is_reflected else lambda x, y: x.apply(op, y)


def _comparison(direction: str) -> Callable[[Local, Local | float], Local]:
    return lambda x, y: x.apply(ops.compare, y, direction=direction)


class Local:
    """A value of a kernel. A Python number takes the type of the other operand."""

    def __init__(self, builder: KernelBuilder, expression: Expression) -> None:
        self.builder = builder
        self.expression = expression
        self.dtype = expression.dtype

    def like(self, other: Local | float) -> Local:
        return other if isinstance(other, Local) else self.builder.number(self.dtype, other)

    def apply(self, op: Op, *others: Local | float, direction: str | None = None) -> Local:
        """An elementwise op on operands of one type."""
        dtype = PRED if op in (ops.compare, ops.is_finite) else self.dtype
        operands = [self.like(x).expression for x in (self, *others)]
        instruction = _instruction(op, dtype, self.dtype, len(operands), direction)
        return self.builder.local(nodes.Compute(dtype, instruction, operands))

    def multiply_add(self, factor: Local | float, addend: Local) -> Local:
        """In one rounding, where the machine has an instruction for that."""
        operands = self.expression, self.like(factor).expression, addend.expression
        return self.builder.local(nodes.MultiplyAdd(self.dtype, *operands))

    def select(self, chosen: Local | float, otherwise: Local | float) -> Local:
        """At least one of the two must be a `Local`."""
        typed = next(x for x in (chosen, otherwise) if isinstance(x, Local))
        sides = typed.like(chosen).expression, typed.like(otherwise).expression
        return self.builder.local(nodes.Select(typed.dtype, self.expression, *sides))

    def larger(self, other: Local | float) -> Local:
        """The other, if either is NaN."""
        return (self > other).select(self, other)

    def to(self, dtype: DType) -> Local:
        return self.builder.local(nodes.cast("convert", self.expression, dtype))

    def sqrt(self) -> Local:
        return self.apply(ops.sqrt)

    def with_sign_of(self, other: Local) -> Local:
        """For a float whose own sign is plus."""
        bits = self.builder.local(nodes.Cast(S64 if other.dtype.itemsize == 8 else S32, "bits", other.expression))
        return (bits < 0).select(-self, self)

    def any(self) -> Local:
        """Whether a condition holds in any lane."""
        return self.builder.local(nodes.AcrossLanes(PRED, "any", ops.or_, self.expression))

    def count(self) -> Local:
        """In how many lanes a condition holds."""
        return self.builder.local(nodes.AcrossLanes(S64, "count", ops.add, self.expression))

    def compressed(self, chosen: Local) -> Local:
        return self.builder.local(nodes.Compress(self.dtype, self.expression, chosen.expression))

    def shuffle(self, picks: Sequence[int], other: Local | None = None) -> Local:
        operands = [x.expression for x in (self, other) if x is not None]
        return self.builder.local(nodes.Shuffle(self.dtype, operands, picks))

    def as_index(self) -> Index:
        return self.builder.named(Index.of(nodes.cast("index", self.expression, S64)))

    def __neg__(self) -> Local:
        return self.apply(ops.negate)

    def __abs__(self) -> Local:
        return self.apply(ops.abs_)

    def __invert__(self) -> Local:
        return self.apply(ops.not_)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is written")

    __add__ = _binary(ops.add)
    __sub__ = _binary(ops.subtract)
    __mul__ = _binary(ops.multiply)
    __truediv__ = _binary(ops.divide)
    __rtruediv__ = _binary(ops.divide, is_reflected=True)
    __mod__ = _binary(ops.remainder)
    __and__ = _binary(ops.and_)
    __or__ = _binary(ops.or_)
    __xor__ = _binary(ops.xor)
    __rshift__ = _binary(ops.shift_right_logical)
    __lt__ = _comparison("LT")
    __le__ = _comparison("LE")
    __gt__ = _comparison("GT")
    __ge__ = _comparison("GE")
    equals = _comparison("EQ")


class Mutable(Local):
    """An accumulator. Each use reads what it holds at that moment."""

    def __init__(self, builder: KernelBuilder, accumulator: nodes.Accumulator) -> None:
        super().__init__(builder, accumulator.read())
        self._accumulator = accumulator

    def set(self, value: Local | float) -> None:
        self.builder.assign([self._accumulator], [self.like(value).expression])


class KernelBuilder(Builder):
    """A task while it is being built. Its scratch is its thread's, unless it is given another `workspace`."""

    def __init__(self, machine: Machine, workspace: Memory | None = None) -> None:
        super().__init__()
        self.machine = machine
        self.unrolls = False  # then `span` and `fold` write each round out, and their indices are Python's integers
        self.lanes = 1
        self.lane = ZERO
        self.scratch_bytes = 0
        self._workspace = workspace or Memory("scratch", None)
        self._stacked = 0
        self._parameters: dict[str, DType | None] = {}

    def task(self, name: str, work: int = 0) -> Task:
        return Task(name, self.statements, work, self.scratch_bytes, parameters=self._parameters or None)

    # A function that a task calls declares its parameters, in order. It has no scratch.

    def parameter(self, name: str, dtype: DType = S64) -> Local:
        self._parameters[name] = dtype
        return Local(self, nodes.Parameter(dtype, name))

    def array(self, name: str, dtype: DType) -> Element:
        self._parameters[name] = None
        return argument(name, len(self._parameters) - 1, dtype)

    # Values.

    def local(self, expression: Expression) -> Local:
        return Local(self, self.let(expression))

    def number(self, dtype: DType, value: float) -> Local:
        return Local(self, Number(dtype, value))

    def integer(self, index: Subscript, dtype: DType = S64) -> Local:
        return self.number(dtype, index) if isinstance(index, int) else self.local(nodes.Count(dtype, index))

    def times(self, x: Subscript, y: Local) -> Index:
        return (self.integer(x) * y).as_index()

    def least(self, x: Subscript, y: Subscript) -> Subscript:
        if isinstance(y, int):
            return min(x, y) if isinstance(x, int) else self.named(nodes.arithmetic("min", x, y))
        return y + self.least(x - y, 0)

    # Memory.

    def scratch(self, dtype: DType, count: int) -> Element:
        memory = self._workspace._replace(name=f"scratch{self.scratch_bytes or ''}", offset=self.scratch_bytes)
        self.scratch_bytes += aligned_size(max(count, 1) * dtype.itemsize)
        return Element(memory, dtype, ZERO)

    def stack(self, dtype: DType, count: int = 1) -> Element:
        self._stacked += 1
        return Element(Memory(f"stack{self._stacked}", None, stack_bytes=max(count, 1) * dtype.itemsize), dtype, ZERO)

    def load(self, element: Element, lanes: int = 0) -> Local:
        return self.local(nodes.Load(element.dtype, element, lanes))

    def put(self, element: Element, value: Local | float, lanes: int = 0) -> None:
        stored = value.expression if isinstance(value, Local) else Number(element.dtype, value)
        self.add(nodes.Store([element], [stored], lanes=lanes))

    def call(self, symbol: str, *arguments: Element | Local | Subscript) -> None:
        given = [x.expression if isinstance(x, Local) else Index(x) if isinstance(x, int) else x for x in arguments]
        self.add(nodes.CallFunction(symbol, given))

    def copy(self, source: Element, target: Element, count: Subscript) -> None:
        """The two may overlap."""
        self.call("llvm.memmove.p0.p0.i64", target, source, count * source.dtype.itemsize, self.number(PRED, 0))

    def clear(self, target: Element, count: Subscript) -> None:
        nbytes = count * target.dtype.itemsize
        self.call("llvm.memset.p0.i64", target, self.number(S8, 0), nbytes, self.number(PRED, 0))

    # Control flow.

    def only_if(self, condition: Local, rarely: bool = False) -> contextlib.AbstractContextManager[None]:
        return self.inside(nodes.If(condition.expression, is_rare=rarely))

    @contextlib.contextmanager
    def side_by_side(self, lanes: int) -> Iterator[None]:
        """A block that runs in each of so many lanes. `lane` is then the index that tells them apart."""
        around = self.lanes, self.lane
        with self.vector("lane", ZERO, lanes) if lanes > 1 else contextlib.nullcontext(ZERO) as self.lane:
            self.lanes = lanes
            yield
        self.lanes, self.lane = around

    def span(self, start: Subscript, stop: Subscript, backwards: bool = False) -> Iterator[Subscript]:
        """For a `for` statement. Its body can hand values to the next round only through memory."""
        if self.unrolls:
            yield from range(start, stop)[:: -1 if backwards else 1]
            return
        with self.loop(Variable("i"), start, stop) as index:
            yield start + stop - 1 - index if backwards else index

    @contextlib.contextmanager
    def mutable(self, *initial: Local, lanes: int = 1) -> Iterator[list[Mutable]]:
        """A block in which they may be set. They can still be read afterwards."""
        with self.accumulating([x.expression for x in initial], lanes=lanes) as totals:
            yield [Mutable(self, total) for total in totals]

    def fold(
        self, start: Subscript, stop: Subscript, values: Sequence[Local], step: Callable[..., Sequence[Local]]
    ) -> Sequence[Local]:
        """`values = step(index, *values)` for each index."""
        if self.unrolls or (isinstance(start, int) and isinstance(stop, int) and start >= stop):
            for index in range(start, stop):
                values = step(index, *values)
            return values
        with self.accumulating([x.expression for x in values], lanes=self.lanes) as totals:
            values = [Local(self, total.read()) for total in totals]
            for index in self.span(start, stop):
                self.assign(totals, [x.expression for x in step(index, *values)])
        return values

    def total(self, start: Subscript, stop: Subscript, first: Local, addend: Callable[[Subscript], Local]) -> Local:
        return self.fold(start, stop, [first], lambda index, total: [total + addend(index)])[0]

    def by_vectors(self, start: Subscript, stop: Subscript, lanes: int) -> Iterator[Index]:
        """For a `for` statement, whose body is written twice: for whole vectors, and for a last one with a mask."""
        rest = self.named(nodes.arithmetic("mod", ZERO + stop - start, lanes))
        if stop - rest != ZERO + start:
            with self.loop(Variable("first"), start, stop - rest, step=lanes) as at, self.vector("i", at, lanes) as i:
                yield i
        if rest != ZERO:
            with self.when(nodes.in_bounds((rest - 1, lanes))), self.vector("i", stop - rest, lanes, rest) as i:
                yield i

    def reduce(
        self, op: Op, dtype: DType, start: Subscript, stop: Subscript, lanes: int, step: Callable[[Index, Local], Local]
    ) -> Local:
        """`total = step(index, total)` from zero, with a total in each lane. `op` combines those in the end."""
        total = nodes.Accumulator(Variable("total"), dtype)
        with self.inside(nodes.Accumulate([total], [Number(dtype, 0)], lanes=lanes, across=[(total, op)])):
            for index in self.by_vectors(start, stop, lanes):
                self.assign([total], [step(index, Local(self, total.read())).expression], is_masked=True)
        return Local(self, total.read())

    def is_finite(self, first: Element, count: Subscript) -> Local:
        """Whether all of so many floats or complex numbers are."""
        reals = first.parts()
        flag = S64 if reals[0].dtype.itemsize == 8 else S32  # as wide as a lane, so that no mask is narrowed

        def search(index: Index, found: Local) -> Local:
            return self.load(reals[0].after(index)).apply(ops.is_finite).select(found, 1)

        lanes = self.machine.vector_bytes // flag.itemsize
        return self.reduce(ops.or_, flag, 0, count * len(reals), lanes, search).equals(0)


def argument(name: str, number: int, dtype: DType) -> Element:
    """The first element of one of a task's arguments."""
    return Element(Memory(name, number), dtype, ZERO)


def constant_table(name: str, values: np.ndarray) -> Element:
    return Element(Memory(name, None, contents=values.tobytes()), values.dtype, ZERO)
