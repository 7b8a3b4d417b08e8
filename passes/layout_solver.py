"""Chooses orders: propagation first, then moves that a minimum cut picks.

A move floods one order outwards from a copy, through every op that can follow it. That gives each op on the way
two choices, its old one and a new one, and a cut finds the best mixture of them. With two orders in play this is
exact, and with more it is alpha-expansion. No move makes things worse.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..ir import ops
from .layout_problem import Array, Node, Problem
from .layout_rules import PINNED, SAME, Choice, Order, fit, order_in, penalty
from .min_cut import Cut

_FREE_VISITS, _VISITS_PER_NODE = 50_000, 24  # the ports that all floods together may visit: time stays linear


def propagate(problem: Problem) -> None:
    """Each op follows its operands, the largest last."""
    for node in problem.nodes:
        if node.rule is PINNED:
            continue
        inputs = [port for port in node.ports if port.view.array.price and port.view.array.ports[0].node is not node]
        if node.instruction.op is ops.while_:  # its body comes later
            inputs = [port for port in inputs if port is node.ports[0]]
        if len(inputs) > 1:
            inputs = sorted(reversed(inputs), key=lambda port: port.view.array.price)
        for port in inputs:
            made = port.view.array.ports[0].order
            if made != port.order:
                node.choose(fit(node.rule, node.choice, port.role, port.view.from_array(made), True) or node.choice)


def adopt_written(problem: Problem) -> bool:
    """Take the orders that a valid module has already, if every op can run on them."""
    choices = []
    for node in problem.nodes:
        written = {port.role: order_in(port.shape) for port in node.ports}
        choices.append(tuple(written.get(role, order) for role, order in enumerate(node.choice)))
        if not node.rule.allows(choices[-1]):
            return False
    restore(problem, choices)
    return True


def restore(problem: Problem, choices: Iterable[Choice]) -> None:
    for node, choice in zip(problem.nodes, choices):
        if choice != node.choice:
            node.choose(choice)


def solve(problem: Problem) -> None:
    plain, plain_cost = [node.choice for node in problem.nodes], problem.copy_cost()
    propagate(problem)
    if problem.copy_cost() > plain_cost:
        restore(problem, plain)
    improve(problem)


def improve(problem: Problem) -> None:
    """Make moves until none helps."""
    search = _Search(_FREE_VISITS + _VISITS_PER_NODE * len(problem.nodes))
    improved = True
    while improved:
        improved = False
        search.tried.clear()
        for proposal in itertools.chain(search.against_copies(problem), search.against_strides(problem)):
            improved |= _take_best_of(proposal)
            if search.visits_left < 0:
                return


class _Search:
    def __init__(self, visits: int) -> None:
        self.visits_left = visits
        self.tried: set[tuple[Array, Order, bool]] = set()  # in this round, so that a region is flooded once

    def against_copies(self, problem: Problem) -> Iterator[dict[Node, Choice]]:
        for array in problem.arrays:
            if array.cost():
                for order in dict.fromkeys(port.order for port in array.ports):
                    if (array, order, False) not in self.tried and array.cost():
                        yield self._flood({}, [(array, order)], eager=False)

    def against_strides(self, problem: Problem) -> Iterator[dict[Node, Choice]]:
        for node in problem.nodes:
            rule, old = node.rule, node.choice
            if rule is SAME or not penalty(rule, old):
                continue
            better = {
                new for new in rule.suggestions(old) if rule.allows(new) and penalty(rule, new) < penalty(rule, old)
            }
            for new, eager in itertools.product(sorted(better, key=lambda new: penalty(rule, new)), (True, False)):
                changes = _changes(node, old, new)
                if node.choice != old:
                    break
                if not changes or not all((array, order, eager) in self.tried for array, order in changes):
                    yield self._flood({node: new}, changes, eager)

    def _flood(self, proposal: dict[Node, Choice], queue: list[tuple[Array, Order]], eager: bool) -> dict[Node, Choice]:
        seen = set()
        for array, order in queue:
            if array in seen:
                continue
            seen.add(array)
            self.tried.add((array, order, eager))
            self.visits_left -= len(array.ports)
            for port in array.ports:
                node = port.node
                old = proposal.get(node, node.choice)
                if port.order == order or old[port.role] != port.chosen:
                    continue
                if new := fit(node.rule, old, port.role, port.view.from_array(order), eager):
                    proposal[node] = new
                    queue += _changes(node, old, new)
        return proposal


def _changes(node: Node, old: Choice, new: Choice) -> list[tuple[Array, Order]]:
    return [
        (port.view.array, port.view.to_array(new[port.role]))
        for port in node.ports
        if new[port.role] != old[port.role] and port.view.array.price
    ]


def _take_best_of(proposal: dict[Node, Choice]) -> bool:
    """Switch the set of nodes that saves the most, if any set saves anything."""
    cut = Cut()
    vertices = {
        node: cut.vertex(node.weight * (penalty(node.rule, new) - penalty(node.rule, node.choice)))
        for node, new in proposal.items()
    }
    for array in {array: None for node, new in proposal.items() for array, _ in _changes(node, node.choice, new)}:
        # An array pays once for each order that any of its ports has.
        staying: set[Order] = set()
        askers: dict[tuple[Order, bool], dict[int, None]] = defaultdict(dict)
        for port in array.ports:
            new = proposal.get(port.node)
            if new is None or new[port.role] == port.chosen:
                staying.add(port.order)
            else:
                askers[port.order, False][vertices[port.node]] = None
                askers[port.view.to_array(new[port.role]), True][vertices[port.node]] = None
        for (order, switch), group in askers.items():
            if order not in staying:
                cut.charge_if_any(list(group), switch, array.price)
    switching = cut.switching()
    for node, vertex in vertices.items():
        if vertex in switching:
            node.choose(proposal[node])
    return not switching.isdisjoint(vertices.values())
