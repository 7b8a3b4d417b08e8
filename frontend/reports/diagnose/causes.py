"""Which symptoms matter. Each must show it in a trial, in which it is the only thing that goes wrong."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....ir.core.graph import Instruction
from ....ir.types.dtypes import DType
from ..accuracy.widening import Roles
from .injections import injection_for
from .lines import groups_of, library_line_of, line_of
from .retyping import Injection
from .tracked import ABSORPTION, CANCELLATION, NAN, OVERFLOW, UNDERFLOW, Symptom
from .trials import Reference, Trials

_MATTERS = 1 / 4  # of the tolerance, since several causes may add up
# One loss often shows twice: `(x + h) - x` absorbs h, and then cancels. These prefer the name that says more.
_WEIGHTS = {OVERFLOW: 4, UNDERFLOW: 3, CANCELLATION: 2.5, ABSORPTION: 1}
_FOR_THE_FIX = 3 / 5  # of the trials
_LINES_TRIED = 3, 10  # for plain rounding: with no trials to spare, and at most


class Cause(NamedTuple):
    symptoms: Sequence[Symptom]  # of one kind of op on one line. The first is shown.
    error: float  # in the results, with nothing else wrong

    @property
    def first(self) -> Symptom:
        return self.symptoms[0]


@dataclasses.dataclass(frozen=True)
class CauseTester:
    trials: Trials
    reference: Reference
    roles: Roles
    floor: DType  # in which all else runs
    tolerance: float

    def harmful(
        self, symptoms: Iterable[Symptom], whole_error: float, on_found: Callable[[Cause], None]
    ) -> list[Cause]:
        """Worst first. Many are tried at once, the likeliest in small lots, and a lot that does harm is halved."""
        groups = [sorted(group, key=lambda symptom: -symptom.share) for group in groups_of(symptoms, _group_of)]
        suspects = sorted(groups, key=lambda group: -_suspicion(group[0]))
        pending = [lot for lot in (suspects[7:], suspects[3:7], suspects[1:3], suspects[:1]) if lot]
        spared = self.trials.left * _FOR_THE_FIX
        found: list[Cause] = []
        while pending and self.trials.left > spared:
            lot = pending.pop()
            error = self.reference.avoidable(self._results_with([symptom for group in lot for symptom in group]))
            if error <= _MATTERS * self.tolerance:
                continue
            if len(lot) == 1:
                found.append(Cause(lot[0], error))
                on_found(found[-1])
            else:
                pending += [lot[len(lot) // 2 :], lot[: len(lot) // 2]]
        # No cause counts for more than the program's whole error, or than all of a result. Ties go to the earliest.
        found.sort(key=lambda cause: groups.index(list(cause.symptoms)))
        return sorted(found, key=lambda cause: -_WEIGHTS[cause.first.kind] * round(min(cause.error, whole_error, 1), 2))

    def roundings(self, suspects: Iterable[Symptom]) -> list[Cause]:
        """For the first few lines among these: what the rounding of their results does, and no other."""
        by_instruction = {symptom.instruction: symptom for symptom in suspects}
        lines = {line_of(line[0]): line for line in groups_of(self.roles.rounding, line_of)}
        fewest, most = _LINES_TRIED
        found = []
        for first, *_ in groups_of(by_instruction, line_of)[: min(max(self.trials.left, fewest), most)]:
            shown = by_instruction[first]
            results = self._results_with([dataclasses.replace(shown, instruction=x) for x in lines[line_of(first)]])
            found.append(Cause([shown], max(self.reference.error(at, x) for at, x in enumerate(results))))
        found = by_error(found)
        return found[:1] + [cause for cause in found[1:] if cause.error > _MATTERS * self.tolerance]

    def _results_with(self, symptoms: Iterable[Symptom]) -> list[np.ndarray]:
        kept = set(self.roles.rounding)
        altered: dict[Instruction, list[Injection]] = defaultdict(list)
        for symptom in symptoms:
            if injection := injection_for(symptom):
                altered[symptom.instruction].append(injection)
            else:
                kept.discard(symptom.instruction)
        return self.trials.run(self.floor, kept, altered, rounds_results=False)


def _suspicion(symptom: Symptom) -> float:
    """One element that overflows can spoil a whole row, as it does in a norm. The other kinds count by their share."""
    return _WEIGHTS[symptom.kind] * (1 + symptom.share if symptom.kind == OVERFLOW else symptom.share)


def by_error(found: Iterable[Cause]) -> list[Cause]:
    """Those that are about as bad stay in their order."""
    return sorted(found, key=lambda cause: -float(f"{min(cause.error, 1):.2g}"))


def without_repeats(found: Iterable[Cause]) -> list[Cause]:
    firsts: dict[Hashable, Cause] = {}
    for cause in found:
        firsts.setdefault(_group_of(cause.first), cause)
    return list(firsts.values())


def _group_of(symptom: Symptom) -> Hashable:
    return symptom.kind, symptom.instruction.op, line_of(symptom.instruction), library_line_of(symptom.instruction)


def causes_of(origins: Iterable[Symptom], order: Sequence[Instruction]) -> list[Cause]:
    """The origins of NaNs and infinities, with each overflow before the NaN that it leads to."""
    position = {x: at for at, x in enumerate(order)}
    origins = set(_with_ancestors(origins))
    firsts = sorted(
        origins, key=lambda origin: (_rank(origin), position[origin.instruction], _trips(origin), origin.index)
    )
    return [Cause(group, math.inf) for group in groups_of(firsts, _group_of)]


def _with_ancestors(origins: Iterable[Symptom]) -> Iterator[Symptom]:
    for origin in origins:
        yield origin
        yield from origin.infinities


def _rank(origin: Symptom) -> int:
    return 1 if origin.kind == NAN else 2 if origin.is_pole else 0


def _trips(origin: Symptom) -> list[tuple[int, str]]:
    """A key by which "iteration 9" comes before "iteration 10"."""
    return [(len(place), place) for place in origin.within]
