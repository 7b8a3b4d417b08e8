"""The steps of an FFT on a tile. They know no sizes, so that each is compiled once for all programs.

A tile holds one transform in each lane of a vector. Its row j is two vectors: the real parts of every transform's
element j, and then the imaginary parts. So no butterfly needs a shuffle, and a twiddle is one number for all lanes.

`places` is a table of i32: for each float of a transform in memory, where its vector starts in the tile. It does
for free what would else be passes: the digit reversal, and the swap of parts that makes a transform its inverse.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from ...ir import ops
from ...ir.types.dtypes import F64, U32, DType
from ..codegen.emitter import shared_task
from ..codegen.numbers import Numeric
from ..codegen.transposes import transpose_rows
from ..loops.affine import Element, Index
from ..loops.kernels import KernelBuilder, Local, Subscript
from ..loops.nodes import arithmetic

WRITTEN_OUT = (2, 3, 4, 5, 7)  # radices; larger primes share one kernel with loops


def _quarter_turns(x: Numeric, y: Numeric) -> tuple[Numeric, Numeric]:
    """x - i y, and x + i y"""
    return Numeric((x.real + y.imag, x.imag - y.real)), Numeric((x.real - y.imag, x.imag + y.real))


class _FftTile:
    """The first parameter of each kernel."""

    def __init__(self, b: KernelBuilder, dtype: DType) -> None:
        self.b = b
        self.first = b.array("tile", dtype)
        self.lanes = b.lanes = b.machine.vector_bytes // dtype.itemsize
        self.pitch = 2 * self.lanes  # of a row

    def load(self, row: Element) -> Numeric:
        return Numeric(self.b.load(row.after(at), self.lanes) for at in (0, self.lanes))

    def store(self, row: Element, value: Numeric) -> None:
        self.b.put(row, value.real, self.lanes)
        self.b.put(row.after(self.lanes), value.imag, self.lanes)

    def number(self, table: Element, index: Subscript) -> Numeric:
        """An entry of a table of complex numbers."""
        return Numeric(self.b.load(table.after(index * 2 + at)) for at in range(2))

    def place(self, places: Element, index: Subscript) -> Element:
        return self.first.after(self.b.load(places.after(index)).as_index())


# Between memory and a tile. `used` lanes hold a transform. A store multiplies by `scale`.


@shared_task
def move_rows(b: KernelBuilder, dtype: DType, direction: str, count: int) -> None:
    """Each transform is a run of `length` floats. It goes `count` of them at a time."""
    tile = _FftTile(b, dtype)
    rows = b.array("memory", dtype), b.parameter("used"), b.parameter("length")
    places, scale = b.array("places", U32), b.parameter("scale", dtype)
    transpose_rows(b, direction, *rows, (tile.lanes, count), lambda at: tile.place(places, at), scale)


@shared_task
def move_columns(b: KernelBuilder, dtype: DType, direction: str) -> None:
    """The transforms lie side by side. Fewer than a vector's go one at a time: some CPUs are slow with masks."""
    tile = _FftTile(b, dtype)
    lanes = tile.lanes
    memory = b.array("memory", dtype)
    stride, used, length = map(b.parameter, ("stride", "used", "length"))
    places, scale = b.array("places", U32), b.parameter("scale", dtype)
    for row in b.span(0, length.as_index()):
        run = memory.after(b.times(row, stride))
        parts = [tile.place(places, row * 2 + number) for number in range(2)]
        with b.only_if(used.equals(lanes)):
            if direction == "in":
                floats = b.load(run, 2 * lanes)
                for number, part in enumerate(parts):
                    b.put(part, floats.shuffle(range(number, 2 * lanes, 2)), lanes)
            else:
                real, imag = (b.load(part, lanes) * scale for part in parts)
                b.put(run, real.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], imag), 2 * lanes)
        with b.only_if(used < lanes):
            for part in parts if direction == "in" else ():  # stray subnormals would be slow
                b.put(part, 0, lanes)
            for lane in b.span(0, used.as_index()):
                for number, part in enumerate(parts):
                    outside, inside = run.after(lane * 2 + number), part.after(lane)
                    if direction == "in":
                        b.put(inside, b.load(outside))
                    else:
                        b.put(outside, b.load(inside) * scale)


# Passes. Each joins `radix` transforms of `span` rows into one, in place, in each of a tile's `groups`.


class _Butterflies(_FftTile):
    def __init__(self, b: KernelBuilder, dtype: DType) -> None:
        super().__init__(b, dtype)
        self._groups, self._span = map(b.parameter, ("groups", "span"))
        self._twiddles = b.array("twiddles", dtype)
        self.step = self._span * self.pitch  # from one row of a butterfly to the next

    def each(self, radix: Local) -> Iterator[tuple[Element, Element, Local]]:
        """For a `for` statement: a butterfly's first row, its twiddles, and whether those differ from 1."""
        b = self.b
        group_step, twiddles_step = self.step * radix, (radix - 1) * 2
        for group in b.span(0, self._groups.as_index()):
            rows = self.first.after(b.times(group, group_step))
            for row in b.span(0, self._span.as_index()):
                twiddles = self._twiddles.after(b.times(row, twiddles_step))
                yield rows.after(row * self.pitch), twiddles, b.integer(row) > 0


@shared_task
def small_pass(b: KernelBuilder, dtype: DType, radix: int) -> None:
    tile = _Butterflies(b, dtype)
    for first, twiddles, turns in tile.each(b.integer(radix)):
        rows = [first.after(tile.step.as_index() * number) for number in range(radix)]
        head, *rest = map(tile.load, rows)
        with b.mutable(*(part for term in rest for part in term.parts), lanes=tile.lanes) as parts, b.only_if(turns):
            turned = (part for at, term in enumerate(rest) for part in (term * tile.number(twiddles, at)).parts)
            for part, value in zip(parts, turned):
                part.set(value)
        for row, value in zip(rows, _short_transform([head, *map(Numeric, zip(parts[::2], parts[1::2]))])):
            tile.store(row, value)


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


@shared_task
def prime_pass(b: KernelBuilder, dtype: DType) -> None:
    """`_short_transform` for any odd radix. `roots` has those of 1, and `spare` has room for `radix` rows."""
    tile = _Butterflies(b, dtype)
    radix, roots, spare = b.parameter("radix"), b.array("roots", dtype), b.array("spare", dtype)
    stop = ((radix >> 1) + 1).as_index()

    def kept(j: Index) -> tuple[Element, Element]:
        total = spare.after((j - 1) * (2 * tile.pitch))
        return total, total.after(tile.pitch)

    def pair_up(first: Element, twiddles: Element, j: Index, *total: Local) -> Sequence[Local]:
        twins = j, radix.as_index() - j
        x, y = (tile.load(first.after(b.times(at, tile.step))) * tile.number(twiddles, at - 1) for at in twins)
        for row, value in zip(kept(j), (x + y, x - y)):
            tile.store(row, value)
        return (Numeric(total) + (x + y)).parts

    def add_term(j: Index, *totals: Local) -> Sequence[Local]:
        root = tile.number(roots, angle.as_index())
        turned = angle + b.integer(n)
        angle.set((turned < radix).select(turned, turned - radix))
        total, difference = map(tile.load, kept(j))
        cosines = Numeric(totals[:2]).plus_scaled(total, root.real)
        return *cosines.parts, *Numeric(totals[2:]).plus_scaled(difference, -root.imag).parts

    for first, twiddles, _ in tile.each(radix):
        head = tile.load(first)
        tile.store(first, Numeric(b.fold(1, stop, head.parts, functools.partial(pair_up, first, twiddles))))
        for n in b.span(1, stop):
            with b.mutable(b.integer(n)) as (angle,):
                totals = b.fold(1, stop, [*head.parts, *head.like(0).parts], add_term)
            for at, value in zip((n, radix.as_index() - n), _quarter_turns(Numeric(totals[:2]), Numeric(totals[2:]))):
                tile.store(first.after(b.times(at, tile.step)), value)


@shared_task
def untangle(b: KernelBuilder, dtype: DType) -> None:
    """Between the spectrum of 2 * `half` reals and that of `half` complex numbers with the same memory, doubled."""
    tile = _FftTile(b, dtype)
    half, places, twiddles = b.parameter("half").as_index(), b.array("places", U32), b.array("twiddles", dtype)
    for pair in b.span(0, arithmetic("div", half, 2) + 1):
        rows = [tile.place(places, index * 2) for index in (pair, half - pair)]
        x, y = map(tile.load, rows)
        even = x + y.conjugate()
        odd = (x - y.conjugate()) * tile.number(twiddles, pair)
        tile.store(rows[1], Numeric((even.real - odd.real, odd.imag - even.imag)))
        tile.store(rows[0], even + odd)


@shared_task
def twist(b: KernelBuilder, dtype: DType) -> None:
    """Multiply row j by w ** (j * (first + lane)). `by_lane` is a tile of w ** (j * lane).

    The rest, w ** e, is `coarse[e >> shift] * fine[e % 2**shift]` in f64. So no table is as long as the transform.
    """
    tile = _FftTile(b, dtype)
    length, first, by_lane = b.parameter("length"), b.parameter("first"), b.array("by_lane", dtype)
    coarse, fine, shift = b.array("coarse", F64), b.array("fine", F64), b.parameter("shift")
    low_bits = shift.like(1).apply(ops.shift_left, shift) - 1
    for row in b.span(1, length.as_index()):
        exponent = b.integer(row) * first
        high, low = (exponent >> shift).as_index(), (exponent & low_bits).as_index()
        common = tile.number(coarse, high) * tile.number(fine, low)
        twiddle = tile.load(by_lane.after(row * tile.pitch)) * Numeric(part.to(dtype) for part in common.parts)
        own = tile.first.after(row * tile.pitch)
        tile.store(own, tile.load(own) * twiddle)
