"""What every call of a program goes through, whether it comes from Python or from XLA.

The caller keeps a `Header` just before the call's frame. `run` gives the program IEEE's floating-point mode, and
`host_step` is its way back into Python. Around its calls of LAPACK, `count_callers` holds BLAS to one thread.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from ..host.blas import Hold
from ..linalg.symbols import blas_hold
from ..llvm import abi
from ..llvm.cpu import swap_float_mode
from ..llvm.structs import Fields, struct
from ..llvm.writer import Function, Unit, Value
from .linking import load_for_good, python_symbols

Header = struct(
    "Header",
    main=c_void_p,
    arguments=c_int64,
    results=c_int64,
    releases_gil=c_int64,
    on_host=c_void_p,  # a Python function of a step's number, the frame and `arrays`. It gives None if all went well.
    arrays=c_void_p,  # the tuple of the call's arguments and results, or None if XLA holds them
)
HEADER_WORDS = ctypes.sizeof(Header) // abi.WORD

_TUPLE_ITEMS = tuple.__basicsize__  # where CPython keeps them
_ARRAY_DATA = object.__basicsize__  # and NumPy an array's address


class Entries(NamedTuple):
    from_python: Callable[[int, Sequence[np.ndarray]], None]  # raises what a service has raised
    run: int
    host_step: int
    handle_signals: int


def header_of(frame: Value) -> Fields:
    return Fields(Header, frame.offset(-ctypes.sizeof(Header)))


def _define_run(unit: Unit) -> None:
    f = Function(unit, "run", {"frame": "ptr"}, "i32", flags="")
    (frame,) = f.parameters
    their_mode = swap_float_mode(f)
    status = f.call(header_of(frame)["main"], "i32", frame)
    swap_float_mode(f, their_mode)
    f.ret(status)


def _define_from_python(unit: Unit) -> None:
    f = Function(unit, "from_python", {"frame": "ptr", "arrays": "ptr"}, flags="")
    frame, arrays = f.parameters
    header = header_of(frame)
    header["arrays"] = arrays
    with f.loop(0, header["arguments"] + header["results"], name="slot") as loop:
        array = f.load(arrays.offset(loop.index * abi.WORD + _TUPLE_ITEMS), "ptr")
        f.store(frame.offset((loop.index + abi.SLOTS) * abi.WORD), f.load(array.offset(_ARRAY_DATA), "ptr"))
    releases = header["releases_gil"] > 0
    with f.when(releases, [f.value("ptr", 0)]) as saved:
        saved.carried = [f.call("PyEval_SaveThread", "ptr")]
    f.call("run", "i32", frame)
    with f.when(releases):
        f.call("PyEval_RestoreThread", "void", saved.carried[0])
    f.ret()


def _define_handle_signals(unit: Unit) -> None:
    f = Function(unit, "handle_signals", {"frame": "ptr"}, "i32", flags="")
    gil = f.call("PyGILState_Ensure", "i32")
    status = f.call("PyErr_CheckSignals", "i32")
    f.call("PyGILState_Release", "void", gil)
    f.ret(status)


def _define_host_step(unit: Unit) -> None:
    f = Function(unit, "host_step", {"frame": "ptr", "number": "i64"}, "i32", flags="")
    frame, number = f.parameters
    header = header_of(frame)
    gil = f.call("PyGILState_Ensure", "i32")
    boxed = [f.call("PyLong_FromLongLong", "ptr", number), f.call("PyLong_FromVoidPtr", "ptr", frame)]
    arguments = [*boxed, header["arrays"]]
    listed = f.on_stack(*arguments)
    count = f.value("i64", len(arguments))
    result = f.call("PyObject_Vectorcall", "ptr", header["on_host"], listed, count, f.value("ptr", 0))
    for reference in (*boxed, result):
        f.call("Py_DecRef", "void", reference)
    f.call("PyGILState_Release", "void", gil)
    f.ret(result.compare("ne", f.external("python.None")).resize("i32"))


def _define(unit: Unit) -> None:
    _define_run(unit)
    _define_from_python(unit)
    _define_handle_signals(unit)
    _define_host_step(unit)


@functools.cache
def the_entries() -> Entries:
    imports = python_symbols(
        *("PyEval_SaveThread", "PyEval_RestoreThread", "PyGILState_Ensure", "PyGILState_Release"),
        *("PyErr_CheckSignals", "PyLong_FromLongLong", "PyLong_FromVoidPtr", "PyObject_Vectorcall", "Py_DecRef"),
    )
    code = load_for_good(_define, imports | {"python.None": id(None)})
    from_python = ctypes.PYFUNCTYPE(None, c_void_p, ctypes.py_object)(code.address("from_python"))
    return Entries(from_python, *map(code.address, Entries._fields[1:]))


def _define_count_callers(has_hold: bool, unit: Unit) -> None:
    """`Hold.count`, with no GIL."""
    f = Function(unit, "count_callers", {"change": "i64"}, flags="")
    if not has_hold:
        return f.ret()
    hold = Fields(Hold, f.external("hold"))
    wait, locked = map(f.label, ("wait", "locked"))
    f.jump(wait)
    f.begin(wait)
    f.branch(f.atomic("xchg", hold.address_of("lock"), 1).equals(0), locked, wait)
    f.begin(locked)
    threads = f.call("read_threads", "i32").resize("i64")
    with f.when(hold["inside"].equals(0)):
        hold["saved"] = threads
        with f.when(threads > 1):
            f.call("write_threads", "void", f.value("i32", 1))
    hold["inside"] += f.parameters[0]
    with f.when(hold["inside"].equals(0) & threads.equals(1) & (hold["saved"] > 1)):
        f.call("write_threads", "void", hold["saved"].resize("i32"))
    f.atomic("xchg", hold.address_of("lock"), 0)
    f.ret()


@functools.cache
def address_of(name: str) -> int:
    """Of `count_callers`, which is compiled when the first program needs it."""
    if (hold := blas_hold()) is None:
        return load_for_good(functools.partial(_define_count_callers, False), {}).address(name)
    read, write = (ctypes.cast(function, c_void_p).value or 0 for function in (hold.read, hold.write))
    imports = {"hold": ctypes.addressof(hold), "read_threads": read, "write_threads": write}
    hold.hand_over(address := load_for_good(functools.partial(_define_count_callers, True), imports).address(name))
    return address
