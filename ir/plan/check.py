"""What must hold of a plan, checked by following it: it shares no logic with the planner."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

from .. import ops
from ..core.graph import Instruction
from .buffers import Buffer, BufferKind, Move
from .steps import Block, Plan, Step

Problem = tuple[Instruction, str]


def plan_problems(plan: Plan) -> Iterator[Problem]:
    for number, step in enumerate(plan.entry.all_steps()):
        if step.number != number:
            yield step.instruction, f"it is step {number}, and not {step.number}"
        yield from ((step.instruction, why) for why in _step_problems(step))
    yield from _uses_of_no_memory(plan)
    yield from _ArenaWrites("arena", plan.arena_bytes).follow(plan.entry)
    yield from _ArenaWrites("private", plan.private_bytes).follow(plan.entry)


def _step_problems(step: Step) -> Iterator[str]:
    x = step.instruction
    leaves = [leaf for value in (*x.operands, x) for leaf in value.shape.leaves()]
    buffers = (*step.reads, *step.writes)
    if len(leaves) != len(buffers) or any(leaf.nbytes > buffer.nbytes for leaf, buffer in zip(leaves, buffers)):
        yield "its buffers do not hold its operands and results"
    if not step.blocks and any(buffer.owner.kind in ("argument", "constant") for buffer in step.writes):
        yield "it writes memory that the program may only read"
    if step.tiling and any(len(axes) != len(step.tiling.sizes) for axes in step.tiling.axes.values()):
        yield "a member's axes do not match its tiling"


def _uses_of_no_memory(plan: Plan) -> Iterator[Problem]:
    """Only an operand that the target is known to ignore may lack memory."""
    ignores = plan.target.abilities.ignores
    for block in plan.entry.all_blocks():
        used = [(block.root, buffer) for move in block.leaving for buffer in (move.source, move.target)]
        for step in block.steps:
            x = step.instruction
            slots = [slot for slot, operand in enumerate(x.operands) for _ in operand.shape.leaves()]
            unread = {old for old, new in zip(step.reads, step.writes) if new in step.filled}
            used += [(x, y) for slot, y in zip(slots, step.reads) if not ignores(x, slot) and y not in unread]
            used += [(x, move.source) for move in step.entering]
            used += [(x, buffer) for buffer in step.writes]
        for x, buffer in used:
            if buffer.owner.kind == "none":
                yield x, f"it uses a {buffer.shape} that has no memory"


class _ArenaWrites:
    """Tracks which buffer wrote each stretch of the arena last, to find a read of one that was overwritten since."""

    def __init__(self, kind: BufferKind, nbytes: int) -> None:
        self._kind = kind
        self._arena_bytes = nbytes
        self._intact: list[Buffer] = []  # they do not overlap, and are sorted by offset
        self._loop_depth = 0

    def follow(self, block: Block) -> Iterator[Problem]:
        for step in block.steps:
            x = step.instruction
            if x.op is ops.while_:
                yield from self._loop(step)
            elif step.blocks:
                yield from self._branches(step)
            else:
                yield from self._access(x, step.reads, step.writes)
        yield from self._move(block.root, block.leaving)

    def _loop(self, step: Step) -> Iterator[Problem]:
        """A second trip shows what the first has overwritten. Inner loops have theirs within the outer one's first."""
        condition, body = step.blocks
        yield from self._move(step.instruction, step.entering)
        yield from self._access(step.instruction, [], [*step.filled, *(step.counters or ())])
        self._loop_depth += 1
        for block in (condition, body, condition, body) if self._loop_depth <= 3 else (condition, body):
            yield from self.follow(block)
            yield from self._move(step.instruction, step.swaps if block is body else ())
        self._loop_depth -= 1

    def _branches(self, step: Step) -> Iterator[Problem]:
        before = self._intact
        survivors = []
        for branch in step.blocks:
            self._intact = before.copy()
            yield from self.follow(branch)
            survivors.append(set(self._intact))
        self._intact = [buffer for buffer in self._intact if all(buffer in kept for kept in survivors)]

    def _move(self, at: Instruction, moves: Iterable[Move]) -> Iterator[Problem]:
        for move in moves:
            yield from self._access(at, [move.source], [move.target])

    def _access(self, at: Instruction, reads: Iterable[Buffer], writes: Iterable[Buffer]) -> Iterator[Problem]:
        for buffer in self._in_arena(reads):
            place = self._place(buffer.index)
            if place == len(self._intact) or self._intact[place] is not buffer:
                yield at, f"it reads the {buffer.shape} at offset {buffer.index}, which is unwritten or overwritten"
        for buffer in self._in_arena(writes):
            if buffer.index + buffer.nbytes > self._arena_bytes:
                yield at, "it writes past the end of the arena"
            first = self._place(buffer.index)
            if first and self._intact[first - 1].index + self._intact[first - 1].nbytes > buffer.index:
                first -= 1
            self._intact[first : self._place(buffer.index + buffer.nbytes)] = [buffer]

    def _place(self, offset: int) -> int:
        return bisect.bisect_left(self._intact, offset, key=lambda buffer: buffer.index)

    def _in_arena(self, buffers: Iterable[Buffer]) -> list[Buffer]:
        return [buffer.owner for buffer in buffers if buffer.owner.kind == self._kind and buffer.nbytes]
