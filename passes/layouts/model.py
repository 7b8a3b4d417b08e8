"""The parts of a layout problem: decisions choose orders, and a family pays for each further order asked of it.

In `y = tanh(x); z = y + y.T`, the values `y` and `y.T` are two aliases of one family. The tanh's decision writes it,
and the add's decision reads it twice, through the two aliases. Whatever the add chooses, those two accesses differ in
the family's own axes, so the family is held in two orders, and pays for one copy.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from ...ir.plan.target import Target
from ...ir.types.shape import Shape
from .constraint import Choice, Constraint, price
from .costs import cheapest_orders, price_of_writing
from .orders import Order

Boundary = tuple[str, int]  # "parameter" or "result", and the number of the leaf


@dataclass(eq=False, slots=True)
class Family:
    """A value and its transposes, which share their memory and their copies."""

    price: int  # of having it in one more order, if the target prices all orders alike
    remade: Instruction | None  # an op that can simply run again in another order
    runs: int  # how often one call makes it
    priced_by: Target | None = None  # a target that does not
    accesses: list[FamilyUse] = field(default_factory=list)

    @property
    def made(self) -> FamilyUse:
        """The access of the op that writes it."""
        return self.accesses[0]

    def orders(self) -> list[Order]:
        return list({access.order: None for access in self.accesses})

    def is_split(self) -> bool:
        """Whether it pays for a second order."""
        first = self.accesses[0].order
        for access in self.accesses:
            if access.order != first:
                return self.price > 0
        return False

    def price_of(self, order: Order) -> int:
        if self.priced_by is None:
            return self.price
        return self.runs * price_of_writing(self.priced_by, self.made.shape.without_layout(), order)

    def cheaper_orders(self, order: Order) -> list[Order]:
        """Best first."""
        if self.priced_by is None:
            return []
        candidates = cheapest_orders(self.priced_by, self.made.shape.without_layout(), order)
        return list(itertools.takewhile(lambda other: self.price_of(other) < self.price_of(order), candidates))

    def cost(self) -> int:
        """Of its copies and its padding: all but the bytes that it would take in any case."""
        return sum(map(self.price_of, self.orders())) - self.price


class Alias(NamedTuple):
    """A family under one value's names for its axes."""

    family: Family
    axes: Order | None = None  # the family's axis for each of ours; None if they are the same

    def to_family(self, order: Order) -> Order:
        return order if self.axes is None else tuple([self.axes[at] for at in order])

    def from_family(self, order: Order) -> Order:
        return order if self.axes is None else tuple(map(self.axes.index, order))


@dataclass(eq=False, slots=True)
class Decision:
    """That of an op, of one leaf of a loop's state, or of a pin."""

    constraint: Constraint
    choice: Choice
    instruction: Instruction
    op: Op  # the instruction's, before the pass made it a bitcast
    runs: int  # in one call of the program
    edge: Boundary | None  # if it stands at the module's edge
    accesses: list[FamilyUse] = field(default_factory=list)

    def cost(self, choice: Choice) -> int:
        return self.runs * price(self.constraint, choice)

    def choose(self, choice: Choice) -> None:
        self.choice = choice
        for access in self.accesses:
            access.order = access.alias.to_family(choice[access.role])


@dataclass(eq=False, slots=True)
class FamilyUse:
    """Where a decision reads or writes a family."""

    decision: Decision
    role: int
    alias: Alias
    family: Family  # the alias's
    shape: Shape  # as it was written before the pass
    order: Order  # in the family's own axes

    @property
    def chosen(self) -> Order:
        """Its order in the alias's axes."""
        return self.decision.choice[self.role]
