"""The groups of ops in which a program is kept wide: the user's lines, and parts of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from ....ir.core.graph import Instruction
from ....ir.support.errors import Location

T = TypeVar("T")
OpGroup = list[Instruction]


def line_of(x: Instruction) -> Hashable:
    """An op whose line is not known is a group of its own."""
    return x.location[:2] if x.location.file else x


def layer_of(x: Instruction) -> str:
    return x.location.layer


def library_line_of(x: Instruction) -> Hashable:
    """The line in Flax, say, that the user's line led to."""
    return x.location.library and x.location.library[:2]


def whole_line(x: Instruction) -> Location:
    return Location(*x.location[:2]) if x.location.file else x.location


def groups_of(members: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    found = defaultdict(list)
    for x in members:
        found[key(x)].append(x)
    return list(found.values())
