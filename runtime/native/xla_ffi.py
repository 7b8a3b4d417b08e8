"""XLA's side of a native call: one handler for the process, which runs any program on XLA's buffers with no Python.

A custom call names its program by a handle, and the handler finds the program's record in a table. It takes a block of
memory from the idle ones, copies the record's frame into it, points the slots at XLA's buffers, and calls the code.

    block:  what malloc gave | capacity | header | frame | arena | scratch | shared
"""

from __future__ import annotations

import ctypes
import functools
import secrets
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.plan.steps import Plan
from ...ir.support.errors import TooLarge
from ...ir.support.platform import huge_page_advice
from ...ir.types.layout import unflatten
from ...ir.types.shape import order_of
from ...ir.values.memory import aligned_size
from ..host.workspaces import KEPT_UP_TO, PRIVATE_UP_TO
from ..llvm import abi
from ..llvm.writer import Function, Unit, Value
from .host_steps import HostSteps
from .linking import load_for_good, python_symbols
from .loader import NativeRunner, frame_fields, memory_sizes
from .pool import the_pool

# Offsets in bytes in the structs of jaxlib's xla/ffi/api/c_api.h, which later versions only extend.
_API_VERSION = 0, 3
_CALL_EXTENSION = 8
_CALL_API = 16
_CALL_ARGUMENTS = 72
_CALL_RESULTS = 112
_CALL_ATTRIBUTES = 160
_EXTENSION_TYPE = 8
_EXTENSION_METADATA = 24
_ASKS_FOR_METADATA = 1
_METADATA_VERSION = 8
_VERSION_BYTES = 24
_METADATA_TRAITS = 32
_BUFFER_DATA = 24
_SCALAR_VALUE = 8
_API_CREATE_ERROR = 48
_ERROR_BYTES = 28
_INTERNAL_ERROR = 13

# By their offsets from a frame, in words. A record is such a header and a frame, with offsets where a block has its
# own addresses. A block starts with two more words.
_HEADER_WORDS = 8
_MAIN, _ARGUMENTS, _RESULTS, _WORDS, _BYTES, _CALLBACK, _FAILED, _MESSAGE = range(-_HEADER_WORDS, 0)
_ALLOCATED, _CAPACITY, _BLOCK_WORDS = range(3)
_FRAME_OFFSET = abi.WORD * (_BLOCK_WORDS + _HEADER_WORDS)

# The handler's own words: the main thread's identity, the idle blocks, then a handle and a record for each program.
_STATE = "minormajor.ffi_state"
_IDLE_BLOCKS = 16
_MAIN_THREAD = 0
_IDLE = 1
_TABLE = 1 + _IDLE_BLOCKS
_INDEX_BITS = 18  # of a handle. The rest are random, so that one of another process, or of freed code, finds nothing.

_PAGE = 4096
_HUGE_FROM = 1 << 22  # bytes, as for NumPy's arrays
_MXCSR_DEFAULT = 0x1F80  # round to nearest, mask every exception, keep subnormals. On ARM that is 0.

_UNKNOWN = "this program calls minormajor's code of another process, or code that was freed: lower it again"
_NO_MEMORY = "there is not enough memory for minormajor's workspace"
_STOPPED = "a signal's handler stopped the program"


def _field(pointer: Value, offset: int, element: str = "ptr") -> Value:
    return pointer.function.load(pointer.offset(offset), element)


def _word(pointer: Value, number: Value | int) -> Value:
    return pointer.offset(number * abi.WORD)


def _read(pointer: Value, number: Value | int, element: str = "ptr") -> Value:
    return pointer.function.load(_word(pointer, number), element)


def _exchange(pointer: Value, value: Value) -> Value:
    return pointer.function.emit("ptr", 1, f"atomicrmw xchg {pointer}, {value} acq_rel", pure=False)


def _text(f: Function, text: str) -> Value:
    return f.unit.table(f, "message", text.encode() + b"\0")


def _state(f: Function) -> Value:
    return Value(f, "ptr", 1, f"@{_STATE}")


def _return_if(condition: Value, result: Callable[[], Value | str]) -> None:
    f = condition.function
    leave, stay = map(f.label, ("leave", "stay"))
    f.branch(condition, leave, stay)
    f.begin(leave)
    with f.scope():
        f.do(f"ret {result()}")
    f.begin(stay)


def _free(block: Value) -> None:
    f = block.function
    with f.when(block.compare("ne", 0)):
        f.call("PyMem_RawFree", "void", _read(block, _ALLOCATED))


def _define_blocks(unit: Unit) -> None:
    """Each idle place holds a block or nothing, and is only ever exchanged, so no two calls can get one block."""
    f = Function(unit, "take_block", {"nbytes": "i64"}, "ptr")
    (nbytes,) = f.parameters
    nothing = f.value("ptr", 0)
    with f.loop(_IDLE, _TABLE) as place:
        block = _exchange(_word(_state(f), place.index), nothing)
        with f.when(block.compare("ne", 0)):
            _return_if(_read(block, _CAPACITY, "i64") >= nbytes, lambda: block)
            _free(block)  # it makes way for a larger one
    allocated = f.call("PyMem_RawMalloc", "ptr", nbytes + _PAGE)
    _return_if(allocated.equals(0), lambda: nothing)
    fresh = allocated.offset(-allocated.cast("ptrtoint", "i64") & (_PAGE - 1))
    if advice := huge_page_advice():
        with f.when(nbytes >= _HUGE_FROM):
            f.call("madvise", "i32", fresh, nbytes, f.value("i32", advice))
    f.store(_word(fresh, _ALLOCATED), allocated)
    f.store(_word(fresh, _CAPACITY), nbytes)
    f.do(f"ret {fresh}")

    f = Function(unit, "give_back", {"block": "ptr"})
    (block,) = f.parameters
    places = (_read(block, _CAPACITY, "i64") <= KEPT_UP_TO).select(_TABLE, _IDLE)
    with f.loop(_IDLE, places, carried=[block]) as place:  # the others move up, so that the warmest is taken first
        place.carried = [_exchange(_word(_state(f), place.index), place.carried[0])]
        _return_if(place.carried[0].equals(0), lambda: "void")
    _free(place.carried[0])
    f.do("ret void")

    f = Function(unit, "free_idle_blocks", {}, flags="")
    with f.loop(_IDLE, _TABLE) as place:
        _free(_exchange(_word(_state(f), place.index), f.value("ptr", 0)))
    f.do("ret void")


def _define_services(unit: Unit) -> None:
    f = Function(unit, "host_step", {"frame": "ptr", "number": "i64"}, "i32", flags="")
    frame, number = f.parameters
    f.store(_word(frame, _FAILED), f.value("i64", 1))  # unless the callback gets to its end
    f.call(_read(frame, _CALLBACK), "void", frame, number)
    f.do(f"ret {_read(frame, _FAILED, 'i64').resize('i32')}")

    # An exception cannot pass through XLA, so the interpreter raises it when it next looks for signals.
    f = Function(unit, "raise_later", {"error": "ptr"}, "i32")
    (error,) = f.parameters
    kind = f.call("PyObject_Type", "ptr", error)
    f.call("PyErr_Restore", "void", kind, error, f.value("ptr", 0))
    f.do("ret i32 -1")

    f = Function(unit, "poll_signals", {"frame": "ptr"}, "i32", flags="")
    thread = f.call("PyThread_get_thread_ident", f"i{8 * ctypes.sizeof(ctypes.c_ulong)}").resize("i64")
    _return_if(thread.compare("ne", _read(_state(f), _MAIN_THREAD, "i64")), lambda: "i32 0")
    gil = f.call("PyGILState_Ensure", "i32")
    status = f.call("PyErr_CheckSignals", "i32")
    with f.when(status.compare("ne", 0)):
        kind, error, trace = parts = [f.alloca(abi.WORD) for _ in range(3)]
        f.call("PyErr_Fetch", "void", *parts)
        f.call("PyErr_NormalizeException", "void", *parts)
        f.call("Py_AddPendingCall", "i32", Value(f, "ptr", 1, "@raise_later"), f.load(error, "ptr"))
        f.call("Py_DecRef", "void", f.load(kind, "ptr"))
        f.call("Py_DecRef", "void", f.load(trace, "ptr"))
    f.call("PyGILState_Release", "void", gil)
    f.do(f"ret {status}")


def _swap_float_mode(f: Function, mode: Value | None) -> Value:
    """XLA's threads flush subnormals. None asks for IEEE's mode. Gives the one that was set."""
    if not f.unit.machine.is_x86:
        old = f.call("llvm.aarch64.get.fpcr", "i64")
        f.call("llvm.aarch64.set.fpcr", "void", f.value("i64", 0 if mode is None else mode))
        return old
    memory = f.alloca(abi.WORD)
    f.call("llvm.x86.sse.stmxcsr", "void", memory)
    old = f.load(memory, "i32")
    f.store(memory, f.value("i32", _MXCSR_DEFAULT if mode is None else mode))
    f.call("llvm.x86.sse.ldmxcsr", "void", memory)
    return old


def _error(call: Value, message: Value) -> Value:
    f = call.function
    arguments = f.alloca(4 * abi.WORD)
    fields = f.value("i64", _ERROR_BYTES), f.value("ptr", 0), message, f.value("i32", _INTERNAL_ERROR)
    for number, field in enumerate(fields):
        f.store(_word(arguments, number), field)
    return f.call(_field(_field(call, _CALL_API), _API_CREATE_ERROR), "ptr", arguments)


def _tell_version(extension: Value) -> Value:
    f = extension.function
    metadata = _field(extension, _EXTENSION_METADATA)
    version = metadata.offset(_METADATA_VERSION)
    f.store(version, f.vector("i64", [_VERSION_BYTES, 0]))
    f.store(_word(version, 2), f.vector("i32", _API_VERSION))
    f.store(metadata.offset(_METADATA_TRAITS), f.value("i32", 0))
    return f.value("ptr", 0)


def _fill_frame(call: Value, record: Value, block: Value) -> Value:
    f = call.function
    frame = block.offset(_FRAME_OFFSET)
    with f.loop(-_HEADER_WORDS, _read(record, _WORDS, "i64")) as word:
        f.store(_word(frame, word.index), _read(record, word.index))
    for field in (abi.ARENA, abi.SCRATCH, abi.SHARED):
        f.store(_word(frame, field), block.offset(_read(record, field, "i64")))
    f.store(_word(frame, _MESSAGE), _text(f, _STOPPED))
    slots = _word(frame, abi.SLOTS)
    for counted, listed in ((_ARGUMENTS, _CALL_ARGUMENTS), (_RESULTS, _CALL_RESULTS)):
        count = _read(record, counted, "i64")
        buffers = _field(call, listed)
        with f.loop(0, count) as at:
            f.store(_word(slots, at.index), _field(_read(buffers, at.index), _BUFFER_DATA))
        slots = _word(slots, count)
    return frame


def _define_handler(unit: Unit) -> None:
    f = Function(unit, "handler", {"call": "ptr"}, "ptr", flags="")
    (call,) = f.parameters
    extension = _field(call, _CALL_EXTENSION)
    with f.when(extension.compare("ne", 0)):
        asks = _field(extension, _EXTENSION_TYPE, "i32").equals(_ASKS_FOR_METADATA)
        _return_if(asks, lambda: _tell_version(extension))

    attribute = _read(_field(call, _CALL_ATTRIBUTES), 0)
    handle = f.load(_field(attribute, _SCALAR_VALUE), "i64")
    entry = _word(_state(f), (handle & (2**_INDEX_BITS - 1)) * 2 + _TABLE)
    record = _read(entry, 1)
    is_unknown = _read(entry, 0, "i64").compare("ne", handle) | record.equals(0)
    _return_if(is_unknown, lambda: _error(call, _text(f, _UNKNOWN)))
    block = f.call("take_block", "ptr", _read(record, _BYTES, "i64"))
    _return_if(block.equals(0), lambda: _error(call, _text(f, _NO_MEMORY)))

    frame = _fill_frame(call, record, block)
    their_mode = _swap_float_mode(f, None)
    status = f.call(_read(record, _MAIN), "i32", frame)
    _swap_float_mode(f, their_mode)
    with f.when(status.compare("ne", 0), [f.value("ptr", 0)]) as outcome:
        outcome.carried = [_error(call, _read(frame, _MESSAGE))]
    f.call("give_back", "void", block)
    f.do(f"ret {outcome.carried[0]}")


def _define(unit: Unit) -> None:
    unit.globals[_STATE] = f"@{_STATE} = external global i64"
    _define_blocks(unit)
    _define_services(unit)
    _define_handler(unit)


class Handler:
    """Its code and its table are never freed. Of the table, only the pages that are written take memory."""

    def __init__(self) -> None:
        self._words = np.zeros(_TABLE + 2 * 2**_INDEX_BITS, np.int64)
        self._words[_MAIN_THREAD] = threading.main_thread().ident or 0
        self._entries = self._words[_TABLE:].reshape(-1, 2)
        self._unused = iter(range(len(self._entries)))
        self._released: list[int] = []
        imports = python_symbols(
            *("PyMem_RawMalloc", "PyMem_RawFree", "PyThread_get_thread_ident", "PyGILState_Ensure"),
            *("PyGILState_Release", "PyErr_CheckSignals", "PyErr_Fetch", "PyErr_NormalizeException"),
            *("PyErr_Restore", "PyObject_Type", "Py_AddPendingCall", "Py_DecRef"),
        )
        code = load_for_good(_define, imports | {_STATE: self._words.ctypes.data})
        self.address = code.address("handler")
        self.services = {abi.POLL: code.address("poll_signals"), abi.HOST_STEP: code.address("host_step")}
        self._free_idle_blocks = ctypes.CFUNCTYPE(None)(code.address("free_idle_blocks"))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def add(self, record: int) -> int:
        """A new handle for the record at this address."""
        try:
            index = self._released.pop()
        except IndexError:
            index = next(self._unused, None)
        if index is None:
            raise TooLarge(f"more than {len(self._entries):,} compiled functions are alive")
        handle = secrets.randbits(63 - _INDEX_BITS) << _INDEX_BITS | index
        self._entries[index] = handle, record
        return handle

    def remove(self, handle: int, nbytes: int) -> None:
        """The idle blocks may have grown for this program alone, so they go with a large one."""
        index = handle % len(self._entries)
        self._entries[index] = 0
        self._released.append(index)
        if nbytes > PRIVATE_UP_TO:
            self._free_idle_blocks()


_handlers: dict[None, Handler] = {}


def the_handler() -> Handler:
    """Threads that race to make it agree on one."""
    return _handlers.get(None) or _handlers.setdefault(None, Handler())


class XlaCallable:
    """A program that XLA can call by its `handle`, for as long as this object lives.

    The custom call's operands start with the program's arguments, and its results with the program's.
    """

    def __init__(self, runner: NativeRunner, plan: Plan | None) -> None:
        self.runner = runner
        artifact = runner.artifact
        manifest = artifact.manifest
        words = abi.SLOTS + manifest.arguments + len(manifest.results) + len(artifact.constants) + manifest.fed_slots
        arena = aligned_size(_FRAME_OFFSET + abi.WORD * words)
        nbytes = arena + sum(memory_sizes(artifact))
        fields = frame_fields(artifact, arena) | the_handler().services
        fields |= {_MAIN: runner.main, _ARGUMENTS: manifest.arguments, _RESULTS: len(manifest.results)}
        fields |= {_WORDS: words, _BYTES: nbytes}
        if manifest.host_steps:
            assert plan is not None
            self._callback = _HOST_STEP(_Host(runner, plan, words))
            fields[_CALLBACK] = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        if manifest.is_threaded:
            the_pool().start()
        self._record = np.zeros(_HEADER_WORDS + words, np.int64)
        for field, value in fields.items():
            self._record[_HEADER_WORDS + field] = value
        self.handle = the_handler().add(self._record[_HEADER_WORDS:].ctypes.data)
        weakref.finalize(self, the_handler().remove, self.handle, nbytes).atexit = False


_HOST_STEP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


def _memory_at(address: int, nbytes: int) -> np.ndarray:
    memory: Any = (ctypes.c_char * nbytes).from_address(address) if nbytes else bytearray()
    return np.frombuffer(memory, np.uint8)


class _Buffers:
    """The arguments and the results of whichever call has this frame. Each becomes an array when it is asked for."""

    def __init__(self, plan: Plan, slots: np.ndarray) -> None:
        self._shapes = [buffer.shape for buffer in (*plan.arguments, *plan.results)]
        self._slots = slots

    def __getitem__(self, slot: int) -> np.ndarray:
        shape = self._shapes[slot]
        memory = _memory_at(int(self._slots[slot]), shape.nbytes)
        return unflatten(memory.view(shape.dtype), shape.dims, order_of(shape))


class _Host:
    """Runs a program's host steps. What one raises becomes the text of XLA's error, as with JAX's own callbacks."""

    def __init__(self, runner: NativeRunner, plan: Plan, words: int) -> None:
        @functools.lru_cache(maxsize=_IDLE_BLOCKS)
        def set_up(frame: int) -> tuple[np.ndarray, HostSteps, _Buffers]:
            whole = _memory_at(frame - abi.WORD * _HEADER_WORDS, abi.WORD * (_HEADER_WORDS + words)).view(np.int64)
            header, fields = np.split(whole, [_HEADER_WORDS])
            arena = _memory_at(int(fields[abi.ARENA]), runner.artifact.manifest.arena_bytes)
            slots = fields[abi.SLOTS :]
            return header, HostSteps(plan, runner.artifact, arena, slots), _Buffers(plan, slots)

        self._set_up = set_up
        self._messages: dict[int, np.ndarray] = {}  # the latest of each frame

    def __call__(self, frame: int, number: int) -> None:
        header, steps, buffers = self._set_up(frame)
        try:
            steps(number, buffers)  # pyright: ignore[reportArgumentType]
        except BaseException:
            text = f"error calling callback: {traceback.format_exc()}".replace("\0", "")
            self._messages[frame] = np.frombuffer(text.encode(errors="replace") + b"\0", np.uint8)
            header[_MESSAGE] = self._messages[frame].ctypes.data
        else:
            header[_FAILED] = 0
