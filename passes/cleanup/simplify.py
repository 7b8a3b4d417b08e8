"""Identities that change no bit of any result. So no `x + 0 -> x` on floats, and no `x / c -> x * (1 / c)`."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.core.registry import DEFAULT, Op
from ...ir.ops.control import branch_number
from ...ir.ops.movement import clamped_window
from ...ir.ops.products import accumulator_type
from ...ir.program.program import Program
from ...ir.program.trace import emit_before
from ...ir.types.convert import widen
from ...ir.types.dtypes import BF16, F32, KIND, is_narrow_float
from ...ir.values.literal import values_of
from .guarded_updates import select_inside_update
from .rewriting import Rule, apply_rules
from .sort_order import compare_in_sort_order

RULES: defaultdict[str, list[Rule]] = defaultdict(list)
_LARGE = 1 << 12  # elements
_MOST_MOVES = 4  # that a rule looks through, so that the pass stays linear


def simplify(program: Program) -> bool:
    return apply_rules(program, RULES, "simplify")


def rule(*matched: Op) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in matched:
            RULES[op.name].append(function)
        return function

    return register


def _splat(value: Instruction) -> Any:
    """The one number that fills `value`, or None."""
    literal = constant_behind(value)
    return widen(values_of(literal)).item() if literal is not None and KIND[value.shape.dtype] in "biuf" else None


def _unit_reshape_axes(reshape: Instruction) -> list[tuple[int, int]] | None:
    """For a reshape that only adds or drops axes of size 1: its other axes, as (operand's, result's)."""
    if reshape.op is not ops.reshape or not reshape.operands[0].shape.is_static:
        return None
    before, after = ([(a, n) for a, n in enumerate(x.shape.dims) if n != 1] for x in (reshape.operands[0], reshape))
    same = [n for _, n in before] == [n for _, n in after]
    return [(a, b) for (a, _), (b, _) in zip(before, after)] if same else None


def _broadcast(anchor: Instruction, source: Instruction, targets: dict[int, int]) -> Instruction:
    """Broadcast `source` to `anchor`'s sizes. `targets` places each of its axes that is longer than 1."""
    axes = [axis for axis, size in enumerate(source.shape.dims) if size != 1]
    if len(axes) < source.shape.rank:
        source = emit_before(anchor, ops.reshape, source, dims=tuple(source.shape.dims[axis] for axis in axes))
    dimensions = tuple(targets[axis] for axis in axes)
    if list(dimensions) != sorted(dimensions):  # XLA wants them in order
        order = tuple(sorted(range(len(axes)), key=dimensions.__getitem__))
        source = emit_before(anchor, ops.transpose, source, dimensions=order)
        dimensions = tuple(sorted(dimensions))
    return emit_before(anchor, ops.broadcast, source, dims=anchor.shape.dims, dimensions=dimensions)


@rule(ops.get_tuple_element)
def element_of_tuple(x: Instruction) -> Instruction | None:
    """tuple(a, b)[0] -> a"""
    whole = x.operands[0]
    return whole.operands[x.attrs["index"]] if whole.op is ops.tuple_ else None


@rule(ops.reshape, ops.slice_, ops.convert, ops.bitcast_convert, ops.dynamic_slice)
def drop_identity(x: Instruction) -> Instruction | None:
    """An op of these kinds that keeps the shape does nothing."""
    same = x.shape.is_static and x.shape.without_layout() == x.operands[0].shape.without_layout()
    return x.operands[0] if same else None


@rule(ops.transpose, ops.broadcast)
def drop_identity_permutation(x: Instruction) -> Instruction | None:
    """transpose(x, (0, 1, ...)) -> x"""
    order = x.attrs["dimensions"]
    return x.operands[0] if order == tuple(range(len(order))) and x.shape.dims == x.operands[0].shape.dims else None


@rule(ops.pad)
def drop_empty_pad(x: Instruction) -> Instruction | None:
    """pad(x, 0) -> x"""
    return None if any(x.attrs["low"] + x.attrs["high"] + x.attrs["interior"]) else x.operands[0]


@rule(ops.concatenate)
def drop_lone_concatenate(x: Instruction) -> Instruction | None:
    """concatenate(x) -> x"""
    return x.operands[0] if len(x.operands) == 1 else None


@rule(ops.transpose)
def merge_transposes(outer: Instruction) -> Instruction | None:
    """transpose(transpose(x, p), q) -> transpose(x, p[q])"""
    inner = outer.operands[0]
    if inner.op is not ops.transpose:
        return None
    order = tuple(inner.attrs["dimensions"][axis] for axis in outer.attrs["dimensions"])
    return emit_before(outer, ops.transpose, inner.operands[0], dimensions=order)


@rule(ops.reshape)
def merge_reshapes(outer: Instruction) -> Instruction | None:
    """reshape(reshape(x)) -> reshape(x)"""
    inner = outer.operands[0]
    return emit_before(outer, ops.reshape, inner.operands[0], **outer.attrs) if inner.op is ops.reshape else None


@rule(ops.slice_)
def merge_slices(outer: Instruction) -> Instruction | None:
    """x[a:b][c:d] -> x[a + c : a + d]"""
    inner = outer.operands[0]
    if inner.op is not ops.slice_ or not outer.shape.size:
        return None
    first, second = (zip(x.attrs["starts"], x.attrs["limits"], x.attrs["strides"]) for x in (inner, outer))
    picks = [range(*a)[slice(*b)] for a, b in zip(first, second)]
    starts, limits, strides = zip(*((pick[0], pick[-1] + 1, pick.step if len(pick) > 1 else 1) for pick in picks))
    return emit_before(outer, ops.slice_, inner.operands[0], starts=starts, limits=limits, strides=strides)


@rule(ops.broadcast)
def broadcast_from_source(x: Instruction) -> Instruction | None:
    """broadcast(broadcast(x)) and broadcast(x[:, None]) -> broadcast(x); a broadcast that adds no element -> reshape"""
    inner = x.operands[0]
    targets = x.attrs["dimensions"]
    if not inner.shape.is_static:
        return None
    if inner.op is ops.broadcast and inner.operands[0].shape.is_static:
        return _broadcast(x, inner.operands[0], {a: targets[b] for a, b in enumerate(inner.attrs["dimensions"])})
    if x.shape.size == inner.shape.size > 0 and list(targets) == sorted(targets):
        return emit_before(x, ops.reshape, inner, dims=x.shape.dims)
    if (pairs := _unit_reshape_axes(inner)) is not None and 1 in inner.shape.dims:
        return _broadcast(x, inner.operands[0], {a: targets[b] for a, b in pairs})
    return _broadcast(x, inner, dict(enumerate(targets))) if 1 in inner.shape.dims else None


@rule(ops.reshape, ops.transpose, ops.slice_, ops.reverse)
def move_broadcast(x: Instruction) -> Instruction | None:
    """reshape(broadcast(scalar)) -> broadcast(scalar), and likewise wherever the source's axes stay whole"""
    inner = x.operands[0]
    if inner.op is not ops.broadcast or not (x.shape.is_static and inner.operands[0].shape.is_static):
        return None
    source = inner.operands[0]
    pairs = enumerate(x.axis_maps()[0]) if x.op is ops.transpose else _unit_reshape_axes(x)
    if source.shape.size == 1:
        return _broadcast(x, source, {})
    if pairs is None:
        return None
    places: dict[int, Any] = dict(pairs)
    return _broadcast(x, source, {a: places[b] for a, b in enumerate(inner.attrs["dimensions"]) if b in places})


@rule(*(op for op in DEFAULT.values() if op.elementwise))
def compute_before_broadcast(x: Instruction) -> Instruction | None:
    """f(broadcast(a), broadcast(b)) -> broadcast(f(a, b))"""
    for operand in x.operands:
        if operand.op is not ops.broadcast or not operand.operands[0].shape.is_static:
            return None
    sources = [operand.operands[0] for operand in x.operands]
    if any(1 in source.shape.dims for source in sources) or any(y.shape.dims != x.shape.dims for y in x.operands):
        return None
    axes = sorted({axis for operand in x.operands for axis in operand.attrs["dimensions"]})
    if len(axes) == x.shape.rank:
        return None
    dims = tuple(x.shape.dims[axis] for axis in axes)
    narrow = [
        emit_before(x, ops.broadcast, source, dims=dims, dimensions=tuple(map(axes.index, operand.attrs["dimensions"])))
        for source, operand in zip(sources, x.operands)
    ]
    result = emit_before(x, x.op, *narrow, **x.attrs)
    return emit_before(x, ops.broadcast, result, dims=x.shape.dims, dimensions=tuple(axes))


@rule(*(op for op in DEFAULT.values() if op.elementwise))
def count_before_broadcast(x: Instruction) -> Instruction | None:
    """f(iota, broadcast(scalar)) -> broadcast(f(a one-dimensional iota, scalar)), on a large array"""
    axes = {y.attrs["iota_dimension"] for y in x.operands if y.op is ops.iota}
    if len(axes) != 1 or not x.shape.is_static or x.shape.size < _LARGE or x.shape.size in x.shape.dims:
        return None
    dims = tuple(x.shape.dims[axis] for axis in axes)
    narrow = []
    for y in x.operands:
        if y.op is ops.iota:
            narrow.append(emit_before(x, ops.iota, dtype=y.shape.dtype, dims=dims, iota_dimension=0))
        elif y.op is ops.broadcast and y.operands[0].shape.dims == ():
            narrow.append(emit_before(x, ops.broadcast, *y.operands, dims=dims, dimensions=()))
        else:
            return None
    return emit_before(
        x, ops.broadcast, emit_before(x, x.op, *narrow, **x.attrs), dims=x.shape.dims, dimensions=tuple(axes)
    )


@rule(ops.add, ops.subtract, ops.multiply, ops.divide)
def drop_neutral_operand(x: Instruction) -> Instruction | None:
    """x * 1, x / 1, x - 0 and x + -0.0 -> x; and x + 0 too, for an x that is never -0"""
    for slot in (1, 0) if x.op.commutative else (1,):
        number = _splat(x.operands[slot])
        other = x.operands[1 - slot]
        if number is None or other.shape.dims != x.shape.dims:
            continue
        if x.op in (ops.multiply, ops.divide):
            neutral = number == 1
        else:
            keeps_zeros = type(number) is not float or (math.copysign(1, number) < 0) == (x.op is ops.add)
            neutral = number == 0 and (keeps_zeros or _is_square(other))
        if neutral:
            return other
    return None


def _is_square(x: Instruction) -> bool:
    return x.op is ops.multiply and x.operands[0] is x.operands[1]


@rule(ops.negate, ops.not_)
def cancel_twice(outer: Instruction) -> Instruction | None:
    """-(-x) -> x"""
    inner = outer.operands[0]
    signed = not outer.shape.dtype.name.endswith("fnu")
    return inner.operands[0] if inner.op is outer.op and signed else None


def _follows_transpose(value: Instruction, steps: int = _MOST_MOVES) -> bool:
    inputs = value.operands if value.op.elementwise and steps else ()
    return value.op is ops.transpose or any(_follows_transpose(operand, steps - 1) for operand in inputs)


@rule(*(op for op in DEFAULT.values() if op.elementwise))
def compute_before_reshape(x: Instruction) -> Instruction | None:
    """f(reshape(a), reshape(b)) -> reshape(f(a, b)) after a transpose or to narrow: the reshape may then copy less"""
    reshapes = [y for y in x.operands if y.op is ops.reshape and all(user is x for user, _ in y.uses)]
    if not reshapes or not x.shape.is_static or not (first := reshapes[0].operands[0]).shape.is_static:
        return None
    narrows = x.op is ops.convert and x.shape.nbytes < first.shape.nbytes
    if not (narrows or _follows_transpose(first)):
        return None
    operands = []
    dims = first.shape.dims
    for y in x.operands:
        if y in reshapes and y.operands[0].shape.dims == dims and y.shape.dims == x.shape.dims:
            operands += y.operands
        elif y.op is ops.broadcast and y.operands[0].shape.dims == ():
            operands.append(emit_before(x, ops.broadcast, *y.operands, dims=dims, dimensions=()))
        else:
            return None
    return emit_before(x, ops.reshape, emit_before(x, x.op, *operands, **x.attrs), dims=x.shape.dims)


@rule(ops.reduce)
def reduce_before_merging(x: Instruction) -> Instruction | None:
    """reduce(reshape(x)) -> reshape(reduce(x)) if no kept axis is split: the reshape would have fixed x's layout"""
    inner, *inits = x.operands
    if inner.op is not ops.reshape or len(inits) > 1 or len(inner.uses) > 1 or not inner.operands[0].shape.size:
        return None
    old, new = (list(itertools.accumulate(y.shape.dims, operator.mul, initial=1)) for y in (*inner.operands, inner))
    kept = [span for axis, span in enumerate(itertools.pairwise(new)) if axis not in x.attrs["dimensions"]]
    if len(old) <= len(new) or not set(old).issuperset(itertools.chain(*kept)):
        return None
    axes = tuple(axis for axis, edge in enumerate(old[:-1]) if not any(low <= edge < high for low, high in kept))
    reduced = emit_before(x, ops.reduce, *inner.operands, *inits, dimensions=axes, to_apply=x.attrs["to_apply"].clone())
    return emit_before(x, ops.reshape, reduced, dims=x.shape.dims)


@rule(ops.slice_, ops.dynamic_slice, ops.gather)
def pick_before_widening(x: Instruction) -> Instruction | None:
    """convert(table)[rows] -> convert(table[rows]) to a wider type, for less than half of the table"""
    inner, *indices = x.operands
    if inner.op is not ops.convert or not (x.shape.is_static and inner.shape.is_static):
        return None
    if 2 * x.shape.size >= inner.shape.size or inner.shape.nbytes <= inner.operands[0].shape.nbytes:
        return None
    return emit_before(x, ops.convert, emit_before(x, x.op, *inner.operands, *indices, **x.attrs), **inner.attrs)


def _widens_exactly(x: Instruction) -> bool:
    """Whether `x` converts narrow floats to f32, or to bf16 from a type that bf16 holds whole."""
    if x.op is not ops.convert or not is_narrow_float(source := x.operands[0].shape.dtype):
        return False
    return x.shape.dtype == F32 or (x.shape.dtype == BF16 and source.itemsize == 1)


@rule(ops.dot)
def widen_inside_dot(x: Instruction) -> Instruction | None:
    """dot(f32(bf16 a).T, b) -> dot(a.T, b), which accumulates in f32 too and reads fewer bytes"""
    if accumulator_type(*(y.shape.dtype for y in (*x.operands, x))) != F32:
        return None
    operands = list(x.operands)
    for slot, source in enumerate(x.operands):
        moves = []
        while source.op in (ops.transpose, ops.reshape) and len(moves) < _MOST_MOVES:
            moves.append(source)
            source = source.operands[0]
        if _widens_exactly(source):
            operands[slot] = source.operands[0]
            for move in reversed(moves):
                operands[slot] = emit_before(x, move.op, operands[slot], **move.attrs)
    return None if operands == x.operands else emit_before(x, ops.dot, *operands, **x.attrs)


@rule(ops.select)
def select_known(x: Instruction) -> Instruction | None:
    """select(true, a, b) and select(p, a, a) -> a"""
    picked = x.operands[1] is x.operands[2] or _splat(x.operands[0])
    return None if picked is None or not x.shape.is_static else x.operands[1 if picked else 2]


rule(ops.select)(select_inside_update)
rule(ops.compare)(compare_in_sort_order)


@rule(ops.dynamic_slice)
def slice_known(x: Instruction) -> Instruction | None:
    """dynamic-slice(x, constants) -> slice(x)"""
    whole, *starts = x.operands
    corners = list(map(_splat, starts))
    if None in corners or not whole.shape.is_static:
        return None
    window = clamped_window(whole.shape.dims, x.shape.dims, corners)[:-1]
    low, high = tuple(part.start for part in window), tuple(part.stop for part in window)
    return emit_before(x, ops.slice_, whole, starts=low, limits=high, strides=(1,) * len(low))


@rule(ops.conditional)
def branch_known(x: Instruction) -> Instruction | None:
    """conditional(constant, ...) -> the branch that it picks"""
    if x.operands[0].op is not ops.constant or x.parent is None:
        return None
    number = branch_number(values_of(x.operands[0].attrs["value"]), len(x.regions))
    return x.parent.splice(x.regions[number], [x.operands[number + 1]], x)
