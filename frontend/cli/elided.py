"""Random values for the constants that a dump printed as `{...}`."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Instruction, walk
from ...ir.module import Module, program_of
from ...ir.program.program import Program
from ...ir.program.trace import Trace
from ...ir.values.literal import Literal
from .array_files import arguments_for


def with_filled_constants(module: Module, seed: int) -> tuple[Module, int]:
    """A module that can run, and how many constants it took. Each is filled as an argument of its shape would be."""
    if not any(x.op is ops.elided_constant for x in walk(program_of(module).entry)):
        return module, 0
    program = program_of(module).clone()
    elided = [x for x in walk(program.entry) if x.op is ops.elided_constant]
    with Trace().active() as trace:
        taking_them = Module(Program(trace.finish(tuple(trace.parameter(x.shape) for x in elided))))
    for x, values in zip(elided, arguments_for(taking_them, (), seed + 1)):  # or one could equal an argument
        assert x.parent is not None
        literal = Literal(values, layout=x.shape.layout)
        x.replace_with(x.parent.insert(Instruction(ops.constant, (), {"value": literal}, x.shape, x.location), x))
        x.erase()
    return Module(program), len(elided)
