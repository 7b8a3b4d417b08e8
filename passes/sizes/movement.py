"""How the ops that move elements keep them at the start of each axis."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from ...ir import ops
from ...ir.core import regions
from ...ir.core.graph import Instruction
from ...ir.expansions.building import as_type, full, like, positions, reshaped, spread
from ...ir.ops.indexing import IndexAxes, scatter_operands, window_sizes
from ...ir.ops.movement import padded_size
from ...ir.program.trace import Value
from ...ir.signatures.arguments import replaced
from ...ir.support.errors import Unsupported
from ...ir.types.dtypes import S32, S64, U64
from ...ir.types.sizes import MAX_SIZE, Size, limits_of
from .identities import identity_of
from .padder import Padder, again, fitted, rule, varying_axes


@rule(ops.broadcast, ops.iota)
def _sized(padder: Padder, x: Instruction, *operands: Value) -> Value:
    return again(x, *operands, dims=padder.dims(x.shape.dims))


@rule(ops.reshape)
def _reshape(padder: Padder, x: Instruction, operand: Value) -> Value:
    """The axes fall into groups of equal size. In a group where only the major axis varies, nothing has to move."""
    if 0 in operand.shape:
        return full(0, operand.dtype, padder.dims(x.shape.dims))
    groups = _groups(*([size for size in y.shape.dims if size != 1] for y in (x.operands[0], x)))
    moved = {}
    for axis, (old, new) in enumerate(groups):
        is_dense = not any(isinstance(size, Size) for size in old[1:] + new[1:])
        if old != new and not (is_dense and math.prod(padder.dims(old)) == math.prod(padder.dims(new))):
            moved[axis] = _sources(padder, old, new)
    if moved:
        operand = reshaped(
            padder.trimmed(operand, x.operands[0].shape.dims), *(math.prod(padder.dims(old)) for old, _ in groups)
        )
    for axis, sources in moved.items():
        operand = _taken(operand, sources, axis)
    return reshaped(operand, *padder.dims(x.shape.dims))


def _taken(x: Value, places: Value, axis: int) -> Value:
    return ops.gather(
        x,
        places,
        offset_dims=[other for other in range(x.ndim) if other != axis],
        collapsed_slice_dims=[axis],
        start_index_map=[axis],
        index_vector_dim=1,
        slice_sizes=replaced(x.shape, axis, 1),
    )


def _groups(old: list[Any], new: list[Any]) -> list[tuple[list[Any], list[Any]]]:
    """(2, n, 6) and (2*n, 2, 3) give [([2, n], [2*n]), ([6], [2, 3])]."""
    ends = {total: end for end, total in enumerate(itertools.accumulate(new, operator.mul), 1)}
    cuts = [(end, ends[total]) for end, total in enumerate(itertools.accumulate(old, operator.mul), 1) if total in ends]
    return [(old[a:b], new[c:d]) for (a, c), (b, d) in itertools.pairwise([(0, 0), *cuts])]


def _sources(padder: Padder, old: Sequence[Any], new: Sequence[Any]) -> Value:
    """For each place in the new padded axes, its place in the old ones. Both are flat."""
    if max(math.prod(padder.dims(sizes)) for sizes in (old, new)) > MAX_SIZE:
        raise Unsupported("this reshape is too large for s32 positions")
    dims = padder.dims(new)
    number = positions(dims, 0)
    for axis, size in list(enumerate(new))[1:]:
        number = ops.add(ops.multiply(number, spread(padder.value(size), dims)), positions(dims, axis))
    place = like(0, number)
    stride = 1
    for size in reversed(old[1:]):
        length = spread(padder.value(size), dims)
        place = ops.add(place, ops.multiply(ops.remainder(number, length), like(stride, number)))
        number = ops.divide(number, length)
        stride *= padder.capacity(size)
    return reshaped(ops.add(place, ops.multiply(number, like(stride, number))), math.prod(dims))


def _with_room(padder: Padder, x: Value, last_starts: Sequence[Any], sizes: Sequence[Any]) -> Value:
    """`x` with enough padding that a window of these sizes, with its own padding, is not moved back to fit."""
    needs = (
        padder.capacity(start) + padder.capacity(n) if isinstance(n, Size) else n
        for start, n in zip(last_starts, sizes)
    )
    return fitted(x, list(map(max, x.shape, needs)))


def _window(padder: Padder, x: Value, starts: Sequence[Any], sizes: Sequence[Any]) -> Value:
    x = _with_room(padder, x, starts, sizes)
    return ops.dynamic_slice(x, *map(padder.value, starts), dynamic_slice_sizes=padder.dims(sizes))


def _made_fixed(x: Instruction) -> list[int]:
    """The axes that vary in its operand alone. All of `x[0]` is needed, which says nothing of how much of `x` is."""
    return [axis for axis in varying_axes(x.operands[0]) if not isinstance(x.shape.dims[axis], Size)]


@rule(ops.slice_)
def _slice(padder: Padder, x: Instruction, operand: Value) -> Value:
    starts, strides = x.attrs["starts"], x.attrs["strides"]
    if any(isinstance(stride, Size) for stride in strides):
        raise Unsupported("the stride of this slice varies")
    sizes = list(map(operator.sub, x.attrs["limits"], starts))
    if (fixed := _made_fixed(x)) or any(isinstance(start, Size) for start in starts):
        corner = list(map(padder.value, starts))
        for axis in fixed:  # this changes no start, but tells where the elements end
            corner[axis] = ops.minimum(corner[axis], padder.value(x.operands[0].shape.dims[axis] - sizes[axis]))
        operand = _with_room(padder, operand, starts, sizes)
        operand = ops.dynamic_slice(operand, *corner, dynamic_slice_sizes=padder.dims(sizes))
        starts = (0,) * len(starts)
    counts = padder.dims(x.shape.dims)
    limits = [start + max((count - 1) * stride + 1, 0) for start, count, stride in zip(starts, counts, strides)]
    return again(x, fitted(operand, list(map(max, operand.shape, limits))), starts=starts, limits=limits)


@rule(ops.reverse)
def _reverse(padder: Padder, x: Instruction, operand: Value) -> Value:
    flipped = varying_axes(x, x.attrs["dimensions"])
    starts = [
        room - size if axis in flipped else 0 for axis, (room, size) in enumerate(zip(operand.shape, x.shape.dims))
    ]
    if not flipped:
        return again(x, operand)
    return _window(padder, again(x, padder.masked(operand, x.shape.dims, flipped, 0)), starts, x.shape.dims)


@rule(ops.concatenate)
def _concatenate(padder: Padder, x: Instruction, *parts: Value) -> Value:
    """Each part is moved to where it starts, and shows from there on."""
    axis = x.attrs["dimension"]
    starts = list(itertools.accumulate((part.shape.dims[axis] for part in x.operands[:-1]), initial=0))
    if not any(isinstance(start, Size) for start in starts):
        return again(x, *parts)
    sources, firsts = zip(*(_as_range(part, axis) for part in x.operands))
    if len(set(sources)) == 1 and sources[0] not in x.operands:  # as in a roll, whose parts would take several passes
        places = positions([padder.capacity(x.shape.dims[axis])], 0)
        shift = full(0, S32, places.shape)
        for start, first in zip(starts, firsts):
            is_reached = ops.compare(places, spread(padder.value(start), places.shape), direction="GE")
            shift = ops.select(is_reached, spread(padder.value(first - start), places.shape), shift)
        last = spread(padder.value(sources[0].shape.dims[axis] - 1), places.shape)
        return _taken(padder.values[sources[0]], ops.minimum(ops.add(places, shift), last), axis)
    dims = padder.dims(x.shape.dims)
    result = fitted(parts[0], dims)
    none = [0] * len(dims)
    for start, part, y in zip(starts[1:], parts[1:], x.operands[1:]):
        part = padder.masked(part, y.shape.dims, [axis], 0)
        moved = padded_by(padder, part, y.shape.dims, full(0, part.dtype), replaced(none, axis, start), none, none)
        result = padder.past(result, axis, start, fitted(moved, dims))
    return result


def _as_range(x: Instruction, axis: int) -> tuple[Instruction, Any]:
    """The array that it is a range of along this axis, and where it starts there."""
    if x.op is not ops.slice_ or set(x.attrs["strides"]) != {1}:
        return x, 0
    (whole,) = x.operands
    is_range = replaced(x.shape.dims, axis, 0) == replaced(whole.shape.dims, axis, 0)
    return (whole, x.attrs["starts"][axis]) if is_range else (x, 0)


@rule(ops.pad)
def _pad(padder: Padder, x: Instruction, operand: Value, value: Value) -> Value:
    dims = x.operands[0].shape.dims
    return padded_by(padder, padder.masked(operand, dims, _made_fixed(x), 0), dims, value, **x.attrs)


def padded_by(
    padder: Padder, x: Value, sizes: Sequence[Any], value: Value, low: Any, high: Any, interior: Any
) -> Value:
    """Where `low` varies, `x` gets the most that it can be, and a window then drops the excess."""
    if any(isinstance(gap, Size) for gap in interior):
        raise Unsupported("the interior padding varies")
    dims = list(map(padded_size, sizes, low, high, interior))
    most = [limits_of(amount, padder.capacities)[1] for amount in low]
    excess = list(map(operator.sub, most, low))
    rooms = map(operator.add, padder.dims(excess), padder.dims(dims))
    rest = [room - padded_size(size, before, 0, gap) for room, size, before, gap in zip(rooms, x.shape, most, interior)]
    x = ops.pad(x, value, low=most, high=rest, interior=interior)
    if any(isinstance(amount, Size) for amount in low):
        x = _window(padder, x, excess, dims)
    for axis, size in enumerate(sizes):
        if isinstance(size, Size) and limits_of(high[axis])[1] > 0:
            x = padder.past(x, axis, dims[axis] - high[axis], value)
    return x


def _wide(index: Value) -> Value:
    """In a signed type that holds any size."""
    if index.dtype == U64:
        index = ops.minimum(index, like(MAX_SIZE, index))
    return index if index.dtype == S32 else as_type(index, S64)


def _clamped(padder: Padder, starts: Sequence[Value], last_starts: Sequence[Any]) -> list[Value]:
    """The op itself would only keep its window inside the padding."""
    pairs = zip(map(_wide, starts), last_starts)
    return [ops.minimum(start, as_type(padder.value(last), start.dtype)) for start, last in pairs]


@rule(ops.dynamic_slice)
def _dynamic_slice(padder: Padder, x: Instruction, operand: Value, *starts: Value) -> Value:
    last_starts = list(map(operator.sub, x.operands[0].shape.dims, x.shape.dims))
    operand = _with_room(padder, operand, last_starts, x.shape.dims)
    return again(x, operand, *_clamped(padder, starts, last_starts), dynamic_slice_sizes=padder.dims(x.shape.dims))


@rule(ops.dynamic_update_slice)
def _dynamic_update_slice(padder: Padder, x: Instruction, operand: Value, update: Value, *starts: Value) -> Value:
    sizes = x.update.shape.dims
    last_starts = list(map(operator.sub, x.shape.dims, sizes))
    corner = _clamped(padder, starts, last_starts)
    operand = _with_room(padder, operand, last_starts, sizes)
    if partial := [axis for axis in varying_axes(x.update) if last_starts[axis] != 0]:
        old = ops.dynamic_slice(operand, *corner, dynamic_slice_sizes=update.shape)
        update = padder.masked(update, sizes, partial, old)
    return again(x, operand, update, *corner)


def _last_starts(padder: Padder, indices: Value, axes: IndexAxes, last_starts: Sequence[Any]) -> Value:
    """The largest index that fits, in the shape of the indices."""
    entries = [as_type(padder.value(last_starts[axis]), indices.dtype) for axis in axes.indexed]
    if len(entries) == 1:
        return spread(entries[0], indices.shape)
    vector = ops.concatenate(*(reshaped(entry, 1) for entry in entries), dimension=0)
    return spread(vector, indices.shape, [axes.vector])


@rule(ops.gather)
def _gather(padder: Padder, x: Instruction, operand: Value, indices: Value) -> Value:
    axes = IndexAxes.of(x.attrs)
    dims, sizes = x.operands[0].shape.dims, x.attrs["slice_sizes"]
    last_starts = [dims[axis] - size if axis in axes.indexed else 0 for axis, size in enumerate(sizes)]
    if any(isinstance(size, Size) for axis in axes.indexed for size in (dims[axis], sizes[axis])):
        indices = _wide(indices)
        indices = ops.minimum(indices, _last_starts(padder, indices, axes, last_starts))
    operand = _with_room(padder, operand, last_starts, sizes)
    if indices.shape != (len(axes.indexed),) or axes.vector or not axes.indexed:
        return again(x, operand, indices, slice_sizes=padder.dims(sizes))
    # One window, which is how JAX writes x[1:]. As a slice, it reads no further than it must.
    entries = (
        reshaped(ops.slice_(indices, starts=(at,), limits=(at + 1,), strides=(1,))) for at in range(indices.shape[0])
    )
    starts = dict(zip(axes.indexed, entries))
    corner = (starts.get(axis, full(0, indices.dtype)) for axis in range(operand.ndim))
    return reshaped(
        ops.dynamic_slice(operand, *corner, dynamic_slice_sizes=padder.dims(sizes)), *padder.dims(x.shape.dims)
    )


@rule(ops.scatter)
def _scatter(padder: Padder, x: Instruction, *operands: Value) -> Any:
    """A window that is padding, or that does not fit, gets the index -1, which drops it."""
    arrays, indices, updates = scatter_operands(operands)
    _, listed, (update, *_) = scatter_operands(x.operands)
    axes = IndexAxes.of(x.attrs)
    dims = x.shape.leaves()[0].dims
    sizes = window_sizes(len(dims), update.shape.dims, axes)
    last_starts = [dims[axis] - size if axis in axes.indexed else 0 for axis, size in enumerate(sizes)]
    arrays = [_with_room(padder, array, last_starts, sizes) for array in arrays]
    indices = _wide(indices)
    # A window of one element may land in the padding, where it does no harm.
    if any(sizes[axis] != 1 and Size in (type(dims[axis]), type(sizes[axis])) for axis in axes.indexed):
        fits = ops.compare(indices, _last_starts(padder, indices, axes, last_starts), direction="LE")
        indices = ops.select(fits, indices, like(-1, indices))
    unbatched = [axis for axis in varying_axes(listed) if axis not in axes.index_batching]
    if unbatched and not axes.indexed:
        raise Unsupported("this scatter has no index by which to drop a window")
    indices = padder.masked(indices, listed.shape.dims, unbatched, -1)
    spanned = zip(axes.window, axes.spanned(len(dims)))
    if partial := [at for at, axis in spanned if isinstance(sizes[axis], Size) and sizes[axis] != dims[axis]]:
        harmless = functools.partial(_harmless_update, x, indices, axes)
        updates = [padder.masked(y, update.shape.dims, partial, harmless(old, y)) for old, y in zip(arrays, updates)]
    return again(x, *arrays, indices, *updates)


def _harmless_update(x: Instruction, indices: Value, axes: IndexAxes, operand: Value, update: Value) -> Any:
    """For the padding of a window, where that lies over elements of the operand."""
    body = x.attrs["to_apply"]
    if (identity := identity_of(body)) is not None:
        return identity
    if not regions.overwrites(body) or axes.listing(indices.ndim).keys() - axes.index_batching:
        raise Unsupported("the windows of this scatter vary, and may overlap")
    return ops.gather(
        operand,
        indices,
        offset_dims=axes.window,
        collapsed_slice_dims=axes.collapsed,
        start_index_map=axes.indexed,
        operand_batching_dims=axes.batching,
        start_indices_batching_dims=axes.index_batching,
        index_vector_dim=axes.vector,
        slice_sizes=window_sizes(operand.ndim, update.shape, axes),
    )
