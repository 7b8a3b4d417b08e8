"""A model of the layouts that XLA asks for on NVIDIA's GPUs, from Hopper on. Orders are minor to major."""

from __future__ import annotations

import itertools
from typing import Any

from ...ir.ops.products import dot_axes
from ...ir.types.dtypes import BITS, F64, KIND, S8, S32, DType
from ...ir.types.shape import Ints, Shape
from .packing import PackingTarget


def convolution(lhs: Shape, rhs: Shape, *, lhs_spec: Ints, rhs_spec: Ints, out_spec: Ints) -> list[Ints]:
    """cuDNN takes NHWC with an OHWI kernel, but for f64 only NCHW with OIHW. A spec lists N, C, H, W or O, I, H, W."""
    specs = (lhs_spec, rhs_spec, out_spec)
    if lhs.dtype == F64:
        return [spec[::-1] for spec in specs]
    return [(features, *reversed(spatial), outer) for outer, features, *spatial in specs]


def _matrix_orders(batch: Ints, rows: Ints, columns: Ints) -> list[Ints]:
    """cuBLAS sees each group of axes as one, so they lie together and in order. The batch is never minor."""
    orders = []
    for minor, other in ((columns, rows), (rows, columns)):
        for groups in ((minor, other, batch), (minor, batch, other)):
            orders.append(tuple(axis for group in groups for axis in reversed(group)))
    return [order for order in dict.fromkeys(orders) if not (order and order[0] in batch and (rows or columns))]


def dot(lhs: Shape, rhs: Shape, *, dtype: DType, **attrs: Any) -> list[Any]:
    left = dot_axes("lhs", lhs.rank, attrs)
    right = dot_axes("rhs", rhs.rank, attrs)
    is_s8 = lhs.dtype == rhs.dtype == S8 and dtype == S32
    is_f8 = all(KIND[x.dtype] == "f" and BITS[x.dtype] == 8 for x in (lhs, rhs))
    operands = []
    for side in (left, right):
        orders = _matrix_orders(side.batch, side.free, side.contracting)
        if (is_s8 or is_f8) and side.contracting:  # their kernels read only along the contracted axes
            orders = [order for order in orders if order[0] in side.contracting]
        operands.append(orders)
    axes = itertools.count()
    groups = [tuple(next(axes) for _ in group) for group in (left.batch, left.free, right.free)]
    return [([a, b], [c]) for a, b, c in itertools.product(*operands, _matrix_orders(*groups))]


def column_major_matrices(a: Shape, *others: Shape) -> Ints:
    """cuSOLVER's and cuBLAS's solvers come from Fortran."""
    *batch, rows, columns = range(a.rank)
    return (rows, columns, *reversed(batch))


ROW_MAJOR = None

GPU = PackingTarget(
    "gpu",
    layouts={
        "convolution": convolution,
        "dot": dot,
        "cholesky": column_major_matrices,
        "triangular-solve": column_major_matrices,
        "sort": ROW_MAJOR,
        "topk": ROW_MAJOR,
    },
)
