"""A tiny branch in a loop runs both of its sides and selects, which costs less than a jump that is guessed wrong."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Computation, Instruction
from ...ir.core.traits import Trait
from ...ir.program.program import Program
from ...ir.program.trace import emit_before
from ...ir.types.convert import convert
from ...ir.types.dtypes import KIND, PRED, S32
from ...ir.values.literal import Literal

_MOST_OPS = 12  # on both sides: a wrong guess costs some fifteen cycles, and is made at most every other time
_LARGE = 64  # elements of a buffer that one side updates; the selection then moves inside the update
_CHEAP = {ops.add, ops.subtract, ops.multiply, ops.negate, ops.compare, ops.select, ops.convert, ops.and_, ops.or_}
_CHEAP |= {ops.maximum, ops.minimum, ops.dynamic_slice}
_FREE = {ops.parameter, ops.constant, ops.tuple_, ops.get_tuple_element}


def select_tiny_branches(program: Program) -> bool:
    loops = [x for region in program.entry.array_regions() for x in region if x.op is ops.while_]
    tiny = [x for loop in loops for x in loop.regions[1] if x.op is ops.conditional and _is_tiny(x)]
    for x in tiny:
        x.replace_with(_selected(x))
        x.erase_if_dead()
    return bool(tiny)


def _is_tiny(branch: Instruction) -> bool:
    """Whether it does a few cheap ops on scalars, and at most writes one of them into each of its buffers."""
    if len(branch.regions) != 2 or not branch.shape.is_static:
        return False
    working = [x for side in branch.regions for x in side if x.op not in _FREE]
    if len(working) > _MOST_OPS or not all(map(_is_cheap, working)):
        return False
    first, second = (_results(side, given) for side, (given,) in branch.calls())
    return first is not None and second is not None and all(map(_can_select, first, second))


def _is_cheap(x: Instruction) -> bool:
    if x.shape.is_tuple or KIND[x.shape.dtype] not in "biuf":
        return False
    if x.has(Trait.UPDATES):
        is_short = all(len(list(body)) <= len(body.parameters) + 1 for body in x.regions) and not x.has_effects
        return x.update.shape.size == 1 and x.shape.size >= _LARGE and is_short
    return x.shape.size == 1 and (x.op in _CHEAP or x.has(Trait.VIEW) or x.op is ops.reshape)


def _results(side: Computation, given: Instruction) -> list[Instruction] | None:
    """For each leaf of a flat result: the scalar that it is, or the buffer from outside that it is or updates."""
    leaves = side.root.operands if side.root.op is ops.tuple_ else [side.root]
    if any(leaf.shape.is_tuple for leaf in leaves):
        return None
    found = []
    for leaf in leaves:
        is_only_update = leaf.has(Trait.UPDATES) and len(leaf.uses) <= 1 and leaf.operands[0].op in _FREE
        x = leaf.operands[0] if is_only_update else leaf
        if x.op is ops.get_tuple_element and x.operands[0].op is ops.parameter and given.op is ops.tuple_:
            x = given.operands[x.attrs["index"]]
        found.append(given if x.op is ops.parameter else x)
    return found


def _can_select(first: Instruction, second: Instruction) -> bool:
    return first is second or (first.shape.size == 1 and KIND[first.shape.dtype] != "o")


def _selected(branch: Instruction) -> Instruction:
    computation = branch.parent
    assert computation is not None
    takes_first = branch.operands[0]
    if takes_first.shape.dtype != PRED:
        zero = emit_before(branch, ops.constant, value=Literal(convert(0, S32)))
        takes_first = emit_before(branch, ops.compare, takes_first, zero, direction="EQ")
    sides = [computation.splice(side, given, branch) for side, given in branch.calls()]
    pairs = zip(*(x.operands if branch.shape.is_tuple else [x] for x in sides))
    leaves = [emit_before(branch, ops.select, takes_first, *pair) for pair in pairs]
    for x in sides:
        x.erase_if_dead()
    return emit_before(branch, ops.tuple_, *leaves) if branch.shape.is_tuple else leaves[0]
