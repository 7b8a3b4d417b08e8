"""Dots and convolutions that are too large for the loop emitter, as matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import ops
from ...ir.dtypes import F32, F64, DType
from ...ir.graph import Instruction
from ...ir.ops.products import accumulator_type, dot_axes
from . import gemm
from .convolution import convolve
from .llvm import Value
from .steps import Launcher


def emit(launcher: Launcher, x: Instruction, operands: Sequence[Value], results: Sequence[Value]) -> bool:
    """Launch the tasks of a real floating-point dot or convolution. False leaves the instruction to NumPy."""
    if x.op not in (ops.dot, ops.convolution):
        return False
    shapes = [y.shape for y in (*x.operands, x)]
    wide = accumulator_type(*(shape.dtype for shape in shapes))
    if wide not in (F32, F64) or not all(shape.size for shape in shapes):
        return False
    views = list(map(gemm.View.dense, [*operands, *results], shapes))
    return (_dot if x.op is ops.dot else convolve)(launcher, x, wide, *views)


def _dot(launcher: Launcher, x: Instruction, wide: DType, lhs: gemm.View, rhs: gemm.View, out: gemm.View) -> bool:
    left, right = dot_axes("lhs", len(lhs.axes), x.attrs), dot_axes("rhs", len(rhs.axes), x.attrs)
    columns_from = len(left.batch + left.free)
    out_batch, a_batch, b_batch = gemm.in_order(out.axes[: len(left.batch)], lhs.at(left.batch), rhs.at(right.batch))
    out_rows, a_rows = gemm.in_order(out.axes[len(left.batch) : columns_from], lhs.at(left.free))
    out_columns, b_columns = gemm.in_order(out.axes[columns_from:], rhs.at(right.free))
    b_rows, a_columns = gemm.in_order(rhs.at(right.contracting), lhs.at(left.contracting))
    a, b = lhs.matrices(a_batch, a_rows, a_columns), rhs.matrices(b_batch, b_rows, b_columns)
    gemm.multiply(launcher, wide, a, b, out.matrices(out_batch, out_rows, out_columns))
    return True
