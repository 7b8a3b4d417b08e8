"""`x.at[1:].add(y)` and its kin, which are scatters that fuse with nothing after them, as elementwise ops."""

from __future__ import annotations

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import overwrites, single_op
from ...ir.ops.indexing import IndexAxes
from ...ir.program.program import Program
from ...ir.program.trace import Value
from ...ir.types.dtypes import KIND, PRED
from ...ir.values.literal import values_of
from ..cleanup.rewriting import apply_rules
from .building import full, on_tracers


def lower_placed_updates(program: Program) -> bool:
    return apply_rules(program, {"scatter": [update_under_a_mask]}, "lower-placed-updates")


@on_tracers
def update_under_a_mask(x: Instruction, *operands: Value) -> Value | None:
    """scatter(x, constant, y) -> where(inside, f(x, pad(y)), x), for one window that is most of x"""
    (body,) = x.regions
    op = single_op(body)
    if x.shape.is_tuple or KIND[x.shape.dtype] == "o" or not (op or overwrites(body)):
        return None
    base, _, update = operands
    if 2 * update.size <= base.size or (window := _only_window(x)) is None:
        return None
    low, sizes = window
    high = tuple(whole - size - start for whole, size, start in zip(base.shape, sizes, low))
    if min(low + high, default=0) < 0:  # it is dropped
        return base

    def placed(y: Value) -> Value:
        return ops.pad(ops.reshape(y, dims=sizes), np.zeros((), y.dtype), low=low, high=high, interior=(0,) * len(low))

    new = op(base, placed(update)) if op else placed(update)
    return new if sizes == base.shape else ops.select(placed(full(True, PRED, sizes)), new, base)


def _only_window(scatter: Instruction) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Its corner and its sizes, if there is just one and its place is known."""
    _, indices, update = scatter.operands
    axes = IndexAxes.of(scatter.attrs)
    rank = scatter.shape.rank
    if len(axes.window) < update.shape.rank or (indices.shape.size and indices.op is not ops.constant):
        return None
    starts = values_of(indices.attrs["value"]).ravel().tolist() if indices.shape.size else []
    corner = dict(zip(axes.indexed, map(int, starts)))
    sizes = dict(zip(axes.spanned(rank), update.shape.dims))
    return tuple(corner.get(axis, 0) for axis in range(rank)), tuple(sizes.get(axis, 1) for axis in range(rank))
