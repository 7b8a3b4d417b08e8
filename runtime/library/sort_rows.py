"""One row of a sort while its code is written: its elements' ranks, and the entries that are collected from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.core.regions import SortKey
from ...ir.types.dtypes import F32, KIND, S32, S64, DType
from ...ir.values.memory import aligned_size
from ..codegen import accesses
from ..codegen.emitter import TaskEmitter
from ..codegen.lanes import Lanes, first_lanes, first_of, index_of
from ..llvm.conversions import decode
from ..llvm.elementwise import total_order_key
from ..llvm.regions import call_region, is_straight
from ..llvm.spelling import width
from ..llvm.writer import Value
from ..loops.affine import Index, Memory, MemRef
from .quicksort import count_of, lanes_of, partitioned, sort_bare_keys
from .sort_kernels import INDEX_BYTES, sort_entries
from .sweeps import Sweep, position_of

Carried = Sequence[Value]
ENTRY_BYTES = 8, INDEX_BYTES  # at most, for a key and for an index
_PACKED_FROM = 256  # entries
_PACKED_LANES = 4


def rank_type(dtype: DType) -> str:
    return "i64" if dtype.itemsize == 8 else "i32"


def rank_of(value: Value, dtype: DType, descending: bool, total_order: bool = True) -> Value:
    """An i32 or an i64 whose signed order is the order asked for."""
    if KIND[dtype] == "f":
        value = total_order_key(value if total_order else value + 0.0, dtype)  # the sum makes one zero of two
    unsigned = KIND[dtype] in "bu"
    rank = value.resize(rank_type(dtype), signed=not unsigned)
    if unsigned:
        rank = rank ^ (1 << (width(rank.element) - 1))
    return ~rank if descending else rank


def value_of_rank(rank: Value, dtype: DType, descending: bool) -> Value:
    """For a type of 32 or 64 bits, on whose bits `rank_of` undoes itself."""
    rank = ~rank if descending else rank
    return rank_of(rank.as_float(), dtype, False).as_float() if KIND[dtype] == "f" else rank_of(rank, dtype, False)


def buffer_starts(capacity: int, sizes: Sequence[int]) -> list[int]:
    """Of the keys, the indices, their spares, and of what follows. `sizes` are the bytes of a key and of an index."""
    keys, indices = (aligned_size(capacity * size) for size in sizes)
    return [0, keys, keys + indices, 2 * keys + indices, 2 * (keys + indices)]


class SortEntries(NamedTuple):
    keys: Value
    indices: Value


class SortRow:
    def __init__(self, sweep: Sweep, emitter: TaskEmitter, axis: int, outer: dict[int, Index]) -> None:
        self.sweep = sweep
        self.f = emitter.f
        self.longest = sweep.x.operands[0].shape.dims[axis]
        self.length = first_of(self.f, emitter.index(sweep.stops[axis])) if axis in sweep.stops else self.longest
        self.across = emitter.lanes  # more than one if each lane has a row of its own
        self._emitter = emitter
        self._axis = axis
        self._outer = {other: emitter.index(index) for other, index in outer.items()}

    def use_buffers(self, memory: Memory, capacity: int, sizes: Sequence[int], first: Value | int = 0) -> None:
        """The entries start at number `first` of them."""
        self._capacity = capacity
        self._spare_bytes = buffer_starts(capacity, sizes)[2]
        pointer = self._emitter.pointer(memory)
        buffers = [pointer.offset(at + first * size) for at, size in zip(buffer_starts(capacity, sizes), [*sizes] * 2)]
        self.entries, self.spare = SortEntries(*buffers[:2]), SortEntries(*buffers[2:])

    def place(self, array: MemRef, first: Value, lanes: Lanes) -> tuple[accesses.Typed, Index, Lanes]:
        along = index_of(first)._replace(step=int(lanes.width > self.across.width))
        position = position_of(self._outer, {self._axis: along})
        return accesses.Typed(self._emitter.pointer(array.memory), array.dtype), array.offset(position), lanes

    def values(self, first: Value, lanes: Lanes) -> list[Value]:
        return [decode(accesses.load(*self.place(x, first, lanes), {}), x.dtype) for x in self.sweep.operands]

    def rank(self, key: SortKey, values: Sequence[Value], lanes: Lanes) -> Value:
        (value,) = call_region(self.f, key.function, [value for value in values for _ in range(2)])
        return rank_of(value.spread(lanes.width), key.function.root.shape.dtype, key.descending, key.total_order)

    def ranks(self, key: SortKey, first: Value, lanes: Lanes) -> Value:
        return self.rank(key, self.values(first, lanes), lanes)

    def lanes_for(self, key: SortKey) -> int:
        is_vector = is_straight(key.function)
        return lanes_of(self.sweep.machine, rank_type(key.function.root.shape.dtype)) if is_vector else 1

    def by_vectors(
        self, lanes: int, count: Value | int, body: Callable[..., Carried | None], carried: Carried = ()
    ) -> Carried:
        """`carried = body(first, lanes, *carried)` over range(count)."""
        f = self.f
        odd = count % lanes if lanes > 1 else 0
        if isinstance(count, Value) or count >= lanes:
            with f.loop(0, count - odd, lanes, carried) as loop:
                loop.carried = list(body(loop.index, Lanes(lanes), *loop.carried) or ())
            carried = loop.carried
        if isinstance(odd, Value) or odd:
            carried = body(f.value("i64", count - odd), first_lanes(lanes, f.value("i64", odd)), *carried) or ()
        return carried

    def append(self, count: Value, chosen: Value, ranks: Value, first: Value | None) -> Value:
        """The chosen lanes go after so many entries, with their indices from `first` on. Gives the new count."""
        f = self.f
        f.store(self.entries.keys.offset(count, ranks.element), partitioned(ranks, chosen))
        if first is not None:
            indices = f.vector(ranks.element, range(ranks.lanes)) + first.resize(ranks.element)
            f.store(self.entries.indices.offset(count, "i32"), partitioned(indices, chosen).resize("i32"))
        return count + count_of(chosen)

    def number(self) -> None:
        """Start the order as 0, 1, 2 and so on."""
        f = self.f
        lanes = self.sweep.most_lanes
        with f.loop(0, self.length, lanes) as i:
            f.store(self.entries.indices.offset(i.index, "i32"), f.vector("i32", range(lanes)) + i.index.resize("i32"))

    def sort(self, dtype: DType, count: Value | int, ties_by_index: bool) -> None:
        """The entries, by the ranks of this type. It is stable, and may know that indices ascend among equal ranks."""
        f = self.f
        lanes = lanes_of(self.sweep.machine, "i64")
        if not (ties_by_index and dtype == F32 and lanes >= _PACKED_LANES and self._capacity >= _PACKED_FROM):
            kernel = f.unit.link(sort_entries, S64 if dtype.itemsize == 8 else S32)
            return f.call(kernel, "void", *self.entries, f.value("i64", self._spare_bytes), f.value("i64", count))
        # A radix sort would need all four rounds for these. A quicksort of each rank above its index is quicker.
        with f.loop(0, count, lanes) as i:
            ranks, indices = (f.load(x.offset(i.index, "i32"), "i32", lanes).resize("i64") for x in self.entries)
            f.store(self.spare.keys.offset(i.index, "i64"), ranks << 32 | indices)
        sort_bare_keys(self.spare.keys, self.entries.keys, count, "i64")
        with f.loop(0, count, lanes) as i:
            packed = f.load(self.spare.keys.offset(i.index, "i64"), "i64", lanes)
            for buffer, half in zip(self.entries, (packed >> 32, packed)):
                f.store(buffer.offset(i.index, "i32"), half.resize("i32"))

    def index_at(self, place: Value, indices: Value | None = None) -> Value:
        order = self.entries.indices if indices is None else indices
        return self.f.load(order.offset(place, "i32"), "i32").resize("i64")

    def reorder(self, indices: Value, count: Value | int, start: Value | int = 0) -> None:
        """The operands' elements at these indices become the results' from `start` on."""
        with self.f.loop(0, count) as i:
            self.move(self.index_at(i.index, indices), i.index + start, Lanes())

    def move(self, source: Value, target: Value, lanes: Lanes) -> None:
        for old, new in zip(self.sweep.operands, self.sweep.results):
            accesses.store(*self.place(new, target, lanes), accesses.load(*self.place(old, source, lanes), {}))


def only_real(mask: Value, lanes: Lanes) -> Value:
    return mask if lanes.mask is None else mask & lanes.mask
