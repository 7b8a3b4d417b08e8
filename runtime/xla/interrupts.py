"""Ctrl-C during a call that XLA makes.

As under `jax.jit`, no handler runs inside the call, and the call goes on: its results may be all that is left of a
training run. But a loop may never end, so a call is stopped when all of these hold:

- Ctrl-C was pressed during the call: once if it has a loop of unknown trips, and twice otherwise.
- That was some seconds ago, and the call has done twice the work of any call of this program that ended.
- The program leaves SIGINT to Python's default handler, and so has no plan of its own for it.

To see Ctrl-C from XLA's thread, we put a handler in C before Python's, which counts and passes the signal on.
"""

from __future__ import annotations

import _signal  # pyright: ignore[reportMissingImports]
import ctypes
import signal
from ctypes import c_int64, c_void_p

from ..llvm.structs import Fields, struct
from ..llvm.writer import Function, Unit, Value
from ..native.linking import python_symbols

_GRACE = 3  # seconds, on a clock that counts whole ones
_PATIENCE = 2  # times the work of the longest call so far

_Signals = struct("Signals", count=c_int64, pythons_handler=c_void_p, handler_of=c_void_p, default_handler=c_void_p)
# `_signal.getsignal` is in C, so calling it runs no handler.
_signals = _Signals(handler_of=id(_signal.getsignal), default_handler=id(signal.default_int_handler))
_SIGNALS = "interrupts.signals"

Limits = struct("Limits", presses=c_int64, most_polls=c_int64)  # of a program
Watch = struct("Watch", count_at_start=c_int64, noticed_at=c_int64, polls=c_int64)  # of one call

_current_handler = ctypes.PYFUNCTYPE(c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def imports() -> dict[str, int]:
    names = ("PyOS_getsig", "PyOS_setsig", "PyGILState_Ensure", "PyGILState_Release", "PyLong_FromLongLong")
    return python_symbols(*names, "PyObject_CallOneArg", "Py_DecRef") | {_SIGNALS: ctypes.addressof(_signals)}


def find_pythons_handler() -> None:
    """Python has one handler in C for all of those in Python. Ours never takes the place of any other."""
    if not _signals.pythons_handler and callable(signal.getsignal(signal.SIGINT)):
        _signals.pythons_handler = _current_handler(signal.SIGINT)


def define(unit: Unit) -> None:
    f = Function(unit, "count_interrupt", {"signal": "i32"})
    signals = Fields(_Signals, f.external(_SIGNALS))
    f.atomic("add", signals.address_of("count"), 1)
    f.call(signals["pythons_handler"], "void", *f.parameters)
    f.ret()

    f = Function(unit, "listen", {}, flags="")  # `signal.signal` undoes it, as a notebook does for each cell
    pythons = Fields(_Signals, f.external(_SIGNALS))["pythons_handler"]
    number = f.value("i32", signal.SIGINT)
    with f.when(pythons.compare("ne", 0) & f.call("PyOS_getsig", "ptr", number).equals(pythons)):
        f.call("PyOS_setsig", "ptr", number, Value(f, "ptr", 1, "@count_interrupt"))
    f.ret()


def begin(watch: Fields) -> None:
    watch["count_at_start"] = Fields(_Signals, watch.pointer.function.external(_SIGNALS))["count"]
    watch["noticed_at"] = 0
    watch["polls"] = 0


def note_end(watch: Fields, limits: Fields) -> None:
    with watch.pointer.function.when(watch["polls"] > limits["most_polls"]):
        limits["most_polls"] = watch["polls"]


def poll(watch: Fields, limits: Fields) -> None:
    """The body of a function that gives whether to stop."""
    f = watch.pointer.function
    signals = Fields(_Signals, f.external(_SIGNALS))
    go_on = f.value("i32", 0)
    f.call("listen", "void")
    watch["polls"] += 1
    f.ret_if(signals["count"] - watch["count_at_start"] < limits["presses"], lambda: go_on)
    now = f.call("time", "i64", f.value("ptr", 0))
    with f.when(watch["noticed_at"].equals(0)):
        watch["noticed_at"] = now
    f.ret_if((now - watch["noticed_at"] < _GRACE) | (watch["polls"] <= limits["most_polls"] * _PATIENCE), lambda: go_on)
    gil = f.call("PyGILState_Ensure", "i32")
    number = f.call("PyLong_FromLongLong", "ptr", f.value("i64", signal.SIGINT))
    handler = f.call("PyObject_CallOneArg", "ptr", signals["handler_of"], number)
    for reference in (number, handler):
        f.call("Py_DecRef", "void", reference)
    f.call("PyGILState_Release", "void", gil)
    f.ret(handler.equals(signals["default_handler"]).resize("i32"))
