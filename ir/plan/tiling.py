"""Fusions as back ends see them: members, and the axes along which all of them can run a tile at a time."""

from __future__ import annotations

from typing import NamedTuple

from .. import ops
from ..core.graph import Instruction
from ..core.regions import single_op
from ..core.traits import Trait
from ..types.dtypes import BITS, KIND
from ..types.shape import Ints, Shape, physical_order, strides_of


class Tiling(NamedTuple):
    """A tile is a range along each of `sizes`, which go major to minor.

    `axes` gives each member's own axis for each of these; a reduce's count on its operand. A member that it omits is a
    view of an input, or is computed only at the indices that one user asks for. Only an output reduces a tiled axis.

    For `x / x.sum(1, keepdims=True)` on f32[500,64], `sizes` is (500,) and every member has the axes (0,):
    a tile is some whole rows.
    """

    sizes: tuple[int, ...]
    axes: dict[Instruction, tuple[int, ...]]


class FusionBody(NamedTuple):
    """A fusion, or a lone instruction seen as a fusion of one."""

    members: list[Instruction]
    inputs: dict[Instruction, Instruction]  # what members read, and the operand outside that it stands for
    outputs: list[Instruction]
    tiling: Tiling

    @staticmethod
    def of(instruction: Instruction, tiling: Tiling | None = None) -> FusionBody:
        """`tiling` is the one that a fusion instruction was made with."""
        if instruction.op is not ops.fusion:
            space = space_of(instruction)
            axes = physical_order(space)[::-1] if is_tileable(instruction) else ()
            tiling = Tiling(tuple(space.dims[axis] for axis in axes), {instruction: axes})
            return FusionBody([instruction], {x: x for x in instruction.operands}, [instruction], tiling)
        assert tiling is not None
        (body,) = instruction.regions
        members = [member for member in body if member.op not in (ops.parameter, ops.tuple_)]
        outputs = body.root.operands if body.root.op is ops.tuple_ else [body.root]
        return FusionBody(members, dict(zip(body.parameters, instruction.operands)), outputs, tiling)


def space_of(instruction: Instruction) -> Shape:
    """The array that an instruction loops over."""
    return instruction.operands[0].shape if instruction.op is ops.reduce else instruction.shape


def is_plain_reduction(instruction: Instruction) -> bool:
    """Whether this reduces one array of real numbers with one associative op."""
    if not instruction.has(Trait.REDUCES) or len(instruction.operands) != 2:
        return False
    op = single_op(instruction.regions[0])
    if op is None or Trait.ASSOCIATIVE not in op.traits:
        return False
    dtype = instruction.shape.dtype
    return KIND[dtype] in "bf" or (KIND[dtype] in "iu" and BITS[dtype] >= 8)


def is_view(instruction: Instruction) -> bool:
    """Whether it costs nothing to compute where it is read. A fusion copies such an op in, rather than share it."""
    op = instruction.op
    if op is ops.bitcast:  # one that splits or joins axes is free only on a dense buffer
        operand = instruction.operands[0].shape
        kept = zip(operand.dims, instruction.index_maps()[0].along)
        return operand.dtype == instruction.shape.dtype and all(axis is not None or size == 1 for size, axis in kept)
    return Trait.VIEW in op.traits and (op is not ops.constant or instruction.shape.size == 1)


def reads_in_step(instruction: Instruction) -> bool:
    """Whether each element of it is computed from its operands' elements at the same position, and from scalars."""
    op = instruction.op
    if op is ops.bitcast_convert:
        return instruction.shape.dims == instruction.operands[0].shape.dims
    return op.elementwise or (op is ops.copy and not instruction.shape.is_tuple)


def is_tileable(instruction: Instruction) -> bool:
    """Whether a tile of it can be computed from tiles or views of its operands."""
    if instruction.op is ops.reduce:
        return is_plain_reduction(instruction)
    return reads_in_step(instruction) or is_view(instruction)


def contiguous_offset(x: Instruction) -> int | None:
    """Where in its operand's bytes a slice starts, if it is one stretch of them."""
    if x.op is not ops.slice_ or not x.shape.size or x.shape.dtype.hasobject:
        return None
    steps = strides_of(x.operands[0].shape)
    if any(strides_of(x.shape)[axis] != steps[axis] * x.attrs["strides"][axis] for axis in physical_order(x.shape)):
        return None
    return sum(start * step for start, step in zip(x.attrs["starts"], steps)) * x.shape.dtype.itemsize


def window_strides(x: Instruction) -> Ints | None:
    """Those of a slice, or of bitcasts of one, in the array that it is taken from. None if it has none."""
    source = x.operands[0]
    if x.op is not ops.bitcast:
        return strides_of(source.shape) if set(x.attrs.get("strides", ())) <= {1} else None
    strides = window_strides(source) if x.shape.dtype == source.shape.dtype else None
    dense = strides_of(source.shape)
    if strides and all(strides[axis] == dense[axis] for axis in physical_order(source.shape)):
        return strides_of(x.shape)
    if not strides or not is_view(x):
        return None
    moved = dict(zip(x.axis_maps()[0], strides))
    return tuple(moved.get(axis, 0) for axis in range(x.shape.rank))
