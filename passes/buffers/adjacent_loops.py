"""Loops that do not need each other are put next to each other, where the plan can give each a thread."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.program.program import Program
from .independent_trips import analyze_trips

_FURTHEST = 400  # instructions between two loops, which keeps the pass linear


def bring_loops_together(program: Program) -> bool:
    abilities = program.target.abilities
    if abilities.runs_on_any_thread is None or abilities.machine.threads == 1:
        return False
    return sum(map(_reordered, program.entry.array_regions())) > 0


def _reordered(computation: Computation) -> bool:
    """A loop joins the row before it, and what it needs goes in front of that row."""
    order = list(computation)
    row: dict[Instruction, None] = {}
    between: dict[Instruction, None] = {}  # since the row's last loop
    for x in order:
        if len(between) > _FURTHEST or (x.has_effects and (row or x.op is ops.while_)):
            row, between = {}, {}
        elif x.op is not ops.while_:
            between |= {x: None} if row else {}
        elif not row or (needed := _needed_by(x, between, row)) is None:
            row, between = {x: None}, {}
        else:
            for y in needed:
                _move(y, before=next(iter(row)))
                del between[y]
            if between:
                _move(x, before=next(iter(between)))
            row[x] = None
    return order != list(computation)


def _is_serial(loop: Instruction) -> bool:
    """Threads can share the trips of any other."""
    trips = analyze_trips(loop)
    return trips is None or bool(trips.carried)


def _needed_by(
    loop: Instruction, between: dict[Instruction, None], row: dict[Instruction, None]
) -> list[Instruction] | None:
    """Those of `between`, in order. None if it needs a loop of the row, or if it would gain nothing there."""
    needed = set(loop.operands)
    for x in reversed(between):
        if x in needed:
            needed.update(x.operands)
    may_join = needed.isdisjoint(row) and _is_serial(loop) and _is_serial(next(iter(row)))
    return [x for x in between if x in needed] if may_join else None


def _move(x: Instruction, before: Instruction) -> None:
    computation = before.parent
    assert computation is not None
    x.unlink()
    computation.insert(x, before)
