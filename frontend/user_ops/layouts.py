"""Reads the `layouts=` of a user's op: one minor-to-major order, or None for any, for each operand and each result."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ...ir.signatures.specs import ArgDef
from ...ir.support.errors import BadType, BadValue
from ...ir.types.layout import Layout
from ...ir.types.shape import Shape, order_of

Orders = list[tuple[int, ...] | None]
Side = Sequence[tuple[ArgDef, Shape]]  # each flat operand or result, and the argument that it belongs to


def read_layouts(declared: Any, operands: Side, results: Side) -> tuple[Orders, Orders]:
    """`declared` is one order for all values of its rank, a dict by name, (operands', results'), or the two joined."""
    sides = operands, results
    if isinstance(declared, Mapping):
        names = {arg.name for side in sides for arg, _ in side}
        if not declared.keys() <= names:
            declared = _sides_by_key(declared, names)
    if isinstance(declared, Mapping):
        entries = [[declared.get(arg.name) for arg, _ in side] for side in sides]
    elif _is_entry(declared):
        entries = [_for_its_rank(declared, side) for side in sides]
    elif not isinstance(declared, Sequence):
        raise BadType(f"layouts are (operand orders, result orders), not {declared!r}")
    elif len(declared) == len(operands) + len(results) and all(map(_is_entry, declared)) and [] not in declared:
        entries = [declared[: len(operands)], declared[len(operands) :]]
    elif len(declared) == 2:
        entries = [_spread(part, side) for part, side in zip(declared, sides)]
    else:
        raise BadValue(f"the layouts {declared!r} do not fit {len(operands)} operands and {len(results)} results")
    needs, gives = ([_order(entry, shape) for entry, (_, shape) in zip(*pair)] for pair in zip(entries, sides))
    return needs, gives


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
    return [entry if shape.rank == rank else None for _, shape in side]


def _spread(part: Any, side: Side) -> Sequence[Any]:
    """The entries of one side, which has one for each value, or one for each argument."""
    if _is_entry(part):
        return _for_its_rank(part, side)
    names = list(dict.fromkeys(arg.name for arg, _ in side))
    if not isinstance(part, Sequence) or len(part) not in (len(side), len(names)):
        raise BadValue(f"the layouts {part!r} do not give one order for each of {names}")
    return part if len(part) == len(side) else [part[names.index(arg.name)] for arg, _ in side]


def _order(entry: Any, shape: Shape) -> tuple[int, ...] | None:
    if isinstance(entry, str) and entry not in ("any", "auto"):
        raise BadValue(f'a layout is an order of axes, None or "any", not {entry!r}')
    return None if shape.dims is None or isinstance(entry, str) else order_of(shape.with_layout(entry))
