"""Reductions, windows and scatters with any body and any number of arrays: those that no fusion takes.

Each applies its body strictly in index order, as written. Vectors and threads run along the axes that it leaves alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...ir.core.graph import Instruction
from ...ir.core.regions import cumulative
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.reductions import halves
from ...ir.ops.windows import WindowAxis, window_axes
from ...ir.plan.steps import Step
from ...ir.plan.tiling import is_plain_reduction
from ...ir.types.dtypes import DType
from ..codegen.accesses import Array
from ..codegen.fusions import copy_into
from ..codegen.launcher import Launcher
from ..llvm.conversions import convert
from ..llvm.elementwise import combine
from ..llvm.regions import call_region, reducer, total_type, widened
from ..llvm.writer import Function, Value
from ..loops.affine import Index, Lanes
from ..loops.elements import Elements
from ..loops.tasks import Task
from .sweeps import Carried, Sweep, adjacent_axis, emitter, major_first, position_of

_BODY_COST = 8  # machine instructions that a body is taken to cost, for deciding on threads
_NONE_YET = -1  # as the number of a window's chosen element


def _total_type(x: Instruction) -> DType:
    """Of a plain reduction. A long sum is kept in a wider type, or it would drift."""
    return total_type(x, x.index_maps()[0].terms)


def _load_terms(sweep: Sweep, arrays: Sequence[Array], position: tuple[Index, ...]) -> Carried:
    values = sweep.load(arrays, position)
    return [widened(values[0], _total_type(sweep.x))] if is_plain_reduction(sweep.x) else values


def _combined(sweep: Sweep, totals: Carried, values: Carried) -> Carried:
    """A plain sum is rounded to its own type only at the end, as everywhere."""
    x = sweep.x
    if is_plain_reduction(x):
        return [combine(reducer(x), _total_type(x), totals[0], values[0])]
    return call_region(sweep.f, x.regions[0], [*totals, *values])


def _store_totals(sweep: Sweep, position: tuple[Index, ...], totals: Carried) -> None:
    if is_plain_reduction(sweep.x):
        totals = [convert(totals[0], _total_type(sweep.x), sweep.x.shape.dtype)]
    sweep.store(sweep.results, position, totals)


@emitter
def emit_reduce(sweep: Sweep) -> Task:
    arrays, initial = halves(sweep.operands)
    dims = sweep.x.operands[0].shape.dims
    summed = {axis: dims[axis] for axis in sorted(sweep.x.attrs["dimensions"])}
    kept = [axis for axis in range(len(dims)) if axis not in summed]
    with sweep.over(major_first(arrays[0], dims, kept), adjacent_axis(arrays[0], kept)) as outer:

        def add(inner: dict[int, Index], totals: Carried) -> Carried:
            return _combined(sweep, totals, _load_terms(sweep, arrays, position_of(outer, inner)))

        totals = sweep.fold(summed, _load_terms(sweep, initial, ()), add)
        _store_totals(sweep, tuple(outer[axis] for axis in kept), totals)
    return sweep.task(_BODY_COST * math.prod(dims))


def _leaves_alone(window: WindowAxis) -> bool:
    return (window.size, window.stride, window.low, window.high, window.lhs_dilate) == (1, 1, 0, 0, 1)


def _in_window(
    f: Function,
    windows: Sequence[WindowAxis],
    dims: Sequence[int],
    outer: Mapping[int, Index],
    inner: Mapping[int, Index],
) -> tuple[tuple[Index, ...], list[Value]]:
    """The operand's position for an offset within a window, and the conditions for it to be no padding or hole."""
    position = []
    conditions = []
    for axis, (window, size) in enumerate(zip(windows, dims)):
        index = outer[axis].times(window.stride).plus(inner[axis].times(window.rhs_dilate)).plus(-window.low)
        if window.low > 0 or window.high > 0:
            conditions.append(index.first(f).compare("ule", (size - 1) * window.lhs_dilate))
        if window.lhs_dilate > 1:
            conditions.append((index.first(f) % window.lhs_dilate).equals(0))
            index = Index.of(index.first(f) // window.lhs_dilate)
        position.append(index)
    return tuple(position), conditions


@emitter
def emit_reduce_window(sweep: Sweep) -> Task:
    x = sweep.x
    dims = x.operands[0].shape.dims
    if prefixes := cumulative(dims, x.attrs):
        return _running_totals(sweep, *prefixes)
    arrays, initial = halves(sweep.operands)
    windows = window_axes(x.attrs)
    result = x.shape.leaves()[0]
    untouched = [axis for axis, window in enumerate(windows) if _leaves_alone(window)]
    free = major_first(sweep.results[0], result.dims, range(len(dims)))
    with sweep.over(free, adjacent_axis(arrays[0], untouched)) as outer:

        def add(inner: dict[int, Index], totals: Carried) -> Carried:
            position, inside = _in_window(sweep.f, windows, dims, outer, inner)
            return sweep.only_if(inside, totals, lambda: _combined(sweep, totals, _load_terms(sweep, arrays, position)))

        totals = sweep.fold(dict(enumerate(x.attrs["window_size"])), _load_terms(sweep, initial, ()), add)
        _store_totals(sweep, position_of(outer), totals)
    return sweep.task(_BODY_COST * result.size * math.prod(x.attrs["window_size"]))


def _running_totals(sweep: Sweep, axis: int, backwards: bool) -> Task:
    """Windows that are the prefixes of an axis, or its suffixes, each from its neighbour's total."""
    arrays, initial = halves(sweep.operands)
    dims = sweep.x.operands[0].shape.dims
    others = [other for other in range(len(dims)) if other != axis]
    with sweep.over(major_first(arrays[0], dims, others), adjacent_axis(arrays[0], others)) as outer:
        start = _load_terms(sweep, initial, ())

        def place(count: Index) -> tuple[Index, ...]:
            return position_of(outer, {axis: count.times(-1).plus(dims[axis] - 1) if backwards else count})

        def add(inner: dict[int, Index], totals: Carried) -> Carried:
            position = place(inner[axis].plus(1))
            values = _load_terms(sweep, arrays, position)
            totals = _combined(sweep, values, totals) if backwards else _combined(sweep, totals, values)
            _store_totals(sweep, position, _combined(sweep, start, totals) if backwards else totals)
            return totals

        # The initial value comes first in each window, so it cannot be part of a total that grows backwards.
        first = _load_terms(sweep, arrays, place(Index(0)))
        with_start = _combined(sweep, start, first)
        _store_totals(sweep, place(Index(0)), with_start)
        sweep.fold({axis: dims[axis] - 1}, first if backwards else with_start, add)
    return sweep.task(_BODY_COST * math.prod(dims))


@emitter
def emit_select_and_scatter(sweep: Sweep) -> Task:
    """Lanes choose different elements, so each window is visited twice: to choose, and to update what was chosen."""
    x = sweep.x
    f = sweep.f
    operand, source, initial = sweep.operands
    dims = x.shape.dims
    windows = window_axes(x.attrs)
    box = dict(enumerate(x.attrs["window_size"]))
    untouched = [axis for axis, window in enumerate(windows) if _leaves_alone(window)]
    touched = [axis for axis in range(len(dims)) if axis not in untouched]

    def number_of(inner: Mapping[int, Index]) -> Value:
        total = Index()
        for axis, size in box.items():
            total = total.times(size).plus(inner[axis])
        return total.first(f).resize("i32")

    def visit(corner: dict[int, Index]) -> Carried:
        def choose(inner: dict[int, Index], best: Carried) -> Carried:
            position, inside = _in_window(f, windows, dims, corner, inner)

            def challenged() -> Carried:
                value, number = best
                (other,) = sweep.load([operand], position)
                keeps = call_region(f, x.attrs["select"], [value, other])[0] & number.compare("ne", _NONE_YET)
                return [keeps.select(value, other), keeps.select(number, number_of(inner))]

            return sweep.only_if(inside, best, challenged)

        def update(inner: dict[int, Index], _: Carried) -> Carried:
            position, inside = _in_window(f, windows, dims, corner, inner)

            def updated() -> Carried:
                (old,) = sweep.load(sweep.results, position)
                (new,) = call_region(f, x.attrs["scatter"], [old, sent])
                sweep.store(sweep.results, position, [chosen.equals(number_of(inner)).select(new, old)])
                return []

            return sweep.only_if(inside, [], updated)

        _, chosen = sweep.fold(box, [*start, f.value("i32", _NONE_YET)], choose)
        (sent,) = sweep.load([source], position_of(corner))
        return sweep.fold(box, [], update)

    with sweep.over(major_first(operand, dims, untouched), adjacent_axis(operand, untouched)) as outer:
        start = sweep.load([initial], ())

        def fill(inner: dict[int, Index], _: Carried) -> Carried:
            sweep.store(sweep.results, position_of(outer, inner), start)
            return []

        sweep.fold(major_first(operand, dims, touched), [], fill)
        corners = {axis: x.operands[1].shape.dims[axis] for axis in touched}
        sweep.fold(corners, [], lambda inner, _: visit({**outer, **inner}))
    return sweep.task(2 * _BODY_COST * x.operands[1].shape.size * math.prod(box.values()))


def emit_scatter(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
    x = step.instruction
    for at, shape in enumerate(x.shape.leaves()):
        if step.reads[at] is not step.writes[at]:
            copy_into(launcher, x.operands[at].shape, operands[at], shape, results[at])
    _emit_updates(launcher, step, operands, results)


@emitter
def _emit_updates(sweep: Sweep) -> Task:
    x = sweep.x
    f = sweep.f
    count = len(sweep.results)
    indices: Instruction = x.operands[count]
    dims = x.operands[0].shape.dims
    update_dims = x.operands[-1].shape.dims
    axes = IndexAxes.of(x.attrs)
    window = {axis: update_dims[at] for axis, at in zip(axes.spanned(len(dims)), axes.window)}
    elements = Elements(f, {indices: sweep.operands[count]}, inline=True, short_axes=False)

    def apply(inner: dict[int, Index], _: Carried) -> Carried:
        position = position_of(inner)
        with elements.scope():
            starts, place = elements.window_starts(x, position, Lanes())
        fits = [start.compare("ule", dims[axis] - window.get(axis, 1)) for axis, start in starts.items()]
        for axis, start in starts.items():
            place[axis] = place[axis].plus(Index.of(start))

        def updated() -> Carried:
            values = [*sweep.load(sweep.results, tuple(place)), *sweep.load(sweep.operands[count + 1 :], position)]
            sweep.store(sweep.results, tuple(place), call_region(f, x.regions[0], values))
            return []

        return sweep.only_if(fits, [], updated)

    with sweep.over({}):
        sweep.fold(dict(enumerate(update_dims)), [], apply)
    return sweep.task(_BODY_COST * math.prod(update_dims))
