"""Keys that are equal when two instructions compute the same function of their operands."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from .. import ops
from ..core.graph import Computation, Instruction
from ..values.literal import values_of

_LARGE_CONSTANT = 1 << 20  # bytes. It is known by its memory: to read it all would cost more than a twin does.


def cse_key(instruction: Instruction) -> Hashable:
    op = instruction.op
    attrs = instruction.attrs
    if op is ops.constant:
        values = values_of(attrs["value"])
        if values.dtype.hasobject:
            return instruction.shape, attrs["value"]
        bits = values.tobytes() if values.nbytes < _LARGE_CONSTANT else (values.ctypes.data, values.strides)
        return instruction.shape, bits
    if op is ops.elided_constant:
        return instruction
    plain = op.builtin and not op.region_attrs
    return op, instruction.shape, *(attrs.values() if plain else map(_attribute, attrs.values()))


def _attribute(value: Any) -> Hashable:
    if isinstance(value, float):  # 0.0 equals -0.0
        return value.hex()
    if not isinstance(value, Computation):
        return tuple(map(_attribute, value)) if type(value) is tuple else value
    numbers = {instruction: number for number, instruction in enumerate(value)}
    return numbers[value.root], *((cse_key(x), *map(numbers.get, x.operands)) for x in numbers)
