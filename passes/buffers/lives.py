"""When each buffer is needed, on a timeline that lays the branches of a conditional one after another.

Only one branch runs. So a value that the second branch reads is not needed during the first, past its last use there,
and the first may write over it. Such a stretch is a hole in its life. A use after the conditional fills the hole again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ...ir.plan.buffers import Buffer


class _Hole(NamedTuple):
    after: int
    before: int


class Timeline:
    def __init__(self) -> None:
        self.now = 0
        self._holes: dict[Buffer, list[_Hole]] = {}
        self._open: list[tuple[int, int]] = []  # for each branch that encloses now: its fork, and its own start

    def tick(self) -> int:
        self.now += 1
        return self.now

    @contextlib.contextmanager
    def branch(self, fork: int) -> Iterator[None]:
        self._open.append((fork, self.tick()))
        yield
        self._open.pop()

    def use(self, buffer: Buffer) -> None:
        born, last = buffer.live
        buffer.live = born, self.now
        if not self._open and buffer not in self._holes:
            return
        holes = [hole for hole in self._holes.pop(buffer, ()) if self._is_beside_now(hole)]
        holes += [_Hole(max(last, fork), start) for fork, start in self._open if born <= fork and last < start]
        if holes:
            self._holes[buffer] = holes

    def _is_beside_now(self, hole: _Hole) -> bool:
        """Whether it lies in a branch that has not run, if we got here."""
        return any(fork <= hole.after and hole.before <= start for fork, start in self._open)

    def stretches(self, buffer: Buffer) -> list[tuple[int, int]]:
        """The first and the last moment of each part of its life."""
        holes = self._holes.get(buffer, ())
        firsts = [buffer.live[0], *(hole.before for hole in holes)]
        lasts = [*(hole.after for hole in holes), buffer.live[1]]
        return list(zip(firsts, lasts))
