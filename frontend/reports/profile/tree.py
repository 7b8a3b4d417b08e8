"""A call as a tree of its steps, in which a loop's body appears once, with the time of all its trips."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.plan.steps import Step
from ....ir.support.errors import NOWHERE, Location

THE_CALL = NOWHERE._replace(op_name="the call itself")


class Share(NamedTuple):
    """What one op takes in a call."""

    op: str
    location: Location
    seconds: float
    flops: int
    nbytes: int


@dataclass(frozen=True)
class TimedStep:
    step: Step | None  # None for the call itself: Python's part, and the copying of results
    runs: int
    shares: list[Share]  # its own
    inner: list[TimedStep]  # the steps of its blocks, in order
    taken: tuple[int, ...] = ()  # the runs of each block

    def walk(self) -> Iterator[TimedStep]:
        yield self
        for node in self.inner:
            yield from node.walk()

    def all_shares(self) -> list[Share]:
        return [share for node in self.walk() for share in node.shares]

    @property
    def shape(self) -> str:
        """Of a kernel's result."""
        return str(self.step.instruction.shape.without_layout()) if self.step and not self.step.blocks else ""

    @property
    def slowest(self) -> Share:
        return max(self.shares, key=lambda share: share.seconds)


def timeline(node: TimedStep, start: float = 0) -> list[tuple[TimedStep, float, float]]:
    """Each node that ran, with its start and its end, and before those inside it. Its own time comes first."""
    end = start + sum(share.seconds for share in node.shares)
    spans = []
    for inner in node.inner:
        if inner.runs:
            spans += (found := timeline(inner, end))
            end = found[0][2]
    return [(node, start, end), *spans]
