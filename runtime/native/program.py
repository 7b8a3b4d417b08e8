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
from ...ir.core.graph import leaves_in
from ...ir.plan.buffers import Buffer, Move
from ...ir.plan.steps import Block, Plan, Step
from ...ir.plan.tiling import space_of
from ...ir.types.dtypes import PRED
from ...ir.types.layout import ceil_div, laid_out
from ...ir.types.shape import order_of
from ...ir.values.literal import values_of
from ...ir.values.memory import empty
from ..host.walk import PlanWalker
from ..llvm import pool as threads
from ..llvm.abi import ARENA, CALLBACK, OBJECTS, SLOTS, WORK
from ..llvm.engine import MachineCode, host_features, provide
from ..llvm.writer import Function, Unit, Value
from ..loops.fusions import copy_bytes
from ..loops.launcher import Launcher
from .lowerings import lowering_for
from .workspace import Needs, Workspace

_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__  # where CPython and NumPy keep them
_TINY = 64  # elements
_STEPS_PER_FUNCTION = 64  # LLVM is not linear in the size of one
_POLL_EVERY = 1 << 25  # elements of work, between two looks for Ctrl-C
_KEEP_GIL_BELOW = 1 << 15
_Entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)


class NativeRunner:
    """Each call borrows a workspace, so that threads may call one program at once."""

    def __init__(self, plan: Plan) -> None:
        writer = _Writer(plan)
        self.source = str(writer.unit)
        self._code = MachineCode(self.source, writer.unit.features)
        self._entry = _Entry(self._code.address("main"))
        launcher = writer.launcher
        self._threaded, self._makers = launcher.threaded, [_maker(buffer) for buffer in plan.results]
        sizes = plan.arena_bytes, launcher.scratch_bytes, launcher.shared_bytes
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


def _maker(result: Buffer) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
    shape, dims, dtype = result.shape, result.shape.dims, result.shape.dtype
    if result.donor is not None:
        return operator.itemgetter(result.donor)
    if shape.nbytes < 1 << 12 and order_of(shape) == tuple(reversed(range(shape.rank))):
        return lambda _: np.empty(dims, dtype)
    return lambda _: empty(shape)


class _Writer(PlanWalker):
    """Every function of the program takes the frame, and gives whether it was stopped by a Python exception."""

    def __init__(self, plan: Plan) -> None:
        self.unit = Unit(host_features())
        self.launcher = Launcher(self.unit)
        self.buffers = plan.buffers
        self.callbacks: list[Step] = []
        self.work, self.polls = 0, False
        self.locals: dict[Buffer, Value] = {}  # buffers that the current loop keeps on the stack
        self._exits: list[str] = []
        self.slots = {buffer: buffer.index for buffer in plan.arguments if buffer.kind == "argument"}
        self.slots |= {buffer: len(plan.arguments) + buffer.index for buffer in plan.results}
        self.objects = len(plan.arguments) + len(plan.results)
        fed = [buffer for step in plan.entry.all_steps() for buffer in step.writes if buffer.kind == "own"]
        self.slots |= dict(zip(dict.fromkeys([*plan.constants, *fed]), itertools.count(self.objects)))
        self.constants = {
            buffer: np.require(laid_out(values_of(x.attrs["value"]), order_of(x.shape)), requirements=["ALIGNED"])
            for buffer, x in plan.constants.items()
        }
        self.launcher.f = main = Function(self.unit, "main", {"frame": "ptr", "objects": "ptr"}, flags="")
        program = self._function("program", lambda: self.block(plan.entry))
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

    def moves(self, moves: Sequence[Move]) -> None:
        def copy(move: Move) -> None:
            copy_bytes(self.launcher, self._pointer(move.source), self._pointer(move.target), move.shape.nbytes)
            self.work += move.shape.size

        self._each(moves, copy)

    def steps(self, steps: Sequence[Step]) -> None:
        self._each(steps, lambda step: PlanWalker.steps(self, [step]))

    def comment(self, text: str) -> None:
        self.f.comment(text)

    def _each(self, steps: Sequence[Any], write: Callable[[Any], None]) -> None:
        """Many steps are spread over functions, since LLVM's time on one grows faster than its length."""
        if len(steps) <= _STEPS_PER_FUNCTION or self.locals:
            for step in steps:
                write(step)
            return
        size = max(ceil_div(len(steps), _STEPS_PER_FUNCTION), _STEPS_PER_FUNCTION)
        for start in range(0, len(steps), size):
            self._call("steps", functools.partial(self._each, steps[start : start + size], write))

    def nest(self, step: Step, write: Callable[[Step], None]) -> None:
        if self.locals:
            write(step)
        else:
            self._call(step.instruction.op.name, functools.partial(write, step))

    def compute(self, step: Step) -> None:
        x = step.instruction
        self.work += 16 + sum(leaf.size for leaf in leaves_in([x, *x.operands]))
        operands = list(map(self._pointer, step.reads))
        results = list(map(self._pointer, step.writes))
        if (lowering := lowering_for(x)) is None:
            return self._call_back(step)
        touches_locals = any(buffer in self.locals for buffer in (*step.writes, *step.reads))
        self.launcher.inlining = touches_locals and _is_tiny(step)
        lowering.emit(self.launcher, step, operands, results)
        self.launcher.inlining = False

    @contextlib.contextmanager
    def _holding_gil(self) -> Iterator[None]:
        state = self._python("PyGILState_Ensure", "i32")
        yield
        self._python("PyGILState_Release", "void", state)

    def _call_back(self, step: Step) -> None:
        f = self.f
        with self._holding_gil():
            number = self._python("PyLong_FromLongLong", "ptr", f.value("i64", len(self.callbacks)))
            arguments, count, keywords = f.alloca(16), f.value("i64", 2), f.value("ptr", 0)
            f.store(arguments, number)
            f.store(arguments.offset(8), self.launcher.word(OBJECTS))
            none = self._python("PyObject_Vectorcall", "ptr", self.launcher.word(CALLBACK), arguments, count, keywords)
            self._python("Py_DecRef", "void", number)
            self._python("Py_DecRef", "void", none)
        self.callbacks.append(step)
        self._stop_if(none.equals(0))

    @contextlib.contextmanager
    def repeating(self, step: Step) -> Iterator[None]:
        f = self.f
        before = self.work
        local = {buffer: f.alloca(buffer.nbytes) for buffer in _small_buffers(step)}
        state = [(self._pointer(buffer), local[buffer], buffer.nbytes) for buffer in step.writes if buffer in local]
        for home, pointer, nbytes in state:
            copy_bytes(self.launcher, home, pointer, nbytes)
        self.locals = local
        test = f.label("test")
        self._exits.append(f.label("done"))
        f.jump(test)
        f.begin(test)
        with f.scope():
            yield
            self._poll(self.work - before + 16)
        f.jump(test)
        f.begin(self._exits.pop())
        self.locals = {}
        for home, pointer, nbytes in state:
            copy_bytes(self.launcher, pointer, home, nbytes)

    def leave_unless(self, condition: Block) -> None:
        f = self.f
        repeat = f.label("repeat")
        f.branch(f.load(self._pointer(self.buffers[condition.root][0]), "i8").equals(0), self._exits[-1], repeat)
        f.begin(repeat)

    def _poll(self, work: int) -> None:
        """Count one round's work, and now and then let Python handle its signals."""
        f, counter, self.polls = self.f, self.f.parameters[0].offset(8 * WORK), True
        f.store(counter, total := f.load(counter, "i64") + work)
        with f.when(total > _POLL_EVERY, rarely=True):
            f.store(counter, f.value("i64", 0))
            with self._holding_gil():
                status = self._python("PyErr_CheckSignals", "i32")
            self._stop_if(status < 0)

    def choices(self, step: Step) -> Iterator[contextlib.AbstractContextManager[object]]:
        f = self.f
        by_pred = step.instruction.operands[0].shape.dtype == PRED
        index = f.load(self._pointer(step.reads[0]), "i8" if by_pred else "i32")
        number = index.equals(0).resize("i32") if by_pred else f.intrinsic("umin", index, len(step.blocks) - 1)
        return (f.when(number.equals(at)) for at in range(len(step.blocks)))


def _is_tiny(step: Step) -> bool:
    spaces = (y.operands[1].shape if y.op is ops.dynamic_update_slice else space_of(y) for y in step.fusion.members)
    return all(space.size <= _TINY for space in spaces)


def _inlines(step: Step) -> bool:
    if step.blocks:
        return step.instruction.op is ops.conditional
    lowering = lowering_for(step.instruction)
    return lowering is not None and lowering.inlines


def _small_buffers(loop: Step) -> list[Buffer]:
    """What a loop writes and could keep in registers, if it is nothing but a few kernels."""
    blocks = [inner for block in loop.blocks for inner in block.all_blocks()]
    steps = [step for block in blocks for step in block.steps]
    if len(steps) > _STEPS_PER_FUNCTION or not all(map(_inlines, steps)):
        return []
    written = [
        *(buffer for step in steps for buffer in step.writes),
        *(move.target for block in blocks for move in block.leaving),
    ]
    return [buffer for buffer in dict.fromkeys(written) if 0 < buffer.shape.size <= _TINY]
