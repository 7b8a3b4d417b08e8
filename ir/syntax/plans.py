"""A plan as text, for people to read. Its instructions have the names that the program's text gives them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .. import ops
from ..core.graph import Computation
from ..plan.buffers import Buffer, Move
from ..plan.steps import Block, Plan, Step
from ..support.errors import printable
from .printer import Printer


def print_plan(plan: Plan, entry: Computation) -> str:
    heading = f"plan for {printable(plan.target.name)}, with an arena of {plan.arena_bytes} bytes"
    return "\n".join([heading, *_PlanPrinter(plan, entry).block(plan.entry)]) + "\n"


class _PlanPrinter:
    def __init__(self, plan: Plan, entry: Computation) -> None:
        self._names = Printer(entry).names
        self._constants = plan.constants

    def block(self, block: Block) -> Iterator[str]:
        for step in block.steps:
            yield from self._step(step)
        yield from self._moves(block.leaving)

    def _step(self, step: Step) -> Iterator[str]:
        x = step.instruction
        yield from self._moves(step.entering)
        yield f"step {step.number}: %{self._names[x]} = {x.shape} {printable(x.op.name)}"
        yield f"  from {', '.join(dict.fromkeys(map(str, step.locations)))}"
        if step.trips is not None:
            yield f"  {step.trips} trips" + (", which threads share" if step.counters else "")
        yield from (f"  alternates between {self._buffer(a)} and {self._buffer(b)}" for b, a, _ in step.swaps)
        if step.tiling:
            yield f"  fuses {', '.join(member.op.name for member in step.fusion.members)}"
            yield f"  tiled along {list(step.tiling.sizes)}"
        if sizes := dict.fromkeys(extent.size for axes in step.extents.values() for extent in axes if extent):
            yield f"  stops at the sizes in {', '.join(map(self._buffer, sizes))}"
        if not step.blocks:
            yield f"  reads {', '.join(map(self._buffer, step.reads)) or 'nothing'}"
            yield f"  writes {', '.join(map(self._buffer, step.writes)) or 'nothing'}"
        titles = ("condition", "body") if x.op is ops.while_ else (f"branch {at}" for at in range(len(step.blocks)))
        for title, block in zip(titles, step.blocks):
            yield f"  {title}:"
            yield from (f"    {line}" for line in self.block(block))

    def _moves(self, moves: Iterable[Move]) -> Iterator[str]:
        for source, target, shape in moves:
            yield f"move {shape} from {self._buffer(source)} to {self._buffer(target)}"

    def _buffer(self, buffer: Buffer) -> str:
        if buffer.whole:
            return f"{self._buffer(buffer.whole)} from byte {buffer.offset}"
        if buffer.kind in ("arena", "private"):
            return f"{buffer.kind}[{buffer.index}:{buffer.index + buffer.nbytes}]"
        if buffer.kind == "constant":
            return f"%{self._names[self._constants[buffer]]}"
        if buffer.kind in ("argument", "result"):
            return f"{buffer.kind} {buffer.index}" + ("" if buffer.donor is None else f" (argument {buffer.donor})")
        return "memory of its own" if buffer.kind == "own" else "no memory"
