"""Which instructions a loop nest can compute, and so which may be fused for native code."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import cumulative
from ...ir.core.registry import Op
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.products import dot_axes
from ...ir.plan.tiling import is_plain_reduction, is_tileable
from ...ir.types.dtypes import KIND
from ..llvm import elementwise
from ..llvm.regions import can_call, is_straight

# Where a dot's own loops beat the matrix product, on f32 on an AMD Zen 3. Each is the most that they may have.
_SMALL_DOT = 1 << 13  # multiplications in all: the product has its set-up
_TINY_MATRICES = 1 << 9  # multiplications in each product of a batch: that has a set-up too
_SHORT_DOT = 2  # along the contraction axis: packing pays only where each element is used several times
_THIN_DOTS = ((4, 63), (8, 1))  # the contraction's length, and then rows or columns, whichever are fewer
_MOST_JOINED = 16  # operands of a fused concatenate, each of which is one more test for every vector


def computes(x: Instruction) -> bool:
    for shape in (x.shape, *[operand.shape for operand in x.operands]):
        if shape.is_tuple or not shape.size or KIND[shape.dtype] == "o":
            return False
    if x.op.elementwise:
        return elementwise.has_rule(x)
    if x.op in (ops.dot, ops.iota) and any(KIND[y.shape.dtype] == "c" for y in (x, *x.operands)):
        return False  # a nest only moves complex numbers
    return STRUCTURED.get(x.op, is_tileable)(x)


def _is_small_dot(x: Instruction) -> bool:
    lhs = x.operands[0].shape
    axes = dot_axes("lhs", lhs.rank, x.attrs)
    batch, rows, depth = (
        math.prod(lhs.dims[axis] for axis in run) for run in (axes.batch, axes.free, axes.contracting)
    )
    columns = x.shape.size // (batch * rows)
    each = rows * columns * depth
    has_no_matrices = batch > 1 and rows * columns == 1
    is_thin = any(depth <= deepest and min(rows, columns) <= side for deepest, side in _THIN_DOTS)
    return batch * each <= _SMALL_DOT or each <= _TINY_MATRICES or depth <= _SHORT_DOT or is_thin or has_no_matrices


def _is_plain_window(x: Instruction) -> bool:
    undilated = set(x.attrs["lhs_dilate"]) <= {1}
    return is_plain_reduction(x) and undilated and not cumulative(x.operands[0].shape.dims, x.attrs)


def _is_plain_scatter(x: Instruction) -> bool:
    (body,) = x.regions
    return can_call(body) and is_straight(body) and _applies_window_by_window(x)


def _applies_window_by_window(scatter: Instruction) -> bool:
    """Whether that is the updates' row-major order, wherever two of them can meet."""
    axes = IndexAxes.of(scatter.attrs)
    dims = scatter.operands[2].shape.dims
    sliding = [at for at, axis in zip(axes.window, axes.spanned(scatter.shape.rank)) if axis in axes.indexed]
    return not any(dims[at] > 1 and later not in axes.window for at in sliding for later in range(at, len(dims)))


# Beside these, a nest computes whatever NumPy can cut into tiles: views, copies and plain reductions.
STRUCTURED: dict[Op, Callable[[Instruction], bool]] = {
    ops.concatenate: lambda x: len(x.operands) <= _MOST_JOINED,
    ops.dot: _is_small_dot,
    ops.dynamic_update_slice: lambda x: True,
    ops.gather: lambda x: True,
    ops.pad: lambda x: True,
    ops.reduce_window: _is_plain_window,
    ops.scatter: _is_plain_scatter,
}
