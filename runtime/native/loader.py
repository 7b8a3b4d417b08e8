"""An artifact, loaded into this process and callable on NumPy arrays."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.types.shape import Ints, order_of
from ...ir.values.memory import aligned_size, empty
from ..host.workspaces import Workspaces
from ..llvm import abi
from ..llvm.engine import LoadedCode
from .artifact import Artifact, Result
from .calls import HEADER_WORDS, Header, the_entries
from .host_steps import HostCall, HostStep
from .linking import resolve
from .pool import the_pool

_COUNTED_FROM = 1 << 12  # bytes; a smaller result comes from NumPy's own allocator, which is quicker
_BRIEF_BELOW = 1 << 15  # work of a few microseconds: less than it may cost to win the GIL back


def load(artifact: Artifact) -> LoadedCode:
    manifest = artifact.manifest
    return LoadedCode(artifact.objects, manifest.machine, resolve(manifest.needs, artifact.shared, manifest.machine))


class LoadedProgram:
    """What is the same whoever calls. A workspace holds the arena, all the threads' scratch, and the shared scratch."""

    def __init__(self, artifact: Artifact, host_steps: Mapping[int, HostStep], callers: int = 1) -> None:
        manifest = artifact.manifest
        assert host_steps.keys() == set(manifest.host_steps)
        self.artifact = artifact
        self.host_steps = host_steps
        self._code = load(artifact)
        self.main = self._code.address(abi.ENTRY)
        self.pool = the_pool(manifest.machine.threads, callers) if manifest.is_threaded else None
        self.is_brief = manifest.work is not None and manifest.work < _BRIEF_BELOW
        self.constants = dict(enumerate(artifact.constants, manifest.arguments + len(manifest.results)))  # by slot
        self.frame_words = abi.SLOTS + manifest.arguments + len(manifest.results)
        self.frame_words += len(artifact.constants) + manifest.fed_slots
        self.stride = aligned_size(manifest.scratch_bytes)
        self.scratch_offset = aligned_size(manifest.arena_bytes)
        self.shared_offset = self.scratch_offset + max(
            self.stride * manifest.machine.threads, manifest.total_scratch_bytes
        )
        self.workspace_bytes = self.shared_offset + manifest.shared_bytes

    def start_threads(self) -> None:
        if self.pool:
            self.pool.start()

    def host_call(self, arena: np.ndarray, slots: np.ndarray) -> HostCall:
        return HostCall(self.host_steps, arena, slots, self.constants)


class Frame:
    """A call's header and frame, for a workspace at this address. It keeps `on_host` alive, but not the program."""

    def __init__(self, program: LoadedProgram, workspace: int, poll: int, on_host: Callable[..., Any]) -> None:
        manifest = program.artifact.manifest
        memory = np.zeros(HEADER_WORDS + program.frame_words, np.int64)
        self.words = words = memory[HEADER_WORDS:]
        self.address: int = words.ctypes.data
        self._on_host = on_host
        counts = manifest.arguments, len(manifest.results)
        header = Header(program.main, *counts, not program.is_brief, id(on_host), id(None))
        memory[:HEADER_WORDS] = np.frombuffer(header, np.int64)
        words[abi.ARENA] = workspace
        words[abi.SCRATCH] = workspace + program.scratch_offset
        words[abi.STRIDE] = program.stride
        words[abi.SHARED] = workspace + program.shared_offset
        words[abi.POLL] = poll
        words[abi.HOST_STEP] = the_entries().host_step
        if program.pool:
            words[abi.PARALLEL] = program.pool.parallel
            words[abi.POOL] = program.pool.address
        for slot, values in program.constants.items():
            words[abi.SLOTS + slot] = values.ctypes.data


class NativeRunner:
    """`source` is needed only if the artifact was stored without its text."""

    def __init__(
        self, artifact: Artifact, host_steps: Mapping[int, HostStep] | None = None, source: Callable[[], str] = str
    ) -> None:
        self.artifact = artifact
        self._source = source
        self._program = program = LoadedProgram(artifact, host_steps or {})
        self._enter = the_entries().from_python
        self._pool = program.pool
        self._makers = list(map(_maker, artifact.manifest.results))
        self._workspaces = Workspaces(program.workspace_bytes, functools.partial(_frame_over, program))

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

    def dense_slots(self, sizes: Sequence[int]) -> Sequence[int]:
        """The arguments and results that need no padding in a call with these size parameters."""
        manifest = self.artifact.manifest
        return manifest.dense_slots if min(sizes, default=0) >= manifest.least_dense_size else ()

    def at_sizes(self, results: Mapping[int, Ints], dense: Container[int]) -> NativeRunner:
        """The same code and workspaces, for calls in which these results have these sizes, with padding or `dense`."""
        twin = copy.copy(self)
        makers = twin._makers = list(self._makers)  # noqa: SLF001
        for at, dims in results.items():
            shape = self.artifact.manifest.results[at].shape
            exact = shape.with_dims(dims).with_layout(shape.layout)
            makers[at] = _maker(Result(exact if at in dense else shape, None), exact.nbytes)
        return twin

    def _call(self, frame: Frame, arrays: Sequence[np.ndarray]) -> None:
        self._enter(frame.address, arrays)


def _maker(result: Result, used_bytes: int | None = None) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
    """What gives a result its memory, from the call's arguments."""
    shape, donor = result
    if donor is not None:
        return operator.itemgetter(donor)
    if (used_bytes or shape.nbytes) >= _COUNTED_FROM or order_of(shape) != tuple(reversed(range(shape.rank))):
        return lambda _: empty(shape)
    dims = shape.dims
    dtype = shape.dtype
    return lambda _: np.empty(dims, dtype)


def _frame_over(program: LoadedProgram, workspace: np.ndarray) -> Frame:
    """Through `on_host`, the frame keeps its workspace alive."""

    def on_host(number: int, _: int, arrays: Sequence[np.ndarray]) -> None:
        host.run(number, lambda slot, _: arrays[slot].ravel(order="K").view(np.uint8))

    frame = Frame(program, workspace.ctypes.data, the_entries().handle_signals, on_host)
    host = program.host_call(workspace, frame.words[abi.SLOTS :])
    return frame
