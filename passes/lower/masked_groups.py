"""Dots in which each group keeps only its own range of rows, which is how JAX writes a ragged dot for a CPU.

    dot(where(starts[g] <= r < ends[g], x[r, k], 0), w[g, k, n]), summed over g and k

That multiplies every row by every group's matrix. We loop over the rows that are kept, as `ragged-dot` does.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import scalar_constant
from ...ir.expansions.building import as_type, grouped, like, product, reduced, reshaped, spread
from ...ir.expansions.ragged import GroupTiles, each_by_its_matrix, summed_by_group
from ...ir.ops.products import dot_axes
from ...ir.program.program import Program
from ...ir.program.trace import Trace, Value, trace_before
from ...ir.types.dtypes import F32, KIND, integer_range
from ..cleanup.rewriting import apply_rules

_LEAST_ROWS = 32  # with fewer, both forms only wait for the matrices
_LEAST_PRODUCTS = 1 << 20
_MIRRORED = {"LE": "GE", "LT": "GT", "GE": "LE", "GT": "LT"}


class _MaskedRows(NamedTuple):
    """An array that is `x` for each group, but 0 outside the group's range."""

    x: Instruction
    starts: Instruction
    ends: Instruction
    group_axis: int
    row_axis: int

    def rows_of(self, trace: Trace, others: tuple[int, ...]) -> Value:
        """`x` as [rows, 1, these axes of the masked array]."""
        kept = [[axis - (axis > self.group_axis) for axis in axes] for axes in ([self.row_axis], [], others)]
        return grouped(trace.wrap(self.x), *kept)


def skip_masked_groups(program: Program) -> bool:
    return apply_rules(program, {"dot": [by_ranges_of_rows]}, "skip-masked-groups")


def by_ranges_of_rows(dot: Instruction) -> Instruction | None:
    lhs, rhs = dot.operands
    dtype = dot.shape.dtype
    if not (lhs.shape.is_static and rhs.shape.is_static) or dot.shape.size * dot.reduction_size < _LEAST_PRODUCTS:
        return None
    masked = _masked_rows(lhs)
    if masked is None or {KIND[x.shape.dtype] for x in (lhs, rhs, dot)} not in ({"f"}, {"i"}, {"u"}):
        return None
    left, right = dot_axes("lhs", lhs.shape.rank, dot.attrs), dot_axes("rhs", rhs.shape.rank, dot.attrs)
    _, starts, ends, group, row = masked
    length = lhs.shape.dims[row]
    other = _masked_rows(rhs)
    has_matrices = not left.batch and left.free == (row,)
    sums_rows = (left.batch, left.contracting) == ((group,), (row,))
    is_masked_alike = other is not None and other[1:] == (starts, ends, *right.batch, *right.contracting)
    if length < _LEAST_ROWS or not (has_matrices or (sums_rows and is_masked_alike)):
        return None

    with trace_before(dot) as trace:
        first, stop = (reshaped(trace.wrap(x), 1, x.shape.size) for x in (starts, ends))
        tiles = GroupTiles(first, stop, length)
        if other is not None and sums_rows:
            y = summed_by_group(tiles, masked.rows_of(trace, left.free), other.rows_of(trace, right.free), dtype)
            return trace.lift(reshaped(y, *dot.shape.dims))
        twins = dict(zip(left.contracting, right.contracting))
        matrices = grouped(trace.wrap(rhs), [twins.pop(group)], list(twins.values()), right.free)
        y = each_by_its_matrix(tiles, masked.rows_of(trace, tuple(twins)), matrices, dtype)
        y = reshaped(y, length, matrices.shape[2])
        if KIND[dtype] == "f":
            y = _with_nans_of_zeros(y, matrices, first, stop)
        return trace.lift(reshaped(y, *dot.shape.dims))


def _with_nans_of_zeros(y: Value, matrices: Value, starts: Value, ends: Value) -> Value:
    """The zeros that were skipped make a NaN of every weight that is not finite."""
    dims = y.shape[0], matrices.shape[0]
    row = ops.iota(dtype=starts.dtype, dims=dims, iota_dimension=0)
    starts, ends = (spread(x, dims, [0, 1]) for x in (starts, ends))
    is_skipped = ops.or_(ops.compare(row, starts, direction="LT"), ops.compare(row, ends, direction="GE"))
    weights = matrices if matrices.dtype.itemsize >= F32.itemsize else as_type(matrices, F32)
    zeros = reduced(ops.add, ops.subtract(weights, weights), 0, [1])  # or else NaN, for each column of each matrix
    is_spoiled = ops.compare(zeros, zeros, direction="NE")
    meetings = product(as_type(is_skipped, F32), as_type(is_spoiled, F32), F32, ([1], [0]))
    return ops.select(ops.compare(meetings, like(0, meetings), direction="GT"), like(math.nan, y), y)


def _masked_rows(y: Instruction) -> _MaskedRows | None:
    if y.op is not ops.select or y.operands[0].op is not ops.and_:
        return None
    mask, kept, zeros = y.operands
    if kept.op is not ops.broadcast or zeros.op is not ops.broadcast or scalar_constant(zeros.operands[0]) != 0:
        return None
    tests = dict(filter(None, map(_test_of_rows, mask.operands)))
    if tests.keys() != {"GE", "LT"}:
        return None
    (rows, starts), (same_rows, ends) = tests["GE"], tests["LT"]
    row_axis = rows.attrs["iota_dimension"]
    (group_axis,) = starts.attrs["dimensions"]
    dims = y.shape.dims
    others = tuple(axis for axis in range(len(dims)) if axis != group_axis)
    if rows is not same_rows or ends.attrs["dimensions"] != (group_axis,) or row_axis == group_axis:
        return None
    if KIND[rows.shape.dtype] not in "iu" or dims[row_axis] > integer_range(rows.shape.dtype)[1]:
        return None
    sources = [x.operands[0] for x in (kept, starts, ends)]
    sizes = [tuple(dims[axis] for axis in axes) for axes in (others, [group_axis], [group_axis])]
    if kept.attrs["dimensions"] != others or [x.shape.dims for x in sources] != sizes:
        return None
    return _MaskedRows(sources[0], sources[1], sources[2], group_axis, row_axis)


def _test_of_rows(x: Instruction) -> tuple[str, tuple[Instruction, Instruction]] | None:
    """Its direction, the iota and the bounds, if it compares an iota with a broadcast vector."""
    if x.op is not ops.compare:
        return None
    direction: str = x.attrs["direction"]
    rows, bounds = x.operands
    if bounds.op is ops.iota:
        rows, bounds, direction = bounds, rows, _MIRRORED.get(direction, direction)
    is_vector = bounds.op is ops.broadcast and len(bounds.attrs["dimensions"]) == 1
    return (direction, (rows, bounds)) if rows.op is ops.iota and is_vector else None
