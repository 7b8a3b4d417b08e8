"""`minormajor python --profile`: a script's time by the user's line, and that of the programs which it compiled.

One thread samples the main thread's stack, and the step that each program is running. JAX's calls return before their
work is done, so the first tells where the script waited, and only the second what it waited for.
"""

from __future__ import annotations

import collections
import dataclasses
import linecache
import sys
import threading
import time
from typing import Any

from ....ir.support.errors import printable
from ....ir.support.frames import StackFrame
from ..rendering.page import Heading, Markup, Paragraph, Table
from ..rendering.text import Printable, counted
from .stacks import ACTIVITIES, observed

_PERIOD = 0.002  # seconds
_MOST_LINES = 12
_LEAST_SHARE = 0.005


@dataclasses.dataclass(frozen=True, repr=False)
class ScriptProfile(Printable):
    lines: dict[StackFrame | None, collections.Counter[str]]  # seconds by activity
    inside: collections.Counter[tuple[StackFrame | None, str]]  # seconds by line and program

    def _blocks(self) -> list[Markup]:
        totals = sum(self.lines.values(), collections.Counter())
        parts = ", ".join(f"{totals[activity]:.2f} s {activity}" for activity in ACTIVITIES)
        by_time = sorted(self.lines.items(), key=lambda entry: -entry[1].total())
        rows = [
            [f"{spent.total():.2f}", *(f"{spent[x]:.2f}" if spent[x] else "" for x in ACTIVITIES), *_shown(line)]
            for line, spent in by_time[:_MOST_LINES]
            if spent.total() >= _LEAST_SHARE * totals.total()
        ]
        blocks: list[Markup] = [Heading("The script", f"{totals.total():.2f} s"), Paragraph(f"That is {parts}.")]
        blocks.append(Table(["seconds", *ACTIVITIES, "line", "source"], rows, is_headed=True))
        whole = self.inside.total()
        programs = counted(len({name for _, name in self.inside}), "function")
        rows = [
            [f"{seconds:.3f}", f"{seconds / whole:.0%}", printable(name), *_shown(line)]
            for (line, name), seconds in self.inside.most_common(_MOST_LINES)
            if seconds >= _LEAST_SHARE * whole
        ]
        blocks.append(Heading("Inside compiled code", f"{whole:.2f} s, in {programs}"))
        table = Table(["seconds", "share", "program", "line", "source"], rows, is_headed=True)
        return [*blocks, table] if rows else blocks


def _shown(line: StackFrame | None) -> tuple[str, str]:
    if line is None:
        return "no line of yours", ""
    return f"{printable(line.file)}:{line.line}", printable(linecache.getline(line.file, line.line).strip())


class Profiler:
    def __init__(self) -> None:
        self._lines: dict[StackFrame | None, Any] = collections.defaultdict(collections.Counter)
        self._programs: list[Any] = []
        self._main = threading.get_ident()
        self._is_over = threading.Event()
        self._sampler = threading.Thread(target=self._sample, name="minormajor-sampler", daemon=True)
        self._sampler.start()

    def build(self, name: str, source: Any) -> Any:
        from .timed_programs import TimedProgram

        self._programs.append(program := TimedProgram(name, source))
        return program.built

    def _sample(self) -> None:
        """A sample stands for all the time since the last, since the main thread may have kept the GIL."""
        last = time.perf_counter()
        while not self._is_over.wait(_PERIOD):
            activity, line = observed(sys._current_frames().get(self._main))
            now = time.perf_counter()
            self._lines[line][activity] += now - last
            last = now
            for program in self._programs:
                program.sample()

    def finish(self) -> ScriptProfile:
        self._is_over.set()
        self._sampler.join()
        inside: collections.Counter[tuple[StackFrame | None, str]] = collections.Counter()
        for program in self._programs:
            for line, seconds in program.seconds_by_line():
                inside[line, program.name] += seconds
        return ScriptProfile(dict(self._lines), inside)
