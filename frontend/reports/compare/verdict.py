"""Judging a program's results against JAX's, and measuring each against f64."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import Instruction, backward_slice, walk
from ....ir.core.interpreter import evaluate, work_limit
from ....ir.program.custom_calls import PYTHON_CALLBACK
from ....ir.types.convert import widen
from ....ir.types.dtypes import F64
from ....ir.types.shape import shape_of
from ....passes.cleanup.trip_counts import trip_count
from ..accuracy.measure import (
    Tolerance,
    largest,
    largest_float,
    masked,
    may_be_zero,
    precise,
    relative_error,
    relative_tolerances,
    ulp_errors,
)
from ..accuracy.widening import has_f64_meaning, is_inexact, makes_floats_of_bits, wider
from ..rendering.progress import progress
from . import graphs, sides
from .divergence import first_divergence
from .programs import Executions
from .report import ComparedResult, Comparison, SideRow
from .search import first_index
from .sides import EAGER, JIT

_F64_WORK = 1 << 29  # elements; a loop that waits for a float may never end in another precision


def judge(runs: Executions, ulps: int | None) -> Comparison:
    entry = graphs.by_expansions(runs.written).entry
    relative = relative_tolerances(entry)
    exact = _in_f64(entry.root.operands, runs.arguments)
    others = largest_float(exact.values())
    results = []
    indices = []
    for at, (path, output, ours) in enumerate(zip(runs.paths, entry.root.operands, runs.ours)):
        theirs = {name: values[at] for name, values in runs.theirs.items()}
        indices.append(_disagreements(ours, theirs, exact.get(output), ulps, relative[output]))
        rows = [_row("minormajor", ours, ours, True, exact.get(output))]
        rows += [_row(name, x, ours, indices[-1][name] is None, exact.get(output)) for name, x in theirs.items()]
        nans = int(np.isnan(ours).sum()) if is_inexact(ours.dtype) else 0
        error = _error(ours, exact[output], others) if output in exact else None
        results.append(ComparedResult(path, shape_of(ours), tuple(rows), nans, error))
    wrong = {name: {at: x[name] for at, x in enumerate(indices) if x[name] is not None} for name in (JIT, EAGER)}
    with progress("looking for the first op that differs"):
        first = first_divergence(runs, ulps, wrong) if any(wrong.values()) else None
    kernels = (x.op for x in walk(entry) if not x.op.builtin and x.op.kernel and x.op.target != PYTHON_CALLBACK)
    return Comparison(tuple(results), first, ulps, tuple(dict.fromkeys(op.name for op in kernels)))


def _error(ours: np.ndarray, exact: np.ndarray, others: float) -> float:
    return relative_error(ours, exact, others if may_be_zero(ours, exact, others) else None)


def _in_f64(outputs: Sequence[Instruction], arguments: tuple[Any, ...]) -> dict[Instruction, np.ndarray]:
    """The same program in f64, for each result to which that means something."""
    members = backward_slice(outputs)
    tainted = set()
    for x in members:
        if not tainted.isdisjoint(x.operands) or not all(
            has_f64_meaning(y) or makes_floats_of_bits(y) for y in walk([x])
        ):
            tainted.add(x)
    if not (outputs := [x for x in outputs if x not in tainted]):
        return {}
    module = graphs.widened(graphs.up_to(outputs), F64)
    arguments = wider(arguments, F64)
    with contextlib.suppress(Exception):  # a user's kernel may fail on f64, in any way
        if all(trip_count(x) is not None for x in walk(module.entry) if x.op is ops.while_):
            return dict(zip(outputs, sides.ours(module)(*arguments)))
        with work_limit(_F64_WORK):
            return dict(zip(outputs, evaluate(module.entry, arguments)))
    return {}


def _disagreements(
    ours: np.ndarray, theirs: dict[str, np.ndarray], exact: np.ndarray | None, ulps: int | None, relative: float
) -> dict[str, tuple[int, ...] | None]:
    """For each of JAX's results, the first element that is too far from ours, or None.

    Where both we and eager JAX miss the f64 result, the program's own rounding decides, and the default allows that.
    """
    noise = 0.0
    undecided = False
    eager = theirs[EAGER]
    if ulps is None and exact is not None and eager.shape == ours.shape:
        if is_inexact(ours.dtype):
            noise = min(largest(np.where(masked(precise(exact)), 0, precise(x) - exact)) for x in (ours, eager))
        else:
            undecided = (widen(ours) != widen(exact)) & (widen(eager) != widen(exact))

    def first(other: np.ndarray) -> tuple[int, ...] | None:
        if shape_of(other) != shape_of(ours):
            return ()
        wrong = Tolerance(ulps, relative, noise).exceeded(ours, other) & np.logical_not(undecided)
        return first_index(wrong) if wrong.any() else None

    return {name: first(other) for name, other in theirs.items()}


def _row(name: str, x: np.ndarray, ours: np.ndarray, ok: bool, exact: np.ndarray | None) -> SideRow:
    if shape_of(x) != shape_of(ours):
        return SideRow(name, shape_of(x), False, ours.size)
    differing = 0 if x is ours else int(Tolerance(0).exceeded(ours, x).sum())
    return SideRow(name, shape_of(x), ok, differing, *(() if exact is None else ulp_errors(x, exact)))
