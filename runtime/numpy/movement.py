"""Copies of large arrays, on threads, and padding."""

from __future__ import annotations

import numpy as np

from ...ir.core.graph import Instruction
from ...ir.ops.movement import pad_slices, padded_size
from ...ir.types.dtypes import Array, unsigned_type
from ...ir.types.layout import inverse, memory_order
from ...ir.types.shape import Ints
from .blocks import Kernel, blockwise

LARGE_COPY = 1 << 14  # elements


def copy(x: Array, out: Array) -> None:
    """`x` broadcasts to `out`, and has its type."""
    if out.size < LARGE_COPY:
        out[...] = x
        return
    if out.itemsize <= 2:  # ml_dtypes's own loop is slow
        bits = unsigned_type(x.dtype)
        x = x.view(bits)
        out = out.view(bits)
    blockwise(_copy_block, x, out)


def _copy_block(x: Array, out: Array) -> None:
    minor = next((axis for axis in memory_order(out) if out.shape[axis] > 1), None)
    if minor is not None and x.strides[minor] and not x.strides[minor] % 1024 and out.shape[minor] > 16:
        # Elements this far apart compete for a few cache lines. A copy with longer rows takes them out of step.
        order = memory_order(x)[::-1]
        *outer, row = (x.shape[axis] for axis in order)
        staged = np.empty((*outer, row + 16), x.dtype)[..., :row].transpose(inverse(order))
        staged[...] = x
        x = staged
    out[...] = x


class Padding:
    """Where an array's elements land once it is dilated and padded. Negative padding drops some."""

    def __init__(self, dims: Ints, low: Ints, high: Ints, interior: Ints) -> None:
        self.dims = tuple(map(padded_size, dims, low, high, interior))
        self.kept, self.placed = pad_slices(dims, low, high, interior)
        self._gaps: list[tuple[slice, ...]] = []
        for axis, (size, placed, holes) in enumerate(zip(self.dims, self.placed, interior)):
            edges = [slice(0, size)] if holes else [slice(0, placed.start), slice(placed.stop, size)]
            self._gaps += [(*[slice(None)] * axis, edge) for edge in edges if edge.start < edge.stop]

    def fill_gaps(self, out: Array, value: Array | int) -> None:
        """It may write where the elements go, too."""
        for gap in self._gaps:
            out[gap] = value


def pad_kernel(instruction: Instruction) -> Kernel | None:
    x = instruction.operands[0].shape
    attrs = instruction.attrs
    if not x.rank:
        return None
    padding = Padding(x.dims, attrs["low"], attrs["high"], attrs["interior"])

    def pad(x: Array, value: Array, out: Array) -> None:
        padding.fill_gaps(out, value)
        copy(x[padding.kept], out[padding.placed])

    return pad
