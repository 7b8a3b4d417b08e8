"""The code of our one handler for XLA, which runs any program on XLA's buffers with no Python.

A custom call names its program by a handle, and the handler finds the program's `Record` in a table. It takes a
`CallBlock` of memory from the idle ones, copies the record's frame into it, points the slots at XLA's buffers, and
calls the code.

    a block:  CallBlock | Header | frame | arena | scratch | shared
"""

from __future__ import annotations

import ctypes
from ctypes import c_int64, c_void_p

from ...ir.support.platform import huge_page_advice
from ..host.workspaces import KEPT_UP_TO
from ..llvm import abi
from ..llvm.structs import Fields, struct
from ..llvm.writer import Function, Operand, Unit, Value
from ..native.calls import HEADER_WORDS, Header
from . import api, interrupts

IDLE_BLOCKS = 16
INDEX_BITS = 18  # of a handle. The rest are random, so that one of another process, or of freed code, finds nothing.
STATE = "handler.state"
RUN = "calls.run"

# `frame` is a model for each call's, header included. It has offsets in a block where that has addresses.
Record = struct("Record", frame=c_void_p, words=c_int64, nbytes=c_int64, limits=interrupts.Limits)
CallBlock = struct(
    "CallBlock", allocated=c_void_p, capacity=c_int64, record=c_void_p, message=c_void_p, watch=interrupts.Watch
)
TableRow = struct("TableRow", handle=c_int64, record=c_void_p, executables=c_int64)
State = struct(
    "State",
    memory_limit=c_int64,
    type_id=c_int64,  # which XLA gives to our rows, as the state of its custom calls
    type_info=api.TypeInfo,
    idle=c_void_p * IDLE_BLOCKS,
    table=c_void_p,
)
FRAME_OFFSET = ctypes.sizeof(CallBlock) + ctypes.sizeof(Header)

_PAGE = 4096
_HUGE_FROM = 1 << 22  # bytes, as for NumPy's arrays

_UNKNOWN = "this program calls minormajor's code of another process, or code that was freed: lower it again"
_NO_MEMORY = "Out of memory allocating minormajor's workspace"
_STOPPED = "Ctrl-C stopped the program"


def _state(f: Function) -> Fields:
    return Fields(State, f.external(STATE))


def _item(array: Value, number: Operand) -> Value:
    return array.function.load(array.offset(number, "ptr"), "ptr")


def _exchange_idle(f: Function, number: Value, block: Value) -> Value:
    return f.atomic("xchg", _state(f).address_of("idle").offset(number, "ptr"), block)


def _free(block: Value) -> None:
    f = block.function
    with f.when(block.compare("ne", 0)):
        f.call("PyMem_RawFree", "void", Fields(CallBlock, block)["allocated"])


def _define_blocks(unit: Unit) -> None:
    """Each idle place holds a block or nothing, and is only ever exchanged, so no two calls can get one block."""
    f = Function(unit, "take_block", {"nbytes": "i64"}, "ptr")
    (nbytes,) = f.parameters
    nothing = f.value("ptr", 0)
    with f.loop(0, IDLE_BLOCKS) as place:
        block = _exchange_idle(f, place.index, nothing)
        with f.when(block.compare("ne", 0)):
            f.ret_if(Fields(CallBlock, block)["capacity"] >= nbytes, lambda: block)
            _free(block)  # it makes way for a larger one
    f.ret_if(nbytes > _state(f)["memory_limit"], lambda: nothing)
    allocated = f.call("PyMem_RawMalloc", "ptr", nbytes + _PAGE)
    f.ret_if(allocated.equals(0), lambda: nothing)
    fresh = Fields(CallBlock, allocated.offset(-allocated.cast("ptrtoint", "i64") & (_PAGE - 1)))
    if advice := huge_page_advice():
        with f.when(nbytes >= _HUGE_FROM):
            f.call("madvise", "i32", fresh.pointer, nbytes, f.value("i32", advice))
    fresh["allocated"] = allocated
    fresh["capacity"] = nbytes
    f.ret(fresh.pointer)

    f = Function(unit, "give_back", {"block": "ptr"})
    (block,) = f.parameters
    places = (Fields(CallBlock, block)["capacity"] <= KEPT_UP_TO).select(IDLE_BLOCKS, 0)
    with f.loop(0, places, carried=[block]) as place:  # the others move up, so that the warmest is taken first
        place.carried = [_exchange_idle(f, place.index, place.carried[0])]
        f.ret_if(place.carried[0].equals(0))
    _free(place.carried[0])
    f.ret()

    f = Function(unit, "free_idle_blocks", {}, flags="")
    with f.loop(0, IDLE_BLOCKS) as place:
        _free(_exchange_idle(f, place.index, f.value("ptr", 0)))
    f.ret()


def _call_api(call: Fields, function: str, layout: type[ctypes.Structure], **fields: Operand) -> Value:
    f = call.pointer.function
    arguments = Fields.on_stack(f, layout, struct_size=ctypes.sizeof(layout), **fields)
    return f.call(Fields(api.Api, call["api"])[function], "ptr", arguments.pointer)


def _error(call: Fields, code: Operand, message: Value | str) -> Value:
    f = call.pointer.function
    text = f.table("message", message.encode() + b"\0") if isinstance(message, str) else message
    return _call_api(call, "create_error", api.CreateError, message=text, code=code)


def _tell_metadata(extension: Fields) -> Value:
    f = extension.pointer.function
    metadata = Fields(api.Metadata, extension["metadata"])
    metadata["version.struct_size"] = ctypes.sizeof(api.Version)
    metadata["version.extension"] = 0
    metadata["version.major"] = api.MAJOR_VERSION
    metadata["version.minor"] = api.MINOR_VERSION
    metadata["traits"] = 0
    metadata["state_type"] = _state(f)["type_id"]
    return f.value("ptr", 0)


def _hold(call: Fields, row: Fields) -> Value:
    """XLA deletes the state with its executable, which outlives every call that waits in its queue."""
    f = call.pointer.function
    f.atomic("add", row.address_of("executables"), 1)
    state = {"stage": api.INSTANTIATE, "type": _state(f).address_of("type_id"), "state": row.pointer}
    return _call_api(call, "set_state", api.SetState, context=call["context"], **state)


def _fill_frame(call: Fields, record: Fields, block: Value) -> Value:
    f = block.function
    frame = block.offset(FRAME_OFFSET)
    model = record["frame"]
    with f.loop(-HEADER_WORDS, record["words"]) as word:
        f.store(frame.offset(word.index, "ptr"), _item(model, word.index))
    for field in (abi.ARENA, abi.SCRATCH, abi.SHARED):
        f.store(frame.offset(field, "ptr"), block.offset(f.load(model.offset(field, "ptr"), "i64")))
    header = Fields(Header, block.offset(ctypes.sizeof(CallBlock)))
    slots = frame.offset(abi.SLOTS, "ptr")
    for side in ("arguments", "results"):
        count = header[side]
        buffers = call[f"{side}.items"]
        with f.loop(0, count) as at:
            f.store(slots.offset(at.index, "ptr"), Fields(api.XlaBuffer, _item(buffers, at.index))["data"])
        slots = slots.offset(count, "ptr")
    return frame


def _execute(call: Fields, record: Fields) -> Value:
    f = call.pointer.function
    block = Fields(CallBlock, f.call("take_block", "ptr", record["nbytes"]))
    f.ret_if(block.pointer.equals(0), lambda: _error(call, api.RESOURCE_EXHAUSTED, _NO_MEMORY))
    block["record"] = record.pointer
    block["message"] = 0
    watch = Fields(interrupts.Watch, block.address_of("watch"))
    interrupts.begin(watch)
    failed = f.call(RUN, "i32", _fill_frame(call, record, block.pointer)).compare("ne", 0)
    with f.when(~failed):
        interrupts.note_end(watch, Fields(interrupts.Limits, record.address_of("limits")))
    with f.when(failed, [f.value("ptr", 0)]) as outcome:
        gil = f.call("PyGILState_Ensure", "i32")
        f.call("PyErr_Clear", "void")  # Ctrl-C may strike before a host step can catch it
        f.call("PyGILState_Release", "void", gil)
        was_stopped = block["message"].equals(0)
        code = was_stopped.select(f.value("i32", api.CANCELLED), api.INTERNAL)
        message = was_stopped.select(f.table("message", _STOPPED.encode() + b"\0"), block["message"])
        outcome.carried = [_error(call, code, message)]
    f.call("give_back", "void", block.pointer)
    return outcome.carried[0]


def _define_handler(unit: Unit) -> None:
    f = Function(unit, "handler", {"call": "ptr"}, "ptr", flags="")
    call = Fields(api.CallFrame, *f.parameters)
    extension = Fields(api.Extension, call["extension"])
    with f.when(extension.pointer.compare("ne", 0)):
        f.ret_if(extension["type"].equals(api.ASKS_FOR_METADATA), lambda: _tell_metadata(extension))
    handle = f.load(Fields(api.Scalar, _item(call["attributes.items"], 0))["value"], "i64")
    row = Fields(TableRow, _state(f)["table"].offset((handle & (2**INDEX_BITS - 1)) * ctypes.sizeof(TableRow)))
    is_unknown = row["handle"].compare("ne", handle) | handle.equals(0)
    f.ret_if(is_unknown, lambda: _error(call, api.NOT_FOUND, _UNKNOWN))
    f.ret_if(call["stage"].equals(api.INSTANTIATE), lambda: _hold(call, row))
    f.ret(_execute(call, Fields(Record, row["record"])))

    f = Function(unit, "release", {"row": "ptr"}, flags="")
    f.atomic("sub", Fields(TableRow, *f.parameters).address_of("executables"), 1)
    f.ret()


def _define_poll(unit: Unit) -> None:
    f = Function(unit, "poll_interrupts", {"frame": "ptr"}, "i32", flags="")
    block = Fields(CallBlock, f.parameters[0].offset(-FRAME_OFFSET))
    limits = Fields(interrupts.Limits, Fields(Record, block["record"]).address_of("limits"))
    interrupts.poll(Fields(interrupts.Watch, block.address_of("watch")), limits)


def define(unit: Unit) -> None:
    interrupts.define(unit)
    _define_blocks(unit)
    _define_poll(unit)
    _define_handler(unit)
