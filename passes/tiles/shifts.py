"""A tile of a value from a column on that is known only at run time.

It keeps its shape, so that one piece of code serves all tiles. For `q @ k.T` that means the same product with a window
of `k`, which is first padded to twice its length. No result depends on the padding, and extents leave it unread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.program.trace import Trace, Value
from ...ir.types.convert import convert
from .grids import AxesOnGrid, GridTile, counted_from, tile_dims
from .links import links_of
from .regions import Links, TiledRegion, operand_cut

Shifted = tuple[Instruction, AxesOnGrid, int]  # a value, its cut, and the axis of its columns


def _sources(x: Instruction, links: Links, axis: int) -> list[tuple[Instruction, AxesOnGrid, int | None]] | None:
    link = next((link for link in links_of(x) if link.result == axis), None)
    if link is None:
        return None
    pairs = list(zip(x.operands, link.operands))
    if any(at is not None and y.shape.dims[at] != x.shape.dims[axis] for y, at in pairs):
        return None
    return [(y, operand_cut(links, slot), at) for slot, (y, at) in enumerate(pairs)]


def can_shift(values: Sequence[Shifted], region: TiledRegion, largest: int) -> bool:
    """Whether every member that they come from has those columns, and no array above the `largest` must be padded."""
    pending = list(values)
    seen = set(pending)
    while pending:
        x, cut, axis = pending.pop()
        if (x, cut) not in region.members:
            if x.shape.size > largest or axis in cut:
                return False
        elif (sources := _sources(x, region.members[x, cut], axis)) is None:
            return False
        else:
            new = {(y, own, at) for y, own, at in sources if at is not None} - seen
            seen |= new
            pending += new
    return True


class Shifts:
    """Inside one tile. `plain` gives a value's tile with no shift, and `rebuilt` a member's from its operands'."""

    def __init__(
        self,
        region: TiledRegion,
        outer: Trace,
        tile: GridTile,
        start: Value,
        plain: Callable[[Instruction, AxesOnGrid], Value],
        rebuilt: Callable[[Instruction, Links, list[Value], GridTile], Value],
    ) -> None:
        self._members = region.members
        self._outer = outer
        self._tile = tile
        self._start = start
        self._plain = plain
        self._rebuilt = rebuilt
        self._known: dict[Shifted, Value] = {}

    def of(self, x: Instruction, cut: AxesOnGrid, axis: int | None) -> Value:
        if axis is None:
            return self._plain(x, cut)
        if (x, cut, axis) not in self._known:
            self._known[x, cut, axis] = self._shifted(x, cut, axis)
        return self._known[x, cut, axis]

    def _shifted(self, x: Instruction, cut: AxesOnGrid, axis: int) -> Value:
        tile = self._tile
        if (links := self._members.get((x, cut))) is None:
            with self._outer.active():
                high = tuple(size * (at == axis) for at, size in enumerate(x.shape.dims))
                none = (0,) * len(high)
                padded = ops.pad(self._outer.wrap(x), convert(0, x.shape.dtype), low=none, high=high, interior=none)
            corner = tile.corner(x.shape.dims, cut)
            corner[axis] = self._start
            return ops.dynamic_slice(padded, *corner, dynamic_slice_sizes=tile_dims(x.shape.dims, cut, tile.grid))
        if x.op is ops.iota and x.attrs["iota_dimension"] == axis:
            return counted_from(self._start, x.shape.dtype, tile_dims(x.shape.dims, cut, tile.grid), axis)
        operands = [self.of(*source) for source in _sources(x, links, axis) or ()]
        return self._rebuilt(x, links, operands, tile)
