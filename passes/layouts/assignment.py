"""The two passes: one finds the layouts that copy the fewest bytes, and the other only fills in what is missing."""

from __future__ import annotations

from ...ir.module import Module
from .check import layout_problems
from .clashes import Clash
from .problem import Problem
from .solver import adopt_written, improve, restore, solve
from .writing import Assigner, Completer

_MAX_FURTHER_ROUNDS = 4


def assign_layouts(module: Module) -> bool:
    changed, clashes = _assign(module)
    # The new bitcasts pin much of the graph, and a search of what is left now and then finds one more saving.
    # Taking it here is what leaves a second run nothing to do.
    for _ in range(_MAX_FURTHER_ROUNDS if changed and clashes else 0):
        improved, fewer = _assign(module)
        if not improved:
            break
        clashes = fewer
    module._notes += [("assign-layouts", clash) for clash in clashes]
    return changed


def _assign(module: Module) -> tuple[bool, list[Clash]]:
    problem = Problem(module)
    if next(layout_problems(module), None) is None and adopt_written(problem):
        written, cost = [node.choice for node in problem.nodes], problem.copy_cost()
        if cost:
            improve(problem)
        if problem.copy_cost() == cost:  # only fewer bytes are a reason to change a finished module
            restore(problem, written)
        changed = problem.copy_cost() < problem.written_cost
    else:
        solve(problem)
        changed = True
    if changed:
        Assigner(problem).write_module(module)
    return _settle_autos(module) or changed, list(Clash.all_in(problem))


def complete_layouts(module: Module) -> bool:
    """Keep what is written, make the rest row-major, and copy only where an op could not run otherwise."""
    completer = Completer()
    completer.write_module(module)
    return _settle_autos(module) or completer.changed


def _settle_autos(module: Module) -> bool:
    """Pin what was chosen. Gives whether a result's pin changed, which shows in the text."""
    changed = "auto" in module._result_pins
    leaves = zip(module._entry.root.shape.leaves(), module._result_pins)
    module._result_pins = tuple(leaf.layout if pin == "auto" else pin for leaf, pin in leaves)
    module._auto_parameters = frozenset()
    return changed
