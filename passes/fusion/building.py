"""From a group to a fusion instruction."""

from __future__ import annotations

from collections.abc import Mapping

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.plan.tiling import Tiling, is_view
from ...ir.program.trace import add_parameter
from ...ir.types.shape import Shape
from .groups import Group


def build_fusion(group: Group, positions: Mapping[Instruction, int]) -> tuple[Instruction, Tiling]:
    """Put a fusion where the group's anchor stands. The groups after it must have been built already."""
    anchor = group.anchor
    computation = anchor.parent
    assert computation is not None
    body = Computation("fused")
    inside: dict[Instruction, Instruction] = {}
    inputs: list[Instruction] = []
    tiled: dict[Instruction, tuple[int, ...]] = {}
    for member in sorted(group.members, key=positions.__getitem__):
        for operand in member.operands:
            if operand not in inside:
                inside[operand] = add_parameter(body, operand.shape, operand.location)
                inputs.append(operand)
        twin = inside[member] = body.insert(member.clone([inside[operand] for operand in member.operands]))
        axes = group.members[member]
        reads_a_tile = any(x in tiled for x in twin.operands[:1])
        views_an_input = is_view(member) and member not in group.outputs and not reads_a_tile
        if axes is not None and not views_an_input:
            tiled[twin] = tuple(axes[name] for name in group.sizes)

    outputs = sorted(group.outputs, key=positions.__getitem__)
    body.root = inside[outputs[0]]
    if len(outputs) > 1:
        shape = Shape.tuple_of(output.shape for output in outputs)
        body.root = body.insert(Instruction(ops.tuple_, [inside[x] for x in outputs], {}, shape, anchor.location))
    fusion = Instruction(ops.fusion, inputs, {"calls": body, "kind": "kLoop"}, body.root.shape, anchor.location)
    computation.insert(fusion, anchor)
    for index, output in enumerate(outputs):
        value = fusion
        if len(outputs) > 1:
            value = Instruction(ops.get_tuple_element, [fusion], {"index": index}, output.shape, output.location)
            computation.insert(value, anchor)
        output.replace_with(value)
    for output in reversed(outputs):
        output.erase_if_dead()
    return fusion, Tiling(tuple(group.sizes.values()), tiled)
