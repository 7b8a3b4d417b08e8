"""CPython's side of a native call: arrays to addresses, the GIL, Ctrl-C, and the way back into Python.

It keeps a few words of its own just before each frame.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..llvm import abi
from ..llvm.writer import Function, Unit, Value
from .linking import load_for_good, python_symbols

# By their offsets from the frame, in words. OBJECTS is the tuple of the call's arguments and results.
HEADER_WORDS = 5
MAIN, OBJECT_COUNT, RELEASES_GIL, CALLBACK, OBJECTS = range(-HEADER_WORDS, 0)

_TUPLE_ITEMS = tuple.__basicsize__  # where CPython keeps them
_ARRAY_DATA = object.__basicsize__  # and NumPy an array's address


class Shim(NamedTuple):
    enter: Callable[[int, Sequence[np.ndarray]], None]  # raises what a service has raised
    poll: int
    host_step: int


def _word(frame: Value, number: int, element: str = "ptr") -> Value:
    return frame.function.load(frame.offset(abi.WORD * number), element)


def _define_enter(unit: Unit) -> None:
    f = Function(unit, "enter", {"frame": "ptr", "objects": "ptr"}, flags="")
    frame, objects = f.parameters
    f.store(frame.offset(abi.WORD * OBJECTS), objects)
    with f.loop(0, _word(frame, OBJECT_COUNT, "i64"), name="object") as loop:
        array = f.load(objects.offset(loop.index * abi.WORD + _TUPLE_ITEMS), "ptr")
        f.store(frame.offset((loop.index + abi.SLOTS) * abi.WORD), f.load(array.offset(_ARRAY_DATA), "ptr"))
    releases = _word(frame, RELEASES_GIL, "i64") > 0
    with f.when(releases, [f.value("ptr", 0)]) as saved:
        saved.carried = [f.call("PyEval_SaveThread", "ptr")]
    f.call(_word(frame, MAIN), "i32", frame)
    with f.when(releases):
        f.call("PyEval_RestoreThread", "void", saved.carried[0])
    f.do("ret void")


def _define_poll(unit: Unit) -> None:
    f = Function(unit, "poll_signals", {"frame": "ptr"}, "i32", flags="")
    state = f.call("PyGILState_Ensure", "i32")
    status = f.call("PyErr_CheckSignals", "i32")
    f.call("PyGILState_Release", "void", state)
    f.do(f"ret {status}")


def _define_host_step(unit: Unit) -> None:
    """`callback(number, objects)`"""
    f = Function(unit, "host_step", {"frame": "ptr", "number": "i64"}, "i32", flags="")
    frame, number = f.parameters
    state = f.call("PyGILState_Ensure", "i32")
    boxed = f.call("PyLong_FromLongLong", "ptr", number)
    arguments = f.alloca(2 * abi.WORD)
    f.store(arguments, boxed)
    f.store(arguments.offset(abi.WORD), _word(frame, OBJECTS))
    no_keywords = f.value("ptr", 0)
    result = f.call("PyObject_Vectorcall", "ptr", _word(frame, CALLBACK), arguments, f.value("i64", 2), no_keywords)
    f.call("Py_DecRef", "void", boxed)
    f.call("Py_DecRef", "void", result)
    f.call("PyGILState_Release", "void", state)
    f.do(f"ret {result.equals(0).resize('i32')}")


def _define(unit: Unit) -> None:
    _define_enter(unit)
    _define_poll(unit)
    _define_host_step(unit)


@functools.cache
def the_shim() -> Shim:
    imports = python_symbols(
        *("PyEval_SaveThread", "PyEval_RestoreThread", "PyGILState_Ensure", "PyGILState_Release"),
        *("PyErr_CheckSignals", "PyLong_FromLongLong", "PyObject_Vectorcall", "Py_DecRef"),
    )
    code = load_for_good(_define, imports)
    enter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(code.address("enter"))
    return Shim(enter, code.address("poll_signals"), code.address("host_step"))
