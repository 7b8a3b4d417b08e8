"""The steps of an FFT on a tile. They know no sizes, so that each is compiled once for all programs.

A tile holds one transform in each lane of a vector. Its row j is two vectors: the real parts of every transform's
element j, and then the imaginary parts. So no butterfly needs a shuffle, and a twiddle is one number for all lanes.

`places` is a table of i32: for each float of a transform in memory, the offset of its vector in the tile. It does
for free what would else be passes: the digit reversal, and the swap of parts that makes a transform its inverse.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...ir.types.dtypes import DType
from ..codegen.accesses import transposed
from ..codegen.numbers import Numeric
from ..llvm import interleaved
from ..llvm.conversions import storage_type
from ..llvm.writer import Function, Operand, Unit, Value

WRITTEN_OUT = (2, 3, 4, 5, 7)  # radices; larger primes share one kernel with loops


def _quarter_turns(x: Numeric, y: Numeric) -> tuple[Numeric, Numeric]:
    """x - i y, and x + i y"""
    return Numeric((x.real + y.imag, x.imag - y.real)), Numeric((x.real - y.imag, x.imag + y.real))


class _FftKernel:
    """A function whose first parameter is the tile."""

    def __init__(self, unit: Unit, name: str, dtype: DType, **parameters: str) -> None:
        self.f = Function(unit, name, {"tile": "ptr", **parameters}, flags="")
        self.tile, *self.parameters = self.f.parameters
        self.element = storage_type(dtype)
        self.lanes = unit.vector_bytes // dtype.itemsize
        self.row_bytes = 2 * unit.vector_bytes

    def vector(self, pointer: Value) -> Value:
        return self.f.load(pointer, self.element, self.lanes)

    def load(self, row: Value) -> Numeric:
        return Numeric(map(self.vector, (row, row.offset(self.row_bytes // 2))))

    def store(self, row: Value, value: Numeric) -> None:
        self.f.store(row, value.real)
        self.f.store(row.offset(self.row_bytes // 2), value.imag)

    def number(self, table: Value, index: Operand, element: str | None = None) -> Numeric:
        """An entry of a table of complex numbers."""
        element = element or self.element
        return Numeric(self.f.load(table.offset(index * 2, element).offset(at, element), element) for at in range(2))

    def place(self, places: Value, index: Value, further: int = 0) -> Value:
        return self.tile.offset(self.f.load(places.offset(index, "i32").offset(further, "i32"), "i32").resize("i64"))

    def end(self) -> None:
        self.f.do("ret void")


# Between memory and a tile. `used` lanes hold a transform, of `length` floats. A store multiplies by `scale`.


def _mover(unit: Unit, name: str, dtype: DType) -> _FftKernel:
    sizes = dict.fromkeys(("stride", "used", "length"), "i64")
    return _FftKernel(unit, name, dtype, memory="ptr", **sizes, places="ptr", scale=storage_type(dtype))


def move_rows(unit: Unit, name: str, dtype: DType, direction: str, count: int) -> None:
    """Each transform is a run of memory. It goes `count` floats at a time, and spare lanes take the last row."""
    k = _mover(unit, name, dtype)
    f = k.f
    memory, stride, used, length, places, scale = k.parameters
    starts = [memory.offset(f.intrinsic("smin", used - 1, lane) * stride) for lane in range(k.lanes)]
    with f.loop(0, length, count, name="block") as block:
        first = f.intrinsic("smin", block.index, length - count)  # the last block overlaps the one before
        runs = [start.offset(first, k.element) for start in starts]
        if direction == "in":
            rows = [_repeated(f.load(run, k.element, count), k.lanes) for run in runs]
            for column, vector in enumerate(transposed(rows)[:count]):
                f.store(k.place(places, first, column), vector)
        else:
            columns = [k.vector(k.place(places, first, column)) * scale for column in range(count)]
            rows = transposed(columns * (k.lanes // count))
            for run, row in zip(runs[::-1], rows[::-1]):  # so what spare lanes write is overwritten
                f.store(run, row if count == k.lanes else row.shuffle(range(count)))
    k.end()


def _repeated(value: Value, lanes: int) -> Value:
    if value.lanes in (1, lanes):
        return value.spread(lanes)
    return value.shuffle([lane % value.lanes for lane in range(lanes)])


def move_columns(unit: Unit, name: str, dtype: DType, direction: str) -> None:
    """The transforms lie side by side. Fewer than a vector's go one at a time: some CPUs are slow with masks."""
    k = _mover(unit, name, dtype)
    f = k.f
    memory, stride, used, length, places, scale = k.parameters
    with f.loop(0, length >> 1, name="row") as row:
        run = memory.offset(row.index * stride)
        parts = [k.place(places, row.index * 2, number) for number in range(2)]
        with f.when(used.equals(k.lanes)):
            if direction == "in":
                numbers = interleaved.from_floats(f.load(run, k.element, 2 * k.lanes))
                for number, part in enumerate(parts):
                    f.store(part, interleaved.part(number, numbers))
            else:
                f.store(run, interleaved.as_floats(interleaved.joined(*(k.vector(part) * scale for part in parts))))
        with f.when(used < k.lanes):
            for part in parts if direction == "in" else ():  # stray subnormals would be slow
                f.store(part, f.value(k.element, 0, k.lanes))
            with f.loop(0, used, name="lane") as lane:
                for number, part in enumerate(parts):
                    outside = run.offset(lane.index * 2 + number, k.element)
                    inside = part.offset(lane.index, k.element)
                    if direction == "in":
                        f.store(inside, f.load(outside, k.element))
                    else:
                        f.store(outside, f.load(inside, k.element) * scale)
    k.end()


# Passes. Each joins `radix` transforms of `span` rows into one, in place, all over a tile of `length` rows.


def _pass(k: _FftKernel, radix: Operand, butterfly: Callable[[Value, Value, Value, Value], None]) -> None:
    """`butterfly` gets its first row, the bytes to each next, its twiddles, and whether those differ from 1."""
    length, span, twiddles = k.parameters[:3]
    step = span * k.row_bytes
    with k.f.loop(0, length * k.row_bytes, step * radix, name="group") as group:
        rows = k.tile.offset(group.index)
        with k.f.loop(0, span, name="row") as row:
            ours = twiddles.offset(row.index * ((radix - 1) * 2), k.element)
            butterfly(rows.offset(row.index * k.row_bytes), step, ours, row.index > 0)
    k.end()


def small_pass(unit: Unit, name: str, dtype: DType, radix: int) -> None:
    k = _FftKernel(unit, name, dtype, length="i64", span="i64", twiddles="ptr")

    def butterfly(first: Value, step: Value, twiddles: Value, turns: Value) -> None:
        rows = [first.offset(step * number) if number else first for number in range(radix)]
        head, *rest = map(k.load, rows)
        with k.f.when(turns, [part for term in rest for part in term.parts]) as turned:
            turned.carried = [part for at, term in enumerate(rest) for part in (term * k.number(twiddles, at)).parts]
        terms = [head, *map(Numeric, zip(turned.carried[::2], turned.carried[1::2]))]
        for row, value in zip(rows, _short_transform(terms)):
            k.store(row, value)

    _pass(k, radix, butterfly)


def _short_transform(terms: Sequence[Numeric]) -> list[Numeric]:
    radix = len(terms)
    if radix == 2:
        return [terms[0] + terms[1], terms[0] - terms[1]]
    if radix == 4:
        even, odd = _short_transform(terms[::2]), _short_transform(terms[1::2])
        second, fourth = _quarter_turns(even[1], odd[1])
        return [even[0] + odd[0], second, even[0] - odd[0], fourth]
    # Terms j and -j have the same cosines and opposite sines, and so do results n and -n.
    half = range(1, radix // 2 + 1)
    sums = [terms[j] + terms[-j] for j in half]
    differences = [terms[j] - terms[-j] for j in half]
    results = [sum(sums, terms[0])] * radix
    for n in half:
        cosines = terms[0]
        sines = cosines.like(0)
        for j, total, difference in zip(half, sums, differences):
            cosines = cosines.plus_scaled(total, math.cos(math.tau * (j * n % radix) / radix))
            sines = sines.plus_scaled(difference, math.sin(math.tau * (j * n % radix) / radix))
        results[n], results[-n] = _quarter_turns(cosines, sines)
    return results


def prime_pass(unit: Unit, name: str, dtype: DType) -> None:
    """`_short_transform` for any odd radix. `roots` has those of 1, and `spare` has room for `radix` rows."""
    k = _FftKernel(unit, name, dtype, length="i64", span="i64", twiddles="ptr", radix="i64", roots="ptr", spare="ptr")
    f = k.f
    radix, roots, spare = k.parameters[3:]
    stop = (radix >> 1) + 1

    def kept(j: Value) -> tuple[Value, Value]:
        total = spare.offset((j - 1) * (2 * k.row_bytes))
        return total, total.offset(k.row_bytes)

    def butterfly(first: Value, step: Value, twiddles: Value, _: Value) -> None:
        head = k.load(first)
        with f.loop(1, stop, 1, head.parts, "term") as term:
            twins = term.index, radix - term.index
            a, b = (k.load(first.offset(j * step)) * k.number(twiddles, j - 1) for j in twins)
            for row, value in zip(kept(term.index), (a + b, a - b)):
                k.store(row, value)
            term.carried = list((Numeric(term.carried) + (a + b)).parts)
        k.store(first, Numeric(term.carried))
        zero = head.real.like(0)
        with f.loop(1, stop, name="result") as result:
            n = result.index
            with f.loop(1, stop, 1, [n, *head.parts, zero, zero], "term") as term:
                angle, *totals = term.carried
                root = k.number(roots, angle)
                total, difference = map(k.load, kept(term.index))
                cosines = Numeric(totals[:2]).plus_scaled(total, root.real)
                sines = Numeric(totals[2:]).plus_scaled(difference, -root.imag)
                term.carried = [f.intrinsic("umin", angle + n, angle + n - radix), *cosines.parts, *sines.parts]
            pair = _quarter_turns(Numeric(term.carried[1:3]), Numeric(term.carried[3:]))
            for at, value in zip((n, radix - n), pair):
                k.store(first.offset(at * step), value)

    _pass(k, radix, butterfly)


def untangle(unit: Unit, name: str, dtype: DType) -> None:
    """Between the spectrum of 2 * `half` reals and that of `half` complex numbers with the same memory, doubled."""
    k = _FftKernel(unit, name, dtype, half="i64", places="ptr", twiddles="ptr")
    half, places, twiddles = k.parameters
    with k.f.loop(0, (half >> 1) + 1, name="pair") as pair:
        rows = [k.place(places, index * 2) for index in (pair.index, half - pair.index)]
        a, b = map(k.load, rows)
        even = a + b.conjugate()
        odd = (a - b.conjugate()) * k.number(twiddles, pair.index)
        k.store(rows[1], Numeric((even.real - odd.real, odd.imag - even.imag)))
        k.store(rows[0], even + odd)
    k.end()


def twist(unit: Unit, name: str, dtype: DType) -> None:
    """Multiply row j by w ** (j * (first + lane)). `by_lane` is a tile of w ** (j * lane).

    The rest, w ** e, is `coarse[e >> shift] * fine[e % 2**shift]` in f64. So no table is as long as the transform.
    """
    k = _FftKernel(unit, name, dtype, length="i64", first="i64", by_lane="ptr", coarse="ptr", fine="ptr", shift="i64")
    length, first, by_lane, coarse, fine, shift = k.parameters
    low_bits = (shift.like(1) << shift) - 1
    with k.f.loop(1, length, name="row") as row:
        exponent = row.index * first
        common = k.number(coarse, exponent >> shift, "double") * k.number(fine, exponent & low_bits, "double")
        offset = row.index * k.row_bytes
        twiddle = k.load(by_lane.offset(offset)) * Numeric(part.cast("fptrunc", k.element) for part in common.parts)
        k.store(k.tile.offset(offset), k.load(k.tile.offset(offset)) * twiddle)
    k.end()
