"""Dots that are too large for a loop nest, as matrix products."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes

from ...ir.core.graph import Instruction
from ...ir.ops.products import dot_axes
from ...ir.plan.steps import Step
from ...ir.types.dtypes import BF16, F32, KIND, DType
from ..llvm.writer import Unit, Value
from ..loops.launcher import Launcher
from . import gemm, gemm_tasks

_LEAST_PAIRED = 1 << 18  # multiply-adds in one matrix product
_SEARCHED_ALONE = 1 << 16  # elements


def applies(x: Instruction) -> bool:
    return gemm.summed_type(x) is not None


def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
    x = step.instruction
    wide = gemm.summed_type(x)
    assert wide is not None
    lhs, rhs, out = map(gemm.View.dense, [*operands, *results], [y.shape for y in (*x.operands, x)])
    left, right = dot_axes("lhs", len(lhs.axes), x.attrs), dot_axes("rhs", len(rhs.axes), x.attrs)
    columns_from = len(left.batch + left.free)
    out_batch, a_batch, b_batch = gemm.in_order(out.axes[: len(left.batch)], lhs.at(left.batch), rhs.at(right.batch))
    out_rows, a_rows = gemm.in_order(out.axes[len(left.batch) : columns_from], lhs.at(left.free))
    out_columns, b_columns = gemm.in_order(out.axes[columns_from:], rhs.at(right.free))
    b_rows, a_columns = gemm.in_order(rhs.at(right.contracting), lhs.at(left.contracting))
    a, b = lhs.matrices(a_batch, a_rows, a_columns), rhs.matrices(b_batch, b_rows, b_columns)
    c = out.matrices(out_batch, out_rows, out_columns)
    if wide != F32 or not _pays_in_pairs(launcher.unit, a, b):
        gemm.multiply(launcher, wide, a, b, c)
        return
    pairs = a.transposed.with_paired_rows().transposed, b.with_paired_rows()
    if BF16 not in (a.dtype, b.dtype):
        gemm.multiply(launcher, wide, *pairs, c)
        return
    tiny = _any_is_tiny(launcher, [view for view in (lhs, rhs) if view.dtype == BF16])
    for factors, condition in ((pairs, ~tiny), ((a, b), tiny)):
        with launcher.f.when(condition):
            gemm.multiply(launcher, wide, *factors, c)


def _pays_in_pairs(unit: Unit, a: gemm.Matrices, b: gemm.Matrices) -> bool:
    """Whether to multiply two bf16 to a lane. That doubles the speed of AMD's CPUs, which alone have SSE4a."""
    m, n, k = map(gemm.extent, (a.rows, b.columns, b.rows))
    large = min(m, n, k) > gemm.FEW_ROWS and m * n * k >= _LEAST_PAIRED
    even = a.columns[0][0] % 2 == b.rows[0][0] % 2 == 0
    return {"avx512bf16", "sse4a"} <= unit.features and large and even and _fits_bf16(a.dtype) and _fits_bf16(b.dtype)


def _fits_bf16(dtype: DType) -> bool:
    small = KIND[dtype] == "f" and dtype.itemsize == 1
    return dtype == BF16 or (small and float(ml_dtypes.finfo(dtype).smallest_subnormal) >= gemm_tasks.TINY)


def _any_is_tiny(launcher: Launcher, views: Sequence[gemm.View]) -> Value:
    """Whether a product in pairs might meet a subnormal, and flush it."""
    f, search = launcher.f, launcher.unit.link(gemm_tasks.find_tiny)
    f.store(found := f.alloca(1), f.value("i8", 0))
    for view in views:
        size = gemm.extent(view.axes)
        launcher.launch(search, [view.pointer, found, f.value("i64", size)], size, size > _SEARCHED_ALONE)
    return f.load(found, "i8").compare("ne", 0)
