"""What follows from the values that a loop's counters take.

`fori_loop` counts twice, and `x[i]` tests whether `i` is negative. In a loop over scalars that is half of the work.
"""

from __future__ import annotations

import operator

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import scalar_constant
from ...ir.program.trace import emit_before
from ...ir.types.convert import convert
from ...ir.types.dtypes import KIND, PRED
from ...ir.values.literal import Literal
from .trip_counts import counters_of, fits, trip_count

_ORDERS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}


def use_counters(loop: Instruction) -> bool:
    trips = trip_count(loop)
    counters = counters_of(loop, trips) if trips else {}
    return bool(counters) and _merge_twins(loop, counters) | _decide_comparisons(loop, counters)


def _merge_twins(loop: Instruction, counters: dict[int, range]) -> bool:
    """All readers take the first of equal counters, which leaves the others unread."""
    firsts: dict[object, int] = {}
    keys = {slot: (values.start, values.step, loop.shape.elements[slot].dtype) for slot, values in counters.items()}
    changed = False
    for whole in (loop, *(region.parameters[0] for region in loop.regions)):
        for element in whole.users:
            if (slot := element.attrs["index"]) in keys:
                first = firsts.setdefault(keys[slot], slot)
                element.attrs = {"index": first}
                changed |= first != slot
    return changed


def _decide_comparisons(loop: Instruction, counters: dict[int, range]) -> bool:
    body = loop.regions[1]
    bounds = {}
    for element in body.parameters[0].users:
        if values := counters.get(element.attrs["index"]):
            bounds[element] = _between(values[0], values[-1])
    changed = False
    for x in body:
        if x.shape.is_tuple or x.shape.dims or not any(y in bounds for y in x.operands):
            continue
        operands = [values for y in x.operands if (values := bounds.get(y) or _known(y))]
        if len(operands) < len(x.operands):
            continue
        if x.op is not ops.compare:
            if (values := _bounds_of(x, operands)) and fits(values, x.shape.dtype):
                bounds[x] = values
        elif order := _ORDERS.get(x.attrs["direction"]):
            left, right = operands
            if (answer := order(left[0], right[-1])) == order(left[-1], right[0]):
                x.replace_with(emit_before(x, ops.constant, value=Literal(convert(answer, PRED))))
                x.erase_if_dead()
                changed = True
    return changed


def _between(*values: int) -> range:
    return range(min(values), max(values) + 1)


def _known(x: Instruction) -> range | None:
    value = scalar_constant(x)
    return _between(int(value)) if value is not None and KIND[value.dtype] in "iu" else None


def _bounds_of(x: Instruction, operands: list[range]) -> range | None:
    """If it does not overflow."""
    if KIND[x.shape.dtype] not in "iu":
        return None
    if x.op is ops.convert:
        return operands[0]
    combine = {ops.add: operator.add, ops.subtract: operator.sub, ops.multiply: operator.mul}.get(x.op)
    left, right = operands[0], operands[-1]
    return combine and _between(*(combine(a, b) for a in (left[0], left[-1]) for b in (right[0], right[-1])))
