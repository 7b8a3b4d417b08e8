"""The scalar bodies of reductions, scatters and sorts, on values in registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, walk
from ...ir.core.traits import Trait
from ...ir.types.convert import bits_of
from ...ir.types.dtypes import BITS, KIND, PRED
from ...ir.types.tuples import leaves_of, nest
from ...ir.values.literal import values_of
from . import elementwise
from .conversions import decode, encode, register_type, storage_type
from .writer import FOREVER, Function, Value


def constant(f: Function, x: Instruction) -> Value:
    """A constant of one element, in its storage type."""
    element = storage_type(x.shape.dtype)
    values = values_of(x.attrs["value"]).reshape(())
    if element in ("float", "double") and not np.isnan(values):
        return f.value(element, float(values))
    if KIND[x.shape.dtype] == "c":
        return f.value(element, int.from_bytes(values.tobytes(), "little"))
    return f.value(f"i{8 * values.itemsize}", int(bits_of(values))).cast("bitcast", element)


def can_call(region: Computation) -> bool:
    """Whether `call_region` takes it: all of its values are single numbers, and each op has a rule."""
    for x in walk(region):
        if any(leaf.size != 1 or KIND[leaf.dtype] not in "biufc" for leaf in x.shape.leaves()):
            return False
        if not (elementwise.has_rule(x) if x.op.elementwise else x.has(Trait.CALLS) or _only_hands_on(x)):
            return False
    return True


def _only_hands_on(x: Instruction) -> bool:
    if x.op in (ops.bitcast, ops.bitcast_convert):
        return BITS[x.shape.dtype] == BITS[x.operands[0].shape.dtype]
    return x.has(Trait.NAMES_MEMORY) or x.has(Trait.REARRANGES)


def is_straight(region: Computation) -> bool:
    """Whether it has no loop or branch, and so can run on vectors."""
    return not any(x.op in (ops.while_, ops.conditional) for x in walk(region))


def call_region(f: Function, region: Computation, arguments: Sequence[Any]) -> list[Value]:
    """The leaves of its result. An argument is a value in its register type, or a nested tuple of them."""
    return leaves_of(values_in(f, region, dict(zip(region.parameters, arguments)))[region.root])


def values_in(f: Function, region: Computation, given: Mapping[Instruction, Any]) -> dict[Instruction, Any]:
    """Those of all its instructions, given at least its parameters'."""
    values = dict(given)
    for x in region:
        if x not in values:
            values[x] = _computed(f, x, [values[operand] for operand in x.operands])
    return values


def _computed(f: Function, x: Instruction, operands: list[Any]) -> Any:
    if x.op.elementwise:
        return elementwise.apply(x, operands)
    if x.op is ops.constant:
        return decode(constant(f, x), x.shape.dtype)
    if x.op is ops.tuple_:
        return tuple(operands)
    if x.op is ops.get_tuple_element:
        return operands[0][x.attrs["index"]]
    if x.op in (ops.bitcast, ops.bitcast_convert):
        raw = encode(operands[0], x.operands[0].shape.dtype)
        return decode(raw.cast("bitcast", storage_type(x.shape.dtype)), x.shape.dtype)
    if x.has(Trait.CALLS):
        run = {ops.while_: _loop, ops.conditional: _branches}.get(x.op)
        return nest(x.shape, iter(run(f, x, *operands) if run else call_region(f, x.regions[0], operands)))
    return operands[0]


def _loop(f: Function, x: Instruction, state: Any) -> list[Value]:
    condition, body = x.regions
    repeat, done = map(f.label, ("repeat", "done"))
    with f.scope(), f.loop(0, FOREVER, carried=leaves_of(state), name="trip") as loop:
        state = nest(x.shape, iter(loop.carried))
        f.branch(call_region(f, condition, [state])[0], repeat, done)
        f.begin(repeat)
        loop.carried = call_region(f, body, [state])
    f.jump(done)
    f.begin(done)
    return loop.carried


def _branches(f: Function, x: Instruction, index: Value, *inputs: Any) -> list[Value]:
    number = (
        (~index).resize("i32") if x.operands[0].shape.dtype == PRED else f.intrinsic("umin", index, len(inputs) - 1)
    )
    results = [f.value(register_type(leaf.dtype), 0) for leaf in x.shape.leaves()]
    for at, (branch, argument) in enumerate(zip(x.regions, inputs)):
        with f.when(number.equals(at), results) as chosen:
            chosen.carried = call_region(f, branch, [argument])
        results = chosen.carried
    return results
