"""Running variants of a program, and judging their results against the shadow's."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import CALLS, Computation, Instruction
from ....ir.core.interpreter import evaluate, run
from ....ir.core.traits import Trait
from ....ir.module import Module
from ....ir.ops.products import accumulator_type
from ....ir.program.program import Program
from ....ir.program.trace import Value
from ....ir.types.convert import convert
from ....ir.types.dtypes import F32, F64, KIND, DType, is_narrow_float
from ....ir.types.tuples import leaves_of
from ....passes.cleanup.trip_counts import trip_count
from ...jit.executable import compile
from ..accuracy.measure import has_nan, relative_error, scale_of
from ..accuracy.widening import Roles
from ..rendering.progress import progress
from .callbacks import CallbackRaised, unguard_callbacks
from .retyping import Injection, Retyping, filled, giving
from .shadow_run import ShadowRun, trip_limit

# Nothing is timed, so that a report is the same in every run. These are rough seconds on one core.
_BUDGET = 12.0
_FEWEST_TRIALS = 12
_MOST_TRIALS = 300
_INTERPRETED = 4e-5, 2e-9  # for each op that runs, and for each element that it gives
_COMPILED = 1e-3, 1e-9  # for each op that is written, and for each element
_PRODUCT = 4e-11  # for each multiplication in a dot
_SLOW = 0.5  # seconds a trial, from which a user waits long for the report
_KEPT_WEIGHTS = 1 << 29  # elements that stay widened from trial to trial
_SMALLEST_WEIGHT = 1 << 14
_NUDGE = 1 + math.pi * 2.0**-50  # a dozen ULPs of f64, with bits all the way down


class Trials:
    def __init__(self, program: Program, arguments: Sequence[Any], roles: Roles, seen: ShadowRun) -> None:
        self._program = program
        self._arguments = arguments
        self._roles = roles
        self._limits = {x: trip_limit(trips) for x, trips in seen.longest.items() if trip_count(x) is None}
        written, steps, elements, products = _work(program.entry, 1, seen.runs)
        interpreted = steps * _INTERPRETED[0] + elements * _INTERPRETED[1]
        compiled = written * _COMPILED[0] + elements * _COMPILED[1]
        self._compiles = compiled < interpreted
        seconds = min(compiled, interpreted) + products * _PRODUCT
        self.left = min(max(int(_BUDGET / seconds), _FEWEST_TRIALS), _MOST_TRIALS)
        self.made = 0
        self.is_slow = seconds > _SLOW
        self._weights: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
        self._room = _KEPT_WEIGHTS

    def run(
        self,
        floor: DType,
        kept: Container[Instruction],
        altered: Mapping[Instruction, Sequence[Injection]] | None = None,
        rounds_results: bool = True,
    ) -> list[np.ndarray]:
        self.left -= 1
        self.made += 1
        with progress(f"trial {self.made}"):
            return self.variant(floor, kept, altered or {}, rounds_results)()

    def variant(
        self,
        floor: DType,
        kept: Container[Instruction],
        altered: Mapping[Instruction, Sequence[Injection]],
        rounds_results: bool = False,
    ) -> Callable[[], list[np.ndarray]]:
        """What runs the program with these changes. If a callback raises, every result is NaN."""
        source = self._program.entry
        retyping = Retyping(self._roles, floor, kept, altered, self._limits)
        entry = retyping.computation(source, self._program.parameter_shapes)
        if rounds_results:
            giving(entry, source.root.shape)
        executable = compile(Module(Program(entry))) if self._compiles else None

        def call() -> list[np.ndarray]:
            try:
                results = executable(*self._arguments) if executable else evaluate(entry, self._arguments, self._step)
            except CallbackRaised:
                return [np.full(leaf.dims or (), np.nan) for leaf in source.root.shape.leaves()]
            return leaves_of(results)

        return call

    def _step(self, x: Instruction, operands: list[Any]) -> Any:
        """Much of a model's trial would go on widening the same weights again, so each is widened once."""
        sums_in_f32 = x.op is ops.dot and accumulator_type(operands[0].dtype, operands[1].dtype, x.shape.dtype) == F32
        if sums_in_f32 or (x.op is ops.convert and x.shape.dtype == F32):
            operands = [self._in_f32(value) if _is_weight(y) else value for y, value in zip(x.operands, operands)]
        return run(x, operands)

    def _in_f32(self, weight: np.ndarray) -> np.ndarray:
        key = weight.ctypes.data, weight.shape, weight.strides, weight.dtype
        if key not in self._weights:
            if weight.size > self._room:
                return weight
            self._room -= weight.size
            self._weights[key] = weight, np.ascontiguousarray(convert(weight, F32))  # the first keeps its address taken
        return self._weights[key][1]

    def nudged(self) -> list[np.ndarray]:
        """The shadow's results for arguments that differ in f64's last digits. Equal ones stay equal."""
        floats = [x for x in self._program.entry.parameters if not x.shape.is_tuple and KIND[x.shape.dtype] == "f"]
        return self.run(F64, self._roles.rounding, {x: [_nudged] for x in floats}, rounds_results=False)

    def module(self, floor: DType, kept: Container[Instruction]) -> Module:
        """It takes and gives what the program does."""
        source = self._program.entry
        entry = Retyping(self._roles, floor, kept, is_quiet=False).computation(source, self._program.parameter_shapes)
        program = self._program.clone()
        program.entry = giving(entry, source.root.shape)
        unguard_callbacks(program.entry)
        program.origin = None
        program.marks = {}
        return Module(program)


def _is_weight(x: Instruction) -> bool:
    """Whether it is a large narrow array that is the same in every trial."""
    if not is_narrow_float(x.shape.dtype) or (x.shape.size or 0) < _SMALLEST_WEIGHT:
        return False
    return _is_weight(x.operands[0]) if x.op is ops.transpose else x.op in (ops.parameter, ops.constant)


def _nudged(parameter: Value, _: Sequence[Value]) -> Value:
    wide = ops.convert(parameter, dtype=F64)
    return ops.multiply(wide, filled(wide, _NUDGE))


def _work(computation: Computation, runs: int, trips: Mapping[Instruction, int]) -> np.ndarray:
    """The ops that are written, those that run, the elements that they give, and the multiplications in dots."""
    total = np.zeros(4)
    for x in computation:
        total += 1, runs, 0, 0
        if x.has(CALLS):
            total += sum(_work(region, max(trips.get(x, runs), runs), trips) for region in x.regions)
        elif not x.shape.is_tuple and not x.has(Trait.VIEW) and not x.has(Trait.NAMES_MEMORY):
            size = x.shape.size or 0
            reduction_size = x.reduction_size if x.has(Trait.CONTRACTS) else 0
            read = sum(y.shape.size or 0 for y in x.operands) if reduction_size or x.op is ops.reduce else 0
            total += 0, 0, runs * (size + read), runs * size * reduction_size
    return total


class Reference:
    """The shadow's results, and the magnitude that each one's error is a share of."""

    def __init__(self, exact: Sequence[np.ndarray]) -> None:
        self.exact = exact
        self.scales = [0.0 if KIND[x.dtype] == "o" else scale_of(x) for x in exact]
        self.unknown: set[int] = set()  # results that not even f64 gets right
        self.ignored: set[int] = set()  # results that the user does not ask about
        self.with_meant_nans: set[int] = set()

    def errors(self, results: Sequence[np.ndarray]) -> list[float]:
        """Infinite for a result that holds a NaN which is not meant, even if the shadow has it too."""
        are_lost = [has_nan(x) and at not in self.with_meant_nans for at, x in enumerate(results)]
        return [math.inf if are_lost[at] else self.error(at, x) for at, x in enumerate(results)]

    def error(self, at: int, result: np.ndarray) -> float:
        return 0.0 if at in self.ignored else relative_error(result, self.exact[at], self.scales[at])

    def avoidable(self, results: Sequence[np.ndarray]) -> float:
        """The worst error among those that the shadow does not share."""
        return max((self.error(at, x) for at, x in enumerate(results) if at not in self.unknown), default=0.0)
