"""Whole programs in the cache on disk. A hit skips the passes, the emitter and LLVM.

A program that has no fingerprint, or too large a one, still finds its object code there by its LLVM text.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from typing import NamedTuple

import numpy as np

from ...ir.program.fingerprint import fingerprint
from ...ir.program.program import Program
from ...ir.types.shape import Shape
from ...passes.pipeline import Pass
from ...runtime.host.disk_cache import LARGEST_ENTRY, Entry
from ...runtime.llvm.engine import host_machine
from ...runtime.native.artifact import Artifact
from .builds import Passes

_MOST_HASHED = 1 << 28  # bytes of constants: a quarter of a second, and about what the passes would take
_SHARED_FROM = 1 << 12  # bytes of a constant that is stored as a reference to the program's own


class Stored(NamedTuple):
    """A program's place in the cache, and its constants before any pass has run."""

    entry: Entry
    constants: list[np.ndarray]

    @staticmethod
    def of(program: Program, passes: Passes) -> Stored | None:
        if any(isinstance(stage, Pass) and stage.is_users for stage in passes or ()):
            return None
        found = fingerprint(program)
        if found is None or sum(values.nbytes for values in found.constants) > _MOST_HASHED:
            return None
        settings = repr((host_machine().identity, passes and tuple(passes))).encode()
        entry = Entry.of(itertools.chain([b"program", settings], found.parts()))
        return entry and Stored(entry, found.constants)

    def read(self) -> tuple[Artifact, list[Shape]] | None:
        """The artifact, and the shapes of its parameters' leaves."""
        if (content := self.entry.read()) is None:
            return None
        head, _, rest = content.partition(b"\n")
        parameters, references = json.loads(head)
        artifact = Artifact.from_bytes(rest)
        constants = [
            own if at is None else _bytes(self.constants[at]) for own, at in zip(artifact.constants, references)
        ]
        return dataclasses.replace(artifact, constants=constants), list(map(Shape.parse, parameters))

    def write(self, artifact: Artifact, parameters: list[Shape]) -> None:
        """Unless it cannot be stored whole: its host steps need the plan, or its own constants are too large."""
        given = {_memory(_bytes(values)): at for at, values in enumerate(self.constants) if _is_shared(values)}
        references = [given.get(_memory(values)) for values in artifact.constants]
        constants = [values if at is None else values[:0] for values, at in zip(artifact.constants, references)]
        if artifact.manifest.host_steps or sum(values.nbytes for values in constants) > LARGEST_ENTRY // 2:
            return
        head = json.dumps([list(map(str, parameters)), references]).encode()
        # The text's comments name source lines, which may have moved by the next run.
        self.entry.write(head + b"\n" + dataclasses.replace(artifact, source="", constants=constants).to_bytes())


def _is_shared(values: np.ndarray) -> bool:
    return values.nbytes >= _SHARED_FROM and (values.flags.c_contiguous or values.flags.f_contiguous)


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.require(values, requirements=["ALIGNED"]).ravel(order="K").view(np.uint8)


def _memory(values: np.ndarray) -> tuple[int, int]:
    return values.ctypes.data, values.nbytes
