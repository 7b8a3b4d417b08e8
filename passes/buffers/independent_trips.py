"""Which loops may run their trips in any order, and so on several threads.

In such a loop, each changing element of the state is a counter, or an array that every trip writes its own window of
and never reads. `lax.map` gives such loops, and so do the passes in `passes/tiles`. Nothing marks them: the windows'
corners depend on the counters alone, so we compute them for every trip and see whether two meet.

A `scan` that also carries a value runs in order, but its stacked results are such arrays, and need no first value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.graph import CONTROL_FLOW, Instruction, walk
from ...ir.core.regions import scalar_constant
from ...ir.core.registry import apply
from ...ir.plan.target import Abilities
from ...ir.types.layout import ceil_div
from ...ir.types.shape import Shape
from ..cleanup.loop_state import has_plain_state
from ..cleanup.trip_counts import Unfuser, counters_of, trip_count

_MOST_TRIPS = 1 << 22
_LEAST_WORK = 1 << 15  # elements that all trips compute together, from which a second thread pays
BARRIER = 1 << 16  # the work that it costs to start threads on a job and wait for them
_MOST_PRIVATE = 1 << 23  # bytes of one value, which every thread would hold at once
_EVEN_ENOUGH = 0.8  # of the speed of sharing each step, since a trip that stays on one thread stays in its cache
_DEEPEST_INDEX = 32  # ops between a counter and a corner


class LoopTrips(NamedTuple):
    """What a counted loop does to each slot of its state."""

    length: int
    counters: dict[int, range]  # its value on each trip
    updates: dict[int, Instruction]  # what writes its window
    covered: set[int]  # the windows fill it, so its first value is never seen
    carried: set[int]  # the others that change, which tie the trips to their order


def may_share(loop: Instruction, found: LoopTrips, abilities: Abilities) -> bool:
    """Whether threads can share the trips, and gain more by that than by sharing each step."""
    count = found.length
    is_counter_read = any(x.attrs["index"] in found.counters for x in loop.users)
    if abilities.runs_on_any_thread is None or found.carried or is_counter_read or loop.has_effects:
        return False
    inside = [x for x in walk(loop.regions[1], CONTROL_FLOW) if x.op is not ops.tuple_ and not x.has(CONTROL_FLOW)]
    steps = [x for x in inside if x.op not in (ops.parameter, ops.constant, ops.get_tuple_element, ops.opt_barrier)]
    if not all(map(abilities.runs_on_any_thread, steps)):
        return False
    values = [_written(x, found) for x in steps]
    sizes = [leaf.size * (x.reduction_size if x.accumulates else 1) for x in walk(values) for leaf in _computed(x)]
    has_loop = any(x.op is ops.while_ for x in walk(loop.regions[1], CONTROL_FLOW))
    threads = abilities.machine.threads
    works = [abilities.work_of(x, x in found.updates.values()) for x in steps]
    by_trips = ceil_div(count, threads) * sum(works)
    by_steps = count * sum(shared_time(work, threads) for work in works)
    pays = (has_loop or count * sum(sizes) >= _LEAST_WORK) and _EVEN_ENOUGH * by_trips <= by_steps
    fits = all(x.shape.nbytes <= _MOST_PRIVATE for x in steps if x not in found.updates.values())
    return pays and fits


def shared_time(work: float, threads: int) -> float:
    """Of a step that may have all the threads."""
    return min(work, work / threads + BARRIER)


def _written(x: Instruction, found: LoopTrips) -> Instruction:
    return x.update if x.op is ops.dynamic_update_slice and x in found.updates.values() else x


def _computed(x: Instruction) -> Sequence[Shape]:
    """A fusion's members count in its place, and an update by what it writes."""
    return [] if x.op in (ops.parameter, ops.fusion, ops.dynamic_update_slice, ops.tuple_) else x.shape.leaves()


def analyze_trips(loop: Instruction) -> LoopTrips | None:
    count = (trip_count(loop) or 0) if has_plain_state(loop) else 0
    if not 1 < count <= _MOST_TRIPS:
        return None
    condition, body = loop.regions
    tested = {x.attrs["index"] for x in condition.parameters[0].users}
    unfused = Unfuser()
    read: dict[int, list[Instruction]] = {}
    for element in body.parameters[0].users:
        read.setdefault(element.attrs["index"], []).append(element)
    found = LoopTrips(count, counters_of(loop, count), {}, set(), set())
    for slot, new in enumerate(body.root.operands):
        olds = read.get(slot, [])
        if new in olds or slot in found.counters:
            continue
        if len(olds) == 1 and slot not in tested and _only_updates(new, olds[0]):
            found.updates[slot] = new
        else:
            found.carried.add(slot)
    if not found.updates:
        return found
    known = {
        old: (values.start + values.step * np.arange(count)).astype(old.shape.dtype)
        for slot, values in found.counters.items()
        for old in read[slot]
    }
    for slot, new in found.updates.items():
        update = unfused(new)
        corners = [_on_each_trip(start, known, unfused) for start in update.operands[2:]]
        if not _are_apart(update, corners, count):
            found.carried.add(slot)
        elif count * update.update.shape.size == update.shape.size:
            found.covered.add(slot)
    return found


def _only_updates(new: Instruction, old: Instruction) -> bool:
    """Whether `new` is `old` with one window replaced, and nothing else reads either."""
    if len(old.uses) != 1 or len(new.uses) != 1 or new.shape != old.shape or old not in new.operands:
        return False
    if new.op is ops.fusion:
        return _is_base(new.regions[0].parameters[new.operands.index(old)], new.regions[0].root)
    return _is_base(old, new)


def _is_base(x: Instruction, update: Instruction) -> bool:
    return update.op is ops.dynamic_update_slice and list(x.uses) == [(update, 0)]


def _on_each_trip(
    x: Instruction, known: dict[Instruction, np.ndarray], unfused: Unfuser, depth: int = _DEEPEST_INDEX
) -> np.ndarray | None:
    x = unfused(x)
    if x not in known:
        if x.op is ops.constant:
            return scalar_constant(x)
        if not depth or not (x.op.elementwise or x.op is ops.opt_barrier) or x.shape.is_tuple or x.shape.dims:
            return None
        operands = []
        for operand in x.operands:
            if (values := _on_each_trip(operand, known, unfused, depth - 1)) is None:
                return None
            operands.append(values)
        with np.errstate(all="ignore"):
            known[x] = apply(x.op, np.broadcast_arrays(*operands), x.attrs)
    return known[x]


def _are_apart(update: Instruction, corners: list[np.ndarray | None], count: int) -> bool:
    """Whether the windows are different cells of one grid."""
    sizes = update.update.shape.dims
    if not math.prod(sizes):
        return False
    cells = np.zeros(count, np.int64)
    for corner, size, whole in zip(corners, sizes, update.shape.dims):
        if size == whole:
            continue
        if corner is None or corner.min() < 0 or corner.max() > whole - size:
            return False
        if size > 1 and (corner % size).any():
            return False
        cells = cells * (whole // size) + corner.astype(np.int64) // size
    steps = np.diff(cells)
    return bool((steps > 0).all() or (steps < 0).all() or len(np.unique(cells)) == count)
