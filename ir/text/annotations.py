"""The small languages inside attributes: `{key=value ...}` records, source metadata, and custom calls' configs."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from ..support.errors import NOWHERE, BadValue, Location, location_in
from ..support.frames import StackFrame, traced_frames
from ..syntax.attributes import DOT_ALGORITHM, read_int
from ..syntax.literals import QUOTED, unquote
from .reader import InstrText, Reader, Token

_MAX_FRAMES = 100  # as many as JAX records
_ENTRY = re.compile(rf'([\w.-]++)\s*+=\s*+((?:{QUOTED}|[^\s,{{}}"]++|\{{[^{{}}]*+\}})++)|{QUOTED}|[\w.-]++')
_MLIR_ENTRY = re.compile(rf'([\w.]++)\s*+=\s*+((?:{QUOTED}|<[^<>]*+>|\[[^\[\]]*+\]|[^,"}}])++)|{QUOTED}|[\w.]++')
_OUR_ENTRY = re.compile(rf"(?<=[{{,])\s*+mm_\w++={QUOTED},?|{QUOTED}")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")


def why_unread(key: str, text: str) -> str | None:
    """For an attribute of a dot or a convolution that changes values in a way that ours do not."""
    if key == "algorithm" and not DOT_ALGORITHM.fullmatch(text):
        return f"the algorithm {text} is unknown"
    if key == "convolution_kind" and "dgrad" in text.lower():
        return "a convolution of the kind dgrad reads its kernel as only cuDNN does"
    return None


def read_record(word: Token | None) -> dict[str, str]:
    """The entries of `{a=1 b="x"}`, still as text."""
    return {key: value for key, value in _ENTRY.findall(word.text) if key} if word else {}


def one_line(text: str) -> str:
    """An attribute's value as it may be printed back."""
    return _UNPRINTABLE.sub(lambda char: f"\\{ord(char[0]):03o}", re.sub(r"\s*[\r\n]\s*", " ", text))


def annotations_in(attrs: Mapping[str, Token], keys: Collection[str]) -> dict[str, str]:
    """The attributes of these keys, less the frontend attributes that our own printer added."""
    found = {key: one_line(word.text) for key, word in attrs.items() if key in keys}
    if "mm_" in (record := found.get("frontend_attributes", "")):
        others = _OUR_ENTRY.sub(lambda entry: entry[0] if entry[0].startswith('"') else "", record)[1:-1].strip(", ")
        found["frontend_attributes"] = f"{{{others}}}"
        if not others:
            del found["frontend_attributes"]
    return found


class Sources:
    """Finds each instruction's source line: in its metadata, in the header's tables, or else in the text itself."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._known: dict[str, Location] = {}
        self._frames: dict[str, tuple[StackFrame, str]] = {}

    def of(self, statement: InstrText) -> Location:
        metadata = statement.attrs.pop("metadata", None)
        location = NOWHERE
        if metadata:
            if metadata.text not in self._known:
                with self._reader.blaming(metadata.at):
                    self._known[metadata.text] = self._read(read_record(metadata))
            location = self._known[metadata.text]
        if location.file or location.line or location.column:
            return location
        place = self._reader.location(statement.name.at)
        return place._replace(op_type=location.op_type, op_name=location.op_name) if metadata else place

    def _read(self, fields: Mapping[str, str]) -> Location:
        file, line, column = (fields.get(f"source_{key}") for key in ("file", "line", "column"))
        names = (unquote(fields.get(key, '""')) for key in ("op_type", "op_name"))
        frames = self._stack(fields.get("stack_frame_id", ""))
        if frames and (not file or unquote(file) == frames[0].file):
            return location_in(frames, *names)
        return Location(unquote(file or '""'), read_int(line or "0"), read_int(column or "0"), *names)

    def _stack(self, number: str) -> tuple[StackFrame, ...]:
        frames = []
        while len(frames) < _MAX_FRAMES and (entry := self._frame(number)):
            frames.append(entry[0])
            number = entry[1]
        return traced_frames(frames) or tuple(frames)

    def _frame(self, number: str) -> tuple[StackFrame, str] | None:
        """A row of StackFrames, and the number of its caller's."""
        if number not in self._frames:
            row = read_record(self._row("StackFrames", number))
            place = read_record(self._row("FileLocations", row.get("file_location_id")))
            if not (file := self._row("FileNames", place.get("file_name_id"))):
                return None
            function = self._row("FunctionNames", place.get("function_name_id"))
            line, column = (read_int(place.get(key, "0")) for key in ("line", "column"))
            frame = StackFrame(unquote(file.text), line, column, unquote(function.text) if function else "")
            caller = read_int(row.get("parent_frame_id", "0")) - self._no_caller
            self._frames[number] = frame, str(caller) if caller < read_int(number) else ""
        return self._frames[number]

    @functools.cached_property
    def _no_caller(self) -> int:
        """Some versions of XLA print each caller's number plus one. The first row has no caller, and so tells."""
        return read_int(read_record(self._row("StackFrames", "1")).get("parent_frame_id", "0"))

    def _row(self, table: str, number: str | None) -> Token | None:
        return self._reader.tables.get(table, {}).get(number or "")


def config_text(word: Token | None) -> str:
    """A `backend_config`, which may be bare or in quotes."""
    return "" if not word else (unquote(word.text) if word.text.startswith('"') else word.text).strip()


def is_json(config: str) -> bool:
    return bool(re.match(r'\{\s*["}]', config))


def read_config(config: str) -> dict[str, Any]:
    """A foreign call's attributes: JSON, or an MLIR dictionary such as `{uplo = 76 : ui8}`. Others are opaque."""
    if is_json(config):
        try:
            return json.loads(config)
        except (ValueError, RecursionError) as error:
            raise BadValue(f"the backend_config is not valid JSON: {error}") from None
    entries = _MLIR_ENTRY.findall(config) if config.startswith("{") else []
    return {key: _read_mlir_value(value.strip()) for key, value in entries if key}


def _read_mlir_value(text: str) -> Any:
    """A string, a number, a truth value or a flat list of them. Anything else stays text."""
    if re.fullmatch(QUOTED, text):
        return unquote(re.sub(r"\\(\\|[0-9A-F]{2})", lambda m: m[0] if m[1] == "\\" else rf"\x{m[1]}", text))
    if listed := re.match(r"(?:array<\w+:?|dense<\[|\[)([^\[\]<>]*)[\]>]", text):
        return tuple(_read_mlir_value(item.strip()) for item in listed[1].split(",") if item.strip())
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text.partition(":")[0])
    return text
