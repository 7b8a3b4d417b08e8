"""The steps that native code leaves to Python: users' kernels, callbacks and feeds, and any op with no lowering."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.core.graph import leaves_in
from ...ir.plan.buffers import Buffer
from ...ir.plan.steps import Plan, Step
from ...ir.types.dtypes import KIND
from ...ir.types.layout import flatten, laid_out, unflatten
from ...ir.types.shape import Shape, order_of
from ..host.reference import reference_leaves
from ..numpy.blocks import Kernel
from ..numpy.kernels import kernel_for
from .artifact import Artifact
from .slots import slots_of


class HostSteps:
    """Runs them on the very buffers that native code uses. `slots` is that part of the call's frame."""

    def __init__(self, plan: Plan, artifact: Artifact, arena: np.ndarray, slots: np.ndarray) -> None:
        self._steps = list(plan.entry.all_steps())
        self._kernels = {number: _kernel(self._steps[number]) for number in artifact.manifest.host_steps}
        self._arena = arena
        self._slots = slots
        self._slot_of = slots_of(plan)
        self._held = dict(zip(plan.constants, artifact.constants))  # the bytes of these, and later of what is fed

    def __call__(self, number: int, objects: Sequence[np.ndarray]) -> None:
        """`objects` are the call's arguments and results."""
        step = self._steps[number]
        x = step.instruction
        read = list(zip(step.reads, leaves_in(x.operands)))
        written = list(zip(step.writes, x.shape.leaves()))
        # One view for each, so that a kernel can tell when it works in place.
        in_memory = (*read, *(leaf for leaf in written if leaf[0].kind != "own"))
        views = {leaf: self._view(*leaf, objects) for leaf in in_memory}
        with np.errstate(all="ignore"):
            if kernel := self._kernels[number]:
                kernel(*(views[leaf] for leaf in (*read, *written)))
                return
            for (buffer, shape), value in zip(written, reference_leaves(x, *map(views.__getitem__, read))):
                if buffer.kind == "own":
                    self._held[buffer] = bytes_of(value, shape)
                    self._slots[self._slot_of[buffer]] = self._held[buffer].ctypes.data
                else:
                    views[buffer, shape][...] = value

    def _view(self, buffer: Buffer, shape: Shape, objects: Sequence[np.ndarray]) -> np.ndarray:
        owner = buffer.owner
        if owner.kind == "none":
            return np.broadcast_to(0, shape.dims)
        if owner.kind == "arena":
            memory = self._arena[owner.index :]
        elif owner in self._held:
            memory = self._held[owner]
        else:
            memory = flatten(objects[self._slot_of[owner]], order_of(owner.shape)).view(np.uint8)
        return unflatten(memory[buffer.offset :][: shape.nbytes].view(shape.dtype), shape.dims, order_of(shape))


def bytes_of(values: np.ndarray, shape: Shape) -> np.ndarray:
    """An array's memory in the layout of `shape`. It is not copied if it lies so already."""
    order = order_of(shape)
    aligned = np.require(laid_out(values, order), requirements=["ALIGNED"])
    return np.ascontiguousarray(flatten(aligned, order)).view(np.uint8)


def _kernel(step: Step) -> Kernel | None:
    x = step.instruction
    numeric = all(shape.size and KIND[shape.dtype] != "o" for shape in leaves_in([x, *x.operands]))
    return kernel_for(x) if numeric else None
