"""The graphs that a comparison runs: the program as written, pieces of it, and the same in wider types."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, backward_slice, walk
from ...ir.ops.opaque import refuse_opaque
from ...ir.program.program import Program
from ...ir.program.trace import add_parameter, emit
from ...ir.support.errors import NOWHERE, Error, Unsupported
from ...ir.types.convert import convert
from ...ir.types.dtypes import C64, C128, F64, KIND, DType
from ...ir.types.shape import Shape, shape_of
from ...ir.values.literal import Literal, borrow, values_of
from ...passes.cleanup.infer import expand, specialized
from ...passes.cleanup.inline import inline
from .closeness import is_inexact

_READS_BITS = ("bitcast-convert", "bitcast", "nextafter")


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
    source, entry = outputs[0].parent, Computation()
    assert source is not None
    copies = {x: add_parameter(entry, x.shape, x.location) for x in source.parameters}
    entry.copy_in(backward_slice(outputs), copies)
    return _giving(entry, [copies[x] for x in outputs])


def alone(instruction: Instruction, constants: Sequence[Instruction] = ()) -> Program:
    """One op, with a parameter for each operand. Those among `constants` it computes for itself."""
    entry, copies = Computation(), {}
    parameters = [add_parameter(entry, x.shape, x.location) for x in instruction.operands]
    entry.copy_in(backward_slice(constants), copies)
    operands = list(map(copies.get, instruction.operands, parameters))
    return _giving(entry, [entry.insert(instruction.clone(operands))])


def wider(value: Any, floor: DType) -> Any:
    """A value, a shape or an attribute, with each float type that is narrower than `floor` raised to it."""
    if isinstance(value, np.dtype):
        narrow = KIND[value] == "f" and value.itemsize < floor.itemsize
        return floor if narrow else C128 if (value, floor) == (C64, F64) else value
    if isinstance(value, Shape):
        return value.map_leaves(lambda leaf: leaf.with_dtype(wider(leaf.dtype, floor)))
    if isinstance(value, Literal):
        return borrow(wider(values_of(value), floor))
    if isinstance(value, np.ndarray):
        return convert(value, wider(value.dtype, floor))
    return tuple(wider(part, floor) for part in value) if type(value) is tuple else value


def widened(program: Program, floor: DType) -> Program:
    entry = program.entry.clone()
    for x in walk(entry):
        x.shape = wider(x.shape, floor)
        x.attrs = {name: wider(value, floor) for name, value in x.attrs.items()}
    return Program(entry)


def has_f64_meaning(x: Instruction) -> bool:
    """False for an op that reads a float's bits, or that exists for a narrower type alone."""
    operands = tuple(operand.shape for operand in x.operands)
    if x.op.name in _READS_BITS and (x.op.name == "nextafter" or x.shape.dtype != operands[0].dtype):
        return not any(is_inexact(shape.dtype) for shape in (x.shape, *operands))
    if x.op.target is None:
        return True
    try:
        _, shape = x.op.infer(wider(operands, F64), {name: wider(value, F64) for name, value in x.attrs.items()})
    except Error:
        return False
    return shape == wider(x.shape, F64).without_layout()
