"""The parts that a report is described in, once. Each shows as lines of text here, and as HTML in `html`."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ....ir.support.errors import Location, printable
from ....ir.support.frames import path_in_library
from ....ir.syntax.attributes import TextLocation

# Pieces of text, each with its style: any of bold, dim, red, yellow, green and cyan.
Line = list[tuple[str, str]]
Cell = str | Location | Line  # a location shows as its line and its layer

LISTED = 12  # rows of a table that the text shows; `to_dict` has them all
_NAME_SHOWN = 80  # characters, from the end of a path of scopes
_NUMBER = re.compile(r"[-+]?(?:[\d,.]+(?:e[-+]?\d+)?|inf|nan) ?(?:%|x|bytes|[kMGT]?(?:B|FLOP)(?:/s)?|[mµun]?s)?")


@dataclass(frozen=True)
class Heading:
    title: str
    summary: Cell = ""
    style: str = ""

    @property
    def line(self) -> Line:
        return as_line(f"{self.title}: " if self.summary else self.title, "bold") + as_line(self.summary, self.style)


@dataclass(frozen=True)
class Paragraph:
    text: Cell
    style: str = ""


@dataclass(frozen=True)
class Preformatted:
    """Lines whose indents and columns matter."""

    lines: Sequence[Line]


@dataclass(frozen=True)
class Table:
    """The text has no header, unless it `is_headed`. A long table is cut, so put the weightiest rows first."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    bars: Sequence[float] = ()  # in HTML, a bar for each row, in proportion to these
    is_headed: bool = False
    listed: int = LISTED
    notes: Sequence[Sequence[Line]] = ()  # lines beneath each row
    sentence: Sequence[str] = ()  # the words before each cell, if the text is to number the rows and not align them


@dataclass(frozen=True)
class Curve:
    """A plot of values in their order, with the peak marked. Plots show only in HTML."""

    values: Sequence[float]
    x_label: str
    peak_label: str


@dataclass(frozen=True)
class Spans:
    """A plot of ranges on one axis. A row is (label, low, high, style), and a mark is (place, label)."""

    rows: Sequence[tuple[str, float, float, str]]
    marks: Sequence[tuple[float, str]] = ()


Markup = Heading | Paragraph | Preformatted | Table | Curve | Spans


def place(location: Location) -> Line:
    """`model.py:12:8 in Block_1/Dense_0, backward`. With no layer, a library's line says what the op is for."""
    line = [(str(location._replace(file=file_name(location.file))), "cyan")]
    if isinstance(location, TextLocation) and location.op_name:  # with no source line, its name is the best lead
        return [*line, (f" ({printable(location.op_name[-_NAME_SHOWN:])})", "")]
    if location.layer:
        line.append((f" in {printable(location.layer)}", ""))
    if location.is_backward:
        line.append((", backward", ""))
    if not location.layer and (library := location.library):
        line.append((f" ({printable(path_in_library(library.file))}:{library.line})", "dim"))
    return line


def file_name(file: str) -> str:
    """A notebook's cell runs as a file with a made-up name, and is known to its user as `In[3]`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    cell = shell.compile.format_code_name(file) if shell and hasattr(shell.compile, "format_code_name") else None
    return cell[1] if cell else file


def as_line(cell: Cell, style: str = "") -> Line:
    if isinstance(cell, Location):
        return place(cell)
    pieces = [(cell, style)] if isinstance(cell, str) else cell
    return [(printable(text), its_style) for text, its_style in pieces]


def unlisted(count: int, listed: int = LISTED) -> list[Line]:
    return [[(f"  and {count - listed:,} more", "dim")]] if count > listed else []


def as_lines(blocks: Sequence[Markup]) -> list[Line]:
    lines: list[Line] = []
    for block in blocks:
        match block:
            case Heading():
                lines += [[]] if lines else []
                lines.append(block.line)
            case Paragraph(text, style):
                lines.append(as_line(text, style))
            case Preformatted():
                lines += map(as_line, block.lines)
            case Table():
                lines += _table_lines(block)
    return lines


def _table_lines(table: Table) -> list[Line]:
    rows = [[as_line(cell) for cell in row] for row in table.rows[: table.listed]]
    header = [[as_line(name, "dim") for name in table.columns]] if table.is_headed and rows else []
    shown = _numbered(rows, table.sentence) if table.sentence else _aligned(header, rows)
    lines = shown[: len(header)]
    for line, notes in zip(shown[len(header) :], table.notes or itertools.repeat(())):
        lines += [line, *([("     ", ""), *as_line(note)] for note in notes)]
    return lines + unlisted(len(table.rows), table.listed)


def _numbered(rows: Sequence[Sequence[Line]], sentence: Sequence[str]) -> list[Line]:
    lines = []
    for number, row in enumerate(rows, 1):
        line = [(f"  {number}. ", "")]
        for words, cell in zip(sentence, row):
            line += [(words, ""), *cell]
        lines.append(line)
    return lines


def _aligned(header: Sequence[Sequence[Line]], rows: Sequence[Sequence[Line]]) -> list[Line]:
    widths = [max(map(width_of, column)) for column in zip(*header, *rows)]
    to_the_right = [are_numbers(column) for column in zip(*rows)]
    lines = []
    for row in (*header, *rows):
        line = []
        for cell, width, is_right in zip(row, widths, to_the_right):
            gap = (" " * (width - width_of(cell)), "")
            line += [("  ", ""), gap, *cell] if is_right else [("  ", ""), *cell, gap]
        while line and not line[-1][0].strip():
            line.pop()
        lines.append(line)
    return lines


def are_numbers(column: Sequence[Line]) -> bool:
    texts = ("".join(text for text, _ in cell).strip() for cell in column)
    return all(_NUMBER.fullmatch(text) for text in texts if text)


def width_of(line: Line) -> int:
    return sum(len(text) for text, _ in line)
