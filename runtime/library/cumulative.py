"""Cumulative sums and their kin: a running total down an array, or by doubling within a vector along its minor axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.core.graph import Instruction
from ...ir.core.regions import cumulative
from ...ir.plan.steps import Step
from ...ir.plan.tiling import is_plain_reduction
from ...ir.program.cse_keys import cse_key
from ...ir.types.shape import physical_order, strides_of
from ..codegen import accesses as arrays
from ..codegen.accesses import Array
from ..codegen.launcher import Launcher
from ..llvm.abi import TASK
from ..llvm.conversions import convert, decode, encode, rounded
from ..llvm.elementwise import combine
from ..llvm.regions import identity, reducer, total_type, widened
from ..llvm.writer import Function, Unit, Value
from ..loops.affine import Index, Lanes, first_lanes
from ..loops.tasks import Task

_COST = 4  # machine instructions for a vector
_WIDE_ROW = 256  # elements that lie within one step along the axis
_VECTORS_ACROSS = 4  # of such a row, which are summed side by side


def applies(x: Instruction) -> bool:
    if not is_plain_reduction(x) or not x.shape.size:
        return False
    operand = x.operands[0].shape
    return bool(cumulative(operand.dims, x.attrs)) and physical_order(operand) == physical_order(x.shape)


def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
    x = step.instruction
    task = launcher.once((cse_key(x), x.operands[0].shape), lambda: _write_task(launcher.unit, x))
    launcher.launch(task.name, [*operands, *results], task.tiles, task.parallel, work=task.work)


def _write_task(unit: Unit, x: Instruction) -> Task:
    """Its arguments are the operand, the initial value and the result, seen as [outer, axis, inner]."""
    f = Function(unit, "cumulative", TASK)
    op = reducer(x)
    dtype = x.shape.dtype
    axis, backwards = cumulative(x.shape.dims, x.attrs) or (0, False)
    length = x.shape.dims[axis]
    inner = strides_of(x.shape)[axis]
    lanes_of_vector = unit.vector_bytes // max(dtype.itemsize, 4)
    count = lanes_of_vector * (_VECTORS_ACROSS if inner >= _WIDE_ROW else 1)
    columns = math.ceil(inner / count)
    source, initial, target = (
        Array(f.load(f.parameters[0].offset(8 * number), "ptr"), dtype, (length * inner, inner, 1))
        for number in range(3)
    )
    wide = total_type(x, length // count if inner == 1 else length)
    start = widened(decode(arrays.load(initial, (), Lanes(), {}), dtype), wide)

    def step(outer: Value, along: Index, across: Index, lanes: Lanes, total: Value) -> Value:
        position = Index.of(outer), along.times(-1).plus(length - 1) if backwards else along, across
        value = decode(arrays.load(source, position, lanes, {}), dtype)
        shift = 1
        while along.step and shift < count:
            earlier = [lane - shift if lane >= shift else count for lane in range(count)]
            value = combine(op, dtype, value.shuffle(earlier, identity(f, op, dtype).spread(count)), value)
            shift *= 2
        if along.step:  # one total serves all the lanes, so only it need be wide
            result = rounded(combine(op, dtype, total.cast("fptrunc", value.element), value), dtype)
            total = combine(op, wide, total, widened(value.shuffle([count - 1]), wide))
        else:
            total = combine(op, wide, total, widened(value, wide))
            result = convert(total, wide, dtype)
        arrays.store(target, position, lanes, encode(result, dtype))
        return total

    with f.loop(f.parameters[1], f.parameters[2], name="tile") as tile:
        if inner == 1:
            whole = length - length % count
            with f.loop(0, whole, count, [start], "along") as loop:
                along = Index.of(loop.index)._replace(step=1)
                loop.carried = [step(tile.index, along, Index(), Lanes(count), loop.carried[0])]
            if whole < length:
                rest = first_lanes(count, f.value("i64", length - whole))
                step(tile.index, Index(whole, (), 1), Index(), rest, loop.carried[0])
        else:
            outer = tile.index // columns
            first = tile.index % columns * count
            lanes = first_lanes(count, f.intrinsic("smin", inner - first, count)) if inner % count else Lanes(count)
            with f.loop(0, length, 1, [start.spread(count)], "along") as loop:
                across = Index.of(first)._replace(step=1)
                loop.carried = [step(outer, Index.of(loop.index), across, lanes, loop.carried[0])]
    f.do("ret void")
    return Task(f.name, x.shape.size // (length * inner) * columns, _COST * x.shape.size)
