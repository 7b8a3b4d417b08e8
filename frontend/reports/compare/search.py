"""Finding the first op on which two sides differ.

Making a value a result changes what XLA fuses, and can hide the very difference. So no probe shows all values:
each is a prefix of the program that gives only what the rest would read, or else one value and nothing more.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction, backward_slice
from ....ir.core.interpreter import run
from ....ir.core.traits import Trait
from ....ir.ops.control import branch_number
from ....ir.program.program import Program
from ....ir.types.tuples import leaves_of
from ..accuracy.measure import Tolerance, relative_tolerances
from . import graphs
from .sides import Evaluator, as_specified

_MAX_PROBES = 60  # each is one compilation by XLA
_MAX_TRIPS = 10_000  # of a loop that is stepped through
_MOST = 0.75
_GIVEN = (ops.parameter, ops.constant)


@dataclass(frozen=True)
class Discrepancy:
    """One element on which the sides differ, and the probe that shows it."""

    instruction: Instruction
    arguments: Sequence[Any]  # of its computation
    run: Callable[[Evaluator], Any]  # gives the instruction's value in the same probe, from any side
    leaf: int  # of that value
    index: tuple[int, ...]
    ours: np.ndarray
    theirs: np.ndarray
    tolerance: Tolerance
    within: tuple[str, ...]  # the loops and branches around it, outermost first

    def is_ours(self, value: Any) -> bool:
        return self._reproduces(value, self.ours)

    def is_theirs(self, value: Any) -> bool:
        return self._reproduces(value, self.theirs)

    def _reproduces(self, value: Any, wanted: np.ndarray) -> bool:
        """At this element, and at most of the others that differ, since one can match by luck."""
        right = ~self.tolerance.exceeded(leaves_of(value)[self.leaf], wanted)
        return bool(right[self.index] and right[self.tolerance.exceeded(self.ours, self.theirs)].mean() >= _MOST)

    def operands_of(self, instruction: Instruction) -> tuple[Any, ...]:
        return values_at(instruction.operands, self.arguments)


def values_at(values: Sequence[Instruction], arguments: Sequence[Any]) -> tuple[Any, ...]:
    return as_specified(graphs.up_to(values))(*arguments) if values else ()


class Bisection:
    def __init__(self, ours: Evaluator, theirs: Evaluator, ulps: int | None) -> None:
        self._ours = ours
        self._theirs = theirs
        self._ulps = ulps
        self._probes_left = _MAX_PROBES

    def first(
        self,
        outputs: Sequence[Instruction],
        suspects: Sequence[Instruction],
        arguments: Sequence[Any],
        within: tuple[str, ...] = (),
    ) -> Discrepancy | None:
        """The first op that differs on the way to those `outputs` that are `suspects`."""
        found = self._probe(outputs, arguments, within, suspects)
        if found is None:
            return None
        found = self._bisect(found, suspects)
        while earlier := self._differing_operand(found):
            found = self._bisect(earlier, [earlier.instruction])
        while only_moves(found.instruction) and (earlier := _before_moving(found)):
            found = earlier
        return self._inside(found) or found

    def _bisect(self, found: Discrepancy, targets: Sequence[Instruction]) -> Discrepancy:
        """Short prefixes come first: they compile quickly, and most differences start early."""
        order = [x for x in backward_slice(targets) if x.op not in _GIVEN]
        position = {x: at for at, x in enumerate(order)}
        last_use = {operand: position[x] for x in order for operand in x.operands} | dict.fromkeys(targets, len(order))
        agreeing = 0
        while (end := position.get(found.instruction, 0)) > agreeing and self._probes_left > 0:
            cut = min(4 * agreeing + 8, (agreeing + end + 1) // 2)
            live = [x for x in order[:cut] if last_use[x] >= cut]
            if earlier := self._probe(live, found.arguments, found.within):
                found = earlier
            else:
                agreeing = cut
        return found

    def _differing_operand(self, found: Discrepancy) -> Discrepancy | None:
        """A prefix may have hidden an operand's difference, by showing a value that it is made from."""
        operands = (x for x in dict.fromkeys(found.instruction.operands) if x.op not in _GIVEN)
        return next(filter(None, (self._probe([x], found.arguments, found.within) for x in operands)), None)

    def _probe(
        self,
        outputs: Sequence[Instruction],
        arguments: Sequence[Any],
        within: tuple[str, ...],
        judged: Sequence[Instruction] | None = None,
    ) -> Discrepancy | None:
        self._probes_left -= 1
        if self._probes_left < 0:
            return None
        probe = graphs.up_to(outputs)
        relative = relative_tolerances(probe.entry)
        ends = probe.entry.root.operands
        ours = self._ours(probe)(*arguments)
        theirs = self._theirs(probe)(*arguments)
        for at, output in enumerate(outputs):
            if judged is not None and output not in judged:
                continue
            tolerance = Tolerance(self._ulps, relative[ends[at]])
            for leaf, (x, y) in enumerate(zip(leaves_of(ours[at]), leaves_of(theirs[at]))):
                if (wrong := tolerance.exceeded(x, y)).any():
                    again = functools.partial(_output, probe, arguments, at)
                    return Discrepancy(output, arguments, again, leaf, first_index(wrong), x, y, tolerance, within)
        return None

    def _inside(self, found: Discrepancy) -> Discrepancy | None:
        """Go on in the branch that is taken, or in the first trip of a loop that differs from the same state."""
        caller = found.instruction
        if caller.op is ops.conditional:
            index, *inputs = found.operands_of(caller)
            number = branch_number(index, len(inputs))
            runs = [(caller.regions[number], inputs[number], "a branch")]
        elif caller.op is ops.while_:
            runs = itertools.islice(self._differing_trips(caller, found.operands_of(caller)[0]), 1)
        else:
            return None
        for region, argument, what in runs:
            results = region.root.operands if region.root.op is ops.tuple_ else [region.root]
            return self.first(results, results, [argument], (*found.within, f"{what} at {caller.location}"))
        return None

    def _differing_trips(self, loop: Instruction, state: Any) -> Iterator[tuple[Computation, Any, str]]:
        body: Computation = loop.attrs["body"]
        step = graphs.up_to([body.root])
        tolerance = Tolerance(self._ulps, relative_tolerances(body)[body.root])
        goes_on = as_specified(graphs.up_to([loop.attrs["condition"].root]))
        ours = self._ours(step)
        theirs = self._theirs(step)
        for trip in range(_MAX_TRIPS):
            if not goes_on(state)[0]:
                return
            (after,) = ours(state)
            (other,) = theirs(state)
            if any(tolerance.exceeded(x, y).any() for x, y in zip(leaves_of(after), leaves_of(other))):
                yield body, state, f"iteration {trip} of the loop"
            state = after


def _output(probe: Program, arguments: Sequence[Any], at: int, side: Evaluator) -> Any:
    return side(probe)(*arguments)[at]


def only_moves(x: Instruction) -> bool:
    """Whether it moves elements, and all of its operands are data."""
    return x.has(Trait.REARRANGES) or x.op in (ops.concatenate, ops.pad)


def _before_moving(found: Discrepancy) -> Discrepancy | None:
    """An op that only moves elements cannot change one, but its presence can change how XLA computes it.

    This gives the same difference at the op that made the element, as seen through the one that moved it.
    """
    mover = found.instruction
    values = found.operands_of(found.instruction)
    if not found.is_ours(run(mover, values)):  # it is our side that moves the wrong elements
        return None
    starts, sources = _sources(mover, values)
    slot, index = source_of(mover, values, found.index)
    if mover.operands[slot].op in _GIVEN:
        return None

    def moved_back(moved: np.ndarray) -> np.ndarray:
        changed = (sources >= starts[slot]) & (sources < starts[slot + 1]) & Tolerance(0).exceeded(moved, found.ours)
        value = np.array(values[slot])
        np.put(value, sources[changed] - starts[slot], moved[changed])
        return value

    return dataclasses.replace(
        found,
        instruction=mover.operands[slot],
        run=lambda side: moved_back(found.run(side)),
        index=index,
        ours=values[slot],
        theirs=moved_back(found.theirs),
    )


def _sources(mover: Instruction, operands: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """With all the operands' elements numbered in one row: where each operand starts, and what the result takes."""
    starts = np.cumsum([0, *(x.size for x in operands)])
    numbered = [np.asarray(start + np.arange(x.size).reshape(x.shape)) for start, x in zip(starts, operands)]
    return starts, run(mover, numbered)


def source_of(
    mover: Instruction, operands: Sequence[np.ndarray], index: tuple[int, ...]
) -> tuple[int, tuple[int, ...]]:
    """The operand, and the element of it, that belongs at this index of the result."""
    starts, sources = _sources(mover, operands)
    slot = int(np.searchsorted(starts, sources[index], side="right")) - 1
    return slot, tuple(map(int, np.unravel_index(sources[index] - starts[slot], operands[slot].shape)))


def first_index(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
