"""Chooses orders: propagation first, then moves that a minimum cut picks, then exhaustive search round what is left.

No step makes things worse.
"""

from __future__ import annotations

import itertools

from ...ir import ops
from .constraint import PINNED, fit
from .exhaustive import ExhaustiveSearch
from .moves import Moves, take_best_of
from .problem import LayoutProblem

# The accesses that all floods together may visit, which keeps time linear in the size of the graph.
_FREE_VISITS = 50_000
_VISITS_PER_DECISION = 16


def solve(problem: LayoutProblem) -> None:
    plain = problem.choices()
    plain_cost = problem.cost()
    propagate(problem)
    if problem.cost() > plain_cost:
        problem.restore(plain)
    improve(problem)


def propagate(problem: LayoutProblem) -> None:
    """Each op follows its operands, the largest last."""
    for decision in problem.decisions:
        if decision.constraint is PINNED:
            continue
        reads = [x for x in decision.accesses if x.family.price and x.family.made.decision is not decision]
        if decision.op is ops.while_:  # its body comes later
            reads = [read for read in reads if read is decision.accesses[0]]
        if len(reads) > 1:
            reads = sorted(reversed(reads), key=lambda read: read.family.price)
        for read in reads:
            made = read.family.made.order
            if made == read.order:
                continue
            if choice := fit(decision.constraint, decision.choice, read.role, read.alias.from_family(made), True):
                decision.choose(choice)


def adopt_written(problem: LayoutProblem) -> bool:
    """Take the orders that a valid module has already, if every op can run on them."""
    choices = []
    for decision in problem.decisions:
        written = {access.role: problem.order_in(access.shape) for access in decision.accesses}
        if any(problem.order_in(access.shape) != written[access.role] for access in decision.accesses):
            return False
        choice = tuple(written.get(role, order) for role, order in enumerate(decision.choice))
        is_bound = decision.constraint is PINNED and decision.op is not ops.constant
        if not decision.constraint.allows(choice) or (is_bound and choice != decision.choice):
            return False
        choices.append(choice)
    problem.restore(choices)
    return True


def improve(problem: LayoutProblem) -> None:
    """Make moves until none helps."""
    moves = Moves(problem, _FREE_VISITS + _VISITS_PER_DECISION * len(problem.decisions))
    search = ExhaustiveSearch()
    improved = True
    while improved:
        improved = False
        moves.start_round()
        for proposal in itertools.chain(moves.against_copies(), moves.against_padding(), moves.against_strides()):
            improved |= take_best_of(proposal)
            if moves.visits_left < 0:
                return
        improved = improved or search.around_waste(problem)
