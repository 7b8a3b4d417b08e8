"""Fusions as back ends see them: members, and the axes along which all of them can run a tile at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.graph import Instruction
from ..core.regions import cumulative, single_op
from ..ops.indexing import IndexAxes
from ..types.dtypes import BITS, KIND
from ..types.shape import Shape, physical_order

# Ops that only pick other indices into their operand, or have none. A fusion copies them in rather than share them.
VIEWS = frozenset({"broadcast", "slice", "reverse", "bitcast", "transpose", "dynamic-slice", "iota", "constant"})
REDUCERS = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})
SMALL_DOT = 1 << 13  # multiplications


class Tiling(NamedTuple):
    """A tile is a range along each of `sizes`, which go major to minor.

    `axes` gives each member's own axis for each of these; a reduce's count on its operand. A member that it omits is a
    view of an input, or is computed only at the indices that one user asks for. Only an output reduces a tiled axis.
    """

    sizes: tuple[int, ...]
    axes: dict[Instruction, tuple[int, ...]]


class Kernel(NamedTuple):
    """A fusion, or a lone instruction seen as a fusion of one."""

    members: list[Instruction]
    inputs: dict[Instruction, Instruction]  # what members read, and the operand outside that it stands for
    outputs: list[Instruction]
    tiling: Tiling

    @staticmethod
    def of(instruction: Instruction) -> Kernel:
        if instruction.op.name != "fusion":
            space = space_of(instruction)
            axes = physical_order(space)[::-1] if is_tileable(instruction) else ()
            tiling = Tiling(tuple(space.dims[axis] for axis in axes), {instruction: axes})
            return Kernel([instruction], {x: x for x in instruction.operands}, [instruction], tiling)
        (body,) = instruction.regions
        assert body.tiling is not None
        members = [member for member in body if member.op.name not in ("parameter", "tuple")]
        outputs = body.root.operands if body.root.op.name == "tuple" else [body.root]
        return Kernel(members, dict(zip(body.parameters, instruction.operands)), outputs, body.tiling)


def space_of(instruction: Instruction) -> Shape:
    """The array that an instruction loops over."""
    return instruction.operands[0].shape if instruction.op.name == "reduce" else instruction.shape


def is_plain_reduction(instruction: Instruction) -> bool:
    """Whether this reduces one array of real numbers with one associative op."""
    if instruction.op.name not in ("reduce", "reduce-window") or len(instruction.operands) != 2:
        return False
    op = single_op(instruction.regions[0])
    dtype = instruction.shape.dtype
    if op is None or op.name not in REDUCERS:
        return False
    return KIND[dtype] in "bf" or (KIND[dtype] in "iu" and BITS[dtype] >= 8)


def is_view(instruction: Instruction) -> bool:
    name = instruction.op.name
    if name == "bitcast":  # one that splits or joins axes is free only on a dense buffer
        operand = instruction.operands[0].shape
        kept = zip(operand.dims, instruction.axis_maps()[0])
        return operand.dtype == instruction.shape.dtype and all(axis is not None or size == 1 for size, axis in kept)
    return name in VIEWS and (name != "constant" or instruction.shape.size == 1)


def only_names_memory(instruction: Instruction) -> bool:
    """Whether, in a planned graph, its value is in buffers that it does not write."""
    if instruction.op.name == "bitcast":
        return instruction.shape.dtype == instruction.operands[0].shape.dtype
    if instruction.op.name in ("slice", "iota"):
        return instruction.buffers[0].kind in ("part", "none")
    return instruction.op.name in ("parameter", "constant", "tuple", "get-tuple-element", "opt-barrier")


def is_tileable(instruction: Instruction) -> bool:
    """Whether a tile of it can be computed from tiles or views of its operands."""
    op = instruction.op
    if op.name == "reduce":
        return is_plain_reduction(instruction)
    if op.name == "bitcast-convert":
        return instruction.shape.dims == instruction.operands[0].shape.dims
    return op.elementwise or (op.name == "copy" and not instruction.shape.is_tuple) or is_view(instruction)


def is_indexed(x: Instruction) -> bool:
    """Whether native code computes this op element by element, though NumPy cannot do so tile by tile."""
    name = x.op.name
    if name == "dot":
        dims = x.operands[0].shape.dims
        length = math.prod(dims[axis] for axis in x.attrs["lhs_contracting_dims"])
        batch = math.prod(dims[axis] for axis in x.attrs["lhs_batch_dims"])
        # Packed matrices pay only where each element is used several times.
        return x.shape.size * length <= SMALL_DOT or length <= 4 or x.shape.size == batch > 1
    if name == "reduce-window":
        undilated = set(x.attrs["lhs_dilate"]) <= {1}
        return is_plain_reduction(x) and undilated and not cumulative(x.operands[0].shape.dims, x.attrs)
    if name == "scatter":
        return all(map(_is_real_scalar_op, x.regions[0])) and _applies_window_by_window(x)
    return name in ("pad", "gather", "dynamic-update-slice")


def _is_real_scalar_op(x: Instruction) -> bool:
    simple = x.op.elementwise or x.op.name in ("parameter", "constant")
    return simple and not x.shape.is_tuple and x.shape.dims == () and KIND[x.shape.dtype] in "biuf"


def _applies_window_by_window(scatter: Instruction) -> bool:
    """Whether that is the updates' row-major order, wherever two of them can meet."""
    axes, dims = IndexAxes.of(scatter.attrs), scatter.operands[2].shape.dims
    sliding = [at for at, axis in zip(axes.window, axes.spanned(scatter.shape.rank)) if axis in axes.indexed]
    return not any(dims[at] > 1 and later not in axes.window for at in sliding for later in range(at, len(dims)))
