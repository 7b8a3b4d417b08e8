"""Calls of a plan's plain and instrumented code, in turns, so that both meet the same machine."""

from __future__ import annotations

import collections
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ....ir.core.graph import walk
from ....ir.plan.steps import Block, Plan
from ....ir.support.collector import collector_paused
from ....ir.values.memory import copy_of, is_ready
from ....runtime.native import clock
from ....runtime.native.instrumented import MARK, READING, WHOLE, Instrumented
from ...jit.builds import Build, Run
from ..rendering.progress import progress

_SECONDS = 0.8  # of calls in all, which gives about a thousand samples
_TURN_SECONDS = 0.02
_FEWEST_CALLS = 5  # of each kind, for a median that is not a first call's
_PATIENCE = 4.0  # seconds, after which fewer calls must do
_KEPT_PER_TURN = 32  # calls, of one so short that a turn has more
_WORTH_SAMPLING = 0.01  # of a call, in steps that read no clock

T = TypeVar("T")
_Recorded = tuple[float, np.ndarray]  # the seconds of an instrumented call, and its record


class Timing(NamedTuple):
    """Medians over the calls. The parts are the plan's steps, and then the copying of results."""

    seconds: float  # of a plain call
    outside: float  # Python's part of an instrumented one
    clocked: np.ndarray  # the seconds of each part that read the clock
    unclocked: float  # and of all the others together
    samples: np.ndarray  # how often each mark was seen
    marks: np.ndarray  # of each part: its own number, or that of a part just before it
    runs: dict[Block, int]  # of loops' bodies and of branches


def time_calls(build: Build, plan: Plan, leaves: Sequence[np.ndarray]) -> Timing:
    with progress("compiling with instruments"), collector_paused():
        instrumented = Instrumented(plan)
    with progress("timing"):
        return _in_turns(build, instrumented, leaves)


def _in_turns(build: Build, instrumented: Instrumented, leaves: Sequence[np.ndarray]) -> Timing:
    words = instrumented.words
    call = _CallTimer(build, leaves)
    # Each call is one more print, or one more write to the user's log.
    has_effects = any(x.op.stateful and not x.op.builtin for x in walk(build.program.entry))
    seconds_a_turn = 0 if has_effects else _TURN_SECONDS
    samples = np.zeros(instrumented.record.parts, np.int64)
    plain: list[float] = []
    # On a busy machine, each waking of the sampler may cost the program its core. So calls without it are preferred.
    sampled: list[_Recorded] = []
    unsampled: list[_Recorded] = []

    def recorded_call() -> _Recorded:
        words[WHOLE:] = 0
        return call(instrumented.run), words.copy()

    def needs_samples() -> bool:
        return words[instrumented.record.ticks].sum() <= (1 - _WORTH_SAMPLING) * words[WHOLE]

    first_tick = clock.ticks()
    start = time.perf_counter()
    for number in itertools.count():
        if _is_enough(len(sampled) + len(unsampled), time.perf_counter() - start, has_effects):
            break
        plain += _turn(seconds_a_turn, lambda: call(build.run))
        if number % 2 == 0 and needs_samples():
            with clock.sampling(words[MARK:], samples):
                sampled += _turn(seconds_a_turn, recorded_call)
        else:
            unsampled += _turn(seconds_a_turn, recorded_call)
    tick = (time.perf_counter() - start) / max(clock.ticks() - first_tick, 1)
    walls, records = map(np.array, zip(*(unsampled or sampled)))
    return timing_of(instrumented, statistics.median_low(plain), walls, records, tick, samples)


class _CallTimer:
    """Times one call. What the program may write over is a copy, made again before each."""

    def __init__(self, build: Build, leaves: Sequence[np.ndarray]) -> None:
        donated = build.program.donated
        self._arrays = [
            leaf if at not in donated and is_ready(leaf, shape) else copy_of(leaf, shape)
            for at, (leaf, shape) in enumerate(zip(leaves, build.parameters))
        ]
        self._restored = [(self._arrays[at], leaves[at]) for at in donated]

    def __call__(self, run: Run) -> float:
        for copy, original in self._restored:
            copy[...] = original
        start = time.perf_counter()
        run(*self._arrays)
        return time.perf_counter() - start


def _turn(seconds: float, call: Callable[[], T]) -> list[T]:
    """What the last calls gave, of at least one."""
    end = time.perf_counter() + seconds
    kept = collections.deque([call()], _KEPT_PER_TURN)
    while time.perf_counter() < end:
        kept.append(call())
    return list(kept)


def _is_enough(calls: int, elapsed: float, has_effects: bool) -> bool:
    if calls < _FEWEST_CALLS:
        return calls > 0 and elapsed >= _PATIENCE
    return has_effects or elapsed >= _SECONDS


def timing_of(
    instrumented: Instrumented, seconds: float, walls: np.ndarray, records: np.ndarray, tick: float, samples: np.ndarray
) -> Timing:
    """A clocked part takes two readings, and the time of one of them lies between the two."""
    record = instrumented.record
    reading = _median(records[:, READING])
    timings = records[:, record.timings]
    clocked = records[:, record.ticks] - reading * timings
    unclocked = records[:, WHOLE] - clocked.sum(axis=1) - reading * (2 * timings.sum(axis=1) + 1)
    outside = walls - (records[:, WHOLE] + 2 * reading) * tick
    typical = _median(records)
    return Timing(
        seconds,
        outside=max(float(_median(outside)), 0),
        clocked=np.maximum(_median(clocked), 0) * tick,
        unclocked=max(float(_median(unclocked)), 0) * tick,
        samples=samples,
        marks=record.marks,
        runs={block: round(typical[at]) for block, at in record.counters.items()},
    )


def _median(values: np.ndarray) -> np.ndarray:
    """Of two, the lower: whatever disturbs a call makes it longer."""
    return np.quantile(values, 0.5, axis=0, method="lower")
