"""`dump_to`: one numbered file for each pass that changed the graph, and one for the plan."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..ir.program.program import Program
from ..ir.support.errors import BadType
from ..ir.support.files import accessing
from ..ir.syntax import printer
from ..ir.syntax.plans import print_plan


class Dumps:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise BadType(f"`dump_to` is the path of a folder, not {folder!r}")
        self._folder = Path(folder)
        self._count = 0

    def write(self, program: Program, pass_name: str, notes: Sequence[object]) -> None:
        """The rules that fired, and the plan if there is one, follow the graph as comments."""
        for computation in program.entry.nested():  # so that the next dump calls each new instruction the same
            computation.fix_names()
        firings = [note for note in notes if isinstance(note, Counter)]
        fired = ", ".join(f"{rule} ({count})" for counts in firings for rule, count in counts.items())
        remarks = [f"fired: {fired}"] if fired else []
        if program.plan:
            remarks += print_plan(program.plan, program.entry).splitlines()
        self._count += 1
        printer.save(program, self._path(f"{self._count:02}-{re.sub(r'[^A-Za-z0-9_-]', '_', pass_name)}.hlo"), remarks)

    def _path(self, name: str) -> Path:
        with accessing(self._folder, "make"):
            self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder / name
