"""Targets that store several elements of a narrow type in one byte."""

from __future__ import annotations

from ...ir.core.graph import CALLS, walk
from ...ir.plan.target import Target
from ...ir.program.program import Program
from ...ir.types.dtypes import BITS
from ...ir.types.layout import Layout, storage_of
from ...ir.types.shape import Shape, order_of

_PACKED_BITS = (2, 4)


class PackingTarget(Target):
    """Packing is the same in every order, so it is written after the orders are chosen, as XLA does."""


def pack_elements(program: Program) -> bool:
    if not isinstance(program.target, PackingTarget):
        return False
    changed = False
    for x in walk(program.entry, CALLS):
        shape = x.shape.map_leaves(_packed)
        changed |= shape != x.shape
        x.shape = shape
    leaves = zip(program.result_shape.leaves(), program.result_pins)
    program.result_pins = tuple(_packed(leaf).layout if isinstance(pin, Layout) else pin for leaf, pin in leaves)
    return changed


def _packed(leaf: Shape) -> Shape:
    if BITS[leaf.dtype] not in _PACKED_BITS or not leaf.dims:
        return leaf
    storage = storage_of(leaf.layout)
    layout = Layout(order_of(leaf), storage.tiles, element_bits=BITS[leaf.dtype], memory_space=storage.memory_space)
    return leaf.with_layout(layout)
