"""Branch and bound over the few decisions round each copy, and each array that could pad less.

This untangles cycles, as in `x + x.T`, where a flood meets itself and so proposes nothing useful.
"""

from __future__ import annotations

import functools
import itertools

from .constraint import PINNED, Choice, Constraint, fit
from .model import Decision, Family
from .orders import Order
from .problem import LayoutProblem

_SEARCHED_DECISIONS = 12  # in one search
_STEPS_PER_SEARCH = 1000  # a few milliseconds
_STEPS_IN_ALL = 3000  # of all the searches for one problem
_ACCESSES_PER_STEP = 8  # setting a search up is charged too, or a family with many readers would make it quadratic
_MOST_PERMUTED_AXES = 3  # past this there are too many orders, and only those on offer are tried


class ExhaustiveSearch:
    def __init__(self) -> None:
        self.steps_left = _STEPS_IN_ALL

    def around_waste(self, problem: LayoutProblem) -> bool:
        """Gives whether it found anything better."""
        searched: set[Decision] = set()
        improved = False
        for family in problem.families if problem.prices_orders else problem.copied():
            if (
                self.steps_left <= 0
                or family.remade
                or not (family.is_split() or family.cheaper_orders(family.made.order))
            ):
                continue
            decisions = _free_decisions_near(family)
            if searched.issuperset(decisions):
                continue
            searched.update(decisions)
            search = _BranchAndBound(decisions)
            search.extend((), 0)
            self.steps_left -= search.steps + sum(len(x.accesses) for x in search.held) // _ACCESSES_PER_STEP
            for decision, choice in zip(decisions, search.best or ()):
                decision.choose(choice)
            improved |= search.best is not None
        return improved


class _BranchAndBound:
    def __init__(self, decisions: list[Decision]) -> None:
        self.decisions = decisions
        self.accesses = {decision: [x for x in decision.accesses if not x.family.remade] for decision in decisions}
        # The orders of each family that the other decisions ask for, and then those chosen so far.
        self.held: dict[Family, list[Order]] = {}
        for access in itertools.chain(*self.accesses.values()):
            if access.family not in self.held:
                outside = (x.order for x in access.family.accesses if x.decision not in self.accesses)
                self.held[access.family] = list(dict.fromkeys(outside))
        self.best: tuple[Choice, ...] | None = None
        # A family needs one order in any case. Leaving out the least that it can cost makes for earlier pruning.
        self.unavoidable = {family: 0 if orders else _least_price(family) for family, orders in self.held.items()}
        # The cost to beat: at first, what the present choices add to the other decisions'.
        self.bound = sum(decision.cost(decision.choice) for decision in decisions)
        for family, orders in self.held.items():
            added = [order for order in family.orders() if order not in orders]
            self.bound += sum(map(family.price_of, added)) - self.unavoidable[family]
        self.steps = 0

    def extend(self, chosen: tuple[Choice, ...], cost: int) -> None:
        """Try each choice of the next decision."""
        if len(chosen) == len(self.decisions):
            self.best = chosen
            self.bound = cost
            return
        decision = self.decisions[len(chosen)]
        for choice in self._candidates(decision):
            grown = []
            total = cost + decision.cost(choice)
            for access in self.accesses[decision]:
                orders = self.held[access.family]
                order = access.alias.to_family(choice[access.role])
                if order not in orders:
                    total += access.family.price_of(order) - (0 if orders else self.unavoidable[access.family])
                    orders.append(order)
                    grown.append(orders)
            self.steps += 1
            if total < self.bound and self.steps < _STEPS_PER_SEARCH:
                self.extend((*chosen, choice), total)
            for orders in grown:
                orders.pop()

    def _candidates(self, decision: Decision) -> list[Choice]:
        """First those that take an order which is there anyway."""
        offered = [
            fit(decision.constraint, decision.choice, access.role, access.alias.from_family(order), False)
            for access in self.accesses[decision]
            for order in self.held[access.family]
        ]
        others = _neighbours(decision.constraint, decision.choice)
        return [choice for choice in dict.fromkeys([*offered, decision.choice, *others]) if choice]


def _least_price(family: Family) -> int:
    order = family.made.order
    return family.price_of(next(iter(family.cheaper_orders(order)), order))


@functools.lru_cache(maxsize=4096)
def _neighbours(constraint: Constraint, choice: Choice) -> list[Choice | None]:
    """The choices that give one role any order."""
    found = []
    for role, axes in enumerate(choice):
        if 1 < len(axes) <= _MOST_PERMUTED_AXES:
            found += [fit(constraint, choice, role, order, False) for order in itertools.permutations(axes)]
    return found


def _free_decisions_near(start: Family) -> list[Decision]:
    decisions: dict[Decision, None] = {}
    families = [start]
    for family in families:
        for access in family.accesses[:_SEARCHED_DECISIONS]:
            decision = access.decision
            if decision.constraint is not PINNED and decision not in decisions and len(decisions) < _SEARCHED_DECISIONS:
                decisions[decision] = None
                families += [other.family for other in decision.accesses if not other.family.remade]
    return list(decisions)
