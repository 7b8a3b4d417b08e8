"""Which operands a step may write its results over."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.plan.tiling import Fusion, Tiling, is_view


def overwritable(x: Instruction, tiling: Tiling | None) -> Iterator[tuple[Instruction, int, bool]]:
    """Each operand that an output may be written over, that output's number, and whether it is an update of it."""
    if not (tiling or x.op.elementwise or x.has(Trait.UPDATES)):  # a fusion that came from text has no tiling
        return
    members, inputs, outputs, tiling = Fusion.of(x, tiling)
    last = outputs[-1]
    if last.has(Trait.UPDATES):
        base = last.operands[0]
        if base in inputs and base.shape == x.shape and (x is last or len(base.uses) == 1):
            yield inputs[base], 0, True
        return
    # Each element must be read before it is written, and never after.
    computed = {member: at for at, member in enumerate(members) if not is_view(member)}
    one_loop = all(
        _in_step(member, last) if member in computed else computed.keys().isdisjoint(member.operands)
        for member in members
    )
    for inner, operand in inputs.items():
        readers = [x] if x is last else inner.users
        if one_loop and all(reader in computed for reader in readers):
            done = max(map(computed.__getitem__, readers))
            for number, output in enumerate(outputs):
                if output.shape == inner.shape and computed.get(output, -1) >= done:
                    yield operand, number, False
        elif len(outputs) == 1 and x is not last and inner.shape == last.shape and _read_by_rows(inner, last, tiling):
            yield operand, 0, False


def _in_step(member: Instruction, output: Instruction) -> bool:
    return member.op.elementwise and member.shape.dims == output.shape.dims


def _read_by_rows(source: Instruction, output: Instruction, tiling: Tiling) -> bool:
    """Whether an element reaches other positions of the output only by reductions inside its tile, as in softmax."""
    reached, seen = [source], set()
    for value in reached:
        for user in set(value.users) - seen:
            along = user.op is ops.reduce or _in_step(user, output)
            if not along or user not in tiling.axes or tiling.axes[user] != tiling.axes.get(output):
                return False
            seen.add(user)
            if user.op is not ops.reduce:
                reached.append(user)
    return _in_step(output, output)
