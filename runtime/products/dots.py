"""Dots that are too large for a loop nest, as matrix products."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.products import dot_axes, mapped_operand
from ...ir.plan.steps import Step
from ...ir.types.shape import Ints, Shape, strides_of
from ..codegen.launcher import Launcher
from ..llvm.writer import Value
from . import gemm
from .elements import lesser
from .mapped import MappedOperand, is_elementwise
from .matrices import Matrices, Product, axes_of, in_order
from .pairs import in_pairs, unless_tiny

_VALID_MULTIPLE = 16

# How much of some axes is needed, as an i64 from 1 to the axis's size, by ("result", axis) or ("contracted", position).
# A product may compute more of its result. Along a contracted axis, for which `stops_at` must hold, the operands
# are valid up to the next multiple of `_VALID_MULTIPLE`, and their products are zero between the limit and there.
AxisLimits = Mapping[tuple[str, int], Value]


def applies(x: Instruction) -> bool:
    return gemm.accumulation_type(x) is not None and all(map(is_elementwise, x.regions))


def emit(
    launcher: Launcher,
    step: Step,
    operands: Sequence[Value],
    results: Sequence[Value],
    limits: AxisLimits | None = None,
    strides: Sequence[Ints] | None = None,
) -> None:
    """Operands that lie in larger arrays come with those arrays' `strides`."""
    x = step.instruction
    strides = strides or [strides_of(y.shape) for y in x.operands]
    product = _as_product(x, strides)
    lhs, rhs, *_ = map(_behind_bitcasts, x.operands)
    is_symmetric = lhs is rhs and product.a == product.b.transposed
    # Past a limit lie stale numbers, which must not decide the order of a sum.
    paired = None if limits else in_pairs(product, launcher.unit.machine)

    def multiply(alarm: Value | None) -> None:
        chosen = product if paired is None or alarm is None else paired
        pointers = [*operands, *([alarm] if x.regions and alarm is not None else []), *results]
        gemm.multiply(launcher, chosen, pointers, _limits_of(x, chosen, limits or {}), is_symmetric)

    if paired:
        unless_tiny(launcher, x, operands, multiply, strides)
    else:
        multiply(None)


def _behind_bitcasts(x: Instruction) -> Instruction:
    while x.op is ops.bitcast:
        x = x.operands[0]
    return x


def stops_at(x: Instruction, position: int) -> bool:
    """Whether the product can keep to a limit on this contracted axis, given the operands' layouts."""
    rhs = x.operands[1].shape
    contracted = x.attrs["rhs_contracting_dims"]
    return rhs.dims[contracted[position]] == 1 or _major(rhs, contracted) == contracted[position]


def _major(shape: Shape, axes: Sequence[int]) -> int | None:
    return max((axis for axis in axes if shape.dims[axis] > 1), key=strides_of(shape).__getitem__, default=None)


def _limits_of(x: Instruction, product: Product, limits: AxisLimits) -> list[Value | None]:
    """On each of the product's sizes. Only the major one of the axes that a size runs over can shorten it."""
    lhs, rhs, *_, out = (y.shape for y in (*x.operands, x))
    left = dot_axes("lhs", lhs.rank, x.attrs)
    edges = 0, len(left.batch), len(left.batch + left.free), out.rank
    found: list[Value | None] = [None] * 4
    for at, (size, group) in enumerate(zip(product.sizes, itertools.pairwise(edges))):
        axis = _major(out, range(*group))
        if axis is not None and ("result", axis) in limits:
            found[at] = limits["result", axis] * (size // out.dims[axis])
    if x.regions:  # its other axes are in the order of its parts
        return [None, found[1], None, None]
    contracted = x.attrs["rhs_contracting_dims"]
    axis = _major(rhs, contracted)
    if axis is not None and (limit := limits.get(("contracted", contracted.index(axis)))) is not None:
        valid = lesser((limit + (_VALID_MULTIPLE - 1)) & -_VALID_MULTIPLE, rhs.dims[axis])
        found[3] = valid * product.sizes[3] // rhs.dims[axis]  # pairs count once
    return found


def _as_product(x: Instruction, strides: Sequence[Ints]) -> Product:
    wide = gemm.accumulation_type(x)
    assert wide is not None
    lhs, *parts = (y.shape for y in x.operands)
    rhs = mapped_operand(parts, *x.regions) if x.regions else parts[0]
    out = x.shape
    left = dot_axes("lhs", lhs.rank, x.attrs)
    right = dot_axes("rhs", rhs.rank, x.attrs)
    of_lhs = functools.partial(axes_of, lhs, strides=strides[0])
    out_axes = axes_of(out, range(out.rank))
    first_row = len(left.batch)
    first_column = first_row + len(left.free)
    c_rows, a_rows = in_order(out_axes[first_row:first_column], of_lhs(left.free))
    if x.regions:
        operand = MappedOperand(x.regions[0], parts, strides[1:])
        batch, (a_batch, c_batch) = operand.in_order(right.batch, of_lhs(left.batch), out_axes[:first_row])
        columns, (c_columns,) = operand.in_order(right.free, out_axes[first_column:])
        rows, (a_columns,) = operand.in_order(right.contracting, of_lhs(left.contracting))
        mapped, b_axes = operand.elements(batch, rows, columns)
        b = Matrices.of(rhs.dtype, *b_axes)._replace(mapped=mapped)
    else:
        of_rhs = functools.partial(axes_of, rhs, strides=strides[1])
        c_batch, a_batch, b_batch = in_order(out_axes[:first_row], of_lhs(left.batch), of_rhs(right.batch))
        c_columns, b_columns = in_order(out_axes[first_column:], of_rhs(right.free))
        b_rows, a_columns = in_order(of_rhs(right.contracting), of_lhs(left.contracting))
        b = Matrices.of(rhs.dtype, b_batch, b_rows, b_columns)
    a = Matrices.of(lhs.dtype, a_batch, a_rows, a_columns)
    return Product(wide, a, b, Matrices.of(out.dtype, c_batch, c_rows, c_columns))
