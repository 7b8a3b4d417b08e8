"""How often a counted loop runs."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import scalar_constant
from ...ir.types.dtypes import KIND


def trip_count(loop: Instruction) -> int | None:
    """The trips of a `while` whose counter steps by a constant towards a constant; None for any other loop."""
    init, test, after = loop.operands[0], loop.attrs["condition"].root, loop.attrs["body"].root
    if test.op is not ops.compare:
        return None

    def slot_of(value: Instruction) -> int | None:
        if value.op is ops.parameter:
            return 0
        whole = value.op is ops.get_tuple_element and value.operands[0].op is ops.parameter
        return value.attrs["index"] if whole else None

    def part(state: Instruction, slot: int) -> Instruction:
        return state.operands[slot] if state.op is ops.tuple_ else state

    def constant(value: Instruction) -> int | None:
        """The integer that a value inside the loop has on every trip."""
        slot = slot_of(value)
        return _integer(part(init, slot) if slot is not None and slot_of(part(after, slot)) == slot else value)

    direction = test.attrs["direction"]
    for (counter, bound), rising in ((test.operands, ("LT", "LE")), (test.operands[::-1], ("GT", "GE"))):
        if (slot := slot_of(counter)) is None or (update := part(after, slot)).op not in (ops.add, ops.subtract):
            continue
        old, change = update.operands
        if update.op is ops.add and slot_of(old) != slot:
            old, change = change, old
        start, stop, step = _integer(part(init, slot)), constant(bound), constant(change)
        if slot_of(old) != slot or start is None or stop is None or not step:
            continue
        step = step if update.op is ops.add else -step
        if direction == "NE" or (direction != "EQ" and (direction in rising) == (step > 0)):
            whole, rest = divmod(stop - start, step)
            return max(0, whole + bool(rest or direction in ("LE", "GE")))
    return None


def _integer(value: Instruction) -> int | None:
    known = scalar_constant(value)
    return int(known) if known is not None and KIND[known.dtype] in "iu" else None
