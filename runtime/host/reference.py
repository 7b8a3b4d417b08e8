"""Running on the reference kernels: a whole program, or one op that a back end has no code for."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir.core.graph import Instruction
from ...ir.core.interpreter import evaluate, run
from ...ir.program.program import Program
from ...ir.support.float_mode import in_ieee_mode
from ...ir.syntax.printer import print_program
from ...ir.types.tuples import leaves_of, nest
from ...ir.values.memory import copy_of


class InterpreterRunner:
    def __init__(self, program: Program) -> None:
        self._program = program

    @property
    def source(self) -> str:
        return print_program(self._program)

    @in_ieee_mode
    def run(self, *leaves: Any) -> list[np.ndarray]:
        remaining = iter(leaves)
        arguments = [nest(shape, remaining) for shape in self._program.parameter_shapes]
        values = leaves_of(evaluate(self._program.entry, arguments))
        return [
            copy_of(value, shape.with_dims(value.shape).with_layout(shape.layout))
            for value, shape in zip(values, self._program.result_shape.leaves())
        ]


def reference_leaves(x: Instruction, *leaves: np.ndarray) -> list[np.ndarray]:
    """The reference kernel, from flat operands to flat results."""
    remaining = iter(leaves)
    return leaves_of(run(x, [nest(operand.shape, remaining) for operand in x.operands]))
