"""Who is to blame for a difference: the first pass after which it shows, or where two modules part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....ir import ops
from ....ir.core.graph import Instruction
from ....ir.program.program import Program
from ....ir.types.tuples import leaves_of
from ....passes.cleanup.rewriting import apply_rules
from ....passes.cleanup.simplify import RULES
from ....passes.pipeline import PASSES, Pass, PassObserver, Pipeline
from ..compare.graphs import up_to
from .running import CallArguments, values_in
from .shrinking import Case
from .sides import Mismatch, Sides


class Culprit(NamedTuple):
    pass_name: str
    rule: str  # "" if the pass has no rules
    after: Program


def after_passes(program: Program, passes: Sequence[Any] | None, watch: PassObserver | None = None) -> Program:
    result = program.successor(passes)
    Pipeline(result, watch=watch).optimize(passes)
    return result


def culprit_of(case: Case, passes: Sequence[Any] | None, ulps: int | None) -> Culprit | None:
    """None if the passes do not do the same again."""
    history: list[tuple[Pass, Program, list[str]]] = []

    def note(step: Pass, program: Program, notes: Sequence[object]) -> None:
        history.append((step, program.clone(), [rule for note in notes if isinstance(note, Counter) for rule in note]))

    def differs(program: Program) -> bool:
        return Sides(case.program, program, ulps).mismatch(case.arguments, is_patient=True) is not None

    after_passes(case.program, passes, note)
    before = case.program
    for step, after, fired in history:
        if differs(after):
            if step is PASSES["simplify"]:
                fired = [rule for at, rule in enumerate(fired) if differs(_simplified(before, fired[: at + 1]))]
            return Culprit(step.name, fired[0] if fired else "", after)
        before = after
    return None


def _simplified(program: Program, names: Sequence[str]) -> Program:
    result = program.clone()
    apply_rules(result, {op: [rule for rule in rules if rule.__name__ in names] for op, rules in RULES.items()}, "")
    return result


def where_they_part(sides: Sides, arguments: CallArguments, mismatch: Mismatch) -> Sides:
    """Both programs, cut down to the result that differs, and then for as long as they end with the same op."""
    entries = [sides.written.entry, sides.other.entry]
    ends = [_result(entry.root, mismatch.result) for entry in entries]
    if mismatch.failure or any(x.shape.is_tuple for x in ends):
        return sides
    ours, theirs = (values_in(entry, arguments) for entry in entries)
    result = ends
    while ends[0].op is ends[1].op:
        x, y = ends
        shared = {_content(theirs[operand]) for operand in y.operands}  # in any order, since the op may commute
        pairs = [(a, b) for a, b in zip(x.operands, y.operands) if _content(ours[a]) not in shared]
        if not pairs or pairs[0][0].shape.without_layout() != pairs[0][1].shape.without_layout():
            break
        ends = pairs[0]
    parts = (_up_to(pair, sides) for pair in (ends, result))  # the first may differ by no more than is allowed
    return next((part for part in parts if part.mismatch(arguments, is_patient=True)), sides)


def _result(root: Instruction, leaf: int) -> Instruction:
    if root.op is not ops.tuple_:
        return root
    places = [(x, at) for x in root.operands for at in range(len(x.shape.leaves()))]
    return _result(*places[leaf])


def _content(value: Any) -> int:
    return hash(tuple(leaf.tobytes() for leaf in leaves_of(value)))


def _up_to(ends: Sequence[Instruction], sides: Sides) -> Sides:
    programs = []
    for end, whole in zip(ends, (sides.written, sides.other)):
        entry = up_to([end]).entry
        wrapper = entry.root
        (entry.root,) = wrapper.operands
        wrapper.erase()
        for copy, parameter in zip(entry.parameters, whole.entry.parameters):
            copy.name = parameter.name
        programs.append(Program(entry, whole.name, whole.registry))
    return Sides(programs[0], programs[1], sides.tolerance.ulps)
