"""The object code of a unit and of the shared functions that it links, which is begun as each function is finished."""

from __future__ import annotations

from ...ir.plan.machine import Machine
from ..host.disk_cache import Entry
from ..llvm.batch import Batch
from ..llvm.engine import FULL_EFFORT
from ..llvm.parts import UnitSplitter
from ..llvm.unit import Unit
from .linking import SharedFunction, entry_for

_compiled: dict[tuple[Machine, str], SharedFunction] = {}  # a few for each element type


def needs_of(unit: Unit) -> tuple[str, ...]:
    return (*unit.linked, *sorted(unit.imports))


class Compilation:
    """Tell it of each function that is `finished`, and `flush` it. Once the batch has ended, `collect` the code."""

    def __init__(self, unit: Unit, batch: Batch, effort: int) -> None:
        """`effort` is for the unit's own functions, but for the hasty ones."""
        self._unit = unit
        self._batch = batch
        self._sources: list[str] = []  # of the unit's own parts
        self._parts = UnitSplitter(unit, self._begin_part, effort)
        self._linked: dict[str, tuple[str, tuple[str, ...]]] = {}  # new to this process: the source and the needs
        self._codes: dict[str, bytes] = {}  # by source
        self._batched: dict[str, Entry | None] = {}  # the sources that the cache on disk lacks, and their places

    def finished(self, function: str) -> None:
        self._begin_linked(self._unit)
        self._parts.add(function)

    def flush(self) -> None:
        self._parts.flush()

    def _begin_part(self, source: str, effort: int) -> None:
        self._sources.append(source)
        self._begin(source, effort)

    def _begin_linked(self, unit: Unit) -> None:
        for symbol, write in unit.linked.items():
            if symbol not in self._linked and (unit.machine, symbol) not in _compiled:
                write(own := Unit(unit.machine))
                self._linked[symbol] = (source := str(own)), needs_of(own)
                self._begin(source, FULL_EFFORT)
                self._begin_linked(own)

    def _begin(self, source: str, effort: int) -> None:
        entry = entry_for(source, self._unit.machine, effort)
        if entry and (code := entry.read()):
            self._codes[source] = code
        else:
            self._batched[source] = entry
            self._batch.add(source, effort)

    def collect(self) -> tuple[list[bytes], dict[str, SharedFunction]]:
        for (source, entry), code in zip(self._batched.items(), self._batch.objects, strict=True):
            self._codes[source] = code
            if entry:
                entry.write(code)
        machine = self._unit.machine
        new = self._linked.items()
        _compiled.update({(machine, name): SharedFunction(self._codes[text], needs) for name, (text, needs) in new})
        return [self._codes[source] for source in self._sources], _shared(tuple(self._unit.linked), machine)


def _shared(symbols: tuple[str, ...], machine: Machine) -> dict[str, SharedFunction]:
    """Those of the symbols that are shared functions, and those that they link in turn."""
    found: dict[str, SharedFunction] = {}
    for symbol in symbols:
        if function := _compiled.get((machine, symbol)):
            found |= _shared(function.needs, machine) | {symbol: function}
    return found
