"""A large product reads a slice of an array where it lies, as one layer's weights lie in the stack of all layers."""

from __future__ import annotations

from collections.abc import Container

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.traits import Trait
from ...ir.plan.target import Abilities
from ...ir.plan.tiling import Tiling, contiguous_offset, window_strides
from .building import build_fusion
from .groups import Group

_MOST_VIEWS = 3
_LEAST_BYTES = 1 << 10


def fuse_windows(
    computation: Computation, abilities: Abilities, early_reads: Container[Instruction]
) -> dict[Instruction, Tiling]:
    """Each such product becomes a fusion, with the slices and bitcasts that it reads through."""
    tilings = {}
    positions = {x: position for position, x in enumerate(computation)}
    for x in [x for x in reversed(computation) if x.has(Trait.CONTRACTS) and abilities.reads_windows(x)]:
        views = [view for operand in x.operands for view in _views_behind(operand, early_reads)]
        if views and x not in early_reads:
            group = Group(x, positions[x], is_cut=False)
            starts = [y for view in views for y in view.operands[1:] if y.op is ops.constant]
            group.members = dict.fromkeys([*starts, *views, x])
            group.outputs.append(x)
            fusion, tilings[fusion] = build_fusion(group, positions)
    return tilings


def _views_behind(operand: Instruction, early_reads: Container[Instruction]) -> list[Instruction]:
    """Back to a slice that would otherwise be a copy. One whose array is about to be overwritten must stay one."""
    views = [operand]
    while views[-1].op is ops.bitcast and len(views) < _MOST_VIEWS:
        views.append(views[-1].operands[0])
    window = views[-1]
    if window.op not in (ops.slice_, ops.dynamic_slice) or window in early_reads or window.shape.nbytes < _LEAST_BYTES:
        return []
    return views if contiguous_offset(window) is None and window_strides(operand) else []
