"""What `mm.diagnose` found, as data and as text."""

from __future__ import annotations

import linecache
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes

from ....ir.module import Module
from ....ir.support.errors import Location, printable
from ....ir.types.dtypes import BY_NAME
from ....ir.types.shape import Shape
from ..rendering.page import (
    Cell,
    Heading,
    Line,
    Markup,
    Paragraph,
    Preformatted,
    Spans,
    Table,
    as_line,
    place,
    unlisted,
)
from ..rendering.text import Printable, as_data, counted, percent

_IN_FULL = 3  # findings
_FEW = 6  # operands, ops or parts of a line
_BAR = 16  # characters for a type's whole range


@dataclass(frozen=True)
class DiagnosedResult:
    path: str  # in the pytree of results
    shape: Shape
    ok: bool
    error: float  # the worst, as a share of the largest magnitude in f64. Infinite for a NaN or an unmeant infinity.
    nans: int
    infinities: int


@dataclass(frozen=True)
class Finding(Printable):
    """An op that harms a result, and one element that shows how."""

    kind: str  # "overflow", "underflow", "cancellation", "absorption", "rounding" or "nan"
    op: str
    shape: Shape
    location: Location
    within: tuple[str, ...]  # the loops and branches around it, outermost first
    index: tuple[int, ...]
    operands: tuple[Any, ...]  # at that element; or their largest magnitudes, if the op is not elementwise
    value: Any
    exact: Any  # in f64
    share: float  # of the op's elements that it happens to
    detail: str
    error: float  # in the results, when nothing else goes wrong

    def _blocks(self) -> list[Markup]:
        return _finding_blocks(self)


@dataclass(frozen=True)
class KeptOps:
    """Some ops of one layer, on one line of a library."""

    location: Location
    ops: tuple[str, ...]


@dataclass(frozen=True)
class KeptLine:
    """A line of a fix."""

    location: Location
    parts: tuple[KeptOps, ...]  # if only these need the wider type


@dataclass(frozen=True)
class PrecisionFix(Printable):
    dtype: str  # "f32", or "f64" where that is not enough
    lines: tuple[KeptLine, ...]
    error: float  # what a run of `module` leaves
    _module: Module = field(repr=False)

    @property
    def locations(self) -> tuple[Location, ...]:
        return tuple(line.location for line in self.lines)

    @property
    def module(self) -> Module:
        """The program with those lines widened. It takes and gives the same types."""
        return self._module

    def _blocks(self) -> list[Markup]:
        return _fix_blocks(self, "leaves an error of")


@dataclass(frozen=True)
class Range:
    """The nonzero magnitudes that one line's results of one type have in f64."""

    location: Location
    dtype: str
    smallest: float
    largest: float
    subnormal: float  # the share of them that lie under the type's smallest normal number

    @property
    def used(self) -> float:
        """The largest magnitude, as a share of the type's."""
        return self.largest / float(ml_dtypes.finfo(BY_NAME[self.dtype]).max)

    @property
    def scale_exponent(self) -> int:
        """The greatest n for which the values times 2 ** n stay within half of the type's largest number."""
        limit = float(ml_dtypes.finfo(BY_NAME[self.dtype]).max)
        return math.floor(math.log2(limit) - math.log2(self.largest)) - 1


def room_of(line: Range) -> float:
    """The powers of two between the largest magnitude and the nearer end of the normal numbers."""
    tiny = float(ml_dtypes.finfo(BY_NAME[line.dtype]).smallest_normal)
    return min(line.scale_exponent, math.log2(line.largest) - math.log2(tiny))


@dataclass(frozen=True, repr=False)
class Diagnosis(Printable):
    """What `diagnose` found. Print it."""

    ok: bool
    tolerance: float
    results: tuple[DiagnosedResult, ...]
    findings: tuple[Finding, ...]  # worst first
    fix: PrecisionFix | None
    ranges: tuple[Range, ...]  # those nearest to an end of their type first
    remarks: tuple[str, ...]

    @property
    def error(self) -> float:
        """That of the worst result."""
        return max((result.error for result in self.results), default=0.0)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report but the fix's module, ready for `json.dumps`."""
        data = {"error": as_data(self.error), **as_data(self)}
        for entry, line in zip(data["ranges"], self.ranges):
            entry.update(used=as_data(line.used), scale_exponent=line.scale_exponent)
        if self.fix:
            data["fix"]["locations"] = as_data(self.fix.locations)
        return data

    def __repr__(self) -> str:
        return f"<Diagnosis: {_verdict(self)}>"

    def _blocks(self) -> list[Markup]:
        blocks: list[Markup] = [Heading("Diagnosis", _verdict(self), "green" if self.ok else "red")]
        blocks += [Paragraph(remark, "yellow") for remark in self.remarks]
        if self.fix:
            blocks += _fix_blocks(self.fix, f"takes the error from {_worst_text(self)} to")
        for finding in self.findings[:_IN_FULL]:
            blocks += _finding_blocks(finding)
        blocks += _lesser_blocks(self.findings[_IN_FULL:])
        return [*blocks, *_result_blocks(self.results), *_range_blocks(self.ranges)]


def _verdict(report: Diagnosis) -> str:
    limit = percent(report.tolerance)
    wrong = [result for result in report.results if not result.ok]
    if report.ok and math.isinf(report.tolerance):
        return "sound: no result is lost to a NaN or an infinity"
    if report.ok:
        return f"sound: the worst result is {percent(report.error)} from f64, within {limit}"
    if not report.results:
        return "the program raises an error"
    if any(result.nans and math.isinf(result.error) for result in wrong):
        return "a result holds NaN"
    if any(result.infinities and math.isinf(result.error) for result in wrong):
        return "a result holds an infinity"
    if not wrong:
        return "a loop does not end"
    return f"a result is {percent(report.error)} from f64, where {limit} is allowed"


def _worst_text(report: Diagnosis) -> str:
    return "NaN" if any(result.nans and not result.ok for result in report.results) else percent(report.error)


def _fix_blocks(fix: PrecisionFix, change: str) -> list[Markup]:
    summary = f"keep {counted(len(fix.lines), 'line')} in {fix.dtype}, which {change} {percent(fix.error)}"
    lines: list[Line] = []
    for line in fix.lines:
        lines.append([("  ", ""), place(line.location)[0], (f"  {_source(line.location)}".rstrip(), "")])
        lines += [[(f"    only {_some(part.ops)}", ""), *place(part.location)[1:]] for part in line.parts[:_FEW]]
        lines += [[("  ", ""), *more] for more in unlisted(len(line.parts), _FEW)]
    return [Heading("Fix", summary, "green"), Preformatted(lines)]


def _finding_blocks(finding: Finding) -> list[Markup]:
    element = f"{list(finding.index)}" if finding.index else ""
    if element and finding.kind != "rounding":
        element += f", like {percent(finding.share)} of all"
    fields: list[tuple[str, Cell]] = [
        ("at", finding.location),
        ("line", _source(finding.location)),
        *(("inside", where) for where in finding.within),
        ("why", finding.detail),
        ("element", element),
        ("operands", _some([f"{x:.5g}" for x in finding.operands])),
        ("gives", "" if finding.value is None else f"{finding.value:.5g}, where f64 gives {finding.exact:.5g}"),
        ("effect", _effect(finding)),
    ]
    title = "NaN" if finding.kind == "nan" else finding.kind.capitalize()
    lines = [[(f"  {label:10}", "dim"), *as_line(cell)] for label, cell in fields if cell]
    return [Heading(title, f"{finding.op} {finding.shape}"), Preformatted(lines)]


def _effect(finding: Finding) -> str:
    return (
        "a result is lost" if math.isinf(finding.error) else f"alone, it leaves a result {percent(finding.error)} off"
    )


def _lesser_blocks(findings: Sequence[Finding]) -> list[Markup]:
    rows = [(percent(x.error), x.kind, x.op, x.location) for x in findings]
    return [Heading("Further findings"), Table(("error", "kind", "op", "place"), rows)] if rows else []


def _result_blocks(results: Sequence[DiagnosedResult]) -> list[Markup]:
    wrong = sorted((result for result in results if not result.ok), key=lambda result: -result.error)
    if len(results) < 2 or not wrong:
        return []
    rows = [(f"{x.nans:,} NaN" if x.nans else percent(x.error), f"{x.path} {x.shape}") for x in wrong]
    return [Heading("Wrong results", f"{len(wrong):,} of {len(results):,}"), Table(("error", "result"), rows)]


def _range_blocks(ranges: Sequence[Range]) -> list[Markup]:
    if not ranges:
        return []
    columns = ("type", "its normal range", "smallest", "largest", "subnormal", "to fill it", "line")
    rows = [
        (
            x.dtype,
            _bar(x),
            f"{x.smallest:.3g}",
            f"{x.largest:.3g}",
            percent(x.subnormal),
            f"* 2**{x.scale_exponent}",
            x.location,
        )
        for x in ranges
    ]
    # The plot has one type's ends, so it shows the lines of the type that is hardest pressed.
    alike = [x for x in ranges if x.dtype == ranges[0].dtype]
    info = ml_dtypes.finfo(BY_NAME[ranges[0].dtype])
    spans = [
        (place(x.location)[0][0], math.log2(x.smallest), math.log2(x.largest), "red" * (x.used > 1)) for x in alike
    ]
    ends = [(math.log2(float(end)), f"{float(end):.3g}") for end in (info.smallest_normal, info.max)]
    return [
        Heading("Ranges", "each line's magnitudes in f64"),
        Spans(spans, ends),
        Table(columns, rows, is_headed=True),
    ]


def _bar(line: Range) -> str:
    """`[..###...........]`, with `<` or `>` for a bracket that the values pass."""
    info = ml_dtypes.finfo(BY_NAME[line.dtype])
    bottom, top = math.log2(float(info.smallest_normal)), math.log2(float(info.max))
    low, high = (_BAR * (math.log2(x) - bottom) / (top - bottom) for x in (line.smallest, line.largest))
    cells = "".join("#" if low < at + 1 and high >= at else "." for at in range(_BAR))
    return f"{'<' if low < 0 else '['}{cells}{'>' if high > _BAR else ']'}"


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _FEW} more" if len(names) > _FEW else ""
    return printable(", ".join(names[:_FEW])) + rest


def _source(location: Location) -> str:
    """A module's text may name any file, so only Python's are quoted."""
    is_python = location.file.endswith(".py") or location.file in linecache.cache
    return printable(linecache.getline(location.file, location.line).strip()[:100]) if is_python else ""
