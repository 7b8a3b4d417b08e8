"""The driver that applies rewrite rules until none matches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ...ir.core.graph import CALLS, Instruction
from ...ir.program.program import Program
from ...ir.support.errors import BadValue

Rule = Callable[[Instruction], Instruction | None]
_MAX_DEPTH = 1000  # rewrites of what rewrites made, starting from one instruction


def apply_rules(program: Program, rules: Mapping[str, Sequence[Rule]], name: str) -> bool:
    """Rules look only at operands, so one walk that also visits what they build leaves nothing to match."""
    fired: Counter[str] = Counter()
    for computation in reversed(program.entry.array_regions(CALLS)):
        for written in computation:
            if written.op.name not in rules:
                continue
            pending = [(written, 0)]
            while pending:
                instruction, depth = pending.pop()
                for rule in rules.get(instruction.op.name, ()) if instruction.parent else ():
                    if (made := _apply(rule, instruction)) is not None:
                        fired[rule.__name__] += 1
                        pending += [(new, depth + 1) for new in reversed(made)]
                        if depth >= _MAX_DEPTH:
                            raise BadValue(f"the rule {rule.__name__!r} never settles", written.location)
                        break
    if fired:
        program.notes.append((name, fired))
    return bool(fired)


def _apply(rule: Rule, instruction: Instruction) -> list[Instruction] | None:
    """What the rule built, if it matched."""
    previous = instruction.previous
    replacement = rule(instruction)
    if replacement is None and instruction.previous is previous:
        return None
    made = instruction.inserted_since(previous)
    if replacement is None or replacement is instruction:
        for unused in reversed(made):
            if not unused.uses:
                unused.erase()
        return None
    if not replacement.shape.is_compatible_with(instruction.shape):
        cause = f"the rule {rule.__name__!r} broke the graph: it replaced {instruction.shape} by {replacement.shape}"
        raise BadValue(cause, instruction.location)
    built = set(made)
    if any(user in built for user, _ in instruction.uses):  # it would match the same instruction again
        raise BadValue(
            f"the rule {rule.__name__!r} never settles: its result uses the node itself", instruction.location
        )
    operands = instruction.operands
    instruction.replace_with(replacement)
    instruction.erase()
    for value in (*reversed(made), *operands):
        value.erase_if_dead()
    return made
