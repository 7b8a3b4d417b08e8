"""`sort` and `topk`, a row at a time: find the order of the row's indices, and then move each array's elements.

A comparator that orders by keys is never called: its keys become integers, for `sort_kernels`. Any other drives a merge
sort. The best k come from a short list of candidates, which is sorted and cut back to k whenever it fills.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...ir.core.graph import Instruction
from ...ir.core.regions import SortKey, sort_keys
from ...ir.types.dtypes import KIND, DType
from ...ir.values.memory import aligned_size
from ..codegen import accesses
from ..codegen.emitter import TaskEmitter
from ..codegen.lanes import Lanes, first_lanes, index_of
from ..llvm.conversions import decode
from ..llvm.elementwise import total_order_key
from ..llvm.regions import call_region, is_straight
from ..llvm.spelling import width
from ..llvm.writer import Value
from ..loops.affine import Index, Memory, MemRef
from ..loops.nodes import CallLibrary, Task
from . import sweeps
from .sort_kernels import INDEX_BYTES, SLACK, SortEntries, sort_entries
from .sweeps import Sweep, emitter, major_first, position_of

# Lengths from which NumPy's vectorized quicksort wins even through Python, on an AMD Zen 3 with AVX2.
_VALUES_BY_NUMPY = 1 << 16  # a sort of one array by its own values
_ORDER_BY_NUMPY = 1 << 21  # any other by keys
_LONGEST = 2**31 - SLACK
_KEY_BYTES = 8  # at most
_COST = 64  # machine instructions for an element, for deciding on threads
_SPARE_CANDIDATES = 64  # or k, if that is more


def can_sort(x: Instruction) -> bool:
    return sweeps.applies(x) and x.operands[0].shape.dims[x.attrs["dimension"]] <= _LONGEST


def sort_applies(x: Instruction) -> bool:
    """It leaves out the sorts that NumPy does faster."""
    length = x.operands[0].shape.dims[x.attrs["dimension"]]
    if not can_sort(x):
        return False
    keys = sort_keys(x.regions[0]) if length >= _VALUES_BY_NUMPY else None
    if not keys:
        return True
    by_own_values = len(keys) == len(x.operands) == 1 and keys[0].operand == 0
    return not by_own_values and length < _ORDER_BY_NUMPY


def top_k_applies(x: Instruction) -> bool:
    return sweeps.applies(x) and x.operands[0].shape.dims[-1] <= _LONGEST


def _rank(value: Value, dtype: DType, descending: bool, total_order: bool = True) -> Value:
    """An i32 or an i64 whose signed order is the order asked for."""
    if KIND[dtype] == "f":
        value = total_order_key(value if total_order else value + 0.0, dtype)  # the sum makes one zero of two
    element = "i64" if width(value.element) == 64 else "i32"
    unsigned = KIND[dtype] in "bu"
    rank = value.resize(element, signed=not unsigned)
    if unsigned:
        rank = rank ^ (1 << (width(element) - 1))
    return ~rank if descending else rank


class _Row:
    """One row along `axis`, and scratch memory for `capacity` entries, twice."""

    def __init__(self, sweep: Sweep, emitter: TaskEmitter, axis: int, outer: dict[int, Index], capacity: int) -> None:
        self.sweep = sweep
        self.f = emitter.f
        self.length = sweep.x.operands[0].shape.dims[axis]
        self._emitter = emitter
        self._axis = axis
        self._outer = {other: emitter.index(index) for other, index in outer.items()}
        scratch = emitter.pointer(Memory("scratch", None))
        keys, half = _scratch_parts(capacity)
        self.entries, self.spare = (SortEntries(scratch.offset(at), scratch.offset(at + keys)) for at in (0, half))

    def place(self, array: MemRef, index: Index) -> tuple[accesses.Typed, Index]:
        position = position_of(self._outer, {self._axis: index})
        return accesses.Typed(self._emitter.pointer(array.memory), array.dtype), array.offset(position)

    def values(self, index: Index, lanes: Lanes) -> list[Value]:
        arrays = self.sweep.operands
        return [decode(accesses.load(*self.place(array, index), lanes, {}), array.dtype) for array in arrays]

    def index_at(self, place: Value, indices: Value | None = None) -> Value:
        order = self.entries.indices if indices is None else indices
        return self.f.load(order.offset(place, "i32"), "i32").resize("i64")

    def by_vectors(self, count: int, start: int, stop: int, body: Callable[[Value, Lanes], None]) -> None:
        """`body(first, lanes)` over a range of the row."""
        whole = stop - (stop - start) % count
        if start < whole:
            with self.f.loop(start, whole, count) as i:
                body(i.index, Lanes(count))
        if whole < stop:
            body(self.f.value("i64", whole), first_lanes(count, self.f.value("i64", stop - whole)))

    def number(self, count: int) -> None:
        """Start the order as 0, 1, 2 and so on."""
        lanes = self.sweep.most_lanes
        with self.f.loop(0, count, lanes) as i:
            self.f.store(
                self.entries.indices.offset(i.index, "i32"), self.f.vector("i32", range(lanes)) + i.index.resize("i32")
            )

    def sort(self, key: str, count: Value | int) -> None:
        kernel = self.f.unit.link(sort_entries, key)
        self.f.call(kernel, "void", *self.entries, *self.spare, self.f.value("i64", count))

    def reorder(self, sources: Sequence[MemRef], targets: Sequence[MemRef], count: int, indices: Value) -> None:
        with self.f.loop(0, count) as i:
            source = index_of(self.index_at(i.index, indices))
            for old, new in zip(sources, targets):
                element = accesses.load(*self.place(old, source), Lanes(), {})
                accesses.store(*self.place(new, index_of(i.index)), Lanes(), element)


def _scratch_parts(capacity: int) -> tuple[int, int]:
    """The bytes of the keys, and of those and the indices."""
    keys = aligned_size((capacity + SLACK) * _KEY_BYTES)
    return keys, keys + aligned_size((capacity + SLACK) * INDEX_BYTES)


def _for_each_row(sweep: Sweep, axis: int, capacity: int, work: int, write: Callable[[_Row], None]) -> Task:
    dims = sweep.x.operands[0].shape.dims
    others = [other for other in range(len(dims)) if other != axis]
    with sweep.over(major_first(sweep.operands[0], dims, others)) as outer:
        sweep.add(CallLibrary(sweep.x.op.name, lambda emitter: write(_Row(sweep, emitter, axis, outer, capacity))))
    return sweep.task(work, 2 * _scratch_parts(capacity)[1])


def _along(first: Value, lanes: Lanes) -> Index:
    return index_of(first)._replace(step=int(lanes.width > 1))


@emitter
def emit_sort(sweep: Sweep) -> Task:
    x = sweep.x
    dims = x.operands[0].shape.dims
    axis = x.attrs["dimension"]

    def write(row: _Row) -> None:
        row.number(row.length)
        order = row.entries.indices
        if keys := sort_keys(x.regions[0]):
            for turn, key in enumerate(reversed(keys)):  # each sort is stable, so the most significant goes last
                _sort_by_key(row, key, is_first=turn == 0)
        else:
            order = _merge_sort(row)
        row.reorder(sweep.operands, sweep.results, row.length, order)

    return _for_each_row(sweep, axis, dims[axis], _COST * math.prod(dims), write)


def _sort_by_key(row: _Row, key: SortKey, is_first: bool) -> None:
    dtype = key.function.root.shape.dtype
    element = "i64" if dtype.itemsize == 8 else "i32"

    def store_ranks(place: Value, lanes: Lanes) -> None:
        index = _along(place, lanes) if is_first else index_of(row.index_at(place))
        both_sides = [value for value in row.values(index, lanes) for _ in range(2)]
        (value,) = call_region(row.f, key.function, both_sides)
        rank = _rank(value.spread(lanes.width), dtype, key.descending, key.total_order)
        row.f.store(row.entries.keys.offset(place, element), rank)

    lanes = row.sweep.most_lanes if is_first and is_straight(key.function) else 1
    row.by_vectors(lanes, 0, row.length, store_ranks)
    row.sort(element, row.length)


def _merge_sort(row: _Row) -> Value:
    """Runs of 1, 2, 4 and so on merge in pairs, with no branch on the data. Gives where the order ends up."""
    f = row.f
    length = row.length
    with f.loop(0, (length - 1).bit_length(), carried=[row.entries.indices, row.spare.indices], name="level") as level:
        source, target = level.carried
        run = f.value("i64", 1) << level.index
        with f.loop(0, length, run * 2, name="pair") as pair:
            middle = f.intrinsic("smin", pair.index + run, length)
            end = f.intrinsic("smin", middle + run, length)
            with f.loop(pair.index, end, carried=[pair.index, middle], name="place") as place:
                left, right = place.carried
                indices = [row.index_at(f.intrinsic("smin", at, end - 1), source) for at in (right, left)]
                sides = [row.values(index_of(index), Lanes()) for index in indices]
                (less,) = call_region(f, row.sweep.x.regions[0], [value for both in zip(*sides) for value in both])
                takes_right = (left >= middle) | ((right < end) & less)
                f.store(target.offset(place.index, "i32"), takes_right.select(*indices).resize("i32"))
                step = takes_right.resize("i64")
                place.carried = [left + 1 - step, right + step]
        level.carried = [target, source]
    return level.carried[0]


@emitter
def emit_top_k(sweep: Sweep) -> Task:
    x = sweep.x
    shape = x.operands[0].shape
    k = x.attrs["k"]
    element = "i64" if shape.dtype.itemsize == 8 else "i32"
    lanes = sweep.most_lanes
    full = min(k + max(k, _SPARE_CANDIDATES), shape.dims[-1])

    def write(row: _Row) -> None:
        f = row.f
        keys, indices = row.entries
        count = f.alloca(8)  # of the candidates

        def ranks(first: Value, lanes: Lanes) -> Value:
            (values,) = row.values(_along(first, lanes), lanes)
            return _rank(values.spread(lanes.width), shape.dtype, descending=x.attrs["largest"])

        def cut_back(candidates: Value | int) -> None:
            row.sort(element, candidates)
            f.store(count, f.value("i64", k))

        def consider(first: Value, lanes: Lanes) -> None:
            """An element that only ties with the k-th best comes after it, and so is no candidate."""
            rank = ranks(first, lanes)
            better = rank < f.load(keys.offset(k - 1, element), element)
            if lanes.mask is not None:
                better &= lanes.mask
            with f.when(better.any(), rarely=True):
                place = f.load(count, "i64")
                for lane in range(lanes.width):  # each is written, and only those that are better stay
                    f.store(keys.offset(place, element), rank.shuffle([lane]))
                    f.store(indices.offset(place, "i32"), (first + lane).resize("i32"))
                    place = place + better.shuffle([lane]).resize("i64")
                f.store(count, place)
                with f.when(place >= full):
                    cut_back(place)

        row.number(full)
        row.by_vectors(lanes, 0, full, lambda first, lanes: f.store(keys.offset(first, element), ranks(first, lanes)))
        cut_back(full)
        row.by_vectors(lanes, full, row.length, consider)
        with f.when((left := f.load(count, "i64")) > k):
            cut_back(left)
        values, positions = sweep.results
        row.reorder(sweep.operands, [values], k, indices)
        with f.loop(0, k) as i:
            accesses.store(*row.place(positions, index_of(i.index)), Lanes(), row.index_at(i.index).resize("i32"))

    work = _COST * shape.size // shape.dims[-1] * full + shape.size
    return _for_each_row(sweep, shape.rank - 1, full + lanes, work, write)
