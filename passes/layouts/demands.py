"""What each instruction asks of layouts: pins, or else a constraint."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.core.registry import Layouts
from ...ir.ops.products import dot_axes
from ...ir.types.layout import Layout, layout_of, row_major
from ...ir.types.shape import Shape
from .along import Along, Picking, Unrelated
from .constraint import Constraint
from .dots import Dot
from .reshapes import Reshape


class Pins(NamedTuple):
    """The layout that an op insists on for each leaf. None means any."""

    operands: Sequence[Layout | None]
    results: Sequence[Layout | None]


def pins_of(instruction: Instruction) -> Pins | None:
    op = instruction.op
    attrs = instruction.attrs
    if op is ops.infeed:
        return Pins([None], [*(leaf.layout for leaf in attrs["shape"].leaves()), None])
    if op.layouts is Layouts.DECLARED:
        return Pins([layout_of(attrs.get("operand_order", attrs["order"]))], [layout_of(attrs["order"])])
    if op.layouts is Layouts.ROW_MAJOR:
        return Pins(_row_major(leaves_in(instruction.operands)), _row_major(instruction.shape.leaves()))
    if callable(op.layouts) and all(x.shape.is_static for x in instruction.operands):
        needs, gives = op.layouts(*(x.shape.without_layout() for x in instruction.operands), **attrs)
        return Pins(_as_layouts(needs), _as_layouts(gives))
    return None


def _row_major(leaves: Sequence[Shape]) -> list[Layout]:
    return [row_major(leaf.rank or 0) for leaf in leaves]


def _as_layouts(orders: Sequence[Layout | Sequence[int] | None]) -> list[Layout | None]:
    return [order if order is None or isinstance(order, Layout) else Layout(order) for order in orders]


@functools.lru_cache(maxsize=4096)
def _shared(kind: type, *arguments: object) -> Constraint:
    """Ops that are alike share one constraint, and so all that is cached about it."""
    return kind(*arguments)


def constraint_of(instruction: Instruction, leaves: Sequence[Shape]) -> Constraint:
    """For an op that has no pins. `leaves` are its operands' and then its result's, all static."""
    op = instruction.op
    dims = tuple([leaf.dims for leaf in leaves])
    if op.layouts is Layouts.BITCAST:
        return _shared(Reshape, *dims)
    if op.layouts is Layouts.MATRIX and not any(0 in sizes for sizes in dims):
        lhs, rhs, _ = dims
        left = dot_axes("lhs", len(lhs), instruction.attrs)
        right = dot_axes("rhs", len(rhs), instruction.attrs)
        return _shared(Dot, lhs, rhs, left, right)
    liked = ()
    if op.minor_axes:
        liked = tuple(map(tuple, op.minor_axes(*(x.shape for x in instruction.operands), **instruction.attrs)))
    if op.layouts in (Layouts.ALONG, Layouts.NEAR):
        of_operands = instruction.axis_maps()
        of_results = [tuple(range(len(sizes))) for sizes in dims[len(of_operands) :]]
        kind = Picking if op is ops.gather else Along
        return _shared(kind, dims, (*of_operands, *of_results), liked, op.layouts is Layouts.ALONG)
    return _shared(Unrelated, dims, liked)
