"""Where a plan's buffers lie for a call: which of the frame's slots holds the address of each one outside the arena."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from ...ir.core.graph import leaves_in
from ...ir.plan.buffers import Buffer
from ...ir.plan.steps import Plan, Step
from ...ir.support.callbacks import CallbackKernel
from ...ir.types.dtypes import KIND
from ...ir.types.shape import Shape
from ..host.reference import reference_leaves
from ..numpy.kernels import kernel_for
from .host_steps import HostStep, Place


def fed_buffers(plan: Plan) -> list[Buffer]:
    """Those whose memory a host step brings, as an infeed does."""
    written = (buffer for step in plan.entry.all_steps() for buffer in step.writes)
    return list(dict.fromkeys(buffer for buffer in written if buffer.kind == "own"))


def slots_of(plan: Plan) -> dict[Buffer, int]:
    """A donated argument is its result's buffer too, and goes by the result's slot."""
    buffers = (*plan.arguments, *plan.results, *plan.constants, *fed_buffers(plan))
    return {buffer: slot for slot, buffer in enumerate(buffers)}


def host_steps_of(plan: Plan, numbers: Iterable[int]) -> dict[int, HostStep]:
    steps = list(plan.entry.all_steps())
    slots = slots_of(plan)
    return {number: _host_step(steps[number], slots) for number in numbers}


def _host_step(step: Step, slots: Mapping[Buffer, int]) -> HostStep:
    def place(buffer: Buffer, shape: Shape) -> Place:
        owner = buffer.owner
        if owner.kind == "arena":
            return Place(None, owner.index + buffer.offset, shape)
        return Place(slots[owner], buffer.offset, shape, is_fed=buffer.kind == "own")

    x = step.instruction
    reads = list(map(place, step.reads, leaves_in(x.operands)))
    writes = list(map(place, step.writes, x.shape.leaves()))
    if isinstance(x.op.kernel, CallbackKernel):
        return HostStep(reads, writes, x.op.kernel)
    is_numeric = all(shape.size and KIND[shape.dtype] != "o" for shape in leaves_in([x, *x.operands]))
    if is_numeric and (kernel := kernel_for(x)):
        return HostStep(reads, writes, kernel, takes_results=True)
    return HostStep(reads, writes, functools.partial(reference_leaves, x))
