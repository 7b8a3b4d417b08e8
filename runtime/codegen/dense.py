"""The arguments and results that vary in size, and that a program can use without their padding.

Such an array may lie densely at its true size, so that nothing is copied for it. Every step that uses it must stay
within that size. If an inner axis varies, the strides of the axes outside it are worked out at run time. A flag among
the arguments says whether a call has its arrays dense, so the same code takes padded ones too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir.plan.buffers import Buffer
from ...ir.plan.steps import RunTimeExtent
from ...ir.types.shape import Shape, strides_of


class VaryingAxis(NamedTuple):
    """Of an array at its capacity."""

    stride: int  # bytes
    capacity: int
    size: RunTimeExtent

    @property
    def span(self) -> int:
        return self.stride * self.capacity

    def axis_in(self, shape: Shape) -> int | None:
        """The one whose major part it is, in a value that lies in the same memory."""
        spans = (size * stride * shape.dtype.itemsize for size, stride in zip(shape.dims, strides_of(shape)))
        return next((axis for axis, span in enumerate(spans) if span == self.span and shape.dims[axis] > 1), None)


class DenseArrays(NamedTuple):
    axes: Mapping[Buffer, Sequence[VaryingAxis]]
    flag: Buffer | None = None  # an s32 argument
    least_size: int = 1  # that each size parameter must have in such a call


NO_DENSE_ARRAYS = DenseArrays({})
