"""What `mm.explain` found, as data and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...ir.program.program import Program
from ...ir.support.errors import Location, printable
from ...ir.support.files import FilePath
from ...ir.types.shape import Shape
from ...passes.cleanup.fold import Folding
from ..reports.text import Line, Printable, as_data, counted, heading, size_text
from . import drawing
from .advice import Demand, Fix, Hint

_LISTED = 12  # entries of each list that the text shows; `to_dict` has them all


@dataclass(frozen=True)
class Copy:
    """A change of layout, from `source` to `shape`."""

    nbytes: int
    location: Location
    source: Shape
    shape: Shape
    runs: int = 1  # in each call, as far as the trips of its loops can be read
    demands: tuple[Demand, ...] = ()  # of what made the array, and of what reads it
    fixes: tuple[Fix, ...] = ()


@dataclass(frozen=True)
class Allocation:
    """Memory that an op needs, for its result or as scratch."""

    nbytes: int
    op: str
    shape: Shape
    location: Location


@dataclass(frozen=True)
class Fusion:
    ops: tuple[str, ...]
    shape: Shape
    locations: tuple[Location, ...]


@dataclass(frozen=True, repr=False)
class Report(Printable):
    """What `explain` found. Print it, or draw it."""

    copies: tuple[Copy, ...]  # the largest first
    given_copies: tuple[Copy, ...]  # those in the module as it was given: XLA's, if it is one of XLA's dumps
    hints: tuple[Hint, ...]  # layouts that save no copy, but time
    scratch: tuple[Allocation, ...]  # what kernels copy for themselves
    folding: tuple[Folding, ...]
    fusions: tuple[Fusion, ...]
    live_at_peak: tuple[Allocation, ...]  # results and intermediate values; arguments and constants are not counted
    _program: Program
    _remarks: tuple[str, ...]

    @property
    def bytes_copied(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    @property
    def scratch_bytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.scratch)

    @property
    def peak_bytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.live_at_peak)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, ready for `json.dumps`."""
        totals = {"bytes_copied": self.bytes_copied, "scratch_bytes": self.scratch_bytes, "peak_bytes": self.peak_bytes}
        return {**totals, **as_data(self), "remarks": list(self._remarks)}

    def to_dot(self) -> str:
        """The optimized graph in Graphviz's language, with layouts on the edges and copies in red."""
        return drawing.to_dot(self._program)

    def draw(self, path: FilePath) -> None:
        """Write `to_dot()` to a .dot file; or, where Graphviz is installed, render it as .svg, .png or .pdf."""
        drawing.draw(self._program, path)

    def to_networkx(self) -> Any:
        """The optimized graph as a `networkx.MultiDiGraph`."""
        return drawing.to_networkx(self._program)

    def __repr__(self) -> str:
        return f"<Report: {counted(len(self.copies), 'copy', 'copies')}, {self.bytes_copied:,} bytes copied>"

    def _lines(self) -> list[Line]:
        return _report_lines(self)


def _amount(nbytes: int) -> str:
    return f"{size_text(nbytes)} ({nbytes:,} bytes)" if nbytes >= 1000 else size_text(nbytes)


def _table(rows: list[tuple[str, ...]]) -> Iterator[Line]:
    """Columns that line up. The last one is a location."""
    shown = [[printable(cell) for cell in row] for row in rows[:_LISTED]]
    widths = [max(map(len, column)) for column in zip(*shown)]
    for *cells, where in shown:
        yield [("  " + "".join(f"{cell:{width}}  " for cell, width in zip(cells, widths)), ""), (where, "cyan")]
    yield from _unlisted(len(rows))


def _unlisted(count: int) -> list[Line]:
    return [[(f"  and {count - _LISTED:,} more", "dim")]] if count > _LISTED else []


def _short(shape: Shape) -> str:
    return str(shape) if len(shape.leaves()) < 3 else f"({len(shape.leaves())} arrays)"


def _allocations(allocations: tuple[Allocation, ...]) -> Iterator[Line]:
    return _table([(size_text(x.nbytes), x.op, _short(x.shape), str(x.location)) for x in allocations])


def _copy_lines(number: int, copy: Copy) -> Iterator[Line]:
    def near(location: Location) -> str:
        if not location.file or location[:2] == copy.location[:2]:
            return ""
        return f" (line {location.line})" if location.file == copy.location.file else f" ({location})"

    repeats = f", {copy.runs:,} times a call" if copy.runs > 1 else ""
    what = f" of {copy.shape.without_layout()}{repeats}, at "
    yield [(f"  {number}. ", ""), (size_text(copy.nbytes), "bold red"), (what, ""), (str(copy.location), "cyan")]
    for verb, demand in zip(("made as  ", "wanted as"), copy.demands):
        own = f"{demand.op} " in demand.reason and demand.origin == demand.location
        cause = "" if own else f" by {demand.op}{near(demand.location)}"
        cause += f"{':' if own else ', because'} {demand.reason}{near(demand.origin)}"
        yield [(f"     {verb} ", ""), (str(demand.layout), "bold"), (cause, "")]
    for fix in copy.fixes:
        yield [("     fix: ", "bold green"), (f"{fix.action}: saves {size_text(fix.saves)}", "green")]


def _fusion_row(fusion: Fusion) -> tuple[str, ...]:
    work = Counter(name for name in fusion.ops if name not in ("broadcast", "bitcast"))
    names = [name if count == 1 else f"{count} {name}" for name, count in work.items()]
    shown = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
    return _short(fusion.shape), shown, str(fusion.locations[-1] if fusion.locations else Location())


def _report_lines(report: Report) -> list[Line]:
    copies, given = report.copies, report.given_copies
    summary = f"{len(copies):,}, of {_amount(report.bytes_copied)} in all" if copies else "none"
    lines = heading("Copies", summary, "red" if copies else "green")[1:]
    for number, copy in enumerate(copies[:_LISTED], 1):
        lines += _copy_lines(number, copy)
    lines += _unlisted(len(copies))
    if given:
        total = f"{len(given):,}, of {_amount(sum(copy.nbytes for copy in given))} in all"
        lines += heading("Copies in the module as given (XLA's, if it is a dump)", total)
        lines += _table([(size_text(x.nbytes), f"{x.source} to {x.shape}", str(x.location)) for x in given])
    if report.hints:
        matrices = counted(len(report.hints), "matrix", "matrices")
        lines += heading("Hints", f"{matrices} would multiply a vector faster with the summed axis minor", "yellow")
        lines += _table([(size_text(x.nbytes), x.action, str(x.location)) for x in report.hints])
    if report.scratch:
        lines += heading("Scratch", f"{_amount(report.scratch_bytes)}, which kernels fill for themselves")
        lines += _allocations(report.scratch)
    if report.folding:
        declined = [(x.op, _short(x.shape), x.declined, str(x.location)) for x in report.folding if x.declined]
        folded = counted(len(report.folding) - len(declined), "op")
        lines += heading("Folding", f"{folded} computed at compile time, {len(declined):,} declined")
        lines += _table(declined)
    if report.fusions:
        members = counted(sum(len(fusion.ops) for fusion in report.fusions), "op")
        lines += heading("Fusions", f"{len(report.fusions):,}, of {members} in all")
        lines += _table([_fusion_row(x) for x in sorted(report.fusions, key=lambda x: -x.shape.nbytes)])
    if report.live_at_peak:
        lines += heading("Peak memory", f"{_amount(report.peak_bytes)}, beside arguments and constants")
        lines += _allocations(report.live_at_peak)
    for remark in report._remarks:
        lines += [[], [(remark, "yellow")]]
    return lines
