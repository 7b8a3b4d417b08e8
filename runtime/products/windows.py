"""What a large dot reads: windows of larger arrays if it is fused with slices, and only as far as its extents go."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import scalar_constant
from ...ir.plan.steps import Step
from ...ir.plan.tiling import window_strides
from ...ir.types.shape import strides_of
from ..codegen.launcher import Launcher, Pointer, Pointers
from ..loops import support
from . import dots


def can_read(x: Instruction) -> bool:
    return x.op in (ops.dot, ops.mapped_dot) and not support.computes(x) and dots.applies(x)


def applies(x: Instruction) -> bool:
    return can_read(x.regions[0].root)


def stops_at(x: Instruction, position: int) -> bool:
    return can_read(x) and dots.stops_at(x, position)


def emit(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    fusion = step.fusion
    (dot,) = fusion.outputs
    pointers = dict(zip(fusion.inputs if step.tiling else dot.operands, operands))
    corners = [_corner(launcher, y, pointers) for y in dot.operands]
    strides = [strides_of(y.shape) if y in pointers else window_strides(y) or () for y in dot.operands]
    axes = [(("result", axis), size) for axis, size in enumerate(dot.shape.dims)]
    axes += [
        (("contracted", at), dot.operands[0].shape.dims[axis])
        for at, axis in enumerate(dot.attrs["lhs_contracting_dims"])
    ]
    limits = {
        axis: launcher.extent(extent, size) for (axis, size), extent in zip(axes, step.extents.get(dot, ())) if extent
    }
    dots.emit(launcher, dataclasses.replace(step, instruction=dot, tiling=None), corners, results, limits, strides)


def _corner(launcher: Launcher, x: Instruction, pointers: Mapping[Instruction, Pointer]) -> Pointer:
    if x in pointers:
        return pointers[x]
    whole = x.operands[0].shape
    pointer = _corner(launcher, x.operands[0], pointers)
    strides = [stride * whole.dtype.itemsize for stride in strides_of(whole)]
    if x.op is not ops.dynamic_slice:
        return pointer.offset(sum(map(operator.mul, x.attrs.get("starts", ()), strides)))
    for start, stride, most in zip(x.operands[1:], strides, map(operator.sub, whole.dims, x.shape.dims)):
        if start in pointers and most:
            pointer = launcher.moved_by(pointer, stride, pointers[start], start.shape.dtype, most)
        else:
            pointer = pointer.offset(min(max(int(scalar_constant(start) or 0), 0), most) * stride)
    return pointer
