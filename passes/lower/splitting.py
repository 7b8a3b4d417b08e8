"""Reductions that native code runs better as two: an argmax, which then fuses, and a long dot, which then threads."""

from __future__ import annotations

import functools

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import arg_reduction
from ...ir.ops.products import accumulator_type
from ...ir.plan.machine import Machine
from ...ir.program.program import Program
from ...ir.program.trace import Trace, trace_before
from ...ir.types.dtypes import BITS, F32, F64, KIND, S32, S64
from ..cleanup.rewriting import apply_rules
from .building import reduced

_MOST_PIECES = 32
_LONG_SUM = 1 << 13  # products
_FEW_RESULTS = 1 << 12
_LARGE_MATRIX = 0.5  # of the second-level cache
_SHORT_ROW = 1 << 12  # bytes: a page. A thread that reads part of one prefetches the other threads' parts too.
_LEAST_ROWS = 64  # of a piece


def split_reductions(program: Program) -> bool:
    by_pieces = functools.wraps(sum_of_dots)(functools.partial(sum_of_dots, machine=program.target.abilities.machine))
    return apply_rules(program, {"get-tuple-element": [first_of_extremum], "dot": [by_pieces]}, "split-reductions")


def sum_of_dots(dot: Instruction, machine: Machine) -> Instruction | None:
    """A dot that threads share best along its contraction axis -> the sum of a batch of shorter ones."""
    lhs, rhs = (x.shape for x in dot.operands)
    dtype = dot.shape.dtype
    contracted = dot.attrs["lhs_contracting_dims"] + dot.attrs["rhs_contracting_dims"]
    if len(contracted) != 2 or dot.attrs["lhs_batch_dims"] or not (lhs.is_static and rhs.is_static and dot.shape.size):
        return None
    if dtype not in (F32, F64) or accumulator_type(lhs.dtype, rhs.dtype, dtype) != dtype:
        return None
    length = lhs.dims[contracted[0]]
    pieces = next(
        (count for count in range(_most_pieces(dot, contracted, machine), 1, -1) if length % count == 0), None
    )
    if pieces is None:
        return None
    with trace_before(dot) as trace:
        split = []
        axes = {}
        for side, x, axis in zip(("lhs", "rhs"), dot.operands, contracted):
            dims = x.shape.dims
            split.append(ops.reshape(trace.wrap(x), dims=(*dims[:axis], pieces, length // pieces, *dims[axis + 1 :])))
            axes[f"{side}_batch_dims"] = (axis,)
            axes[f"{side}_contracting_dims"] = (axis + 1,)
        return trace.lift(reduced(ops.add, ops.dot(*split, dtype=dtype, **axes), dtype.type(0), 0))


def _most_pieces(dot: Instruction, contracted: tuple[int, ...], machine: Machine) -> int:
    """A long sum may have too few results to share. And a vector times a matrix is quickest by whole rows of that."""
    length = dot.operands[0].shape.dims[contracted[0]]
    if length >= _LONG_SUM and dot.shape.size <= _FEW_RESULTS:
        return _MOST_PIECES
    sums_rows = any(axis == 0 and x.shape.size == length * dot.shape.size for x, axis in zip(dot.operands, contracted))
    is_large = length * dot.shape.nbytes >= _LARGE_MATRIX * machine.second_level_bytes
    if sums_rows and dot.shape.size > 1 and dot.shape.nbytes <= _SHORT_ROW and is_large:
        return min(length // _LEAST_ROWS, _MOST_PIECES)
    return 1


def first_of_extremum(element: Instruction) -> Instruction | None:
    """argmax(x) -> min(where(x == max(x) or x is NaN, iota, last))"""
    reduce = element.operands[0]
    if element.attrs["index"] != 1 or not reduce.shape.is_static or not (name := arg_reduction(reduce)):
        return None
    (axis,) = reduce.attrs["dimensions"]
    shape = reduce.operands[0].shape
    dims = shape.dims
    if len(reduce.uses) > 1 or BITS[shape.dtype] < 8:
        return None

    with Trace(element.parent, before=element, location=reduce.location).active() as trace:
        x, worst = trace.wrap(reduce.operands[0]), trace.wrap(reduce.operands[2])
        best = reduced(ops.maximum if name == "argmax" else ops.minimum, x, worst, axis)
        kept = tuple(other for other in range(len(dims)) if other != axis)
        found = ops.compare(x, ops.broadcast(best, dims=dims, dimensions=kept), direction="EQ")
        if KIND[shape.dtype] == "f":
            found = ops.or_(found, ops.compare(x, x, direction="NE"))
        last = np.array(dims[axis] - 1, S32 if dims[axis] < 2**31 else S64)
        counts = ops.iota(dtype=last.dtype, dims=dims, iota_dimension=axis)
        candidates = ops.select(found, counts, ops.broadcast(last, dims=dims, dimensions=()))
        first = reduced(ops.minimum, candidates, last, axis)
        return trace.lift(ops.convert(first, dtype=element.shape.dtype))
