"""What `mm.profile` measured."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ....ir.support.files import FilePath, write_whole
from ..rendering.page import LISTED, Cell, Heading, Markup, Paragraph, Spans, Table
from ..rendering.text import Printable, as_data, counted, flops_text, size_text
from . import findings
from .findings import BranchCost, Cost, LineCost, LoopCost, MachinePeaks, ScopeCost, StepCost
from .trace import as_trace, title_of
from .tree import TimedStep, timeline

_NOTABLE_DISTORTION = 0.2
_RESOLUTION = 0.002  # of a call. A part below it may have had no sample, and its rates would mean nothing.
_OPS_SHOWN = 3


def report_of(root: TimedStep, seconds: float, measured: float, machine: MachinePeaks) -> Profile:
    shares = root.all_shares()
    _, backward, flops, nbytes = findings.totals(shares)
    forward = sum(x.seconds for x in shares if "jvp(" in x.location.op_name and not x.location.is_backward)
    return Profile(
        seconds=seconds,
        forward_seconds=forward if backward else seconds,
        backward_seconds=backward,
        flops=flops,
        nbytes=nbytes,
        distortion=measured / seconds - 1,
        machine=machine,
        lines=findings.by_line(root),
        scopes=findings.by_scope(root),
        steps=findings.by_step(root),
        loops=findings.loops_in(root),
        branches=findings.branches_in(root),
        _root=root,
    )


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Printable):
    """Where the time of one call goes. Each list has its slowest entry first."""

    seconds: float  # of a call with no instruments in it
    forward_seconds: float  # beside a gradient, an optimizer's update is neither forward nor backward
    backward_seconds: float
    flops: int
    nbytes: int
    distortion: float  # how much more than `seconds` the parts added up to before they were scaled, as a share of it
    machine: MachinePeaks
    lines: tuple[LineCost, ...]
    scopes: tuple[ScopeCost, ...]
    steps: tuple[StepCost, ...]
    loops: tuple[LoopCost, ...]
    branches: tuple[BranchCost, ...]
    _root: TimedStep

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, ready for `json.dumps`."""
        return as_data(self)

    def save_trace(self, path: FilePath) -> None:
        """Write a typical call as JSON that Perfetto opens. A step in a loop is one event, as long as all its runs."""
        write_whole(path, as_trace(self._root))

    def __repr__(self) -> str:
        return f"<Profile: {_time_text(self.seconds)} a call, in {counted(len(self.steps), 'step')}>"

    def _blocks(self) -> list[Markup]:
        lines = [(_ops_text(x.ops), x.location) for x in self.lines]
        steps = [(f"{x.runs:,}", _ops_text(x.ops), _cut(x.shape), x.location) for x in self.steps]
        loops = [(f"{x.trips:,}", _time_text(x.seconds / x.trips) if x.trips else "", x.location) for x in self.loops]
        branches = [(", ".join(f"{count:,}" for count in x.taken), x.location) for x in self.branches]
        return [
            *self._summary(),
            *self._section("Lines", self.lines, ("ops", "line"), lines),
            *self._section("Layers", self.scopes, ("layer",), [(x.name,) for x in self.scopes]),
            *self._section("Loops", self.loops, ("trips", "a trip", "line"), loops),
            *self._section("Branches", self.branches, ("taken", "line"), branches),
            *self._section("Steps", self.steps, ("runs", "ops", "result", "line"), steps),
            self._plot(),
        ]

    def _summary(self) -> list[Markup]:
        flop_rate, byte_rate, threads = self.machine
        work = f"{flops_text(self.flops)}, and {size_text(self.nbytes)} read and written"
        peaks = f"{flops_text(flop_rate)}/s in f32, and reads {size_text(round(byte_rate))}/s from memory"
        blocks = [
            Heading("One call", f"{_time_text(self.seconds)}, for {work}"),
            Paragraph(f"On {counted(threads, 'thread')}, this machine does {peaks}.", "dim"),
        ]
        if self.backward_seconds:
            rest = max(self.seconds - self.forward_seconds - self.backward_seconds, 0)
            forward, backward, other = map(self._part_text, (self.forward_seconds, self.backward_seconds, rest))
            blocks.append(Paragraph(f"Forward {forward}, backward {backward}, outside the gradient {other}."))
        if abs(self.distortion) > _NOTABLE_DISTORTION:
            cause = f"The parts came to {1 + self.distortion:.0%} of a plain call, and were scaled to fit"
            blocks.append(Paragraph(f"{cause}: the machine is busy, or the instruments slow these steps.", "yellow"))
        return blocks

    def _part_text(self, seconds: float) -> str:
        return f"{_time_text(seconds)} ({seconds / self.seconds:.0%})"

    def _section(
        self, title: str, costs: Sequence[Cost], columns: Sequence[str], rows: Sequence[Sequence[Cell]]
    ) -> list[Markup]:
        if not costs:
            return []
        flop_rate, byte_rate, _ = self.machine
        rates = f"GFLOP/s of {flop_rate / 1e9:,.0f}", f"GB/s of {byte_rate / 1e9:,.0f}"
        header = ("time", "share", *["backward"] * bool(self.backward_seconds), *rates, *columns)
        cells = [[*self._numbers(cost), *row] for cost, row in zip(costs, rows)]
        return [Heading(title), Table(header, cells, [cost.seconds for cost in costs], is_headed=True)]

    def _numbers(self, cost: Cost) -> list[str]:
        backward = [_time_text(cost.backward_seconds) if cost.backward_seconds else ""] * bool(self.backward_seconds)
        is_resolved = cost.seconds >= _RESOLUTION * self.seconds
        rates = (f"{x / cost.seconds / 1e9:,.1f}" if x and is_resolved else "" for x in (cost.flops, cost.nbytes))
        return [_time_text(cost.seconds), f"{cost.seconds / self.seconds:.1%}", *backward, *rates]

    def _plot(self) -> Spans:
        """The longest steps and loops, each at its place in the call."""
        longest = sorted(timeline(self._root)[1:], key=lambda span: span[1] - span[2])[: 2 * LISTED]
        rows = []
        for node, start, end in sorted(longest, key=lambda span: span[1]):
            at = node.slowest.location
            where = at.layer or (f"{os.path.basename(at.file)}:{at.line}" if at.file else "")
            rows.append((f"{where} {title_of(node)}", start, end, "yellow" if at.is_backward else "cyan"))
        return Spans(
            rows,
            [(0, "backward is yellow" if self.backward_seconds else "start"), (self.seconds, _time_text(self.seconds))],
        )


def _time_text(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{round(seconds * scale, 2):.3g} {unit}"
    return f"{seconds:,.2f} s"


def _ops_text(names: Sequence[str]) -> str:
    return ", ".join(names[:_OPS_SHOWN]) + (f" +{len(names) - _OPS_SHOWN}" if len(names) > _OPS_SHOWN else "")


def _cut(shape: str) -> str:
    """A tuple's first array."""
    first, more, _ = shape.partition(", ")
    return f"{first}, ...)" if more else shape
