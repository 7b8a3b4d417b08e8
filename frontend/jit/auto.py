"""`auto`: NumPy, which is ready at once, until it has cost as much as native code would have; and then native code.

That is the rule of ski rental: whatever the number of calls, it spends less than twice what the better of the two would
have. Costs are counted and not timed, so a program moves at the same call in every run. A call that is known to pass
the limit moves before it starts. If a loop passes it unforeseen, the call starts again on native code.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import leaves_in, walk
from ...ir.core.traits import Trait
from ...ir.plan.steps import Plan, Step
from ...ir.program.program import Program
from ...ir.support.collector import collector_paused
from ...ir.support.errors import Unsupported
from ...ir.support.platform import at_fork
from ...passes.pipeline import FOR_ANY_TARGET, FOR_ONE_TARGET, Pipeline
from ...runtime.numpy.runner import NumpyRunner, OutOfWork
from ..graphs.optimizing.optimize import pin_layouts
from .builds import Backend, Build, Compiled, Passes

# How much longer native code takes to compile than NumPy code, in the unit of `runtime/numpy/work.py` and fitted alike.
COMPILE_COST = 20_000_000
COMPILE_COST_PER_OP = 400_000  # of the steps that differ from each other
_PRODUCT_OPS = 40  # what a matrix product counts as, for the kernels that it needs
_PRODUCT_DRIVER_OPS = 60  # and the first of them, for the loops around those kernels, which all products share

_moving = threading.RLock()  # so that threads which reach the limit together compile once


def _after_fork() -> None:
    global _moving
    _moving = threading.RLock()


at_fork(after_in_child=_after_fork)


class Auto(Backend):
    name = "auto"

    def __init__(self, first: Backend, final: Backend) -> None:
        self._first = first
        self._final = final

    @property
    def first(self) -> Backend:
        return self._first

    @property
    def final(self) -> Backend:
        return self._final

    def build(self, program: Program, passes: Passes) -> Build:
        return self._first.build(program, passes)

    @collector_paused()
    def compile(self, program: Program, passes: Passes) -> Compiled:
        if passes is None:
            Pipeline(program).run(FOR_ANY_TARGET)
            passes = FOR_ONE_TARGET
        spare = program.clone()
        build = self.build(program, passes)
        if not isinstance(build.runner, NumpyRunner) or program.plan is None:
            return Compiled(build)
        compiled = Compiled(build)
        compiled.build = build._replace(run=_Mover(compiled, program.plan, self._final, spare, passes).run)
        return compiled


class _Mover:
    """It knows its `Compiled` only weakly, so that a dropped function is freed at once."""

    def __init__(self, compiled: Compiled, plan: Plan, final: Backend, spare: Program, passes: Passes) -> None:
        assert isinstance(compiled.build.runner, NumpyRunner)
        self._compiled = weakref.ref(compiled)
        self._start = compiled.build
        self._runner = compiled.build.runner
        self._final = final
        self._spare = spare
        self._passes = passes
        self._moved: Build | None = None
        self._limit: float = _compile_cost(plan)
        self._donated: Sequence[int] = ()  # the arguments to save, in case the call must start again
        steps = list(plan.entry.all_steps())
        if not any(_may_run_long(step) for step in steps):
            return
        if not any(step.instruction.has_effects for step in plan.entry.steps):
            self._runner.limit_work(self._limit)
            self._donated = sorted(spare.donated)
        elif any(step.instruction.op is ops.while_ and step.trips is None for step in steps):
            self._limit = -math.inf  # what a loop has printed or been fed cannot be taken back

    def run(self, *leaves: Any) -> Sequence[np.ndarray]:
        runner = self._runner
        if runner.work + runner.expected_work < self._limit:
            saved = [leaves[at].copy(order="K") for at in self._donated]
            try:
                return runner.run(*leaves)
            except OutOfWork:
                for at, values in zip(self._donated, saved):
                    leaves[at][...] = values
        return self._move().run(*leaves)

    def _move(self) -> Build:
        """If Ctrl-C stops it, the next call tries again."""
        with _moving:
            self._moved = self._moved or self._final_build()
        if compiled := self._compiled():
            compiled.build = self._moved
        return self._moved

    @collector_paused()
    def _final_build(self) -> Build:
        # Callers already rely on the layouts that were chosen for "auto" pins.
        chosen = self._start.program
        program = self._spare.clone()
        pin_layouts(program, [leaf.layout for leaf in leaves_in(chosen.entry.parameters)], None)
        program.auto_parameters = frozenset()
        program.result_pins = chosen.result_pins
        try:
            return self._final.build(program, self._passes)
        except Unsupported:
            self._runner.limit_work(math.inf)
            return self._start


def _may_run_long(step: Step) -> bool:
    """Whether it is a loop of unknown trips, or a branch that holds any loop."""
    if step.instruction.op is ops.while_:
        return step.trips is None
    return any(inner.instruction.op is ops.while_ for block in step.blocks for inner in block.all_steps())


def _compile_cost(plan: Plan) -> int:
    """Steps that are alike share their code."""
    sizes: dict[object, int] = {}
    for step in plan.entry.all_steps():
        x = step.instruction
        members = [x] if step.blocks else walk([x])
        is_product = x.has(Trait.CONTRACTS)
        key = (x.op, x.shape.dtype) if is_product else (x.shape, len(members), members[-1].op)
        sizes[key] = _PRODUCT_OPS if is_product else len(members)
        if is_product:
            sizes["driver"] = _PRODUCT_DRIVER_OPS
    return COMPILE_COST + COMPILE_COST_PER_OP * sum(sizes.values())
