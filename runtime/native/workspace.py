"""The memory of one call of native code, and the way back from there to NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.core.graph import Instruction, leaves_in
from ...ir.plan.buffers import Buffer
from ...ir.plan.steps import Step
from ...ir.types.dtypes import KIND
from ...ir.types.layout import flatten, laid_out, unflatten
from ...ir.types.shape import Shape, order_of
from ...ir.values.memory import ALLOCATOR, aligned_size
from ..host.reference import reference_leaves
from ..host.threads import WORKERS
from ..llvm.abi import ARENA, CALLBACK, SCRATCH, SHARED, SLOTS, STRIDE
from ..numpy.kernels import kernel_for

# A call's frame is an array of words. Each thread's scratch lies STRIDE bytes after the last one's. OBJECTS is the
# tuple of arguments and results, and WORK counts towards the next look for Ctrl-C. From SLOTS on come the addresses
# of the buffers outside the arena, those of OBJECTS first.
_KEPT_BELOW = 1 << 26  # bytes; a larger workspace is given back after each call


class Needs(NamedTuple):
    arena_bytes: int
    scratch_bytes: int
    shared_bytes: int
    slots: dict[Buffer, int]
    constants: dict[Buffer, np.ndarray]
    callbacks: Sequence[Step]


class Workspace:
    def __init__(self, needs: Needs) -> None:
        stride = aligned_size(needs.scratch_bytes)
        self._blocks = [ALLOCATOR.allocate(n) for n in (needs.arena_bytes, stride * WORKERS, needs.shared_bytes)]
        self._needs, self._held = needs, dict(needs.constants)  # and later what is fed
        self._kernels: dict[Instruction, Any] = {}
        self._frame = frame = np.zeros(SLOTS + max(needs.slots.values(), default=0) + 1, np.int64)
        frame[[ARENA, SCRATCH, SHARED]] = [block.ctypes.data for block in self._blocks]
        frame[STRIDE], frame[CALLBACK] = stride, id(self)
        for buffer, values in needs.constants.items():
            frame[SLOTS + needs.slots[buffer]] = values.ctypes.data
        self.address, self.reusable = frame.ctypes.data, needs.arena_bytes + needs.shared_bytes <= _KEPT_BELOW

    def __call__(self, number: int, objects: Sequence[np.ndarray]) -> None:
        """Run one instruction on the NumPy path, on the very buffers that native code uses."""
        step = self._needs.callbacks[number]
        x = step.instruction
        read = list(zip(step.reads, leaves_in(x.operands)))
        written = list(zip(step.writes, x.shape.leaves()))
        # One view for each, so that a kernel can tell when it works in place.
        views = {
            leaf: self._view(*leaf, objects) for leaf in (*read, *(leaf for leaf in written if leaf[0].kind != "own"))
        }
        if x not in self._kernels:
            numeric = all(shape.size and KIND[shape.dtype] != "o" for _, shape in (*read, *written))
            self._kernels[x] = kernel_for(x) if numeric else None
        with np.errstate(all="ignore"):
            if kernel := self._kernels[x]:
                kernel(*(views[leaf] for leaf in (*read, *written)))
                return
            for (buffer, shape), value in zip(written, reference_leaves(x, *map(views.__getitem__, read))):
                if buffer.kind == "own":
                    self._held[buffer] = laid_out(value, order_of(shape))
                    self._frame[SLOTS + self._needs.slots[buffer]] = self._held[buffer].ctypes.data
                else:
                    views[buffer, shape][...] = value

    def _view(self, buffer: Buffer, shape: Shape, objects: Sequence[np.ndarray]) -> np.ndarray:
        whole, offset = (buffer.whole, buffer.index) if buffer.whole else (buffer, 0)
        if whole.kind == "none":
            return np.broadcast_to(0, shape.dims)
        if whole.kind == "arena":
            flat = self._blocks[0][whole.index + offset :][: shape.nbytes].view(shape.dtype)
        else:
            array = self._held[whole] if whole in self._held else objects[self._needs.slots[whole]]
            flat = flatten(array, order_of(whole.shape))[offset // shape.dtype.itemsize :][: shape.size]
        return unflatten(flat, shape.dims, order_of(shape))
