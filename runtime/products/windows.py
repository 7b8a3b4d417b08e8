"""What a large dot reads: windows of larger arrays if it is fused with slices, and only as far as its extents go."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import scalar_constant
from ...ir.plan.steps import Step
from ...ir.plan.tiling import window_strides
from ...ir.types.dtypes import KIND
from ...ir.types.shape import strides_of
from ..codegen.launcher import Launcher
from ..llvm.conversions import decode, storage_type
from ..llvm.writer import Value
from ..loops import support
from . import dots


def can_read(x: Instruction) -> bool:
    return x.op in (ops.dot, ops.mapped_dot) and not support.computes(x) and dots.applies(x)


def applies(x: Instruction) -> bool:
    return can_read(x.regions[0].root)


def stops_at(x: Instruction, position: int) -> bool:
    return can_read(x) and dots.stops_at(x, position)


def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
    fusion = step.fusion
    (dot,) = fusion.outputs
    pointers = dict(zip(fusion.inputs if step.tiling else dot.operands, operands))
    corners = [_corner(y, pointers) for y in dot.operands]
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


def _corner(x: Instruction, pointers: Mapping[Instruction, Value]) -> Value:
    if x in pointers:
        return pointers[x]
    whole = x.operands[0].shape
    pointer = _corner(x.operands[0], pointers)
    starts: Sequence[Value | int] = x.attrs.get("starts", ())
    if x.op is ops.dynamic_slice:
        room = (size - window for size, window in zip(whole.dims, x.shape.dims))
        starts = [_clamped(start, most, pointers) for start, most in zip(x.operands[1:], room)]
    for start, stride in zip(starts, strides_of(whole)):
        pointer = pointer.offset(start * (stride * whole.dtype.itemsize))
    return pointer


def _clamped(x: Instruction, most: int, pointers: Mapping[Instruction, Value]) -> Value | int:
    if x not in pointers or not most:
        return min(max(int(scalar_constant(x) or 0), 0), most)
    f = pointers[x].function
    dtype = x.shape.dtype
    start = decode(f.load(pointers[x], storage_type(dtype)), dtype).resize("i64", KIND[dtype] == "i")
    return f.intrinsic("umin", f.intrinsic("smax", start, 0) if KIND[dtype] == "i" else start, most)
