"""Why a copy is there: the two demands that met at an array, each traced back to what made it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.types.shape import physical_order
from .problem import COPIED_BYTE, Array, Node, Port, Problem
from .rules import Order, fit

_SEARCH_LIMIT = 500  # ops, for each demand


def moved_bytes(instruction: Instruction) -> int:
    """The bytes whose layout a copy changes; 0 for any other op."""
    if instruction.op is not ops.copy:
        return 0
    pairs = zip(instruction.shape.leaves(), instruction.operands[0].shape.leaves())
    return sum(new.nbytes for new, old in pairs if new.is_static and physical_order(new) != physical_order(old))


class Pressure(NamedTuple):
    """One of the two demands on a copied array."""

    port: Port  # at that array
    origin: Port  # of the nearest op behind it that could not take the other order; or else `port` itself
    refused: Order | None  # the order that it could not take; None if the array meets its own transpose


@dataclass(frozen=True, eq=False)
class Clash:
    """One copy: `made` has the array in one order, and `askers` want it in another."""

    copy: Instruction
    array: Array
    made: Port
    askers: list[Port]

    @staticmethod
    def all_in(problem: Problem) -> Iterator[Clash]:
        for array in problem.arrays:
            if array.cost() and not array.remade:
                made, *users = array.ports
                by_order: dict[Order, list[Port]] = {}
                for port in users:
                    by_order.setdefault(port.order, []).append(port)
                for order, askers in by_order.items():
                    if order != made.order and (copy := problem.copies.get((array, order))):
                        yield Clash(copy, array, made, askers)

    @property
    def runs(self) -> int:
        return self.array.price // (COPIED_BYTE * self.made.shape.nbytes)

    def demands(self) -> tuple[Pressure, Pressure]:
        made, wanted = self._trace([self.made], self.askers[0].order), self._trace(self.askers, self.made.order)
        if wanted.origin is made.origin:  # both lead to one pin, so the graph has a cycle that turns the axes
            return made, Pressure(wanted.port, wanted.port, None)
        return made, wanted

    def _trace(self, ports: list[Port], other: Order) -> Pressure:
        """Push `other` through these ports, and on through all ops that agree with them, until one refuses."""
        queue = [(port, port, other) for port in ports]
        arrays, nodes = {self.array}, set[Node]()
        for start, port, order in queue:
            node = port.node
            if node in nodes or len(nodes) > _SEARCH_LIMIT:
                continue
            nodes.add(node)
            asked = port.view.from_array(order)
            if (new := fit(node.rule, node.choice, port.role, asked, False)) is None:
                return Pressure(start, port, asked)
            for ours in node.ports:
                array, changes = ours.view.array, new[ours.role] != ours.chosen
                if changes and array is self.array and ours.order == other:  # the copy would only move there
                    return Pressure(start, start, None)
                if changes and array not in arrays and not array.remade:
                    arrays.add(array)
                    pushed = ours.view.to_array(new[ours.role])
                    agreeing = (theirs for theirs in array.ports[:_SEARCH_LIMIT] if theirs.order == ours.order)
                    queue += [(start, theirs, pushed) for theirs in agreeing]
        return Pressure(ports[0], ports[0], None)
