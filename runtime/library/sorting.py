"""`sort`, `partial-sort` and `topk`, a row at a time.

A comparator that orders by keys is never called: its keys become integers, the *ranks*. An array that is sorted by its
own values needs only those. Otherwise *entries* of a rank and an index are sorted, and the indices then move each
array's elements. Any other comparator drives a merge sort.

The entries whose ranks lie between two bounds are one run of the result, which can be sorted without the others. A
partial sort selects its bounds, and threads that share a long row draw theirs from a sample. A stable sort has only
one result, so that does not depend on the bounds.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import SortKey, sort_keys
from ...ir.ops.sorting import picks_from_short_rows
from ...ir.types.dtypes import BITS, KIND, PRED, S32, S64, DType, integer_range
from ...ir.types.layout import ceil_div
from ..loops.affine import ZERO, Element, Index, Memory, Variable
from ..loops.kernels import Local, Subscript, constant_table
from ..loops.nodes import CallRegion, Task, arithmetic
from . import sweeps
from .quicksort import lanes_of
from .sort_kernels import SLACK
from .sort_rows import ENTRY_BYTES, SortRow, buffer_starts, key_type, rank_of, rank_type, value_of_rank
from .sweeps import Sweep, emitter, major_first

_LONGEST = 2**31 - SLACK
_COST = 64  # machine instructions for an element, for deciding on threads
_SELECTION_COST = 16
_SHORTEST_SHARE = 1 << 13  # elements of a row for each thread that shares it
_MOST_SHARES = 32  # each thread reads the whole row twice, so more would gain little
_SAMPLED = 1024  # ranks, from which the threads draw their bounds
_GOLDEN_SECTION = 0x9E3779B9  # of 2**32. Its multiples spread evenly, and follow no period of the data.
_SPARE_CANDIDATES = 64  # of a top-k, or k if that is more
_SIDE_BY_SIDE = 4  # vectors in one round of a search for the least
_SCRATCH = Memory("scratch", None)


def applies(x: Instruction) -> bool:
    return sweeps.applies(x) and x.operands[0].shape.dims[x.attrs.get("dimension", -1)] <= _LONGEST


def partial_sort_applies(x: Instruction) -> bool:
    return applies(x) and bool(sort_keys(x.regions[0]))


@contextlib.contextmanager
def _each_row(sweep: Sweep, axis: int, shares: int = 1, lanes: int = 1) -> Iterator[tuple[SortRow, Index, Index]]:
    """Gives the row, its number, and which of its `shares` is to be sorted. With `lanes`, so many rows go at once."""
    dims = sweep.x.operands[0].shape.dims
    sizes = major_first(sweep.operands[0], dims, [other for other in range(len(dims)) if other != axis])
    minor = next((other for other in reversed(sizes) if sizes[other] > 1 < lanes), None)
    with sweep.over(sizes | {axis: shares}, minor, lanes, {at: {at: size} for at, size in sizes.items()}) as outer:
        number = functools.reduce(lambda total, at: total * sizes[at] + outer[at], sizes, ZERO)
        yield SortRow(sweep, axis, outer), number, outer[axis]


@emitter
def emit_sort(sweep: Sweep) -> Task:
    x = sweep.x
    shape = x.operands[0].shape
    length = shape.dims[x.attrs["dimension"]]
    rows = shape.size // length
    keys = sort_keys(x.regions[0]) or []
    is_bare = len(keys) == len(x.operands) == 1 and keys[0].operand == 0 and BITS[shape.dtype] >= 32
    sizes = (shape.dtype.itemsize, 0) if is_bare else ENTRY_BYTES
    shares = max(min(sweep.machine.threads // rows, length // _SHORTEST_SHARE, _MOST_SHARES), 1) if keys else 1
    capacity = length + SLACK if shares == 1 else rows * (length + shares * SLACK)
    nbytes = buffer_starts(capacity, sizes)[-1]
    with _each_row(sweep, x.attrs["dimension"], shares) as (row, number, share):
        if shares == 1:
            row.use_buffers(_SCRATCH, capacity, sizes)
            _sort_whole(row, keys, is_bare)
        else:
            low, high, is_needed = _sampled_bounds(row, keys[0], share, shares)
            with row.only_if(is_needed):
                start = _count_below(row, keys[0], low)
                first = number * (length + shares * SLACK) + share * SLACK + start
                row.use_buffers(sweep.shared(nbytes), capacity, sizes, first)
                count, lost = _collect(row, keys[0], low, high, is_bare=is_bare)
                if is_bare:
                    _sort_values(row, keys[0], count, lost, start)
                else:
                    _sort_entries(row, keys, count, has_ranks=len(keys) == 1)
                    row.reorder(row.indices, count, start)
    return sweep.task(_COST * shape.size, nbytes if shares == 1 else 0)


def _sort_whole(row: SortRow, keys: Sequence[SortKey], is_bare: bool) -> None:
    if is_bare:
        return _sort_values(row, keys[0], row.length, _store_ranks(row, keys[0], is_bare=True))
    row.start_in_order()
    if not keys:
        return row.reorder(_merge_sort(row), row.length)
    _store_ranks(row, keys[-1])
    _sort_entries(row, keys, row.length, has_ranks=True)
    row.reorder(row.indices, row.length)


@emitter
def emit_partial_sort(sweep: Sweep) -> Task:
    x = sweep.x
    shape = x.operands[0].shape
    keys = sort_keys(x.regions[0]) or []
    dtype = key_type(keys[0])
    runs = list(zip(x.attrs["starts"], x.attrs["limits"]))
    length = shape.dims[x.attrs["dimension"]]
    positions = [position for run in runs for position in range(*run)]
    if len(keys) == 1 and picks_from_short_rows(length, len(positions)):
        with _each_row(sweep, x.attrs["dimension"], lanes=lanes_of(sweep.machine, dtype)) as (row, *_):
            _pick_by_counting(row, keys[0], positions)
        return sweep.task(2 * length * shape.size)
    buffers = length + SLACK, ENTRY_BYTES
    ends = [end for start, limit in runs for end in (start, limit - 1)]
    table = constant_table("ends", np.array(ends, S64))
    with _each_row(sweep, x.attrs["dimension"]) as (row, *_):
        row.use_buffers(_SCRATCH, *buffers)
        _store_ranks(row, keys[0])
        row.sort_bare(row.keys(dtype), row.keys(dtype, spare=True), row.length, sorted(set(ends)))
        bounds = row.stack(dtype, len(ends))
        for at, end in enumerate(ends):
            row.put(bounds.after(at), row.load(row.keys(dtype).after(end)))
        with row.mutable(row.integer(0)) as (written,):
            for run in row.span(0, len(runs)):
                first, last, low, high = (row.load(y.after(2 * run + at)) for y in (table, bounds) for at in range(2))
                count, _ = _collect(row, keys[0], low, high, is_sparse=True)
                _sort_entries(row, keys, count, has_ranks=len(keys) == 1)
                tied_before = first.as_index() - _count_below(row, keys[0], low)
                wanted = last + 1 - first
                row.reorder(row.indices.after(tied_before), wanted.as_index(), written.as_index())
                written.set(written + wanted)
    return sweep.task(_SELECTION_COST * shape.size, buffer_starts(*buffers)[-1])


def _pick_by_counting(row: SortRow, key: SortKey, positions: Sequence[int]) -> None:
    """With a row in each lane, as for a median filter. An element's position is how many others come before it."""
    lanes = row.sweep.lanes
    dtype = key_type(key)
    table = row.stack(dtype, row.longest * lanes)
    zero = row.number(dtype, 0)
    for i in row.span(0, row.length):
        row.put(table.after(i * lanes), row.ranks(key, i), lanes)
    with row.mutable(*[zero] * len(positions), lanes=lanes) as picks:
        for i in row.span(0, row.length):
            own = row.load(table.after(i * lanes), lanes)
            with row.mutable(zero, lanes=lanes) as (before,):
                for start, stop, comes_first in ((0, i, Local.__le__), (i + 1, row.length, Local.__lt__)):
                    for other in row.span(start, stop):
                        before.set(before + comes_first(row.load(table.after(other * lanes), lanes), own).to(dtype))
            for position, pick in zip(positions, picks):
                pick.set(before.equals(position).select(row.integer(i, dtype), pick))
    for number, pick in enumerate(picks):
        row.move(pick.as_index(), number)


# Passes over a whole row.


def _exact_ranks(row: SortRow, key: SortKey, i: Index) -> Local:
    """Of a row's own values. They differ from the key's where that makes one zero of two, or one NaN of many."""
    return rank_of(row.values(i)[0], key.descending)


def _store_ranks(row: SortRow, key: SortKey, is_bare: bool = False) -> Local:
    """Gives the bits that bare ranks lose of any value."""
    lanes = row.lanes_for(key)
    with row.mutable(row.number(key_type(key), 0), lanes=lanes) as (lost,):
        for i in row.each(row.length, lanes):
            row.put(row.keys(lost.dtype).after(i), ranks := row.ranks(key, i), lanes)
            if is_bare:
                lost.set(lost | ranks ^ _exact_ranks(row, key, i))
    return lost


def _collect(
    row: SortRow, key: SortKey, low: Local, high: Local, is_bare: bool = False, is_sparse: bool = False
) -> tuple[Index, Local]:
    """The entries from `low` to `high`, in order. Gives their count, and what `_store_ranks` gives."""
    lanes = row.lanes_for(key)
    with row.mutable(row.integer(0)) as (count,), row.mutable(low.like(0), lanes=lanes) as (lost,):
        for i in row.each(row.length, lanes):
            ranks = row.ranks(key, i)
            inside = (ranks >= low) & (ranks <= high)
            with row.only_if(inside.any(), rarely=True) if is_sparse else contextlib.nullcontext():
                row.append(count, inside, ranks, None if is_bare else i, lanes)
            if is_bare:
                lost.set(lost | ranks ^ _exact_ranks(row, key, i))
    return count.as_index(), lost


def _count_below(row: SortRow, key: SortKey, bound: Local) -> Index:
    with row.mutable(row.integer(0)) as (count,):
        for i in row.each(row.length, row.lanes_for(key)):
            count.set(count + (row.ranks(key, i) < bound).count())
    return count.as_index()


def _sampled_bounds(row: SortRow, key: SortKey, share: Index, shares: int) -> tuple[Local, Local, Local]:
    """The lowest and the highest rank of a share, and whether it has any. Each thread sorts the same sample."""
    sample, spare = (row.stack(key_type(key), _SAMPLED + SLACK) for _ in range(2))
    for i in row.span(0, _SAMPLED):
        scattered = (row.integer(i * _GOLDEN_SECTION) & 0xFFFFFFFF) * row.integer(row.length) >> 32
        row.put(sample.after(i), row.ranks(key, scattered.as_index()))
    row.sort_bare(sample, spare, _SAMPLED)
    own, following = (row.load(sample.after(arithmetic("div", (share + at) * _SAMPLED, shares))) for at in range(2))
    lowest, highest = integer_range(sample.dtype)
    low = row.integer(share).equals(0).select(lowest, own)
    is_last = row.integer(share).equals(shares - 1)
    return low, is_last.select(highest, following - 1), is_last | (low < following)


# Sorting what was collected.


def _sort_entries(row: SortRow, keys: Sequence[SortKey], count: Subscript, has_ranks: bool) -> None:
    """Each sort is stable, so the most significant key goes last. The entries may have the first one's ranks."""
    for turn, key in enumerate(reversed(keys)):
        for i in row.span(0, count) if turn or not has_ranks else ():
            row.put(row.keys(key_type(key)).after(i), row.ranks(key, row.load(row.indices.after(i)).as_index()))
        row.sort(key.function.root.shape.dtype, count, ties_by_index=not turn)


def _sort_values(row: SortRow, key: SortKey, count: Subscript, lost: Local, start: Subscript = 0) -> None:
    (result,) = row.sweep.results
    keys = row.keys(key_type(key))
    lanes = row.lanes_for(key)
    row.sort_bare(keys, row.keys(keys.dtype, spare=True), count)
    if KIND[result.dtype] == "f":
        with row.only_if((~lost.equals(0)).any(), rarely=True):
            for special in row.span(0, 2):
                tied = row.integer(special).equals(0).select(row.number(result.dtype, 0), math.nan)
                _restore_ties(row, key, count, row.rank(key, [tied]))
    for i in row.each(count, lanes):
        row.put(row.at(result, i + start), value_of_rank(row.load(keys.after(i), lanes), result.dtype, key.descending))


def _restore_ties(row: SortRow, key: SortKey, count: Subscript, tied: Local) -> None:
    """The run of this rank gets the exact ranks of the zeros or NaNs that have it, in the row's order."""
    keys = row.keys(tied.dtype)
    lanes = row.lanes_for(key)
    numbers = row.load(constant_table("lanes", np.arange(lanes, dtype=tied.dtype)), lanes)
    with row.mutable(row.integer(0), row.number(PRED, 0)) as (place, found):
        for i in row.each(count, lanes):
            ranks = row.load(keys.after(i), lanes)
            place.set(place + (ranks < tied).count())
            found.set(found | ranks.equals(tied).any())
        with row.only_if(found):
            for i in row.each(row.length, lanes):
                chosen = row.ranks(key, i).equals(tied)
                with row.only_if(chosen.any()):
                    run = keys.after(place.as_index())
                    exact = _exact_ranks(row, key, i).compressed(chosen)
                    row.put(run, (numbers < chosen.count().to(tied.dtype)).select(exact, row.load(run, lanes)), lanes)
                    place.set(place + chosen.count())


def _merge_sort(row: SortRow) -> Element:
    """Runs of 1, 2, 4 and so on merge in pairs, with no branch on the data. Gives where the order ends up."""
    length = row.integer(row.length)
    levels = (row.longest - 1).bit_length()
    apart = row.spare_bytes // S32.itemsize
    for level in row.span(0, levels):
        source, target = (row.indices.after(row.named(arithmetic("mod", level + at, 2)) * apart) for at in range(2))
        run = length.like(1).apply(ops.shift_left, row.integer(level))
        for pair in row.span(0, ((length + run * 2 - 1) >> row.integer(level + 1)).as_index()):
            start = row.integer(pair * 2) * run
            middle, end = ((start + run * count).apply(ops.minimum, length) for count in (1, 2))
            with row.mutable(start, middle) as (left, right):
                for place in row.span(start.as_index(), end.as_index()):
                    heads = (at.apply(ops.minimum, end - 1).as_index() for at in (right, left))
                    indices = [row.load(source.after(at)) for at in heads]
                    sides = zip(*(row.values(index.as_index()) for index in indices))
                    less = CallRegion(PRED, row.sweep.x.regions[0], [x.expression for both in sides for x in both])
                    takes_right = (left >= middle) | ((right < end) & row.local(less))
                    row.put(target.after(place), takes_right.select(*indices))
                    left.set(left + 1 - takes_right.to(S64))
                    right.set(right + takes_right.to(S64))
    return row.indices.after(levels % 2 * apart)


# The best k.


@emitter
def emit_top_k(sweep: Sweep) -> Task:
    """Elements within a bound join a short list of candidates, which is sorted and cut back to k whenever it fills."""
    x = sweep.x
    shape = x.operands[0].shape
    k = x.attrs["k"]
    dtype = rank_type(shape.dtype)
    lanes = lanes_of(sweep.machine, dtype)
    full = min(k + max(k, _SPARE_CANDIDATES), shape.dims[-1])
    buffers = full + 2 * SLACK, ENTRY_BYTES

    def ranks(i: Index) -> Local:
        return rank_of(row.values(i)[0], descending=x.attrs["largest"])

    with _each_row(sweep, shape.rank - 1) as (row, *_):
        row.use_buffers(_SCRATCH, *buffers)
        with row.mutable(row.integer(0), _first_bound(row, ranks, dtype, k)) as (count, bound):
            for i in row.each(row.length, lanes):
                chosen = (rank := ranks(i)) <= bound
                with row.only_if(chosen.any(), rarely=True):
                    row.append(count, chosen, rank, i, lanes)
                    with row.only_if(count > full):  # what only ties with the k-th best comes after it
                        bound.set(_kth_rank(row, count.as_index(), k).larger(integer_range(dtype)[0] + 1) - 1)
                        count.set(k)
        row.sort(shape.dtype, count.as_index(), ties_by_index=True)
        row.reorder(row.indices, k)
        for i in row.span(0, k):
            row.put(row.at(sweep.results[1], i), row.load(row.indices.after(i)))
    return sweep.task(_COST * shape.size // shape.dims[-1] * full + shape.size, buffer_starts(*buffers)[-1])


def _kth_rank(row: SortRow, count: Subscript, k: int) -> Local:
    dtype = row.sweep.operands[0].dtype
    row.sort(dtype, count, ties_by_index=True)
    return row.load(row.keys(rank_type(dtype)).after(k - 1), lanes=1)


def _first_bound(row: SortRow, ranks: Callable[[Index], Local], dtype: DType, k: int) -> Local:
    """The k-th best of the best ranks of 2k groups. At least k elements are as good, and seldom many more.

    A group is one lane of one piece of the row, so this pass has no branch on the data.
    """
    lanes = lanes_of(row.machine, dtype)
    pieces = ceil_div(2 * k, lanes)
    vectors = row.longest // (pieces * lanes)
    worst = row.number(dtype, integer_range(dtype)[1])
    if vectors < 2:
        return worst
    step = lanes * (_SIDE_BY_SIDE if vectors >= _SIDE_BY_SIDE**3 else 1)
    length = row.named(arithmetic("div", ZERO + row.length, pieces * step)) * step
    for piece in row.span(0, pieces):
        start = row.times(piece, row.integer(length))
        with (
            row.mutable(worst, lanes=lanes) as (least,),
            row.loop(Variable("first"), start, start + length, step=step) as first,
            row.vector("i", first, lanes) as i,
        ):
            found = [ranks(i + at) for at in range(0, step, lanes)]
            least.set(functools.reduce(lambda x, y: x.apply(ops.minimum, y), [*found, least]))
        row.put(row.keys(dtype).after(piece * lanes), least, lanes)
    return _kth_rank(row, pieces * lanes, k)
