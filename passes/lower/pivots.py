"""The loop by which JAX turns LU's pivots into a permutation, as a few elementwise ops that fuse with what reads them.

for i in range(k):
    j = pivots[..., i]
    order[..., i], order[..., j] = order[..., j], order[..., i]
"""

from __future__ import annotations

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import iota_axis, overwrites, scalar_constant
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.lapack import ROUTINES
from ...ir.program.trace import trace_before
from ..cleanup.trip_counts import trip_count

_LU = {op for (name, _), op in ROUTINES.items() if name == "getrf"}
_MOST_SWAPS = 8  # each is nine instructions to compile, and beyond that the loop is little beside the factorization


def is_of_lu(x: Instruction, index: int) -> bool:
    return x.op is ops.get_tuple_element and x.attrs["index"] == index and x.operands[0].op in _LU


def is_all(x: Instruction, value: int) -> bool:
    known = scalar_constant(x.operands[0] if x.op is ops.broadcast else x)
    return known is not None and bool(known == value)


def permutation_without_a_loop(element: Instruction) -> Instruction | None:
    """Follow each position back through the swaps, from the last to the first, to the row that it came from."""
    loop = element.operands[0]
    if loop.op is not ops.while_ or (pivots := _swaps_of(loop, element.attrs["index"])) is None:
        return None
    dims = element.shape.dims
    *batch, swaps = pivots.shape.dims
    with trace_before(element) as trace:
        row = trace.wrap(loop.operands[0].operands[element.attrs["index"]])
        for i in reversed(range(min(swaps, dims[-1] - 1))):  # the last row can only stay
            bounds = {"starts": (*[0] * len(batch), i), "limits": (*batch, i + 1), "strides": (1,) * len(dims)}
            pivot = ops.reshape(ops.slice_(trace.wrap(pivots), **bounds), dims=batch)
            there = ops.broadcast(pivot, dims=dims, dimensions=tuple(range(len(batch))))
            here = ops.broadcast(np.int32(i), dims=dims, dimensions=())
            is_here, is_there = (ops.compare(row, place, direction="EQ") for place in (here, there))
            row = ops.select(is_here, there, ops.select(is_there, here, row))
        return trace.lift(row)


def _swaps_of(loop: Instruction, slot: int) -> Instruction | None:
    """The pivots, counted from 0, if this part of the loop's state is the order that they give."""
    start = loop.operands[0]
    end = loop.attrs["body"].root
    if start.op is not ops.tuple_ or end.op is not ops.tuple_:
        return None
    second = end.operands[slot]
    if second.op is not ops.scatter or (first := second.operands[0]).op is not ops.scatter:
        return None
    order = first.operands[0]
    if not (_moves_one_in_each_row(first) and _moves_one_in_each_row(second) and _slot(order) == slot):
        return None
    i, j = (_plain(scatter.operands[1]) for scatter in (first, second))
    if _taken(first.operands[2]) != (order, j) or _taken(second.operands[2]) != (order, i):
        return None
    held, at = _taken(j) or (j, None)
    counter = _slot(i)
    kept = _slot(held)
    if at is not i or counter is None or kept is None or end.operands[kept] is not held:
        return None
    following = end.operands[counter]
    pivots = start.operands[kept]
    rows = start.operands[slot]
    counts = following.op is ops.add and following.operands[0] is i and is_all(following.operands[1], 1)
    are_pivots = pivots.op is ops.subtract and is_of_lu(pivots.operands[0], 1) and is_all(pivots.operands[1], 1)
    if not (counts and are_pivots and is_all(start.operands[counter], 0) and iota_axis(rows) == rows.shape.rank - 1):
        return None
    factors = pivots.operands[0].operands[0].operands[0]
    fits = rows.shape.dims == factors.shape.dims[:-1] and rows.shape.dtype == pivots.shape.dtype
    return pivots if fits and trip_count(loop) == pivots.shape.dims[-1] <= _MOST_SWAPS else None


def _slot(x: Instruction) -> int | None:
    return x.attrs["index"] if x.op is ops.get_tuple_element and x.operands[0].op is ops.parameter else None


def _plain(x: Instruction) -> Instruction:
    """Without reshapes, or `where(x < 0, x + n, x)`, which changes neither a counter nor a pivot."""
    if x.op is ops.reshape:
        return _plain(x.operands[0])
    if x.op is ops.select and (test := x.operands[0]).op is ops.compare and test.attrs["direction"] == "LT":
        return _plain(x.operands[2]) if test.operands[0] is x.operands[2] and is_all(test.operands[1], 0) else x
    return x


def _taken(value: Instruction) -> tuple[Instruction, Instruction] | None:
    """The array and the index, if this is `array[..., index]`."""
    x = _plain(value)
    is_element = x.op is ops.dynamic_slice and x.shape.dims == (1,)
    if is_element or (x.op is ops.gather and _moves_one_in_each_row(x)):
        return x.operands[0], _plain(x.operands[1])
    return None


def _moves_one_in_each_row(x: Instruction) -> bool:
    """Of a gather or a scatter: by one index into the last axis for all rows, or by one for each."""
    if x.op is ops.scatter and (len(x.operands) != 3 or not overwrites(x.regions[0])):
        return False
    array, indices = (operand.shape for operand in x.operands[:2])
    moved = x.shape if x.op is ops.gather else x.operands[2].shape
    axes = IndexAxes.of(x.attrs)
    last = array.rank - 1
    if not array.is_static or axes.indexed != (last,) or moved.size * array.dims[-1] != array.size:
        return False
    if indices.size == 1:
        return last not in axes.spanned(array.rank) or moved.dims[axes.window[-1]] == 1
    return indices.size == moved.size and axes.batching == axes.index_batching == tuple(range(last))
