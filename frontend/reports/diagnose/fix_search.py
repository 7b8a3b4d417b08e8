"""The search for the fewest lines to keep wide.

Lines are put in order of suspicion, and the first 1, 2, 4, ... are kept until the results are right. Then lots of
them are dropped again, the least suspect first, and a lot that cannot go is halved. No line that is left can go alone.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....ir.core.graph import CALLS, Instruction
from ....ir.types.dtypes import DType
from .lines import OpGroup, groups_of, layer_of, library_line_of, line_of
from .trials import Reference, Trials

_COARSE = 12  # ops that round. A line with more calls a layer or a library, and is narrowed down further.


class KeptSet(NamedTuple):
    kept: list[Instruction]
    error: float
    is_fewest: bool  # false if the trials ran out first


class FixSearch:
    """`error` is what is left with all of `candidates` kept in `floor`."""

    def __init__(
        self, trials: Trials, reference: Reference, floor: DType, candidates: Sequence[Instruction], error: float
    ) -> None:
        self._trials = trials
        self._reference = reference
        self._floor = floor
        self._candidates = candidates
        self._errors = {frozenset(candidates): error}
        self._ran_out = False

    def fewest(
        self,
        suspects: Sequence[Instruction],
        sources: Container[Instruction],
        growths: Mapping[Instruction, float],
        goal: float,
    ) -> KeptSet:
        """`sources` are what the wrong results are computed from."""
        nearness = _distances(suspects)

        def suspicion(group: OpGroup) -> tuple[bool, float, float]:
            is_aside = not any(x in sources for x in group)
            return is_aside, min(nearness.get(x, math.inf) for x in group), -max(growths.get(x, 0) for x in group)

        lines = sorted(groups_of(self._candidates, line_of), key=suspicion)
        lines = self._shrunk([], self._first_enough([], lines, goal), goal)
        is_fewest = not self._ran_out
        # Single ops would be dropped until the error is just within the goal, and the next input's is not.
        goal = max(self._error(lines), goal / 2)
        for key in (layer_of, _part_of_layer, _op_of_part):
            lines = self._narrowed(lines, key, suspicion, goal)
        return KeptSet([x for line in lines for x in line], self._error(lines), is_fewest)

    def _narrowed(
        self,
        lines: list[OpGroup],
        key: Callable[[Instruction], object],
        suspicion: Callable[[OpGroup], Any],
        goal: float,
    ) -> list[OpGroup]:
        fine = [line for line in lines if len(line) <= _COARSE]
        parts = sorted((part for line in lines if len(line) > _COARSE for part in groups_of(line, key)), key=suspicion)
        needed = self._shrunk(fine, self._first_enough(fine, parts, goal), goal)
        return groups_of((x for group in (*fine, *needed) for x in group), line_of)

    def _first_enough(self, given: list[OpGroup], choices: list[OpGroup], goal: float) -> list[OpGroup]:
        count = 1
        while count < len(choices) and not self._meets([*given, *choices[:count]], goal):
            count *= 2 if self._trials.left > len(choices) else 4
        return choices[:count]

    def _shrunk(self, given: list[OpGroup], chosen: list[OpGroup], goal: float) -> list[OpGroup]:
        lots = deque(_halves(chosen))
        while lots:
            lot = lots.popleft()
            rest = [group for group in chosen if not any(group is other for other in lot)]
            if (given or rest) and self._meets([*given, *rest], goal):
                chosen = rest
            elif len(lot) > 1:
                lots += _halves(lot)
        return chosen

    def _meets(self, kept: list[OpGroup], goal: float) -> bool:
        if self._trials.left <= 0 and _members(kept) not in self._errors:
            self._ran_out = True
            return False
        return self._error(kept) <= goal

    def _error(self, kept: list[OpGroup]) -> float:
        members = _members(kept)
        if members not in self._errors:
            self._errors[members] = max(self._reference.errors(self._trials.run(self._floor, members)))
        return self._errors[members]


def _members(kept: list[OpGroup]) -> frozenset[Instruction]:
    return frozenset(x for group in kept for x in group)


def _halves(lot: list[OpGroup]) -> list[list[OpGroup]]:
    middle = len(lot) // 2
    return [half for half in (lot[middle:], lot[:middle]) if half]


def _part_of_layer(x: Instruction) -> object:
    return layer_of(x), library_line_of(x)


def _op_of_part(x: Instruction) -> object:
    return _part_of_layer(x), x.op


def _distances(suspects: Sequence[Instruction]) -> dict[Instruction, float]:
    """How many edges lie between each instruction and the nearest suspect."""
    found: dict[Instruction, float] = dict.fromkeys(suspects, 0)
    queue = deque(suspects)
    while queue:
        x = queue.popleft()
        for neighbour in _neighbours(x):
            if neighbour not in found:
                found[neighbour] = found[x] + 1
                queue.append(neighbour)
    return found


def _neighbours(x: Instruction) -> Iterator[Instruction]:
    """Constants and the program's own tuples join ops that have nothing to do with each other."""
    yield from (y for y in x.operands if y.operands)
    yield from (y for y in x.users if y.uses)
    for region in x.regions if x.has(CALLS) else ():
        yield from (region.root, *region.parameters)
