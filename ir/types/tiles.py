"""Tiles, and all else that XLA writes after a layout's colon: `T(8,128)(2,1)E(16)S(1)`.

A tile cuts the most minor axes into blocks, each of which is contiguous. `f32[3,5]{1,0:T(2,2)}` is padded to 4 by 6,
and stored as an array of sizes [2,3,2,2]: the block's row and column, then the row and column within the block.
A later tile cuts the result again.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..support.errors import BadType, BadValue

Tile = tuple[int, ...]  # major to minor, unlike an order
COMBINE = -1  # `*` in a tile: this axis is merged into the next more minor one
_MOST_TILE_AXES = 64  # in all the tiles of a layout. TPUs use four.
_LARGEST_NUMBER = 2**31

_FIELD = re.compile(r"([A-Z]+|[#*])\s*((?:\([^()]*\)\s*)+)")
_GROUP = re.compile(r"\(([^()]*)\)")
_NUMBER = re.compile(r"\s*(-?[0-9]{1,19})\s*")
_PHYSICAL_SHAPE = re.compile(r"P\(.*[\]})]\)")  # a whole shape, whose own fields are not this layout's


class Storage(NamedTuple):
    """The fields that we act on. Others, such as `SC(0:64)`, are only kept in the text."""

    tiles: tuple[Tile, ...] = ()  # T
    tail_alignment: int = 1  # L: the count of elements is rounded up to a multiple of this
    element_bits: int | None = None  # E: where it is not the element type's own size
    memory_space: int = 0  # S

    def __str__(self) -> str:
        tiles = "".join(f"({','.join('*' if n == COMBINE else str(n) for n in tile)})" for tile in self.tiles)
        fields = [
            f"T{tiles}" if tiles else "",
            f"L({self.tail_alignment})" if self.tail_alignment != 1 else "",
            f"E({self.element_bits})" if self.element_bits else "",
            f"S({self.memory_space})" if self.memory_space else "",
        ]
        return "".join(fields)


@functools.lru_cache(maxsize=1024)
def read_storage(text: str) -> Storage:
    fields = {name: _GROUP.findall(groups) for name, groups in _FIELD.findall(_PHYSICAL_SHAPE.sub("", text))}

    def number(name: str) -> int:
        return checked_count(_read_number(fields[name][0], text), f"{name}(...)") if name in fields else 0

    tiles = [[_read_number(size, text) for size in tile.split(",")] for tile in fields.get("T", ())]
    return Storage(checked_tiles(tiles), number("L") or 1, number("E") or None, number("S"))


def _read_number(word: str, text: str) -> int:
    if word.strip() == "*":
        return COMBINE
    if match := _NUMBER.fullmatch(word):
        return int(match[1])
    raise BadValue(f"invalid layout: expected a number, not {word[:20]!r}, in {text[:60]!r}")


def checked_count(value: int, what: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise BadType(f"a layout's {what} is an integer, not {value!r}") from None
    if not 0 <= count <= _LARGEST_NUMBER:
        raise BadValue(f"invalid layout: {what} cannot be {count}")
    return count


def checked_tiles(tiles: Iterable[Iterable[int]]) -> tuple[Tile, ...]:
    try:
        checked = tuple(tuple(map(operator.index, tile)) for tile in tiles)
    except TypeError:
        raise BadType(f"tiles are a list of tuples of sizes, such as [(8, 128), (2, 1)], not {tiles!r:.80}") from None
    for tile in checked:
        if not tile or tile[-1] == COMBINE or not all(0 < n <= _LARGEST_NUMBER or n == COMBINE for n in tile):
            raise BadValue(f"invalid tile {tile}: its sizes are positive, or -1 to merge an axis into the next")
    if sum(map(len, checked)) > _MOST_TILE_AXES:
        raise BadValue(f"invalid layout: its tiles have more than {_MOST_TILE_AXES} sizes in all")
    return checked


class TileSplit(NamedTuple):
    """What one tile does to an array. All sizes are major to minor."""

    whole: tuple[int, ...]  # the sizes of the major axes that the tile does not reach
    sizes: tuple[int, ...]  # those of the axes that it cuts, after merging
    tile: Tile  # with no COMBINE left

    @property
    def counts(self) -> tuple[int, ...]:
        """How many blocks lie along each cut axis."""
        return tuple(-(-size // step) for size, step in zip(self.sizes, self.tile))

    @property
    def result(self) -> tuple[int, ...]:
        return self.whole + self.counts + self.tile


def cuts_of(sizes: Sequence[int], tiles: Iterable[Tile]) -> list[TileSplit]:
    """How each tile in turn cuts an array whose sizes, major to minor, are `sizes`."""
    cuts = []
    for tile in tiles:
        sizes = (1,) * (len(tile) - len(sizes)) + tuple(sizes)  # a TPU tiles even scalars
        merged = []
        carried = 1
        for size, step in zip(sizes[-len(tile) :], tile):
            carried *= size
            if step != COMBINE:
                merged.append(carried)
                carried = 1
        cuts.append(TileSplit(sizes[: -len(tile)], tuple(merged), tuple(step for step in tile if step != COMBINE)))
        sizes = cuts[-1].result
    return cuts


class Digit(NamedTuple):
    """A part of an index, which takes `count` values that lie `stride` apart in memory."""

    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    stride: int


def placement(sizes: Sequence[int], tiles: Sequence[Tile], bits: int, stored_bits: int) -> object:
    """A key for where the tiles put each bit of a dense array. Arrays with equal keys are cut and padded alike.

    It writes the dense position as digits, minor first, and merges those that continue one another. Leaving the bits
    aside, [16,256] under T(8,128) has the digits (128, 1), (2, 1024), (8, 128), (2, 2048) as (count, stride).
    So has [2,8,256], and the reshape between them moves nothing. [32,128] has the one digit (4096, 1).
    """
    cuts = cuts_of(sizes, tiles)
    axes: list[list[Digit]] = []  # major to minor
    stride = stored_bits
    for size in reversed(cuts[-1].result if cuts else sizes):
        axes.insert(0, [Digit(size, stride)])
        stride *= size
    for number, cut in reversed(list(enumerate(cuts))):
        rank = len(cut.tile)
        outer = axes[-2 * rank : -rank]
        inner = axes[-rank:]
        is_regular = not number or (COMBINE not in tiles[number] and len(tiles[number]) <= len(cuts[number - 1].result))
        if not is_regular or any(_span(digits) != step for digits, step in zip(inner, cut.tile)):
            return tuple(sizes), tuple(tiles), bits, stored_bits
        axes[-2 * rank :] = [_trimmed(low + high, size) for low, high, size in zip(inner, outer, cut.sizes)]
    digits = [Digit(min(bits, stored_bits), 1)]
    key: list[object] = []
    for size, axis in zip(reversed(cuts[0].whole + cuts[0].sizes if cuts else sizes), reversed(axes)):
        if _span(axis) == size:
            digits += axis
        else:  # its last block is not full, so it is no product of digits
            key += [*_merged(digits), (size, *axis)]
            digits = []
    return (*key, *_merged(digits))


def _span(digits: Iterable[Digit]) -> int:
    return math.prod(digit.count for digit in digits)


def _merged(digits: Iterable[Digit]) -> list[Digit]:
    merged: list[Digit] = []
    for digit in digits:
        if merged and digit.stride == merged[-1].count * merged[-1].stride:
            merged[-1] = Digit(merged[-1].count * digit.count, merged[-1].stride)
        elif digit.count != 1:
            merged.append(digit)
    return merged


def _trimmed(digits: Iterable[Digit], size: int) -> list[Digit]:
    """Without the values that only the padding of an axis of this size takes."""
    kept = []
    for digit in _merged(digits):
        if size > 1:
            kept.append(Digit(min(digit.count, size), digit.stride))
            size = -(-size // digit.count)
    return kept
