"""What the kernels for ops with a scalar body share: their arrays, and a loop over the axes that do not interact."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.plan.steps import Step
from ...ir.program.cse_keys import cse_key
from ...ir.types.dtypes import KIND, PRED, S64
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape
from ..codegen.launcher import Launcher, Pointers
from ..llvm.regions import can_call, is_straight
from ..llvm.unit import Unit
from ..loops import nodes
from ..loops.affine import ZERO, Element, Index, Memory, MemRef, Position, Variable
from ..loops.builder import UNROLLED_BOX, Builder
from ..loops.nodes import Expression, Task, arithmetic, in_bounds

AxesByIndex = Mapping[int, Mapping[int, int]]  # the axes that each index runs over, with their sizes, major first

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
        stops = launcher.extents(step, x, _space_of(x).dims if step.extents else ())
        limited = {axis: launcher.on_stack(stop) for axis, stop in enumerate(stops) if stop is not None}
        key = cse_key(x), *(operand.shape for operand in x.operands), tuple(limited)

        def define() -> tuple[list[Task], Sweep]:
            lowered = lower(sweep := Sweep(x, launcher.unit, limited))
            return list(map(launcher.define, [lowered] if isinstance(lowered, Task) else lowered)), sweep

        tasks, sweep = launcher.once(key, define)
        shared = launcher.shared_scratch(sweep.shared_bytes)
        if sweep.may_refuse:
            launcher.clear_flag(shared)
        arguments = [*operands, *results, shared, *limited.values()]
        for task, first_cut in zip(tasks, sweep.first_cuts):
            launcher.run(task, arguments, first_cut and (limited[first_cut[0]], 1, *first_cut[1:]))
        return launcher.is_flag_set(shared) if sweep.may_refuse else None

    return emit


def _space_of(x: Instruction) -> Shape:
    """The array along whose axes its extents run."""
    return x.shape.leaves()[0] if x.op is ops.reduce_window else x.operands[0].shape


class Sweep(Builder):
    """A task while it is being built.

    Its arguments are the instruction's operands, its results, shared scratch, and the extent of each `limited` axis.
    """

    def __init__(self, x: Instruction, unit: Unit, limited: Iterable[int] = ()) -> None:
        super().__init__()
        self.x = x
        self.unit = unit
        self.machine = machine = unit.machine
        shapes = leaves_in([*x.operands, x])
        names = [f"in{at}" for at in range(len(x.operands))] + [f"out{at}" for at in range(len(x.shape.leaves()))]
        arrays = [MemRef.dense(Memory(name, at), shape) for at, (name, shape) in enumerate(zip(names, shapes))]
        self.operands = arrays[: len(x.operands)]
        self.results = arrays[len(x.operands) :]
        self.stops = {
            axis: Index.of(nodes.load(Element(Memory(f"stop{axis}", at), S64, ZERO)))
            for at, axis in enumerate(limited, len(arrays) + 1)
        }
        # For each task whose last tiles need not run: an axis, how much of it a tile takes, and how many take that.
        self.first_cuts: list[tuple[int, int, int] | None] = []
        self._first_cut: tuple[int, int, int] | None = None
        self.lanes = 1
        self.shared_bytes = 0
        self.may_refuse = False
        self.most_lanes = machine.vector_bytes // max(_NARROWEST, *(shape.dtype.itemsize for shape in shapes))

    @contextlib.contextmanager
    def over(
        self, free: Mapping[int, int], vector: int | None = None, lanes: int = 0, runs: AxesByIndex | None = None
    ) -> Iterator[dict[int, Index]]:
        """The task's body, which gets an index for each of the `free` axes. Those have these sizes, major first.

        It is skipped past their extents. They are axes of the op, unless they stand for `runs` of those.
        """
        counts = dict(free)
        if vector is not None and all(map(is_straight, self.x.regions)):
            even = math.gcd(free[vector], self.most_lanes)
            self.lanes = lanes or (even if even >= min(_FEWEST_LANES, free[vector]) else self.most_lanes)
            counts[vector] = ceil_div(free[vector], self.lanes)
        runs = {axis: {axis: size} for axis, size in free.items()} if runs is None else runs
        steps = dict.fromkeys(free, 1) | ({} if vector is None else {vector: self.lanes})
        self._first_cut = self._cut_of(counts, runs, steps)
        with self.tiles(counts) as indices, self.when(self._is_needed(indices, runs, steps)):
            if vector is None or self.lanes == 1:
                yield indices
                return
            first = indices[vector].times(self.lanes)
            left = arithmetic("min", first.times(-1).plus(free[vector]), self.lanes)
            with self.vector(f"i{vector}", first, self.lanes, left if free[vector] % self.lanes else None) as index:
                yield indices | {vector: index}

    def _cut_of(
        self, counts: Mapping[int, int], runs: AxesByIndex, steps: Mapping[int, int]
    ) -> tuple[int, int, int] | None:
        first = next((axis for axis, count in counts.items() if count > 1), -1)
        major, size = next(iter(runs.get(first, {}).items()), (None, 0))
        if major not in self.stops or (steps[first] > 1 and len(runs[first]) > 1):
            return None
        return major, steps[first], math.prod(counts.values()) // ceil_div(size, steps[first])

    def _is_needed(
        self, numbers: Mapping[int, Index], runs: AxesByIndex, steps: Mapping[int, int]
    ) -> Expression | None:
        tests = []
        for key, run in runs.items():
            rest = numbers[key].times(steps[key])
            for at, (axis, size) in reversed(list(enumerate(run.items()))):
                if axis in self.stops and (at == 0 or steps[key] == 1):  # a vector may wrap round an inner axis
                    tests.append((arithmetic("mod", rest, size) if at else rest, self.stops[axis]))
                rest = arithmetic("div", rest, size)
        return in_bounds(*tests) if tests else None

    def task(self, work: int, scratch_bytes: int = 0) -> Task:
        """Of the statements since the last task."""
        body, self.statements = self.statements, []
        self.first_cuts.append(self._first_cut)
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

    def each_needed(self, sizes: Mapping[int, int]) -> Iterator[dict[int, Index]]:
        """As `each`, over some of the op's own axes, as far as their extents."""
        if self.stops.keys().isdisjoint(sizes):
            yield from self.each(sizes)
            return
        (axis, size), *inner = sizes.items()
        with self.loop(Variable("k"), 0, self.stops.get(axis, size)) as index:
            yield from ({axis: index, **rest} for rest in self.each_needed(dict(inner)))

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
