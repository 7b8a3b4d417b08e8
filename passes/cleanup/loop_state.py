"""Which loops the passes can follow slot by slot."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Instruction


def has_plain_state(loop: Instruction) -> bool:
    """Whether the state is a tuple that is only ever built and taken apart."""
    wholes = [loop, *(region.parameters[0] for region in loop.regions)]
    built = loop.operands[0].op is ops.tuple_ and loop.regions[1].root.op is ops.tuple_ and loop.shape.is_static
    apart = all(not x.is_root and all(user.op is ops.get_tuple_element for user in x.users) for x in wholes)
    return built and apart and not loop.regions[1].root.uses
