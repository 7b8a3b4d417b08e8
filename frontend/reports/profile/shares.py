"""From what the instruments read to a tree of the call's steps, with each op's share of the time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....ir import ops
from ....ir.plan.buffers import Move
from ....ir.plan.steps import Block, Plan, Step
from ....ir.support.errors import NOWHERE, Location
from ....runtime.native.work import Work, work_of
from .timing import Timing
from .tree import THE_CALL, Share, TimedStep


def timed_tree(plan: Plan, timing: Timing) -> tuple[TimedStep, float]:
    """The tree, whose shares add up to a plain call, and what they added up to as they were measured."""
    root = _counted_tree(plan, timing.runs)
    parts = [*list(root.walk())[1:], root]
    weights = np.array([sum(share.seconds for share in node.shares) for node in parts])
    # The weights count as one more sample, which decides only where the small steps are too brief to be seen.
    guess = np.where(timing.clocked > 0, 0, weights)
    of_mark = np.bincount(timing.marks, weights)[timing.marks]
    seen = timing.samples[timing.marks] * weights / np.maximum(of_mark, 1) + guess / max(guess.sum(), 1)
    seconds = timing.clocked + timing.unclocked * seen / max(seen.sum(), 1)
    seconds[-1] += timing.outside
    measured = float(seconds.sum())
    for node, scale in zip(parts, seconds / np.maximum(weights, 1) * (timing.seconds / measured)):
        node.shares[:] = [share._replace(seconds=float(share.seconds * scale)) for share in node.shares]
    return root, measured


def _counted_tree(plan: Plan, counts: dict[Block, int]) -> TimedStep:
    """In place of seconds, its shares have their ops' weights."""

    def nodes(block: Block, runs: int, around: Location) -> list[TimedStep]:
        return [node(step, runs, around) for step in block.steps]

    def node(step: Step, runs: int, around: Location) -> TimedStep:
        x = step.instruction
        work = work_of(step)
        here = _first_known(x.location, *(each.instruction.location for each in work), around)
        if not step.blocks:
            return TimedStep(step, runs, [_share(each, runs, here) for each in work], [])
        taken = tuple(counts.get(block, 0) for block in step.blocks)
        if x.op is ops.while_:
            taken = (taken[1] + runs, taken[1])  # each run ends with one more test
        nbytes = runs * _moved(step.entering) + sum(n * _moved(block.leaving) for block, n in zip(step.blocks, taken))
        inner = [each for block, n in zip(step.blocks, taken) for each in nodes(block, n, here)]
        return TimedStep(step, runs, [Share(x.op.name, here, sum(taken) + nbytes, 0, nbytes)], inner, taken)

    nbytes = _moved(plan.entry.leaving)
    return TimedStep(None, 1, [Share("call", THE_CALL, 1 + nbytes, 0, nbytes)], nodes(plan.entry, 1, NOWHERE))


def _share(work: Work, runs: int, around: Location) -> Share:
    x = work.instruction
    return Share(x.op.name, _first_known(x.location, around), work.weight * runs, work.flops * runs, work.nbytes * runs)


def _first_known(*locations: Location) -> Location:
    """An op that a pass made may have no line."""
    return next((x for x in locations if x.file), None) or next((x for x in locations if x.op_name), NOWHERE)


def _moved(moves: Sequence[Move]) -> int:
    return 2 * sum(move.shape.nbytes for move in moves)  # read, and written
