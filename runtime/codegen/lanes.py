"""The lanes of the vector that is being written, and indices whose terms are LLVM's values."""

from __future__ import annotations

from typing import NamedTuple

from ..llvm.writer import Function, Value
from ..loops.affine import Index


def index_of(value: Value) -> Index:
    """The value is an i64, or a vector of them if a gather made it."""
    known = value.constant
    return Index.of(value) if known is None else Index(int(known))


def is_scattered(index: Index) -> bool:
    return any(value.lanes > 1 for value, _ in index.terms)


def is_uniform(index: Index) -> bool:
    return not index.step and not is_scattered(index)


def first_of(f: Function, index: Index) -> Value:
    """Without `step`: the first lane's index, unless the lanes are scattered."""
    total = None
    for value, factor in index.terms:
        total = value * factor if total is None else total + value * factor
    return f.value("i64", index.constant) if total is None else total + index.constant


def value_of(f: Function, index: Index, lanes: int, element: str = "i64") -> Value:
    first = first_of(f, index).resize(element)
    return first + f.vector(element, [lane * index.step for lane in range(lanes)]) if index.step else first


class Lanes(NamedTuple):
    """How many elements are computed at once, and which of them are real."""

    width: int = 1
    mask: Value | None = None
    active: Value | None = None  # set where the mask is only the end of a loop: the number of real lanes

    @property
    def maybe_real(self) -> list[int]:
        known = None if self.mask is None else self.mask.set_lanes
        return list(range(self.width)) if known is None else known

    def only(self, mask: Value) -> Lanes:
        """A mask that is known now stays so: it needs no masked load."""
        if self.mask is None:
            return Lanes(self.width, mask)
        if self.mask.set_lanes is None or mask.set_lanes is None:
            return Lanes(self.width, self.mask & mask)
        both = set(self.mask.set_lanes) & set(mask.set_lanes)
        return Lanes(self.width, mask.function.vector("i1", [lane in both for lane in range(self.width)]))


def first_lanes(count: int, active: Value) -> Lanes:
    f = active.function
    known = active.constant
    if known is not None:
        mask = None if known >= count else f.vector("i1", [lane < known for lane in range(count)])
        return Lanes(count, mask, active)
    return Lanes(count, f.vector("i32", range(count)) < active.resize("i32"), active)
