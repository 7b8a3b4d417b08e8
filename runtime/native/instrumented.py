"""A plan's code with instruments in it. Its kernels and its buffers are those of the plain code.

A large step reads the clock before and after. A small one would be drowned by that, so it only stores its number as
a mark for the sampler, which takes about a cycle and leaves a loop's state in its registers. A few scalar steps in a
row take no longer than that, so they share one mark. Trips and branches are counted.
All of this goes to a record, which has a slot in the frame as the constants do.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.plan.buffers import Buffer, Move
from ...ir.plan.steps import Block, Plan, Step
from ...ir.support.errors import NOWHERE
from ...ir.types.dtypes import S64
from ...ir.types.shape import array_shape
from ...ir.values.literal import Literal
from ..codegen.launcher import Launcher
from .clock import UNMARKED, Probes
from .emitter import Writer, emit
from .loader import NativeRunner
from .lowerings import lowering_for
from .slots import host_steps_of
from .work import work_of

# Either is about a microsecond of work, beside which two readings of the clock are a few percent.
_CLOCKED_WEIGHT = 1 << 15
_CLOCKED_BYTES = 1 << 15
_MARKED_COST = 24  # about ten scalar ops

# The record's first words. The mark has a line of the cache to itself, since the sampler takes that away.
MARK = 8
WHOLE = 16  # the ticks of the whole program
READING = 17  # and of one reading of the clock
CALLS = 18
_FIRST_PART = 19


class TimingRecord:
    """Where the other words are. The parts are the steps, by number, and then the copying of the results."""

    def __init__(self, plan: Plan) -> None:
        steps = list(plan.entry.all_steps())
        self.parts = len(steps) + 1
        self.marks = np.arange(self.parts)  # the one that shows while each part runs
        self.ticks = slice(_FIRST_PART, _FIRST_PART + self.parts)
        self.timings = slice(self.ticks.stop, self.ticks.stop + self.parts)  # how often each part was clocked
        counted = [block for step in steps for block in step.blocks[step.instruction.op is ops.while_ :]]
        self.counters = {block: at for at, block in enumerate(counted, self.timings.stop)}  # bodies and branches
        self.size = self.timings.stop + len(counted)


class Instrumented:
    """Each call of its code adds to `words`."""

    def __init__(self, plan: Plan) -> None:
        self.record = TimingRecord(plan)
        self.words = np.zeros(self.record.size, np.int64)
        self.words[MARK] = UNMARKED
        buffer = Buffer("constant", array_shape(S64, self.words.shape))
        holder = Instruction(ops.constant, [], {"value": Literal(self.words)}, buffer.shape, NOWHERE)
        plan = dataclasses.replace(plan, constants={**plan.constants, buffer: holder})
        artifact = emit(plan, functools.partial(_InstrumentedWriter, self.record))
        self.artifact = dataclasses.replace(artifact, constants=[*artifact.constants[:-1], self.words.view(np.uint8)])
        self.host_steps = host_steps_of(plan, artifact.manifest.host_steps)

    @functools.cached_property
    def run(self) -> Callable[..., Sequence[np.ndarray]]:
        return NativeRunner(self.artifact, self.host_steps).run


class _InstrumentedWriter(Writer):
    def __init__(self, record: TimingRecord, plan: Plan, launcher: Launcher) -> None:
        self._entry = plan.entry
        self._record = record
        self._words = list(plan.constants)[-1]
        self._owner = self._record.parts - 1  # the part whose moves are being written
        self._trips: dict[Block, Callable[[], None]] = {}  # what counts one for each loop's body
        self._marked = UNMARKED
        self._since_mark = math.inf  # the cost of the steps that share the last mark; infinite once no other may
        super().__init__(plan, launcher)

    def block(self, block: Block) -> None:
        if block is self._entry:
            return self._program()
        if block in self._record.counters:
            if block in self._trips:
                self._trips[block]()
            else:
                self._probes.add(self._record.counters[block], 1)
        if block not in self._trips:  # a loop's body goes on from its condition
            self._since_mark = math.inf
        super().block(block)

    def _program(self) -> None:
        with self._probes.clocking(READING):
            pass
        with self._probes.clocking(WHOLE, CALLS):
            super().block(self._entry)
            self._mark(UNMARKED)

    def compute(self, step: Step) -> None:
        work = work_of(step)
        if lowering_for(step.instruction) is None or sum(x.weight for x in work) >= _CLOCKED_WEIGHT:
            with self._clocking(step.number):
                return super().compute(step)
        self._keep_marked(step.number, sum(x.cost for x in work))
        self._record.marks[step.number] = self._marked
        super().compute(step)

    def moves(self, moves: Sequence[Move]) -> None:
        if sum(move.shape.nbytes for move in moves) >= _CLOCKED_BYTES:
            with self._clocking(self._owner):
                return super().moves(moves)
        if moves:
            self._keep_marked(self._owner, sum(move.shape.size for move in moves))
        super().moves(moves)

    def nest(self, step: Step, write: Callable[[Step], None]) -> None:
        outer = self._owner
        self._owner = step.number
        self._mark(step.number)
        super().nest(step, write)
        self._owner = outer
        self._since_mark = math.inf

    @contextlib.contextmanager
    def repeating(self, step: Step) -> Iterator[None]:
        body = step.blocks[1]
        with self._probes.counting(self._record.counters[body]) as self._trips[body], super().repeating(step):
            yield

    def _keep_marked(self, part: int, cost: int) -> None:
        self._since_mark += cost
        if self._since_mark > _MARKED_COST:
            self._mark(part)
            self._since_mark = cost

    def _mark(self, part: int) -> None:
        self._marked = part
        self._since_mark = math.inf
        self._probes.mark(MARK, part)

    def _clocking(self, part: int) -> contextlib.AbstractContextManager[None]:
        self._mark(UNMARKED)
        return self._probes.clocking(self._record.ticks.start + part, self._record.timings.start + part)

    @property
    def _probes(self) -> Probes:
        return Probes(self.launcher, self._pointer(self._words), is_shared=self.outer_slots is not None)
