"""What must hold of a task after every loop pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ...ir.types.dtypes import PRED, S64
from . import nodes
from .affine import Index, Variable
from .nodes import Accumulate, After, Assign, Expression, If, Loop, Statement, Store, Task, Vector
from .printer import print_task

_NOT_USES = ("variable", "body", "otherwise", "across", "totals")  # among the fields of statements
_KINDS = ("serial", "parallel", "unrolled", "block")


def verify(task: Task, after: str) -> None:
    problems = list(dict.fromkeys(_Verifier().block(task.body, frozenset())))
    parallel = [x for x in nodes.walk(task.body) if isinstance(x, Loop) and x.kind == "parallel"]
    if len(parallel) > 1 or any(x not in task.body for x in parallel):
        problems.append("a task may have only one parallel loop, and that outside all others")
    heading = f"the loop pass {after} left a task that is not valid:"
    assert not problems, "\n".join([heading, *problems, print_task(task)])


class _Verifier:
    def __init__(self) -> None:
        self._seen: set[tuple[Expression, frozenset[Variable]]] = set()

    def block(self, statements: Sequence[Statement], bound: frozenset[Variable], then: Any = ()) -> Iterator[str]:
        """`bound` has the variables and the accumulators that may be used. `then` is computed after the block."""
        for x in statements:
            yield from _own_problems(x)
            defines = {x.variable} if isinstance(x, Loop | Vector) else set()
            defines |= {total.variable for total in x.accumulators} if isinstance(x, Accumulate) else set()
            skipped = (*_NOT_USES, "accumulators") if isinstance(x, Accumulate) else _NOT_USES
            yield from self._uses([value for name, value in vars(x).items() if name not in skipped], bound)
            yield from self.block(x.body, bound | defines)
            yield from self.block(x.otherwise if isinstance(x, If) else (), bound)
            bound |= _left_behind(x)
        yield from self._uses(then, bound)

    def _uses(self, fields: Any, bound: frozenset[Variable]) -> Iterator[str]:
        waiting = list(nodes.parts(fields))
        while waiting:
            x = waiting.pop()
            if isinstance(x, Variable):
                if x not in bound:
                    yield f"{x.name} is used outside the loop that defines it"
            elif isinstance(x, Expression) and (x, bound) not in self._seen:
                self._seen.add((x, bound))
                if isinstance(x, After):
                    yield from self.block(x.statements, bound, [x.value])
                else:
                    waiting += nodes.parts(x)


def _left_behind(x: Statement) -> set[Variable]:
    """The accumulators that can be read after a statement."""
    if not isinstance(x, Accumulate):
        return set()
    return {total.variable for total in x.accumulators}.union(*map(_left_behind, x.body))


def _is_index(index: Index) -> bool:
    return not index.step and all(isinstance(term, Variable) or term.dtype == S64 for term, _ in index.terms)


def _own_problems(x: Statement) -> Iterator[str]:
    if isinstance(x, Loop):
        if x.kind not in _KINDS or x.step < 1 or not (_is_index(x.start) and _is_index(x.stop)):
            yield f"the loop over {x.variable.name} has no valid kind, step or bounds"
        if x.kind == "unrolled" and not x.stop.minus(x.start).is_constant:
            yield f"the unrolled loop over {x.variable.name} has no known length"
    if isinstance(x, Vector):
        if x.lanes.bit_count() != 1:
            yield f"a vector has {x.lanes} lanes, which is no power of two"
        if x.count and x.count.is_constant and not 0 < x.count.constant <= x.lanes:
            yield f"{x.count.constant} of a vector's {x.lanes} lanes cannot be real"
    if isinstance(x, If) and x.condition.dtype != PRED:
        yield f"a condition has the type {x.condition.dtype}"
    if isinstance(x, Store | Assign | Accumulate):
        places = x.elements if isinstance(x, Store) else x.accumulators
        values = x.initial if isinstance(x, Accumulate) else x.values
        if [place.dtype for place in places] != [value.dtype for value in values]:
            yield f"values of {[value.dtype.name for value in values]} go to {[place.dtype.name for place in places]}"
