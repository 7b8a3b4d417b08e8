"""Cuts a unit into modules that compile apart: on several threads, and while the rest is still being written.

Say that `main` runs a table of the tasks `a` and `b`, both call `exp`, and `main` inlines `c`. The parts may be:

    define a, exp        define b; declare exp        define main, the table and a copy of c; declare a, b

The cuts depend on the text alone, so every run on every number of threads makes the same objects.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from .engine import LEAST_EFFORT
from .unit import Unit

# LLVM takes 0.3 ms for an empty module and 10 ms for one of this many lines, on an AMD Zen 5.
_PART_LINES = 350
_WORTH_A_PART = 16  # lines of hasty code. Fewer take less time at the full effort than one more module does.
_COMMENT = re.compile(r"\n  ; .*")
_SYMBOL = re.compile(r"@([\w.$]+)")
_INLINED = re.compile(r"@([\w.]+)\(.*\) alwaysinline")


def without_comments(text: str) -> str:
    return _COMMENT.sub("", text)


class UnitSplitter:
    """Calls `ship` with the text and the effort of each part. The hasty functions have parts of their own."""

    def __init__(self, unit: Unit, ship: Callable[[str, int], None], effort: int) -> None:
        self._unit = unit
        self._ship = ship
        self._effort = effort
        self._placed: set[str] = set()
        self._filling: dict[int, _OpenPart] = {}  # by effort

    def add(self, name: str) -> None:
        """A function that is finished, and so is all that it uses."""
        waiting = [name]
        while waiting:
            name = waiting.pop()
            if name in self._unit.functions and name not in self._placed:
                self._placed.add(name)
                effort = LEAST_EFFORT if self._unit.functions[name].is_hasty else self._effort
                part = self._filling.setdefault(effort, _OpenPart(self._unit))
                waiting += part.define(name, "")
                if part.lines >= _PART_LINES:
                    self._ship(str(self._filling.pop(effort)), effort)

    def flush(self) -> None:
        if len(self._filling) > 1 and self._filling[LEAST_EFFORT].lines < _WORTH_A_PART:
            self._filling[self._effort].take_in(self._filling.pop(LEAST_EFFORT))
        for effort in sorted(self._filling, reverse=True):
            self._ship(str(self._filling.pop(effort)), effort)


class _OpenPart:
    def __init__(self, unit: Unit) -> None:
        self.lines = 0
        self._unit = unit
        self._defined: dict[str, str] = {}
        self._used: dict[str, None] = {}  # in order

    def define(self, name: str, linkage: str) -> list[str]:
        """Along with its data and what it inlines. Gives the other symbols that those use."""
        if function := self._unit.functions.get(name):
            text = without_comments(function.body)
            self._defined[name] = f"define {linkage} {function.signature} {text}"
        else:
            text = self._defined[name] = str(self._unit.globals[name])
        self.lines += text.count("\n")
        inlined = _INLINED.findall(text) if "alwaysinline" in text else []
        others = []
        for symbol in dict.fromkeys(_SYMBOL.findall(text)):
            if symbol not in inlined and symbol not in self._unit.globals:
                self._used[symbol] = None
                others.append(symbol)
            elif symbol not in self._defined:
                others += self.define(symbol, "internal")
        return others

    def take_in(self, other: _OpenPart) -> None:
        self._defined |= other._defined
        self._used |= other._used

    def __str__(self) -> str:
        declarations = [self._declaration(name) for name in self._used if name not in self._defined]
        return "\n".join([*self._defined.values(), *declarations, self._unit.attributes])

    def _declaration(self, name: str) -> str:
        function = self._unit.functions.get(name)
        return f"declare {function.signature}" if function else self._unit.declarations[name]
