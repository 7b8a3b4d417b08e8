"""One step of a program: the tasks that an instruction launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.plan.tiling import Kernel, Tiling, is_indexed, is_tileable, is_view
from ...ir.program.cse_keys import meaning
from ...ir.types.dtypes import KIND, U8, U64
from ...ir.types.shape import Shape, array_shape, physical_order, strides_of
from ..host.threads import WORKERS
from ..library.cumulative import is_cumulative, write_task
from ..llvm import pool as threads
from ..llvm.writer import Function, Unit, Value
from ..native.workspace import SCRATCH, SHARED, STRIDE
from .kernel import Job, Task, TaskWriter

_UNTILED = Tiling((), {})
_THREADED_COPY = 1 << 18  # bytes


class Launcher:
    """What the code of a step may ask of its program. `f` is the function that is being written."""

    f: Function

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.scratch_bytes = self.shared_bytes = 0
        self.threaded = self.inlining = False
        self._tasks: dict[Hashable, Task] = {}

    def word(self, number: int, element: str = "ptr") -> Value:
        """One word of the call's frame, which is the first parameter of each function of a program."""
        return self.f.load(self.f.parameters[0].offset(8 * number), element)

    def launch(
        self, task: str | int, arguments: Sequence[Value], count: int, parallel: bool, scratch_bytes: int = 0
    ) -> None:
        """Run a task (see `threads`), by name or by address, over range(count). Each argument takes 8 bytes."""
        f = self.f
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        block = f.alloca(8 * len(arguments))
        callee = Value(f, "ptr", 1, f"@{task}") if isinstance(task, str) else f.value("ptr", task)
        for number, argument in enumerate(arguments):
            f.store(block.offset(8 * number), argument)
        if parallel and WORKERS > 1 and count > 1:
            self.threaded = True
            entry, pool = (f.value("ptr", address) for address in threads.addresses())
            f.call(
                entry, "void", pool, callee, block, f.value("i64", count), self.word(SCRATCH), self.word(STRIDE, "i64")
            )
        elif self.inlining and scratch_bytes <= 1024:
            f.do(f"call void {callee.ref}({block}, i64 0, i64 {count}, {f.alloca(scratch_bytes)}) alwaysinline")
        else:
            f.call(callee, "void", block, f.value("i64", 0), f.value("i64", count), self.word(SCRATCH))

    def shared_scratch(self, nbytes: int) -> Value:
        """Memory that all the tasks of one step see."""
        self.shared_bytes = max(self.shared_bytes, nbytes)
        return self.word(SHARED) if nbytes else self.f.value("ptr", 0)

    def copy(self, source: Value, target: Value, nbytes: int) -> None:
        f = self.f
        if nbytes > _THREADED_COPY:
            whole = array_shape(U8, (nbytes,)) if nbytes % 8 else array_shape(U64, (nbytes // 8,))
            self._copy_into(whole, source, whole, target)
        elif nbytes:
            f.call("llvm.memmove.p0.p0.i64", "void", target, source, f.value("i64", nbytes), f.value("i1", 0))

    def _copy_into(self, shape: Shape, source: Value, whole: Shape, corner: Value) -> None:
        part = _stand_in(shape)
        self._run("copy", Job([], [part], [part], [whole], _UNTILED), [source], [corner])

    def kernel(self, x: Instruction, operands: Sequence[Value], results: Sequence[Value]) -> None:
        if x.op is ops.concatenate:
            return self._concatenate(x, operands, results[0])
        if is_cumulative(x):
            task = self._task((meaning(x), x.operands[0].shape), lambda: write_task(self.unit, x))
            return self.launch(task.name, [*operands, *results], task.tiles, task.parallel)
        # Loops know an input by its shape alone, whatever made it.
        alone = Instruction(x.op, [_stand_in(operand.shape) for operand in x.operands], x.attrs, x.shape)
        members, inputs, outputs, tiling = Kernel.of(alone)
        job, last = Job(members, list(inputs), outputs, x.shape.leaves(), tiling), outputs[-1]
        if last.op in (ops.dynamic_update_slice, ops.scatter):
            base = last.operands[0]
            if base not in inputs or x.operands[job.inputs.index(base)].buffers != x.buffers:
                self._run("fill", job._replace(members=_needed(members, [base]), outputs=[base]), operands, results)
            job = job._replace(members=[*_needed(members, last.operands[1:]), last])
        self._run(last.op.name, job, operands, results)

    def _concatenate(self, x: Instruction, operands: Sequence[Value], corner: Value) -> None:
        axis = x.attrs["dimension"]
        for operand, pointer in zip(x.operands, operands):
            self._copy_into(operand.shape, pointer, x.shape, corner)
            corner = corner.offset(operand.shape.dims[axis] * strides_of(x.shape)[axis] * x.shape.dtype.itemsize)

    def _task(self, key: Hashable, write: Callable[[], Task]) -> Task:
        """A model's layers, or an unrolled loop's rounds, share their code."""
        if key not in self._tasks:
            self._tasks[key] = write()
        return self._tasks[key]

    def _run(self, name: str, job: Job, operands: Sequence[Value], results: Sequence[Value], taken: int = 0) -> None:
        """`taken` bytes of the shared scratch are in use."""
        numbers = {x: number for number, x in enumerate([*job.inputs, *job.members])}
        members = ((meaning(x), job.tiling.axes.get(x), *map(numbers.get, x.operands)) for x in job.members)
        key = *(x.shape for x in job.inputs), job.tiling.sizes, *members, *map(numbers.get, job.outputs), *job.shapes
        task = self._task(key, lambda: TaskWriter(self.unit, name, job).write())
        shared = self.shared_scratch(taken + task.shared_bytes).offset(taken)
        self.launch(task.name, [*operands, *results, shared], task.tiles, task.parallel, task.scratch_bytes)
        for output, shape, offset in task.partials:
            finish = _finishing(job, job.outputs[output], _stand_in(shape))
            self._run(
                "finish", finish, [*operands, shared.offset(offset)], [results[output]], taken + task.shared_bytes
            )


def _finishing(job: Job, x: Instruction, parts: Instruction) -> Job:
    """Combine a reduction's partial results with its initial value, and round once."""
    wide, start, inputs = (
        parts.shape.dtype,
        _needed(job.members, x.operands[1:]),
        [_stand_in(y.shape) for y in job.inputs],
    )
    twins = dict(zip(job.inputs, inputs))
    for member in start:
        twins[member] = member.clone([twins[operand] for operand in member.operands])
    initial = Instruction(ops.convert, [twins[x.operands[1]]], {"dtype": wide}, array_shape(wide))
    total = Instruction(ops.reduce, [parts, initial], x.attrs, x.shape.with_dtype(wide))
    members = [*map(twins.__getitem__, start), initial, total]
    if wide != x.shape.dtype:
        members.append(Instruction(ops.convert, [total], {"dtype": x.shape.dtype}, x.shape))
    tiling = Tiling((), dict.fromkeys(members, ()))
    if all(map(is_view, start)):
        axes = physical_order(x.shape)[::-1]
        on_parts = tuple(total.axis_maps()[0].index(axis) for axis in axes)
        tiling = Tiling(tuple(x.shape.dims[axis] for axis in axes), {members[-1]: axes, total: on_parts})
    return Job(members, [*inputs, parts], members[-1:], [x.shape], tiling)


def has_kernel(x: Instruction) -> bool:
    """Whether the loop emitter can write this instruction."""
    if x.op is ops.fusion:
        return True
    shapes = [x.shape, *(operand.shape for operand in x.operands)]
    if any(shape.is_tuple or not shape.size or KIND[shape.dtype] in "co" for shape in shapes):
        return False
    return is_tileable(x) or is_indexed(x) or is_cumulative(x) or x.op is ops.concatenate


def _stand_in(shape: Shape) -> Instruction:
    return Instruction(ops.parameter, (), {}, shape)


def _needed(members: Sequence[Instruction], values: Sequence[Instruction]) -> list[Instruction]:
    needed = set(values)
    for member in reversed(members):
        needed.update(member.operands if member in needed else ())
    return [member for member in members if member in needed]
