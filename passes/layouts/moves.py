"""Moves: flood one order through every op that can follow it, and let a minimum cut say how far to take it.

Say `x` is column-major, and `x.astype(int8).astype(float64)` must be row-major. Propagation copies the float64 result.
Row-major floods from there back through both converts, so each has two choices: its old one, and the proposed one.
Switching only the second moves the copy to the int8 array, and that is the cheapest of the four mixtures.

With two orders in play one such move is exact. With more, this is alpha-expansion.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from ...ir.support.min_cut import MinCut
from .constraint import ANY_ORDER, PINNED, Choice, fit, improvements, penalty
from .model import Decision, Family
from .orders import Order
from .problem import LayoutProblem

_CHEAPER_ORDERS_TRIED = 4  # the ops round a family may refuse the very best
# Each axis of a tensor network's arrays floods the whole graph, and to no end. After this many visits of that sort,
# a flood against strides reaches only a few ops' worth of families. After as many again, only a price is worth one.
_VISITS_IN_VAIN = 8_000
_SHORT_REACH = 32

Proposal = dict[Decision, Choice]
Wave = list[tuple[Family, Order]]  # the orders that a flood has yet to offer to each family's accesses


class Moves:
    """Makes proposals. Each is made from the choices as they are then, so take one before asking for the next."""

    def __init__(self, problem: LayoutProblem, visits: int) -> None:
        self.problem = problem
        self.visits_left = visits
        self._visits_in_vain = 0
        self._flooded: set[tuple[Family, Order, bool]] = set()  # in this round, so that a region is flooded once
        self._settled: set[tuple[Decision, Choice]] = set()  # choices whose strides have had their chance

    def start_round(self) -> None:
        self._flooded.clear()

    def against_copies(self) -> Iterator[Proposal]:
        for family in self.problem.families:
            if not family.is_split():
                continue
            for order in family.orders():
                if (family, order, False) not in self._flooded and family.is_split():
                    yield self._flood({}, [(family, order)], eager=False)

    def against_padding(self) -> Iterator[Proposal]:
        for family in self.problem.families if self.problem.prices_orders else ():
            for held in family.orders() if family.priced_by else ():
                for order in family.cheaper_orders(held)[:_CHEAPER_ORDERS_TRIED]:
                    if (family, order, True) not in self._flooded and held in family.orders():
                        yield self._flood({}, [(family, order)], eager=True)

    def against_strides(self) -> Iterator[Proposal]:
        for decision in self.problem.decisions:
            constraint = decision.constraint
            old = decision.choice
            if constraint is ANY_ORDER or not penalty(constraint, old) or (decision, old) in self._settled:
                continue
            self._settled.add((decision, old))
            for new, eager in itertools.product(improvements(constraint, old), (True, False)):
                if decision.choice != old:
                    break
                is_preference = decision.cost(new) >= decision.cost(old)
                if is_preference and self._visits_in_vain > 2 * _VISITS_IN_VAIN:
                    continue
                wave = _changes(decision, old, new)
                if is_preference and any(_is_pinned(family) for family, _ in wave):
                    continue
                if not wave or not all((family, order, eager) in self._flooded for family, order in wave):
                    before = self.visits_left
                    reach = _SHORT_REACH if self._visits_in_vain > _VISITS_IN_VAIN else None
                    yield self._flood({decision: new}, wave, eager, reach)
                    if decision.choice == old:
                        self._visits_in_vain += before - self.visits_left

    def _flood(self, proposal: Proposal, wave: Wave, eager: bool, reach: int | None = None) -> Proposal:
        """An `eager` flood also changes the other roles of an op that it meets, if that lowers the op's penalty."""
        seen = set()
        for family, order in wave:
            if family in seen:
                continue
            if len(seen) == reach:
                break
            seen.add(family)
            self._flooded.add((family, order, eager))
            self.visits_left -= len(family.accesses)
            for access in family.accesses:
                decision = access.decision
                old = proposal.get(decision, decision.choice)
                if access.order == order or old[access.role] != access.chosen:
                    continue
                if new := fit(decision.constraint, old, access.role, access.alias.from_family(order), eager):
                    proposal[decision] = new
                    wave += _changes(decision, old, new)
        return proposal


def _is_pinned(family: Family) -> bool:
    """Whether another order for its one reader is sure to add a copy, which no preference can pay for."""
    if len(family.accesses) != 2 or family.remade or family.is_split():
        return False
    return family.made.decision.constraint is PINNED


def _changes(decision: Decision, old: Choice, new: Choice) -> Wave:
    return [
        (access.family, access.alias.to_family(new[access.role]))
        for access in decision.accesses
        if new[access.role] != old[access.role] and access.family.price
    ]


def take_best_of(proposal: Proposal) -> bool:
    """Switch the set of decisions that saves the most, if any set saves anything."""
    cut = MinCut()
    vertices = {}
    touched: dict[Family, None] = {}
    for decision, new in proposal.items():
        change = penalty(decision.constraint, new) - penalty(decision.constraint, decision.choice)
        vertices[decision] = cut.vertex(decision.runs * change)
        for family, _ in _changes(decision, decision.choice, new):
            touched[family] = None
    for family in touched:
        _charge(cut, family, proposal, vertices)
    switching = cut.switching()
    switched = [decision for decision, vertex in vertices.items() if vertex in switching]
    for decision in switched:
        decision.choose(proposal[decision])
    return bool(switched)


def _charge(cut: MinCut, family: Family, proposal: Proposal, vertices: dict[Decision, int]) -> None:
    """A family pays once for each order that any of its accesses has."""
    certain: set[Order] = set()
    askers: dict[tuple[Order, bool], dict[int, None]] = defaultdict(dict)  # of an order, if they switch or if they keep
    for access in family.accesses:
        new = proposal.get(access.decision)
        if new is None or new[access.role] == access.chosen:
            certain.add(access.order)
        else:
            vertex = vertices[access.decision]
            askers[access.order, False][vertex] = None
            askers[access.alias.to_family(new[access.role]), True][vertex] = None
    for (order, switch), group in askers.items():
        if order not in certain:
            cut.charge_if_any(list(group), switch, family.price_of(order))
