"""The lowering table: how native code runs each op. It also tells the passes what native code can do."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from ...ir.ops.linalg import csr_product
from ...ir.plan.machine import Machine
from ...ir.plan.steps import Step
from ...ir.plan.target import CPU, Abilities, Rewrite, Target, with_abilities
from ..codegen import fusions
from ..codegen.launcher import Launcher, Pointers
from ..library import cumulative, fft, folds, plumbing, sorting, sparse, sweeps
from ..linalg import lowering as linalg
from ..linalg.problems import NAMES as LAPACK_OPS
from ..llvm import elementwise
from ..loops import support
from ..products import convolution, dots, windows
from .work import guessed_work

_CHEAP = 4  # machine instructions


class Lowering(NamedTuple):
    applies: Callable[[Instruction], bool]
    # Launches a step's tasks, given a pointer for each leaf of its operands, and then of its result.
    # It may give whether the operands' values are refused. The reference kernel then raises the error.
    emit: Callable[[Launcher, Step, Pointers, Pointers], Any]
    scratch_bytes: Callable[[Instruction], int] = lambda x: 0  # of the copies that it makes for itself
    inlines: bool = False  # a tiny one may be inlined, so that a loop keeps its operands in registers


IN_LOOPS = Lowering(support.computes, fusions.emit, inlines=True)
_NOTHING = Lowering(plumbing.writes_nothing, plumbing.emit_nothing, inlines=True)
_LAPACK = [Lowering(linalg.is_tiny, linalg.emit, inlines=True), Lowering(lambda x: True, linalg.emit)]

# The first that applies is taken. An op with no entry has `IN_LOOPS` alone.
LOWERINGS: dict[Op, Sequence[Lowering]] = {
    ops.fusion: [Lowering(windows.applies, windows.emit), IN_LOOPS._replace(applies=lambda x: True)],
    ops.concatenate: [Lowering(fusions.joins_numbers, fusions.emit_concatenate, inlines=True)],
    ops.convolution: [Lowering(convolution.applies, convolution.emit, convolution.scratch_bytes)],
    ops.dot: [IN_LOOPS, Lowering(dots.applies, windows.emit)],
    ops.mapped_dot: [Lowering(dots.applies, windows.emit)],
    ops.fft: [Lowering(fft.applies, fft.emit, fft.scratch_bytes)],
    ops.reduce_window: [
        IN_LOOPS,
        Lowering(cumulative.applies, cumulative.emit, inlines=True),
        Lowering(sweeps.applies, folds.emit_reduce_window),
    ],
    ops.reduce: [IN_LOOPS, Lowering(sweeps.applies, folds.emit_reduce, inlines=True)],
    ops.scatter: [IN_LOOPS, Lowering(sweeps.applies, folds.emit_scatter)],
    ops.select_and_scatter: [Lowering(sweeps.applies, folds.emit_select_and_scatter)],
    ops.sort: [Lowering(sorting.applies, sorting.emit_sort, inlines=True)],
    ops.partial_sort: [Lowering(sorting.partial_sort_applies, sorting.emit_partial_sort)],
    ops.topk: [Lowering(sorting.applies, sorting.emit_top_k, inlines=True)],
    ops.bitcast: [IN_LOOPS, Lowering(plumbing.holds_no_objects, plumbing.emit_same_bytes, inlines=True)],
    ops.reshape: [Lowering(plumbing.is_row_major_reshape, plumbing.emit_same_bytes, inlines=True)],
    ops.copy: [IN_LOOPS, Lowering(plumbing.holds_no_objects, plumbing.emit_each_leaf)],
    ops.after_all: [_NOTHING._replace(applies=lambda x: True)],
    ops.rng_get_and_update_state: [Lowering(lambda x: True, plumbing.emit_fresh_state, inlines=True)],
    **dict.fromkeys(LAPACK_OPS, _LAPACK),
    csr_product: [Lowering(lambda x: True, sparse.emit)],
}


def _runs_on_any_thread(x: Instruction) -> bool:
    """Neither Python nor LAPACK's own threads can be called from there."""
    lowering = lowering_for(x)
    return lowering is not None and x.op is not csr_product and (x.op not in LAPACK_OPS or lowering.inlines)


def _stops_at(x: Instruction, position: int) -> bool:
    if x.op is ops.dot:
        return windows.stops_at(x, position)
    if x.op is ops.reduce_window:
        return cumulative.applies(x)
    return support.computes(x) if x.op is ops.scatter else lowering_for(x) is not None


TARGET = with_abilities(
    CPU,
    Abilities(
        fuses=support.computes,
        cuts=lambda x: True,  # any element can be computed alone
        ignores=lambda x, slot: False,
        reads_windows=windows.can_read,
        alternates=_runs_on_any_thread,
        stops_at=_stops_at,
        writes_last=True,
        runs_on_any_thread=_runs_on_any_thread,
        is_cheap=lambda x: x.op.elementwise and support.computes(x) and elementwise.cost(x) <= _CHEAP,
        work_of=guessed_work,
        rewrites=frozenset(Rewrite),
    ),
)


def target_for(machine: Machine) -> Target:
    return with_abilities(TARGET, dataclasses.replace(TARGET.abilities, machine=machine))


def lowering_for(x: Instruction) -> Lowering | None:
    """None if native code must call back into Python for the op's reference kernel."""
    candidates = [_NOTHING, *LOWERINGS.get(x.op, [IN_LOOPS])]
    return next((lowering for lowering in candidates if lowering.applies(x)), None)


def scratch_bytes(x: Instruction) -> int:
    lowering = lowering_for(x)
    return lowering.scratch_bytes(x) if lowering else 0
