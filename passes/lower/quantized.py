"""Quantized weights stay narrow in memory, and a product widens them as it loads them.

Take a scale for each group of 32. The new product has the axes from before the reshape, so that no index is divided:

    x @ reshape(f32(w[512, 8, 32]) * scales, [512, 256]).T  ->  mapped-dot(x[m, 8, 32], w, scales[512, 8, 1])
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.expansions.building import full, reshaped, transposed
from ...ir.program.program import Program
from ...ir.program.trace import Trace, Value, trace_before, trace_region
from ...ir.types.dtypes import BITS, KIND
from ...ir.types.shape import array_shape
from ..cleanup.loops import set_state, unchanging_slots
from .formulas import MOVES, DotSides, Formula, SplitAxis, finest, sizes_of

_LARGE_SLICE = 1 << 15  # elements
_MOST_DEPTH = 32
_MOST_IN_A_WORD = 16  # weights
_LEAST_RUN = 16  # elements of the largest part that lie side by side, and share each scale or none
_SLACK = 1.25  # times a value's own bytes, that we would read to compute it
_WIDENED_FROM = 0.75  # of a matrix's bytes, the most that its parts may have
_CHEAP = {ops.convert, ops.add, ops.subtract, ops.multiply, ops.divide, ops.negate, ops.select, ops.compare, ops.clamp}
_CHEAP |= {ops.and_, ops.or_, ops.xor, ops.shift_left, ops.shift_right_logical, ops.shift_right_arithmetic}


def widen_in_the_loads(dot: Instruction) -> Instruction | None:
    """dot(x, f(narrow w, scales)) -> mapped-dot(x, w, scales; f)"""
    for sides in DotSides.of(dot):
        if (formula := _quantized(sides.matrix)) and _suits_a_product(formula, sides.by_role(formula)):
            with trace_before(dot) as trace:
                return trace.lift(_mapped_dot(trace, sides, formula))
    return None


class _Widening:
    """Which of the values behind a matrix take fewer bytes to compute than to load."""

    def __init__(self, matrix: Instruction) -> None:
        self._least_size = matrix.shape.size // _MOST_IN_A_WORD
        self._bytes: dict[Instruction, int] = {}

    def computes(self, x: Instruction, depth: int = 0) -> bool:
        if x.op in MOVES or x.op is ops.iota:
            return True
        is_retyped = x.op is ops.bitcast_convert and BITS[x.shape.dtype] == BITS[x.operands[0].shape.dtype]
        if not (x.op in _CHEAP or x.op is ops.concatenate or is_retyped) or x.shape.size < self._least_size:
            return False
        is_real = all(KIND[y.shape.dtype] in "biuf" for y in (x, *x.operands))
        return is_real and self._read_for(x, depth) <= _SLACK * x.shape.nbytes

    def _read_for(self, x: Instruction, depth: int) -> int:
        for y in x.operands:
            if y not in self._bytes:
                is_computed = depth < _MOST_DEPTH and self.computes(y, depth + 1)
                self._bytes[y] = self._read_for(y, depth + 1) if is_computed else y.shape.nbytes
        return sum(self._bytes[y] for y in set(x.operands))


def _quantized(x: Instruction) -> Formula | None:
    """If it is cheap to compute from much narrower parts."""
    formula = Formula(x, _Widening(x).computes)
    if not formula.computes:
        return None
    weights = formula.largest
    is_narrow = KIND[weights.dtype] in "iu" or weights.dtype.itemsize == 1
    stored = sum(part.size * part.dtype.itemsize for part in formula.parts)
    is_dense = weights.size * _MOST_IN_A_WORD >= x.shape.size
    return formula if is_narrow and is_dense and stored <= _WIDENED_FROM * x.shape.nbytes else None


def _suits_a_product(formula: Formula, roles: Sequence[Sequence[SplitAxis]]) -> bool:
    batch, *_ = roles
    run = finest(formula.largest.axes)[-1]
    fills_vectors = run.size % _LEAST_RUN == 0 or (run.size > _LEAST_RUN and [run] in roles)
    covered = {axis for part in formula.parts for axis in finest(part.axes)}
    return fills_vectors and run not in batch and all(map(covered.issuperset, roles))


def _mapped_dot(trace: Trace, sides: DotSides, formula: Formula) -> Value:
    batch, free, contracted = sides.by_role(formula)
    axes = finest(formula.largest.axes)  # so that the weights need no transpose
    axes += [axis for axis in batch + free + contracted if axis not in axes]
    rows = [sides.other.shape.dims[axis] for axis in sides.other_axes.free]
    other = sides.other_as(trace, *sizes_of(batch), *rows, *sizes_of(contracted))
    y = ops.mapped_dot(
        other,
        *(part.over(trace, axes) for part in formula.parts),
        dtype=sides.dot.shape.dtype,
        lhs_batch_dims=tuple(range(len(batch))),
        lhs_contracting_dims=tuple(range(other.ndim - len(contracted), other.ndim)),
        rhs_batch_dims=tuple(map(axes.index, batch)),
        rhs_contracting_dims=tuple(map(axes.index, contracted)),
        to_apply=trace_region(lambda *xs: formula.evaluate(xs), [array_shape(part.dtype) for part in formula.parts]),
    )
    ours = range(len(batch), len(batch) + len(rows))
    theirs = [ours.stop + sorted(free, key=axes.index).index(axis) for axis in free]
    order = (*theirs, *ours) if sides.is_swapped else (*ours, *theirs)
    return reshaped(transposed(y, *range(len(batch)), *order), *sides.dot.shape.dims)


def widen_slice_by_slice(program: Program) -> bool:
    """while (f(w)): f(w)[i] -> while (w): f(w[i]), as in a scan over stacked layers"""
    changed = False
    for loop in [x for computation in program.entry.array_regions() for x in computation if x.op is ops.while_]:
        for slot in sorted(unchanging_slots(loop)):
            stack = loop.operands[0].operands[slot]
            slices = _slices_of_layers(loop, slot)
            if slices and (formula := _quantized(stack)) and len(formula.axes[0]) == 1:
                _slice_the_parts(loop, slices, formula)
                changed = True
    return changed


def _slices_of_layers(loop: Instruction, slot: int) -> list[Instruction]:
    """All that reads this slot in the loop's body, if each takes one large index of its first axis."""
    _, body = loop.regions
    readers = [user for user in body.root.operands[slot].users if user is not body.root]
    dims = loop.shape.elements[slot].dims
    is_layer = (x.op is ops.dynamic_slice and x.shape.dims == (1, *dims[1:]) for x in readers)
    return readers if all(is_layer) and all(x.shape.size >= _LARGE_SLICE for x in readers) else []


def _slice_the_parts(loop: Instruction, slices: Sequence[Instruction], formula: Formula) -> None:
    """The old slot is left for `simplify-loops` to drop."""
    axes = [axis for pieces in formula.axes for axis in pieces]
    with trace_before(loop.operands[0]) as trace:
        parts = [trace.lift(part.over(trace, axes)) for part in formula.parts]
    count = len(loop.shape.elements)
    set_state(loop, range(count), parts)
    inside = loop.regions[1].root.operands[count:]
    for x in slices:
        with trace_before(x) as trace:
            layer = trace.wrap(x.operands[1])
            corner = layer, *[full(0, layer.dtype)] * (len(axes) - 1)
            own = [
                ops.dynamic_slice(trace.wrap(part), *corner, dynamic_slice_sizes=(1, *part.shape.dims[1:]))
                for part in inside
            ]
            widened = trace.lift(reshaped(formula.evaluate(own, [1, *sizes_of(axes[1:])]), *x.shape.dims))
        x.replace_with(widened)
        x.erase()
