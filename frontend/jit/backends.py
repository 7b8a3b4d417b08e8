"""The back ends by name: what each needs of a module, and how `auto` moves from one to another."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from ...ir.core.graph import CONTROL_FLOW, leaves_in, walk
from ...ir.core.interpreter import evaluate
from ...ir.module import Module
from ...ir.support.collector import collector_paused
from ...ir.support.errors import BadValue, Unsupported
from ...ir.types.tuples import leaves_of, nest
from ...ir.values.memory import copy_of
from ...passes.pipeline import Pipeline
from ...runtime.numpy.program import NumpyProgram
from ..optimizing.optimize import pin_layouts

NAMES = ("auto", "interpreter", "numpy", "native", "xla")
# What compiling to native code costs, in the nanoseconds that `NumpyProgram.work` counts.
COMPILE_COST, COMPILE_COST_PER_OP = 30_000_000, 1_000_000


class Program(Protocol):
    @property
    def source(self) -> str: ...

    def __call__(self, *leaves: Any) -> Sequence[np.ndarray]: ...


def check_name(backend: str) -> str:
    if backend not in NAMES:
        raise BadValue(f"there is no back end called {backend!r}; there are {', '.join(NAMES)}")
    return backend


class Interpreted:
    def __init__(self, module: Module) -> None:
        self.module = module

    @property
    def source(self) -> str:
        return str(self.module)

    def __call__(self, *leaves: Any) -> list[np.ndarray]:
        remaining = iter(leaves)
        arguments = [nest(shape, remaining) for shape in self.module.parameter_shapes]
        results = []
        for value, shape in zip(leaves_of(evaluate(self.module._entry, arguments)), self.module.result_shape.leaves()):
            results.append(copy_of(value, shape.with_dims(value.shape).with_layout(shape.layout)))
        return results


def _load_native() -> ModuleType:
    try:
        return importlib.import_module("...runtime.native.program", __package__)
    except (ImportError, OSError) as error:
        raise Unsupported(f"the native back end needs llvmlite, which did not load: {error}") from error


class Compiled:
    """A module of known sizes on one back end. `run` takes leaves that have the parameters' layouts.

    It edits the module that it is given.
    """

    @collector_paused()
    def __init__(self, module: Module, backend: str, passes: Sequence[Any] | None) -> None:
        self._passes, self._original = passes, module._clone() if backend == "auto" else None
        self._build(module, "numpy" if backend == "auto" else backend)
        if backend == "auto" and isinstance(self.program, NumpyProgram):
            self._threshold = COMPILE_COST + COMPILE_COST_PER_OP * len(walk(module._entry))
            self.run = self._run_counting

    def _build(self, module: Module, backend: str) -> None:
        if backend == "native" and _holds_objects(module):
            backend = "numpy"
        build = _load_native().NativeProgram if backend == "native" else NumpyProgram
        pipeline, planned = Pipeline(module, by_index=backend == "native"), backend in ("numpy", "native")
        if backend == "interpreter":
            pipeline.run(["infer-shapes"] if self._passes is None else self._passes)
        else:
            pipeline.run(self._passes)
            if self._passes is not None or not planned:
                pipeline.make_runnable(planned)
        _require_runnable(module)
        # An op that has no shape rule leaves sizes unknown until it has run, and so leaves nothing to plan.
        if backend == "interpreter" or (planned and module._arena_bytes is None):
            backend, build = "interpreter", Interpreted
        elif backend == "xla":
            build = importlib.import_module("..jax_bridge.backend", __package__).XlaProgram
        program: Program = build(module)
        self.module, self.backend, self.program = module, backend, program
        self.run: Callable[..., Sequence[np.ndarray]] = getattr(program, "run", program)

    def _run_counting(self, *leaves: Any) -> Sequence[np.ndarray]:
        program = self.program
        if isinstance(program, NumpyProgram) and program.work >= self._threshold:
            original, self._original = self._original, None
            if original is not None:
                self._move_to_native(original)
        return self.program(*leaves)

    @collector_paused()
    def _move_to_native(self, module: Module) -> None:
        # Callers already rely on the layouts that were chosen for "auto" pins.
        pin_layouts(module, [leaf.layout for leaf in leaves_in(self.module._entry.parameters)], None)
        module._auto_parameters, module._result_pins = frozenset(), self.module._result_pins
        try:
            self._build(module, "native")
        except Unsupported:
            self.run = self.program


def _holds_objects(module: Module) -> bool:
    """Strings and resources are Python objects, which native code cannot move."""
    return any(leaf.dtype.hasobject for leaf in leaves_in(walk(module._entry, CONTROL_FLOW)))


def _require_runnable(module: Module) -> None:
    for instruction in walk(module._entry):
        if instruction.op.kernel is None and instruction.op.expand is None:
            raise Unsupported(f"the op {instruction.op.name} has no kernel, so it cannot run", instruction.location)
