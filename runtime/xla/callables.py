"""Programs that XLA can call, each by a handle. `handler` is the code that it calls."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import threading
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...ir.support.errors import TooLarge
from ...ir.support.platform import at_fork
from ...ir.values.memory import MEMORY_LIMIT, aligned_size
from ..host.workspaces import PRIVATE_UP_TO
from ..llvm import abi
from ..native.artifact import Artifact
from ..native.calls import the_entries
from ..native.host_steps import HostCall, HostStep
from ..native.linking import load_for_good, python_symbols
from ..native.loader import Frame, LoadedProgram
from . import handler, interrupts
from .handler import FRAME_OFFSET, INDEX_BITS, CallBlock, Record, State, TableRow

_HANDLE_BITS = 63  # the highest is always set, so that all handles have as many digits
_OLDEST_GENERATION = 2


class Handler:
    """Its code and its table are never freed. Of the table, only the pages that are written take memory."""

    def __init__(self) -> None:
        self._table: Any = np.zeros(2**INDEX_BITS, TableRow)
        self._state = State(memory_limit=MEMORY_LIMIT, table=self._table.ctypes.data)
        self._lock = threading.Lock()
        self._programs: dict[int, XlaCallable | None] = {}  # by row
        self._lent = np.zeros(len(self._table), bool)  # the rows that only XLA's executables still need
        self._free: list[int] = []
        imports = python_symbols("PyMem_RawMalloc", "PyMem_RawFree", "PyErr_Clear") | interrupts.imports()
        imports |= {handler.STATE: ctypes.addressof(self._state), handler.RUN: the_entries().run}
        code = load_for_good(handler.define, imports)
        self.address = code.address("handler")
        self.poll = code.address("poll_interrupts")
        self._listen = ctypes.PYFUNCTYPE(None)(code.address("listen"))
        self._free_idle_blocks = ctypes.CFUNCTYPE(None)(code.address("free_idle_blocks"))
        self._state.type_info.struct_size = ctypes.sizeof(self._state.type_info)
        self._state.type_info.deleter = code.address("release")
        self.type_id = ctypes.addressof(self._state) + State.type_id.offset
        self.type_info = ctypes.addressof(self._state.type_info)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        gc.callbacks.append(self._after_collection)
        at_fork(after_in_child=self._reset_lock)

    def reserve(self) -> int:
        """A new handle. XLA may load a call of it at once, and run that once the program is `assign`ed."""
        self._collect()
        with self._lock:
            row = self._free.pop() if self._free else len(self._programs)
            if row == len(self._table):
                raise TooLarge(f"more than {row:,} compiled functions are alive")
            self._programs[row] = None
        random = int.from_bytes(os.urandom(8)) % 2**_HANDLE_BITS | 2 ** (_HANDLE_BITS - 1)
        handle = random >> INDEX_BITS << INDEX_BITS | row
        self._table[row] = handle, 0, 0
        return handle

    def assign(self, handle: int, program: XlaCallable) -> None:
        row = handle % len(self._table)
        self._programs[row] = program
        self._table["record"][row] = ctypes.addressof(program.record)
        interrupts.find_pythons_handler()
        self._listen()

    def holders(self, handle: int) -> int:
        """How many of XLA's loaded custom calls have this handle."""
        return int(self._table["executables"][handle % len(self._table)])

    def hand_over(self, handle: int) -> None:
        """From now on the program lives only as long as the executables that call it."""
        self._lent[handle % len(self._table)] = True

    def _collect(self) -> None:
        """The collector may call this anywhere, even under the lock."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            used = len(self._programs) + len(self._free)
            rows = np.flatnonzero(self._lent[:used] & (self._table["executables"][:used] == 0)).tolist()
            self._lent[rows] = False
            self._table["handle"][rows] = 0
            dead = [self._programs.pop(row) for row in rows]
            self._free += rows
        finally:
            self._lock.release()
        if any(program and program.record.nbytes > PRIVATE_UP_TO for program in dead):
            self._free_idle_blocks()  # they may have grown for that program alone

    def _after_collection(self, phase: str, info: Mapping[str, int]) -> None:
        if phase == "stop" and info["generation"] == _OLDEST_GENERATION:
            self._collect()

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()


_handlers: dict[None, Handler] = {}


def the_handler() -> Handler:
    """Threads that race to make it agree on one."""
    return _handlers.get(None) or _handlers.setdefault(None, Handler())


class XlaCallable:
    """The custom call's operands start with the program's arguments, and its results with the program's.

    `callers` is the number of devices that run it at once, and so share the cores.
    """

    def __init__(self, artifact: Artifact, host_steps: Mapping[int, HostStep], callers: int = 1) -> None:
        self.program = program = LoadedProgram(artifact, host_steps, callers)
        arena = aligned_size(FRAME_OFFSET + abi.WORD * program.frame_words)
        self._model = Frame(program, arena, the_handler().poll, _XlaHost(program))
        self.record = Record(self._model.address, program.frame_words, arena + program.workspace_bytes)
        self.record.limits.presses = 1 if artifact.manifest.work is None else 2
        program.start_threads()


def _memory_at(address: int, nbytes: int) -> np.ndarray:
    memory: Any = (ctypes.c_char * nbytes).from_address(address) if nbytes else bytearray()
    return np.frombuffer(memory, np.uint8)


def _address_of(text: bytes) -> ctypes.c_void_p:
    return ctypes.cast(ctypes.c_char_p(text), ctypes.c_void_p)


class _XlaHost:
    """Runs a program's host steps. What one raises becomes the text of XLA's error, as with JAX's own callbacks."""

    def __init__(self, program: LoadedProgram) -> None:
        @functools.lru_cache(maxsize=handler.IDLE_BLOCKS)
        def set_up(frame: int) -> tuple[HostCall, np.ndarray]:
            words = _memory_at(frame, abi.WORD * program.frame_words).view(np.int64)
            arena = _memory_at(int(words[abi.ARENA]), program.artifact.manifest.arena_bytes)
            return program.host_call(arena, words[abi.SLOTS :]), words[abi.SLOTS :]

        self._set_up = set_up
        self._messages: dict[int, bytes] = {}  # the latest of each frame

    def __call__(self, number: int, frame: int, _: None) -> bool | None:
        host, slots = self._set_up(frame)
        try:
            return host.run(number, lambda slot, nbytes: _memory_at(int(slots[slot]), nbytes))
        except BaseException:
            text = f"error calling callback: {traceback.format_exc()}".replace("\0", "")
            self._messages[frame] = text.encode(errors="replace")
            CallBlock.from_address(frame - FRAME_OFFSET).message = _address_of(self._messages[frame])
            return True
