"""An artifact, loaded into this process and callable on NumPy arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ...ir.plan.steps import Plan
from ...ir.types.shape import order_of
from ...ir.values.memory import aligned_size, empty
from ..host.threads import WORKERS
from ..host.workspaces import Workspaces
from ..llvm import abi
from ..llvm.engine import LoadedCode
from . import shim
from .artifact import Artifact, Result
from .host_steps import HostSteps
from .linking import resolve
from .pool import the_pool

_COUNTED_FROM = 1 << 12  # bytes; a smaller result comes from NumPy's own allocator, which is quicker


def load(artifact: Artifact) -> LoadedCode:
    manifest = artifact.manifest
    return LoadedCode(artifact.objects, manifest.machine, resolve(manifest.needs, artifact.shared, manifest.machine))


class NativeRunner:
    """`plan` is needed only if the artifact has host steps, and `source` only if it was stored without its text."""

    def __init__(self, artifact: Artifact, plan: Plan | None = None, source: Callable[[], str] = str) -> None:
        manifest = artifact.manifest
        assert plan is not None or not manifest.host_steps
        self.artifact = artifact
        self._source = source
        self._code = load(artifact)
        self._enter = shim.the_shim().enter
        self._pool = the_pool() if manifest.is_threaded else None
        self._makers = list(map(_maker, manifest.results))
        self.main = self._code.address(abi.ENTRY)
        set_up = functools.partial(_Frame, artifact, self.main, plan)
        self._workspaces = Workspaces(sum(memory_sizes(artifact)), set_up)

    @property
    def source(self) -> str:
        return self.artifact.source or self._source()

    def run(self, *leaves: np.ndarray) -> Sequence[np.ndarray]:
        if self._pool and not self._pool.is_started:
            self._pool.start()
        results = [make(leaves) for make in self._makers]
        idle = self._workspaces.idle
        try:
            frame = idle.pop()
        except IndexError:
            self._workspaces.run(self._call, (*leaves, *results))
            return results
        self._enter(frame.address, (*leaves, *results))
        idle.append(frame)
        return results

    def _call(self, frame: _Frame, objects: Sequence[np.ndarray]) -> None:
        self._enter(frame.address, objects)


def _maker(result: Result) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
    """What gives a result its memory, from the call's arguments."""
    shape, donor = result
    if donor is not None:
        return operator.itemgetter(donor)
    if shape.nbytes >= _COUNTED_FROM or order_of(shape) != tuple(reversed(range(shape.rank))):
        return lambda _: empty(shape)
    dims = shape.dims
    dtype = shape.dtype
    return lambda _: np.empty(dims, dtype)


def memory_sizes(artifact: Artifact) -> tuple[int, int, int]:
    """Of the arena, all the threads' scratch, and the shared scratch."""
    manifest = artifact.manifest
    scratch_bytes = max(aligned_size(manifest.scratch_bytes) * WORKERS, manifest.total_scratch_bytes)
    return aligned_size(manifest.arena_bytes), scratch_bytes, manifest.shared_bytes


def frame_fields(artifact: Artifact, memory: int) -> dict[int, int]:
    """Those that are the same whoever calls, for a workspace at this address."""
    manifest = artifact.manifest
    arena_bytes, scratch_bytes, _ = memory_sizes(artifact)
    fields = {
        abi.ARENA: memory,
        abi.SCRATCH: memory + arena_bytes,
        abi.STRIDE: aligned_size(manifest.scratch_bytes),
        abi.SHARED: memory + arena_bytes + scratch_bytes,
    }
    if manifest.is_threaded:
        fields |= {abi.PARALLEL: the_pool().parallel, abi.POOL: the_pool().address}
    first = abi.SLOTS + manifest.arguments + len(manifest.results)
    return fields | {slot: values.ctypes.data for slot, values in enumerate(artifact.constants, first)}


class _Frame:
    """The frame of one call, over a block of memory. It keeps alive all that it points at."""

    def __init__(self, artifact: Artifact, main: int, plan: Plan | None, memory: np.ndarray) -> None:
        manifest = artifact.manifest
        objects = manifest.arguments + len(manifest.results)
        slots = objects + len(artifact.constants) + manifest.fed_slots
        self._memory = memory
        self._words = np.zeros(shim.HEADER_WORDS + abi.SLOTS + slots, np.int64)
        frame = self._words[shim.HEADER_WORDS :]
        self.address: int = frame.ctypes.data
        self._host_steps = plan and manifest.host_steps and HostSteps(plan, artifact, memory, frame[abi.SLOTS :])
        fields = frame_fields(artifact, memory.ctypes.data) | {
            shim.MAIN: main,
            shim.OBJECT_COUNT: objects,
            shim.RELEASES_GIL: not manifest.is_brief,
            shim.CALLBACK: id(self._host_steps),
            abi.POLL: shim.the_shim().poll,
            abi.HOST_STEP: shim.the_shim().host_step,
        }
        for field, value in fields.items():
            self._words[shim.HEADER_WORDS + field] = value
