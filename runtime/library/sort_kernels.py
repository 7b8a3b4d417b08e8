"""A stable sort of signed integer keys, each with its 32-bit index. It knows no sizes, so all programs share it.

A few keys are sorted by counting, for a whole vector of them at once, how many others come before each: that number
is its place. More are sorted by their bytes, lowest first, and a byte in which all keys agree is skipped.
"""

from __future__ import annotations

from ...ir.types.dtypes import S32, S64, U8, U32, DType
from ..codegen.emitter import shared_task
from ..loops.affine import Element, Index, Variable
from ..loops.kernels import KernelBuilder, Local
from ..loops.nodes import arithmetic

SLACK = 16  # entries past the end of an array that whole vectors may touch
_COUNTED_UP_TO = 12  # vectors of keys. Counting is quadratic, and met the radix sort here on an AMD Zen 3.
_DIGITS = 256


_EntryArrays = list[Element]  # the keys and the indices


@shared_task
def sort_entries(b: KernelBuilder, key: DType) -> None:
    """Each of the two arrays has a spare one, `apart` bytes further on."""
    entries = [b.array("keys", key), b.array("indices", S32)]
    apart, count = map(b.parameter, ("apart", "count"))
    lanes = b.machine.vector_bytes // key.itemsize
    is_short = count <= _COUNTED_UP_TO * lanes
    with b.mutable(apart) as (result,):
        with b.only_if(is_short):
            _place_by_counting(b, entries, _moved(entries, apart), count.as_index(), lanes)
        with b.only_if(~is_short):
            result.set(_sort_by_bytes(b, entries, apart, count))
    with b.only_if(result > 0):
        spares = _moved(entries, apart)
        with b.loop(Variable("i"), 0, count.as_index(), step=lanes) as i:
            for source, target in zip(spares, entries):
                b.put(target.after(i), b.load(source.after(i), lanes), lanes)


def _moved(entries: _EntryArrays, nbytes: Local) -> _EntryArrays:
    b = nbytes.builder
    return [array.after(b.named(arithmetic("div", nbytes.as_index(), array.dtype.itemsize))) for array in entries]


def _move(source: _EntryArrays, at: Index, target: _EntryArrays, place: Local) -> None:
    b = place.builder
    for old, new in zip(source, target):
        b.put(new.after(place.as_index()), b.load(old.after(at)))


def _place_by_counting(b: KernelBuilder, source: _EntryArrays, target: _EntryArrays, count: Index, lanes: int) -> None:
    keys = source[0]
    places = b.stack(keys.dtype, lanes)

    def counted(other: Index, before: Local) -> list[Local]:
        theirs = b.load(keys.after(other))
        comes_first = (theirs < ours) | (theirs.equals(ours) & (b.integer(other, keys.dtype) < positions))
        return [before + comes_first.to(keys.dtype)]

    with b.loop(Variable("block"), 0, count, step=lanes) as block:
        with b.side_by_side(lanes):
            ours = b.load(keys.after(block + b.lane))
            positions = b.integer(block + b.lane, keys.dtype)
            b.put(places.after(b.lane), b.fold(0, count, [ours.like(0)], counted)[0])
        for i in b.span(block, b.least(block + lanes, count)):
            _move(source, i, target, b.load(places.after(i - block)))


def _sort_by_bytes(b: KernelBuilder, entries: _EntryArrays, apart: Local, count: Local) -> Local:
    """Gives how many bytes after the entries the result lies."""
    rounds = entries[0].dtype.itemsize
    tables = b.stack(U32, rounds * _DIGITS)

    def counter(keys: Element, at: Index | int, turn: Index | int) -> Element:
        """For one byte of a key."""
        digit = b.load(Element(keys.memory, U8, (keys.offset + at) * rounds + turn))
        return tables.after(turn * _DIGITS + digit.as_index())

    def added(place: Element) -> Local:
        b.put(place, (before := b.load(place)) + 1)
        return before

    def start_of(digit: Index, start: Local) -> list[Local]:
        amount = b.load(place := tables.after(turn * _DIGITS + (b.integer(digit) ^ sign).as_index()))
        b.put(place, start)
        return [start + amount]

    b.clear(tables, rounds * _DIGITS)
    for i in b.span(0, count.as_index()):
        for turn in range(rounds):
            added(counter(entries[0], i, turn))
    with b.mutable(apart.like(0)) as (current,):
        for turn in b.span(0, rounds):
            other = apart - current
            source, target = _moved(entries, apart - other), _moved(entries, other)
            with b.only_if(b.load(counter(source[0], 0, turn)).to(S64) < count):
                sign = b.integer(turn).equals(rounds - 1).select(b.integer(_DIGITS // 2), 0)  # negative keys go first
                b.fold(0, _DIGITS, [b.number(U32, 0)], start_of)
                for i in b.span(0, count.as_index()):
                    _move(source, i, target, added(counter(source[0], i, turn)))
                current.set(other)
    return current
