"""One LLVM module: its functions, its data, and what it needs of others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from ...ir.plan.machine import Machine
from .intrinsics import LIBRARY_FUNCTIONS


class Definition(Protocol):
    name: str
    result: str
    is_hasty: bool

    @property
    def signature(self) -> str: ...

    @property
    def body(self) -> str: ...


class Unit:
    """One LLVM module."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.features = machine.features
        self.vector_bytes = machine.vector_bytes
        self.functions: dict[str, Definition] = {}
        self.declarations: dict[str, str] = {}
        self.outlined: dict[str, Definition] = {}
        self.linked: dict[str, Callable[[Unit], None]] = {}  # shared functions that it uses, and what defines each
        self.imports: set[str] = set()  # functions of other libraries, which the loader finds
        self.globals: dict[str, object] = {"true": "@true = internal global i1 1"}  # it is never written
        self.names: Counter[str] = Counter([*self.globals, *LIBRARY_FUNCTIONS])

    def link(self, write: Callable[..., None], *variant: Any) -> str:
        """The symbol of the function that `write(unit, name, *variant)` defines, which this unit may now refer to.

        Such a function lives in a unit of its own, which is compiled once in a process, and shared by all programs.
        """
        words = (getattr(part, "name", str(part)).lower() for part in variant)
        symbol = ".".join([write.__module__.rpartition(".")[2], write.__name__, *words])
        self.linked[symbol] = lambda own: write(own, symbol, *variant)
        self.declarations[symbol] = f"declare void @{symbol}()"
        return symbol

    def define_zeros(self, symbol: str, nbytes: int) -> None:
        """Data that the code may write."""
        self.globals[symbol] = f"@{symbol} = global [{nbytes} x i8] zeroinitializer, align 64"

    def unique(self, hint: str) -> str:
        name = hint = re.sub(r"[^A-Za-z0-9_.]", "_", hint)
        while name in self.names:
            self.names[hint] += 1
            name = f"{hint}.{self.names[hint]}"
        self.names[name] += 1
        return name

    @property
    def attributes(self) -> str:
        """Of every function."""
        bits = 8 * self.vector_bytes
        tuning = f'"tune-cpu"="{self.machine.model}" "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        return f"attributes #0 = {{ nounwind {tuning} }}"

    def __str__(self) -> str:
        definitions = map(str, [*self.globals.values(), *self.functions.values()])
        return "\n\n".join([*definitions, "\n".join(self.declarations.values()), self.attributes])
