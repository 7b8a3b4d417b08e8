"""The loop IR: statements, and the expressions that they compute.

An expression is written for one element. Inside a `Vector` it stands for one in each lane, and lanes that are not real
read and write no memory. Expressions form a graph. Each is computed where it is first used, or where a `Let` names it,
and is remembered to the end of that block.

An element is either *raw*, as memory holds it, or in its register type: a bf16 is 16 bits or an f32. Uses convert
between the two as they need, so what is only moved keeps its bits, a NaN's payload too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, dataclass_transform

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.registry import Op
from ...ir.types.dtypes import PRED, S64, DType
from ...ir.types.shape import array_shape
from .affine import ZERO, Element, Index, Position, Variable

T = TypeVar("T")


@dataclass_transform(eq_default=False)
def node(kind: type[T]) -> type[T]:
    """Nodes are equal only to themselves, and never change."""
    return dataclasses.dataclass(eq=False, repr=False, match_args=False)(kind)


@node
class Expression:
    dtype: DType
    is_raw = False


class Statement:
    body: Sequence[Statement] = ()


class Bounds(NamedTuple):
    """The test `0 <= index < size`."""

    index: Index  # pyright: ignore[reportIncompatibleMethodOverride]
    size: Index


# Expressions.


@node
class Number(Expression):
    value: float
    is_raw: bool = False


@node
class Constant(Expression):
    """One of the graph's, with its very bits."""

    instruction: Instruction
    is_raw = True


@node
class Parameter(Expression):
    """A number that a function is called with."""

    name: str


@node
class Load(Expression):
    """With `lanes`, it reads so many neighbours as a vector of its own, whatever vector it stands in."""

    element: Element
    lanes: int = 0
    is_raw = True


@node
class Shuffle(Expression):
    """Lanes by number. Those of a second operand follow the first one's."""

    operands: Sequence[Expression]
    picks: Sequence[int]


@node
class Lookup(Expression):
    """A load from a short table. All of its `size` entries may be read, so that they can be picked in registers."""

    table: Element
    index: Index
    size: int
    is_raw = True


@node
class Count(Expression):
    """An index as a number, in 32 or in 64 bits."""

    index: Index


@node
class Arithmetic(Expression):
    """What is not affine: "div", "mod" or "min" by a number, "clamp" to 0..number, or "undilate".

    The last is "div" where that is exact and the index is not negative, and -1 elsewhere.
    """

    name: str
    index: Index
    number: int


@node
class Compute(Expression):
    """An elementwise instruction of the graph."""

    instruction: Instruction
    operands: Sequence[Expression]


@node
class Combine(Expression):
    """One step of a reduction by `op`. A narrow float stays unrounded."""

    op: Op
    left: Expression
    right: Expression


@node
class MultiplyAdd(Expression):
    """`left * right + total`, for a dot, whose products need not be rounded."""

    left: Expression
    right: Expression
    total: Expression


@node
class Cast(Expression):
    """To another type: by value ("convert"), with no change of value ("exact"), by bits ("bits"), or to an "index".

    Or to a "rank": an s32 or an s64 that sorts as the operand does in the total order.
    """

    how: str
    operand: Expression

    @property
    def is_raw(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.how == "bits"


@node
class Select(Expression):
    """Both sides are computed."""

    condition: Expression
    chosen: Expression
    otherwise: Expression
    is_raw: bool = False


@node
class InBounds(Expression):
    """Whether all the tests hold in the first lane."""

    tests: Sequence[Bounds]


@node
class Guarded(Expression):
    """`inside` where the position passes its tests, and `outside` elsewhere. Only there does `inside` read memory.

    `sizes` has a bound for each index that needs a test. If it `skips`, a vector with no lane inside computes nothing.
    """

    position: Position
    sizes: Sequence[int | None]
    inside: Expression
    outside: Expression
    skips: bool = False
    is_raw: bool = False


@node
class AcrossLanes(Expression):
    """Each lane combined by `op` with those "before" it, or the "last" lane alone.

    Or whether "any" real lane is true, or the "count" of those.
    """

    which: str
    op: Op
    operand: Expression


@node
class FoldedLanes(Expression):
    """The real lanes, combined by `op` into a vector of fewer `lanes`."""

    op: Op
    operand: Expression
    lanes: int


@node
class Compress(Expression):
    """The real lanes that are `chosen` come first, in their order. What follows them means nothing."""

    operand: Expression
    chosen: Expression


@node
class CallRegion(Expression):
    """Result `number` of a region on scalars. Results that share their `arguments` share one call."""

    region: Computation
    arguments: Sequence[Expression]
    number: int = 0


class Accumulator(NamedTuple):
    """A value in registers that loops carry."""

    variable: Variable
    dtype: DType

    def read(self) -> Read:
        return Read(self.dtype, self)


@node
class Read(Expression):
    """What an accumulator holds at the moment. It is never remembered."""

    accumulator: Accumulator


@node
class After(Expression):
    """A value that takes statements to compute, as a small dot does."""

    statements: Sequence[Statement]
    value: Expression


# Statements.


@node
class Let(Statement):
    value: Expression


@node
class Store(Statement):
    """Every value is computed before any is stored, since a result may take its operand's place."""

    elements: Sequence[Element]
    values: Sequence[Expression]
    interleaved: frozenset[int] = frozenset()  # those that wait for the other rounds of the loop, and fill their gaps
    only_if: Expression | None = None  # of scalars. Otherwise they go to a spare place, which takes no jump.
    lanes: int = 0  # as for a `Load`


@node
class Prefetch(Statement):
    element: Element


@node
class Assign(Statement):
    accumulators: Sequence[Accumulator]
    values: Sequence[Expression]
    is_masked: bool = False  # then lanes that are not real keep what they had


@node
class Accumulate(Statement):
    """Gives accumulators their first values, for a body that assigns them. They can still be read afterwards.

    They have `lanes` lanes, or those of the enclosing vector if the position `like` differs from lane to lane. The
    lanes of one that is in `across` are parts of one result, and are combined by that op in the end.
    """

    accumulators: Sequence[Accumulator]
    initial: Sequence[Expression]
    body: Sequence[Statement] = ()
    lanes: int = 1
    like: Position = ()
    across: Sequence[tuple[Accumulator, Op]] = ()


@node
class Loop(Statement):
    """`for variable in range(start, stop, step)`. Threads share a "parallel" one, and an "unrolled" one is written out.

    A "block" runs over a few neighbours inside a vector, so that what is consecutive along it can be loaded at once.
    """

    variable: Variable
    start: Index
    stop: Index
    body: Sequence[Statement] = ()
    step: int = 1
    kind: str = "serial"
    multiple: int = 1  # its length is known to be a multiple of this


@node
class Vector(Statement):
    """The body once, with `variable` running from `start` along the lanes. With a `count`, only so many are real."""

    variable: Variable
    start: Index
    lanes: int
    body: Sequence[Statement] = ()
    count: Index | None = None


@node
class If(Statement):
    """With an `otherwise`, that is the rare side, and neither side assigns an accumulator."""

    condition: Expression
    body: Sequence[Statement] = ()
    otherwise: Sequence[Statement] = ()
    is_rare: bool = False  # the body seldom runs, and is kept out of the way


@node
class CallFunction(Statement):
    """Of a C function. An element stands for its first lane's address, and an index for 64 bits."""

    symbol: str
    arguments: Sequence[Element | Index | Expression]


class Task(NamedTuple):
    """A function over a range of tiles, as `llvm/abi.py` describes it, or else one with `parameters` of its own."""

    name: str
    body: Sequence[Statement]
    work: int  # elements, times the machine instructions for each
    scratch_bytes: int = 0
    inlines_functions: bool = True  # or else an elementary function is a call, to save compiling it again
    has_short_axes: bool = False  # so that indices can be tested in 32 bits
    parameters: Mapping[str, DType | None] | None = None  # a pointer has no type

    @property
    def tiles(self) -> int:
        """What stands before and after the parallel loop runs once for each range of them."""
        return next((x.stop.constant for x in self.body if isinstance(x, Loop) and x.kind == "parallel"), 1)


def load(element: Element) -> Load:
    return Load(element.dtype, element)


def compute(op: Op, dtype: DType, *operands: Expression, **attrs: Any) -> Compute:
    """An elementwise op that no instruction of the graph stands for."""
    parameters = [Instruction(ops.parameter, (), {}, array_shape(x.dtype)) for x in operands]
    return Compute(dtype, Instruction(op, parameters, attrs, array_shape(dtype)), operands)


def cast(how: str, operand: Expression, dtype: DType) -> Expression:
    return operand if operand.dtype == dtype else Cast(dtype, how, operand)


def arithmetic(name: str, index: Index, number: int) -> Index:
    if not index.is_constant:
        return index if (name, number) == ("div", 1) else Index.of(Arithmetic(S64, name, index, number))
    return Index(folded(name, index.constant, number))


def folded(name: str, value: int, number: int) -> int:
    if name in ("min", "clamp"):
        return min(max(value, 0) if name == "clamp" else value, number)
    if name == "undilate" and (value < 0 or value % number):
        return -1
    return value % number if name == "mod" else value // number


def in_bounds(*tests: tuple[Index, Index | int]) -> InBounds:
    return InBounds(PRED, [Bounds(index, ZERO.plus(size)) for index, size in tests])


def parts(thing: Any) -> Iterator[Expression | Statement | Variable]:
    """The nodes and variables that a node holds directly."""
    for field in vars(thing).values() if isinstance(thing, Expression | Statement) else thing:
        if isinstance(field, Expression | Statement | Variable):
            yield field
        elif isinstance(field, tuple | list):
            yield from parts(field)


def walk(roots: Sequence[Any]) -> Iterator[Any]:
    """Every node and variable under these, once."""
    seen = set()
    waiting = list(parts(roots))
    while waiting:
        if (thing := waiting.pop()) not in seen:
            seen.add(thing)
            yield thing
            if not isinstance(thing, Variable):
                waiting += parts(thing)


def rewritten(root: T, rule: Callable[[Any], Any]) -> T:
    """With each node, from the leaves up, replaced by what `rule` makes of it. What was shared stays shared."""
    done: dict[int, Any] = {}

    def visit(thing: Any) -> Any:
        is_node = isinstance(thing, Expression | Statement)
        if not is_node and not isinstance(thing, tuple | list):
            return thing
        if id(thing) not in done:
            old = list(vars(thing).values()) if is_node else thing
            new = list(map(visit, old))
            result = thing
            if any(a is not b for a, b in zip(old, new)):
                result = type(thing)(*new) if is_node else getattr(thing, "_make", type(thing))(new)
            done[id(thing)] = rule(result) if is_node else result
        return done[id(thing)]

    return visit(root)
