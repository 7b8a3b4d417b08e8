"""Removing what is computed twice (CSE) and what is never used (DCE). Ops with effects are left as they are."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ..ir import ops
from ..ir.graph import Computation, Instruction
from ..ir.literal import values_of
from ..ir.module import Module


def cse(module: Module) -> bool:
    changed = False
    for computation in module._entry.programs():
        first: dict[Hashable, Instruction] = {}
        for instruction in computation:
            if instruction.op is ops.parameter or instruction.has_effects:
                continue
            operands = instruction.operands
            if instruction.op.commutative and all(x.shape.dtype == operands[0].shape.dtype for x in operands):
                operands = sorted(operands, key=id)
            twin = first.setdefault((_meaning(instruction), *operands), instruction)
            if twin is not instruction:
                instruction.replace_with(twin)
                instruction.erase()
                changed = True
    return changed


def _meaning(instruction: Instruction) -> Hashable:
    op, attrs = instruction.op, instruction.attrs
    if op is ops.constant:
        values = values_of(attrs["value"])
        # A large constant is known by its memory: to read it all would cost more than a twin does.
        bits = values.tobytes() if values.nbytes < 1 << 20 else (values.ctypes.data, values.strides)
        return instruction.shape, bits
    if op.name == "elided-constant":
        return instruction
    return op, instruction.shape, *(map(_attribute, attrs.values()) if op.region_attrs else attrs.values())


def _attribute(value: Any) -> Hashable:
    if not isinstance(value, Computation):
        return tuple(map(_attribute, value)) if type(value) is tuple else value
    numbers = {instruction: number for number, instruction in enumerate(value)}
    return numbers[value.root], *((_meaning(x), *map(numbers.get, x.operands)) for x in numbers)


def dce(module: Module) -> bool:
    changed = False
    for computation in module._entry.programs():
        for x in reversed(computation):
            if not (x.uses or x is computation.root or x.op is ops.parameter or x.has_effects):
                x.erase()
                changed = True
    return changed
