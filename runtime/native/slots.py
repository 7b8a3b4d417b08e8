"""Which of the frame's slots holds the address of each buffer outside the arena."""

from __future__ import annotations

from ...ir.plan.buffers import Buffer
from ...ir.plan.steps import Plan


def fed_buffers(plan: Plan) -> list[Buffer]:
    """Those whose memory a host step brings, as an infeed does."""
    written = (buffer for step in plan.entry.all_steps() for buffer in step.writes)
    return list(dict.fromkeys(buffer for buffer in written if buffer.kind == "own"))


def slots_of(plan: Plan) -> dict[Buffer, int]:
    """A donated argument is its result's buffer too, and goes by the result's slot."""
    buffers = (*plan.arguments, *plan.results, *plan.constants, *fed_buffers(plan))
    return {buffer: slot for slot, buffer in enumerate(buffers)}
