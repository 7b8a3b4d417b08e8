"""The back ends: what each needs of a program, and what it makes of one."""

from __future__ import annotations

import abc
import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from ...ir.core.graph import CONTROL_FLOW, Instruction, leaves_in, walk
from ...ir.plan.steps import Plan
from ...ir.plan.target import CPU, Target
from ...ir.program.program import Program
from ...ir.support.errors import BadValue, Error, Unsupported, printable, user_location
from ...ir.support.stack import extra_frames
from ...ir.values.memory import require_fits
from ...passes.layouts import layout_problems
from ...passes.pipeline import FOR_ONE_TARGET, Pipeline
from ...runtime.host.disk_cache import cache_folder
from ...runtime.host.reference import InterpreterRunner
from ...runtime.numpy import kernels
from ...runtime.numpy.runner import NumpyRunner
from .auto import Auto
from .builds import Backend, Build, Passes, Runner

EMITTER_FRAMES = 1000  # it recurses through nested loops, and then through the deepest fusion that the passes make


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
        from ..jax.bridge.backend import XlaRunner

        # Layouts that the user had us choose are kept. Those chosen here, for no known device, would only hinder.
        was_laid_out = next(layout_problems(program), None) is None
        pipeline = Pipeline(program)
        pipeline.run(passes)
        pipeline.ensure_expanded()
        return self._finished(program, lambda ready: XlaRunner(ready, keeps_layouts=was_laid_out))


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
        if passes is not None and passes is not FOR_ONE_TARGET:
            pipeline.ensure_planned()
        return program.plan

    def build(self, program: Program, passes: Passes) -> Build:
        plan = self.plan(program, passes)
        if plan is None:
            return INTERPRETER.build(program, ())
        require_fits(plan.arena_bytes + program.result_shape.nbytes, "the program")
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
        from ...runtime.native.lowerings import target_for

        with _loading_native():
            from ...runtime.llvm.engine import host_machine

            return target_for(host_machine())

    def runner(self, plan: Plan) -> Runner:
        _start_llvm()
        from ...runtime.native.emitter import emit
        from ...runtime.native.loader import NativeRunner
        from ...runtime.native.slots import host_steps_of

        with extra_frames(EMITTER_FRAMES):
            artifact = emit(plan)
        with _loading_native():
            return NativeRunner(artifact, host_steps_of(plan, artifact.manifest.host_steps))

    def scratch_bytes(self, x: Instruction) -> int:
        from ...runtime.native.lowerings import scratch_bytes

        return scratch_bytes(x)

    def build(self, program: Program, passes: Passes) -> Build:
        if any(leaf.dtype.hasobject for leaf in leaves_in(walk(program.entry, CONTROL_FLOW))):
            return NUMPY.build(program, passes)  # strings and resources are Python objects, which only it can move
        _start_llvm()
        from ...runtime.native.loader import NativeRunner
        from .stored import Stored

        stored = Stored.of(program, passes) if cache_folder() else None
        if stored and (found := stored.read()):
            artifact, parameters = found
            fresh = functools.cache(lambda: PlanningBackend.build(self, program.clone(), passes))
            with _loading_native():
                runner = NativeRunner(artifact, source=lambda: fresh().runner.source)
            return Build(self, program, parameters, runner, runner.run, lambda: fresh().program)
        build = super().build(program, passes)
        if stored and isinstance(build.runner, NativeRunner):
            stored.write(build.runner.artifact, list(build.parameters))
        return build


class _NativeForAuto(_Native):
    """`auto` stays on NumPy after `Unsupported`. A fault of ours must neither stop the user's call nor be hidden."""

    def __init__(self) -> None:
        self._warned: dict[Any, Any] = {}  # so that Python's default filter shows each message once

    def build(self, program: Program, passes: Passes) -> Build:
        try:
            return NATIVE.build(program, passes)
        except Unsupported:
            raise
        except Exception as error:
            cause = printable(f"{type(error).__name__}: {error}")
            name = printable(program.name)
            message = f"minormajor failed to compile {name} to native code, so it stays on numpy: {cause}"
            at = user_location()
            warnings.warn_explicit(message, UserWarning, at.file, at.line, registry=self._warned)
            raise Unsupported(message) from error


def _start_llvm() -> None:
    with _loading_native():
        from ...runtime.llvm.engine import require_executable_memory

        require_executable_memory()


@contextlib.contextmanager
def _loading_native() -> Iterator[None]:
    """Only for what depends on the machine. A fault in writing the code is ours, and keeps its type and traceback."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # no llvmlite, no executable memory, a system that lacks a call: all end alike
        raise Unsupported(f"native code did not load on this machine: {type(error).__name__}: {error}") from error


INTERPRETER = _Interpreter()
NUMPY = _Numpy()
NATIVE = _Native()
BACKENDS = {backend.name: backend for backend in (Auto(NUMPY, _NativeForAuto()), INTERPRETER, NUMPY, NATIVE, _Xla())}


def backend_named(name: str) -> Backend:
    if not isinstance(name, str) or name not in BACKENDS:
        raise BadValue(f"there is no back end called {name!r}; there are {', '.join(BACKENDS)}")
    return BACKENDS[name]
