"""What `mm.check` found."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import CALLS, walk
from ....ir.module import Module
from ....ir.program.program import Program
from ....ir.support.errors import NOWHERE, Location
from ....ir.syntax.printer import print_program
from ....ir.types.convert import widen
from ....ir.types.dtypes import KIND
from ....ir.types.tuples import leaves_of
from ..rendering.page import Heading, Markup, Paragraph, Preformatted, as_line
from ..rendering.text import Printable, as_data, counted
from .running import CallArguments
from .search import SearchResult
from .sides import Mismatch, Sides

_MOST_SHOWN = 256  # elements of one argument
_MOST_LINES = 60  # of one module


@dataclass(frozen=True)
class Counterexample:
    sides: Sides
    arguments: CallArguments
    mismatch: Mismatch
    pass_name: str = ""  # "" where two modules were given
    rule: str = ""

    @property
    def cause(self) -> str:
        if not self.pass_name:
            return "The modules differ"
        if self.rule in ("", self.pass_name):
            return f"The {'rule' if self.rule else 'pass'} {self.pass_name} changes a result"
        return f"The rule {self.rule} of the pass {self.pass_name} changes a result"

    @property
    def location(self) -> Location:
        """Of the last op that works on arrays."""
        working = [x for x in walk(self.sides.written.entry, CALLS) if x.op is not ops.tuple_]
        return next((x.location for x in reversed(working) if x.location.file), NOWHERE)


class Check(Printable):
    """Whether the two sides agreed on every input; and if not, the smallest module and inputs on which they differ."""

    def __init__(self, outcome: SearchResult, found: Counterexample | None = None) -> None:
        self._outcome = outcome
        self._found = found

    @property
    def ok(self) -> bool:
        return self._found is None

    @property
    def module(self) -> Module | None:
        """The smallest module that shows the difference, before any pass; None if there is no difference."""
        return self._found and Module(self._found.sides.written)

    @property
    def arguments(self) -> CallArguments | None:
        """One for each parameter of `module`."""
        return self._found and self._found.arguments

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, ready for `json.dumps`."""
        data = {"ok": self.ok, "inputs_tried": self._outcome.tried, "inputs_skipped": self._outcome.skipped}
        if (found := self._found) is None:
            return data
        return data | {
            "pass": found.pass_name,
            "rule": found.rule,
            "location": as_data(found.location),
            "difference": _difference(found),
            "module": print_program(found.sides.written),
            "other": print_program(found.sides.other),
            "arguments": [_as_lists(_numbers(leaf)) for leaf in leaves_of(found.arguments)],
        }

    def __repr__(self) -> str:
        return f"<Check: {self._found.cause if self._found else 'no difference'}>"

    def _blocks(self) -> list[Markup]:
        if (found := self._found) is None:
            return self._agreement()
        where = [(", at ", ""), *as_line(found.location)] if found.location.file else []
        test = ['module = mm.parse("""', *map(_escaped, _lines(found.sides.written)), '""")']
        test.append(f"arguments = [{', '.join(map(as_python, found.arguments))}]")
        return [
            Heading(found.cause, [(_difference(found), "red"), *where]),
            Heading("The smallest module and arguments that show it"),
            Preformatted([[(line, "")] for line in test]),
            Heading(f"The module after {found.pass_name}" if found.pass_name else "The other module"),
            Preformatted([[(line, "")] for line in _lines(found.sides.other)]),
        ]

    def _agreement(self) -> list[Markup]:
        outcome = self._outcome
        rows = f", and {counted(outcome.rows, 'combination')} of single values" if outcome.rows else ""
        blocks: list[Markup] = [Heading("No difference", f"on {counted(outcome.tried, 'input')}{rows}", "green")]
        if outcome.skipped:
            skipped = counted(outcome.skipped, "other input")
            blocks.append(Paragraph(f"The module itself failed or ran too long on {skipped}.", "yellow"))
        return blocks


def _difference(found: Counterexample) -> str:
    mismatch = found.mismatch
    if mismatch.failure:
        return f"{'afterwards' if found.pass_name else 'of the second,'} {mismatch.failure}"
    name = f"result {mismatch.result}" if found.sides.written.result_shape.is_tuple else "the result"
    place = f" at {list(mismatch.index)}" if mismatch.index else ""
    return f"{name}{place} is {widen(mismatch.actual)[()]!s} and should be {widen(mismatch.expected)[()]!s}"


def _lines(program: Program) -> list[str]:
    """Its text, without the source lines."""
    bare = program.clone()
    for x in walk(bare.entry):
        x.location = NOWHERE
    lines = [line for line in print_program(bare).splitlines() if line]
    if not any(bare.result_pins):
        del lines[0]  # it would only repeat the shapes
    return lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], "... (report.module has the rest)"]


def _escaped(line: str) -> str:
    return line.replace("\\", "\\\\").replace('""', '"\\"')


def _numbers(array: np.ndarray) -> Any:
    if KIND[array.dtype] == "o":
        return array.astype(str).tolist()
    short = widen(array).astype(str).astype(float) if array.dtype == np.float32 else widen(array)
    return short.tolist()


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, list) else as_data(value)


def as_python(argument: Any) -> str:
    """An expression for an argument, which needs only `np`, and `mm` loaded for the names of the narrow types."""
    if isinstance(argument, tuple):
        return "(" + "".join(f"{as_python(element)}, " for element in argument) + ")"
    if argument.size > _MOST_SHOWN or KIND[argument.dtype] == "o":
        return "..."
    if not argument.size:
        return f'np.zeros({argument.shape}, "{argument.dtype.name}")'
    numbers = re.sub(r"\b(nan|inf)\b", r"np.\1", _spelt(_numbers(argument)))
    return f'np.array({numbers}, "{argument.dtype.name}")'


def _spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelt, value))}]"
    return f"complex({value.real}, {value.imag})" if isinstance(value, complex) else str(value)
