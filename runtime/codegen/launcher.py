"""Launching tasks from the code of a program."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from ...ir.core.graph import Instruction
from ...ir.plan.buffers import Buffer
from ...ir.plan.steps import RunTimeExtent, Step
from ...ir.types.dtypes import KIND, DType
from ...ir.types.layout import ceil_div
from ...ir.values.memory import aligned_size
from ..llvm import abi, primitives
from ..llvm.conversions import decode, storage_type
from ..llvm.parts import without_comments
from ..llvm.unit import Definition
from ..llvm.writer import Function, Unit, Value
from ..loops import nodes
from ..loops.cuts import PARALLEL_WORK
from ..loops.nodes import Task
from ..loops.passes import optimized
from .dense import NO_DENSE_ARRAYS, DenseArrays, VaryingAxis
from .emitter import emit_task
from .tables import Address, StepTable, fits_a_table, move_bytes

T = TypeVar("T")
Pointer = Value  # lowerings only add constants to these, and hand them back
Pointers = Sequence[Pointer]

# Work is counted in elements times the machine instructions for each. This much takes about a tenth of a second.
_WORK_BETWEEN_POLLS = 1 << 31
LARGEST_SIZE = 1 << 40  # a larger bound of a mask is taken as this, so that adding to it cannot overflow
# LLVM's least effort keeps no value in a register between blocks. That slows a sum fourfold, and a stream by a fifth.
_STREAMS_SUFFER_LESS = 16
_MOST_ON_STACK = 1024  # bytes of scratch for a task that is inlined
_MOST_FOR_IDLE_THREADS = 1 << 20  # bytes of scratch that a task with few indices may reserve and leave unused


def workers_for(count: int, work: int) -> int:
    """Of a parallel task. Each must get as much work as makes a second thread pay. Work of 0 is unknown."""
    return min(count, max(2, 2 * work // PARALLEL_WORK)) if work else count


def _only_streams(task: Task) -> bool:
    """Whether it stores whole vectors, and carries no value from one round of a loop to the next."""
    found = list(nodes.walk(task.body))
    vectors = [x for x in found if isinstance(x, nodes.Vector) and x.lanes > 1]
    in_vectors = {id(x) for x in nodes.walk(vectors)}
    stores = (x for x in found if isinstance(x, nodes.Store))
    return all(id(x) in in_vectors for x in stores) and not any(isinstance(x, nodes.Accumulate) for x in found)


class Launcher:
    """What the code of a step may ask of its program.

    `f` is the function that is being written. It takes the frame, and gives whether a service stopped it.
    """

    f: Function
    pointer_to: Callable[[Buffer], Value]
    dense: DenseArrays = NO_DENSE_ARRAYS

    def __init__(self, unit: Unit, finished: Callable[[str], None]) -> None:
        self.unit = unit
        self.finished = finished  # is told of each function that may now be compiled
        self.scratch_bytes = 0  # for each thread
        self.total_scratch_bytes = 0  # for all of them, in a task that does not keep them all busy
        self.shared_bytes = 0
        self.tasks: list[Task] = []  # of the loop IR, as they were emitted
        self.threaded = False
        self.inlining = False  # set while a tiny step is written, whose operands may be in registers
        self.tabulating = False  # set while a long run of steps is written
        self.hasty_below = 0.0  # the work of a task that gets LLVM's least effort
        self._table: StepTable | None = None
        self._written: dict[Hashable, Any] = {}
        self._unpolled = 0  # work

    @property
    def frame(self) -> Value:
        return self.f.parameters[0]

    def word(self, number: int, element: str = "ptr") -> Value:
        """One field of the frame."""
        return self.f.load(self.frame.offset(abi.WORD * number), element)

    def extent(self, extent: RunTimeExtent, most: int) -> Value:
        size = self.f.load(self.pointer_to(extent.size), f"i{8 * extent.dtype.itemsize}").resize("i64", signed=True)
        size = self.f.intrinsic("smin", size, LARGEST_SIZE)
        return self.f.intrinsic("smin", self.f.intrinsic("smax", size * extent.factor + extent.offset, 1), most)

    def extents(self, step: Step, x: Instruction, dims: Sequence[int]) -> list[Value | None]:
        """How much a member of the step needs of each axis that it loops over, which have these sizes."""
        own = step.extents.get(x) or [None] * len(dims)
        return [extent and self.extent(extent, size) for extent, size in zip(own, dims)]

    def stride(self, when_padded: int, inside: Sequence[VaryingAxis]) -> Value:
        """Of an axis of an array that may be dense, and that has these axes inside it."""
        assert self.dense.flag is not None
        stride = self.f.value("i64", when_padded // math.prod(axis.capacity for axis in inside))
        for axis in inside:
            stride *= self.extent(axis.size, axis.capacity)
        return (self.f.load(self.pointer_to(self.dense.flag), "i32") > 0).select(stride, when_padded)

    def on_one_thread(self) -> Launcher:
        """For code that runs inside a task. It adds to the same unit, and counts its own scratch."""
        unit = copy.copy(self.unit)
        unit.machine = unit.machine._replace(threads=1)
        inner = Launcher(unit, self.finished)
        inner.f = self.f
        inner.pointer_to = self.pointer_to
        inner.dense = self.dense
        inner.tasks = self.tasks
        inner.hasty_below = self.hasty_below
        inner._written = self.once("on one thread", dict)
        return inner

    def once(self, key: Hashable, write: Callable[[], T]) -> T:
        """A model's layers, or an unrolled loop's rounds, share their code."""
        if key not in self._written:
            self._written[key] = write()
        return self._written[key]

    def shared_scratch(self, nbytes: int) -> Value:
        """Memory that all the tasks of one step see."""
        self.shared_bytes = max(self.shared_bytes, nbytes)
        return Address(self.f, abi.SHARED) if nbytes else self.f.value("ptr", 0)

    def define(self, task: Task) -> Task:
        """Run the loop passes and emit the result. Gives that, under the name of its function."""
        task = optimized(task, self.unit.machine)
        self.tasks.append(task := task._replace(name=emit_task(self.unit, task)))
        return task

    def run(self, task: Task, arguments: Pointers, needed: tuple[Pointer, int, int, int] | None = None) -> None:
        """All its tiles, or those `needed`: an extent, its factor, how much a tile takes, and how many take that."""
        tiles = None
        if needed:
            extent, factor, each, count = needed
            tiles = (self.f.load(extent, "i64") * factor + (each - 1)) // each * count
        name = self._function_for(task, self._allows_haste(task))
        self.launch(name, arguments, task.tiles, task.work >= PARALLEL_WORK, task.scratch_bytes, task.work, tiles)

    def _allows_haste(self, task: Task) -> bool:
        if self.inlining or task.work >= self.hasty_below * _STREAMS_SUFFER_LESS:
            return False
        return task.work < self.hasty_below or self.once((task.name, "streams"), lambda: _only_streams(task))

    def _function_for(self, task: Task, is_hasty: bool) -> str:
        """Tasks on different shapes often have one text, and then share the first function that has enough effort."""
        function = self.unit.functions[task.name]
        equals: list[Definition] = self.once(task.name, lambda: self.once(without_comments(function.body), list))
        if not equals:
            function.is_hasty = is_hasty
            equals.append(function)
        elif equals[-1].is_hasty and not is_hasty:
            equals.append(self.unit.functions[emit_task(self.unit, task)])
        return equals[-1].name

    def launch(
        self,
        task: str,
        arguments: Sequence[Value],
        count: int,
        parallel: bool,
        scratch_bytes: int = 0,
        work: int = 0,
        stop: Value | None = None,
    ) -> None:
        """Run a task (see `abi`) over range(count), or only as far as `stop`. Each argument takes 8 bytes.

        A long task runs in slices, so that Ctrl-C need not wait for all of its `work`.
        """
        f = self.f
        end = f.value("i64", count if stop is None else stop)
        threads = self.unit.machine.threads
        parallel = parallel and threads > 1 and count > 1
        workers = workers_for(count, work) if parallel else 1
        self.threaded |= parallel
        by_index = parallel and (threads - count) * scratch_bytes > _MOST_FOR_IDLE_THREADS
        if parallel and not by_index:
            self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        else:
            total = aligned_size(scratch_bytes) * (count if by_index else 1)
            self.total_scratch_bytes = max(self.total_scratch_bytes, total)
        per_slice = ceil_div(count * _WORK_BETWEEN_POLLS, max(work, 1) * threads) * threads
        if per_slice < count:
            block = f.on_stack(*arguments)
            with f.loop(0, end, per_slice, name="slice") as loop:
                self._call(task, block, loop.index, f.intrinsic("smin", loop.index + per_slice, end), workers)
                self.poll()
            return
        if by_index:
            task = self.once((task, scratch_bytes), lambda: self._with_scratch_by_index(task, scratch_bytes))
            self._call(task, f.on_stack(*arguments), f.value("i64", 0), end, workers, stride=0)
        elif self.inlining and not parallel and scratch_bytes <= _MOST_ON_STACK:
            block = f.on_stack(*arguments)
            f.do(f"call void @{task}({block}, i64 0, {end}, {f.alloca(scratch_bytes)}) alwaysinline")
        elif self.tabulating and stop is None and fits_a_table(arguments):
            if self._table is None or not self._table.is_last_in(f):
                self._table = StepTable(f)
            self._table.add(task, arguments, count, workers)
            self.finished(task)
        else:
            self._call(task, f.on_stack(*arguments), f.value("i64", 0), end, workers)
        self._unpolled += work
        if self._unpolled >= _WORK_BETWEEN_POLLS:
            self.poll()

    def _with_scratch_by_index(self, task: str, scratch_bytes: int) -> str:
        """The same task, for threads that are all given one scratch: its first index picks its part of that."""
        f = Function(self.unit, "by_index", abi.TASK)
        arguments, start, stop, scratch = f.parameters
        own = scratch.offset(start * aligned_size(scratch_bytes))
        f.call(f.address_of(task), "void", arguments, start, stop, own)
        f.ret()
        return f.name

    def _call(
        self, task: str, block: Value, start: Value, stop: Value, workers: int, stride: int | None = None
    ) -> None:
        f = self.f
        self.finished(task)
        callee = f.address_of(task)
        work = block, start, stop, Address(f, abi.SCRATCH)
        if workers > 1:
            apart = self.word(abi.STRIDE, "i64") if stride is None else f.value("i64", stride)
            job = callee, *work, apart, f.value("i64", workers)
            f.call(self.word(abi.PARALLEL), "void", self.word(abi.POOL), *job)
        else:
            f.call(callee, "void", *work)

    def constant(self, name: str, contents: bytes) -> Value:
        return self.f.table(name, contents)

    def on_stack(self, number: Value) -> Value:
        """The address of a copy of this i64, for a task to read."""
        return self.f.on_stack(number)

    def move(self, source: Pointer, target: Pointer, nbytes: int, is_inlined: bool = True) -> None:
        if is_inlined:
            primitives.copy(source, target, nbytes)
        else:
            self.launch(self.unit.link(move_bytes), [source, target], nbytes, parallel=False)

    def moved_by(self, pointer: Pointer, stride: int, start: Pointer, dtype: DType, most: int) -> Pointer:
        """By the integer at `start`, which is clamped to 0..most, times so many bytes."""
        f = self.f
        index = decode(f.load(start, storage_type(dtype)), dtype).resize("i64", KIND[dtype] == "i")
        index = f.intrinsic("umin", f.intrinsic("smax", index, 0) if KIND[dtype] == "i" else index, most)
        return pointer.offset(index * stride)

    def imported(self, symbol: str) -> Pointer:
        """Data of this process, which the loader finds."""
        self.unit.imports.add(symbol)
        self.unit.declarations[symbol] = f"declare void @{symbol}()"
        return self.f.address_of(symbol)

    def take_number(self, counter: Pointer, target: Pointer) -> None:
        """The next of a counter that all threads share."""
        self.f.store(target, self.f.atomic("add", counter, 1))

    def rounds(self, start: int, stop: int) -> Iterator[Value]:
        """For a `for` statement whose launches are to be repeated. Gives the address of the round's number."""
        number = self.f.alloca(abi.WORD)
        with self.f.loop(start, stop, name="round") as loop:
            self.f.store(number, loop.index)
            yield number

    def clear_flag(self, byte: Value) -> None:
        """Tasks tell the program what they have found by setting a byte."""
        self.f.store(byte, self.f.value("i8", 0))

    def is_flag_set(self, byte: Value) -> Value:
        return self.f.load(byte, "i8") > 0

    def poll(self) -> None:
        """Let the host stop the program."""
        self._unpolled = 0
        self.stop_if(self.f.call(self.word(abi.POLL), "i32", self.frame).compare("ne", 0))

    def stop_if(self, failed: Value) -> None:
        f = self.f
        stop = f.label("stop")
        go_on = f.label("go_on")
        f.branch(failed, stop, go_on, rarely=True)
        f.begin(stop)
        f.do("ret i1 1")
        f.begin(go_on)
