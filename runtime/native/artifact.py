"""A compiled program that belongs to no process: object code, its constants, and a manifest of what it needs."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...ir.plan.machine import Machine
from ...ir.types.shape import Shape
from .linking import SharedFunction


class Result(NamedTuple):
    shape: Shape
    donor: int | None  # the argument whose memory it takes


class Manifest(NamedTuple):
    """The frame's slots hold the arguments, the results, the constants, and then `fed_slots` for host steps to fill."""

    machine: Machine
    needs: tuple[str, ...]  # the shared functions and the imported symbols that the code calls
    arguments: int
    results: tuple[Result, ...]
    fed_slots: int
    arena_bytes: int
    scratch_bytes: int  # for each thread
    total_scratch_bytes: int  # the least for all threads together: a serial task may use the whole of it
    shared_bytes: int
    host_steps: tuple[int, ...]  # the numbers of the plan's steps that have no code
    is_threaded: bool
    work: int | None  # of one call, in the elements that its steps touch. None if a loop's trips are unknown.
    dense_slots: tuple[int, ...] = ()  # see `DenseArrays`
    least_dense_size: int = 1


@dataclass(frozen=True)
class Artifact:
    manifest: Manifest
    source: str  # the LLVM IR, for people to read
    objects: Sequence[bytes]
    shared: Mapping[str, SharedFunction]
    constants: Sequence[np.ndarray]  # the bytes of each, in its layout

    def to_bytes(self) -> bytes:
        manifest = self.manifest
        index = manifest._asdict() | {
            "machine": manifest.machine.identity,
            "results": [(str(shape), donor) for shape, donor in manifest.results],
        }
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            members = {
                "manifest": json.dumps(index),
                "needs": json.dumps({symbol: function.needs for symbol, function in self.shared.items()}),
                "source": self.source,
                **{f"objects/{number}": code for number, code in enumerate(self.objects)},
                **{f"shared/{symbol}": function.code for symbol, function in self.shared.items()},
                **{f"constants/{number}": values.tobytes() for number, values in enumerate(self.constants)},
            }
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content)  # with no date, so that equal code gives equal bytes
        return buffer.getvalue()

    @staticmethod
    def from_bytes(data: bytes) -> Artifact:
        """It is only for the release that wrote it, and for a CPU with its machine's features."""
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}

        def folder(prefix: str) -> list[bytes]:
            return [content for name, content in members.items() if name.startswith(prefix)]

        index = json.loads(members["manifest"])
        index["machine"] = Machine._make(frozenset(x) if isinstance(x, list) else x for x in index["machine"])
        index["results"] = [Result(Shape.parse(text), donor) for text, donor in index["results"]]
        manifest = Manifest._make(tuple(field) if isinstance(field, list) else field for field in index.values())
        needs = json.loads(members["needs"])
        shared = {symbol: SharedFunction(members[f"shared/{symbol}"], tuple(needs[symbol])) for symbol in needs}
        constants = [np.frombuffer(content, np.uint8) for content in folder("constants/")]
        return Artifact(manifest, members["source"].decode(), folder("objects/"), shared, constants)
