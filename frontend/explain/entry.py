"""`mm.explain`: what the compiler decided about a module, and why."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from typing import Any

from ...ir import ops
from ...ir.core.graph import CALLS, Instruction, walk
from ...ir.module import Module, program_of
from ...ir.plan.buffers import Buffer
from ...ir.plan.steps import Plan
from ...ir.support.errors import BadValue
from ...ir.types.shape import Shape, physical_order
from ...passes.cleanup.fold import Folding
from ...passes.layouts.clashes import moved_bytes
from ...passes.pipeline import AFTER_LAYOUTS, BEFORE_LAYOUTS, Pipeline
from ..jit.backends import PlanningBackend, backend_named
from .advice import Advisor
from .report import Allocation, Copy, Fusion, Report


def explain(module: Module, *, backend: str = "native") -> Report:
    """Plan a module for a back end. Report each copy with its cause and fix, the folding, fusions and memory."""
    given = program_of(module)
    planner = _planner(backend)
    ready = given.clone()
    ready.target = planner.target
    Pipeline(ready).run(BEFORE_LAYOUTS)
    advisor = Advisor(ready)
    final = advisor.assigned.clone()
    Pipeline(final).run(AFTER_LAYOUTS)
    everything = walk(final.entry, CALLS)
    copies, remarks = _explained_copies(everything, advisor), []
    if advisor.gave_up:
        remarks.append("Fixes were looked for only for the largest copies.")
    if not all(x.shape.is_static for x in everything):
        remarks.append("Some sizes are unknown, and those arrays are left out: explain a module with known sizes.")
    scratch = (_allocation(planner.scratch_bytes(x), x, x.shape) for x in everything if _has_sizes(x))
    return Report(
        copies,
        _largest_first(_copy(x, nbytes) for x in walk(given.entry, CALLS) if (nbytes := _given_bytes(x))),
        _largest_first(advisor.hints()),
        _largest_first(allocation for allocation in scratch if allocation.nbytes),
        tuple(note for _, note in ready.notes if isinstance(note, Folding)),
        tuple(_fusion(x) for x in everything if x.op is ops.fusion),
        _largest_first(_live_at_peak(final.plan) if final.plan else ()),
        final,
        tuple(remarks),
    )


def _planner(name: str) -> PlanningBackend:
    """`auto` is described by the code that it ends on."""
    backend = backend_named(name).final
    if not isinstance(backend, PlanningBackend):
        raise BadValue(f"the {name} back end takes no plan of ours, so there is none to explain: use native or numpy")
    return backend


def _has_sizes(instruction: Instruction) -> bool:
    return all(x.shape.is_static for x in (instruction, *instruction.operands))


def _largest_first(entries: Any) -> Any:
    return tuple(sorted(entries, key=lambda entry: -entry.nbytes))


def _copy(x: Instruction, nbytes: int) -> Copy:
    return Copy(nbytes, x.location, x.operands[0].shape, x.shape)


def _given_bytes(x: Instruction) -> int:
    """XLA moves data with `copy`, and with any `transpose` whose written layouts do not make it a bitcast."""
    if x.op is not ops.transpose or not (_has_sizes(x) and x.shape.layout and x.operands[0].shape.layout):
        return moved_bytes(x)
    read = tuple(x.attrs["dimensions"][axis] for axis in physical_order(x.shape))
    return 0 if read == physical_order(x.operands[0].shape) else x.shape.nbytes


def _explained_copies(everything: list[Instruction], advisor: Advisor) -> tuple[Copy, ...]:
    """The copies of the final module. Fusion clones them, so each finds its clash by its line and its shapes."""
    clashes = defaultdict(list)
    for clash in reversed(advisor.clashes):
        clashes[_copy(clash.copy, moved_bytes(clash.copy))].append(clash)
    copies = []
    for copy in _largest_first(_copy(x, nbytes) for x in everything if (nbytes := moved_bytes(x))):
        if alike := clashes[copy]:
            clash = alike.pop() if len(alike) > 1 else alike[0]
            demands, fixes = advisor.advise(clash)
            copy = dataclasses.replace(copy, runs=clash.runs, demands=demands, fixes=fixes)
        copies.append(copy)
    return tuple(copies)


def _fusion(fusion: Instruction) -> Fusion:
    members = [x for x in fusion.regions[0] if x.op not in (ops.parameter, ops.constant, ops.tuple_)]
    locations = dict.fromkeys(x.location._replace(op_type="", op_name="", column=0) for x in members if x.location.file)
    return Fusion(tuple(x.op.name for x in members), fusion.shape, tuple(locations))


def _allocation(nbytes: int, maker: Instruction, shape: Shape) -> Allocation:
    return Allocation(nbytes, maker.op.name, shape, maker.location)


def _live_at_peak(plan: Plan) -> list[Allocation]:
    makers: dict[Buffer, Instruction] = {}
    for instruction, buffers in plan.buffers.items():
        for buffer in buffers:
            makers.setdefault(buffer.owner, instruction)
    for buffer in plan.results:
        makers.setdefault(buffer, plan.entry.root)
    buffers = [buffer for buffer in makers if buffer.kind in ("arena", "result", "own") and buffer.donor is None]
    growth: Counter[int] = Counter()
    for buffer in buffers:
        growth[buffer.live[0]] += buffer.nbytes
        growth[buffer.live[1] + 1] -= buffer.nbytes
    steps = sorted(growth)
    totals = dict(zip(steps, itertools.accumulate(growth[step] for step in steps)))
    peak = max(totals, key=totals.__getitem__, default=0)
    return [_allocation(x.nbytes, makers[x], x.shape) for x in buffers if x.nbytes and x.live[0] <= peak <= x.live[1]]
