"""`sort`, `partial-sort` and `topk`, a row at a time.

A comparator that orders by keys is never called: its keys become integers, the *ranks*. An array that is sorted by its
own values needs only those. Otherwise *entries* of a rank and an index are sorted, and the indices then move each
array's elements. Any other comparator drives a merge sort.

The entries whose ranks lie between two bounds are one run of the result, which can be sorted without the others. A
partial sort selects its bounds, and threads that share a long row draw theirs from a sample. A stable sort has only
one result, so that does not depend on the bounds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ...ir.core.graph import Instruction
from ...ir.core.regions import SortKey, sort_keys
from ...ir.ops.sorting import picks_from_short_rows
from ...ir.types.dtypes import BITS, KIND
from ...ir.types.layout import ceil_div
from ..codegen import accesses
from ..codegen.emitter import TaskEmitter
from ..codegen.lanes import Lanes, first_of
from ..llvm.conversions import register_type
from ..llvm.regions import call_region
from ..llvm.spelling import width
from ..llvm.writer import Value
from ..loops.affine import ZERO, Memory
from ..loops.nodes import CallLibrary, Task
from . import sweeps
from .quicksort import count_of, lanes_of, limits_of, partitioned, sort_bare_keys
from .sort_kernels import SLACK
from .sort_rows import ENTRY_BYTES, Carried, SortRow, buffer_starts, only_real, rank_of, rank_type, value_of_rank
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


def _each_row(
    sweep: Sweep, axis: int, write: Callable[[SortRow, Value], None], shares: int = 1, lanes: int = 1
) -> None:
    """`write(row, number)`, where the number counts the shares of all rows. With `lanes`, so many rows go at once."""
    dims = sweep.x.operands[0].shape.dims
    sizes = major_first(sweep.operands[0], dims, [other for other in range(len(dims)) if other != axis])
    minor = next((other for other in reversed(sizes) if sizes[other] > 1 < lanes), None)
    with sweep.over(sizes | {axis: shares}, minor, lanes, {at: {at: size} for at, size in sizes.items()}) as outer:
        number = functools.reduce(lambda total, at: total.times(sizes[at]).plus(outer[at]), sizes, ZERO)

        def call(emitter: TaskEmitter) -> None:
            share = first_of(emitter.f, emitter.index(number.times(shares).plus(outer[axis])))
            write(SortRow(sweep, emitter, axis, outer), share)

        sweep.add(CallLibrary(sweep.x.op.name, call))


def _type_of(key: SortKey) -> str:
    return rank_type(key.function.root.shape.dtype)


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
    memory = _SCRATCH if shares == 1 else sweep.shared(nbytes)

    def sort_whole(row: SortRow, _: Value) -> None:
        row.use_buffers(memory, capacity, sizes)
        if is_bare:
            return _sort_values(row, keys[0], row.length, _store_ranks(row, keys[0], is_bare=True))
        row.number()
        if not keys:
            return row.reorder(_merge_sort(row), row.length)
        _store_ranks(row, keys[-1])
        _sort_entries(row, keys, row.length, has_ranks=True)
        row.reorder(row.entries.indices, row.length)

    def sort_share(row: SortRow, number: Value) -> None:
        low, high, is_needed = _sampled_bounds(row, keys[0], number % shares, shares)
        with row.f.when(is_needed):
            start = _count_below(row, keys[0], low)
            row.use_buffers(memory, capacity, sizes, number // shares * length + start + number * SLACK)
            count, lost = _collect(row, keys[0], low, high, is_bare=is_bare)
            if is_bare:
                return _sort_values(row, keys[0], count, lost, start)
            _sort_entries(row, keys, count, has_ranks=len(keys) == 1)
            row.reorder(row.entries.indices, count, start)

    _each_row(sweep, x.attrs["dimension"], sort_whole if shares == 1 else sort_share, shares)
    return sweep.task(_COST * shape.size, nbytes if shares == 1 else 0)


@emitter
def emit_partial_sort(sweep: Sweep) -> Task:
    x = sweep.x
    shape = x.operands[0].shape
    keys = sort_keys(x.regions[0]) or []
    element = _type_of(keys[0])
    runs = list(zip(x.attrs["starts"], x.attrs["limits"]))
    length = shape.dims[x.attrs["dimension"]]
    positions = [position for run in runs for position in range(*run)]
    if len(keys) == 1 and picks_from_short_rows(length, len(positions)):
        lanes = lanes_of(sweep.machine, element)
        _each_row(sweep, x.attrs["dimension"], lambda row, _: _pick_by_counting(row, keys[0], positions), lanes=lanes)
        return sweep.task(2 * length * shape.size)
    buffers = length + SLACK, ENTRY_BYTES

    def write(row: SortRow, _: Value) -> None:
        f = row.f
        row.use_buffers(_SCRATCH, *buffers)
        _store_ranks(row, keys[0])
        ends = [end for start, limit in runs for end in (start, limit - 1)]
        sort_bare_keys(row.entries.keys, row.spare.keys, row.length, element, sorted(set(ends)))
        table = f.table("ends", np.array(ends, np.int64).tobytes())
        bounds = f.alloca(len(ends) * width(element) // 8)
        for at, end in enumerate(ends):
            f.store(bounds.offset(at, element), f.load(row.entries.keys.offset(end, element), element))
        with f.loop(0, len(ends), 2, [f.value("i64", 0)], "run") as run:
            (written,) = run.carried
            first, last = (f.load(table.offset(run.index + at, "i64"), "i64") for at in range(2))
            low, high = (f.load(bounds.offset(run.index + at, element), element) for at in range(2))
            count, _ = _collect(row, keys[0], low, high, is_sparse=True)
            _sort_entries(row, keys, count, has_ranks=len(keys) == 1)
            tied_before = first - _count_below(row, keys[0], low)
            row.reorder(row.entries.indices.offset(tied_before, "i32"), last + 1 - first, written)
            run.carried = [written + last + 1 - first]

    _each_row(sweep, x.attrs["dimension"], write)
    return sweep.task(_SELECTION_COST * shape.size, buffer_starts(*buffers)[-1])


def _pick_by_counting(row: SortRow, key: SortKey, positions: Sequence[int]) -> None:
    """With a row in each lane, as for a median filter. An element's position is how many others come before it."""
    f = row.f
    lanes = row.across
    element = _type_of(key)
    table = f.alloca(row.longest * lanes.width * width(element) // 8)
    with f.loop(0, row.length) as i:
        f.store(table.offset(i.index * lanes.width, element), row.ranks(key, i.index, lanes))

    def rank(at: Value) -> Value:
        return f.load(table.offset(at * lanes.width, element), element, lanes.width)

    with f.loop(0, row.length, carried=[f.value(element, 0, lanes.width)] * len(positions)) as i:
        own = rank(i.index)
        before = own.like(0)
        for start, stop, relation in ((0, i.index, "sle"), (i.index + 1, row.length, "slt")):
            with f.loop(start, stop, carried=[before], name="other") as other:
                other.carried = [other.carried[0] + rank(other.index).compare(relation, own).resize(element)]
            (before,) = other.carried
        i.carried = [before.equals(at).select(i.index.resize(element), old) for at, old in zip(positions, i.carried)]
    for number, index in enumerate(i.carried):
        row.move(index.resize("i64"), f.value("i64", number), lanes)


# Passes over a whole row.


def _exact_ranks(row: SortRow, key: SortKey, first: Value, lanes: Lanes) -> Value:
    """Of a row's own values. They differ from the key's where that makes one zero of two, or one NaN of many."""
    (values,) = row.values(first, lanes)
    return rank_of(values.spread(lanes.width), row.sweep.operands[0].dtype, key.descending)


def _store_ranks(row: SortRow, key: SortKey, is_bare: bool = False) -> Value:
    """Gives the bits that bare ranks lose of any value."""

    def store(first: Value, lanes: Lanes, lost: Value) -> Carried:
        ranks = row.ranks(key, first, lanes)
        row.f.store(row.entries.keys.offset(first, ranks.element), ranks)
        return [lost | ranks ^ _exact_ranks(row, key, first, lanes) if is_bare else lost]

    lanes = row.lanes_for(key)
    return row.by_vectors(lanes, row.length, store, [row.f.value(_type_of(key), 0, lanes)])[0]


def _collect(
    row: SortRow, key: SortKey, low: Value, high: Value, is_bare: bool = False, is_sparse: bool = False
) -> Carried:
    """The entries from `low` to `high`, in order. Gives their count, and what `_store_ranks` gives."""
    f = row.f

    def take(first: Value, lanes: Lanes, count: Value, lost: Value) -> Carried:
        ranks = row.ranks(key, first, lanes)
        inside = only_real((ranks - low).compare("ule", high - low), lanes)
        with f.when(inside.any() if is_sparse else f.value("i1", 1), [count], rarely=is_sparse) as taken:
            taken.carried = [row.append(count, inside, ranks, None if is_bare else first)]
        return [*taken.carried, lost | ranks ^ _exact_ranks(row, key, first, lanes) if is_bare else lost]

    lanes = row.lanes_for(key)
    return row.by_vectors(lanes, row.length, take, [f.value("i64", 0), f.value(low.element, 0, lanes)])


def _count_below(row: SortRow, key: SortKey, bound: Value) -> Value:
    def add(first: Value, lanes: Lanes, count: Value) -> Carried:
        return [count + count_of(only_real(row.ranks(key, first, lanes) < bound, lanes))]

    return row.by_vectors(row.lanes_for(key), row.length, add, [row.f.value("i64", 0)])[0]


def _sampled_bounds(row: SortRow, key: SortKey, share: Value, shares: int) -> tuple[Value, Value, Value]:
    """The lowest and the highest rank of a share, and whether it has any. Each thread sorts the same sample."""
    f = row.f
    element = _type_of(key)
    sample, spare = (f.alloca((_SAMPLED + SLACK) * width(element) // 8) for _ in range(2))
    with f.loop(0, _SAMPLED, name="sample") as i:
        scattered = (i.index * _GOLDEN_SECTION & 0xFFFFFFFF) * row.length >> 32
        f.store(sample.offset(i.index, element), row.ranks(key, scattered, Lanes()))
    sort_bare_keys(sample, spare, _SAMPLED, element)
    own, following = (f.load(sample.offset((share + at) * _SAMPLED // shares, element), element) for at in range(2))
    lowest, highest = limits_of(element)
    low = share.equals(0).select(lowest, own)
    is_last = share.equals(shares - 1)
    return low, is_last.select(highest, following - 1), is_last | (low < following)


# Sorting what was collected.


def _sort_entries(row: SortRow, keys: Sequence[SortKey], count: Value | int, has_ranks: bool) -> None:
    """Each sort is stable, so the most significant key goes last. The entries may have the first one's ranks."""
    for turn, key in enumerate(reversed(keys)):
        if turn or not has_ranks:
            with row.f.loop(0, count) as i:
                rank = row.ranks(key, row.index_at(i.index), Lanes())
                row.f.store(row.entries.keys.offset(i.index, rank.element), rank)
        row.sort(key.function.root.shape.dtype, count, ties_by_index=not turn)


def _sort_values(row: SortRow, key: SortKey, count: Value | int, lost: Value, start: Value | int = 0) -> None:
    f = row.f
    (result,) = row.sweep.results
    element = _type_of(key)
    sort_bare_keys(row.entries.keys, row.spare.keys, count, element)
    if KIND[result.dtype] == "f":
        with f.when(lost.compare("ne", 0).any(), rarely=True), f.loop(0, 2, name="special") as special:
            tied = special.index.equals(0).select(f.value(register_type(result.dtype), 0), math.nan)
            _restore_ties(row, key, count, row.rank(key, [tied], Lanes()))

    def write(first: Value, lanes: Lanes) -> None:
        ranks = f.load(row.entries.keys.offset(first, element), element, lanes.width)
        accesses.store(*row.place(result, first + start, lanes), value_of_rank(ranks, result.dtype, key.descending))

    row.by_vectors(row.lanes_for(key), count, write)


def _restore_ties(row: SortRow, key: SortKey, count: Value | int, tied: Value) -> None:
    """The run of this rank gets the exact ranks of the zeros or NaNs that have it, in the row's order."""
    f = row.f
    element = tied.element

    def search(first: Value, lanes: Lanes, below: Value, found: Value) -> Carried:
        ranks = f.load(row.entries.keys.offset(first, element), element, lanes.width)
        return [below + count_of(only_real(ranks < tied, lanes)), found | only_real(ranks.equals(tied), lanes).any()]

    def restore(first: Value, lanes: Lanes, place: Value) -> Carried:
        chosen = only_real(row.ranks(key, first, lanes).equals(tied), lanes)
        with f.when(chosen.any()):
            run = row.entries.keys.offset(place, element)
            is_new = f.vector(element, range(lanes.width)) < count_of(chosen).resize(element)
            exact = partitioned(_exact_ranks(row, key, first, lanes), chosen)
            f.store(run, is_new.select(exact, f.load(run, element, lanes.width)))
        return [place + count_of(chosen)]

    below, found = row.by_vectors(row.lanes_for(key), count, search, [f.value("i64", 0), f.value("i1", 0)])
    with f.when(found):
        row.by_vectors(row.lanes_for(key), row.length, restore, [below])


def _merge_sort(row: SortRow) -> Value:
    """Runs of 1, 2, 4 and so on merge in pairs, with no branch on the data. Gives where the order ends up."""
    f = row.f
    length = row.length
    with f.loop(
        0, (row.longest - 1).bit_length(), carried=[row.entries.indices, row.spare.indices], name="level"
    ) as level:
        source, target = level.carried
        run = f.value("i64", 1) << level.index
        with f.loop(0, length, run * 2, name="pair") as pair:
            middle = f.intrinsic("smin", pair.index + run, length)
            end = f.intrinsic("smin", middle + run, length)
            with f.loop(pair.index, end, carried=[pair.index, middle], name="place") as place:
                left, right = place.carried
                indices = [row.index_at(f.intrinsic("smin", at, end - 1), source) for at in (right, left)]
                sides = [row.values(index, Lanes()) for index in indices]
                (less,) = call_region(f, row.sweep.x.regions[0], [value for both in zip(*sides) for value in both])
                takes_right = (left >= middle) | ((right < end) & less)
                f.store(target.offset(place.index, "i32"), takes_right.select(*indices).resize("i32"))
                step = takes_right.resize("i64")
                place.carried = [left + 1 - step, right + step]
        level.carried = [target, source]
    return level.carried[0]


# The best k.


@emitter
def emit_top_k(sweep: Sweep) -> Task:
    """Elements within a bound join a short list of candidates, which is sorted and cut back to k whenever it fills."""
    x = sweep.x
    shape = x.operands[0].shape
    k = x.attrs["k"]
    element = rank_type(shape.dtype)
    lanes = lanes_of(sweep.machine, element)
    full = min(k + max(k, _SPARE_CANDIDATES), shape.dims[-1])
    buffers = full + 2 * SLACK, ENTRY_BYTES

    def write(row: SortRow, _: Value) -> None:
        f = row.f
        row.use_buffers(_SCRATCH, *buffers)

        def ranks(first: Value, lanes: Lanes) -> Value:
            (values,) = row.values(first, lanes)
            return rank_of(values.spread(lanes.width), shape.dtype, descending=x.attrs["largest"])

        def consider(first: Value, lanes: Lanes, count: Value, bound: Value) -> Carried:
            rank = ranks(first, lanes)
            chosen = only_real(rank <= bound, lanes)
            with f.when(chosen.any(), [count, bound], rarely=True) as added:
                count = row.append(count, chosen, rank, first)
                with f.when(count > full, [count, bound]) as cut:  # what only ties with the k-th best comes after it
                    cut.carried = [count.like(k), f.intrinsic("ssub.sat", _kth_rank(row, element, count, k), 1)]
                added.carried = cut.carried
            return added.carried

        start = [f.value("i64", 0), _first_bound(row, ranks, element, k)]
        row.sort(shape.dtype, row.by_vectors(lanes, row.length, consider, start)[0], ties_by_index=True)
        row.reorder(row.entries.indices, k)
        with f.loop(0, k) as i:
            accesses.store(*row.place(sweep.results[1], i.index, Lanes()), row.index_at(i.index).resize("i32"))

    _each_row(sweep, shape.rank - 1, write)
    return sweep.task(_COST * shape.size // shape.dims[-1] * full + shape.size, buffer_starts(*buffers)[-1])


def _kth_rank(row: SortRow, element: str, count: Value | int, k: int) -> Value:
    row.sort(row.sweep.operands[0].dtype, count, ties_by_index=True)
    return row.f.load(row.entries.keys.offset(k - 1, element), element)


def _first_bound(row: SortRow, ranks: Callable[[Value, Lanes], Value], element: str, k: int) -> Value:
    """The k-th best of the best ranks of 2k groups. At least k elements are as good, and seldom many more.

    A group is one lane of one piece of the row, so this pass has no branch on the data.
    """
    f = row.f
    lanes = lanes_of(row.sweep.machine, element)
    pieces = ceil_div(2 * k, lanes)
    vectors = row.longest // (pieces * lanes)
    worst = f.value(element, limits_of(element)[1])
    if vectors < 2:
        return worst
    step = lanes * (_SIDE_BY_SIDE if vectors >= _SIDE_BY_SIDE**3 else 1)
    length = row.length // (pieces * step) * step
    least = functools.partial(f.intrinsic, "smin")
    with f.loop(0, pieces, name="piece") as piece:
        start = piece.index * length
        with f.loop(start, start + length, step, [worst.spread(lanes)]) as i:
            found = [ranks(i.index + at, Lanes(lanes)) for at in range(0, step, lanes)]
            i.carried = [functools.reduce(least, [*found, *i.carried])]
        f.store(row.entries.keys.offset(piece.index * lanes, element), i.carried[0])
    return _kth_rank(row, element, pieces * lanes, k)
