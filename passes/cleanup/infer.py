"""Shape inference, and the expansion of ops that are defined by other ops once their operands' sizes are known."""

from __future__ import annotations

from collections.abc import Iterable

from ...ir import ops
from ...ir.core.graph import CALLS, Computation, Instruction
from ...ir.program.program import Program
from ...ir.program.trace import trace_before
from ...ir.support.errors import BadShape, Error, blame, require
from ...ir.types.shape import MAX_NESTING, Shape


def infer_shapes(program: Program) -> bool:
    return _infer(program.entry, expanding=False)


def expand(program: Program) -> bool:
    """An expansion may tell more than its op's rule did, so this infers as it goes."""
    return _infer(program.entry, expanding=True)


def specialized(program: Program, shapes: Iterable[Shape]) -> Program:
    """A clone whose parameters also know what `shapes` tell. Inference has yet to spread that."""
    program = program.clone()
    for parameter, shape in zip(program.entry.parameters, shapes):
        parameter.shape = _refined(parameter.shape, shape)
    return program


def _refined(shape: Shape, news: Shape) -> Shape:
    """All that the two shapes tell, with the layouts of the first."""
    if not shape.is_compatible_with(news):
        raise BadShape(f"its shape is {shape}, but its operands give {news}")
    leaves = iter(news.leaves())
    return shape.map_leaves(lambda leaf: leaf.merge(next(leaves)).with_layout(leaf.layout))


def _infer(computation: Computation, expanding: bool, refined_parameters: bool = True) -> bool:
    changed = False
    stale = set(computation.parameters if refined_parameters else ())  # they may know more than their users do
    for written in computation:
        pending = [(written, 0)]
        while pending:
            instruction, depth = pending.pop()
            op = instruction.op
            if op is ops.parameter:
                continue
            try:
                learned = bool(op.region_attrs) and _infer_regions(instruction, expanding)
                changed |= learned
                if learned or not instruction.shape.is_static or not stale.isdisjoint(instruction.operands):
                    _, shape = op.infer(tuple([x.shape for x in instruction.operands]), instruction.attrs)
                    if _learn(instruction, shape):
                        stale.add(instruction)
                        changed = True
                if expanding and _can_expand(instruction):
                    require(depth < MAX_NESTING, "the expansion of {} never ends", op.name)
                    made, result = _expand(instruction)
                    pending += [(new, depth + 1) for new in reversed(made)]
                    stale.add(result)
                    changed = True
            except Error as error:
                if not op.region_attrs:
                    blame(error, instruction.location)
                raise
    return changed


def _learn(instruction: Instruction, shape: Shape) -> bool:
    old = instruction.shape
    if old.without_layout() != shape:
        instruction.shape = _refined(old, shape)
    return instruction.shape != old


def _infer_regions(instruction: Instruction, expanding: bool) -> bool:
    changed = False
    for region, arguments in instruction.calls():
        learned = False
        if instruction.has(CALLS):
            for parameter, argument in zip(region.parameters, arguments):
                learned |= _learn(parameter, argument.shape.without_layout())
        changed |= learned | _infer(region, expanding, learned)
    return changed


def _can_expand(instruction: Instruction) -> bool:
    op = instruction.op
    if op is ops.opaque and instruction.attrs["refusal"]:
        return False
    return op.kernel is None and op.expand is not None and all(x.shape.is_static for x in instruction.operands)


def _expand(instruction: Instruction) -> tuple[list[Instruction], Instruction]:
    """Replace an op by its expansion. Gives the new instructions, and the one that has its value."""
    op = instruction.op
    previous = instruction.previous
    assert op.expand is not None
    with trace_before(instruction) as trace:
        result = trace.lift(op.expand(*map(trace.wrap, instruction.operands), **instruction.attrs))
    if not result.shape.is_compatible_with(instruction.shape):
        raise BadShape(f"{op.name} expands to {result.shape}, but its shape rule says {instruction.shape}")
    made = instruction.inserted_since(previous)
    if "sharding" in instruction.annotations and result.op is not ops.parameter:
        result.annotations = {**result.annotations, "sharding": instruction.annotations["sharding"]}
    instruction.replace_with(result)
    instruction.erase()
    return made, result
