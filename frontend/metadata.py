"""Op metadata that the user sets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..ir import trace
from ..ir.errors import BadType, BadValue


@contextlib.contextmanager
def metadata(
    *, op_type: str | None = None, op_name: str | None = None, file: str | None = None, line: int | None = None
) -> Iterator[None]:
    """Give these fields of `.location` to the ops that are traced inside. An inner block overrides an outer one."""
    texts = {"op_type": op_type, "op_name": op_name, "file": file}
    for name, text in texts.items():
        if not isinstance(text, str | None):
            raise BadType(f"the metadata {name} is text, not {text!r}")
    if line is not None and not (type(line) is int and 0 <= line < 2**31):
        raise BadValue(f"the metadata line is a line number, not {line!r}")
    fields: dict[str, Any] = {name: value for name, value in {**texts, "line": line}.items() if value is not None}
    token = trace.metadata.set({**(trace.metadata.get() or {}), **fields})
    try:
        yield
    finally:
        trace.metadata.reset(token)
