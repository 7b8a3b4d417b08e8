"""Products that would read a large matrix just after it was written, as when quantized weights are widened.

With only a vector on the other side, such a product waits for memory. As a sum of products it fuses with whatever
computes the matrix, which is then never stored. Take weights with a scale for each group of 32:

    reshape(f32(w[512, 8, 32]) * scales, [512, 256]) @ x  ->  sum(f32(w) * scales * reshape(x, [8, 32]), axes 1 and 2)

The sum runs over the axes from before the reshape, so that no index has to be divided.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.expansions.building import as_type, reshaped, spread, total, transposed
from ...ir.ops.products import accumulator_type, dot_axes
from ...ir.program.program import Program
from ...ir.program.trace import Trace, Value, trace_before
from ...ir.types.dtypes import BF16, F32, KIND, S32
from ...ir.types.shape import Ints
from ..cleanup.rewriting import apply_rules
from .depthwise import sum_of_shifts

_LARGE_MATRIX = 1 << 15  # elements
_LEAST_SUMMED = 16
_MOST_PRODUCERS = 32


def fuse_thin_products(program: Program) -> bool:
    rules = {"dot": [narrow_integer_factors, sum_of_products], "convolution": [sum_of_shifts]}
    return apply_rules(program, rules, "fuse-thin-products")


def narrow_integer_factors(dot: Instruction) -> Instruction | None:
    """dot(f32(s8 a).T, b) -> dot(a.T, b), since a product widens what it loads"""
    types = [x.shape.dtype for x in (*dot.operands, dot)]
    if not all(x.shape.is_static for x in dot.operands):
        return None
    wide = accumulator_type(*types)
    with trace_before(dot) as trace:
        factors = [_before_widening(trace, x) for x in dot.operands]
        narrow = [x.dtype for x in factors]
        if narrow == types[:2] or accumulator_type(*narrow, *types[2:]) != wide:
            return None
        return trace.lift(ops.dot(*factors, **dot.attrs))


def _before_widening(trace: Trace, x: Instruction) -> Value:
    """The same numbers in a narrow integer type, if they were converted from one without any change."""
    moves = []
    source = x
    while source.op in (ops.transpose, ops.reshape) and len(moves) < _MOST_PRODUCERS:
        moves.append(source)
        source = source.operands[0]
    if source.op is not ops.convert:
        return trace.wrap(x)
    narrow = source.operands[0].shape.dtype
    if KIND[narrow] not in "iu" or narrow.itemsize > {F32: 2, S32: 2, BF16: 1}.get(x.shape.dtype, 0):
        return trace.wrap(x)
    value = trace.wrap(source.operands[0])
    for move in reversed(moves):
        value = move.op(value, **move.attrs)
    return value


def sum_of_products(dot: Instruction) -> Instruction | None:
    """dot(f(w), vector) -> sum(f(w) * vector)"""
    wide = accumulator_type(*(x.shape.dtype for x in (*dot.operands, dot)))
    if KIND[wide] != "f" or not all(x.shape.is_static for x in dot.operands):
        return None
    sides = [(x, dot_axes(side, x.shape.rank, dot.attrs)) for side, x in zip(("lhs", "rhs"), dot.operands)]
    (vector, theirs), (matrix, ours) = sorted(sides, key=lambda side: side[0].shape.size)
    if any(vector.shape.dims[axis] != 1 for axis in theirs.free):
        return None
    if matrix.shape.size < _LARGE_MATRIX or dot.reduction_size < _LEAST_SUMMED:
        return None
    if matrix.op is ops.transpose and len(matrix.uses) == 1:
        ours = ours._make(tuple(matrix.attrs["dimensions"][axis] for axis in axes) for axes in ours)
        matrix = matrix.operands[0]
    producers = _Producers(matrix)
    if not producers.computes:
        return None

    dims = producers.dims
    parts = _parts_of_axes(matrix.shape.dims, dims)
    batch, free, contracted = ([part for axis in axes for part in parts[axis]] for axes in ours)
    with trace_before(dot) as trace:
        factor = transposed(as_type(trace.wrap(vector), wide), *theirs.batch, *theirs.free, *theirs.contracting)
        factor = spread(reshaped(factor, *(dims[axis] for axis in batch + contracted)), dims, batch + contracted)
        sums = total(ops.multiply(as_type(producers.rebuilt(trace), wide), factor), *sorted(contracted))
        in_order = transposed(as_type(sums, dot.shape.dtype), *map(sorted(batch + free).index, batch + free))
        return trace.lift(reshaped(in_order, *dot.shape.dims))


class _Producers:
    """The elementwise ops and reshapes that serve only to compute one array, which has one use."""

    def __init__(self, root: Instruction) -> None:
        self._root = root
        self._members: dict[Instruction, None] = {}  # each comes before its operands
        self._volumes = _volumes(root.shape.dims)
        pending = [root] if len(root.uses) == 1 else []
        while pending and len(self._members) < _MOST_PRODUCERS:
            x = pending.pop()
            if x not in self._members and (x is root or self._members.keys() >= set(x.users)) and self._admits(x):
                self._members[x] = None
                pending += [operand for operand in x.operands if operand.shape.rank]

    def _admits(self, x: Instruction) -> bool:
        """A reshape must only merge or split axes that the others leave whole."""
        if x.op is not ops.reshape:
            return bool(x.op.elementwise) and not x.regions
        (source,) = x.operands
        volumes = self._volumes | _volumes(source.shape.dims)
        if any(large % small for small, large in itertools.pairwise(sorted(volumes))):
            return False
        if not (source.op.elementwise or source.op is ops.broadcast):
            return False
        self._volumes = volumes
        return True

    @property
    def computes(self) -> bool:
        return any(x.op.elementwise for x in self._members)

    @property
    def dims(self) -> Ints:
        """The fewest axes from which those of every member can be merged."""
        return tuple(large // small for large, small in itertools.pairwise(sorted(self._volumes, reverse=True)))

    def rebuilt(self, trace: Trace) -> Value:
        """The root in `dims`, with no reshape between the members."""
        dims = self.dims
        values: dict[Instruction, Value] = {}

        def value_of(x: Instruction) -> Value:
            if x in values or not x.shape.rank:
                return values.get(x, trace.wrap(x))
            if x.op is not ops.broadcast:
                return reshaped(trace.wrap(x), *dims)
            (source,) = x.operands
            parts = _parts_of_axes(x.shape.dims, dims)
            axes = [
                part for size, axis in zip(source.shape.dims, x.attrs["dimensions"]) if size > 1 for part in parts[axis]
            ]
            return spread(reshaped(trace.wrap(source), *(dims[axis] for axis in axes)), dims, axes)

        for x in reversed(self._members):
            operands = list(map(value_of, x.operands))
            values[x] = operands[0] if x.op is ops.reshape else x.op(*operands, **x.attrs)
        return values[self._root]


def _volumes(dims: Sequence[int]) -> set[int]:
    """The strides of a row-major array, and its size."""
    return {math.prod(dims[axis:]) for axis in range(len(dims) + 1)}


def _parts_of_axes(coarse: Iterable[int], fine: Ints) -> list[list[int]]:
    """For each axis of `coarse`, those of `fine` that merge into it. No size in `fine` is 1."""
    remaining = iter(range(len(fine)))
    found = []
    for size in coarse:
        parts: list[int] = []
        while math.prod(fine[part] for part in parts) < size:
            parts.append(next(remaining))
        found.append(parts)
    return found
