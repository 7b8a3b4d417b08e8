"""`x.at[1:].add(y)` and its kin, which are scatters that fuse with nothing after them, as elementwise ops."""

from __future__ import annotations

import math

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import overwrites, single_op
from ...ir.ops.indexing import IndexAxes
from ...ir.program.program import Program
from ...ir.program.trace import Value
from ...ir.types.dtypes import KIND, PRED, S32, S64
from ...ir.values.literal import values_of
from ..cleanup.rewriting import apply_rules
from .building import full, on_tracers


def lower_placed_updates(program: Program) -> bool:
    return apply_rules(program, {"scatter": [update_under_a_mask, one_update_in_each_row]}, "lower-placed-updates")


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


@on_tracers
def one_update_in_each_row(x: Instruction, *operands: Value) -> Value | None:
    """vmap(x.at[i].set(y)) -> where(iota == i, y, x), if `vmap` has spread x over the batch and so it has no memory"""
    (body,) = x.regions
    op = single_op(body)
    if x.shape.is_tuple or KIND[x.shape.dtype] == "o" or not (op or overwrites(body)):
        return None
    base, indices, update = operands
    axes = IndexAxes.of(x.attrs)
    listing = axes.listing(indices.ndim)
    is_one_to_a_row = all(axis in axes.index_batching or indices.shape[axis] == 1 for axis in listing)
    if x.operands[0].op is not ops.broadcast or not axes.batching or not is_one_to_a_row or len(axes.indexed) != 1:
        return None
    (picked,) = axes.indexed
    places = dict(zip(axes.window, axes.spanned(base.ndim)))
    places |= {listing[theirs]: ours for ours, theirs in zip(axes.batching, axes.index_batching)}
    covered = math.prod(update.shape[at] for at, axis in places.items() if axis != picked)
    if not covered == update.size == base.size // max(base.shape[picked], 1) or not base.size:
        return None
    if indices.dtype not in (S32, S64) or base.shape[picked] >= 2**31:
        return None

    def spread_out(y: Value, targets: dict[int, int]) -> Value:
        long = [at for at, size in enumerate(y.shape) if size > 1]
        y = ops.reshape(y, dims=tuple(y.shape[at] for at in long))
        return ops.broadcast(y, dims=base.shape, dimensions=tuple(targets[at] for at in long))

    counts = ops.iota(dtype=indices.dtype, dims=base.shape, iota_dimension=picked)
    is_hit = ops.compare(counts, spread_out(indices, dict(zip(axes.index_batching, axes.batching))), direction="EQ")
    new = spread_out(update, places)
    return ops.select(is_hit, op(base, new) if op else new, base)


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
