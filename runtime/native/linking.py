"""Code that all programs share, loaded once in a process, and the symbols of other libraries."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...ir.plan.machine import Machine
from ..host.disk_cache import Entry
from ..llvm.engine import FULL_EFFORT, LEAST_EFFORT, LoadedCode, compile_to_object, host_machine
from ..llvm.parts import without_comments
from ..llvm.unit import Unit

# For each prefix of an imported symbol, as in "lapack.dgetrf": the module whose `address_of` finds the rest.
# They are imported on demand, so that a program from the cache on disk loads none of the emitters.
_LIBRARIES = {
    "blas": ".calls",
    "entropy": "..library.plumbing",
    "lapack": "..linalg.symbols",
    "special": "..library.special",
}


class SharedFunction(NamedTuple):
    code: bytes
    needs: tuple[str, ...]  # the shared functions and the imported symbols that it calls


_loaded: dict[tuple[Machine, str], LoadedCode] = {}
_permanent: list[LoadedCode] = []


def entry_for(source: str, machine: Machine, effort: int = FULL_EFFORT) -> Entry | None:
    """The place of its object code in the cache on disk. Comments are no part of the key."""
    return Entry.of([b"object", repr((machine.identity, effort)).encode(), without_comments(source).encode()])


def object_code(source: str, machine: Machine, effort: int = FULL_EFFORT) -> bytes:
    """From the cache on disk, or else compiled and put there."""
    entry = entry_for(source, machine, effort)
    if entry and (code := entry.read()):
        return code
    code = compile_to_object(source, machine, effort)
    if entry:
        entry.write(code)
    return code


def resolve(symbols: tuple[str, ...], shared: Mapping[str, SharedFunction], machine: Machine) -> dict[str, int]:
    """The address of each symbol. A shared function is loaded when the first program needs it."""
    addresses = {}
    for symbol in symbols:
        if symbol not in shared:
            library, _, name = symbol.partition(".")
            addresses[symbol] = importlib.import_module(_LIBRARIES[library], __package__).address_of(name)
            continue
        if (machine, symbol) not in _loaded:
            code, needs = shared[symbol]
            _loaded.setdefault((machine, symbol), LoadedCode([code], machine, resolve(needs, shared, machine)))
        addresses[symbol] = _loaded[machine, symbol].address(symbol)
    return addresses


def load_for_good(write: Callable[[Unit], None], imports: Mapping[str, int]) -> LoadedCode:
    """A little code that serves the programs of this process. It does no real work, so it is compiled in haste."""
    write(unit := Unit(host_machine()))
    code = LoadedCode([object_code(str(unit), unit.machine, LEAST_EFFORT)], unit.machine, imports)
    _permanent.append(code)
    return code


def python_symbols(*names: str) -> dict[str, int]:
    return {name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0 for name in names}
