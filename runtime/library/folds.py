"""Reductions, windows and scatters with any body and any number of arrays: those that no fusion takes.

Each applies its body strictly in index order, as written. Vectors and threads run along the axes that it leaves alone.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.regions import cumulative
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.reductions import halves
from ...ir.ops.windows import WindowAxis, window_axes
from ...ir.plan.steps import Step
from ...ir.plan.tiling import is_plain_reduction
from ...ir.types.dtypes import PRED, S32, DType
from ..codegen.fusions import copy_into
from ..codegen.launcher import Launcher, Pointers
from ..loops import nodes
from ..loops.affine import ZERO, Index, MemRef, Position
from ..loops.elements import Elements
from ..loops.nodes import Accumulator, Combine, Expression, Select, Task, arithmetic, cast, in_bounds
from ..loops.reductions import reducer, total_type
from .sweeps import Sweep, adjacent_axis, emitter, major_first, position_of

_BODY_COST = 8  # machine instructions that a body is taken to cost, for deciding on threads
_NONE_YET = -1  # as the number of a window's chosen element

Values = Sequence[Expression]


def _called(region: Computation, arguments: Values) -> list[Expression]:
    return [nodes.CallRegion(x.dtype, region, arguments, at) for at, x in enumerate(region.root.shape.leaves())]


def _read(totals: Sequence[Accumulator]) -> list[Expression]:
    return [total.read() for total in totals]


def _total_type(x: Instruction) -> DType:
    """Of a plain reduction. A long sum is kept in a wider type, or it would drift."""
    return total_type(x, x.reduction_size)


def _loaded(sweep: Sweep, arrays: Sequence[MemRef], position: Position) -> list[Expression]:
    values = sweep.load(arrays, position)
    return [cast("exact", values[0], _total_type(sweep.x))] if is_plain_reduction(sweep.x) else values


def _combined(x: Instruction, totals: Values, values: Values) -> list[Expression]:
    """A plain sum is rounded to its own type only at the end, as everywhere."""
    if is_plain_reduction(x):
        return [Combine(_total_type(x), reducer(x), totals[0], values[0])]
    return _called(x.regions[0], [*totals, *values])


def _store_totals(sweep: Sweep, position: Position, totals: Values) -> None:
    sweep.put(position, [cast("convert", total, array.dtype) for total, array in zip(totals, sweep.results)])


@emitter
def emit_reduce(sweep: Sweep) -> Task:
    arrays, initial = halves(sweep.operands)
    dims = sweep.x.operands[0].shape.dims
    reduced = {axis: dims[axis] for axis in sorted(sweep.x.attrs["dimensions"])}
    kept = [axis for axis in range(len(dims)) if axis not in reduced]
    with sweep.over(major_first(arrays[0], dims, kept), adjacent_axis(arrays[0], kept)) as outer:
        with sweep.accumulating(_loaded(sweep, initial, ()), lanes=sweep.lanes) as totals:
            for inner in sweep.each_needed(reduced):
                values = _loaded(sweep, arrays, position_of(outer, inner))
                sweep.assign(totals, _combined(sweep.x, _read(totals), values))
        _store_totals(sweep, tuple(outer[axis] for axis in kept), _read(totals))
    return sweep.task(_BODY_COST * math.prod(dims))


def _leaves_alone(window: WindowAxis) -> bool:
    return (window.size, window.stride, window.low, window.high, window.lhs_dilate) == (1, 1, 0, 0, 1)


@contextlib.contextmanager
def _in_window(sweep: Sweep, outer: Mapping[int, Index], inner: Mapping[int, Index]) -> Iterator[Position]:
    """A block that runs unless this offset within a window is padding or a hole. Gives the operand's position."""
    position = []
    tests = []
    for axis, (window, size) in enumerate(zip(window_axes(sweep.x.attrs), sweep.x.operands[0].shape.dims)):
        index = outer[axis].times(window.stride).plus(inner[axis].times(window.rhs_dilate)).plus(-window.low)
        if window.lhs_dilate > 1:
            index = arithmetic("undilate", index, window.lhs_dilate)
        if window.low > 0 or window.high > 0 or window.lhs_dilate > 1:
            tests.append((index, size))
        position.append(index)
    with sweep.when(in_bounds(*tests) if tests else None):
        yield tuple(position)


@emitter
def emit_reduce_window(sweep: Sweep) -> Task:
    x = sweep.x
    dims = x.operands[0].shape.dims
    if prefixes := cumulative(dims, x.attrs):
        return _running_totals(sweep, *prefixes)
    arrays, initial = halves(sweep.operands)
    result = x.shape.leaves()[0]
    untouched = [axis for axis, window in enumerate(window_axes(x.attrs)) if _leaves_alone(window)]
    free = major_first(sweep.results[0], result.dims, range(len(dims)))
    with sweep.over(free, adjacent_axis(arrays[0], untouched)) as outer:
        with sweep.accumulating(_loaded(sweep, initial, ()), lanes=sweep.lanes) as totals:
            for inner in sweep.each(dict(enumerate(x.attrs["window_size"]))):
                with _in_window(sweep, outer, inner) as position:
                    sweep.assign(totals, _combined(x, _read(totals), _loaded(sweep, arrays, position)))
        _store_totals(sweep, position_of(outer), _read(totals))
    return sweep.task(_BODY_COST * result.size * math.prod(x.attrs["window_size"]))


def _running_totals(sweep: Sweep, axis: int, backwards: bool) -> Task:
    """Windows that are the prefixes of an axis, or its suffixes, each from its neighbour's total."""
    x = sweep.x
    arrays, initial = halves(sweep.operands)
    dims = x.operands[0].shape.dims
    others = [other for other in range(len(dims)) if other != axis]
    with sweep.over(major_first(arrays[0], dims, others), adjacent_axis(arrays[0], others)) as outer:

        def place(count: Index) -> Position:
            return position_of(outer, {axis: count.times(-1).plus(dims[axis] - 1) if backwards else count})

        # The initial value comes first in each window, so it cannot be part of a total that grows backwards.
        start = list(map(sweep.let, _loaded(sweep, initial, ())))
        first = _loaded(sweep, arrays, place(ZERO))
        with_start = _combined(x, start, first)
        _store_totals(sweep, place(ZERO), with_start)
        with sweep.accumulating(first if backwards else with_start, lanes=sweep.lanes) as totals:
            for inner in sweep.each({axis: dims[axis] - 1}):
                position = place(inner[axis].plus(1))
                values = _loaded(sweep, arrays, position)
                sweep.assign(totals, _combined(x, *((values, _read(totals)) if backwards else (_read(totals), values))))
                _store_totals(sweep, position, _combined(x, start, _read(totals)) if backwards else _read(totals))
    return sweep.task(_BODY_COST * math.prod(dims))


def _compared(direction: str, left: Expression, right: Expression) -> Expression:
    return nodes.compute(ops.compare, PRED, left, right, direction=direction, total_order=False)


@emitter
def emit_select_and_scatter(sweep: Sweep) -> Task:
    """Lanes choose different elements, so each window is visited twice: to choose, and to update what was chosen."""
    x = sweep.x
    operand, source, initial = sweep.operands
    dims = x.shape.dims
    box = dict(enumerate(x.attrs["window_size"]))
    untouched = [axis for axis, window in enumerate(window_axes(x.attrs)) if _leaves_alone(window)]
    touched = [axis for axis in range(len(dims)) if axis not in untouched]
    none_yet = nodes.Number(S32, _NONE_YET)

    def number_of(inner: Mapping[int, Index]) -> Expression:
        total = ZERO
        for axis, size in box.items():
            total = total.times(size).plus(inner[axis])
        return nodes.Count(S32, total)

    def visit(corner: dict[int, Index], start: Expression) -> None:
        with sweep.accumulating([start, none_yet], lanes=sweep.lanes) as (best, chosen):
            for inner in sweep.each(box):
                with _in_window(sweep, corner, inner) as position:
                    (other,) = sweep.load([operand], position)
                    (prefers,) = _called(x.attrs["select"], [best.read(), other])
                    keeps = Combine(PRED, ops.and_, prefers, _compared("NE", chosen.read(), none_yet))
                    value = Select(other.dtype, keeps, best.read(), other)
                    sweep.assign([best, chosen], [value, Select(S32, keeps, chosen.read(), number_of(inner))])
        sent = sweep.let(*sweep.load([source], position_of(corner)))
        for inner in sweep.each(box):
            with _in_window(sweep, corner, inner) as position:
                (old,) = sweep.load(sweep.results, position)
                (new,) = _called(x.attrs["scatter"], [old, sent])
                sweep.put(position, [Select(old.dtype, _compared("EQ", chosen.read(), number_of(inner)), new, old)])

    with sweep.over(major_first(operand, dims, untouched), adjacent_axis(operand, untouched)) as outer:
        start = sweep.let(*sweep.load([initial], ()))
        for inner in sweep.each(major_first(operand, dims, touched)):
            sweep.put(position_of(outer, inner), [start])
        for inner in sweep.each({axis: x.operands[1].shape.dims[axis] for axis in touched}):
            visit(outer | inner, start)
    return sweep.task(2 * _BODY_COST * x.operands[1].shape.size * math.prod(box.values()))


def emit_scatter(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    x = step.instruction
    for at, shape in enumerate(x.shape.leaves()):
        if step.reads[at] is not step.writes[at]:
            copy_into(launcher, x.operands[at].shape, operands[at], shape, results[at])
    _emit_updates(launcher, step, operands, results)


@emitter
def _emit_updates(sweep: Sweep) -> Task:
    x = sweep.x
    count = len(sweep.results)
    dims = x.operands[0].shape.dims
    update_dims = x.operands[-1].shape.dims
    axes = IndexAxes.of(x.attrs)
    window = {axis: update_dims[at] for axis, at in zip(axes.spanned(len(dims)), axes.window)}
    elements = Elements({x.operands[count]: sweep.operands[count]}, sweep.machine.vector_bytes)
    for inner in sweep.each(dict(enumerate(update_dims))):
        position = position_of(inner)
        starts, place = elements.window_starts(x, position)
        for axis, start in starts.items():
            place[axis] = place[axis].plus(start)
        with sweep.when(in_bounds(*((start, dims[axis] - window.get(axis, 1) + 1) for axis, start in starts.items()))):
            values = [*sweep.load(sweep.results, tuple(place)), *sweep.load(sweep.operands[count + 1 :], position)]
            sweep.put(tuple(place), _called(x.regions[0], values))
    return sweep.task(_BODY_COST * math.prod(update_dims))
