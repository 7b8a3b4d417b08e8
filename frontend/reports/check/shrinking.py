"""Shrinking a failing program and its arguments, for any test of failure.

Each kind of step proposes smaller cases, and the first that still fails is taken, until no step finds one. An op that
is cut out leaves a parameter behind, whose argument is the value that the op had. So what remains computes as before.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir import ops
from ....ir.core.graph import CALLS, Computation, Instruction, leaves_in, walk
from ....ir.core.interpreter import evaluate
from ....ir.ops.control import branch_number
from ....ir.program.program import Program
from ....ir.program.trace import add_parameter, emit
from ....ir.support.errors import NOWHERE, Error
from ....ir.types.convert import convert
from ....ir.types.dtypes import KIND
from ....ir.types.shape import Shape, shape_of
from ....ir.types.tuples import leaves_of, nest
from ....passes.cleanup.inline import inline
from ..accuracy.measure import precise
from .resizing import cut_arguments, cuts_in, resized
from .running import CallArguments, expected_work, values_in

_MOST_TRIALS = 3000
_MOST_WORK = 1 << 31  # over all trials, in the unit of `expected_work`
_MOST_TRIPS = 64  # of a loop, that are tried as programs of their own
_MOST_PARTS = 64  # of one array, that are simplified one by one


class Case(NamedTuple):
    program: Program
    arguments: CallArguments

    @property
    def size(self) -> tuple[int, ...]:
        """Ops count most, then parameters and results, and then elements."""
        entry = self.program.entry
        everything = walk(entry)
        working = sum(x.op not in (ops.parameter, ops.constant) for x in everything)
        edges = len(leaves_in([*entry.parameters, entry.root]))
        return working, len(everything), edges, sum(leaf.size or 0 for leaf in leaves_in(everything))


class Shrinker:
    """`fails` must hold of the first case. It gets the same program again when only the arguments have changed."""

    def __init__(self, case: Case, fails: Callable[[Case], bool]) -> None:
        self.case = case
        self._fails = fails
        self._trials = 0
        self._work = 0

    def shrink(self, may_bypass: bool = True) -> Case:
        """To bypass an op gives its readers other values. That will not do if `fails` relies on, say, exact sums."""
        steps = [self._drop_results, self._cut_out_ops, self._open_regions, self._shorten_axes]
        steps += [self._bypass_ops] if may_bypass else []
        size = None
        while size != self.case.size:
            size = self.case.size
            for step in steps:
                step()
            if size == self.case.size:
                self.simplify_arguments()  # with zeros in most places, more may be cut
                self._shorten_axes()
        return self.case

    def simplify_arguments(self) -> None:
        """Zeros where they will do, or else ones, or else short numbers."""
        parameters = Shape.tuple_of(self.case.program.parameter_shapes)
        for simpler in (_zeros, _ones, np.rint, lambda x: np.round(x, 1)):
            for at, shape in enumerate(parameters.leaves()):
                spans = [slice(0, shape.size)] if KIND[shape.dtype] != "o" else []
                for span in itertools.islice(spans, _MOST_PARTS):  # it grows, by the halves of each that must stay
                    leaves = leaves_of(self.case.arguments)
                    changed = np.array(leaves[at], order="C")
                    changed.reshape(-1)[span] = convert(simpler(precise(changed.reshape(-1)[span])), shape.dtype)
                    if changed.tobytes() == leaves[at].tobytes():
                        continue
                    arguments = nest(parameters, iter([*leaves[:at], changed, *leaves[at + 1 :]]))
                    if not self._take(self.case._replace(arguments=arguments)) and span.stop - span.start > 1:
                        middle = (span.start + span.stop) // 2
                        spans += [slice(span.start, middle), slice(middle, span.stop)]

    def _take(self, case: Case) -> bool:
        if self._trials >= _MOST_TRIALS or self._work >= _MOST_WORK:
            return False
        self._trials += 1
        self._work += expected_work(case.program.entry)
        if fails := self._fails(case):
            self.case = case
        return fails

    def _take_if_smaller(self, case: Case) -> bool:
        return case.size < self.case.size and self._take(case)

    def _drop_results(self) -> None:
        program = self.case.program
        root = program.entry.root
        results = list(root.operands) if root.op is ops.tuple_ else [root]
        values = dict(zip(program.entry.parameters, self.case.arguments))

        def fails_with(kept: Sequence[Instruction]) -> bool:
            return self._take_if_smaller(_piece(program, values, set(program.entry), kept))

        fails_with(results)
        _minimize(results, fails_with)

    def _cut_out_ops(self) -> None:
        program = self.case.program
        entry = program.entry
        values = values_in(entry, self.case.arguments)
        constants = _constants(entry)
        movable = [x for x in entry if x.op is not ops.parameter and not (x.is_root and x.op is ops.tuple_)]

        def fails_with(kept: Sequence[Instruction]) -> bool:
            """A rule may need to see a constant, so those stay for as long as they are read."""
            members = set(kept)
            outputs = [x for x in kept if x.is_root or not members.issuperset(x.users)]
            return self._take_if_smaller(_piece(program, values, members | constants, outputs))

        _minimize([x for x in movable if x not in constants] or movable, fails_with)

    def _open_regions(self) -> None:
        """The calls inlined, or one trip of a loop or the branch that is taken as the whole program."""
        program, arguments = self.case
        flat = program.clone()
        if inline(flat) and self._take_if_smaller(Case(flat, arguments)):
            return
        values = values_in(program.entry, arguments)
        for x in program.entry:
            for region, inputs in _calls(x, [values[operand] for operand in x.operands]):
                if self._take_if_smaller(Case(_program(region.clone(), program), inputs)):
                    return

    def _shorten_axes(self) -> None:
        while any(map(self._take_if_smaller, _shortened(self.case))):
            pass

    def _bypass_ops(self) -> None:
        """Replace an op by one of its operands, in loops too. Unlike a cut, that keeps its neighbours joined."""
        for at in reversed(range(len(walk(self.case.program.entry, CALLS)))):
            any(map(self._take_if_smaller, _bypassed(self.case, at)))


def _minimize(items: list[Any], fails_with: Callable[[Sequence[Any]], bool]) -> None:
    """Delta debugging: leave out halves, then quarters, and at last single items."""
    length = len(items)
    while length > 1:
        length = (min(length, len(items)) + 1) // 2
        for start in reversed(range(0, len(items), length)):
            rest = items[:start] + items[start + length :]
            if rest and fails_with(rest):
                items = rest


def _piece(
    program: Program, values: dict[Instruction, Any], members: Collection[Instruction], outputs: Sequence[Instruction]
) -> Case:
    """What the `outputs` need of the `members`, with a parameter for each other value that they read."""
    needed = set(outputs)
    inside = []
    for x in reversed(program.entry):
        if x in needed and x in members and x.op is not ops.parameter:
            inside.append(x)
            needed.update(x.operands)
    needed.difference_update(inside)
    inputs = [x for x in program.entry if x in needed]
    entry = Computation()
    copies = {
        x: add_parameter(entry, x.shape if x.shape.is_static else shape_of(values[x]), x.location) for x in inputs
    }
    for x in inputs:
        copies[x].name = x.name if x.op is ops.parameter else ""
    entry.copy_in(reversed(inside), copies)
    results = [copies[x] for x in outputs]
    entry.root = results[0] if len(results) == 1 else emit(entry, ops.tuple_, results, {}, NOWHERE)
    piece = _program(entry, program)
    root = program.entry.root
    old = [x for x in (root.operands if root.op is ops.tuple_ else [root]) for _ in x.shape.leaves()]
    pins = dict(zip(old, program.result_pins))
    piece.result_pins = tuple(None if x.shape.is_tuple else pins.get(x) for x in outputs for _ in x.shape.leaves())
    return Case(piece, tuple(values[x] for x in inputs))


def _program(entry: Computation, like: Program) -> Program:
    return Program(entry, like.name, like.registry)


def _constants(computation: Computation) -> set[Instruction]:
    """Constants and iotas, and their views."""
    found: set[Instruction] = set()
    for x in computation:
        is_view = x.op in (ops.broadcast, ops.reshape, ops.convert) and x.operands[0] in found
        if is_view or x.op in (ops.constant, ops.iota):
            found.add(x)
    return found


def _calls(x: Instruction, operands: list[Any]) -> Iterator[tuple[Computation, CallArguments]]:
    if x.op is ops.conditional:
        number = branch_number(operands[0], len(x.regions))
        yield x.regions[number], (operands[number + 1],)
    elif x.op is ops.while_:
        condition, body = x.regions
        state = tuple(operands)
        for _ in range(_MOST_TRIPS):
            yield condition, state
            if not evaluate(condition, state):
                return
            yield body, state
            state = (evaluate(body, state),)


def _shortened(case: Case) -> Iterator[Case]:
    program, arguments = case
    for cut in cuts_in(program.entry) if all(x.shape.is_static for x in walk(program.entry)) else ():
        try:
            shorter = _program(resized(program.entry, cut), program)
        except Error:
            continue
        shorter.result_pins = program.result_pins
        yield Case(shorter, cut_arguments(program.entry, arguments, cut))


def _bypassed(case: Case, at: int) -> Iterator[Case]:
    for old in walk(case.program.entry, CALLS)[at : at + 1]:
        for slot, operand in enumerate(old.operands):
            if operand.shape.without_layout() == old.shape.without_layout():
                program = case.program.clone()
                x = walk(program.entry, CALLS)[at]
                x.replace_with(x.operands[slot])
                x.erase_if_dead()
                yield Case(program, case.arguments)


def _zeros(x: np.ndarray) -> np.ndarray:
    return np.zeros_like(x)


def _ones(x: np.ndarray) -> np.ndarray:
    return np.where((x == 0) & ~np.signbit(np.real(x)), x, 1)
