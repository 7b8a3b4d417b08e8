"""The loop passes. Each takes a task and gives a new one, and `LOOP_PASSES` is their order.

A nest's `Schedule` has already chosen its order of loops and its vector axis, by cost. The passes carry that out, and
decide what follows from it: where a vector is masked, which loops are written out, and where tests can be dropped.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ...ir.plan.machine import Machine
from ...ir.types.dtypes import C128
from ..llvm.interleaved import NEAR
from . import nodes
from .affine import ZERO, Index, Variable
from .nests import Nest, expanded
from .nodes import Accumulate, Guarded, If, Loop, Statement, Store, Task, Vector, arithmetic, in_bounds
from .reductions import reducer
from .schedule import CHEAP, TINY, UNROLLABLE
from .tiling import tile
from .verifier import verify

_SHORT_ROW = 96  # the cost of a padded row that is written out, so that each vector's mask is known
_FEW_ROUNDS = 4  # of a cheap innermost loop that is written out
_CHEAP_ROUND = 3 * CHEAP

LoopRule = Callable[[Statement], Sequence[Statement] | None]
LoopPass = Callable[[Task, Machine], Task]


def _mapped(statements: Sequence[Statement], rule: LoopRule) -> list[Statement]:
    """From the outside in. Where the rule gives nothing, the statement stays and its body is looked at."""
    result: list[Statement] = []
    for statement in statements:
        if (new := rule(statement)) is not None:
            result += new
        elif statement.body:
            result.append(replace(statement, body=_mapped(statement.body, rule)))  # pyright: ignore[reportArgumentType]
        else:
            result.append(statement)
    return result


def _on_nests(function: Callable[[Nest, Machine], Nest]) -> LoopPass:
    @functools.wraps(function)
    def run(task: Task, machine: Machine) -> Task:
        return task._replace(body=_mapped(task.body, lambda x: [function(x, machine)] if isinstance(x, Nest) else None))

    return run


def _rewritten(nest: Nest, rule: LoopRule) -> Nest:
    return replace(nest, body=_mapped(nest.body, rule))


def _inside(statement: Statement) -> Iterable[Statement]:
    for inner in statement.body:
        yield inner
        yield from _inside(inner)


def _is_innermost(loop: Loop) -> bool:
    """A lone masked vector is all that is left of a short loop, and counts as one."""
    inner = (x for x in _inside(loop) if isinstance(x, Loop | Vector))
    return all(isinstance(x, Vector) and x.variable.axis == loop.variable.axis for x in inner)


def _rounds(loop: Loop) -> int | None:
    length = loop.stop.minus(loop.start)
    return length.constant // loop.step if length.is_constant else None


@_on_nests
def expand(nest: Nest, machine: Machine) -> Nest:
    """Write each nest as serial loops."""
    body, totals = expanded(nest, machine.vector_bytes)
    return replace(nest, body=body, totals=totals)


@_on_nests
def vectorize(nest: Nest, _: Machine) -> Nest:
    """Run the vector axis a vector at a time, with a masked vector for what is left over.

        for i in 0..300: body   ─▶   for first in 0..296 step 8: vector i = first..+8: body
                                     vector i = 296..+8, 4 real: body

    Accumulators get a lane for each of the vector's, or each term is folded to fit fewer. Those that reduce this axis
    have their lanes combined in the end.
    """
    axis = nest.schedule.vector
    lanes = nest.schedule.lanes
    total_lanes = nest.schedule.total_lanes or lanes
    spanning = {total: reducer(root.value) for total, root in nest.totals if axis in root.reduced}

    def rule(statement: Statement) -> Sequence[Statement] | None:
        if isinstance(statement, Accumulate):
            across = [(total, spanning[total]) for total in statement.accumulators if total in spanning]
            return [replace(statement, body=_mapped(statement.body, rule), lanes=total_lanes, across=across)]
        if isinstance(statement, nodes.Assign) and total_lanes < lanes:
            (step,) = statement.values
            assert isinstance(step, nodes.Combine)
            term = nodes.FoldedLanes(step.dtype, step.op, step.right, total_lanes)
            return [replace(statement, values=[replace(step, right=term)])]
        if isinstance(statement, nodes.Assign):
            return [replace(statement, is_masked=statement.accumulators[0] in spanning)]
        if not isinstance(statement, Loop) or statement.variable.axis != axis:
            return None
        body = _mapped(statement.body, rule)
        left = ZERO
        if statement.multiple % lanes:
            left = arithmetic("mod", statement.stop.minus(statement.start), lanes)
        end = statement.stop.minus(left)
        first = Variable("first", axis)
        whole = Loop(first, statement.start, end, [Vector(statement.variable, Index.of(first), lanes, body)], lanes)
        rest = Vector(statement.variable, end, lanes, body, left)
        if left == ZERO:
            return [whole]
        if left.is_constant:
            return [whole, rest] if _rounds(whole) != 0 else [rest]
        return [whole, If(in_bounds((left.plus(-1), lanes)), [rest])]

    return nest if axis is None else _rewritten(nest, rule)


@_on_nests
def unroll(nest: Nest, _: Machine) -> Nest:
    """Write out the loops of a tiny nest, a short padded row, and a few cheap rounds inside the vector."""
    schedule = nest.schedule

    def most_rounds(loop: Loop) -> float:
        if schedule.vector is None and nest.stage.space.size <= TINY:
            return TINY if schedule.cost <= UNROLLABLE else 1
        if not _is_innermost(loop):
            return 1
        if loop.variable.axis == schedule.vector:
            return max(1, _SHORT_ROW // schedule.cost) if schedule.tests_lanes else 1
        return _FEW_ROUNDS if schedule.cost <= _CHEAP_ROUND else 1

    def rule(loop: Statement) -> Sequence[Statement] | None:
        if not isinstance(loop, Loop) or loop.variable.axis in schedule.blocked:
            return None
        if (rounds := _rounds(loop)) is None or rounds > most_rounds(loop):
            return None
        return [replace(loop, body=_mapped(loop.body, rule), kind="unrolled")]

    return _rewritten(nest, rule)


@_on_nests
def interleave_stores(nest: Nest, _: Machine) -> Nest:
    """Where the innermost rounds fill each other's gaps, as an image's colours do, let them share one plain store."""

    def marked(store: Store, vector: Vector, loop: Loop) -> Store:
        def fills_gaps(element: nodes.Element) -> bool:
            strides = element.offset.factor_of(loop.variable), element.offset.factor_of(vector.variable)
            return strides == (1, _rounds(loop)) and element.dtype != C128

        return replace(store, interleaved=frozenset(at for at, x in enumerate(store.elements) if fills_gaps(x)))

    def in_loop(vector: Vector, loop: Statement) -> Sequence[Statement] | None:
        if not isinstance(loop, Loop) or loop.kind != "unrolled" or not _is_innermost(loop):
            return None
        if not 1 < (_rounds(loop) or 0) <= NEAR or any(isinstance(x, Accumulate) for x in loop.body):
            return [loop]
        return [replace(loop, body=[marked(x, vector, loop) if isinstance(x, Store) else x for x in loop.body])]

    def rule(vector: Statement) -> Sequence[Statement] | None:
        if not isinstance(vector, Vector):
            return None
        if vector.count:
            return [vector]
        return [replace(vector, body=_mapped(vector.body, functools.partial(in_loop, vector)))]

    return nest if nest.stage.scatter or nest.schedule.order[-1:] == [nest.schedule.vector] else _rewritten(nest, rule)


@_on_nests
def split_interior(nest: Nest, _: Machine) -> Nest:
    """Give a vector loop a second body, with no tests, for the part in which no pad or concatenate has an edge.

    For `roll(u, 1)` on 100 elements, element `i` is tested for `0 <= i < 1` and for `0 <= i - 1 < 99`. The edges are at
    0, 1 and 100, so the interior is `range(1, 100)`. There the first test always fails and the second always holds.
    """

    def rule(loop: Statement) -> Sequence[Statement] | None:
        if isinstance(loop, Accumulate):  # both bodies would have to hand its values on
            return [loop]
        if not isinstance(loop, Loop) or loop.variable.axis != nest.schedule.vector:
            return None
        (vector,) = loop.body
        assert isinstance(vector, Vector)
        interior = _interior(vector, nest.schedule.dims[nest.schedule.vector or 0])
        starts = len(interior) - vector.lanes + 1
        if loop.kind == "unrolled" or starts <= 0:
            return [loop]
        untested = nodes.rewritten(vector, functools.partial(_without_tests, vector.variable, interior))
        return [replace(loop, body=[If(in_bounds((vector.start.plus(-interior.start), starts)), [untested], [vector])])]

    return _rewritten(nest, rule) if nest.schedule.has_interior else nest


def _tested_ranges(guarded: Guarded, variable: Variable) -> dict[int, range]:
    """For each test that depends on the variable alone, the values that pass it."""
    tests = enumerate(zip(guarded.position, guarded.sizes))
    alone = ((variable, 1),)
    return {at: range(-x.constant, size - x.constant) for at, (x, size) in tests if size and x.terms == alone}


def _interior(vector: Vector, length: int) -> range:
    """The longest range between two edges. It is empty if there is no test."""
    guards = (x for x in nodes.walk(vector.body) if isinstance(x, Guarded))
    ranges = [passing for x in guards for passing in _tested_ranges(x, vector.variable).values()]
    edges = sorted({edge for passing in ranges for edge in (passing.start, passing.stop) if 0 < edge < length})
    return max(itertools.starmap(range, itertools.pairwise([0, *edges, length])), key=len) if ranges else range(0)


def _without_tests(variable: Variable, interior: range, x: object) -> object:
    if not isinstance(x, Guarded) or not (ranges := _tested_ranges(x, variable)):
        return x
    if any(interior.start not in passing for passing in ranges.values()):
        return x.outside
    sizes = [None if at in ranges else size for at, size in enumerate(x.sizes)]
    return replace(x, sizes=sizes) if any(sizes) else x.inside


LOOP_PASSES: Sequence[LoopPass] = (tile, expand, vectorize, unroll, interleave_stores, split_interior)


def optimized(task: Task, machine: Machine) -> Task:
    verifies = bool(os.environ.get("MINORMAJOR_VERIFY"))
    for loop_pass in LOOP_PASSES:
        task = loop_pass(task, machine)
        if verifies:
            verify(task, after=loop_pass.__name__)
    return task
