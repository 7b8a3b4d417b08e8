"""Reads what a user declares of an op's layouts, in `register_op(layouts=...)` or in a target's rule."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..support.errors import BadType, BadValue, Error
from ..types.layout import Layout
from ..types.shape import Ints, Shape, order_of
from .signature import length_attr
from .specs import ArgDef

_ANY = ("any", "auto")


class Named(NamedTuple):
    """A flat operand or result, and the name of the input or output that it belongs to."""

    name: str
    shape: Shape


class Alternative(NamedTuple):
    """One way to lay an op out. Both fields have an entry for each operand and then each result.

    For an op from x to y, `{"y": "x"}` has the orders (None, None) and the leaders (0, 0).
    """

    orders: tuple[Ints | None, ...]  # minor to major; None for any
    leaders: tuple[int, ...]  # the value whose order this one shares, or else its own place

    @property
    def has_ties(self) -> bool:
        return len(set(self.leaders)) < len(self.leaders)


class Offer(NamedTuple):
    """The ways in which an op can run with no copy."""

    alternatives: tuple[Alternative, ...]


Side = Sequence[Named]


def named(args: Sequence[ArgDef], groups: Sequence[Any]) -> Side:
    """From one shape, or one list of them, for each input or output."""
    return [Named(arg.name, x) for arg, group in zip(args, groups) for x in (group if length_attr(arg) else [group])]


def read_layouts(declared: Any, operands: Side, results: Side) -> Offer:
    """`declared` is one alternative, or a list of them. Where it could be either, it is one."""
    try:
        return Offer((_alternative(declared, operands, results),))
    except Error:
        if not (isinstance(declared, Sequence) and declared and all(map(_has_sides, declared))):
            raise
    return Offer(tuple(_alternative(one, operands, results) for one in declared))


def _has_sides(declared: Any) -> bool:
    is_pair = isinstance(declared, Sequence) and len(declared) == 2 and not _is_entry(declared)
    return is_pair or isinstance(declared, Mapping)


def _alternative(declared: Any, operands: Side, results: Side) -> Alternative:
    values = [*operands, *results]
    entries = _entries(declared, operands, results)
    leaders = tuple(_leader(at, entries, values, len(operands)) for at in range(len(values)))
    orders = []
    for value, leader in zip(values, leaders):
        if entries[leader] is None and leaders.count(leader) > 1:  # what is only followed is free
            orders.append(None)
        else:
            orders.append(_order(entries[leader], value.shape))
    return Alternative(tuple(orders), leaders)


def _entries(declared: Any, operands: Side, results: Side) -> list[Any]:
    """One for each value, from a dict by name, one order for all, the two sides joined, or (operands', results')."""
    values = [*operands, *results]
    if isinstance(declared, Mapping):
        names = {value.name for value in values}
        if declared.keys() <= names:
            return [declared.get(value.name) for value in values]
        declared = _sides_by_key(declared, names)
    if _is_entry(declared):
        return _for_its_rank(declared, values)
    if not isinstance(declared, Sequence):
        raise BadType(f"layouts are (operand orders, result orders), not {declared!r}")
    if len(declared) == len(values) and all(map(_is_entry, declared)) and [] not in declared:
        return list(declared)
    if len(declared) == 2:
        return [*_spread(declared[0], operands), *_spread(declared[1], results)]
    raise BadValue(f"the layouts {declared!r} do not fit {len(operands)} operands and {len(results)} results")


def _sides_by_key(declared: Mapping[Any, Any], names: set[str]) -> tuple[Any, Any]:
    for first, second in (("inputs", "outputs"), ("operands", "results")):
        if declared.keys() <= {first, second}:
            return declared.get(first), declared.get(second)
    raise BadValue(f"the layouts name {list(declared)}, but the inputs and outputs are {sorted(names)}")


def _is_entry(value: Any) -> bool:
    if value is None or isinstance(value, Layout | str):
        return True
    return isinstance(value, Sequence) and all(isinstance(axis, numbers.Integral) for axis in value)


def _for_its_rank(entry: Any, side: Side) -> list[Any]:
    if entry is None or isinstance(entry, str):
        return [entry] * len(side)
    rank = len(entry.minor_to_major if isinstance(entry, Layout) else entry)
    return [entry if value.shape.rank == rank else None for value in side]


def _spread(part: Any, side: Side) -> Sequence[Any]:
    """The entries of one side, which has one for each value, or one for each argument."""
    if _is_entry(part):
        return _for_its_rank(part, side)
    names = list(dict.fromkeys(value.name for value in side))
    if not isinstance(part, Sequence) or len(part) not in (len(side), len(names)):
        raise BadValue(f"the layouts {part!r} do not give one order for each of {names}")
    return part if len(part) == len(side) else [part[names.index(value.name)] for value in side]


def _leader(at: int, entries: Sequence[Any], values: Side, operand_count: int) -> int:
    """The input that an entry names, or the one which that names in turn."""
    inputs = [value.name for value in values[:operand_count]]
    path = [at]
    while isinstance(name := entries[path[-1]], str) and name not in _ANY:
        if name not in inputs:
            raise BadValue(f'a layout is an order of axes, None, "any" or the name of an input, not {name!r}')
        followed = inputs.index(name)
        if followed in path:
            return min(path[path.index(followed) :])
        ours, theirs = values[at], values[followed]
        if ours.shape.rank not in (None, theirs.shape.rank):
            raise BadValue(
                f"{ours.name} cannot have the layout of {name}: {ours.shape} and {theirs.shape} differ in rank"
            )
        path.append(followed)
    return path[-1]


def _order(entry: Any, shape: Shape) -> Ints | None:
    return None if shape.dims is None or isinstance(entry, str) else order_of(shape.with_layout(entry))
