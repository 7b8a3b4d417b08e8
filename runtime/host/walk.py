"""The one walk of a plan. A back end that generates code says only how to write each piece."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from ...ir import ops
from ...ir.plan.buffers import Move
from ...ir.plan.steps import Block, Step


class PlanWalker(abc.ABC):
    def block(self, block: Block) -> None:
        self.steps(block.steps)
        self.moves(block.leaving)

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            x = step.instruction
            self.comment(f"{x.shape} {x.op.name}, {x.location}")
            if not step.blocks:
                self.compute(step)
            elif x.op is ops.while_:
                self.nest(step, self._loop)
            else:
                self.nest(step, self._branches)

    def _loop(self, step: Step) -> None:
        condition, body = step.blocks
        self.moves(step.entering)
        with self.repeating(step):
            self.block(condition)
            self.leave_unless(condition)
            self.block(body)

    def _branches(self, step: Step) -> None:
        for branch, when_chosen in zip(step.blocks, self.choices(step)):
            with when_chosen:
                self.block(branch)

    @abc.abstractmethod
    def comment(self, text: str) -> None:
        """The text may hold anything that a user wrote."""

    @abc.abstractmethod
    def compute(self, step: Step) -> None:
        """A step that has no blocks."""

    @abc.abstractmethod
    def moves(self, moves: Sequence[Move]) -> None: ...

    @abc.abstractmethod
    def nest(self, step: Step, write: Callable[[Step], None]) -> None:
        """Call `write(step)`, perhaps inside a generated function of its own."""

    @abc.abstractmethod
    def repeating(self, step: Step) -> AbstractContextManager[None]:
        """What is written inside runs again and again."""

    @abc.abstractmethod
    def leave_unless(self, condition: Block) -> None:
        """End the innermost loop if this block has just given false."""

    @abc.abstractmethod
    def choices(self, step: Step) -> Iterable[AbstractContextManager[object]]:
        """For each branch, a context whose code runs only if that branch is picked."""
