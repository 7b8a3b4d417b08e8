"""The back ends: what each needs of a program, and what it makes of one."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...ir.core.graph import CONTROL_FLOW, Instruction, leaves_in, walk
from ...ir.plan.steps import Plan
from ...ir.plan.target import CPU, Target
from ...ir.program.program import Program
from ...ir.support.collector import collector_paused
from ...ir.support.errors import BadValue, Error, Unsupported
from ...passes.pipeline import Pipeline
from ...runtime.host.reference import InterpreterRunner
from ...runtime.numpy import kernels
from ...runtime.numpy.runner import NumpyRunner
from ..optimizing.optimize import pin_layouts

Passes = Sequence[Any] | None  # None for the back end's own choice
Run = Callable[..., Sequence[np.ndarray]]  # from the arguments' leaves to the results'

# What compiling to native code costs, in the nanoseconds that `NumpyRunner.work` counts.
COMPILE_COST = 30_000_000
COMPILE_COST_PER_OP = 1_000_000


class Runner(Protocol):
    @property
    def source(self) -> str: ...

    def run(self, *leaves: Any) -> Sequence[np.ndarray]: ...


class Build(NamedTuple):
    """A program of known sizes, ready to run on one back end."""

    backend: Backend
    program: Program
    runner: Runner
    run: Run


class Compiled:
    """Holds the current build. To move to another back end is to assign `build`, which no thread can see half done."""

    def __init__(self, build: Build) -> None:
        self.build = build


class Backend(abc.ABC):
    name: str
    default_passes: Passes = None
    takes_layouts = False  # its arguments must have the parameters' layouts, and it may write over donated ones
    takes_devices = False  # JAX's arrays stay where they are

    @property
    def first(self) -> Backend:
        """What runs a program's first call."""
        return self

    @property
    def final(self) -> Backend:
        """What runs it in the end."""
        return self

    @collector_paused()
    def compile(self, program: Program, passes: Passes) -> Compiled:
        """It edits the program."""
        return Compiled(self.build(program, passes))

    @abc.abstractmethod
    def build(self, program: Program, passes: Passes) -> Build: ...

    def _finished(self, program: Program, make_runner: Callable[[Program], Runner]) -> Build:
        for instruction in walk(program.entry):
            if instruction.op.kernel is None and instruction.op.expand is None:
                raise Unsupported(f"the op {instruction.op.name} has no kernel, so it cannot run", instruction.location)
        runner = make_runner(program)
        return Build(self, program, runner, runner.run)


class _Interpreter(Backend):
    name = "interpreter"
    default_passes = ()

    def build(self, program: Program, passes: Passes) -> Build:
        Pipeline(program).run(["infer-shapes"] if passes is None else passes)
        return self._finished(program, InterpreterRunner)


class _Xla(Backend):
    name = "xla"
    takes_devices = True

    def build(self, program: Program, passes: Passes) -> Build:
        from ..jax_bridge.backend import XlaRunner

        pipeline = Pipeline(program)
        pipeline.run(passes)
        pipeline.ensure_expanded()
        return self._finished(program, XlaRunner)


class PlanningBackend(Backend):
    """One that gives the passes a target, and runs the plan that they make."""

    takes_layouts = True

    @property
    @abc.abstractmethod
    def target(self) -> Target: ...

    @abc.abstractmethod
    def runner(self, plan: Plan) -> Runner: ...

    @abc.abstractmethod
    def scratch_bytes(self, x: Instruction) -> int:
        """The memory for copies that this op's kernel makes for itself."""

    def plan(self, program: Program, passes: Passes) -> Plan | None:
        """None if an op has no shape rule, which leaves sizes unknown until it has run."""
        program.target = self.target
        pipeline = Pipeline(program)
        pipeline.run(passes)
        if passes is not None:
            pipeline.ensure_planned()
        return program.plan

    def build(self, program: Program, passes: Passes) -> Build:
        plan = self.plan(program, passes)
        if plan is None:
            return INTERPRETER.build(program, ())
        return self._finished(program, lambda _: self.runner(plan))


class _Numpy(PlanningBackend):
    name = "numpy"

    @property
    def target(self) -> Target:
        return CPU

    def runner(self, plan: Plan) -> Runner:
        return NumpyRunner(plan)

    def scratch_bytes(self, x: Instruction) -> int:
        return kernels.scratch_bytes(x)


class _Native(PlanningBackend):
    """Its modules are imported on first use, and LLVM only when there is code to compile."""

    name = "native"

    @property
    def target(self) -> Target:
        from ...runtime.native.lowerings import TARGET

        return TARGET

    def runner(self, plan: Plan) -> Runner:
        try:
            from ...runtime.native.emitter import emit
            from ...runtime.native.loader import NativeRunner

            return NativeRunner(emit(plan), plan)
        except Error:
            raise
        except Exception as error:  # no llvmlite, no executable memory, a system that lacks a call: all end alike
            raise Unsupported(f"native code did not load on this machine: {type(error).__name__}: {error}") from error

    def scratch_bytes(self, x: Instruction) -> int:
        from ...runtime.native.lowerings import scratch_bytes

        return scratch_bytes(x)

    def build(self, program: Program, passes: Passes) -> Build:
        if any(leaf.dtype.hasobject for leaf in leaves_in(walk(program.entry, CONTROL_FLOW))):
            return NUMPY.build(program, passes)  # strings and resources are Python objects, which only it can move
        return super().build(program, passes)


class _Auto(Backend):
    name = "auto"

    @property
    def first(self) -> Backend:
        return NUMPY

    @property
    def final(self) -> Backend:
        return NATIVE

    def build(self, program: Program, passes: Passes) -> Build:
        return NUMPY.build(program, passes)

    @collector_paused()
    def compile(self, program: Program, passes: Passes) -> Compiled:
        original = program.clone()
        build = self.build(program, passes)
        return _Moving(build, original, passes) if isinstance(build.runner, NumpyRunner) else Compiled(build)


class _Moving(Compiled):
    """Runs on NumPy until that has cost as much as compiling would, and then moves to native code."""

    def __init__(self, on_numpy: Build, original: Program, passes: Passes) -> None:
        super().__init__(on_numpy._replace(run=self._run_counting))
        self._on_numpy = on_numpy
        self._original = original
        self._passes = passes
        self._threshold = COMPILE_COST + COMPILE_COST_PER_OP * len(walk(on_numpy.program.entry))

    def _run_counting(self, *leaves: Any) -> Sequence[np.ndarray]:
        runner: Any = self._on_numpy.runner
        if runner.work < self._threshold:
            return runner.run(*leaves)
        self.build = self._native_build()
        return self.build.run(*leaves)

    @collector_paused()
    def _native_build(self) -> Build:
        # Callers already rely on the layouts that were chosen for "auto" pins.
        chosen = self._on_numpy.program
        program = self._original.clone()
        pin_layouts(program, [leaf.layout for leaf in leaves_in(chosen.entry.parameters)], None)
        program.auto_parameters = frozenset()
        program.result_pins = chosen.result_pins
        try:
            return NATIVE.build(program, self._passes)
        except Unsupported:
            return self._on_numpy


INTERPRETER = _Interpreter()
NUMPY = _Numpy()
NATIVE = _Native()
BACKENDS = {backend.name: backend for backend in (_Auto(), INTERPRETER, NUMPY, NATIVE, _Xla())}


def backend_named(name: str) -> Backend:
    if not isinstance(name, str) or name not in BACKENDS:
        raise BadValue(f"there is no back end called {name!r}; there are {', '.join(BACKENDS)}")
    return BACKENDS[name]
