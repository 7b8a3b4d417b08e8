"""What the kernels for ops with a scalar body share: their arrays, and a loop over the axes that do not interact."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.plan.machine import Machine
from ...ir.plan.steps import Step
from ...ir.program.cse_keys import cse_key
from ...ir.types.dtypes import KIND, PRED
from ...ir.types.layout import ceil_div
from ..codegen.launcher import Launcher, Pointers
from ..llvm.regions import can_call, is_straight
from ..loops import nodes
from ..loops.affine import ZERO, Element, Index, Memory, MemRef, Position
from ..loops.builder import UNROLLED_BOX, Builder
from ..loops.nodes import Expression, Task, arithmetic

_NARROWEST = 4  # bytes that a lane is counted as
_FEWEST_LANES = 4  # a narrower vector that divides an axis evenly is worse than a wider one with a mask


def applies(x: Instruction) -> bool:
    """Whether its arrays hold numbers, and registers can run its bodies."""
    shapes = leaves_in([x, *x.operands])
    return all(shape.size and KIND[shape.dtype] in "biufc" for shape in shapes) and all(map(can_call, x.regions))


def emitter(lower: Callable[[Sweep], Task | list[Task]]) -> Callable[[Launcher, Step, Pointers, Pointers], Any]:
    """A lowering's `emit`, from the function that gives the op's task, or its tasks in order."""

    def emit(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> Any:
        x = step.instruction
        key = cse_key(x), *(operand.shape for operand in x.operands)

        def define() -> tuple[list[Task], Sweep]:
            lowered = lower(sweep := Sweep(x, launcher.unit.machine))
            return list(map(launcher.define, [lowered] if isinstance(lowered, Task) else lowered)), sweep

        tasks, sweep = launcher.once(key, define)
        shared = launcher.shared_scratch(sweep.shared_bytes)
        if sweep.may_refuse:
            launcher.clear_flag(shared)
        for task in tasks:
            launcher.run(task, [*operands, *results, shared])
        return launcher.is_flag_set(shared) if sweep.may_refuse else None

    return emit


class Sweep(Builder):
    """A task while it is being built. Its arguments are the instruction's operands, its results and shared scratch."""

    def __init__(self, x: Instruction, machine: Machine) -> None:
        super().__init__()
        self.x = x
        self.machine = machine
        shapes = leaves_in([*x.operands, x])
        names = [f"in{at}" for at in range(len(x.operands))] + [f"out{at}" for at in range(len(x.shape.leaves()))]
        arrays = [MemRef.dense(Memory(name, at), shape) for at, (name, shape) in enumerate(zip(names, shapes))]
        self.operands = arrays[: len(x.operands)]
        self.results = arrays[len(x.operands) :]
        self.lanes = 1
        self.shared_bytes = 0
        self.may_refuse = False
        self.most_lanes = machine.vector_bytes // max(_NARROWEST, *(shape.dtype.itemsize for shape in shapes))

    @contextlib.contextmanager
    def over(self, free: Mapping[int, int], vector: int | None = None, lanes: int = 0) -> Iterator[dict[int, Index]]:
        """The task's body, which gets an index for each of the `free` axes. Those have these sizes, major first."""
        counts = dict(free)
        if vector is not None and all(map(is_straight, self.x.regions)):
            even = math.gcd(free[vector], self.most_lanes)
            self.lanes = lanes or (even if even >= min(_FEWEST_LANES, free[vector]) else self.most_lanes)
            counts[vector] = ceil_div(free[vector], self.lanes)
        with self.tiles(counts) as indices:
            if vector is None or self.lanes == 1:
                yield indices
                return
            first = indices[vector].times(self.lanes)
            left = arithmetic("min", first.times(-1).plus(free[vector]), self.lanes)
            with self.vector(f"i{vector}", first, self.lanes, left if free[vector] % self.lanes else None) as index:
                yield indices | {vector: index}

    def task(self, work: int, scratch_bytes: int = 0) -> Task:
        """Of the statements since the last task."""
        body, self.statements = self.statements, []
        return Task(self.x.op.name, body, work, scratch_bytes)

    def shared(self, nbytes: int) -> Memory:
        self.shared_bytes = nbytes
        return Memory("shared", len(self.operands) + len(self.results))

    def refusing_unless(self, condition: Expression) -> contextlib.AbstractContextManager[None]:
        """A block for valid operands. On others, a byte of shared scratch tells the host to raise the op's error."""
        self.may_refuse = True
        with self.inside(nodes.If(nodes.compute(ops.not_, PRED, self.let(condition)), is_rare=True)):
            self.store([Element(self.shared(1), PRED, ZERO)], [nodes.Number(PRED, 1)])
        return self.when(condition)

    def load(self, arrays: Sequence[MemRef], position: Position) -> list[Expression]:
        return [nodes.load(array.at(position)) for array in arrays]

    def put(self, position: Position, values: Sequence[Expression]) -> None:
        self.store([array.at(position) for array in self.results], values)

    def each(self, sizes: Mapping[int, int]) -> Iterator[dict[int, Index]]:
        """For a `for` statement: the positions of a box in row-major order, by axis."""
        most = UNROLLED_BOX if math.prod(sizes.values()) <= UNROLLED_BOX else 1  # a body may hold another box
        return (dict(zip(sizes, indices)) for indices, _ in self.box(list(sizes.values()), most=most))


def position_of(*parts: Mapping[int, Index]) -> Position:
    """From indices by axis, which together name every axis."""
    indices = {axis: index for part in parts for axis, index in part.items()}
    return tuple(indices[axis] for axis in range(len(indices)))


def major_first(array: MemRef, dims: Sequence[int], axes: Sequence[int]) -> dict[int, int]:
    """The sizes of these axes, in the order that they have in memory."""
    return {axis: dims[axis] for axis in sorted(axes, key=lambda axis: -array.strides[axis])}


def adjacent_axis(array: MemRef, axes: Sequence[int]) -> int | None:
    """The one among them whose elements lie side by side."""
    return next((axis for axis in axes if array.strides[axis] == 1), None)
