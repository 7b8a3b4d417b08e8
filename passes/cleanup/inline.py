"""Replace each call and fusion by its body."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, walk
from ...ir.program.program import Program
from ...ir.support.errors import called_from


def inline(program: Program) -> bool:
    return _inline_within(program.entry)


def _inline_within(computation: Computation) -> bool:
    changed = False
    for instruction in computation:
        if instruction.op.region_attrs:
            for region in instruction.regions:
                changed |= _inline_within(region)
            if instruction.op in (ops.call, ops.fusion):
                inline_region(instruction, instruction.regions[0], instruction.operands)
                changed = True
    return changed


def inline_region(caller: Instruction, region: Computation, arguments: list[Instruction]) -> None:
    """Put `region`'s own instructions in the place of `caller`."""
    computation = caller.parent
    assert computation is not None
    for parameter, argument in zip(region.parameters, arguments):
        parameter.replace_with(argument)
        parameter.erase()
    for instruction in list(region):
        instruction.unlink()
        computation.insert(instruction, caller)
        if caller.op is ops.call and caller.location.op_name:
            for inner in walk([instruction]):
                inner.location = called_from(caller.location, inner.location)
        elif not instruction.location.file:
            instruction.location = caller.location
    result = region.root
    caller.replace_with(result)
    caller.erase()
    for user in result.users if result.op is ops.tuple_ else ():
        if user.op is ops.get_tuple_element:
            user.replace_with(result.operands[user.attrs["index"]])
            user.erase()
    result.erase_if_dead()
