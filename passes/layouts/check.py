"""What must hold after layout assignment, checked from strides alone: it shares no logic with the solver."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.core.registry import Layouts
from ...ir.ops.tiled import tiles_cancel
from ...ir.plan.target import Target
from ...ir.program.program import Program
from ...ir.signatures.layouts import Alternative
from ...ir.types.layout import Layout
from ...ir.types.shape import Shape, physical_order
from ...ir.verifier import InvalidModule
from .alternatives import offer_of
from .costs import with_tiles
from .demands import pins_of


def check_layouts(program: Program) -> None:
    if problems := list(layout_problems(program)):
        lines = [f"  {at.shape} {at.op.name}, from {at.location}: {why}" for at, why in problems[:20]]
        raise InvalidModule("\n".join(["the layouts are invalid:", *lines]), problems[0][0].location)


def layout_problems(program: Program) -> Iterator[tuple[Instruction, str]]:
    target = program.target
    computations = [program.entry]
    for computation in computations:
        for instruction in computation:
            if any(leaf.dims and leaf.layout is None for leaf in instruction.shape.leaves()):
                yield instruction, "it has no layout"
            elif target.tiles and with_tiles(target, instruction.shape) != instruction.shape:
                yield instruction, "it has no tiles"
            elif instruction.op.layouts is Layouts.PASS:
                computations += instruction.regions
                if not all(_agree(a.leaves(), b.leaves()) for a, b in _handed_on(instruction)):
                    yield instruction, "a value changes its layout on the way through it"
            elif instruction.shape.is_static and all(x.shape.is_static for x in instruction.operands):
                yield from ((instruction, why) for why in _op_problems(instruction, target))
    root = program.entry.root
    for leaf, pin in zip(root.shape.leaves(), program.result_pins):
        if not isinstance(pin, str) and leaf.is_static and not _agree([leaf], [leaf.with_layout(pin)]):
            yield root, f"the result {leaf} is pinned to {pin or 'row-major'}"


def _agree(ours: Iterable[Shape], theirs: Iterable[Shape]) -> bool:
    return all(physical_order(a) == physical_order(b) for a, b in zip(ours, theirs) if a.is_static and b.is_static)


def _handed_on(instruction: Instruction) -> Iterator[tuple[Shape, Shape]]:
    op = instruction.op
    shape = instruction.shape
    operands = [x.shape for x in instruction.operands]
    if op is ops.tuple_:
        yield from zip(operands, shape.elements)
    elif op is ops.get_tuple_element:
        yield operands[0].elements[instruction.attrs["index"]], shape
    elif op is ops.while_ or op is ops.opt_barrier:
        yield operands[0], shape
    for region, arguments in instruction.calls():
        yield from ((argument.shape, parameter.shape) for argument, parameter in zip(arguments, region.parameters))
        if region is not instruction.attrs.get("condition"):
            yield region.root.shape, shape


def _conforms(leaves: Sequence[Shape], alternative: Alternative) -> bool:
    for leaf, order, leader in zip(leaves, alternative.orders, alternative.leaders):
        if order is not None and not _agree([leaf], [leaf.with_layout(order)]):
            return False
        ours = physical_order(leaf)
        theirs = physical_order(leaves[leader])
        if [axis for axis in ours if axis in theirs] != [axis for axis in theirs if axis in ours]:
            return False
    return True


def _op_problems(instruction: Instruction, target: Target) -> Iterator[str]:
    op = instruction.op
    results = instruction.shape.leaves()
    if op.layouts is Layouts.BITCAST or op is ops.layout_constraint:
        if not target.tiles or tiles_cancel(instruction.operands[0].shape, instruction.shape):
            yield "it has not become a bitcast"
    elif op is ops.infeed:
        if instruction.attrs["shape"] != instruction.shape.elements[0]:
            yield "it declares other layouts than it gives"
    elif pins := pins_of(instruction, target):
        for leaf, pin in zip([*leaves_in(instruction.operands), *results], [*pins.operands, *pins.results]):
            if isinstance(pin, Layout) and not _agree([leaf], [leaf.with_layout(pin)]):
                yield f"it needs {pin}, not {leaf}"
    elif offer := offer_of(instruction, target):
        leaves = [*leaves_in(instruction.operands), *results]
        if not any(_conforms(leaves, alternative) for alternative in offer.alternatives):
            yield "its layouts are none of those that it offers"
    elif op.layouts is Layouts.ALONG:
        yield from _problems_along(instruction)
    elif op.layouts is Layouts.MATRIX and all(x.shape.size for x in (instruction, *instruction.operands)):
        yield from _dot_problems(instruction)


def _problems_along(instruction: Instruction) -> Iterator[str]:
    """The axes that an operand shares with the result must lie in the same order in both."""
    results = instruction.shape.leaves()
    order = physical_order(results[0])
    if any(physical_order(leaf) != order for leaf in results):
        yield "its results differ in layout"
    for operand, targets in zip(instruction.operands, instruction.axis_maps()):
        shared = [targets[axis] for axis in physical_order(operand.shape) if targets[axis] in order]
        if shared != [axis for axis in order if axis in shared]:
            yield f"it changes the layout of {operand.shape}"


def _dot_problems(dot: Instruction) -> Iterator[str]:
    """The contracted axes must read as one: side by side in memory, and in the same order in both operands."""
    orders = []
    has_matrices = dot.shape.rank > len(dot.attrs["lhs_batch_dims"])
    for side, operand in zip(("lhs", "rhs"), dot.operands):
        order = physical_order(operand.shape)
        contracted = dot.attrs[f"{side}_contracting_dims"]
        places = [at for at, axis in enumerate(order) if axis in contracted]
        orders.append([contracted.index(order[at]) for at in places])
        if has_matrices and places and places[-1] - places[0] >= len(places):
            yield f"the contracted axes of {operand.shape} lie apart"
    if orders[0] != orders[1]:
        yield "its operands have their contracted axes in different orders"
