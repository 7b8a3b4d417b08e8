"""A planned module as one native call, loops and branches included. What has no kernel calls back into NumPy."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.module import Module
from ...ir.plan.buffers import Buffer, Move
from ...ir.plan.tiling import Kernel, only_names_memory, space_of
from ...ir.types.dtypes import PRED
from ...ir.types.layout import ceil_div, laid_out
from ...ir.types.shape import order_of
from ...ir.values.literal import values_of
from ...ir.values.memory import empty
from ..llvm import pool as threads
from ..llvm.engine import MachineCode, host_features, provide
from ..llvm.writer import Function, Unit, Value
from ..loops.launcher import Launcher, has_kernel
from ..products import dots as products
from .workspace import ARENA, CALLBACK, OBJECTS, SLOTS, WORK, Needs, Workspace

_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__  # where CPython and NumPy keep them
_TINY = 64  # elements
_STEPS_PER_FUNCTION = 64  # LLVM is not linear in the size of one
_POLL_EVERY = 1 << 25  # elements of work, between two looks for Ctrl-C
_KEEP_GIL_BELOW = 1 << 15
_Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)


class NativeProgram:
    """Each call borrows a workspace, so that threads may call one program at once."""

    def __init__(self, module: Module) -> None:
        writer = _Writer(module)
        self.source = str(writer.unit)
        self._code = MachineCode(self.source, writer.unit.features)
        self._entry = _Entry(self._code.address("main"))
        launcher = writer.launcher
        self._threaded, self._makers = launcher.threaded, [_maker(buffer) for buffer in module._result_buffers]
        sizes = module._arena_bytes or 0, launcher.scratch_bytes, launcher.shared_bytes
        self._needs = Needs(*sizes, writer.slots, writer.constants, writer.callbacks)
        self._idle: list[Workspace] = []

    def run(self, *leaves: np.ndarray) -> Sequence[np.ndarray]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._needs)
        if self._threaded:
            threads.ensure_started()
        results = [make(leaves) for make in self._makers]
        self._entry(workspace.address, (*leaves, *results))
        if workspace.reusable:
            self._idle.append(workspace)
        return results

    __call__ = run


def _maker(result: Buffer) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
    shape, dims, dtype = result.shape, result.shape.dims, result.shape.dtype
    if result.donor is not None:
        return operator.itemgetter(result.donor)
    if shape.nbytes < 1 << 12 and order_of(shape) == tuple(reversed(range(shape.rank))):
        return lambda _: np.empty(dims, dtype)
    return lambda _: empty(shape)


class _Writer:
    """Every function of the program takes the frame, and gives whether it was stopped by a Python exception."""

    def __init__(self, module: Module) -> None:
        self.unit = Unit(host_features())
        self.launcher = Launcher(self.unit)
        self.constants: dict[Buffer, np.ndarray] = {}
        self.callbacks: list[Instruction] = []
        self.work, self.polls = 0, False
        self.locals: dict[Buffer, Value] = {}  # buffers that the current loop keeps on the stack
        arguments = sum(len(shape.leaves()) for shape in module.parameter_shapes)
        self.slots = {buffer: arguments + buffer.index for buffer in module._result_buffers}
        self.slots |= {b: b.index for x in module._entry.parameters for b in x.buffers if b.kind == "argument"}
        self.objects = arguments + len(module._result_buffers)
        self._further_slots = itertools.count(self.objects)
        self.launcher.f = main = Function(self.unit, "main", {"frame": "ptr", "objects": "ptr"}, flags="")
        program = self._function("program", lambda: self._computation(module._entry))
        frame, objects = main.parameters
        main.store(frame.offset(8 * OBJECTS), objects)
        with main.loop(0, self.objects, name="object") as loop:
            array = main.load(objects.offset(loop.index * 8 + _TUPLE_ITEMS), "ptr")
            main.store(frame.offset((loop.index + SLOTS) * 8), main.load(array.offset(_ARRAY_DATA), "ptr"))
        saved = self._python("PyEval_SaveThread", "ptr") if self.polls or self.work >= _KEEP_GIL_BELOW else None
        main.call(program, "i1", frame)
        if saved is not None:
            self._python("PyEval_RestoreThread", "void", saved)
        main.do("ret void")

    def _python(self, name: str, result: str, *arguments: Value) -> Any:
        provide(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0)
        return self.f.call(name, result, *arguments)

    @property
    def f(self) -> Function:
        return self.launcher.f

    def _function(self, name: str, write: Callable[[], None]) -> str:
        outer, self.launcher.f = self.f, Function(self.unit, name, {"frame": "ptr"}, "i1")
        write()
        self.f.do("ret i1 0")
        inner, self.launcher.f = self.f, outer
        return inner.name

    def _stop_if(self, failed: Value) -> None:
        stop, go_on = self.f.label("stop"), self.f.label("go_on")
        self.f.branch(failed, stop, go_on, rarely=True)
        self.f.begin(stop)
        self.f.do("ret i1 1")
        self.f.begin(go_on)

    def _call(self, name: str, write: Callable[[], None]) -> None:
        callee = self._function(name, write)
        self._stop_if(self.f.call(callee, "i1", self.f.parameters[0]))

    def _pointer(self, buffer: Buffer) -> Value:
        whole, offset = (buffer.whole, buffer.index) if buffer.whole else (buffer, 0)
        if whole in self.locals:
            return self.locals[whole].offset(offset)
        if whole.kind in ("arena", "none"):
            return self.launcher.word(ARENA).offset(whole.index + offset)
        return self.launcher.word(SLOTS + self.slots[whole]).offset(offset)

    def _move(self, moves: Sequence[Move]) -> None:
        def copy(move: Move) -> None:
            self.launcher.copy(self._pointer(move.source), self._pointer(move.target), move.shape.nbytes)
            self.work += move.shape.size

        self._each(moves, copy)

    def _computation(self, computation: Computation) -> None:
        steps = []
        for x in computation:
            if x.op is ops.constant:
                values = laid_out(values_of(x.attrs["value"]), order_of(x.shape))
                self.constants[x.buffers[0]] = np.require(values, requirements=["ALIGNED"])
            elif not only_names_memory(x):
                steps.append(x)
            for buffer in x.buffers if x.op in (ops.constant, ops.infeed) else ():
                if buffer.kind != "arena":
                    self.slots.setdefault(buffer, next(self._further_slots))
        self._each(steps, self._step)
        self._move(computation.moves_out)

    def _each(self, steps: Sequence[Any], write: Callable[[Any], None]) -> None:
        """Many steps are spread over functions, since LLVM's time on one grows faster than its length."""
        if len(steps) <= _STEPS_PER_FUNCTION or self.locals:
            for step in steps:
                write(step)
            return
        size = max(ceil_div(len(steps), _STEPS_PER_FUNCTION), _STEPS_PER_FUNCTION)
        for start in range(0, len(steps), size):
            self._call("steps", functools.partial(self._each, steps[start : start + size], write))

    def _step(self, x: Instruction) -> None:
        self.f.comment(f"{x.shape} {x.op.name}, {x.location}")
        if x.op is ops.conditional and self.locals:
            return self._branches(x)
        if x.op in (ops.while_, ops.conditional):
            return self._call(x.op.name, functools.partial(self._loop if x.op is ops.while_ else self._branches, x))
        self.work += 16 + sum(leaf.size for y in (x, *x.operands) for leaf in y.shape.leaves())
        operands = [self._pointer(buffer) for operand in x.operands for buffer in operand.buffers]
        results = [self._pointer(buffer) for buffer in x.buffers]
        if has_kernel(x):
            touches_locals = any(buffer in self.locals for y in (x, *x.operands) for buffer in y.buffers)
            self.launcher.inlining = touches_locals and _is_tiny(x)
            self.launcher.kernel(x, operands, results)
            self.launcher.inlining = False
        elif not products.emit(self.launcher, x, operands, results):
            self._call_back(x)

    @contextlib.contextmanager
    def _holding_gil(self) -> Iterator[None]:
        state = self._python("PyGILState_Ensure", "i32")
        yield
        self._python("PyGILState_Release", "void", state)

    def _call_back(self, x: Instruction) -> None:
        f = self.f
        with self._holding_gil():
            number = self._python("PyLong_FromLongLong", "ptr", f.value("i64", len(self.callbacks)))
            arguments, count, keywords = f.alloca(16), f.value("i64", 2), f.value("ptr", 0)
            f.store(arguments, number)
            f.store(arguments.offset(8), self.launcher.word(OBJECTS))
            none = self._python("PyObject_Vectorcall", "ptr", self.launcher.word(CALLBACK), arguments, count, keywords)
            self._python("Py_DecRef", "void", number)
            self._python("Py_DecRef", "void", none)
        self.callbacks.append(x)
        self._stop_if(none.equals(0))

    def _loop(self, x: Instruction) -> None:
        f, (condition, body), before = self.f, x.regions, self.work
        self._move(body.moves_in)
        local = {buffer: f.alloca(buffer.nbytes) for buffer in _small_buffers(x)}
        state = [(self._pointer(buffer), local[buffer], buffer.nbytes) for buffer in x.buffers if buffer in local]
        for home, pointer, nbytes in state:
            self.launcher.copy(home, pointer, nbytes)
        self.locals = local
        test, repeat, done = f.label("test"), f.label("repeat"), f.label("done")
        f.jump(test)
        f.begin(test)
        self._computation(condition)
        f.branch(f.load(self._pointer(condition.root.buffers[0]), "i8").equals(0), done, repeat)
        f.begin(repeat)
        with f.scope():
            self._computation(body)
            self._poll(self.work - before + 16)
        f.jump(test)
        f.begin(done)
        self.locals = {}
        for home, pointer, nbytes in state:
            self.launcher.copy(pointer, home, nbytes)

    def _poll(self, work: int) -> None:
        """Count one round's work, and now and then let Python handle its signals."""
        f, counter, self.polls = self.f, self.f.parameters[0].offset(8 * WORK), True
        f.store(counter, total := f.load(counter, "i64") + work)
        with f.when(total > _POLL_EVERY, rarely=True):
            f.store(counter, f.value("i64", 0))
            with self._holding_gil():
                status = self._python("PyErr_CheckSignals", "i32")
            self._stop_if(status < 0)

    def _branches(self, x: Instruction) -> None:
        f, by_pred, last = self.f, x.operands[0].shape.dtype == PRED, len(x.regions) - 1
        index = f.load(self._pointer(x.operands[0].buffers[0]), "i8" if by_pred else "i32")
        number = index.equals(0).resize("i32") if by_pred else f.intrinsic("umin", index, last)
        for at, branch in enumerate(x.regions):
            with f.when(number.equals(at)):
                self._computation(branch)


def _is_tiny(x: Instruction) -> bool:
    spaces = (y.operands[1].shape if y.op is ops.dynamic_update_slice else space_of(y) for y in Kernel.of(x).members)
    return all(space.size <= _TINY for space in spaces)


def _small_buffers(loop: Instruction) -> list[Buffer]:
    """What a loop writes and could keep in registers, if it is nothing but a few kernels."""
    parts = [part for region in loop.regions for part in region.programs()]
    steps = [x for part in parts for x in part if not only_names_memory(x)]
    if len(steps) > _STEPS_PER_FUNCTION or not all(has_kernel(x) or x.op is ops.conditional for x in steps):
        return []
    written = [
        *(buffer for x in steps for buffer in x.buffers),
        *(move.target for part in parts for move in part.moves_out),
    ]
    return [buffer for buffer in dict.fromkeys(written) if 0 < buffer.shape.size <= _TINY]
