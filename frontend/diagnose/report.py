"""What `mm.diagnose` found, as data and as text."""

from __future__ import annotations

import linecache
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes

from ...ir.module import Module
from ...ir.support.errors import Location, printable
from ...ir.types.dtypes import BY_NAME
from ...ir.types.shape import Shape
from ..reports.text import Line, Printable, as_data, counted, heading, percent

_LISTED = 6  # findings, results and ranges that the text shows; `to_dict` has them all
_BAR = 16  # characters for a type's whole range


@dataclass(frozen=True)
class Result:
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
    layer: str
    within: tuple[str, ...]  # the loops and branches around it, outermost first
    index: tuple[int, ...]
    operands: tuple[Any, ...]  # at that element; or their largest magnitudes, if the op is not elementwise
    value: Any
    exact: Any  # in f64
    share: float  # of the op's elements that it happens to
    detail: str
    error: float  # in the results, when nothing else goes wrong

    def _lines(self) -> list[Line]:
        return _finding_lines(self)[1:]


@dataclass(frozen=True)
class Kept:
    """A line of a fix."""

    location: Location
    is_whole: bool  # or else only these ops in these layers need the wider type
    layers: tuple[str, ...]
    ops: tuple[str, ...]


@dataclass(frozen=True)
class Fix(Printable):
    dtype: str  # "f32", or "f64" where that is not enough
    lines: tuple[Kept, ...]
    error: float  # what a run of `module` leaves
    _module: Module = field(repr=False)

    @property
    def locations(self) -> tuple[Location, ...]:
        return tuple(line.location for line in self.lines)

    @property
    def module(self) -> Module:
        """The program with those lines widened. It takes and gives the same types."""
        return self._module

    def _lines(self) -> list[Line]:
        return _fix_lines(self, "leaves an error of")[1:]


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
class Report(Printable):
    """What `diagnose` found. Print it."""

    ok: bool
    tolerance: float
    results: tuple[Result, ...]
    findings: tuple[Finding, ...]  # worst first
    fix: Fix | None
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
        data = {"error": self.error, **as_data(self)}
        for entry, line in zip(data["ranges"], self.ranges):
            entry.update(used=line.used, scale_exponent=line.scale_exponent)
        if self.fix:
            data["fix"]["locations"] = as_data(self.fix.locations)
        return data

    def __repr__(self) -> str:
        return f"<Report: {_verdict(self)}>"

    def _lines(self) -> list[Line]:
        lines = heading("Diagnosis", _verdict(self), "green" if self.ok else "red")[1:]
        lines += [[(f"  {printable(remark)}", "yellow")] for remark in self.remarks]
        if self.fix:
            lines += _fix_lines(self.fix, f"takes the error from {_worst_text(self)} to")
        for finding in self.findings[:_LISTED]:
            lines += _finding_lines(finding)
        lines += _more(self.findings, "finding")
        return [*lines, *_result_lines(self.results), *_range_lines(self.ranges)]


def _verdict(report: Report) -> str:
    limit = percent(report.tolerance)
    if report.ok:
        return f"sound: the worst result is {percent(report.error)} from f64, within {limit}"
    if any(result.nans for result in report.results):
        return "a result holds NaN"
    if math.isinf(report.error) and any(result.infinities for result in report.results):
        return "a result holds an infinity"
    if report.error <= report.tolerance:
        return "a loop does not end"
    return f"a result is {percent(report.error)} from f64, where {limit} is allowed"


def _worst_text(report: Report) -> str:
    return "NaN" if any(result.nans for result in report.results) else percent(report.error)


def _fix_lines(fix: Fix, change: str) -> list[Line]:
    summary = f"keep {counted(len(fix.lines), 'line')} in {fix.dtype}, which {change} {percent(fix.error)}"
    lines = heading("Fix", summary, "green")
    for line in fix.lines:
        lines.append([(f"  {line.location}", "cyan"), (f"  {_source(line.location)}".rstrip(), "")])
        if not line.is_whole or not line.location.file:
            layers = f" in {_some(line.layers)}" if line.layers else ""
            lines.append([(f"    only {_some(line.ops)}{layers}", "dim")])
    return lines


def _finding_lines(finding: Finding) -> list[Line]:
    lines = heading("NaN" if finding.kind == "nan" else finding.kind.capitalize(), "")
    lines[-1] += [(f"{printable(finding.op)} {finding.shape}, at ", ""), (str(finding.location), "cyan")]
    element = f"{list(finding.index)}" if finding.index else ""
    if element and finding.kind != "rounding":
        element += f", among {percent(finding.share)} of all"
    effect = f"alone, it leaves a result {percent(finding.error)} off"
    fields = [
        ("line", _source(finding.location)),
        ("layer", finding.layer),
        *(("inside", place) for place in finding.within),
        ("why", finding.detail),
        ("element", element),
        ("operands", _some([f"{x:.5g}" for x in finding.operands])),
        ("gives", "" if finding.value is None else f"{finding.value:.5g}, where f64 gives {finding.exact:.5g}"),
        ("effect", "a result is lost" if math.isinf(finding.error) else effect),
    ]
    return lines + [[(f"  {label:10}", "dim"), (printable(text), "")] for label, text in fields if text]


def _result_lines(results: Sequence[Result]) -> Iterator[Line]:
    if len(results) < 2:
        return
    yield from heading("Results", f"{sum(result.ok for result in results):,} of {len(results):,} within the tolerance")
    for result in sorted(results, key=lambda result: -result.error)[:_LISTED]:
        error = f"{result.nans:,} NaN" if result.nans else percent(result.error)
        yield [(f"  {error:>10}", "" if result.ok else "red"), (f"  {printable(result.path)} {result.shape}", "")]
    yield from _more(results, "result")


def _range_lines(ranges: Sequence[Range]) -> Iterator[Line]:
    if not ranges:
        return
    yield from heading("Ranges", "the magnitudes in f64, between each type's smallest and largest normal numbers")
    yield [(f"  {'':{_BAR + 12}}{'smallest':>9}{'largest':>10}{'subnormal':>11}{'scale by':>10}", "dim")]
    for line in ranges[:_LISTED]:
        numbers = (
            f"{line.smallest:9.3g}{line.largest:10.3g}{percent(line.subnormal):>11}{f'2^{line.scale_exponent}':>10}"
        )
        yield [(f"  {line.dtype:9}{_bar(line)} {numbers}", ""), (f"  {line.location}", "cyan")]
    yield from _more(ranges, "line")


def _bar(line: Range) -> str:
    """`[..###...........]`, with `<` or `>` for a bracket that the values pass."""
    info = ml_dtypes.finfo(BY_NAME[line.dtype])
    bottom, top = math.log2(float(info.smallest_normal)), math.log2(float(info.max))
    low, high = (_BAR * (math.log2(x) - bottom) / (top - bottom) for x in (line.smallest, line.largest))
    cells = "".join("#" if low < at + 1 and high >= at else "." for at in range(_BAR))
    return f"{'<' if low < 0 else '['}{cells}{'>' if high > _BAR else ']'}"


def _more(items: Sequence[Any], noun: str) -> list[Line]:
    return [[(f"  and {counted(len(items) - _LISTED, f'more {noun}')}", "dim")]] if len(items) > _LISTED else []


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return printable(", ".join(names[:_LISTED])) + rest


def _source(location: Location) -> str:
    """A module's text may name any file, so only Python's are quoted."""
    is_python = location.file.endswith(".py") or location.file in linecache.cache
    return printable(linecache.getline(location.file, location.line).strip()[:100]) if is_python else ""
