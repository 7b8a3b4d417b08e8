"""Offsets in one block of memory, for buffers that live at different times."""

from __future__ import annotations

import bisect

from ...ir.plan.buffers import Buffer
from ...ir.values.memory import aligned_size


def place_in_arena(buffers: list[Buffer]) -> int:
    """Give each buffer an offset as its life starts, the largest first. Gives the arena's size."""
    events = [(buffer.live[end], end, -buffer.nbytes, at) for at, buffer in enumerate(buffers) for end in (0, 1)]
    arena = _Arena()
    for _, ends, negative, at in sorted(events):
        buffer = buffers[at]
        size = aligned_size(-negative)
        if not size:
            buffer.index = 0
        elif ends:
            arena.free(buffer.index, buffer.index + size)
        else:
            buffer.index = arena.allocate(size)
    return arena.size


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # (size, start), sorted
        self._ends: dict[int, int] = {}  # of the holes, by their starts
        self._starts: dict[int, int] = {}  # and the other way round

    def allocate(self, size: int) -> int:
        """The start of the smallest hole that is large enough. If there is none, the arena grows."""
        best = bisect.bisect_left(self._holes, (size, 0))
        if best < len(self._holes):
            _, start = self._holes[best]
            self._add_hole(start + size, self._take_hole(start))
            return start
        start = self._take_hole_before(self.size)
        self.size = start + size
        return start

    def free(self, start: int, end: int) -> None:
        self._add_hole(self._take_hole_before(start), self._take_hole(end) if end in self._ends else end)

    def _add_hole(self, start: int, end: int) -> None:
        if start < end:
            self._ends[start] = end
            self._starts[end] = start
            bisect.insort(self._holes, (end - start, start))

    def _take_hole(self, start: int) -> int:
        """Gives its end."""
        end = self._ends.pop(start)
        del self._starts[end], self._holes[bisect.bisect_left(self._holes, (end - start, start))]
        return end

    def _take_hole_before(self, end: int) -> int:
        """Gives its start; or `end`, if no hole ends there."""
        start = self._starts.get(end, end)
        if start != end:
            self._take_hole(start)
        return start
