"""The graphs that a comparison runs: the program as written, pieces of it, and the same in wider types."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ....ir import ops
from ....ir.core.graph import Computation, Instruction, backward_slice, walk
from ....ir.ops.opaque import refuse_opaque
from ....ir.program.program import Program
from ....ir.program.trace import add_parameter, emit
from ....ir.support.errors import NOWHERE, Unsupported
from ....ir.types.dtypes import DType
from ....ir.types.shape import shape_of
from ....passes.cleanup.infer import expand, specialized
from ....passes.cleanup.inline import inline
from ..accuracy.widening import wider


def as_written(program: Program, arguments: Sequence[Any]) -> Program:
    """The module for these arguments' sizes, with no calls, and with a flat tuple for its result."""
    program = specialized(program, map(shape_of, arguments))
    entry = program.entry
    inline(program)
    expand(program)
    for x in walk(entry):
        if not x.shape.is_static:
            raise Unsupported(f"JAX needs every size, and the shape rule of {x.op.name} gives {x.shape}", x.location)
    return _giving(entry, _leaves(entry, entry.root))


def _leaves(entry: Computation, value: Instruction) -> list[Instruction]:
    if not value.shape.is_tuple:
        return [value]
    places = range(len(value.shape.elements))
    parts = (emit(entry, ops.get_tuple_element, [value], {"index": at}, value.location) for at in places)
    return [leaf for part in (value.operands if value.op is ops.tuple_ else parts) for leaf in _leaves(entry, part)]


def require_repeatable(program: Program) -> None:
    refuse_opaque(program.entry)
    for x in walk(program.entry):
        if x.op.stateful:
            raise Unsupported(f"compare runs a program several times, and {x.op.name} has effects", x.location)


def has_two_meanings(x: Instruction) -> bool:
    return not x.op.builtin and x.op.kernel is not None and x.op.expand is not None


def by_expansions(program: Program) -> Program:
    """Each op that has both a kernel and an expansion becomes the expansion, which then checks the kernel."""
    while any(map(has_two_meanings, walk(program.entry))):
        program = program.clone()
        for x in filter(has_two_meanings, walk(program.entry)):
            x.op = dataclasses.replace(x.op, kernel=None)
        expand(program)
    return program


def _giving(entry: Computation, outputs: Sequence[Instruction]) -> Program:
    entry.root = emit(entry, ops.tuple_, outputs, {}, NOWHERE)
    return Program(entry)


def up_to(outputs: Sequence[Instruction]) -> Program:
    """Their computation, cut down to these values."""
    source = outputs[0].parent
    entry = Computation()
    assert source is not None
    copies = {x: add_parameter(entry, x.shape, x.location) for x in source.parameters}
    entry.copy_in(backward_slice(outputs), copies)
    return _giving(entry, [copies[x] for x in outputs])


def alone(instruction: Instruction, constants: Sequence[Instruction] = ()) -> Program:
    """One op, with a parameter for each operand. Those among `constants` it computes for itself."""
    entry = Computation()
    copies = {}
    parameters = [add_parameter(entry, x.shape, x.location) for x in instruction.operands]
    entry.copy_in(backward_slice(constants), copies)
    operands = list(map(copies.get, instruction.operands, parameters))
    return _giving(entry, [entry.insert(instruction.clone(operands))])


def widened(program: Program, floor: DType) -> Program:
    return Program(wider(program.entry, floor))
