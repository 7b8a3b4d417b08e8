"""Which tasks matter so little to a program's time that LLVM's least effort will do.

That effort compiles four times faster, and its code runs a few times slower. Each block may spend a small share of its
work in such code, and divides that allowance evenly among its steps. A loop passes its part on to its trips, and its
condition counts as one more step of its body. So a mask that is made once beside a large product is compiled in haste,
as is the code that only launches large tasks, and a loop of small steps is not.

Work is counted as in a task: elements, times the machine instructions for each.
"""

from __future__ import annotations

from ...ir import ops
from ...ir.core.traits import Trait
from ...ir.plan.steps import Block, Step
from ...ir.plan.tiling import space_of

_HASTY_SHARE = 1 / 64  # of a block's work. Few steps come near their part of it, so a tenth of this is typical.
_LAUNCH_WORK = 512  # of a task that does nothing
_PRODUCTS_PER_WORK = 4


def allowances(entry: Block, spare: float = 0) -> dict[Block, float]:
    """For each block, the work below which a task of its own steps is compiled in haste.

    The entry may spend `spare` work so, even if that is more than its share.
    """
    blocks = entry.all_blocks()  # outer ones first
    work: dict[Block, int] = {}
    for block in reversed(blocks):
        work[block] = sum(_least_work(step, work) for step in block.steps)
    inherited = {entry: spare}
    found = {}
    for block in blocks:
        each = max(work[block] * _HASTY_SHARE, inherited[block]) / max(len(block.steps), 1)
        found[block] = each - _LAUNCH_WORK
        for step in block.steps:
            if step.instruction.op is ops.while_:
                condition, body = step.blocks
                inherited[body] = each / step.trips if step.trips else 0
                inherited[condition] = max(inherited[body], work[body] * _HASTY_SHARE / (len(body.steps) + 1))
            else:
                inherited |= dict.fromkeys(step.blocks, each)
    return found


def _least_work(step: Step, work: dict[Block, int]) -> int:
    """Too high a guess would slow the program. So it counts the cheapest branch, and no operand that may go unread."""
    x = step.instruction
    if step.blocks:
        inner = [work[block] for block in step.blocks]
        return min(inner) if step.trips is None else step.trips * sum(inner)
    if x.has(Trait.CONTRACTS):
        return _LAUNCH_WORK + x.shape.size * x.reduction_size // _PRODUCTS_PER_WORK
    spaces = (y.update.shape if y.has(Trait.UPDATES) else space_of(y) for y in step.fusion.outputs)
    return _LAUNCH_WORK + sum(leaf.size for space in spaces for leaf in space.leaves())
