"""The rows of a profile. All seconds, FLOPs and bytes are for one call of the program, with every trip of its loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ....ir import ops
from ....ir.support.errors import Location, with_metadata
from .tree import Share, TimedStep


class MachinePeaks(NamedTuple):
    """The most that it does, on all these threads."""

    flops_per_second: float  # in f32
    bytes_per_second: float  # read from main memory
    threads: int


@dataclass(frozen=True)
class Cost:
    seconds: float
    backward_seconds: float  # the part of those that is spent on a gradient's backward pass
    flops: int
    nbytes: int  # read and written, in the caches or in memory


@dataclass(frozen=True)
class LineCost(Cost):
    location: Location
    ops: tuple[str, ...]  # slowest first


@dataclass(frozen=True)
class ScopeCost(Cost):
    """With the scopes inside it."""

    name: str  # as in "Block_1/Dense_0"


@dataclass(frozen=True)
class StepCost(Cost):
    """A kernel, or what a loop or a conditional spends on handing values on."""

    number: int  # in the order of the plan
    location: Location  # of its slowest op
    ops: tuple[str, ...]
    shape: str
    runs: int


@dataclass(frozen=True)
class LoopCost(Cost):
    """With the steps inside it."""

    location: Location
    runs: int  # more than one, if it is inside another
    trips: int  # of all its runs together


@dataclass(frozen=True)
class BranchCost(Cost):
    """A conditional, with the steps inside it."""

    location: Location
    taken: tuple[int, ...]  # how often each branch was; on a predicate, the true one comes first


AnyCost = TypeVar("AnyCost", bound=Cost)


def totals(shares: Sequence[Share]) -> tuple[float, float, int, int]:
    """The fields of a `Cost`."""
    return (
        sum(share.seconds for share in shares),
        sum(share.seconds for share in shares if share.location.is_backward),
        sum(share.flops for share in shares),
        sum(share.nbytes for share in shares),
    )


def by_line(root: TimedStep) -> tuple[LineCost, ...]:
    groups = defaultdict(list)
    for node in root.walk():
        for share in node.shares if node.runs else ():
            at = share.location
            groups[(at.file, at.line) if at.file else at.op_name].append(share)
    return _slowest_first(LineCost(*totals(shares), _common(shares), ops_in(shares)) for shares in groups.values())


def _common(shares: Sequence[Share]) -> Location:
    """A line may serve several layers, and both passes. It names a layer only if it has just one."""
    location = max(shares, key=lambda share: share.seconds).location
    if not location.file or len({share.location.op_name for share in shares}) == 1:
        return location
    is_one_layer = len({share.location.layer for share in shares}) == 1
    return with_metadata(location, {"op_name": location.layer if is_one_layer else ""})


def by_scope(root: TimedStep) -> tuple[ScopeCost, ...]:
    groups = defaultdict(list)
    for share in root.all_shares():
        for name in scopes_around(share.location):
            groups[name].append(share)
    return _slowest_first(ScopeCost(*totals(shares), name) for name, shares in groups.items())


def scopes_around(location: Location) -> list[str]:
    """Outermost first: "Block_1", and then "Block_1/Dense_0"."""
    names = location.layer.split("/") if location.layer else []
    return ["/".join(names[: depth + 1]) for depth in range(len(names))]


def by_step(root: TimedStep) -> tuple[StepCost, ...]:
    return _slowest_first(
        StepCost(*totals(node.shares), step.number, node.slowest.location, ops_in(node.shares), node.shape, node.runs)
        for node in root.walk()
        if (step := node.step) and node.runs
    )


def loops_in(root: TimedStep) -> tuple[LoopCost, ...]:
    return _slowest_first(
        LoopCost(*totals(node.all_shares()), node.slowest.location, node.runs, trips=node.taken[1])
        for node in root.walk()
        if node.runs and node.step and node.step.instruction.op is ops.while_
    )


def branches_in(root: TimedStep) -> tuple[BranchCost, ...]:
    return _slowest_first(
        BranchCost(*totals(node.all_shares()), node.slowest.location, node.taken)
        for node in root.walk()
        if node.runs and node.step and node.step.instruction.op is ops.conditional
    )


def ops_in(shares: Iterable[Share]) -> tuple[str, ...]:
    """Slowest first."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for share in shares:
        seconds[share.op] += share.seconds
    return tuple(sorted(seconds, key=seconds.__getitem__, reverse=True))


def _slowest_first(rows: Iterable[AnyCost]) -> tuple[AnyCost, ...]:
    return tuple(sorted(rows, key=lambda row: -row.seconds))
