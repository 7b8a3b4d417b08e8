"""What reports share: lines of styled text, and their fields as plain data."""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import Any

import numpy as np

from ....ir.support.errors import Location
from ....ir.types.layout import Layout
from ....ir.types.shape import Shape
from .html import as_html
from .page import Markup, as_lines


class Printable(abc.ABC):
    """Shows as plain text, through `rich` in colour, and in a notebook as HTML."""

    @abc.abstractmethod
    def _blocks(self) -> list[Markup]: ...

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def __str__(self) -> str:
        return "\n".join("".join(text for text, _ in line) for line in as_lines(self._blocks()))

    def __rich__(self) -> Any:
        from rich.text import Text

        return Text("\n").join(Text.assemble(*line) for line in as_lines(self._blocks()))


def as_data(value: Any) -> Any:
    """Lists, dicts, strings and numbers. Private fields are left out."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Location):
        return _location_data(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)  # JSON has no "nan" or "inf", and `float` reads them back
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items()}
    if isinstance(value, Layout):
        return list(value.minor_to_major)
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return {name: as_data(getattr(value, name)) for name in names if not name.startswith("_")}
    if isinstance(value, list | tuple | complex):
        return list(map(as_data, (value.real, value.imag) if isinstance(value, complex) else value))
    return str(value) if isinstance(value, Shape) else value


def _location_data(location: Location) -> dict[str, Any]:
    library = location.library and {"file": location.library.file, "line": location.library.line}
    known = {"layer": location.layer, "is_backward": location.is_backward, "library": library}
    return {"file": location.file, "line": location.line} | {name: value for name, value in known.items() if value}


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def _in_thousands(amount: float, *units: str) -> str:
    """Three digits of the first unit that needs no more. Each unit is a thousand of the one before."""
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:,.1f} {units[-1]}"


def flops_text(count: float) -> str:
    return _in_thousands(count, "FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP")


def size_text(nbytes: int) -> str:
    return _in_thousands(nbytes, "bytes", "kB", "MB", "GB", "TB")


def percent(share: float) -> str:
    """Two or three digits: 0.0042%, 3.1%, 1,250%."""
    value = 100 * share
    if value == float("inf"):
        return "infinity"
    return f"{value:.2g}%" if value < 10 or value >= 1e6 else f"{value:,.0f}%"
