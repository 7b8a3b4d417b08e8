"""How often a counted loop runs."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.regions import scalar_constant
from ...ir.types.dtypes import KIND, DType, integer_range

_LARGEST = (1 << 63) - 1  # native code counts in signed words


def trip_count(loop: Instruction) -> int | None:
    """The trips of a `while` whose counter steps by a constant towards a constant; None for any other loop.

    In `i = 2; while i < 9: i += 3`, the start is 2, the stop 9 and the step 3: two whole steps and a rest make 3 trips.
    """
    unfused = Unfuser()
    init = loop.operands[0]
    test = unfused(loop.attrs["condition"].root)
    after = loop.attrs["body"].root
    if test.op is not ops.compare:
        return None

    def slot_of(value: Instruction) -> int | None:
        value = unfused(value)
        if value.op is ops.parameter:
            return 0
        whole = value.op is ops.get_tuple_element and value.operands[0].op is ops.parameter
        return value.attrs["index"] if whole else None

    def part(state: Instruction, slot: int) -> Instruction:
        return unfused(state.operands[slot] if state.op is ops.tuple_ else state)

    def constant(value: Instruction) -> int | None:
        """The integer that a value inside the loop has on every trip."""
        slot = slot_of(value)
        return _integer(part(init, slot) if slot is not None and slot_of(part(after, slot)) == slot else unfused(value))

    direction = test.attrs["direction"]
    for (counter, bound), rising in ((test.operands, ("LT", "LE")), (test.operands[::-1], ("GT", "GE"))):
        slot = slot_of(counter)
        if slot is None:
            continue
        update = part(after, slot)
        if update.op not in (ops.add, ops.subtract):
            continue
        old, change = update.operands
        if update.op is ops.add and slot_of(old) != slot:
            old, change = change, old
        start = _integer(part(init, slot))
        stop = constant(bound)
        step = constant(change)
        if slot_of(old) != slot or start is None or stop is None or not step:
            continue
        step = step if update.op is ops.add else -step
        steps_towards_stop = direction != "EQ" and (direction in rising) == (step > 0)
        if direction == "NE" or steps_towards_stop:
            whole, rest = divmod(stop - start, step)
            has_one_more = bool(rest) or direction in ("LE", "GE")
            trips = max(0, whole + (has_one_more and direction != "NE"))
            end = start + trips * step
            wraps = not fits(range(end, end + 1), update.shape.dtype) or (direction == "NE" and end != stop)
            return None if wraps else trips
    return None


def fits(values: range, dtype: DType) -> bool:
    lowest, highest = integer_range(dtype)
    return all(lowest <= value <= min(highest, _LARGEST) for value in (values[0], values[-1]))


def counters_of(loop: Instruction, trips: int) -> dict[int, range]:
    """The slots of a plain state that start from a constant and step by one, each with its value on every trip."""
    unfused = Unfuser()
    body = loop.regions[1]
    slots = {element: element.attrs["index"] for element in body.parameters[0].users}
    counters = {}
    for slot, (first, new) in enumerate(zip(loop.operands[0].operands, body.root.operands)):
        if new.shape.dims or (new := unfused(new)).op is not ops.add:
            continue
        others = [operand for operand in map(unfused, new.operands) if slots.get(operand) != slot]
        start, step = (_integer(x) for x in (unfused(first), others[0])) if len(others) == 1 else (None, None)
        if start is not None and step and fits(values := range(start, start + trips * step, step), new.shape.dtype):
            counters[slot] = values
    return counters


class Unfuser:
    """Finds the instruction that really gives a value, inside a fusion or outside the one that reads it."""

    def __init__(self) -> None:
        self._callers: dict[Computation | None, Instruction] = {}

    def __call__(self, value: Instruction) -> Instruction:
        if value.op is ops.parameter and value.parent in self._callers:
            return self(self._callers[value.parent].operands[value.attrs["number"]])
        if value.op is ops.fusion:
            self._callers[value.regions[0]] = value
            return self(value.regions[0].root)
        if value.op is ops.get_tuple_element and value.operands[0].op is ops.fusion:
            whole = self(value.operands[0])
            return self(whole.operands[value.attrs["index"]]) if whole.op is ops.tuple_ else value
        return value


def _integer(value: Instruction) -> int | None:
    known = scalar_constant(value)
    return int(known) if known is not None and KIND[known.dtype] in "iu" else None
