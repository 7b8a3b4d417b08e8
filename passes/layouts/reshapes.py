"""The constraint of a reshape that moves no data.

Axes that split or merge form a group. From [2,3,4] to [6,4], the operand's axes are in the groups (0, 0, 1) and the
result's in (0, 1). A group's axes must lie together, in row-major order. The groups may come in any order, if it is the
same on both sides: so {2,1,0} goes with {1,0}, {1,0,2} with {0,1}, and {0,1,2} with nothing.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator

from ...ir.types.shape import Ints
from .constraint import Choice, Constraint
from .orders import Order, plain_order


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
