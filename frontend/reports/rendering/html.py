"""A report as HTML, for notebooks. It is built as a tree, so that `ElementTree` alone does the escaping.

It has no script and no style sheet, which notebooks may strip. Text takes the page's colour, and the accents are
middle tones that read on white and on black.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from ....ir.support.errors import Location, printable
from .page import (
    LISTED,
    Cell,
    Curve,
    Heading,
    Line,
    Markup,
    Paragraph,
    Preformatted,
    Spans,
    Table,
    are_numbers,
    as_line,
    file_name,
    width_of,
)

_MAX_ROWS = 100  # those that the text does not list are folded away
_COLOURS = {"red": "#e0483e", "yellow": "#b8820a", "green": "#2a9648", "cyan": "#2b88cf"}
_STYLES = {"bold": "font-weight:600", "dim": "opacity:.65"} | {name: f"color:{x}" for name, x in _COLOURS.items()}
_TABLE = "border-collapse:collapse;margin:2px 0;table-layout:auto;font:inherit;color:inherit"
_CELL = "padding:2px 12px 2px 0;vertical-align:top;border-bottom:1px solid #8883;background:none"
_MONOSPACE = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12px"
_PLOT_WIDTH = 720  # pixels, as are the next
_CURVE_HEIGHT = 110
_ROW_HEIGHT = 18
_BAR_WIDTH = 60
_LABEL_WIDTH = 270
_LABEL_CHARACTERS = 42
_UNBROKEN = 30  # characters: a column of shorter cells keeps each on one line


def as_html(blocks: Sequence[Markup]) -> str:
    page = Element("div", style="font-size:13px;line-height:1.45;text-align:left;overflow-x:auto")
    for block in blocks:
        match block:
            case Heading():
                _write(SubElement(page, "div", style="margin:14px 0 4px;font-size:14px"), block.line)
            case Paragraph(text, style):
                _write(SubElement(page, "div", style="margin:4px 0"), as_line(text, style))
            case Preformatted(lines):
                box = SubElement(page, "div", style=f"{_MONOSPACE};white-space:pre-wrap;margin:4px 0")
                for line in lines:
                    _write(SubElement(box, "div"), line or " ")
            case Table() if block.rows:
                _table(page, block)
            case Curve() if len(block.values) > 1:
                _curve(page, block)
            case Spans() if block.rows:
                _spans(page, block)
    return tostring(page, encoding="unicode", short_empty_elements=False)


def _write(parent: Element, cell: Cell) -> None:
    line = as_line(cell)
    if isinstance(cell, Location) and cell.file:
        parent.set("title", _chain(cell))
        line[0] = printable(f"{os.path.basename(file_name(cell.file))}:{cell.line}"), "cyan"
    _write_line(parent, line)


def _write_line(parent: Element, line: Line) -> None:
    for text, style in line:
        css = ";".join(_STYLES[word] for word in style.split() if word in _STYLES)
        span = SubElement(parent, "span", {"style": css} if css else {})
        span.text = text
        if "$" in text or "\\" in text:  # or else Jupyter would typeset it as a formula
            span.set("class", "tex2jax_ignore mathjax_ignore")


def _chain(location: Location) -> str:
    """What shows under the pointer: the whole path, and the callers."""
    lines = [f"{file_name(frame.file)}:{frame.line} {frame.function}".strip() for frame in location.frames[:LISTED]]
    return "\n".join(map(printable, lines or [str(location)]))


def _table(page: Element, table: Table) -> None:
    count = len(table.rows)
    _rows(page, table, range(min(count, table.listed)))
    if count > table.listed:
        folded = SubElement(page, "details")
        SubElement(folded, "summary", style="opacity:.65;cursor:pointer").text = f"and {count - table.listed:,} more"
        _rows(folded, table, range(table.listed, min(count, _MAX_ROWS)))
        if count > _MAX_ROWS:
            _write(SubElement(folded, "div"), [(f"The last {count - _MAX_ROWS:,} are only in to_dict().", "dim")])


def _rows(parent: Element, table: Table, shown: range) -> None:
    looks = [f"{_CELL};{_alignment(column)}" for column in zip(*table.rows[:_MAX_ROWS])]
    longest = max(filter(math.isfinite, table.bars), default=0)
    grid = SubElement(parent, "table", style=_TABLE)
    header = SubElement(grid, "tr", style="background:none")
    if longest > 0 and table.columns:
        SubElement(header, "th", style=_CELL)
    for name, look in zip(table.columns, looks):
        _write(
            SubElement(header, "th", style=f"{look};font-weight:400;white-space:normal;vertical-align:bottom"),
            [(name, "dim")],
        )
    for number in shown:
        row = SubElement(grid, "tr", style="background:none")
        if longest > 0:
            share = max(table.bars[number], 0) / longest if table.bars[number] < longest else 1
            bar = f"width:{max(share * _BAR_WIDTH, 1):.0f}px;height:9px;margin-top:5px"
            SubElement(SubElement(row, "td", style=_CELL), "div", style=f"{bar};background:{_COLOURS['cyan']}")
        notes = table.notes[number] if table.notes else ()
        for cell, look in zip(table.rows[number], looks):
            _write(SubElement(row, "td", style=f"{look};border:0" if notes else look), cell)
        if notes:
            beneath = SubElement(grid, "tr", style="background:none")
            SubElement(beneath, "td", style=_CELL)
            box = SubElement(beneath, "td", style=f"{_CELL};text-align:left", colspan=str(len(row) - 1))
            for note in notes:
                _write(SubElement(box, "div"), note)


def _alignment(column: Sequence[Cell]) -> str:
    lines = list(map(as_line, column))
    if are_numbers(lines):
        return "text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums"
    return "text-align:left" + (";white-space:nowrap" if max(map(width_of, lines)) <= _UNBROKEN else ";min-width:15em")


def _canvas(page: Element, height: int) -> Element:
    look = f"display:block;width:100%;max-width:{_PLOT_WIDTH}px;margin:6px 0;font-size:11px"
    return SubElement(page, "svg", viewBox=f"0 0 {_PLOT_WIDTH} {height}", style=look, role="img")


def _shape(canvas: Element, tag: str, **attributes: float | str) -> Element:
    spelt = {name.replace("_", "-"): x if isinstance(x, str) else f"{x:.1f}" for name, x in attributes.items()}
    return SubElement(canvas, tag, spelt)


def _label(canvas: Element, text: str, x: float, y: float, anchor: str) -> None:
    _shape(canvas, "text", x=x, y=y, text_anchor=anchor, fill="currentColor").text = printable(text)


def _inward(x: float) -> str:
    """How to anchor a label at `x`, so that it stays on the canvas."""
    return ("start", "middle", "middle", "middle", "end")[min(int(5 * x / _PLOT_WIDTH), 4)]


def _curve(page: Element, curve: Curve) -> None:
    values = [x if math.isfinite(x) else 0 for x in curve.values]
    stride = math.ceil(len(values) / _PLOT_WIDTH)
    levels = [max(values[at : at + stride]) for at in range(0, len(values), stride)]
    peak = max(levels)
    if peak <= 0:
        return
    floor = _ROW_HEIGHT + _CURVE_HEIGHT
    width = _PLOT_WIDTH / len(levels)
    canvas = _canvas(page, floor + _ROW_HEIGHT)
    stairs = "".join(f"V{floor - x / peak * _CURVE_HEIGHT:.1f}H{at * width:.1f}" for at, x in enumerate(levels, 1))
    _shape(canvas, "path", d=f"M0 {floor}{stairs}V{floor}Z", fill=_COLOURS["cyan"], fill_opacity=0.5)
    at_peak = (levels.index(peak) + 0.5) * width
    _shape(canvas, "line", x1=at_peak, x2=at_peak, y1=_ROW_HEIGHT - 3, y2=floor, stroke=_COLOURS["red"])
    _label(canvas, curve.peak_label, at_peak, _ROW_HEIGHT - 7, _inward(at_peak))
    _label(canvas, curve.x_label, _PLOT_WIDTH / 2, floor + _ROW_HEIGHT - 4, "middle")


def _spans(page: Element, spans: Spans) -> None:
    rows = spans.rows[: 3 * LISTED]
    places = [*(x for row in rows for x in row[1:3]), *(x for x, _ in spans.marks)]
    low = min(filter(math.isfinite, places), default=0)
    extent = max(filter(math.isfinite, places), default=0) - low or 1

    def x_of(value: float) -> float:
        share = 0 if math.isnan(value) else min(max((value - low) / extent, 0), 1)
        return _LABEL_WIDTH + share * (_PLOT_WIDTH - _LABEL_WIDTH - 2)

    floor = _ROW_HEIGHT * len(rows)
    canvas = _canvas(page, floor + 2 * _ROW_HEIGHT)
    for number, (label, start, end, style) in enumerate(rows):
        top = number * _ROW_HEIGHT + 4
        cut = label if len(label) <= _LABEL_CHARACTERS else f"…{label[1 - _LABEL_CHARACTERS :]}"
        _label(canvas, cut, _LABEL_WIDTH - 8, top + 9, "end")
        colour = _COLOURS.get(style, _COLOURS["cyan"])
        _shape(canvas, "rect", x=x_of(start), y=top, width=max(x_of(end) - x_of(start), 2), height=10, fill=colour)
    for number, (value, label) in enumerate(sorted(spans.marks)):
        x = x_of(value)
        bottom = floor + number % 2 * 13  # neighbours' labels take turns in two rows
        _shape(canvas, "line", x1=x, x2=x, y1=0, y2=bottom + 3, stroke="currentColor", stroke_opacity=0.4)
        _label(canvas, label, x, bottom + 14, _inward(x))
