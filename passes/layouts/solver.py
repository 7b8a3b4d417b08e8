"""Chooses orders: propagation first, then moves that a minimum cut picks.

A move floods one order outwards from a copy, through every op that can follow it. That gives each op on the way
two choices, its old one and a new one, and a cut finds the best mixture of them. With two orders in play this is
exact, and with more it is alpha-expansion. Last, the few ops round each copy that is left are
searched exhaustively. No step makes things worse.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...ir import ops
from .min_cut import Cut
from .problem import Array, Node, Problem
from .rules import PINNED, SAME, Choice, Order, Rule, fit, improvements, order_in, penalty

_FREE_VISITS, _VISITS_PER_NODE = 50_000, 16  # the ports that all floods together may visit: time stays linear
_SEARCHED_NODES, _STEPS_PER_SEARCH, _STEPS = 12, 1000, 3000  # the limits of exhaustive search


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
        improved = improved or search.exhaustively(problem)


class _Search:
    def __init__(self, visits: int) -> None:
        self.visits_left, self.steps_left = visits, _STEPS
        self.tried: set[tuple[Array, Order, bool]] = set()  # in this round, so that a region is flooded once
        self.settled: set[tuple[Node, Choice]] = set()  # choices whose strides have had their chance

    def against_copies(self, problem: Problem) -> Iterator[dict[Node, Choice]]:
        for array in problem.arrays:
            if array.cost():
                for order in dict.fromkeys(port.order for port in array.ports):
                    if (array, order, False) not in self.tried and array.cost():
                        yield self._flood({}, [(array, order)], eager=False)

    def against_strides(self, problem: Problem) -> Iterator[dict[Node, Choice]]:
        for node in problem.nodes:
            old = node.choice
            if node.rule is SAME or not penalty(node.rule, old) or (node, old) in self.settled:
                continue
            self.settled.add((node, old))
            for new, eager in itertools.product(improvements(node.rule, old), (True, False)):
                changes = _changes(node, old, new)
                if node.choice != old:
                    break
                if any(_is_pinned(array) for array, _ in changes):
                    continue
                if not changes or not all((array, order, eager) in self.tried for array, order in changes):
                    yield self._flood({node: new}, changes, eager)

    def exhaustively(self, problem: Problem) -> bool:
        """Search all choices near each copy. This untangles cycles, as in `x + x.T`, where a flood meets itself."""
        searched: set[Node] = set()
        improved = False
        for array in problem.arrays:
            if self.steps_left > 0 and not array.remade and array.cost():
                nodes = _free_nodes_near(array)
                if not searched.issuperset(nodes):
                    searched.update(nodes)
                    improved |= self._branch_and_bound(nodes)
        return improved

    def _branch_and_bound(self, nodes: list[Node]) -> bool:
        ports = {node: [port for port in node.ports if not port.view.array.remade] for node in nodes}
        arrays = {port.view.array: None for node in nodes for port in ports[node]}
        held = {array: [*{port.order: None for port in array.ports if port.node not in ports}] for array in arrays}
        self.steps_left -= sum(len(array.ports) for array in arrays) // 8
        # Each array's first order is free.
        bound = sum(array.cost() - array.price * max(len(held[array]) - 1, 0) for array in arrays)
        best, stop = None, self.steps_left - _STEPS_PER_SEARCH

        def search(chosen: tuple[Choice, ...], cost: int) -> None:
            nonlocal best, bound
            if len(chosen) == len(nodes):
                best, bound = chosen, cost
                return
            node = nodes[len(chosen)]
            offers = [(port, order) for port in ports[node] for order in held[port.view.array]]
            fits = [
                fit(node.rule, node.choice, port.role, port.view.from_array(order), False) for port, order in offers
            ]
            for choice in filter(None, dict.fromkeys([*fits, node.choice, *_neighbours(node.rule, node.choice)])):
                added, total = [], cost
                for port in ports[node]:
                    orders, order = held[port.view.array], port.view.to_array(choice[port.role])
                    if order not in orders:
                        total += port.view.array.price if orders else 0
                        orders.append(order)
                        added.append(orders)
                self.steps_left -= 1
                if total < bound and self.steps_left > stop:
                    search((*chosen, choice), total)
                for orders in added:
                    orders.pop()

        search((), 0)
        for node, choice in zip(nodes, best or ()):
            node.choose(choice)
        return best is not None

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


@functools.lru_cache(maxsize=4096)
def _neighbours(rule: Rule, choice: Choice) -> list[Choice | None]:
    """The choices that give one role any order. Past three axes there are too many, and only those on offer count."""
    few = [(role, orders) for role, orders in enumerate(choice) if 1 < len(orders) <= 3]
    return [fit(rule, choice, role, order, False) for role, axes in few for order in itertools.permutations(axes)]


def _free_nodes_near(start: Array) -> list[Node]:
    nodes: dict[Node, None] = {}
    arrays = [start]
    for array in arrays:
        for port in array.ports[:_SEARCHED_NODES]:
            if port.node.rule is not PINNED and port.node not in nodes and len(nodes) < _SEARCHED_NODES:
                nodes[port.node] = None
                arrays += [other.view.array for other in port.node.ports if not other.view.array.remade]
    return list(nodes)


def _is_pinned(array: Array) -> bool:
    """Whether another order for its one reader is sure to add a copy, which no gain in strides can pay for."""
    return len(array.ports) == 2 and not (array.remade or array.cost()) and array.ports[0].node.rule is PINNED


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
