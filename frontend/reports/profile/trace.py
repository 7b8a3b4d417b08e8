"""A profile as Chrome's trace events, which Perfetto opens. It has an event for each step, however often that ran."""

from __future__ import annotations

import itertools
import json
from typing import Any

from ....ir import ops
from .findings import ops_in, scopes_around, totals
from .tree import TimedStep, timeline

# The tracks.
_STEPS = 1
_LAYERS = 2
_OPS_NAMED = 3

Event = dict[str, Any]


def as_trace(root: TimedStep) -> bytes:
    spans = timeline(root)
    events = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "minormajor"}},
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": _STEPS, "args": {"name": "steps"}},
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": _LAYERS, "args": {"name": "layers"}},
        *(_event(_STEPS, title_of(node), start, end) | {"args": _details(node)} for node, start, end in spans),
        *_layer_events([span for span in spans if not span[0].inner]),
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode()


def title_of(node: TimedStep) -> str:
    if node.step and node.step.instruction.op is ops.while_:
        return f"while, {node.taken[1]:,} trips"
    return ", ".join(ops_in(node.shares)[:_OPS_NAMED])


def _details(node: TimedStep) -> dict[str, Any]:
    location = node.slowest.location
    _, _, flops, nbytes = totals(node.all_shares())
    return {
        "line": str(location),
        "layer": location.layer,
        "backward": location.is_backward,
        "shape": node.shape,
        "runs": node.runs,
        "flops": flops,
        "bytes": nbytes,
    }


def _layer_events(kernels: list[tuple[TimedStep, float, float]]) -> list[Event]:
    """Neighbours in one scope make one event, at each depth."""
    paths = []
    for node, _, _ in kernels:
        location = node.slowest.location
        paths.append(["backward"] * location.is_backward + scopes_around(location))
    events = []
    for depth in range(max(map(len, paths), default=0)):
        for path, group in itertools.groupby(zip(paths, kernels), lambda pair, end=depth + 1: pair[0][:end]):
            if len(path) > depth:
                spans = [span for _, span in group]
                events.append(_event(_LAYERS, path[-1].rpartition("/")[2], spans[0][1], spans[-1][2]))
    return events


def _event(track: int, name: str, start: float, end: float) -> Event:
    """In microseconds. Both ends are rounded to whole nanoseconds, so that events still nest."""
    first, last = round(start * 1e9), round(end * 1e9)
    return {"ph": "X", "name": name, "pid": 1, "tid": track, "ts": first / 1000, "dur": (last - first) / 1000}
