"""From results that differ to the op that is to blame."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from ....ir.core.graph import walk
from ....ir.support.errors import traced_location
from ....ir.types.convert import widen
from ....ir.types.shape import shape_of
from ...graphs.arrays.dispatch import traced_or_at_once
from ..accuracy.measure import Tolerance, relative_tolerance
from . import causes, graphs, sides
from .programs import Executions
from .report import Divergence
from .search import Bisection, Discrepancy, first_index, values_at
from .sides import EAGER, JIT

Wrong = dict[int, tuple[int, ...]]  # the numbers of the results that differ, each with an element that does


def first_divergence(runs: Executions, ulps: int | None, wrong: dict[str, Wrong]) -> Divergence:
    """The user's rules and kernels are suspected first: testing them needs no XLA."""
    written = runs.written
    history = runs.history
    arguments = runs.arguments
    our_side = functools.partial(sides.ours, backend=runs.backend)
    outputs = written.entry.root.operands
    if causes.rules_in(history) or any(map(graphs.has_two_meanings, walk(written.entry))):
        search = Bisection(functools.partial(our_side, history=history), sides.as_specified, ulps)
        if found := search.first(outputs, [outputs[at] for places in wrong.values() for at in places], arguments):
            against = "as written" if causes.rules_in(history) else "expansion"
            return _described(found, against, causes.in_users_code(found, history, our_side))
    name, side = (JIT, sides.jitted) if wrong[JIT] else (EAGER, runs.op_by_op)
    found = Bisection(our_side, side, ulps).first(outputs, [outputs[at] for at in wrong[name]], arguments)
    if runs.watch_calls and not (found and _reproduces(runs, name, side)) and (call := _first_call(runs, ulps)):
        lines = list(dict.fromkeys(x.location[:2] for x in walk(written.entry)))
        if not found or found.instruction.location[:2] not in lines[: lines.index(call.location[:2])]:
            return call
    return _described(found, name, causes.in_xla(found)) if found else _at_result(runs, name, wrong[name])


def _reproduces(runs: Executions, name: str, side: sides.Evaluator) -> bool:
    """Whether XLA gives for our graph what JAX gave. It may not, since JAX spells a few functions with other ops."""
    pairs = zip(side(runs.written)(*runs.arguments), runs.theirs[name])
    return all(shape_of(x) == shape_of(y) and not Tolerance(0).exceeded(x, y).any() for x, y in pairs)


def _first_call(runs: Executions, ulps: int | None) -> Divergence | None:
    """The first call of `mnp` or `lax` that gives eager JAX another value than us, on the same arguments."""
    found: list[Divergence] = []
    lines = {x.location[:2] for x in walk(runs.written.entry)}

    def check(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], theirs: Any) -> None:
        given = jax.tree.leaves((args, kwargs, theirs))
        location = traced_location()
        if found or location[:2] not in lines or any(isinstance(x, jax.core.Tracer) for x in given):
            return
        if not isinstance(theirs, jax.Array) or any(callable(x) and not isinstance(x, type) for x in given):
            return
        args, kwargs, theirs = *jax.tree.map(_on_host, (args, kwargs)), np.asarray(theirs)
        ours = np.asarray(contextvars.Context().run(traced_or_at_once, function, *args, **kwargs))
        if shape_of(ours) != shape_of(theirs):
            return
        if (wrong := Tolerance(ulps, relative_tolerance(ours.dtype)).exceeded(ours, theirs)).any():
            name = function.__name__
            index = first_index(wrong)
            arrays = [np.asarray(x) for x in jax.tree.leaves(args) if isinstance(x, np.ndarray | float)]
            operands = tuple(_shown(x[index] if x.shape == ours.shape else x) for x in arrays)
            cause = f"JAX's own {name}", "it gives this value for the call alone, on the same arguments"
            values = _shown(ours[index]), _shown(theirs[index])
            found.append(Divergence(name, shape_of(ours), location, (), index, operands, *values, EAGER, *cause))

    assert runs.watch_calls is not None
    runs.watch_calls(check)
    return found[0] if found else None


def _on_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    return leaf.item() if leaf.weak_type and not leaf.ndim else np.asarray(leaf)


def _at_result(runs: Executions, name: str, wrong: Wrong) -> Divergence:
    """The last resort: the op that gives the first result that differs."""
    at, index = next(iter(wrong.items()))
    x = runs.written.entry.root.operands[at]
    ours = runs.ours[at]
    theirs = runs.theirs[name][at]
    comparable = shape_of(ours) == shape_of(theirs)
    values = (_shown(ours[index]), _shown(theirs[index])) if comparable else (shape_of(ours), shape_of(theirs))
    operands = _operands_at(values_at(x.operands, runs.arguments), index, x.op.elementwise and comparable)
    evidence = "no piece of our graph repeats the difference, so it may start earlier"
    return Divergence(x.op.name, shape_of(ours), x.location, (), index, operands, *values, name, None, evidence)


def _described(found: Discrepancy, against: str, explanations: Iterator[causes.Explanation]) -> Divergence:
    x = found.instruction
    index = found.index
    cause = next(explanations, (None, "no experiment accounts for the difference"))
    operands = _operands_at(found.operands_of(x), index, x.op.elementwise)
    values = _shown(found.ours[index]), _shown(found.theirs[index])
    return Divergence(
        x.op.name, shape_of(found.ours), x.location, found.within, index, operands, *values, against, *cause
    )


def _operands_at(operands: Sequence[Any], index: tuple[int, ...], elementwise: bool) -> tuple[Any, ...]:
    return tuple(_shown(value[index] if elementwise and value.ndim else value) for value in operands)


def _shown(value: Any) -> Any:
    """A NumPy scalar, in a type that prints all of its digits; or else a shape."""
    return shape_of(value) if isinstance(value, tuple) or value.ndim else widen(value)[()]
