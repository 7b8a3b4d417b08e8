"""Which steps run together, each on one thread, because none of them could keep the threads busy by itself.

Such steps follow each other in their block, and none writes a buffer that another one touches. The two directions of a
recurrent network are an example, and so are an optimizer's updates of many small arrays. They are dealt out to a few
*strands* of about equal work, and the threads take a strand each.

Work is the target's guess, in eighths of a cycle.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.plan.buffers import Buffer
from ...ir.plan.steps import Block, Step, Strands
from ...ir.plan.target import Abilities
from .independent_trips import BARRIER, shared_time

_STEP_WORK = 256  # of a step that does nothing
_UNKNOWN_TRIPS = 16
_LEAST_GAIN = 1.25  # by these counts, which are rough
_MOST_STEPS = 512  # that run together


class _StepTime(NamedTuple):
    alone: float  # on one thread
    shared: float  # with all the threads to itself


def find_strands(block: Block, abilities: Abilities) -> Iterator[Strands]:
    """In this block, and in those nested in its other steps."""
    found = list(_in_a_row(block.steps, abilities))
    yield from found
    taken = {step for strands in found for strand in strands for step in strand}
    for step in block.steps:
        if step not in taken and step.counters is None:
            for inner in step.blocks:
                yield from find_strands(inner, abilities)


def _in_a_row(steps: Sequence[Step], abilities: Abilities) -> Iterator[Strands]:
    """A window slides over the steps. One that meets a step of the window ends it, or else pushes that one out."""
    threads = abilities.machine.threads
    memory = {step: buffers_of(step) for step in steps}
    pairs = (pair for pair in itertools.pairwise(steps) if _are_apart(*map(memory.__getitem__, pair)))
    paired = dict.fromkeys(itertools.chain.from_iterable(pairs))  # most steps are links of a chain, and need no guess
    times = {step: time for step in paired if (time := _time_of(step, abilities)) and _is_narrow(time, threads)}
    last_written: dict[Buffer, int] = {}
    last_touched: dict[Buffer, int] = {}
    start = 0
    for at, step in enumerate(steps):
        met = at
        if step in times:
            read, written = memory[step]
            meetings = [*(last_written.get(x, -1) for x in read), *(last_touched.get(x, -1) for x in written)]
            met = max([*meetings, at - _MOST_STEPS])
            last_written |= dict.fromkeys(written, at)
            last_touched |= dict.fromkeys(read | written, at)
        if met >= start:
            if strands := _dealt(steps[start:at], times, threads):
                yield strands
                start = at
            start = max(start, met + 1)
    if strands := _dealt(steps[start:], times, threads):
        yield strands


def _are_apart(first: tuple[set[Buffer], set[Buffer]], second: tuple[set[Buffer], set[Buffer]]) -> bool:
    return all(written.isdisjoint(x) for (_, written), other in ((first, second), (second, first)) for x in other)


def buffers_of(step: Step) -> tuple[set[Buffer], set[Buffer]]:
    """The memory that it reads and that it writes, with all that is nested in it."""
    blocks = [inner for block in step.blocks for inner in block.all_blocks()]
    steps = [step, *(inner for block in blocks for inner in block.steps)]
    moves = [move for x in steps for move in (*x.entering, *x.swaps)] + [move for x in blocks for move in x.leaving]
    read = [*(buffer for x in steps for buffer in x.reads), *(move.source for move in moves)]
    written = [*(buffer for x in steps if not x.blocks for buffer in x.writes), *(move.target for move in moves)]
    written += [move.source for x in steps for move in x.swaps]
    read += step.writes  # a loop's state that it does not change
    return {x.owner for x in read}, {x.owner for x in written}


def _time_of(step: Step, abilities: Abilities) -> _StepTime | None:
    """None if it cannot run on just any one thread, or if only the run knows its size."""
    x = step.instruction
    if step.counters is not None or step.extents or abilities.runs_on_any_thread is None:
        return None
    if not step.blocks:
        if x.has_effects or not abilities.runs_on_any_thread(x):
            return None
        work = _STEP_WORK + abilities.work_of(x, not set(step.writes).isdisjoint(step.reads))
        return _StepTime(work, shared_time(work, abilities.machine.threads))
    inner = [_time_of(inner, abilities) for block in step.blocks for inner in block.steps]
    times = [time for time in inner if time]
    if len(times) < len(inner):
        return None
    alone = sum(time.alone for time in times)
    shared = sum(time.shared for time in times)
    if step.trips is None and shared < alone:  # it may be far longer than the others, and would then lack its threads
        return None
    runs = 1 / len(step.blocks) if x.op is ops.conditional else _UNKNOWN_TRIPS if step.trips is None else step.trips
    return _StepTime(runs * alone, runs * shared)


def _is_narrow(time: _StepTime, threads: int) -> bool:
    """Whether enough of the threads' time would go unused if it ran by itself."""
    return time.shared * threads >= _LEAST_GAIN * time.alone


def _dealt(steps: Sequence[Step], times: dict[Step, _StepTime], threads: int) -> Strands | None:
    """The longest first, each to the strand that has the least so far. None if that gains too little."""
    one_by_one = sum(times[step].shared for step in steps)
    count = min(len(steps), threads, int(one_by_one // BARRIER))
    if count < 2:
        return None
    strands: list[list[Step]] = [[] for _ in range(count)]
    loads = [(0.0, number) for number in range(count)]
    for step in sorted(steps, key=lambda step: -times[step].alone):
        load, number = loads[0]
        strands[number].append(step)
        heapq.heapreplace(loads, (load + times[step].alone, number))
    if (max(loads)[0] + BARRIER) * _LEAST_GAIN > one_by_one:
        return None
    return [sorted(strand, key=lambda step: step.number) for strand in strands]
