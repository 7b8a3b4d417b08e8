"""How the kernels of a product find and read the elements of a matrix.

An array is a pointer and, for each of its two directions, a table of byte offsets. So one kernel reads any layout,
and a convolution's patches where they lie.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import scalar_constant
from ...ir.types.dtypes import BF16, BITS, F32, KIND, DType
from ..codegen.accesses import prefetch_bytes
from ..llvm.conversions import convert, decode, encode, register_type, storage_type
from ..llvm.regions import values_in
from ..llvm.spelling import vector_type
from ..llvm.writer import Value
from .mapped import CODE_BITS, CODES, IndexField, MappedElements
from .matrices import ElementFormat, Grouping

FLIP = 0x80808080
TINY = 2.0**-56  # products of bf16 that are no smaller are multiples of the least normal f32, and so are their sums

VectorReader = Callable[[Value | int], Value]  # gives a vector, so many adjacent elements further on


def entry(table: Value, index: Value | int) -> Value:
    return table.function.load(table.offset(index, "i64"), "i64")


def stride_in(table: Value) -> Value:
    """A guess, which is good enough for a prefetch."""
    return entry(table, 1) - entry(table, 0)


def lesser(a: Value, b: Value | int) -> Value:
    return a.function.intrinsic("smin", a, b)


class IndexedMatrix(NamedTuple):
    """Element (i, j) is at `base + rows[i] + columns[j]`."""

    base: Value
    rows: Value
    columns: Value

    @property
    def transposed(self) -> IndexedMatrix:
        return IndexedMatrix(self.base, self.columns, self.rows)

    def starting_at(self, row: Value | int, column: Value | int) -> IndexedMatrix:
        return IndexedMatrix(self.base, self.rows.offset(row, "i64"), self.columns.offset(column, "i64"))

    def row(self, i: Value | int) -> Value:
        return self.base.offset(entry(self.rows, i))

    def column(self, j: Value | int) -> Value:
        return self.base.offset(entry(self.columns, j))


def bitcast(x: Value, element: str, lanes: int) -> Value:
    return x.function.emit(element, lanes, f"bitcast {x} to {vector_type(element, lanes)}")


def rank_of(bits: Value) -> Value:
    """Of bf16, by magnitude. Zero wraps round to the top."""
    return (bits & 0x7FFF) - 1


def alarm_if_tiny(ranks: Value, alarm: Value) -> None:
    f = ranks.function
    with f.when(ranks.compare("ult", int(BF16.type(TINY).view("u2")) - 1).any(), rarely=True):
        f.store(alarm, f.value("i8", 1))


class ElementPlace(NamedTuple):
    """Where an element is: at one address, or if it is mapped at one in each part."""

    pointers: Sequence[Value]
    format: ElementFormat
    partner: Value  # see `Matrices`
    parts: Value  # the address of each, and then that of the alarm if it is read in pairs

    @staticmethod
    def corner_of(matrix: IndexedMatrix, elements: ElementFormat, partner: Value, parts: Value) -> ElementPlace:
        """The base of a mapped matrix is only an offset along the batch."""
        if (mapped := elements.mapped) is None:
            return ElementPlace([matrix.base], elements, partner, parts)
        pointers = [parts.function.load(parts.offset(at, "ptr"), "ptr") for at in range(len(mapped.run.strides))]
        return ElementPlace(pointers, elements, partner, parts).moved(matrix.base.cast("ptrtoint", "i64"), mapped.batch)

    def down(self, offset: Value) -> ElementPlace:
        return self.moved(offset, self.format.mapped and self.format.mapped.rows)

    def across(self, offset: Value) -> ElementPlace:
        return self.moved(offset, self.format.mapped and self.format.mapped.columns)

    def moved(self, offset: Value, fields: Sequence[IndexField] | None) -> ElementPlace:
        offsets = [offset] if fields is None else _offsets_in_parts(offset, fields, len(self.pointers))
        return self._replace(pointers=list(map(Value.offset, self.pointers, offsets)))

    def _members(self) -> list[ElementPlace]:
        """Where each number of a group is, unless they are adjacent."""
        count = self.format.numbers if self.format.grouping is Grouping.APART else 1
        fields = self.format.mapped and self.format.mapped.contracted
        return [self, *(self.moved(self.partner * at, fields) for at in range(1, count))]

    @property
    def stream(self) -> Value:
        """The address that is worth prefetching."""
        return self.pointers[self.format.mapped.leader if self.format.mapped else 0]

    def ahead(self, nbytes: Value) -> ElementPlace:
        """Only for a prefetch."""
        return self._replace(pointers=[pointer.offset(nbytes) for pointer in self.pointers])

    def prefetch(self, count: int) -> None:
        for member in self._members():
            prefetch_bytes(member.stream, count * self.format.streamed_bytes, level=1)

    def reader(self, target: DType, lanes: int) -> VectorReader:
        dtype, grouping, member, _ = self.format
        if member is None:
            numbers = self._numbers(lanes)
            return lambda index: convert(numbers(index), dtype, target)
        in_a_lane = self.format.numbers if grouping is Grouping.ADJACENT else 1
        readers = [place.bits_as(member, in_a_lane * lanes) for place in self._members()]

        def words(index: Value | int) -> Value:
            parts = [bits(index * in_a_lane) for bits in readers]
            if grouping is Grouping.ADJACENT:
                word = bitcast(parts[0], "i32", lanes)
            else:
                shifted = (part.resize("i32") << 8 * member.itemsize * at for at, part in enumerate(parts))
                word = functools.reduce(operator.or_, shifted)
            return (word ^ FLIP if self.format.is_flipped else word).cast("bitcast", register_type(target))

        return words

    def _numbers(self, lanes: int) -> VectorReader:
        dtype, *_, mapped = self.format
        if mapped:
            return _mapped_reader(mapped, self.pointers, lanes)
        return lambda index: decode(self._raw(index, lanes), dtype)

    def _raw(self, index: Value | int, lanes: int) -> Value:
        element = storage_type(self.format.dtype)
        return self.stream.function.load(self.stream.offset(index, element), element, lanes)

    def bits_as(self, member: DType, lanes: int) -> VectorReader:
        dtype = self.format.dtype
        if dtype == member and not self.format.mapped:
            return lambda index: self._raw(index, lanes)
        numbers = self._numbers(lanes)
        if member != BF16:
            return lambda index: numbers(index).resize(storage_type(member), signed=KIND[dtype] == "i")

        def halves(index: Value | int) -> Value:
            bits = encode(convert(numbers(index), dtype, F32), BF16)
            if self.format.mapped:
                alarm_if_tiny(rank_of(bits), bits.function.load(self.parts.offset(len(self.pointers), "ptr"), "ptr"))
            return bits

        return halves


def _offsets_in_parts(offset: Value, fields: Sequence[IndexField], parts: int) -> list[Value | int]:
    """Of an offset that has no other fields than these."""
    highest = max((field.first_bit for field in fields), default=0)
    totals: list[Value | int] = [0] * parts
    for first_bit, bits, strides in fields:
        index = offset >> first_bit if first_bit == highest else (offset >> first_bit) & ((1 << bits) - 1)
        totals = [index * stride + total if stride else total for stride, total in zip(strides, totals)]
    return totals


def _mapped_reader(mapped: MappedElements, pointers: Sequence[Value], lanes: int) -> VectorReader:
    """What gives a vector, so many elements further along the run. All that the run shares is computed now."""
    f = pointers[0].function
    region = mapped.body.region
    parts = list(zip(region.parameters, pointers, mapped.run.strides))
    first = {x: _loaded(pointer, x.shape.dtype, stride, lanes) for x, pointer, stride in parts}
    given = {x: decode(bits, x.shape.dtype) for x, bits in first.items()}
    code = mapped.code() if lanes % CODES == 0 and "avx512f" in f.unit.features else None
    values_in(f, region, given)  # equal instructions are written only once
    if code:
        given = {x: value.shuffle(range(CODES)) for x, value in given.items()}
        given[code] = decode(f.vector(storage_type(code.shape.dtype), range(CODES)), code.shape.dtype)
    table = values_in(f, region, given)[region.root]

    def read(index: Value | int) -> Value:
        own = {x: _loaded(at.offset(index * step), x.shape.dtype, step, lanes) for x, at, step in parts if step}
        values = values_in(f, region, {x: decode(bits, x.shape.dtype) for x, bits in (first | own).items()})
        if code is None:
            return values[region.root].spread(lanes)
        return _looked_up(table, own[code].resize("i32") if code in own else _low_bits(code, values))

    return read


def _low_bits(x: Instruction, values: Mapping[Instruction, Value]) -> Value:
    """Words that end in the same four bits. Bytes have no shift of their own, and a mask would be wasted."""
    source, *others = x.operands or [x]
    dtype = source.shape.dtype
    if KIND[x.shape.dtype] in "iu" and KIND[dtype] in "iu" and BITS[dtype] >= CODE_BITS:
        if x.op is ops.convert or (x.op is ops.and_ and scalar_constant(*others) == CODES - 1):
            return _low_bits(source, values)
        if x.op is ops.shift_right_logical and dtype.itemsize < 4:
            words, count = (encode(values[y], dtype).resize("i32") for y in x.operands)
            return words >> words.function.intrinsic("umin", count, BITS[dtype])
    return encode(values[x], x.shape.dtype).resize("i32")


def _looked_up(table: Value, picks: Value) -> Value:
    """Only the low bits of each pick count."""
    half = picks.lanes // 2
    if half < CODES:
        return table.function.call("llvm.x86.avx512.permvar.sf.512", table.type, table, picks, pure=True)
    low, high = (_looked_up(table, picks.shuffle(range(at, at + half))) for at in (0, half))
    return low.shuffle(range(picks.lanes), high)


def _loaded(pointer: Value, dtype: DType, stride: int, lanes: int) -> Value:
    f = pointer.function
    if not stride or lanes == 1:
        return f.load(pointer, storage_type(dtype)).spread(lanes)
    if stride != dtype.itemsize:
        pointer = pointer.offset(f.vector("i64", range(0, lanes * stride, stride)))
    return f.load(pointer, storage_type(dtype), lanes)
