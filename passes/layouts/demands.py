"""What each instruction asks of layouts: pins, or else a constraint."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.core.registry import Layouts
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.products import dot_axes
from ...ir.plan.target import Target
from ...ir.types.layout import Layout, layout_of, row_major
from ...ir.types.shape import Shape
from .along import Along, Gather, Touched, Unrelated, Windowed
from .alternatives import Offered, offer_of
from .constraint import Constraint
from .costs import SMALL, Windows
from .dots import Dot
from .orders import ranked_dims
from .reshapes import Reshape, TiledReshape

BORROWED_FROM = 1 << 20  # bytes: a constant this large is not worth re-laying for nothing


class Pins(NamedTuple):
    """The layout that an op insists on for each leaf. None means any."""

    operands: Sequence[Layout | None]
    results: Sequence[Layout | None]


def pins_of(instruction: Instruction, target: Target) -> Pins | None:
    if offer := offer_of(instruction, target):
        only, *others = offer.alternatives
        if others or only.has_ties:
            return None
        count = len(leaves_in(instruction.operands))
        return Pins(_as_layouts(only.orders[:count]), _as_layouts(only.orders[count:]))
    op = instruction.op
    attrs = instruction.attrs
    if op is ops.infeed:
        return Pins([None], [*(leaf.layout for leaf in attrs["shape"].leaves()), None])
    if op.layouts is Layouts.DECLARED:
        return Pins([layout_of(attrs.get("operand_order", attrs["order"]))], [layout_of(attrs["order"])])
    if op.layouts is Layouts.ROW_MAJOR:
        return Pins(_row_major(leaves_in(instruction.operands)), _row_major(instruction.shape.leaves()))
    if callable(op.layouts) and op.builtin and all(x.shape.is_static for x in instruction.operands):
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


def constraint_of(instruction: Instruction, leaves: Sequence[Shape], target: Target) -> Constraint:
    """For an op that has no pins. `leaves` are its operands' and then its result's, all static."""
    op = instruction.op
    dims = tuple([ranked_dims(leaf, target) for leaf in leaves])
    if offer := offer_of(instruction, target):
        return _shared(Offered, dims, offer)
    if op.layouts is Layouts.BITCAST and target.tiles:
        return _shared(TiledReshape, *(leaf.without_layout() for leaf in leaves), target)
    if op.layouts is Layouts.BITCAST:
        return _shared(Reshape, *dims)
    if op.layouts is Layouts.MATRIX and not any(0 in sizes for sizes in dims):
        lhs, rhs, _ = dims
        left = dot_axes("lhs", len(lhs), instruction.attrs)
        right = dot_axes("rhs", len(rhs), instruction.attrs)
        priced = tuple(x.shape.nbytes if _strides_have_a_price(x, target) else 0 for x in instruction.operands)
        return _shared(Dot, lhs, rhs, left, right, priced)
    liked = ()
    if op.minor_axes:
        liked = tuple(map(tuple, op.minor_axes(*(x.shape for x in instruction.operands), **instruction.attrs)))
    if op.layouts not in (Layouts.ALONG, Layouts.NEAR):
        return _shared(Unrelated, dims, liked)
    of_operands = instruction.axis_maps()
    of_results = [tuple(range(len(sizes))) for sizes in dims[len(of_operands) :]]
    arguments = (dims, (*of_operands, *of_results), liked, op.layouts is Layouts.ALONG)
    touched = tuple(
        (slot, windows)
        for slot, windows in _windows_of(instruction)
        if _strides_have_a_price(instruction.operands[slot], target)
    )
    if op is ops.gather:
        return _shared(Gather, *arguments, touched)
    return _shared(Windowed, *arguments, touched) if touched else _shared(Along, *arguments)


def _strides_have_a_price(operand: Instruction, target: Target) -> bool:
    """Prices were timed on dense memory, and weigh strides against a copy. A large constant is never copied."""
    is_borrowed = operand.op is ops.constant and operand.shape.nbytes >= BORROWED_FROM
    return not (target.tiles or is_borrowed or operand.shape.is_tuple) and operand.shape.size > SMALL


def _windows_of(instruction: Instruction) -> Touched:
    op = instruction.op
    if op is ops.slice_ or op is ops.dynamic_slice:
        return _windows_in(instruction, 0, instruction.shape.dims, instruction.shape)
    if op is ops.gather:
        return _windows_in(instruction, 0, instruction.attrs["slice_sizes"], instruction.shape)
    if op is ops.dynamic_update_slice:
        update = instruction.operands[1].shape
        return _windows_in(instruction, 0, update.dims, update)
    if op is ops.scatter:
        updates = instruction.operands[-1].shape
        rank = instruction.operands[0].shape.rank
        axes = IndexAxes.of(instruction.attrs)
        spans = dict(zip(axes.spanned(rank), axes.window))
        written = [updates.dims[spans[axis]] if axis in spans else 1 for axis in range(rank)]
        read = [size if axis in axes.window else 1 for axis, size in enumerate(updates.dims)]
        last = len(instruction.operands) - 1
        return _windows_in(instruction, 0, written, updates) + _windows_in(instruction, last, read, updates)
    return ()


def _windows_in(instruction: Instruction, slot: int, sizes: Sequence[int], moved: Shape) -> Touched:
    """`moved` holds all the windows together."""
    array = instruction.operands[slot].shape
    if not moved.size:
        return ()
    return ((slot, Windows(array.dims, array.dtype.itemsize, tuple(sizes), moved.size // math.prod(sizes))),)
