"""The user's handle on a program."""

from __future__ import annotations

import os
from typing import Any

from .program.program import Program
from .program.trace import Node, Nodes
from .support.errors import BadType
from .support.hooks import Hook
from .syntax import printer
from .types.shape import Shape

call_module = Hook()


class Module:
    """A program that never changes."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._nodes = Nodes(printer.instruction_names)

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return self._program.parameter_shapes

    @property
    def result_shape(self) -> Shape:
        return self._program.result_shape

    @property
    def numpy_signature(self) -> tuple[tuple[Any, ...], Any]:
        """The parameters' shapes and the result's, as the `(dtype, dims)` pairs of `Shape.to_numpy`."""
        return tuple(shape.to_numpy() for shape in self.parameter_shapes), self.result_shape.to_numpy()

    @property
    def instructions(self) -> tuple[Node, ...]:
        return tuple(self._nodes[instruction] for instruction in self._program.entry)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module's text, whole or not at all."""
        printer.save(self._program, path)

    def __call__(self, *args: Any) -> Any:
        """One argument for each parameter. A trace gets a copy of the ops; outside one, they are compiled and run."""
        return call_module(self, *args)

    def __str__(self) -> str:
        return printer.print_program(self._program)

    def __copy__(self, memo: Any = None) -> Module:
        return self

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        parameters = ", ".join(map(str, self.parameter_shapes))
        return f"<Module {self._program.name!r}: ({parameters}) -> {self.result_shape}>"


def program_of(module: Any) -> Program:
    """What a module holds. It is the module's own: edit only a clone."""
    if not isinstance(module, Module):
        raise BadType(f"expected a Module, not {type(module).__name__}: make a module with mm.trace or mm.parse")
    return module._program
