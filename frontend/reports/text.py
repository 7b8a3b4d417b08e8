"""What reports share: lines of styled text, and their fields as plain data."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import numpy as np

from ...ir.support.errors import Location
from ...ir.types.layout import Layout
from ...ir.types.shape import Shape

Line = list[tuple[str, str]]  # pieces of text, each with its style


class Printable(abc.ABC):
    """Shows as plain text, and through `rich` in colour."""

    @abc.abstractmethod
    def _lines(self) -> list[Line]: ...

    def __str__(self) -> str:
        return "\n".join("".join(text for text, _ in line) for line in self._lines())

    def __rich__(self) -> Any:
        from rich.text import Text

        return Text("\n").join(Text.assemble(*line) for line in self._lines())


def as_data(value: Any) -> Any:
    """Lists, dicts, strings and numbers. Private fields are left out."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Location):
        return {"file": value.file, "line": value.line}
    if isinstance(value, Layout):
        return list(value.minor_to_major)
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return {name: as_data(getattr(value, name)) for name in names if not name.startswith("_")}
    if isinstance(value, tuple | complex):
        return list(map(as_data, value if isinstance(value, tuple) else (value.real, value.imag)))
    return str(value) if isinstance(value, Shape) else value


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def size_text(nbytes: int) -> str:
    size = float(nbytes)
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def heading(title: str, summary: str, style: str = "") -> list[Line]:
    return [[], [(f"{title}: ", "bold"), (summary, style)]]
