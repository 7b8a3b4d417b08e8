"""A script's programs with `profile`'s instruments in them, which add up over all calls."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np

from ....ir.support.frames import StackFrame, is_users
from ....runtime.native import clock
from ....runtime.native.instrumented import CALLS, MARK, WHOLE, Instrumented
from ...jax.takeover.compiling import imported, planned
from ...jax.takeover.stored import Built, Source
from ..profile.shares import timed_tree
from ..profile.timing import timing_of

_START = time.perf_counter(), clock.ticks()


class TimedProgram:
    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self._plan = planned(imported(source))
        self._code = code = Instrumented(self._plan)
        self.built = Built(code.artifact, code.host_steps)
        self._samples = np.zeros(code.record.parts, np.int64)

    def sample(self) -> None:
        if (mark := self._code.words[MARK]) >= 0:
            self._samples[mark] += 1

    def seconds_by_line(self) -> Iterator[tuple[StackFrame | None, float]]:
        calls = int(self._code.words[CALLS])
        if not calls:
            return
        tick = (time.perf_counter() - _START[0]) / (clock.ticks() - _START[1])
        average = self._code.words / calls
        seconds = average[WHOLE] * tick
        timing = timing_of(self._code, seconds, np.array([seconds]), average[None], tick, self._samples)
        timing = timing._replace(unclocked=max(timing.unclocked, tick))  # a call may be shorter than the clock shows
        for share in timed_tree(self._plan, timing)[0].all_shares():
            line = StackFrame(*share.location[:2])
            yield line if line.file and is_users(line) else None, share.seconds * calls
