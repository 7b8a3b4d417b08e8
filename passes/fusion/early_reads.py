"""Small reads of a buffer go before the update that overwrites it, so that the update can be made in place.

In `new = queue.at[i].set(v); out = queue[j] + 1`, the old queue is needed after the new one is written, so one of them
would be a copy. If `queue[j]` goes before the update, and is not fused into the sum after it, they are one buffer.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...ir import ops
from ...ir.core.graph import Computation, Instruction, behind_bitcasts
from ...ir.core.traits import Trait

_SMALLER = 4  # how many times smaller than the buffer a read must be, for its own buffer to beat the copy
_LEAST_BYTES = 256  # of a buffer: to copy less costs less than one more step
_MOST_MOVED = 200  # instructions for one read, which keeps the pass linear


def read_before_updates(computation: Computation) -> tuple[dict[Instruction, Instruction], bool]:
    """Gives the update that each such read must stay before, and whether any had to move."""
    order = list(computation)
    positions: dict[Instruction, float] = {x: position for position, x in enumerate(order)}
    deadlines: dict[Instruction, Instruction] = {}
    seen: set[Instruction] = set()
    moved = False
    for update in order:
        if positions[update] % 1:  # it has itself been moved, for a read that needs it
            continue
        for buffer in _overwritten_by(update):
            if buffer in seen or buffer.shape.nbytes < _LEAST_BYTES:
                continue
            seen.add(buffer)
            for read in _small_reads(buffer, update):
                if (late := _needed_after(read, update, positions)) is None:
                    continue
                for x in sorted(late, key=positions.__getitem__):
                    x.unlink()
                    computation.insert(x, update)
                    positions[x] = positions[update] - 0.5  # updates are visited in order, so it never moves again
                    moved = True
                deadlines.setdefault(read, update)
    return deadlines, moved


def _overwritten_by(x: Instruction) -> Iterator[Instruction]:
    """An update's operand; or the arrays that a loop or a branch takes and might give back changed."""
    if x.has(Trait.UPDATES):
        yield behind_bitcasts(x.operands[0])
    elif x.op in (ops.while_, ops.conditional):
        results = set(x.shape.leaves())
        for whole in x.operands:
            for slot, value in enumerate(whole.operands if whole.op is ops.tuple_ else [whole]):
                if value.shape in results and not (x.op is ops.while_ and _is_handed_on(x.regions[1], slot)):
                    yield behind_bitcasts(value)


def _is_handed_on(body: Computation, slot: int) -> bool:
    if body.root.op is not ops.tuple_:
        return False
    value = body.root.operands[slot]
    return value.op is ops.get_tuple_element and value.operands[0] in body.parameters and value.attrs["index"] == slot


def _small_reads(buffer: Instruction, update: Instruction) -> Iterator[Instruction]:
    """What first makes something small of the buffer, through any views and tuples of it."""
    aliases = [buffer]
    for alias in aliases:
        for user in alias.users:
            if user is update:
                continue
            if user.op is not ops.tuple_ and user.shape.nbytes * _SMALLER <= buffer.shape.nbytes:
                yield user
            elif (user.has(Trait.VIEW) or user.op is ops.tuple_) and len(aliases) < _MOST_MOVED:
                aliases.append(user)


def _needed_after(
    read: Instruction, update: Instruction, positions: dict[Instruction, float]
) -> set[Instruction] | None:
    """The read and what it needs, as far as those stand after the update. None if they cannot all go before it."""
    late: set[Instruction] = set()
    stack = [read]
    while stack:
        x = stack.pop()
        if x in late or positions[x] < positions[update]:
            continue
        if x is update or x.has_effects or len(late) == _MOST_MOVED:
            return None
        late.add(x)
        stack += x.operands
    return late
