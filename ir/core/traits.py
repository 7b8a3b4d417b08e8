"""What the passes and the back ends ask of an op, so that they need not know it by name."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

AxisMap = tuple[int | None, ...]  # for each axis of an operand: the result's axis that it runs along, or None


class Trait(enum.Enum):
    MOVES = "each element of its result has the very bits of an operand's element"
    VIEW = "strides alone, with no copy, can show its first operand as its result; or it has no operand"
    REARRANGES = "its elements are those of its one operand, of the same type, at places that its attributes fix"
    INDEXES = "other operands' values pick the places in its first operand"
    UPDATES = "its result is its first operand with a part rewritten, which can be done in place; see `Updates`"
    CONTRACTS = "each element of its result is a sum of products of its first operand's elements and another array's"
    REDUCES = "its region combines many elements of an operand into each of the result's"
    NAMES_MEMORY = "it does no work: its value is memory that exists already"
    ASSOCIATIVE = "a reduction by it may take its elements in any order"
    CALLS = "its regions take whole arrays, where all other ops' take scalars"
    CONTROL_FLOW = "it calls regions whose values have buffers of their own, unlike a fusion's"

    __hash__ = object.__hash__  # sets of traits are searched on every hot path, and Enum's own hash is slow


class Updates(NamedTuple):
    """How an op with the trait `UPDATES` rewrites its first operand."""

    slot: int  # of the operand that holds the update
    reads_old: bool  # the update is combined with what it replaces


class IndexMap(NamedTuple):
    """Which elements of one operand an element of the result reads.

    On its axis `a`, the operand is read at `position[along[a]] * steps[a] + starts[a]`. For `y = x[5:1:-1, 2::3].T`,
    which reads `x[5 - j, 2 + 3 * i]` for `y[i, j]`, that is along=(1, 0), steps=(-1, 3) and starts=(5, 2).
    """

    along: AxisMap  # None: the axis is reduced, has size 1, or is picked by other operands' values
    steps: tuple[int | None, ...]  # None: it moves unevenly
    starts: tuple[int | None, ...]  # None: no one number says where
    reduction_size: int = 1  # how many of the operand's elements go into one of the result's
    once: bool = True  # no element is read for two of the result's
    jumps: tuple[int, ...] = ()  # the result's axes along which other operands' values pick the place

    @staticmethod
    def following(along: Iterable[int | None], reduction_size: int = 1, once: bool = True) -> IndexMap:
        """Each axis has the index of the result's axis that it runs along."""
        axes = tuple(along)
        return IndexMap(axes, (1,) * len(axes), (0,) * len(axes), reduction_size, once)

    @staticmethod
    def shifting(starts: Iterable[int | None], steps: Iterable[int | None] | None = None) -> IndexMap:
        """Each axis runs along the result's axis of the same number."""
        origin = tuple(starts)
        return IndexMap(tuple(range(len(origin))), (1,) * len(origin) if steps is None else tuple(steps), origin)

    @property
    def is_shifted(self) -> bool:
        """Whether some index differs from that of the result's axis that it runs along."""
        return any(step != 1 for step in self.steps) or any(start != 0 for start in self.starts)


SCALAR = IndexMap.following(())
