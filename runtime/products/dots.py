"""Dots that are too large for a loop nest, as matrix products."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

from ...ir.core.graph import Instruction, behind_bitcasts
from ...ir.ops.products import dot_axes, mapped_operand
from ...ir.plan.steps import Step
from ...ir.types.shape import Ints, strides_of
from ..codegen.launcher import Launcher, Pointer, Pointers
from . import gemm
from .limits import Limit, Stop, limited
from .mapped import MappedOperand, is_elementwise
from .matrices import Matrices, Product, StridedAxes, StridedAxis, axes_of
from .pairs import in_pairs

# How much of some axes is needed, as an i64 from 1 to the axis's size, by ("result", axis) or ("contracted", position).
# A product may compute more of its result. Along a contracted axis, for which `stops_at` must hold, the operands
# are valid up to the next multiple of `WHOLE_VECTORS`, and their products are zero between the limit and there.
AxisLimits = Mapping[tuple[str, int], Stop]


def applies(x: Instruction) -> bool:
    return gemm.accumulation_type(x) is not None and all(map(is_elementwise, x.regions))


def emit(
    launcher: Launcher,
    step: Step,
    operands: Pointers,
    results: Pointers,
    limits: AxisLimits | None = None,
    strides: Sequence[Ints] | None = None,
) -> None:
    """Operands that lie in larger arrays come with those arrays' `strides`."""
    x = step.instruction
    strides = strides or [strides_of(y.shape) for y in x.operands]
    limits = limits or {}
    product, on_sizes = _as_product(x, strides, limits)
    lhs, rhs, *_ = map(behind_bitcasts, x.operands)
    is_symmetric = lhs is rhs and product.a == product.b.transposed
    meets_stale = bool(limits) if x.regions else on_sizes[3] and on_sizes[3].is_inner
    paired = None if meets_stale else in_pairs(product, launcher.unit.machine)

    def multiply(alarm: Pointer | None) -> None:
        chosen = product if paired is None or alarm is None else paired
        pointers = [*operands, *([alarm] if x.regions and alarm is not None else []), *results]
        gemm.multiply(launcher, chosen, pointers, on_sizes, is_symmetric)

    if paired:
        stops = [_stops_of(x, slot, limits) for slot in (0, 1) if limits]
        gemm.unless_tiny(launcher, x, operands, multiply, strides, stops)
    else:
        multiply(None)


def _stops_of(x: Instruction, slot: int, limits: AxisLimits) -> list[Stop]:
    """Along each axis of an operand."""
    contracted = x.attrs[("lhs_contracting_dims", "rhs_contracting_dims")[slot]]
    return [
        limits.get(("contracted", contracted.index(axis)) if along is None else ("result", along))
        for axis, along in enumerate(x.axis_maps()[slot])
    ]


def stops_at(x: Instruction, position: int) -> bool:
    """Whether the product can keep to a limit on this contracted axis, given the operands' layouts.

    Vectors along an inner axis would have to know its size.
    """
    lhs, rhs = (y.shape for y in x.operands)
    contracted = x.attrs["rhs_contracting_dims"]
    left, right = x.attrs["lhs_contracting_dims"][position], contracted[position]
    major = max((axis for axis in contracted if rhs.dims[axis] > 1), key=strides_of(rhs).__getitem__, default=None)
    return rhs.dims[right] == 1 or right == major or 1 not in (strides_of(lhs)[left], strides_of(rhs)[right])


def _as_product(x: Instruction, strides: Sequence[Ints], limits: AxisLimits) -> tuple[Product, list[Limit | None]]:
    """With the limit on each of its sizes."""
    wide = gemm.accumulation_type(x)
    assert wide is not None
    lhs, *parts = (y.shape for y in x.operands)
    rhs = mapped_operand(parts, *x.regions) if x.regions else parts[0]
    out = x.shape
    left = dot_axes("lhs", lhs.rank, x.attrs)
    right = dot_axes("rhs", rhs.rank, x.attrs)
    of_lhs = functools.partial(axes_of, lhs, strides=strides[0])
    edges = itertools.pairwise((0, len(left.batch), len(left.batch + left.free), out.rank))
    batch, rows, columns = (range(*pair) for pair in edges)

    def of_result(axes: range, *others: list[StridedAxis]) -> tuple[list[StridedAxes], Limit | None]:
        return limited([limits.get(("result", axis)) for axis in axes], axes_of(out, axes), *others)

    (c_rows, a_rows), on_m = of_result(rows, of_lhs(left.free))
    if x.regions:  # its other axes are in the order of its parts, and do not stop early
        operand = MappedOperand(x.regions[0], parts, strides[1:])
        of_batch, (a_batch, c_batch) = operand.in_order(right.batch, of_lhs(left.batch), axes_of(out, batch))
        of_columns, (c_columns,) = operand.in_order(right.free, axes_of(out, columns))
        of_rows, (a_columns,) = operand.in_order(right.contracting, of_lhs(left.contracting))
        mapped, b_axes = operand.elements(of_batch, of_rows, of_columns)
        a = Matrices.of(lhs.dtype, a_batch, a_rows, a_columns)
        b = Matrices.of(rhs.dtype, *b_axes)._replace(mapped=mapped)
        c = Matrices.of(out.dtype, c_batch, c_rows, c_columns)
        return Product(wide, a, b, c), [None, on_m and on_m.only_major(), None, None]
    of_rhs = functools.partial(axes_of, rhs, strides=strides[1])
    (c_batch, a_batch, b_batch), on_batch = of_result(batch, of_lhs(left.batch), of_rhs(right.batch))
    (c_columns, b_columns), on_n = of_result(columns, of_rhs(right.free))
    stops = [limits.get(("contracted", at)) for at in range(len(right.contracting))]
    (b_rows, a_columns), on_k = limited(stops, of_rhs(right.contracting), of_lhs(left.contracting))
    a = Matrices(lhs.dtype, a_batch, a_rows, a_columns)
    b = Matrices(rhs.dtype, b_batch, b_rows, b_columns)
    return Product(wide, a, b, Matrices(out.dtype, c_batch, c_rows, c_columns)), [on_batch, on_m, on_n, on_k]
