"""How a task is cut into tiles: small enough to stay in cache, and many enough for the threads to share.

The constants were tuned on `benchmarks/workloads.py` and `families.py`, on cores with 32 KiB of first-level cache and
0.5 to 1 MiB of second-level.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.ops.reductions import LONGEST_RUN
from ...ir.plan.machine import Machine
from ...ir.types.layout import ceil_div
from ...ir.types.shape import physical_order
from .affine import ZERO, Index
from .nodes import arithmetic
from .reductions import total_type
from .schedule import Schedule
from .stages import Root, Stage

PARALLEL_WORK = 1 << 17  # elements times their cost, from which a second thread pays
_CACHED_TILE = 1 << 12  # elements of one member, when several stages read a tile
_USUAL_FIRST_LEVEL = 1 << 15  # bytes, for each of which a tile gets that many
_WIDE_TILE = 1 << 16  # and before its rows are cut into columns, which waste cache lines
_WIDEST_VECTOR = 16  # lanes
_STREAMED_TILE = 1 << 14  # elements, when nothing is read twice
_FEWEST_STREAMED_TILES = 8
_ENOUGH_TILES = 8  # with fewer, a sum is cut too. Not by the number of threads, which must not change its order.
_SHORTEST_RUN = 4096  # elements in a row: shorter runs waste the prefetcher
_MOST_PARTIALS = 16  # pieces of one reduced axis
_LONGEST_SUM = 1 << 20  # elements along one axis that are left in one piece
_LARGEST_TILE = 1 << 26  # elements: Ctrl-C is seen only between tiles
_MOST_SET_ASIDE = 1 << 20  # elements of the partial results that are made only to keep a sum accurate
_EVEN_CUTS_TRIED = 64
_CUT_RUN = LONGEST_RUN // 4  # additions in a piece of a long sum. The pieces' results need additions too.


class Span(NamedTuple):
    """A tile's range along one axis."""

    start: Index
    stop: Index
    multiple: int  # its length is a multiple of this

    @staticmethod
    def whole(size: int) -> Span:
        return Span(ZERO, Index(size), size)


class Cut(NamedTuple):
    size: int  # of the axis
    extent: int  # of a tile

    @staticmethod
    def near(size: int, wanted: int, multiple: int) -> Cut:
        """Tiles of about `wanted`, and even ones if such are near, since those need no masks.

        Cut.near(96, 50, 8) has tiles of 48. Cut.near(100, 50, 8) has too, and so a last one of 4.
        """
        wanted = min(max(wanted // multiple, 1) * multiple, size) if wanted < size else size
        lowest = max(wanted // 2, wanted - _EVEN_CUTS_TRIED * multiple)
        return Cut(size, next((extent for extent in range(wanted, lowest, -multiple) if size % extent == 0), wanted))

    @property
    def pieces(self) -> int:
        return ceil_div(self.size, self.extent)

    def span(self, piece: Index) -> Span:
        start = piece.times(self.extent)
        stop = start.plus(self.extent)
        if self.size % self.extent:
            stop = arithmetic("min", stop, self.size)
        return Span(start, stop, math.gcd(self.size, self.extent))


Cuts = dict[int, Cut]  # by axis of the tiling, from the outside in. An axis that stays whole has no entry.


def cut_for_cache(stages: Sequence[Stage], sizes: Sequence[int], machine: Machine) -> Cuts:
    """For stages that read each other's values. `sizes` are the tiling's: major axes are cut first."""
    largest = max(stages, key=lambda stage: stage.space.size)
    minor = physical_order(largest.space)[:1]
    cached = _CACHED_TILE * max(1, machine.first_level_bytes // _USUAL_FIRST_LEVEL)
    elements = largest.space.size  # of a tile, with the cuts so far
    cuts = {}
    for at, size in enumerate(sizes):
        makes_columns = largest.tiled[at] in minor and elements > size
        wanted = (_WIDE_TILE if makes_columns else cached) * size // elements
        cuts[at] = Cut.near(size, wanted, _WIDEST_VECTOR if wanted >= _WIDEST_VECTOR else 1)
        elements = elements // size * cuts[at].extent
    return {at: cut for at, cut in cuts.items() if cut.pieces > 1}


def cut_for_threads(stage: Stage, schedule: Schedule) -> Cuts:
    """For a lone stage, which keeps nothing in cache. Axes that nothing reduces are cut first."""
    whole = stage.space.size
    if whole * schedule.work < PARALLEL_WORK or stage.scatter:
        return {}
    reduced = {axis for root in stage.roots for axis in root.reduced}
    tile = min(_STREAMED_TILE, whole // _FEWEST_STREAMED_TILES)
    elements = whole  # of a tile, with the cuts so far
    cuts = {}
    for axis in sorted(schedule.order, key=reduced.__contains__):
        size = schedule.dims[axis]
        wanted = tile * size // elements
        if axis == schedule.vector and elements > size:
            wanted = max(wanted, _SHORTEST_RUN)
        if axis in schedule.blocked:
            wanted = max(wanted, 2 * schedule.lanes)  # neighbouring squares share cache lines
        if axis in reduced:
            has_enough_tiles = whole // elements >= _ENOUGH_TILES
            wanted = size if has_enough_tiles and size < _LONGEST_SUM else max(wanted, ceil_div(size, _MOST_PARTIALS))
            wanted = max(min(wanted, _LARGEST_TILE * size // elements), 2)  # so that the partial sums are fewer
        multiple = schedule.lanes if axis in (schedule.vector, *schedule.blocked) else 1
        cuts[axis] = Cut.near(size, wanted, multiple)
        elements = elements // size * cuts[axis].extent
    for root in stage.roots:
        if root.reduces:
            _shorten_sum(root, schedule, cuts)
    return {axis: cuts[axis] for axis in schedule.order if cuts[axis].pieces > 1}


def _shorten_sum(root: Root, schedule: Schedule, cuts: Cuts) -> None:
    """Cut a long sum further, from the outside in. That costs less than to keep its totals in a wider type."""
    for axis in schedule.order:
        run = schedule.longest_run(root.reduced, {axis: cut.extent for axis, cut in cuts.items()})
        if axis in root.reduced and total_type(root.value, run) != total_type(root.value, 1):
            multiple = schedule.lanes if axis in (schedule.vector, *schedule.blocked) else 1
            shorter = Cut.near(schedule.dims[axis], cuts[axis].extent * _CUT_RUN // run, multiple)
            others = math.prod(cut.pieces for at, cut in cuts.items() if at in root.reduced and at != axis)
            if root.value.shape.size * others * shorter.pieces <= _MOST_SET_ASIDE:
                cuts[axis] = shorter
