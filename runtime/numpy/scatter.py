"""Scatters of whole rows, which is what updates of a table are."""

from __future__ import annotations

import math

import numpy as np

from ...ir import ops
from ...ir.core import regions
from ...ir.core.graph import Instruction
from ...ir.ops.indexing import IndexAxes
from ...ir.types.dtypes import KIND, U64, Array, working_type
from ...ir.types.shape import Shape, physical_order
from ..host.threads import parallel
from .blocks import TILE, Kernel
from .conversions import copy

# Shorter rows, and fewer elements, are quicker one element at a time.
_MIN_WIDTH = 16
_FEW = 4096


def _is_row_major(shape: Shape) -> bool:
    return physical_order(shape) == physical_order(shape.without_layout())


def _moves_rows(table: Shape, indices: Shape, windows: Shape, axes: IndexAxes) -> bool:
    """Whether each index names one place on the table's first axis, and the windows end with all its other axes."""
    listed = windows.rank - len(axes.window)
    return (
        axes.indexed == axes.collapsed == (0,)
        and not axes.batching
        and axes.window == tuple(range(listed, windows.rank))
        and windows.dims[listed:] == table.dims[1:]
        and KIND[table.dtype] != "o"
        and indices.dtype.kind in "iu"
        and indices.dtype != U64
        and table.size * windows.size > 0
        and _is_row_major(table)
    )


def scatter_kernel(instruction: Instruction) -> Kernel | None:
    """The result may be the very array that the first operand is."""
    if len(instruction.operands) != 3:
        return None
    _, indices, updates = (operand.shape for operand in instruction.operands)
    table = instruction.shape
    body = instruction.attrs["to_apply"]
    op = regions.single_op(body)
    adds = op is ops.add and table.dtype == working_type(table.dtype)
    axes = IndexAxes.of(instruction.attrs)
    if not ((adds or regions.overwrites(body)) and _moves_rows(table, indices, updates, axes)):
        return None
    height = table.dims[0]
    width = math.prod(table.dims[1:])

    def kernel(x: Array, indices: Array, updates: Array, out: Array) -> None:
        source = None if np.may_share_memory(x, out) else x.reshape(height, width)
        rows = indices.ravel().astype(np.int64)
        updates = updates.reshape(-1, width)
        out = out.reshape(height, width)
        if not (inside := rows.view(U64) < height).all():
            rows = rows[inside]
            updates = updates[inside]
        if adds and width >= _MIN_WIDTH and updates.size >= _FEW and height * len(rows) < 2**62:
            _add_rows(source, rows, updates, out)
            return
        if source is not None:
            copy(source, out)
        if adds:
            _add_elements(out, rows, updates)
        else:
            out[rows] = updates  # in order, so the last one stays

    return kernel


def _add_elements(out: Array, rows: Array, updates: Array) -> None:
    width = out.shape[1]
    places = rows if width == 1 else rows[:, None] * width + np.arange(width)
    np.add.at(out.ravel(), places.ravel(), updates.ravel())


def _add_rows(source: Array | None, rows: Array, updates: Array, out: Array) -> None:
    """Sorted by row, the updates fall into pieces that share none. Each piece takes turns at its repeated rows."""
    rows, order = np.divmod(np.sort(rows * len(rows) + np.arange(len(rows))), len(rows))
    edges = sorted({0, *rows[:: max(2 * TILE // out.shape[1], 1)][1:].tolist(), len(out)})
    bounds = np.searchsorted(rows, edges)

    def piece(_: int, index: int) -> None:
        if source is not None:  # copied now, the rows are in cache for their updates
            copy(*(x[edges[index] : edges[index + 1]] for x in (source, out)))
        targets, sources = (x[bounds[index] : bounds[index + 1]] for x in (rows, order))
        while len(targets):
            repeated = np.concatenate([[False], targets[1:] == targets[:-1]])
            turn = targets[~repeated]
            if len(turn) * out.shape[1] < _FEW + len(targets):
                _add_elements(out, targets, updates[sources])
                return
            sums = out.take(turn, 0, mode="clip")
            sums += updates.take(sources[~repeated], 0, mode="clip")
            out[turn] = sums
            targets = targets[repeated]
            sources = sources[repeated]

    parallel(piece, len(bounds) - 1)
