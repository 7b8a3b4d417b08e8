"""What a back end is, and what it makes of a program."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...ir.core.graph import leaves_in, walk
from ...ir.program.program import Program
from ...ir.support.collector import collector_paused
from ...ir.support.errors import Unsupported
from ...ir.types.shape import Shape

Passes = Sequence[Any] | None  # None for the back end's own choice
Run = Callable[..., Sequence[np.ndarray]]  # from the arguments' leaves to the results'


class Runner(Protocol):
    @property
    def source(self) -> str: ...

    def run(self, *leaves: Any) -> Sequence[np.ndarray]: ...


class Build(NamedTuple):
    """A program of known sizes, ready to run on one back end."""

    backend: Backend
    program: Program  # after the passes, unless the cache on disk made them needless
    parameters: Sequence[Shape]  # the leaves, in the layouts that `run` takes
    runner: Runner
    run: Run
    optimized: Callable[[], Program]  # after the passes in any case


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
        return Build(self, program, leaves_in(program.entry.parameters), runner, runner.run, lambda: program)
