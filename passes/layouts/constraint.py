"""Which combinations of orders an op can run on with no copy, and what each costs.

Operands and results that must share an order have the same *role*, and a *choice* holds one order for each role.
`x[:2] + y` is two constraints of one role each. A matrix product has three roles, and allows all eight choices.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from ...ir.types.shape import Ints
from .orders import Order, plain_order

Choice = tuple[Order, ...]


class Constraint:
    """The base allows every choice at no cost. Constraints are compared by identity, so `fit` is cheap to cache."""

    roles: tuple[int | None, ...] = ()  # of each operand's leaves, then the result's; None if it has no order
    start: Choice = ()  # one that is allowed

    def allows(self, choice: Choice) -> bool:
        return True

    def price(self, choice: Choice) -> int:
        """What one run loses to strides or to moving data, at `costs.BYTE` for each byte."""
        return 0

    def preference(self, choice: Choice) -> int:
        """Lower is better."""
        return 0

    def repairs(self, choice: Choice, role: int) -> Iterable[Choice]:
        """Choices close to this one that keep the order of `role`."""
        return (choice,)

    def suggestions(self, choice: Choice) -> Iterable[Choice]:
        """Choices that may have a lower penalty."""
        for role in range(len(choice)):
            yield from self.repairs(choice, role)


class _Pinned(Constraint):
    def repairs(self, choice: Choice, role: int) -> Iterable[Choice]:
        return ()


ANY_ORDER = Constraint()  # one role, which is free
PINNED = _Pinned()  # one role, which keeps the order that it starts with


class Labelled(Constraint):
    """A constraint that gives the same label to axes that run together.

    If a role's axes have the labels (7, 3), its order (1, 0) reads (3, 7) in labels, and can be compared with others'.
    """

    def __init__(self, labels: Sequence[Ints]) -> None:
        self.labels = labels  # for each role, of each axis that its order ranks
        self.start = tuple(plain_order(len(names)) for names in labels)

    def in_labels(self, choice: Choice) -> list[Ints]:
        return [tuple(names[at] for at in order) for names, order in zip(self.labels, choice)]

    def from_labels(self, labelled: Iterable[Iterable[int]]) -> Choice:
        return tuple(tuple(map(names.index, order)) for names, order in zip(self.labels, labelled))


@functools.lru_cache(maxsize=16384)
def fit(constraint: Constraint, choice: Choice, role: int, order: Order, eager: bool) -> Choice | None:
    """The allowed choice that gives `role` this order with the fewest changes, or if `eager` the least penalty."""

    def rank(other: Choice) -> tuple[int, int]:
        changes = sum(new != old for new, old in zip(other, choice))
        return penalty(constraint, other) if eager else 0, changes

    repairs = constraint.repairs(replaced(choice, role, order), role)
    return min(filter(constraint.allows, repairs), key=rank, default=None)


@functools.lru_cache(maxsize=16384)
def penalty(constraint: Constraint, choice: Choice) -> int:
    return price(constraint, choice) + constraint.preference(choice)


@functools.lru_cache(maxsize=16384)
def price(constraint: Constraint, choice: Choice) -> int:
    return constraint.price(choice)


@functools.lru_cache(maxsize=4096)
def improvements(constraint: Constraint, choice: Choice) -> list[Choice]:
    """The suggestions that are allowed and have a lower penalty, best first."""
    cost = functools.partial(penalty, constraint)
    allowed = filter(constraint.allows, dict.fromkeys(constraint.suggestions(choice)))
    return sorted((other for other in allowed if cost(other) < cost(choice)), key=cost)


def replaced(choice: Choice, role: int, order: Order) -> Choice:
    return (*choice[:role], order, *choice[role + 1 :])


def following(order: Ints, leader: Ints) -> Ints:
    """`order`, with the labels that it shares with `leader` ranked as they are there."""
    shared = (label for label in leader if label in order)
    return tuple(next(shared) if label in leader else label for label in order)
