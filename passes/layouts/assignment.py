"""The two passes: one finds the cheapest layouts, and the other only fills in what is missing."""

from __future__ import annotations

from ...ir.program.program import Program
from ..cleanup.loops import hoist_copies
from ..targets.packing import pack_elements
from .check import layout_problems
from .clashes import Clash, Strides
from .problem import LayoutProblem
from .solver import adopt_written, improve, solve
from .writing import Assigner, Completer, open_bitcasts, tile_results

_MAX_FURTHER_ROUNDS = 4


def assign_layouts(program: Program) -> bool:
    opened = open_bitcasts(program)
    changed, problem = _assign(program)
    # The new bitcasts pin much of the graph, and a search of what is left now and then finds one more saving.
    # Taking it here is what leaves a second run nothing to do.
    may_gain = problem.prices_orders or problem.copied()
    for _ in range(_MAX_FURTHER_ROUNDS if changed and may_gain else 0):
        improved, better = _assign(program)
        if not improved:
            break
        problem = better
    program.notes += [("assign-layouts", note) for note in (*Clash.all_in(problem), Strides.of(problem))]
    return any([tile_results(program), pack_elements(program), opened, changed])


def _assign(program: Program) -> tuple[bool, LayoutProblem]:
    """Gives whether it changed the program, and the problem whose copies are the program's."""
    if next(layout_problems(program), None) is None:
        problem = LayoutProblem(program)
        if adopt_written(problem):
            changed = _improve_written(problem)
            if changed:
                Assigner(problem).write_program(program)
            return _settle_autos(program) or changed, problem
    problem = LayoutProblem(program, hoists=True)
    solve(problem)
    Assigner(problem).write_program(program)
    _settle_autos(program)
    if problem.has_loops and problem.copied() and hoist_copies(program):
        problem = LayoutProblem(program)
        if not adopt_written(problem):
            solve(problem)
        Assigner(problem).write_program(program)
    return True, problem


def _improve_written(problem: LayoutProblem) -> bool:
    """Preferences are no reason to change a finished module: only a lower price is, or a copy that nothing needs."""
    written = problem.choices()
    cost = problem.cost()
    if cost or problem.prices_orders:
        improve(problem)
    if problem.cost() < cost:
        return True
    problem.restore(written)
    return problem.copy_cost() < problem.written_cost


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
