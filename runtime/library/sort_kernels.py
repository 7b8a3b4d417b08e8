"""A stable sort of signed integer keys, each with its 32-bit index. It knows no sizes, so all programs share it.

A few keys are sorted by counting, for a whole vector of them at once, how many others come before each: that number
is its place. More are sorted by their bytes, lowest first, and a byte in which all keys agree is skipped.
"""

from __future__ import annotations

from typing import NamedTuple

from ..llvm.primitives import fill
from ..llvm.writer import Function, Unit, Value

INDEX_BYTES = 4
SLACK = 16  # entries past the end of an array that whole vectors may touch
_COUNTED_UP_TO = 12  # vectors of keys. Counting is quadratic, and met the radix sort here on an AMD Zen 3.
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


class SortEntries(NamedTuple):
    keys: Value
    indices: Value


def sort_entries(unit: Unit, name: str, key: str) -> None:
    """`(keys, indices, spare keys, spare indices, count)`. `key` is "i32" or "i64"."""
    pointers = dict.fromkeys(("keys", "indices", "spare_keys", "spare_indices"), "ptr")
    f = Function(unit, name, pointers | {"count": "i64"}, flags="")
    entries = SortEntries(*f.parameters[:2])
    spare = SortEntries(*f.parameters[2:4])
    count = f.parameters[4]
    key_bytes = int(key[1:]) // 8
    lanes = unit.vector_bytes // key_bytes

    is_short = count <= _COUNTED_UP_TO * lanes
    with f.when(is_short):
        _place_by_counting(entries, spare, count, key, lanes)
    with f.when(~is_short, list(spare)) as by_bytes:
        by_bytes.carried = list(_sort_by_bytes(entries, spare, count, key))
    ordered = SortEntries(*by_bytes.carried)
    with f.when(ordered.keys.compare("ne", entries.keys)), f.loop(0, count, lanes) as i:
        for source, target, element in zip(ordered, entries, (key, "i32")):
            f.store(target.offset(i.index, element), f.load(source.offset(i.index, element), element, lanes))
    f.do("ret void")


def _move(source: SortEntries, at: Value, target: SortEntries, place: Value, key: str) -> None:
    f = at.function
    for old, new, element in zip(source, target, (key, "i32")):
        f.store(new.offset(place, element), f.load(old.offset(at, element), element))


def _place_by_counting(source: SortEntries, target: SortEntries, count: Value, key: str, lanes: int) -> None:
    f = count.function
    places = f.alloca(lanes * int(key[1:]) // 8)
    with f.loop(0, count, lanes, name="block") as block:
        ours = f.load(source.keys.offset(block.index, key), key, lanes)
        positions = f.vector(key, range(lanes)) + block.index.resize(key)
        with f.loop(0, count, carried=[ours.like(0)], name="other") as other:
            theirs = f.load(source.keys.offset(other.index, key), key)
            comes_first = (theirs < ours) | (theirs.equals(ours) & (other.index.resize(key) < positions))
            other.carried = [other.carried[0] - comes_first.resize(key, signed=True)]
        f.store(places, other.carried[0])
        with f.loop(block.index, f.intrinsic("smin", block.index + lanes, count)) as i:
            place = f.load(places.offset(i.index - block.index, key), key)
            _move(source, i.index, target, place.resize("i64"), key)


def _sort_by_bytes(entries: SortEntries, spare: SortEntries, count: Value, key: str) -> SortEntries:
    """Gives whichever of the two holds the result."""
    f = count.function
    bits = int(key[1:])
    rounds = bits // _DIGIT_BITS
    tables = f.alloca(rounds * _DIGITS * INDEX_BYTES)

    def counter(number: Value, shift: Value) -> Value:
        """For this digit of a key. With its sign flipped, a key's bits sort as it does."""
        digit = ((number ^ (1 << (bits - 1))) >> shift.resize(key) & (_DIGITS - 1)).resize("i64")
        return tables.offset(shift * (_DIGITS // _DIGIT_BITS) + digit, "i32")

    def counted(pointer: Value) -> Value:
        f.store(pointer, (before := f.load(pointer, "i32")) + 1)
        return before

    fill(tables, rounds * _DIGITS * INDEX_BYTES)
    with f.loop(0, count) as i:
        number = f.load(entries.keys.offset(i.index, key), key)
        for shift in range(0, bits, _DIGIT_BITS):
            counted(counter(number, f.value("i64", shift)))

    with f.loop(0, bits, _DIGIT_BITS, [*entries, *spare], "shift") as shift:
        source = SortEntries(*shift.carried[:2])
        target = SortEntries(*shift.carried[2:])
        like_the_first = f.load(counter(f.load(source.keys, key), shift.index), "i32")
        with f.when(like_the_first.resize("i64") < count, shift.carried) as moved:
            table = tables.offset(shift.index * (_DIGITS // _DIGIT_BITS), "i32")
            with f.loop(0, _DIGITS, carried=[f.value("i32", 0)], name="digit") as digit:  # counts become starts
                amount = f.load(table.offset(digit.index, "i32"), "i32")
                f.store(table.offset(digit.index, "i32"), digit.carried[0])
                digit.carried = [digit.carried[0] + amount]
            with f.loop(0, count) as i:
                place = counted(counter(f.load(source.keys.offset(i.index, key), key), shift.index))
                _move(source, i.index, target, place.resize("i64"), key)
            moved.carried = [*target, *source]
        shift.carried = moved.carried
    return SortEntries(*shift.carried[:2])
