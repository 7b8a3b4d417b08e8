"""What the kernels for ops with a scalar body share: their arrays, and a loop over the axes that do not interact."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from ...ir.core.graph import Instruction, leaves_in
from ...ir.plan.steps import Step
from ...ir.program.cse_keys import cse_key
from ...ir.types.dtypes import KIND
from ...ir.types.layout import ceil_div
from ..codegen import accesses
from ..codegen.accesses import Array
from ..codegen.launcher import Launcher
from ..llvm.abi import TASK, WORD
from ..llvm.conversions import decode, encode
from ..llvm.regions import can_call, is_straight
from ..llvm.writer import Function, Unit, Value
from ..loops.affine import ZERO, Index, Lanes, Position, first_lanes
from ..loops.tasks import Task

_NARROWEST = 4  # bytes that a lane is counted as
_FEWEST_LANES = 4  # a narrower vector that divides an axis evenly is worse than a wider one with a mask
_UNROLLED = 9  # positions of a box that are written out

Carried = list[Value]


def applies(x: Instruction) -> bool:
    """Whether its arrays hold numbers, and registers can run its bodies."""
    shapes = leaves_in([x, *x.operands])
    return all(shape.size and KIND[shape.dtype] in "biufc" for shape in shapes) and all(map(can_call, x.regions))


def emitter(write: Callable[[Sweep], Task]) -> Callable[[Launcher, Step, Sequence[Value], Sequence[Value]], None]:
    """A lowering's `emit`, from the function that writes the op's one task."""

    def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
        x = step.instruction
        key = cse_key(x), *(operand.shape for operand in x.operands)
        task = launcher.once(key, lambda: write(Sweep(launcher.unit, x)))
        launcher.launch(task.name, [*operands, *results], task.tiles, task.parallel, task.scratch_bytes, task.work)

    return emit


class Sweep:
    """A task while it is being written. Its arguments are the instruction's operands, and then its results."""

    def __init__(self, unit: Unit, x: Instruction) -> None:
        self.x = x
        self.f = f = Function(unit, x.op.name, TASK)
        arguments, self._start, self._stop, self.scratch = f.parameters
        shapes = leaves_in([*x.operands, x])
        arrays = [Array.dense(f.load(arguments.offset(WORD * at), "ptr"), shape) for at, shape in enumerate(shapes)]
        self.operands = arrays[: len(x.operands)]
        self.results = arrays[len(x.operands) :]
        self.lanes = Lanes()
        self.most_lanes = unit.vector_bytes // max(_NARROWEST, *(shape.dtype.itemsize for shape in shapes))
        self._tiles = 1

    @contextlib.contextmanager
    def over(self, free: Mapping[int, int], vector: int | None = None) -> Iterator[dict[int, Index]]:
        """The task's body, which gets an index for each of the `free` axes. Those have these sizes, major first."""
        f = self.f
        counts = dict(free)
        width = 1
        if vector is not None and all(map(is_straight, self.x.regions)):
            even = math.gcd(free[vector], self.most_lanes)
            width = even if even >= min(_FEWEST_LANES, free[vector]) else self.most_lanes
            counts[vector] = ceil_div(free[vector], width)
        self._tiles = math.prod(counts.values())
        with f.loop(self._start, self._stop, name="tile") as tile:
            indices = {}
            rest = tile.index
            for axis, count in reversed(counts.items()):
                indices[axis] = Index.of(rest % count) if count > 1 else ZERO
                rest = rest // count
            if vector is not None and width > 1:
                first = indices[vector].times(width)
                indices[vector] = first._replace(step=1)
                left = f.intrinsic("smin", free[vector] - first.first(f), width)
                self.lanes = first_lanes(width, left) if free[vector] % width else Lanes(width)
            yield indices
        f.do("ret void")

    def task(self, work: int, scratch_bytes: int = 0) -> Task:
        return Task(self.f.name, self._tiles, work, scratch_bytes)

    def load(self, arrays: Sequence[Array], position: Position) -> list[Value]:
        """In register types, with a lane for each of the sweep's."""
        loaded = (decode(accesses.load(array, position, self.lanes, {}), array.dtype) for array in arrays)
        return self.spread(list(loaded))

    def store(self, arrays: Sequence[Array], position: Position, values: Sequence[Value]) -> None:
        for array, value in zip(arrays, values):
            accesses.store(array, position, self.lanes, encode(value, array.dtype))

    def spread(self, values: Sequence[Value]) -> list[Value]:
        return [value.spread(self.lanes.width) for value in values]

    def fold(
        self, sizes: Mapping[int, int], carried: Carried, body: Callable[[dict[int, Index], Carried], Carried]
    ) -> Carried:
        """`carried = body(indices, carried)` at each position of a box, in row-major order."""
        axes = list(sizes)

        def nest(indices: dict[int, Index], carried: Carried) -> Carried:
            if len(indices) == len(axes):
                return self.spread(body(indices, carried))
            axis = axes[len(indices)]
            if sizes[axis] == 1 or math.prod(sizes.values()) <= _UNROLLED:
                for index in range(sizes[axis]):
                    carried = nest(indices | {axis: Index(index)}, carried)
                return carried
            with self.f.loop(0, sizes[axis], carried=carried, name=f"dim{axis}") as loop:
                loop.carried = nest(indices | {axis: Index.of(loop.index)}, loop.carried)
            return loop.carried

        return nest({}, self.spread(carried))

    def only_if(self, conditions: Sequence[Value], carried: Carried, body: Callable[[], Carried]) -> Carried:
        """What `body` gives where all the scalar conditions hold, and otherwise `carried`."""
        if not conditions:
            return body()
        with self.f.when(functools.reduce(Value.__and__, conditions), carried) as chosen:
            chosen.carried = self.spread(body())
        return chosen.carried


def position_of(*parts: Mapping[int, Index]) -> Position:
    """From indices by axis, which together name every axis."""
    indices = {axis: index for part in parts for axis, index in part.items()}
    return tuple(indices[axis] for axis in range(len(indices)))


def major_first(array: Array, dims: Sequence[int], axes: Sequence[int]) -> dict[int, int]:
    """The sizes of these axes, in the order that they have in memory."""
    return {axis: dims[axis] for axis in sorted(axes, key=lambda axis: -array.strides[axis])}


def adjacent_axis(array: Array, axes: Sequence[int]) -> int | None:
    """The one among them whose elements lie side by side."""
    return next((axis for axis in axes if array.strides[axis] == 1), None)
