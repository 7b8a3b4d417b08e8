"""Functions of StableHLO modules in the cache on disk. A hit skips the import, the passes, the emitter and LLVM."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import io
import operator
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jaxlib.version

from ....ir.plan.machine import Machine
from ....runtime.host.disk_cache import LARGEST_ENTRY, Entry
from ....runtime.llvm.engine import host_machine
from ....runtime.native.artifact import Artifact
from ....runtime.native.host_steps import HostStep

Callbacks = Sequence[Callable[..., Any]]
Donations = Mapping[int, int]  # for each donated array, the result that is meant to take its memory


class Source(NamedTuple):
    """A function of a module. `digest` is that of the module's text, or None if it is too large to print."""

    module: Any
    digest: bytes | None
    name: str
    callbacks: Callbacks
    donations: Donations


class Built(NamedTuple):
    """Tokens aside, it has the function's operands and results."""

    artifact: Artifact
    host_steps: Mapping[int, HostStep]

    @property
    def donations(self) -> Donations:
        return {x.donor: at for at, x in enumerate(self.artifact.manifest.results) if x.donor is not None}

    @property
    def calls_back(self) -> bool:
        return any(step.is_callback for step in self.host_steps.values())


def platform_key() -> bytes:
    """A part of every key: the release of XLA, and the CPU."""
    return _platform_key(host_machine())


@functools.cache
def _platform_key(machine: Machine) -> bytes:
    return hashlib.sha256(repr((jaxlib.version.__version__, machine.identity)).encode()).digest()


def entry_for(source: Source) -> Entry | None:
    settings = repr((source.name, source.donations)).encode()
    return Entry.of([b"stablehlo", platform_key(), settings, source.digest]) if source.digest else None


def open_front_door() -> None:
    """JAX's plugin leaves the package's `__init__` unread. Python would read it halfway through some later import."""
    importlib.import_module(__name__.partition(".")[0])


class _Pickler(pickle.Pickler):
    """A callback is stored as its number, since the next process brings its own."""

    def __init__(self, file: io.BytesIO, callbacks: Callbacks) -> None:
        super().__init__(file)
        self._numbers = {id(callback): number for number, callback in enumerate(callbacks)}

    def persistent_id(self, obj: Any) -> int | None:
        return self._numbers.get(id(obj))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, callbacks: Callbacks) -> None:
        super().__init__(file)
        self._callbacks = callbacks

    def persistent_load(self, pid: int) -> Any:
        return self._callbacks[pid]

    def find_class(self, module_name: str, name: str) -> Any:
        """`pickle`'s own way would open the front door even for a class that is loaded already."""
        if module_name not in sys.modules:
            open_front_door()
        return operator.attrgetter(name)(importlib.import_module(module_name))


def read(entry: Entry, callbacks: Callbacks) -> Built | None:
    content = entry.read()
    return _Unpickler(io.BytesIO(content), callbacks).load() if content else None


def write(entry: Entry, built: Built, callbacks: Callbacks) -> None:
    """Unless a host step needs its instruction, or the constants are too large."""
    if not all(step.is_callback for step in built.host_steps.values()):
        return
    if sum(values.nbytes for values in built.artifact.constants) < LARGEST_ENTRY // 2:
        stored = built._replace(artifact=dataclasses.replace(built.artifact, source=""))
        _Pickler(file := io.BytesIO(), callbacks).dump(stored)
        entry.write(file.getvalue())
