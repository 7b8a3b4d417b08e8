"""A fusion while it grows, and what it asks of the values that it reads."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.core.traits import Trait
from ...ir.plan.tiling import is_view, reads_in_step, space_of
from ...ir.types.shape import physical_order

# Elements of one member that the smallest tile may hold: 256 KiB of f32, which stays in a second-level cache.
TILE_LIMIT = 1 << 16
_FEWEST_TILES = 4  # with fewer, threads would have nothing to share
MAX_MEMBERS = 100  # native code follows a fusion by recursion
NEVER = math.inf  # as a position in the computation

TiledAxes = dict[int, int]  # each axis of a group's tiles, and the axis of a value that runs along it


class Repeatedly(enum.Enum):
    READ = "some elements are read at several positions, so to fuse the value would compute them several times"
    PICKED = "several readers each pick an element at most once"


class TileDemand(NamedTuple):
    """How a group reads a value.

    In `exp(x).T + 1`, a tile of the sum reads the exponential with the axes {0: 1, 1: 0}. In `pad(exp(x), 1)`, the pad
    picks the positions, so it is the `picker`, and the exponential has no tile of its own.
    """

    axes: TiledAxes
    picker: Instruction | Repeatedly | None = None
    slot: int = 0  # of the picker's operands. `concatenate([z, -z])` picks each element of z once for each.

    def combined(self, other: TileDemand) -> TileDemand:
        """The demand of a group that reads one value in both of these ways."""
        if self.picker is not other.picker or self.slot != other.slot:
            return _REPEATED if Repeatedly.READ in (self.picker, other.picker) else TileDemand({}, Repeatedly.PICKED)
        return self if self == other else self._replace(axes=dict(self.axes.items() & other.axes.items()))

    def on_operand(self, x: Instruction, slot: int) -> TileDemand:
        """What this demand on `x` asks of one of its operands."""
        operand = x.operands[slot]
        if x.shape.dims and not operand.shape.dims:
            return _REPEATED if self.picker else WHOLE
        if reads_in_step(x):
            return self
        if x.op is ops.reduce:  # its tiles are cut from its operand
            return self if slot == 0 else WHOLE
        index_map = x.index_maps()[slot]
        slides = x.op is ops.dynamic_slice and operand.op is ops.pad  # most of which is never read
        if is_view(x) and self.picker is None and not slides:
            sources = {
                axis: source
                for source, (axis, step) in enumerate(zip(index_map.along, index_map.steps))
                if axis is not None and step != -1 and operand.shape.dims[source] == x.shape.dims[axis]
            }
            return TileDemand({ours: sources[axis] for ours, axis in self.axes.items() if axis in sources})
        is_updated = slot == 0 and x.has(Trait.UPDATES)
        if self.picker is Repeatedly.READ or not index_map.once or is_updated or x.operands.count(operand) > 1:
            return _REPEATED
        if self.picker is Repeatedly.PICKED:
            return self if is_view(x) else _REPEATED
        only_renames_axes = is_view(x) and not index_map.is_shifted and x.shape.size == operand.shape.size
        if only_renames_axes:
            return self._replace(axes={})
        return TileDemand({}, x, slot if x.shape.size > TILE_LIMIT else 0)  # a small value may be computed twice


WHOLE = TileDemand({})  # every tile needs all of the value
_REPEATED = TileDemand({}, Repeatedly.READ)


class Group:
    """It grows upwards from its `anchor`, the last member, whose axes name the group's own."""

    def __init__(self, anchor: Instruction, position: int, is_cut: bool) -> None:
        space = space_of(anchor)
        self.anchor = anchor
        self.position = position
        # The axes along which every member can be cut, major to minor. They only ever become fewer.
        self.sizes = {axis: space.dims[axis] for axis in physical_order(space)[::-1]} if is_cut else {}
        self.members: dict[Instruction, TiledAxes | None] = {}  # None for one whose positions a picker chooses
        self.size = 0  # the sum of `size_of` its members
        self.outputs: list[Instruction] = []
        self.read: set[Instruction] = set()
        self.first_use = NEVER  # of any output, outside the group
        self.deadline = NEVER  # the position at which something that it reads is overwritten
        self.largest = 1 if anchor.has(Trait.UPDATES) else space.size  # in elements, of any member
        self.minor = next(reversed(self.sizes), None)  # that member's minor axis
        # What it may write in place, and so must not read meanwhile.
        self.updated = behind_views(anchor.operands[0]) if anchor.has(Trait.UPDATES) else None

    def writes_over(self, view: Instruction) -> bool:
        """Whether this view of what the group updates must stay outside it, for the update to be made in place."""
        if self.updated is None or self.updated is not behind_views(view):
            return False
        return view is not self.anchor.operands[0] or view.op is ops.bitcast

    def narrow_for(self, x: Instruction, axes: TiledAxes) -> bool:
        """Give up the axes that `x` cannot be cut along, unless tiles would then no longer stay in cache."""
        space = space_of(x)
        shared = axes.keys() & self.sizes.keys()
        largest = max(self.largest, space.size)
        if shared and len(shared) == len(self.sizes) and largest == self.largest:
            return True
        minor = self.minor
        if largest > self.largest:
            minor = next((axis for axis in shared if axes[axis] == physical_order(space)[0]), None)
        # Cuts across the minor axis do not count: narrow columns waste cache lines.
        tiles = math.prod(self.sizes[axis] for axis in shared - {minor})
        if largest > TILE_LIMIT * (tiles if tiles >= _FEWEST_TILES else 1):
            return False
        self.sizes = {axis: size for axis, size in self.sizes.items() if axis in shared}
        self.largest = largest
        self.minor = minor
        return True


def size_of(x: Instruction) -> int:
    """A concatenate counts once for each part that its code must choose from, and a constant number not at all."""
    return len(x.operands) if x.op is ops.concatenate else int(constant_behind(x) is None)


def behind_views(x: Instruction) -> Instruction:
    for _ in range(MAX_MEMBERS):
        if not (x.operands and x.has(Trait.VIEW)):
            break
        x = x.operands[0]
    return x
