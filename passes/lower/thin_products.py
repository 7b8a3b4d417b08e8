"""Products that would read a large matrix just after it was written.

With only a vector on the other side, such a product waits for memory. As a sum of products it fuses with whatever
computes the matrix, which is then never stored:

    exp(-square(x[:, None] - y)) @ v  ->  sum(exp(-square(x[:, None] - y)) * v, axis 1)

Quantized weights are better left to the product's own loads, with any number of rows: see `quantized`.
"""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.expansions.building import as_type, reshaped, spread, total, transposed
from ...ir.ops.products import accumulator_type
from ...ir.program.program import Program
from ...ir.program.trace import Trace, Value, trace_before
from ...ir.types.dtypes import BF16, F32, KIND, S32
from ..cleanup.rewriting import apply_rules
from .depthwise import sum_of_shifts
from .formulas import MOVES, DotSides, Formula, finest, sizes_of
from .quantized import widen_in_the_loads, widen_slice_by_slice

_MOST_PRODUCERS = 32


def fuse_thin_products(program: Program) -> bool:
    rules = {"dot": [narrow_integer_factors, widen_in_the_loads, sum_of_products], "convolution": [sum_of_shifts]}
    return widen_slice_by_slice(program) | apply_rules(program, rules, "fuse-thin-products")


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
    sides = next(iter(DotSides.of(dot)), None)
    if sides is None or any(sides.other.shape.dims[axis] != 1 for axis in sides.other_axes.free):
        return None
    formula = Formula(sides.matrix, _private_producers(sides.matrix).__contains__)
    if not formula.computes:
        return None
    wide = accumulator_type(*(x.shape.dtype for x in (*dot.operands, dot)))
    batch, free, contracted = sides.by_role(formula)
    axes = finest(formula.largest.axes)
    if len(axes) < len(batch + free + contracted):
        axes = [axis for pieces in formula.axes for axis in pieces]
    dims = sizes_of(axes)
    with trace_before(dot) as trace:
        matrix = as_type(formula.evaluate([part.over(trace, axes) for part in formula.parts], dims), wide)
        vector = as_type(sides.other_as(trace, *sizes_of(batch + contracted)), wide)
        products = ops.multiply(matrix, spread(vector, dims, map(axes.index, batch + contracted)))
        sums = as_type(total(products, *sorted(map(axes.index, contracted))), dot.shape.dtype)
        kept = [axis for axis in axes if axis not in contracted]
        return trace.lift(reshaped(transposed(sums, *map(kept.index, batch + free)), *dot.shape.dims))


def _private_producers(root: Instruction) -> set[Instruction]:
    """The ops that serve only to compute one array, which has one use. What a broadcast repeats is computed once."""
    members: set[Instruction] = set()
    pending = [root] if len(root.uses) == 1 else []
    while pending and len(members) < _MOST_PRODUCERS:
        x = pending.pop()
        is_plain = x.op in MOVES or (x.op.elementwise and not x.regions and x.shape.size == root.shape.size)
        if is_plain and x not in members and (x is root or x.op is ops.broadcast or members.issuperset(x.users)):
            members.add(x)
            pending += x.operands
    return members
