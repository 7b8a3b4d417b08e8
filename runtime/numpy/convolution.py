"""Convolutions as matrix products: patches of the input are gathered block by block, in cache, on threads."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...ir.core.graph import Instruction
from ...ir.ops.products import accumulator_type, matmul
from ...ir.types.dtypes import KIND, Array
from ...ir.types.shape import strides_of
from ..host.threads import WORKERS, parallel, serial_blas
from .blocks import TILE, Kernel, blocks, scratch
from .movement import Padding
from .narrow import converted, converter

_MIN_PATCHES = 256  # in a block: each product packs the filters anew


class _Convolution:
    """Arrays are seen as [batch, feature, *spatial], and the filters as [output, input, *spatial]."""

    def __init__(self, instruction: Instruction) -> None:
        self.attrs = attrs = instruction.attrs
        lhs, rhs, out = (*(operand.shape for operand in instruction.operands), instruction.shape)
        self.wide = accumulator_type(lhs.dtype, rhs.dtype, out.dtype)
        batch, features, *sizes = (lhs.dims[axis] for axis in attrs["lhs_spec"])
        outputs, inputs, *window = (rhs.dims[axis] for axis in attrs["rhs_spec"])
        positions = [batch, *(out.dims[axis] for axis in attrs["out_spec"][2:])]
        self.groups = attrs["feature_group_count"]
        self.depth = inputs * math.prod(window)
        self.features_last = inputs >= 8 and strides_of(lhs)[attrs["lhs_spec"][1]] == 1
        self.patches_dims = (self.groups, inputs, *window, *positions)

        low, high = (0, 0, *attrs["pad_low"]), (0, 0, *attrs["pad_high"])
        interior = (0, 0, *(step - 1 for step in attrs["lhs_dilate"]))
        self.padding = Padding((batch, features, *sizes), low, high, interior)
        self.is_padded = any(low + high + interior)
        self.flips = (..., *(slice(None, None, -1 if flipped else 1) for flipped in attrs["rhs_reversal"]))

        count = max(TILE // (self.groups * self.depth), _MIN_PATCHES)
        self.blocks = blocks(positions, range(len(positions))[::-1], count)
        self.patches_size = min(count, math.prod(positions)) * self.groups * self.depth
        self.workers = min(WORKERS, len(self.blocks))
        elements = self.workers * (self.patches_size + count * outputs) + math.prod(self.padding.dims) + rhs.size
        self.scratch_bytes = elements * self.wide.itemsize

    def __call__(self, lhs: Array, rhs: Array, out: Array) -> None:
        patches = self._patches(self._padded(lhs.transpose(self.attrs["lhs_spec"])))
        filters = self._filters(rhs.transpose(self.attrs["rhs_spec"])[self.flips])
        out = out.transpose(self.attrs["out_spec"]).swapaxes(0, 1)
        memory = scratch((self.workers, self.patches_size), self.wide)

        def run(worker: int, index: int) -> None:
            block = (..., *self.blocks[index])
            self._multiply(filters, self._gathered(patches[block], memory[worker]), out[block])

        with serial_blas:
            parallel(run, len(self.blocks))

    def _padded(self, x: Array) -> Array:
        if not self.is_padded and x.dtype == self.wide:
            return x
        order = (0, *range(2, x.ndim), 1) if self.features_last else tuple(range(x.ndim))
        padded = scratch(self.padding.dims, self.wide, order[::-1])
        self.padding.fill_gaps(padded, 0)
        converter(x.dtype, self.wide)(x[self.padding.kept], padded[self.padding.placed])
        return padded

    def _patches(self, x: Array) -> Array:
        """A view: [group, input, *window, batch, *position]."""
        batch, feature, *spatial = x.strides
        window = (step * dilation for step, dilation in zip(spatial, self.attrs["rhs_dilate"]))
        position = (step * stride for step, stride in zip(spatial, self.attrs["window_stride"]))
        return as_strided(x, self.patches_dims, (feature * self.patches_dims[1], feature, *window, batch, *position))

    def _filters(self, rhs: Array) -> Array:
        """[group, output, depth], with the depth in the order of the patches."""
        rhs = converted(np.moveaxis(rhs, 1, -1) if self.features_last else rhs, self.wide)
        filters = rhs.reshape(self.groups, -1, self.depth)
        return filters if rhs.itemsize in filters.strides[1:] else filters.copy()

    def _gathered(self, patches: Array, memory: Array) -> Array:
        """[group, depth, position], copied so that the input is read along its minor axis."""
        if self.features_last:
            first_position = len(self.padding.dims)
            patches = patches.transpose(0, *range(first_position, patches.ndim), *range(2, first_position), 1)
        dense = memory[: patches.size].reshape(patches.shape)
        dense[...] = patches
        if self.features_last:
            return dense.reshape(self.groups, -1, self.depth).swapaxes(1, 2)
        return dense.reshape(self.groups, self.depth, -1)

    def _multiply(self, filters: Array, patches: Array, out: Array) -> None:
        """`out` is [output, batch, *position]."""
        if out.dtype == self.wide and (out[0].flags.c_contiguous or np.moveaxis(out, 0, -1).flags.c_contiguous):
            matmul(filters, patches, out.reshape(*filters.shape[:2], -1))
        else:
            converter(self.wide, out.dtype)(matmul(filters, patches).reshape(out.shape), out)


def convolution_kernel(instruction: Instruction) -> Kernel | None:
    shapes = (*(operand.shape for operand in instruction.operands), instruction.shape)
    inexact = KIND[accumulator_type(*(shape.dtype for shape in shapes))] in "fc"
    if inexact and instruction.attrs["batch_group_count"] == 1 and all(shape.size for shape in shapes):
        return _Convolution(instruction)
    return None


def convolution_scratch(instruction: Instruction) -> int:
    kernel = convolution_kernel(instruction)
    return kernel.scratch_bytes if isinstance(kernel, _Convolution) else 0
