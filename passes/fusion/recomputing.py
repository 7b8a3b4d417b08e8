"""Which values each of their readers computes afresh, so that they are never stored.

A gradient reads much of what the forward pass made on its way. For `t = tanh(x)`, it may read `t`, `1 + t` and `x * x`.
If it reads `x` and `t` in any case, the other two cost it an instruction each, which is less than a store and a load.
So does a difference of all pairs, `a[:, None] - b`.
"""

from __future__ import annotations

from collections.abc import Callable

from ...ir.core.graph import Instruction
from ...ir.plan.target import Abilities
from .groups import Group, behind_views

WORTH_RECOMPUTING = 1 << 17  # bytes. A smaller value stays in the cache, and is not worth compiling twice.
_MOST_RECOMPUTED = 6  # ops for one value
_NEGLIGIBLE = 16  # times smaller than the value, for an array that it is made from


def can_recompute(group: Group, x: Instruction, abilities: Abilities, is_stored: Callable[[Instruction], bool]) -> bool:
    """Whether a few cheap ops make `x` from what the group reads already, and one array that is stored anyway."""
    cone = [x]
    added_bytes = 0
    for y in cone:
        is_at_hand = y is not x and (y in group.read or behind_views(y).shape.size * _NEGLIGIBLE <= x.shape.size)
        if is_at_hand:
            continue
        if is_stored(y):
            added_bytes += y.shape.nbytes
        elif abilities.is_cheap(y) and sum(z.op.elementwise for z in cone) <= _MOST_RECOMPUTED:
            cone += [operand for operand in dict.fromkeys(y.operands) if operand not in cone]
        else:
            return False
    return added_bytes <= x.shape.nbytes
