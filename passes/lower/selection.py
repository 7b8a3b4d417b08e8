"""A sort of which only a few positions are read, as a partial sort. A median then takes linear time."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ...ir import ops
from ...ir.core.graph import CALLS, Instruction
from ...ir.core.regions import sort_keys
from ...ir.ops.indexing import IndexAxes
from ...ir.ops.sorting import picks_from_short_rows
from ...ir.program.program import Program
from ...ir.program.trace import Value, emit_before, trace_before
from ...ir.types.dtypes import S64, Array
from ...ir.values.literal import values_of

_SHORTEST_ROW = 256  # a shorter one is sorted whole in about the same time, unless many go side by side
_MANY_ROWS = 16
_MOST_READ = 1 / 8  # of a row
_MOST_RUNS = 4  # each takes two passes over the row
_HAND_ON = (ops.get_tuple_element, ops.convert, ops.reverse)


def select_from_sorts(program: Program) -> bool:
    sorts = [x for region in program.entry.array_regions(CALLS) for x in region if x.op is ops.sort]
    return sum(map(_select, sorts)) > 0


def _select(sort: Instruction) -> bool:
    """sort(x)[positions] -> partial-sort(x, the runs that hold the positions)[their places in those runs]"""
    axis = sort.attrs["dimension"]
    if not sort.shape.is_static:
        return False
    length = sort.operands[0].shape.dims[axis]
    mirrored = {sort: False}  # the sort and what hands its result on, and whether each has the axis reversed
    readers: dict[Instruction, tuple[Array, int]] = {}
    for value in (pending := [sort]):
        if value.is_root:
            return False
        for user in value.users:
            if user.op in _HAND_ON:
                mirrored[user] = mirrored[value] ^ (user.op is ops.reverse and axis in user.attrs["dimensions"])
                pending.append(user)
            elif windows := _windows(user, axis):
                readers[user] = windows
            else:
                return False
    if not readers or not (keys := sort_keys(sort.regions[0])):
        return False
    runs = _runs(
        (length - start - size, length - start) if mirrored[reader.operands[0]] else (start, start + size)
        for reader, (starts, size) in readers.items()
        for start in np.unique(starts).tolist()
    )
    count = sum(limit - start for start, limit in runs)
    has_many_rows = sort.operands[0].shape.size >= length * _MANY_ROWS
    side_by_side = has_many_rows and len(keys) == 1 and picks_from_short_rows(length, count)
    if not side_by_side and (length < _SHORTEST_ROW or count > length * _MOST_READ):
        return False

    with trace_before(sort) as trace:
        starts, limits = zip(*runs)
        attrs = {"dimension": axis, "starts": starts, "limits": limits, "to_apply": sort.regions[0]}
        parts = {sort: trace.lift(ops.partial_sort(*map(trace.wrap, sort.operands), **attrs))}
    for x in pending[1:]:
        parts[x] = emit_before(x, x.op, parts[x.operands[0]], **x.attrs)
    kept = np.concatenate([np.arange(*run) for run in runs])
    for reader, (starts, size) in readers.items():
        source = reader.operands[0]
        places = np.searchsorted(length - 1 - kept[::-1] if mirrored[source] else kept, starts)
        with trace_before(reader) as trace:
            new = trace.lift(_read_at(reader, trace.wrap(parts[source]), axis, places, size))
        reader.replace_with(new)
    for reader in readers:
        reader.erase_if_dead()
    return True


def _windows(reader: Instruction, axis: int) -> tuple[Array, int] | None:
    """Where the windows that it reads start along the axis, and their size, if those are known now."""
    if not reader.shape.is_static or reader.shape.is_tuple or not reader.shape.size:
        return None
    if reader.op is ops.slice_:
        start, limit = (reader.attrs[name][axis] for name in ("starts", "limits"))
        return np.array(start), limit - start
    if reader.op is not ops.gather or reader.operands[1].op is not ops.constant:
        return None
    if axis not in (axes := IndexAxes.of(reader.attrs)).indexed:
        return None
    size = reader.attrs["slice_sizes"][axis]
    return _index_vectors(reader).take(axes.indexed.index(axis), axes.vector), size


def _index_vectors(gather: Instruction) -> Array:
    """Each start is moved to where its window fits, as the gather itself would do."""
    axes = IndexAxes.of(gather.attrs)
    indices = values_of(gather.operands[1].attrs["value"]).astype(np.float64)  # every integer type keeps its order
    vectors = np.moveaxis(indices if axes.vector < indices.ndim else indices[..., None], axes.vector, -1)
    room = [gather.operands[0].shape.dims[axis] - gather.attrs["slice_sizes"][axis] for axis in axes.indexed]
    return np.moveaxis(vectors.clip(0, room).astype(S64), -1, axes.vector)


def _runs(windows: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """A few ranges that cover the windows, with the widest gaps left between them."""
    starts, limits = np.array(sorted(windows)).T
    limits = np.maximum.accumulate(limits)
    gaps = starts[1:] - limits[:-1]
    cuts = sorted(at for at in np.argsort(-gaps, kind="stable")[: _MOST_RUNS - 1] if gaps[at] > 0)
    return list(zip(starts[[0, *(at + 1 for at in cuts)]].tolist(), limits[[*cuts, -1]].tolist()))


def _read_at(reader: Instruction, part: Value, axis: int, starts: Array, size: int) -> Value:
    if reader.op is ops.slice_:
        ends = {"starts": int(starts), "limits": int(starts) + size}
        moved = {name: (*reader.attrs[name][:axis], end, *reader.attrs[name][axis + 1 :]) for name, end in ends.items()}
        return ops.slice_(part, **{**reader.attrs, **moved})
    axes = IndexAxes.of(reader.attrs)
    vectors = _index_vectors(reader)
    np.moveaxis(vectors, axes.vector, 0)[axes.indexed.index(axis)] = starts
    return ops.gather(part, vectors, **reader.attrs)
