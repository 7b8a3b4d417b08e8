"""The constraint of a reshape that moves no data.

Axes that split or merge form a group. From [2,3,4] to [6,4], the operand's axes are in the groups (0, 0, 1) and the
result's in (0, 1). A group's axes must lie together, in row-major order. The groups may come in any order, if it is the
same on both sides: so {2,1,0} goes with {1,0}, {1,0,2} with {0,1}, and {0,1,2} with nothing.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator

from ...ir.ops.tiled import tiles_cancel
from ...ir.plan.target import Target
from ...ir.types.shape import Ints, Shape
from .constraint import Choice, Constraint, replaced
from .costs import price_of_writing, with_tiles
from .orders import Order, long_axes, order_in, plain_order, with_order


class Reshape(Constraint):
    def __init__(self, operand: Ints, result: Ints) -> None:
        sides = [[size for size in dims if size != 1] for dims in (operand, result)]
        # A group ends where the products of the sizes so far are equal on both sides.
        products = [list(itertools.accumulate(sizes, operator.mul)) for sizes in sides]
        ends = set(products[0]) & set(products[1])
        self.groups: list[list[int]] = []  # for each role, of each axis
        roles = []
        for side in products:
            roles.append(len(self.groups) if len(side) > 1 else None)
            if len(side) > 1:
                self.groups.append([sum(end < product for end in ends) for product in side])
        self.roles = tuple(roles)
        self.start = tuple(plain_order(len(groups)) for groups in self.groups)

    def repairs(self, choice: Choice, role: int) -> Iterator[Choice]:
        ranking = list(dict.fromkeys(self.groups[role][axis] for axis in choice[role]))
        repaired = tuple(_grouped(groups, ranking) for groups in self.groups)
        if repaired[role] == choice[role]:
            yield repaired

    def allows(self, choice: Choice) -> bool:
        return choice in self.repairs(choice, 0)


def _grouped(groups: list[int], ranking: list[int]) -> Order:
    """The one order that has the groups in this ranking, minor to major."""
    return tuple(sorted(plain_order(len(groups)), key=lambda axis: ranking.index(groups[axis])))


class TiledReshape(Constraint):
    """The long axes are bound as above, and those of size 1 are free. It costs a copy unless the tiles agree too."""

    def __init__(self, operand: Shape, result: Shape, target: Target) -> None:
        self.sides = (operand, result)
        self.target = target
        self.dense = Reshape(operand.dims, result.dims)
        ranked = [side for side, shape in enumerate(self.sides) if shape.rank > 1]
        self.roles = tuple(ranked.index(side) if side in ranked else None for side in range(2))
        self.start = tuple(plain_order(self.sides[side].rank) for side in ranked)

    def _orders(self, choice: Choice) -> list[Order]:
        return [() if role is None else choice[role] for role in self.roles]

    def _of_long_axes(self, choice: Choice) -> Choice:
        shapes = map(with_order, self.sides, self._orders(choice))
        return tuple(filter(None, map(order_in, shapes)))

    def allows(self, choice: Choice) -> bool:
        return not self.dense.groups or self.dense.allows(self._of_long_axes(choice))

    def price(self, choice: Choice) -> int:
        orders = self._orders(choice)
        operand, result = (with_tiles(self.target, shape) for shape in map(with_order, self.sides, orders))
        return 0 if tiles_cancel(operand, result) else price_of_writing(self.target, self.sides[1], orders[1])

    def repairs(self, choice: Choice, role: int) -> list[Choice]:
        if len(choice) == 1:
            return [choice]
        other = 1 - role
        long_orders = [()]  # of the other side
        if (leader := self.dense.roles[role]) is not None and (follower := self.dense.roles[other]) is not None:
            long_orders = [found[follower] for found in self.dense.repairs(self._of_long_axes(choice), leader)]
        candidates = [choice]
        for long_order in long_orders:
            candidates += [replaced(choice, other, order) for order in _with_units(self.sides[other].dims, long_order)]
        return sorted(candidates, key=self.price)


def _with_units(dims: Ints, long_order: Order) -> Iterator[Order]:
    """The whole orders that have the axes of size 1 together, from most major to most minor."""
    axes = long_axes(dims)
    long = [axes[at] for at in long_order or plain_order(len(axes))]
    units = [axis for axis in plain_order(len(dims)) if axis not in axes]
    for at in reversed(range(len(long) + 1)):
        yield (*long[:at], *units, *long[at:])
