"""Which parts of a loop's state never change."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.types.tuples import element_leaves


def unchanged_leaves(body: Computation) -> set[int]:
    """The leaves of a loop's state that its body only hands on."""
    origins: dict[Instruction, Sequence[int | None]] = {}
    for x in body:
        if x.op is ops.parameter:
            origins[x] = range(len(x.shape.leaves()))
        elif x.op is ops.get_tuple_element:
            origins[x] = origins[x.operands[0]][element_leaves(x.operands[0].shape, x.attrs["index"])]
        elif x.op in (ops.tuple_, ops.opt_barrier):
            origins[x] = [origin for operand in x.operands for origin in origins[operand]]
        elif x.op is ops.while_:
            inner = unchanged_leaves(x.regions[1])
            origins[x] = [origin if at in inner else None for at, origin in enumerate(origins[x.operands[0]])]
        else:
            origins[x] = [None] * len(x.shape.leaves())
    return {at for at, origin in enumerate(origins[body.root]) if origin == at}
