"""Ops that leave some axes alone (sorts, windows, argmax): these run block by block along those axes, on threads."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np

from ...ir import ops
from ...ir.core import regions
from ...ir.core.graph import Instruction
from ...ir.core.registry import apply
from ...ir.ops.reductions import SHORT_RUN, ufunc_of
from ...ir.ops.windows import WindowAxis, padded, window_axes
from ...ir.types.convert import widen
from ...ir.types.dtypes import KIND, Array
from ...ir.types.shape import order_of
from ...ir.types.tuples import leaves_of
from ..host.threads import parallel
from .blocks import TILE, Kernel, blocks, has_negative_zero


def by_reference(instruction: Instruction) -> Kernel:
    op = instruction.op
    attrs = instruction.attrs
    count = len(instruction.operands)

    def kernel(*arrays: Array) -> None:
        for out, value in zip(arrays[count:], leaves_of(apply(op, arrays[:count], attrs))):
            out[...] = value

    return kernel


def _in_blocks(instruction: Instruction, kernel: Kernel, touched: Collection[int]) -> Kernel:
    x = instruction.operands[0].shape
    pieces = blocks(x.dims, [axis for axis in order_of(x) if axis not in touched])
    if len(pieces) < 2:
        return kernel

    def part(array: Array, block: tuple[slice, ...]) -> Array:
        if array.ndim == len(block):
            return array[block]
        return array[tuple(cut for axis, cut in enumerate(block) if axis not in touched)] if array.ndim else array

    def in_pieces(*arrays: Array) -> None:
        parallel(lambda _, i: kernel(*(part(array, pieces[i]) for array in arrays)), len(pieces))

    return in_pieces


def sort_kernel(instruction: Instruction) -> Kernel | None:
    x = instruction.operands[0].shape
    axis = instruction.attrs.get("dimension", x.rank - 1)
    return _in_blocks(instruction, by_reference(instruction), [axis]) if x.size > TILE else None


def window_kernel(instruction: Instruction) -> Kernel | None:
    """For reduce-window and select-and-scatter."""
    if not all(leaf.size for leaf in (instruction.operands[0].shape, *instruction.shape.leaves())):
        return None
    window = window_axes(instruction.attrs)
    touched = [axis for axis in order_of(instruction.operands[0].shape) if window[axis] != WindowAxis(1, 1, 0, 0)]
    return _in_blocks(instruction, _pooling(instruction, window, touched) or by_reference(instruction), touched)


def _pooling(instruction: Instruction, window: list[WindowAxis], touched: list[int]) -> Kernel | None:
    """Short windows, one axis at a time. The major axis goes first: it shrinks the array along unbroken runs."""
    ufunc = ufunc_of(instruction.attrs["to_apply"]) if instruction.op is ops.reduce_window else None
    if ufunc not in (np.add, np.maximum, np.minimum) or KIND[instruction.shape.dtype] != "f":
        return None
    start = regions.scalar_constant(instruction.operands[1])
    neutral = {np.add: 0, np.maximum: -np.inf, np.minimum: np.inf}[ufunc]
    if start is None or widen(start) != neutral or any(axis.size > SHORT_RUN for axis in window):
        return None
    reference = by_reference(instruction)
    counts = instruction.shape.dims

    def taps(x: Array, number: int) -> list[Array]:
        axis = window[number]
        before = [slice(None)] * number
        offsets = range(0, axis.span, axis.rhs_dilate)
        return [x[(*before, slice(at, at + counts[number] * axis.stride, axis.stride))] for at in offsets]

    def kernel(x: Array, init: Array, out: Array) -> None:
        if ufunc is not np.add and has_negative_zero(widen(x)):
            reference(x, init, out)
            return
        x = padded(widen(x), widen(init), window)
        for number in reversed(touched):
            x = functools.reduce(ufunc, taps(x, number))
        out[...] = x + widen(init) if ufunc is np.add else x

    return kernel


def argmax_kernel(instruction: Instruction) -> Kernel | None:
    if not (name := regions.arg_reduction(instruction)):
        return None
    (axis,) = instruction.attrs["dimensions"]
    find = getattr(np, name)
    reference = by_reference(instruction)

    def kernel(x: Array, _iota: Array, worst: Array, zero: Array, values: Array, indices: Array) -> None:
        first = find(widen(x), axis, keepdims=True)
        values[...] = np.take_along_axis(x, first, axis).squeeze(axis)
        indices[...] = first.squeeze(axis)
        if KIND[x.dtype] == "f" and not values.all():  # of zeros that tie, the body keeps the last one's sign
            iota = apply(ops.iota, (), {"dtype": indices.dtype, "dims": x.shape, "iota_dimension": axis})
            reference(x, iota, worst, zero, values, indices)

    return _in_blocks(instruction, kernel, [axis])
