"""How much memory is live over a call, and whose it is at the peak."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.support.errors import NOWHERE, Location
from .findings import Allocation, largest_first

DEEPEST = 8  # names of a layer's path that tables and pictures tell apart


class Life(NamedTuple):
    first: int  # moments
    last: int
    allocation: Allocation
    is_read_backward: bool  # by an op of a gradient's backward pass


@dataclass(frozen=True)
class Usage:
    curve: tuple[int, ...]  # the live bytes, each time that they change
    live_at_peak: tuple[Allocation, ...]
    peak_at: Location
    kept_for_backward: int  # of the peak's bytes, those that the forward pass made for the backward pass

    @property
    def peak_bytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.live_at_peak)


def usage_of(lives: Sequence[Life]) -> Usage:
    growth: Counter[int] = Counter()
    for life in lives:
        growth[life.first] += life.allocation.nbytes
        growth[life.last + 1] -= life.allocation.nbytes
    moments = sorted(growth)
    curve = tuple(itertools.accumulate(growth[moment] for moment in moments))
    peak = moments[curve.index(max(curve))] if curve else 0
    live = [life for life in lives if life.first <= peak <= life.last]
    newest = next((life.allocation.location for life in live if life.first == peak), NOWHERE)
    kept = [life.allocation for life in live if life.is_read_backward and not life.allocation.location.is_backward]
    return Usage(curve, largest_first(life.allocation for life in live), newest, sum(x.nbytes for x in kept))


def summed_by_layer(allocations: Iterable[Allocation], depth: int | None = None) -> dict[str, int]:
    """Largest first. With a `depth`, a layer's path is cut to so many names."""
    sums: Counter[str] = Counter()
    for allocation in allocations:
        sums["/".join(allocation.location.layer.split("/")[:depth])] += allocation.nbytes
    return dict(sums.most_common())
