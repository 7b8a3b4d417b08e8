"""The graphs that a comparison runs: the program as written, pieces of it, and the same in wider types."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.convert import convert
from ...ir.dtypes import C64, C128, F64, KIND, DType
from ...ir.errors import Error, Unsupported
from ...ir.graph import Computation, Instruction
from ...ir.literal import Literal, borrow, values_of
from ...ir.module import Module
from ...ir.shape import Shape, shape_of
from ...ir.trace import add_parameter, emit
from ...passes.infer import expand, refined
from ...passes.inline import inline
from .closeness import is_inexact

_READS_BITS = ("bitcast-convert", "bitcast", "nextafter")


def everything(instructions: Iterable[Instruction]) -> list[Instruction]:
    """These instructions, and all that their regions hold."""
    found = list(instructions)
    for instruction in found:
        found += (inner for region in instruction.regions for inner in region)
    return found


def as_written(module: Module, arguments: Sequence[Any]) -> Module:
    """The module for these arguments' sizes, with no calls, and with a flat tuple for its result."""
    module = module._clone()
    entry = module._entry
    for parameter, argument in zip(entry.parameters, arguments):
        parameter.shape = refined(parameter.shape, shape_of(argument))
    inline(module)
    expand(module)
    entry.root = emit(entry, ops.tuple_, _leaves(entry, entry.root), {}, entry.root.location)
    return Module(entry, module._name, module._registry)


def _leaves(entry: Computation, value: Instruction) -> list[Instruction]:
    if not value.shape.is_tuple:
        return [value]
    places = range(len(value.shape.elements))
    parts = (emit(entry, ops.get_tuple_element, [value], {"index": at}, value.location) for at in places)
    return [leaf for part in (value.operands if value.op is ops.tuple_ else parts) for leaf in _leaves(entry, part)]


def require_repeatable(module: Module) -> None:
    for x in everything(module._entry):
        if x.op.stateful:
            raise Unsupported(f"compare runs a program several times, and {x.op.name} has effects", x.location)


def has_two_meanings(x: Instruction) -> bool:
    return not x.op.builtin and x.op.kernel is not None and x.op.expand is not None


def by_expansions(module: Module) -> Module:
    """Each op that has both a kernel and an expansion becomes the expansion, which then checks the kernel."""
    while any(map(has_two_meanings, everything(module._entry))):
        module = module._clone()
        for x in filter(has_two_meanings, everything(module._entry)):
            x.op = dataclasses.replace(x.op, kernel=None)
        expand(module)
    return module


def cone(outputs: Collection[Instruction]) -> list[Instruction]:
    """All that these values are computed from, and they themselves, in the program's order."""
    needed = set(outputs)
    order = list(next(iter(outputs)).parent or ()) if outputs else []
    for instruction in reversed(order):
        if instruction in needed:
            needed.update(instruction.operands)
    return [instruction for instruction in order if instruction in needed]


def _module(inputs: Sequence[Instruction], members: Iterable[Instruction], outputs: Sequence[Instruction]) -> Module:
    """A parameter for each of `inputs`, a copy of each of `members`, and the tuple of `outputs` for a result."""
    entry = Computation()
    copies = {x: add_parameter(entry, x.shape, x.location) for x in inputs}
    for x in members:
        if x.op is not ops.parameter:
            copies[x] = entry.insert(x.clone([copies[operand] for operand in x.operands]))
    entry.root = emit(entry, ops.tuple_, [copies[x] for x in outputs], {}, outputs[-1].location)
    return Module(entry)


def up_to(outputs: Sequence[Instruction]) -> Module:
    """Their computation, cut down to these values."""
    assert outputs[0].parent is not None
    return _module(outputs[0].parent.parameters, cone(outputs), outputs)


def alone(instruction: Instruction, constants: Sequence[Instruction] = ()) -> Module:
    """One op, with a parameter for each operand. Those among `constants` it computes for itself."""
    return _module(instruction.operands, [*cone(constants), instruction], [instruction])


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


def widened(module: Module, floor: DType) -> Module:
    entry = module._entry.clone()
    for x in everything(entry):
        x.shape = wider(x.shape, floor)
        x.attrs = {name: wider(value, floor) for name, value in x.attrs.items()}
    return Module(entry)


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
