"""Our own plan for a program: its changes of layout, the buffers that it copies whole, and its memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....ir import ops
from ....ir.core.graph import CALLS, Computation, Instruction, walk
from ....ir.core.traits import Trait
from ....ir.plan.buffers import Buffer, Move
from ....ir.plan.steps import Block, Step
from ....ir.program.program import ArgumentName, Program
from ....ir.support.errors import Location, printable
from ....ir.types.shape import Shape
from ....passes.layouts import assign_layouts
from ....passes.layouts.clashes import Clash, Strides, moved_bytes
from ....passes.pipeline import AFTER_LAYOUTS, Pipeline
from .findings import Copy, bytes_per_call, heaviest_first, needed_bytes, weight
from .given import given_copies
from .memory import MemoryUse, allocation
from .trips import Runs, runs_in
from .usage import Life, Usage, usage_of

_HOLD_MEMORY = ("arena", "private", "result", "own")


class BufferCopy(NamedTuple):
    copy: Copy
    argument: int | None  # the leaf of the arguments that is copied, if it is one


class Planned:
    """`ready` has been through the passes before layout assignment, and is edited."""

    def __init__(self, ready: Program, names: Sequence[ArgumentName]) -> None:
        self._names = names
        self.assigned = ready
        assign_layouts(ready)
        self.clashes = [note for _, note in ready.notes if isinstance(note, Clash)]
        self.final = ready.clone()
        Pipeline(self.final).run(AFTER_LAYOUTS)
        self.instructions = walk(self.final.entry, CALLS)
        self._runs = runs_in(self.final)
        # Under tiles a reshape may move data too, and so may a copy that only moves an axis of size 1.
        self.copies = given_copies(ready).relaid if ready.target.tiles else heaviest_first(self._layout_copies())
        plan = self.final.plan
        found = self._buffer_copies(plan.entry, "it is returned, and a result needs memory of its own") if plan else ()
        self.buffer_copies = sorted((x for x in found if x.copy.shape.size > 1), key=lambda x: -weight(x.copy))
        everything = [*self.copies, *(x.copy for x in self.buffer_copies)]
        self.bytes_per_call = bytes_per_call(everything)
        self.weight = sum(map(weight, everything)), sum(map(weight, self.copies))  # a plain copy is the faster kind
        strides = sum(note.nbytes for _, note in ready.notes if isinstance(note, Strides))
        self.time = sum(map(weight, everything)) + strides  # in copied bytes
        self.bytes_copied = sum(copy.nbytes for copy in self.copies)

    @functools.cached_property
    def memory(self) -> MemoryUse:
        return MemoryUse(self.final)

    def usage(self) -> Usage:
        plan = self.final.plan
        if plan is None or any(x.shape.padded_nbytes != x.shape.nbytes for x in self.memory.arrays):
            return self.memory.usage()
        makers: dict[Buffer, Instruction] = {}
        for instruction, buffers in plan.buffers.items():
            for buffer in buffers:
                makers.setdefault(buffer.owner, instruction)
        for buffer in plan.results:
            makers.setdefault(buffer, plan.entry.root)
        buffers = [buffer for buffer in makers if buffer.kind in _HOLD_MEMORY and buffer.donor is None]
        backward = [step for step in plan.entry.all_steps() if step.instruction.location.is_backward]
        read_backward = {buffer.owner for step in backward for buffer in step.reads}
        return usage_of([Life(*x.live, allocation(makers[x], x.shape), x in read_backward) for x in buffers])

    def _runs_of(self, x: Instruction) -> Runs:
        assert isinstance(x.parent, Computation)
        return self._runs[x.parent]

    def _layout_copies(self) -> Iterator[Copy]:
        for x in self.instructions:
            if nbytes := moved_bytes(x):
                times, is_known = self._runs_of(x)
                nbytes = min(nbytes, sum(map(needed_bytes, x.shape.leaves())))
                yield Copy(nbytes, x.location, x.operands[0].shape, x.shape, times, runs_known=is_known)

    def _buffer_copies(self, block: Block, why_leaving: str, caller: Instruction | None = None) -> Iterator[BufferCopy]:
        runs = self._runs_of(block.root)
        for step in block.steps:
            x = step.instruction
            yield from self._moves(step.entering, runs, x.location, "the loop changes it, and may not overwrite it")
            if base := self._refilled(step):
                source, shape = base
                yield self._buffer_copy(source, shape, runs, x.location, "it is updated, and may not be overwritten")
            why = "its new value cannot be made in its place" if x.op is ops.while_ else "a branch hands it on"
            for inner in step.blocks:
                yield from self._buffer_copies(inner, why, x)
        yield from self._moves(block.leaving, runs, (caller or block.root).location, why_leaving)

    def _moves(self, moves: Sequence[Move], runs: Runs, location: Location, why: str) -> Iterator[BufferCopy]:
        return (self._buffer_copy(move.source, move.shape, runs, location, why) for move in moves)

    def _buffer_copy(self, source: Buffer, shape: Shape, runs: Runs, location: Location, why: str) -> BufferCopy:
        is_kept_argument = source.kind == "argument" and source.index not in self.final.donated
        if is_kept_argument:
            why = f"`{printable(self._names[source.index].text)}` is not donated: {why}"
        return BufferCopy(runs.copy(location, shape, shape, reason=why), source.index if is_kept_argument else None)

    def _refilled(self, step: Step) -> tuple[Buffer, Shape] | None:
        """The array that an update must first copy into its result, since it cannot work in place."""
        x = step.instruction
        last = x.regions[0].root if x.op is ops.fusion else x
        if not last.has(Trait.UPDATES):
            return None
        base = last.operands[0]
        while x is not last and (base.has(Trait.UPDATES) or base.op is ops.bitcast):
            base = base.operands[0]
        if x is not last:
            if base.op is not ops.parameter:  # the fusion computes it, straight into the result
                return None
            base = x.operands[base.attrs["number"]]
        assert self.final.plan is not None
        (source,) = self.final.plan.buffers[base]
        return None if source is step.writes[0] else (source, base.shape)


def edge_shapes(program: Program) -> list[tuple[tuple[str, int], Shape]]:
    """Each leaf of the arguments and of the result, under the name that layout assignment has for it."""
    arguments = Shape.tuple_of(program.parameter_shapes).leaves()
    sides = {"parameter": arguments, "result": program.entry.root.shape.leaves()}
    return [((side, number), leaf) for side, leaves in sides.items() for number, leaf in enumerate(leaves)]
