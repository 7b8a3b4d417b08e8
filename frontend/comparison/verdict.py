"""Judging a program's results, and tracing a difference to its op."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.convert import widen
from ...ir.dtypes import F64
from ...ir.graph import Instruction, cone, walk
from ...ir.interpreter import evaluate, work_limit
from ...ir.shape import shape_of
from ...passes.trip_counts import trip_count
from . import causes, graphs, sides
from .closeness import Tolerance, is_inexact, largest, precise, relative_tolerances, ulp_errors
from .programs import Program
from .report import Divergence, Report, Result, Row
from .search import Finding, Search, first_index, values_at
from .sides import EAGER, JIT

_F64_WORK = 1 << 29  # elements; a loop that waits for a float may never end in another precision


def judge(program: Program, ulps: int | None) -> Report:
    entry = graphs.by_expansions(program.written)._entry
    relative, exact = relative_tolerances(entry), _in_f64(entry.root.operands, program.arguments)
    results, masks = [], []
    for at, (path, output, ours) in enumerate(zip(program.paths, entry.root.operands, program.ours)):
        theirs = {name: values[at] for name, values in program.theirs.items()}
        masks.append(_disagreements(ours, theirs, exact.get(output), ulps, relative[output]))
        rows = [_row("minormajor", ours, ours, True, exact.get(output))]
        rows += [_row(name, x, ours, masks[-1][name] is None, exact.get(output)) for name, x in theirs.items()]
        results.append(Result(path, shape_of(ours), tuple(rows)))
    wrong = {name: {at: m[name] for at, m in enumerate(masks) if m[name] is not None} for name in (JIT, EAGER)}
    return Report(tuple(results), _first_divergence(program, ulps, wrong) if any(wrong.values()) else None, ulps)


def _in_f64(outputs: Sequence[Instruction], arguments: tuple[Any, ...]) -> dict[Instruction, np.ndarray]:
    """The same program in f64, for each result to which that means something."""
    members, tainted = cone(outputs), set()
    for x in members:
        if not tainted.isdisjoint(x.operands) or not all(map(graphs.has_f64_meaning, walk([x]))):
            tainted.add(x)
    if not (outputs := [x for x in outputs if x not in tainted]):
        return {}
    module, arguments = graphs.widened(graphs.up_to(outputs), F64), graphs.wider(arguments, F64)
    with contextlib.suppress(Exception):  # a user's kernel may fail on f64, in any way
        if all(trip_count(x) is not None for x in walk(module._entry) if x.op is ops.while_):
            return dict(zip(outputs, sides.on_numpy(module)(*arguments)))
        with work_limit(_F64_WORK):
            return dict(zip(outputs, evaluate(module._entry, arguments)))
    return {}


def _disagreements(
    ours: np.ndarray, theirs: dict[str, np.ndarray], exact: np.ndarray | None, ulps: int | None, relative: float
) -> dict[str, tuple[int, ...] | None]:
    """For each of JAX's results, the first element that is too far from ours, or None.

    Where both we and eager JAX miss the f64 result, the program's own rounding decides, and the default allows that.
    """
    noise, undecided, eager = 0.0, False, theirs[EAGER]
    if ulps is None and exact is not None and eager.shape == ours.shape:
        if is_inexact(ours.dtype):
            noise = min(largest(precise(x) - exact) for x in (ours, eager))
        else:
            undecided = (widen(ours) != widen(exact)) & (widen(eager) != widen(exact))

    def first(other: np.ndarray) -> tuple[int, ...] | None:
        if shape_of(other) != shape_of(ours):
            return ()
        wrong = Tolerance(ulps, relative, noise).exceeded(ours, other) & np.logical_not(undecided)
        return first_index(wrong) if wrong.any() else None

    return {name: first(other) for name, other in theirs.items()}


def _row(name: str, x: np.ndarray, ours: np.ndarray, ok: bool, exact: np.ndarray | None) -> Row:
    if shape_of(x) != shape_of(ours):
        return Row(name, shape_of(x), False, ours.size)
    differing = 0 if x is ours else int(Tolerance(0).exceeded(ours, x).sum())
    return Row(name, shape_of(x), ok, differing, *(() if exact is None else ulp_errors(x, exact)))


def _first_divergence(program: Program, ulps: int | None, wrong: dict[str, dict[int, Any]]) -> Divergence:
    """The user's rules and kernels are suspected first: testing them needs no XLA."""
    written, history, arguments = program.written, program.history, program.arguments
    outputs, ours = written._entry.root.operands, functools.partial(sides.on_numpy, history=history)
    if causes.rules_in(history) or any(map(graphs.has_two_meanings, walk(written._entry))):
        suspects = [outputs[at] for places in wrong.values() for at in places]
        if found := Search(ours, sides.as_specified, ulps).first(outputs, suspects, arguments):
            against = "as written" if history else "expansion"
            return _described(found, against, causes.in_users_code(found, history))
    for name, side in ((JIT, sides.jitted), (EAGER, program.op_by_op)):
        suspects = [outputs[at] for at in wrong[name]]
        if suspects and (found := Search(sides.on_numpy, side, ulps).first(outputs, suspects, arguments)):
            return _described(found, name, causes.in_xla(found))
    name, at, index = next((name, *entry) for name in wrong for entry in wrong[name].items())
    x, y, output = program.ours[at], program.theirs[name][at], outputs[at]
    values = (x, y) if shape_of(x) != shape_of(y) else (x[index], y[index])
    operands = _operands_at(output, values_at(output.operands, arguments), index)
    evidence = "XLA gives our value for our graph, so the difference lies in the ops that this result is made of"
    return Divergence(
        output.op.name, shape_of(x), output.location, (), index, operands, *map(_shown, values), name, None, evidence
    )


def _described(found: Finding, against: str, explanations: Iterator[causes.Cause]) -> Divergence:
    x, index = found.instruction, found.index
    cause, evidence = next(explanations, (None, "no experiment accounts for the difference"))
    operands = _operands_at(x, found.operands_of(x), index)
    values = _shown(found.ours[index]), _shown(found.theirs[index])
    return Divergence(
        x.op.name, shape_of(found.ours), x.location, found.within, index, operands, *values, against, cause, evidence
    )


def _operands_at(x: Instruction, operands: Sequence[Any], index: tuple[int, ...]) -> tuple[Any, ...]:
    aligned = x.op.elementwise and len(index) == x.shape.rank
    return tuple(_shown(value[index] if aligned and value.ndim else value) for value in operands)


def _shown(value: Any) -> Any:
    """A NumPy scalar, in a type that prints all of its digits; or else a shape."""
    return shape_of(value) if isinstance(value, tuple) or value.ndim else widen(value)[()]
