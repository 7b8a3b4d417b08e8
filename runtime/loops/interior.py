"""The part of a vector loop in which no pad or concatenate has an edge, and so no lane needs a test.

For `roll(u, 1)` on 100 elements, element `i` is tested for `0 <= i < 1` and for `0 <= i - 1 < 99`. The edges are at
0, 1 and 100, so the interior is `range(1, 100)`. There the first test always fails and the second always holds.
"""

from __future__ import annotations

import itertools

from ..llvm.writer import Value
from .affine import Index


class Interior:
    """First it collects the edges, while the body is written with its tests. Then it answers those tests."""

    def __init__(self, counter: Value, length: int) -> None:
        self._counter = counter
        self._length = length
        self._edges: set[int] = set()
        self._range: range | None = None

    def holds(self, index: Index, size: int) -> bool | None:
        """Whether `0 <= index < size` in every lane or in none. None if that is not known."""
        if index.terms != ((self._counter, 1),) or index.step != 1:
            return None
        low = -index.constant
        high = low + size
        if self._range is None:
            self._edges.update((low, high))
            return None
        if low <= self._range.start and self._range.stop <= high:
            return True
        return False if self._range.stop <= low or high <= self._range.start else None

    def settle(self) -> range:
        """The longest range between two edges. It is empty if there was no test."""
        inner = sorted(edge for edge in self._edges if 0 < edge < self._length)
        ranges = itertools.starmap(range, itertools.pairwise([0, *inner, self._length]))
        self._range = max(ranges, key=len) if self._edges else range(0)
        return self._range
