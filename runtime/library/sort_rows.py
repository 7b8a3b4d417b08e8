"""One row of a sort while its code is written: its elements' ranks, and the entries that are collected from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...ir.core.regions import SortKey
from ...ir.types.dtypes import F32, KIND, S32, S64, DType, integer_range
from ...ir.values.memory import aligned_size
from ..llvm.regions import is_straight
from ..loops import nodes
from ..loops.affine import ZERO, Element, Index, Memory, MemRef, Variable
from ..loops.kernels import KernelBuilder, Local, Mutable, Subscript, constant_table
from .quicksort import lanes_of, sort_part
from .sort_kernels import sort_entries
from .sweeps import Sweep, position_of

ENTRY_BYTES = S64.itemsize, S32.itemsize  # at most, for a key and for an index

_PACKED_FROM = 256  # entries
_PACKED_LANES = 4


def rank_type(dtype: DType) -> DType:
    return S64 if dtype.itemsize == 8 else S32


def key_type(key: SortKey) -> DType:
    return rank_type(key.function.root.shape.dtype)


def rank_of(value: Local, descending: bool, total_order: bool = True) -> Local:
    """An integer whose order is the order asked for."""
    if KIND[value.dtype] == "f" and not total_order:
        value += 0.0  # makes one zero of two
    rank = value.builder.local(nodes.cast("rank", value.expression, rank_type(value.dtype)))
    return ~rank if descending else rank


def value_of_rank(rank: Local, dtype: DType, descending: bool) -> Local:
    """For a type of 32 or 64 bits, on whose bits `rank_of` undoes itself."""
    bits = nodes.cast("bits", (~rank if descending else rank).expression, dtype)
    return Local(rank.builder, nodes.cast("bits", nodes.cast("rank", bits, rank.dtype), dtype))


def buffer_starts(capacity: int, sizes: Sequence[int]) -> list[int]:
    """Of the keys, the indices, their spares, and of what follows. `sizes` are the bytes of a key and of an index."""
    keys, indices = (aligned_size(capacity * size) for size in sizes)
    return [0, keys, keys + indices, 2 * keys + indices, 2 * (keys + indices)]


class SortRow(KernelBuilder):
    """It adds to the sweep's statements. `outer` has the row's index along every other axis."""

    def __init__(self, sweep: Sweep, axis: int, outer: dict[int, Index]) -> None:
        super().__init__(sweep.machine)
        self.statements = sweep.statements
        self.sweep = sweep
        self.longest = sweep.x.operands[0].shape.dims[axis]
        self.length: Subscript = sweep.stops.get(axis, self.longest)
        self._axis = axis
        self._outer = outer

    def use_buffers(self, memory: Memory, capacity: int, sizes: Sequence[int], first: Subscript = 0) -> None:
        """The entries start at number `first` of them."""
        _, indices, self.spare_bytes, *_ = buffer_starts(capacity, sizes)
        self._capacity = capacity
        self._memory = memory
        self._first = ZERO + first
        self._key_bytes = sizes[0]
        self.indices = Element(memory._replace(name="indices", offset=indices), S32, self._first)

    def keys(self, dtype: DType, spare: bool = False) -> Element:
        memory = self._memory._replace(name="spare" if spare else "keys", offset=self.spare_bytes * spare)
        return Element(memory, dtype, self._first * (self._key_bytes // dtype.itemsize))

    def at(self, array: MemRef, i: Subscript) -> Element:
        return array.at(position_of(self._outer, {self._axis: ZERO + i}))

    def values(self, i: Subscript) -> list[Local]:
        return [Local(self, nodes.load(self.at(x, i))) for x in self.sweep.operands]

    def rank(self, key: SortKey, values: Sequence[Local]) -> Local:
        arguments = [value.expression for value in values for _ in range(2)]
        value = self.local(nodes.CallRegion(key.function.root.shape.dtype, key.function, arguments))
        return rank_of(value, key.descending, key.total_order)

    def ranks(self, key: SortKey, i: Subscript) -> Local:
        return self.rank(key, self.values(i))

    def lanes_for(self, key: SortKey) -> int:
        return lanes_of(self.machine, key_type(key)) if is_straight(key.function) else 1

    def each(self, count: Subscript, lanes: int) -> Iterator[Index]:
        return self.by_vectors(0, count, lanes) if lanes > 1 else self.span(0, count)

    def append(self, count: Mutable, chosen: Local, ranks: Local, i: Index | None, lanes: int) -> None:
        """The chosen lanes go after so many entries, with their indices."""
        self.put(self.keys(ranks.dtype).after(count.as_index()), ranks.compressed(chosen), lanes)
        if i is not None:
            indices = self.integer(i, ranks.dtype).compressed(chosen)
            self.put(self.indices.after(count.as_index()), indices.to(S32), lanes)
        count.set(count + chosen.count())

    def start_in_order(self) -> None:
        lanes = self.sweep.most_lanes
        with self.loop(Variable("first"), 0, self.length, step=lanes) as first, self.vector("i", first, lanes) as i:
            self.put(self.indices.after(i), self.integer(i, S32))

    def sort_bare(self, keys: Element, spare: Element, count: Subscript, wanted: Sequence[int] = ()) -> None:
        """Both buffers need room for one more vector. With `wanted`, only those positions get their keys."""
        limits = (self.number(keys.dtype, limit) for limit in integer_range(keys.dtype))
        positions = constant_table("wanted", np.array(wanted, S64)) if wanted else keys
        kernel = self.sweep.unit.link(sort_part, keys.dtype)
        self.call(kernel, keys, spare, 0, count, *limits, keys, positions, len(wanted))

    def sort(self, dtype: DType, count: Subscript, ties_by_index: bool) -> None:
        """The entries, by the ranks of this type. It is stable, and may know that indices ascend among equal ranks."""
        keys = self.keys(rank_type(dtype))
        lanes = lanes_of(self.machine, S64)
        if not (ties_by_index and dtype == F32 and lanes >= _PACKED_LANES and self._capacity >= _PACKED_FROM):
            kernel = self.sweep.unit.link(sort_entries, keys.dtype)
            return self.call(kernel, keys, self.indices, self.spare_bytes, count)
        # A radix sort would need all four rounds for these. A quicksort of each rank above its index is quicker.
        pairs = self.keys(S64, spare=True)
        with self.loop(Variable("i"), 0, count, step=lanes) as i:
            ranks, indices = (self.load(x.after(i), lanes).to(S64) for x in (keys, self.indices))
            self.put(pairs.after(i), ranks * 2**32 | indices, lanes)
        self.sort_bare(pairs, self.keys(S64), count)
        with self.loop(Variable("i"), 0, count, step=lanes) as i:
            packed = self.load(pairs.after(i), lanes)
            self.put(keys.after(i), (packed >> 32).to(S32), lanes)
            self.put(self.indices.after(i), packed.to(S32), lanes)

    def reorder(self, indices: Element, count: Subscript, start: Subscript = 0) -> None:
        """The operands' elements at these indices become the results' from `start` on."""
        for i in self.span(0, count):
            self.move(self.load(indices.after(i)).as_index(), i + start)

    def move(self, source: Index, target: Subscript) -> None:
        for old, new in zip(self.values(source), self.sweep.results):
            self.put(self.at(new, target), old)
