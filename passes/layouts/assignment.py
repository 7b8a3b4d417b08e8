"""The two passes: one finds the layouts that copy the fewest bytes, and the other only fills in what is missing."""

from __future__ import annotations

from ...ir.program.program import Program
from .check import layout_problems
from .clashes import Clash
from .problem import Problem
from .solver import adopt_written, improve, solve
from .writing import Assigner, Completer

_MAX_FURTHER_ROUNDS = 4


def assign_layouts(program: Program) -> bool:
    changed, clashes = _assign(program)
    # The new bitcasts pin much of the graph, and a search of what is left now and then finds one more saving.
    # Taking it here is what leaves a second run nothing to do.
    for _ in range(_MAX_FURTHER_ROUNDS if changed and clashes else 0):
        improved, fewer = _assign(program)
        if not improved:
            break
        clashes = fewer
    program.notes += [("assign-layouts", clash) for clash in clashes]
    return changed


def _assign(program: Program) -> tuple[bool, list[Clash]]:
    problem = Problem(program)
    if next(layout_problems(program), None) is None and adopt_written(problem):
        written = problem.choices()
        cost = problem.copy_cost()
        if cost:
            improve(problem)
        if problem.copy_cost() == cost:  # only fewer bytes are a reason to change a finished module
            problem.restore(written)
        changed = problem.copy_cost() < problem.written_cost
    else:
        solve(problem)
        changed = True
    if changed:
        Assigner(problem).write_program(program)
    return _settle_autos(program) or changed, list(Clash.all_in(problem))


def complete_layouts(program: Program) -> bool:
    """Keep what is written, make the rest row-major, and copy only where an op could not run otherwise."""
    completer = Completer()
    completer.write_program(program)
    return _settle_autos(program) or completer.changed


def _settle_autos(program: Program) -> bool:
    """Pin what was chosen. Gives whether a result's pin changed, which shows in the text."""
    changed = "auto" in program.result_pins
    leaves = zip(program.entry.root.shape.leaves(), program.result_pins)
    program.result_pins = tuple(leaf.layout if pin == "auto" else pin for leaf, pin in leaves)
    program.auto_parameters = frozenset()
    return changed
