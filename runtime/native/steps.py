"""One step of a program: launching tasks for an instruction, or handing it back to NumPy."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ...ir import ops
from ...ir.dtypes import KIND, U8, U64
from ...ir.graph import Instruction
from ...ir.meaning import meaning
from ...ir.shape import Shape, array_shape, order_of, strides_of
from ...ir.tiling import Kernel, Tiling, is_indexed, is_tileable, is_view
from ..threads import WORKERS
from . import threads
from .cumulative import is_cumulative, write_task
from .kernel import Task, TaskWriter
from .llvm import Function, Unit, Value

_UNTILED = Tiling((), {})


class Launcher:
    """What the code of a step may ask of its program. `f` is the function that is being written."""

    f: Function
    scratch: Value  # each thread's own lies `stride` bytes after the last one's
    stride: Value
    shared: Value  # scratch that all the tasks of one step see

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.scratch_bytes = self.shared_bytes = 0
        self.threaded = self.inlining = False
        self.kept: list[Any] = []  # whatever must live as long as the code
        self._tasks: dict[Hashable, Task] = {}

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
            f.call(entry, "void", pool, callee, block, f.value("i64", count), self.scratch, self.stride)
        elif self.inlining and scratch_bytes <= 1024:
            f.do(f"call void {callee.ref}({block}, i64 0, i64 {count}, {f.alloca(scratch_bytes)}) alwaysinline")
        else:
            f.call(callee, "void", block, f.value("i64", 0), f.value("i64", count), self.scratch)

    def shared_scratch(self, nbytes: int) -> Value:
        self.shared_bytes = max(self.shared_bytes, nbytes)
        return self.shared

    def copy(self, source: Value, target: Value, nbytes: int) -> None:
        if nbytes > 1 << 18:
            whole = _stand_in(array_shape(U8, (nbytes,)) if nbytes % 8 else array_shape(U64, (nbytes // 8,)))
            self._run("move", [], {whole: source}, [whole], [target], [whole.shape], _UNTILED)
        elif nbytes:
            self.f.call(
                "llvm.memmove.p0.p0.i64", "void", target, source, self.f.value("i64", nbytes), self.f.value("i1", 0)
            )

    def kernel(self, x: Instruction, operands: Sequence[Value], results: Sequence[Value]) -> None:
        if x.op is ops.concatenate:
            return self._concatenate(x, operands, results[0])
        if is_cumulative(x):
            task = self._task((meaning(x), x.operands[0].shape), lambda: write_task(self.unit, x))
            return self.launch(task.name, [*operands, *results], task.count, task.parallel)
        # Loops know an input by its shape alone, whatever made it.
        alone = Instruction(x.op, [_stand_in(operand.shape) for operand in x.operands], x.attrs, x.shape)
        members, outer, outputs, tiling = Kernel.of(alone)
        inputs = dict(zip(outer, operands))
        last = outputs[-1]
        if last.op in (ops.dynamic_update_slice, ops.scatter):
            base = last.operands[0]
            if base not in outer or x.operands[list(outer).index(base)].buffers != x.buffers:
                self._run("fill", _needed(members, [base]), inputs, [base], results, [x.shape], tiling)
            members = [*_needed(members, last.operands[1:]), last]
        self._run(last.op.name, members, inputs, outputs, results, x.shape.leaves(), tiling)

    def _task(self, key: Hashable, write: Callable[[], Task]) -> Task:
        """A model's layers, or an unrolled loop's rounds, share their code."""
        if key not in self._tasks:
            self._tasks[key] = write()
        return self._tasks[key]

    def _concatenate(self, x: Instruction, operands: Sequence[Value], result: Value) -> None:
        axis = x.attrs["dimension"]
        for operand, pointer in zip(x.operands, operands):
            if operand.shape.size:
                part = _stand_in(operand.shape)
                self._run("part", [], {part: pointer}, [part], [result], [x.shape], _UNTILED)
            result = result.offset(operand.shape.dims[axis] * strides_of(x.shape)[axis] * x.shape.dtype.itemsize)

    def _run(
        self,
        name: str,
        members: list[Instruction],
        inputs: dict[Instruction, Value],
        outputs: list[Instruction],
        results: Sequence[Value],
        shapes: Sequence[Shape],
        tiling: Tiling,
    ) -> None:
        numbers = {x: number for number, x in enumerate([*inputs, *members])}
        structure = ((meaning(x), tiling.axes.get(x), *map(numbers.get, x.operands)) for x in members)
        key = (*(x.shape for x in inputs), tiling.sizes, *structure, *map(numbers.get, outputs), *shapes)
        task = self._task(
            key, lambda: TaskWriter(self.unit, name, members, list(inputs), outputs, shapes, tiling).write()
        )
        shared = self.shared_scratch(task.shared_bytes + self._shared_in_use).offset(self._shared_in_use)
        self.launch(task.name, [*inputs.values(), *results, shared], task.count, task.parallel, task.scratch_bytes)
        self._shared_in_use += task.shared_bytes
        for output, shape, offset in task.partials:
            self._finish(outputs[output], members, inputs, _stand_in(shape), shared.offset(offset), results[output])
        self._shared_in_use -= task.shared_bytes

    _shared_in_use = 0

    def _finish(
        self,
        x: Instruction,
        members: list[Instruction],
        inputs: dict[Instruction, Value],
        parts: Instruction,
        pointer: Value,
        result: Value,
    ) -> None:
        """Combine a reduction's partial results with its initial value, and round once."""
        wide, initial = parts.shape.dtype, x.operands[1]
        start = Instruction(ops.convert, [initial], {"dtype": wide}, array_shape(wide))
        total = Instruction(ops.reduce, [parts, start], x.attrs, x.shape.with_dtype(wide))
        narrowed = Instruction(ops.convert, [total], {"dtype": x.shape.dtype}, x.shape)
        steps = [*_needed(members, [initial]), start, total, *[narrowed] * (wide != x.shape.dtype)]
        kept = [axis for axis in order_of(parts.shape)[::-1] if axis not in x.attrs["dimensions"]]
        axes = dict.fromkeys(steps[:-2], ()) | {
            total: tuple(kept),
            narrowed: tuple(total.axis_maps()[0][a] for a in kept),
        }
        tiling = (
            Tiling(tuple(parts.shape.dims[axis] for axis in kept), axes)
            if all(map(is_view, _needed(members, [initial])))
            else Tiling((), dict.fromkeys(steps, ()))
        )
        self._run("finish", steps, {**inputs, parts: pointer}, steps[-1:], [result], [x.shape], tiling)
        start.set_operands(())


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
