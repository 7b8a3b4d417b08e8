"""A plan as straight-line Python."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.plan.buffers import Buffer, Move
from ...ir.plan.steps import Block, Plan, Step
from ...ir.plan.target import CPU
from ...ir.support.errors import printable
from ...ir.support.float_mode import in_ieee_mode
from ...ir.types.dtypes import KIND, PRED
from ...ir.types.layout import inverse, laid_out
from ...ir.types.shape import Shape, order_of, strides_of
from ...ir.values.literal import values_of
from ...ir.values.memory import aligned_size, empty
from ...ir.values.sharing import constant_in_layout
from ..host.reference import reference_leaves
from ..host.walk import PlanWalker
from ..host.workspaces import Workspaces
from . import work
from .fusion import FusionWriter
from .kernels import kernel_for
from .source import PySource, Val, subscript
from .views import first_index, window

_Instance = Callable[..., Sequence[np.ndarray]]
_MAX_DEPTH = 12  # Python refuses more than 20 nested blocks, so deeper control flow goes in a function of its own
_COUNTED_FROM = 1 << 12  # bytes; a smaller result comes from NumPy's own allocator, which is quicker


class OutOfWork(BaseException):
    """A loop went past the runner's limit. It is no `Exception`, so that no kernel can swallow it."""


class NumpyRunner:
    def __init__(self, plan: Plan) -> None:
        writer = _PythonWriter(plan)
        self.source = writer.text()
        self.expected_work = writer.sure_work[plan.entry]  # that a call does at the least
        namespace = writer.source.namespace
        self._work = namespace["work"] = [0, math.inf]  # so far, and at most
        namespace["OutOfWork"] = OutOfWork
        exec(compile(self.source, "<minormajor>", "exec"), namespace)
        instantiate = namespace.pop("instantiate")  # or it and its globals would keep each other alive
        arena_bytes = aligned_size(plan.arena_bytes)
        self._workspaces: Workspaces[_Instance] = Workspaces(
            arena_bytes + writer.source.scratch_bytes,
            lambda memory: instantiate(memory[:arena_bytes], memory[arena_bytes:]),
        )

    @property
    def work(self) -> int:
        """A count of all that calls have done so far, in rough nanoseconds."""
        return int(self._work[0])

    def limit_work(self, total: float) -> None:
        """From now on a loop raises `OutOfWork` once `work` has passed this."""
        self._work[1] = total

    @in_ieee_mode
    @np.errstate(all="ignore")
    def run(self, *leaves: np.ndarray) -> Sequence[np.ndarray]:
        idle = self._workspaces.idle
        try:
            function = idle.pop()
        except IndexError:
            return self._workspaces.run(operator.call, *leaves)
        results = function(*leaves)
        idle.append(function)
        return results


class _PythonWriter(PlanWalker):
    def __init__(self, plan: Plan) -> None:
        self.buffers = plan.buffers
        self.source = PySource()
        self.homes: dict[Buffer, Val] = {}  # arguments, constants, results and own memory, in the buffer's shape
        self.variables: dict[Buffer, Val] = {}  # a buffer of one element is a variable that holds a NumPy scalar
        self.prologue: list[str] = []
        self.views: dict[tuple[Buffer, Shape], Val] = {}
        self._has_inner_functions = False
        self._work = 0  # of the current block, without those inside it
        self.sure_work: dict[Block, int] = {}  # of each block, with what is sure to be done inside it
        self.parameters = [f"p{number}" for number in range(len(plan.arguments))]
        for buffer, x in plan.constants.items():
            values = constant_in_layout(values_of(x.attrs["value"]), order_of(x.shape))
            self.homes[buffer] = Val(self.source.refer(values, "constant"), x.shape.dtype, x.shape.dims, True)
        self.block(plan.entry)
        self.results = [self._home(buffer).name for buffer in plan.results]

    def text(self) -> str:
        source = self.source
        declared = [f"{value.name} = None" for value in self.variables.values()] if self._has_inner_functions else []
        body = [*declared, *self.prologue, *source.lines, f"return ({''.join(f'{x}, ' for x in self.results)})"]
        lines = [
            *source.setup,
            "",
            f"def run({', '.join(self.parameters)}):",
            *(f"    {line}" for line in body),
            "",
            "return run",
        ]
        return "def instantiate(arena, scratch):\n" + "".join(f"    {line}\n" if line else "\n" for line in lines)

    # Buffers.

    def _home(self, buffer: Buffer) -> Val:
        if buffer not in self.homes:
            shape = buffer.shape
            source = self.source
            if buffer.kind == "argument" or buffer.donor is not None:
                name = f"p{buffer.index if buffer.donor is None else buffer.donor}"
            else:
                name = f"r{buffer.index}"
                plain = shape.nbytes < _COUNTED_FROM and order_of(shape) == tuple(reversed(range(shape.rank)))
                if plain:
                    make = f"np.empty({shape.dims}, {source.dtype(shape.dtype)})"
                else:
                    make = f"{source.refer(empty, 'empty')}({source.refer(shape, 'shape')})"
                self.prologue.append(f"{name} = {make}")
            self.homes[buffer] = Val(name, shape.dtype, shape.dims)
        return self.homes[buffer]

    def _variable(self, buffer: Buffer) -> Val | None:
        is_scalar = buffer.kind == "arena" and buffer.shape.size == 1 and KIND[buffer.shape.dtype] != "o"
        if not is_scalar and buffer.kind != "own":
            return None
        if buffer not in self.variables:
            dims = buffer.shape.dims if buffer.kind == "own" else None
            self.variables[buffer] = Val(self.source.fresh("v"), buffer.shape.dtype, dims)
        return self.variables[buffer]

    def _value(self, buffer: Buffer, shape: Shape) -> Val:
        """The buffer as an array of this shape, or as a scalar."""
        whole = buffer.owner
        offset = buffer.offset
        variable = self._variable(whole)
        if variable is not None:
            if variable.dims is None:
                return variable
            suffix = _reshaped(whole.shape, offset, shape)
            return Val(variable.name + suffix, shape.dtype, shape.dims)
        if (buffer, shape) not in self.views:
            self.views[buffer, shape] = self._array(whole, offset, shape)
        return self.views[buffer, shape]

    def _array(self, whole: Buffer, offset: int, shape: Shape) -> Val:
        source = self.source
        if whole.kind == "arena":
            expression = source.over("arena", whole.index + offset, shape.dtype, shape.dims, order_of(shape))
            return Val(source.let("b", expression, True), shape.dtype, shape.dims, True)
        home = self._home(whole)
        suffix = _reshaped(whole.shape, offset, shape)
        if home.static or not suffix:
            return source.derive(home, suffix, shape.dims)
        self.prologue.append(f"{(name := source.fresh('view'))} = {home.name}{suffix}")
        return Val(name, shape.dtype, shape.dims)

    def _input(self, x: Instruction) -> Val:
        """An operand of generated code. One element of a larger array is read as a scalar, with no view."""
        (buffer,) = self.buffers[x]
        if buffer.whole and x.shape.size == 1 and buffer.whole.shape.size > 1 and not x.shape.dtype.hasobject:
            whole = buffer.whole.shape
            offset = buffer.index // whole.dtype.itemsize
            index = ", ".join(str(offset // step % size) for step, size in zip(strides_of(whole), whole.dims))
            element = self.source.let("element", f"{self._value(buffer.whole, whole).name}[{index}]")
            return Val(element, whole.dtype, None)
        return self._value(buffer, x.shape)

    def _in_memory(self, buffer: Buffer, shape: Shape, filled: bool) -> Val:
        """An array for a kernel. A variable's value passes through its place in the arena."""
        if buffer.kind == "none":
            return Val(self.source.refer(np.broadcast_to(0, shape.dims), "unread"), shape.dtype, shape.dims)
        value = self._value(buffer, shape)
        if value.dims is not None:
            return value
        array = self._array(buffer.owner, 0, shape)
        if filled:
            self.source.line(f"{self.source.scalar(array).name} = {value.name}")
        return array

    def _assign(self, buffer: Buffer, shape: Shape, value: Val) -> None:
        source = self.source
        target = self._variable(buffer)
        if target is None:
            source.copy(value, self._value(buffer, shape))
        elif target.dims is None:
            source.copy(value, target)
        else:
            kept = f"{source.refer(laid_out, 'laid_out')}({value.name}, {order_of(shape)})"
            source.line(
                f"{target.name} = {kept}.copy(order='K')" if shape.dtype.hasobject else f"{target.name} = {kept}"
            )

    def moves(self, moves: Sequence[Move]) -> None:
        for source, target, shape in moves:
            self._assign(target, shape, self._value(source, shape))
            self._work += work.copy_work(shape.nbytes)

    # Steps.

    def comment(self, text: str) -> None:
        self.source.line(f"# {printable(text)}")

    def block(self, block: Block) -> None:
        outer_work = self._work
        self._work = 0
        super().block(block)
        self.source.line(f"work[0] += {self._work + work.BLOCK}")
        self.sure_work[block] = self._work + work.BLOCK + sum(map(self._sure_work_inside, block.steps))
        self._work = outer_work

    def _sure_work_inside(self, step: Step) -> int:
        inside = [self.sure_work[block] for block in step.blocks]
        return (step.trips or 0) * sum(inside) if step.instruction.op is ops.while_ else min(inside, default=0)

    def compute(self, step: Step) -> None:
        x = step.instruction
        shapes = leaves_in([x, *x.operands])
        numeric = all(leaf.size and KIND[leaf.dtype] != "o" for leaf in shapes)
        if step.tiling or (numeric and (CPU.abilities.fuses(x) or x.op is ops.concatenate)):
            fusion = step.fusion
            inputs = {inner: self._input(outer) for inner, outer in fusion.inputs.items()}
            FusionWriter(self.source, fusion, inputs, list(map(self._value, step.writes, x.shape.leaves()))).write()
            self._work += work.fusion_work(step)
        elif numeric and x.op is ops.dynamic_update_slice and x.shape.size > 1:
            self._update(step)
            self._work += work.CALL + work.copy_work(x.operands[1].shape.nbytes)
        else:
            kernel = kernel_for(x) if numeric else None
            self._kernel(step, kernel)
            self._work += work.kernel_work(x, is_reference=kernel is None)

    def _update(self, step: Step) -> None:
        x = step.instruction
        base, update, *starts = x.operands
        (target,) = step.writes
        result = self._value(target, x.shape)
        if step.reads[0] is not target:
            self._assign(target, x.shape, self._input(base))
        parts = [
            window(self.source, self._input(start), *sizes)
            for start, *sizes in zip(starts, update.shape.dims, x.shape.dims)
        ]
        value = self._input(update)
        if update.shape.size == 1:  # whole numbers index twice as fast as slices
            parts = list(map(first_index, parts))
            value = self.source.scalar(value)
        elif update.shape.dims[0] == 1:
            parts[0] = first_index(parts[0])
            value = self.source.derive(value, "[0]", update.shape.dims[1:])
        self.source.line(f"{result.name}{subscript(parts) or '[...]'} = {value.name}")

    def _kernel(self, step: Step, kernel: Callable[..., Any] | None) -> None:
        x = step.instruction
        source = self.source
        results = list(zip(step.writes, x.shape.leaves()))
        operands = [self._in_memory(*leaf, True).name for leaf in zip(step.reads, leaves_in(x.operands))]
        if kernel is None:
            names = [source.fresh("y") for _ in results]
            callee = source.refer(functools.partial(reference_leaves, x), x.op.name if x.op.builtin else "kernel")
            source.line(f"[{', '.join(names)}] = {callee}({', '.join(operands)})")
            for name, (buffer, leaf) in zip(names, results):
                self._assign(buffer, leaf, Val(name, leaf.dtype, leaf.dims))
                source.line(f"del {name}")
            return
        outputs = [self._in_memory(*leaf, False) for leaf in results]
        source.line(f"{source.refer(kernel, x.op.name)}({', '.join([*operands, *(y.name for y in outputs)])})")
        for output, (buffer, leaf) in zip(outputs, results):
            if self._variable(buffer):
                self._assign(buffer, leaf, output)

    # Control flow.

    def nest(self, step: Step, write: Callable[[Step], None]) -> None:
        source = self.source
        if source.depth % _MAX_DEPTH != _MAX_DEPTH - 1:
            return write(step)
        name = source.fresh("nested")
        self._has_inner_functions = True
        with source.block(f"def {name}():"):
            first = len(source.lines)
            write(step)
            if self.variables:
                source.line(f"nonlocal {', '.join(v.name for v in self.variables.values())}", at=first)
        source.line(f"{name}()")

    def repeating(self, step: Step) -> contextlib.AbstractContextManager[None]:
        return self.source.block("while True:")

    def leave_unless(self, condition: Block) -> None:
        self.source.line(f"if not {self._input(condition.root).name}: break")
        self.source.line("if work[0] > work[1]: raise OutOfWork")

    def choices(self, step: Step) -> list[contextlib.AbstractContextManager[None]]:
        """There is no `elif`, which Python's compiler nests."""
        index = self._input(step.instruction.operands[0])
        last = len(step.blocks) - 1
        number = self.source.let("branch", f"int({'not ' * (index.dtype == PRED)}{index.name})")
        tests = [*(f"{number} == {at}" for at in range(last)), f"not 0 <= {number} < {last}"]
        return [self.source.block(f"if {test}:") for test in tests]


def _reshaped(old: Shape, offset: int, new: Shape) -> str:
    """The method calls that see a dense array's bytes, from `offset` on, under another shape."""
    if old == new and not offset:
        return ""
    before = order_of(old)[::-1]
    after = order_of(new)[::-1]
    text = "" if before == tuple(range(old.rank)) else f".transpose({before})"
    if new.size != old.size:
        start = offset // old.dtype.itemsize
        text += f".reshape(-1)[{start}:{start + new.size}]"
    text += f".reshape({tuple(new.dims[axis] for axis in after)})"
    return text if after == tuple(range(new.rank)) else f"{text}.transpose({inverse(after)})"
