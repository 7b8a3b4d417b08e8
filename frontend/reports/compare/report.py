"""What `mm.compare` found, as data and as text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ....ir.support.errors import Location, printable
from ....ir.types.shape import Shape
from ..accuracy.measure import DEFAULT_TOLERANCE
from ..rendering.page import Cell, Heading, Line, Markup, Paragraph, Table, place
from ..rendering.text import Printable, as_data, counted, percent

_LISTED = 8  # results that the text shows; `to_dict` has them all


@dataclass(frozen=True)
class SideRow:
    """One way to run the program, on one result. The errors are ULPs from the f64 result, or None if there is none."""

    name: str
    shape: Shape
    ok: bool  # whether it agrees with minormajor
    differing: int  # elements whose bits are not minormajor's
    median_ulps: float | None = None
    worst_ulps: float | None = None
    scaled_ulps: float | None = None  # the worst error, in ULPs of the result's largest magnitude


@dataclass(frozen=True)
class ComparedResult:
    path: str  # in the pytree of results
    shape: Shape
    rows: tuple[SideRow, ...]  # minormajor, eager JAX and jax.jit
    nans: int = 0  # in ours
    error: float | None = None  # our worst, as a share of the largest magnitude in f64

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)


@dataclass(frozen=True)
class Divergence(Printable):
    """The first op whose result differs, at one element."""

    op: str
    shape: Shape
    location: Location
    within: tuple[str, ...]  # the loops and branches around it, outermost first
    index: tuple[int, ...]
    operands: tuple[Any, ...]  # numbers at that element; or their shapes, if the op is not elementwise
    ours: Any
    theirs: Any
    against: str  # what gave `theirs`
    cause: str | None  # None if no experiment showed one
    evidence: str

    def _blocks(self) -> list[Markup]:
        return _divergence_blocks(self)


@dataclass(frozen=True, repr=False)
class Comparison(Printable):
    """What `compare` found. Print it."""

    results: tuple[ComparedResult, ...]
    first_divergence: Divergence | None
    ulps: int | None
    _unchecked: tuple[str, ...] = ()  # users' ops whose kernel ran on every side

    @property
    def ok(self) -> bool:
        """Whether every result agrees with both eager JAX's and `jax.jit`'s."""
        return all(result.ok for result in self.results)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, ready for `json.dumps`."""
        return {"ok": self.ok, **as_data(self)}

    def __repr__(self) -> str:
        return f"<Comparison: {'; '.join(filter(None, [_verdict(self, self._unchecked), _trouble(self)]))}>"

    def _blocks(self) -> list[Markup]:
        return _report_blocks(self, self._unchecked)


def _verdict(report: Comparison, unchecked: tuple[str, ...]) -> str:
    names = sorted({row.name for result in report.results for row in result.rows if not row.ok})
    limit = "the default tolerance" if report.ulps is None else counted(report.ulps, "ULP")
    if names:
        return f"differs from {' and '.join(names)}" + (f", by more than {limit}" if report.ulps != 0 else "")
    closeness = "bit for bit" if report.ulps == 0 else f"within {limit}"
    but = f", but for {counted(len(unchecked), 'op')} that it could not check" if unchecked else ""
    return f"agrees with eager JAX and jax.jit, {closeness}{but}"


def _trouble(report: Comparison) -> str:
    """To agree with JAX is not to be right: it may be wrong in the same way."""
    worst = min(report.results, key=_badness, default=None)
    if worst is None or not (worst.nans or (worst.error or 0) > DEFAULT_TOLERANCE):
        return ""
    name = f"the result {printable(worst.path)}".strip()
    if worst.nans:
        return f"{name} holds {counted(worst.nans, 'NaN')}"
    return f"{name} is {'infinitely far' if worst.error == math.inf else percent(worst.error or 0)} from f64"


def _badness(result: ComparedResult) -> tuple[bool, float]:
    return not result.nans, -(result.error or 0)


def _report_blocks(report: Comparison, unchecked: tuple[str, ...]) -> list[Markup]:
    blocks: list[Markup] = [Heading("Comparison", _verdict(report, unchecked), "green" if report.ok else "red")]
    if trouble := _trouble(report):
        advice = f"{trouble}. mm.diagnose, on the same arguments, tells why"
        blocks.append(Paragraph([("Warning: ", "bold"), (advice, "yellow")]))
    if unchecked:
        names = printable(", ".join(unchecked))
        advice = f"JAX ran the same kernel as we did for {names}. Give it an `expand` to compare with"
        blocks.append(Paragraph([("Not checked: ", "bold"), (advice, "yellow")]))
    for result in sorted(report.results, key=lambda result: (result.ok, _badness(result)))[:_LISTED]:
        blocks += [Heading(f"Result {result.path}".strip(), str(result.shape)), _table(result)]
    if len(report.results) > _LISTED:
        blocks += [Paragraph(""), Paragraph(f"and {counted(len(report.results) - _LISTED, 'more result')}", "dim")]
    if any(result.rows[0].worst_ulps for result in report.results):
        legend = "  (median and worst are in each element's own ULPs; scaled, in those of the largest)"
        blocks.append(Paragraph(legend, "dim"))
    return blocks + (_divergence_blocks(report.first_divergence) if report.first_divergence else [])


def _table(result: ComparedResult) -> Table:
    def remark(row: SideRow) -> Line:
        return [] if row is result.rows[0] else [(_agreement(row, result.shape), "green" if row.ok else "bold red")]

    if result.rows[0].worst_ulps is None:
        return Table((), [(row.name, remark(row)) for row in result.rows[1:]])
    rows = [(x.name, *map(_ulps, (x.median_ulps, x.worst_ulps, x.scaled_ulps)), remark(x)) for x in result.rows]
    return Table(("ULPs from f64", "median", "worst", "scaled", "against minormajor"), rows, is_headed=True)


def _ulps(error: float | None) -> str:
    if error is None:
        return ""
    return f"{error:.2f}" if error < 100 else f"{error:,.0f}" if error < 1e5 else f"{error:.1e}"


def _agreement(row: SideRow, shape: Shape) -> str:
    if row.shape != shape:
        return f"it gives {row.shape}"
    if not row.differing:
        return "the same bits"
    count = f"{row.differing:,} of {shape.size:,} {'differs' if row.differing == 1 else 'differ'}"
    return f"{count}, within tolerance" if row.ok else count


def _divergence_blocks(first: Divergence) -> list[Markup]:
    fields = [
        *(("inside", where) for where in first.within),
        ("element", str(list(first.index)) if first.index else ""),
        ("operands", ", ".join(map(str, first.operands[:6])) + (", ..." if len(first.operands) > 6 else "")),
        ("minormajor", str(first.ours)),
        (first.against, str(first.theirs)),
    ]
    rows: list[tuple[Line, Cell]] = [([(f"{label:11}", "dim")], text) for label, text in fields if text]
    rows.append(([("cause", "dim")], [(first.cause or "not shown", "bold yellow"), (f": {first.evidence}", "")]))
    where = [(f"{first.op} {first.shape}, at ", ""), *place(first.location)]
    return [Heading("First divergence", where), Table((), rows, listed=len(rows))]
