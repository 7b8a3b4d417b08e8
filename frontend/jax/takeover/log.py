"""Who runs each of the programs that JAX has compiled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....ir.support.errors import printable

OURS = "minormajor"
XLA = "XLA"
BOTH = "both"


class CompileRecord(NamedTuple):
    name: str
    runner: str
    reason: str
    seconds: float


compilations: list[CompileRecord] = []


class Summary(Sequence[CompileRecord]):
    """One entry for each compilation. It prints as a table, where those of one name and outcome share a row."""

    def __init__(self, entries: Sequence[CompileRecord]) -> None:
        self._entries = tuple(entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> CompileRecord:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._entries[index]

    def __repr__(self) -> str:
        times: dict[tuple[str, str, str], list[float]] = {}
        for name, runner, reason, seconds in self:
            times.setdefault((printable(name), runner, printable(reason)), []).append(seconds)
        ours = sum(entry.runner == OURS for entry in self)
        total = sum(entry.seconds for entry in self)
        lines = [f"minormajor runs {ours} of {len(self)} programs whole. Compiling all of them took {total:.2f} s."]
        rows = [("Program", "Count", "Compiling", "Run by", "Why")] if times else []
        for (name, runner, reason), seconds in sorted(times.items(), key=lambda row: -sum(row[1])):
            rows.append((name, str(len(seconds)), f"{sum(seconds) * 1000:,.0f} ms", runner, reason))
        width = max((len(row[0]) for row in rows), default=0)
        return "\n".join(lines + ["  {:{width}}  {:>5}  {:>10}  {:10}  {}".format(*row, width=width) for row in rows])


def summary() -> Summary:
    """Each program that JAX has compiled under the switch or through `jit`: who runs it, why, and its compile time."""
    return Summary(compilations)
