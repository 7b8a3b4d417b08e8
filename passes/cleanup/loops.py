"""Move out of a loop what does not change in it, and drop the state that nothing reads."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...ir import ops
from ...ir.core.graph import CALLS, Computation, Instruction
from ...ir.core.registry import Op
from ...ir.core.traits import Trait
from ...ir.program.program import Program
from ...ir.program.trace import emit, emit_before
from ...ir.types.shape import Shape
from .counters import use_counters
from .loop_state import has_plain_state
from .sparse_sums import add_sparsely


def simplify_loops(program: Program) -> bool:
    changed = False
    for computation in reversed(program.entry.array_regions()):
        for loop in computation:
            if loop.op is ops.while_ and has_plain_state(loop):
                changed |= use_counters(loop) | _forward_fixed(loop) | _hoist(loop) | _drop_unread(loop)
    return add_sparsely(program.entry) or changed


def unchanging_slots(loop: Instruction) -> set[int]:
    """The slots of the state whose copies `hoist_copies` can move."""
    return _fixed_slots(loop) if has_plain_state(loop) else set()


def hoist_copies(program: Program) -> bool:
    """After layout assignment: an unchanging array that a loop needs in two layouts becomes two slots of its state."""
    changed = False
    for computation in reversed(program.entry.array_regions()):
        for loop in computation:
            if loop.op is ops.while_ and has_plain_state(loop) and _hoist(loop, only=ops.copy):
                changed = True
                _drop_unread(loop)
                loop.operands[0].shape = loop.shape
                for slot, element in _elements(loop.regions[1].parameters[0]):
                    element.shape = loop.shape.elements[slot]
    return changed


def _elements(whole: Instruction) -> list[tuple[int, Instruction]]:
    return [(user.attrs["index"], user) for user in whole.users]


def _fixed_slots(loop: Instruction) -> set[int]:
    body = loop.regions[1]
    return {slot for slot, element in _elements(body.parameters[0]) if body.root.operands[slot] is element}


def _forward_fixed(loop: Instruction) -> bool:
    """What the loop only hands on is read from before it; inside it too, if that is a constant or repeats one."""
    changed = False
    initial = loop.operands[0].operands
    fixed = _fixed_slots(loop)
    for slot, element in _elements(loop):
        if slot in fixed:
            element.replace_with(initial[slot])
            element.erase()
            changed = True
    for region in loop.regions:
        for slot, element in _elements(region.parameters[0]):
            if slot in fixed and _is_constant(initial[slot]):
                changed |= _read_constant(element, initial[slot], except_for=(loop.regions[1].root, slot))
    return changed


def _is_constant(x: Instruction) -> bool:
    return (x.operands[0] if x.op is ops.broadcast else x).op is ops.constant


def _read_constant(element: Instruction, constant: Instruction, except_for: tuple[Instruction, int]) -> bool:
    uses = [use for use in element.uses if use != except_for]
    if not uses or element.parent is None:
        return False
    twins: dict[Instruction, Instruction] = {}
    element.parent.copy_in([*constant.operands, constant], twins, element)
    for user, slot in uses:
        user.set_operand(slot, twins[constant])
    element.erase_if_dead()
    return True


def _may_move(x: Instruction) -> bool:
    """Whether it is harmless to run this even if the loop never does."""
    stays = x.has(CALLS) or x.op in (ops.tuple_, ops.opt_barrier)
    return x.op.builtin and not stays and x.shape.is_static and not x.has_effects


def _worth_hoisting(body: Computation, fixed: Collection[Instruction]) -> tuple[list[Instruction], list[Instruction]]:
    """All that depends only on constants and on these elements of the state, and the part that is worth a slot."""
    sizes = {element: element.shape.nbytes for element in fixed}  # of the largest array that each depends on
    for x in body:
        if x.op is ops.constant:
            sizes[x] = x.shape.nbytes
        elif x.operands and all(map(sizes.__contains__, x.operands)) and _may_move(x):
            sizes[x] = max(sizes[operand] for operand in x.operands)
    worth = [
        x
        for x, size in sizes.items()
        if x not in fixed and not _is_free(x) and x.shape.nbytes <= size and not x.shape.is_tuple
    ]
    return list(sizes), worth


def _hoist(loop: Instruction, only: Op | None = None) -> bool:
    """while (x, w): (x + exp(w), w) -> e = exp(w); while (x, w, e): (x + e, w, e)

    What is larger than all that it is made from stays inside, since it would need a large buffer of its own.
    """
    body = loop.regions[1]
    fixed = _fixed_slots(loop)
    initial = loop.operands[0].operands
    outside = {element: initial[slot] for slot, element in _elements(body.parameters[0]) if slot in fixed}
    invariant, worth = _worth_hoisting(body, outside)
    worth = [x for x in worth if only in (None, x.op)]
    if not worth or loop.parent is None:
        return False
    needed = set(worth)
    for x in reversed(invariant):
        if x in needed and x not in outside:
            needed.update(x.operands)
    loop.parent.copy_in((x for x in invariant if x in needed), outside, loop)
    moved = [x for x in worth if any(user not in needed for user in x.users)]
    count = len(initial)
    set_state(loop, range(count), [outside[x] for x in moved])
    for x, element in zip(moved, body.root.operands[count:]):
        x.replace_with(element)
    for x in reversed(worth):
        x.erase_if_dead()
    for x in worth:
        outside[x].erase_if_dead()
    return True


def _drop_unread(loop: Instruction) -> bool:
    condition, body = loop.regions
    live = {slot for whole in (loop, condition.parameters[0]) for slot, _ in _elements(whole)}
    stack = [body.root.operands[slot] for slot in live] + [x for x in body if x.has_effects]
    seen: set[Instruction] = set()
    while stack:
        if (x := stack.pop()) not in seen:
            seen.add(x)
            stack += x.operands
            if x.op is ops.get_tuple_element and x.operands[0] is body.parameters[0]:
                live.add(x.attrs["index"])
                stack.append(body.root.operands[x.attrs["index"]])
    if len(live) == len(body.root.operands):
        return False
    set_state(loop, sorted(live), [])
    return True


def set_state(loop: Instruction, kept: Sequence[int], added: list[Instruction]) -> None:
    """Keep these slots of the state, and add slots that hand on these values."""
    condition, body = loop.regions
    old_initial = loop.operands[0]
    initial = emit_before(loop, ops.tuple_, *(old_initial.operands[slot] for slot in kept), *added)
    loop.set_operand(0, initial)
    old_initial.erase_if_dead()
    state = Shape.tuple_of([*(loop.shape.elements[slot] for slot in kept), *(value.shape for value in added)])
    loop.shape = condition.parameters[0].shape = body.parameters[0].shape = state
    handed = [_element(body, slot) for slot in range(len(kept), len(kept) + len(added))]
    body.root.set_operands([*(body.root.operands[slot] for slot in kept), *handed])
    body.root.shape = state
    for x in reversed(body):
        x.erase_if_dead()
    slots = {old: new for new, old in enumerate(kept)}
    for whole in (loop, condition.parameters[0], body.parameters[0]):
        for slot, element in _elements(whole):
            element.attrs = {"index": slots.get(slot, slot)}


def _element(body: Computation, slot: int) -> Instruction:
    (state,) = body.parameters
    return emit(body, ops.get_tuple_element, [state], {"index": slot}, state.location, state.next)


def _is_free(x: Instruction) -> bool:
    """To move such an op out would only give it a buffer."""
    return x.has(Trait.VIEW) or x.op in (ops.reshape, ops.bitcast_convert)
