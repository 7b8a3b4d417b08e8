"""Why a copy is there: the two demands that met at an array, each traced back to what made it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.types.shape import physical_order
from .constraint import Choice, fit
from .costs import BYTE
from .model import Decision, Family, FamilyUse
from .orders import Order
from .problem import LayoutProblem

_SEARCH_LIMIT = 500  # ops, for each demand


def moved_bytes(instruction: Instruction) -> int:
    """The bytes whose layout a copy changes; 0 for any other op."""
    if instruction.op is not ops.copy:
        return 0
    pairs = zip(instruction.shape.leaves(), instruction.operands[0].shape.leaves())
    return sum(new.nbytes for new, old in pairs if new.is_static and physical_order(new) != physical_order(old))


class Strides(NamedTuple):
    """What one call loses to strided access, as the bytes that a copy would move in that time.

    A change that saves fewer copied bytes than it adds here makes the program slower.
    """

    nbytes: int

    @staticmethod
    def of(problem: LayoutProblem) -> Strides:
        return Strides(0 if problem.target.tiles else problem.op_cost() // BYTE)


class Pressure(NamedTuple):
    """One of the two demands on a copied array."""

    access: FamilyUse  # at that family
    origin: FamilyUse  # of the nearest op behind it that could not take the other order; or else `access` itself
    refused: Order | None  # the order that it could not take; None if the array meets its own transpose
    shunned: Literal["strides", "padding"] | None = None  # if the op could take that order, but at this price


@dataclass(frozen=True, eq=False)
class Clash:
    """One copy: `made` has the array in one order, and `askers` want it in another."""

    copy: Instruction
    family: Family
    made: FamilyUse
    askers: list[FamilyUse]

    @staticmethod
    def all_in(problem: LayoutProblem) -> Iterator[Clash]:
        for family in problem.copied():
            made, *users = family.accesses
            by_order: dict[Order, list[FamilyUse]] = {}
            for access in users:
                by_order.setdefault(access.order, []).append(access)
            for order, askers in by_order.items():
                if order != made.order and (copy := problem.copies.get((family, order))):
                    yield Clash(copy, family, made, askers)

    @property
    def runs(self) -> int:
        return self.family.runs

    def demands(self) -> tuple[Pressure, Pressure]:
        made = self._trace([self.made], self.askers[0].order)
        wanted = self._trace(self.askers, self.made.order)
        if wanted.origin is made.origin:  # both lead to one pin, so the graph has a cycle that turns the axes
            return made, Pressure(wanted.access, wanted.access, None)
        return made, wanted

    def _trace(self, accesses: list[FamilyUse], other: Order) -> Pressure:
        """Push `other` through these accesses, and on through all ops that agree with them, until one refuses."""
        queue = [(access, access, other) for access in accesses]
        families = {self.family}
        decisions: set[Decision] = set()
        for start, access, order in queue:
            decision = access.decision
            if decision in decisions or len(decisions) > _SEARCH_LIMIT:
                continue
            decisions.add(decision)
            asked = access.alias.from_family(order)
            new = fit(decision.constraint, decision.choice, access.role, asked, False)
            if new is None:
                return Pressure(start, access, asked)
            if decision.cost(new) > decision.cost(decision.choice):
                return Pressure(start, access, asked, "strides")
            for ours in decision.accesses:
                if _pads_more(ours, new) and ours.family is not self.family:
                    return Pressure(start, ours, new[ours.role], "padding")
                family = ours.family
                changes = new[ours.role] != ours.chosen
                if changes and family is self.family and ours.order == other:  # the copy would only move there
                    return Pressure(start, start, None)
                if changes and family not in families and not family.remade:
                    families.add(family)
                    pushed = ours.alias.to_family(new[ours.role])
                    agreeing = (theirs for theirs in family.accesses[:_SEARCH_LIMIT] if theirs.order == ours.order)
                    queue += [(start, theirs, pushed) for theirs in agreeing]
        return Pressure(accesses[0], accesses[0], None)


def _pads_more(access: FamilyUse, choice: Choice) -> bool:
    family = access.family
    return family.price_of(access.alias.to_family(choice[access.role])) > family.price_of(access.order)
