"""Which operands a step may write its results over."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.plan.target import Abilities
from ...ir.plan.tiling import FusionBody, Tiling, is_view


def overwritable(
    x: Instruction, tiling: Tiling | None, abilities: Abilities
) -> Iterator[tuple[Instruction, int, bool]]:
    """Each operand that an output may be written over, that output's number, and whether it is an update of it."""
    if not (tiling or x.op.elementwise or x.has(Trait.UPDATES)):  # a fusion that came from text has no tiling
        return
    fusion = FusionBody.of(x, tiling)
    last = fusion.outputs[-1]
    if last.has(Trait.UPDATES):
        base = last.operands[0]
        if base in fusion.inputs and base.shape == x.shape and (x is last or len(base.uses) == 1):
            yield fusion.inputs[base], 0, True
    elif x is last:
        yield from ((operand, 0, False) for operand in fusion.inputs if operand.shape == x.shape)
    else:
        may_overwrite = _writing_last if abilities.writes_last else _writing_in_order
        yield from ((fusion.inputs[source], number, False) for source, number in may_overwrite(fusion))


def _writing_last(fusion: FusionBody) -> Iterator[tuple[Instruction, int]]:
    """A tile's outputs are written once it has read all that it needs. So no other tile may read there."""
    for source in fusion.inputs:
        for number, output in enumerate(fusion.outputs):
            if source.shape == output.shape and _stays_in_its_tile(source, output, fusion.tiling):
                yield source, number


def _writing_in_order(fusion: FusionBody) -> Iterator[tuple[Instruction, int]]:
    """Each member is written as it is computed. So an element must be read before its output's turn."""
    members, inputs, outputs, tiling = fusion
    last = outputs[-1]
    turns = {member: turn for turn, member in enumerate(members) if not is_view(member)}
    is_one_loop = all(
        _in_step(member, last) if member in turns else turns.keys().isdisjoint(member.operands) for member in members
    )
    for source in inputs:
        if is_one_loop and all(reader in turns for reader in source.users):
            done = max(map(turns.__getitem__, source.users))
            for number, output in enumerate(outputs):
                if output.shape == source.shape and turns.get(output, -1) >= done:
                    yield source, number
        elif len(outputs) == 1 and source.shape == last.shape and _stays_in_its_tile(source, last, tiling):
            yield source, 0


def _in_step(member: Instruction, output: Instruction) -> bool:
    return member.op.elementwise and member.shape.dims == output.shape.dims


def _stays_in_its_tile(source: Instruction, output: Instruction, tiling: Tiling) -> bool:
    """Whether an element reaches other positions of the output only by reductions, as in a softmax."""
    reached = [source]
    seen = set()
    for value in reached:
        for user in value.users:
            if user in seen or user.op is ops.tuple_:
                continue
            along = user.op is ops.reduce or _in_step(user, output)
            if not along or user not in tiling.axes or tiling.axes[user] != tiling.axes.get(output):
                return False
            seen.add(user)
            if user.op is not ops.reduce:
                reached.append(user)
    return _in_step(output, output)
