"""The reference interpreter: walks a graph and calls each op's reference meaning. It ignores layouts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..support.context import setting
from ..support.errors import Error, blame
from ..types.tuples import leaves_of, nest
from ..values.memory import require_fits
from .graph import Computation, Instruction, walk
from .registry import apply

_STEP_COST = 2000  # the interpreter's own work on one instruction, in elements
_budget: ContextVar[list[int] | None] = ContextVar("budget", default=None)


class OverBudget(Exception):
    """An evaluation did more work than `work_limit` allows."""


def work_limit(elements: int) -> contextlib.AbstractContextManager[None]:
    return setting(_budget, [elements])


def run(instruction: Instruction, operands: Sequence[Any]) -> Any:
    """One instruction's value. The caller silences NumPy's warnings."""
    try:
        require_fits(instruction.shape.nbytes or 0, instruction.shape)
        return apply(instruction.op, operands, instruction.attrs)
    except Error as error:
        if not instruction.op.region_attrs:  # or else an instruction inside has placed it
            blame(error, instruction.location)
        raise


def evaluate(
    computation: Computation, arguments: Sequence[Any], step: Callable[[Instruction, list[Any]], Any] = run
) -> Any:
    """The root's value: an array or a nested tuple of them, which may be views of arguments and constants."""
    values = dict(zip(computation.parameters, arguments))
    pending = {instruction: len(instruction.uses) for instruction in computation}
    pending[computation.root] += 1
    budget = _budget.get()
    with np.errstate(all="ignore"):
        for instruction in pending:
            if instruction.op.name == "parameter":
                continue
            if budget is not None:
                budget[0] -= _STEP_COST + sum(leaf.size or 0 for leaf in instruction.shape.leaves())
                if budget[0] < 0:
                    raise OverBudget
            values[instruction] = step(instruction, [values[operand] for operand in instruction.operands])
            for operand in instruction.operands:
                pending[operand] -= 1
                if not pending[operand]:
                    del values[operand]
    return values[computation.root]


def evaluate_mapped(region: Computation, arguments: Sequence[Any]) -> list[np.ndarray]:
    """A region on scalars, applied at each position of arrays that broadcast together. One array for each result."""
    dims = np.broadcast_shapes(*(np.shape(argument) for argument in arguments))
    if _vectorizes(region):
        results = leaves_of(evaluate(region, arguments, _run_mapped))
        return [result if result.shape == dims else np.broadcast_to(result, dims) for result in results]
    results = [np.empty(dims, leaf.dtype) for leaf in region.root.shape.leaves()]
    spread = np.broadcast_arrays(*arguments)
    for index in np.ndindex(dims):
        for result, value in zip(results, leaves_of(evaluate(region, [x[(*index, ...)] for x in spread]))):
            result[index] = value
    return results


_RESHAPES = frozenset({"reshape", "broadcast", "bitcast", "copy", "transpose", "slice", "reverse"})
_CALLS = frozenset({"call", "fusion", "map"})
_STRUCTURE = frozenset({"parameter", "constant", "tuple", "get-tuple-element", "opt-barrier", "conditional", "while"})
_MAPPABLE = _RESHAPES | _CALLS | _STRUCTURE | {"bitcast-convert"}


def _vectorizes(region: Computation) -> bool:
    return all(
        (inner.op.elementwise or inner.op.name in _MAPPABLE) and all(leaf.size == 1 for leaf in inner.shape.leaves())
        for inner in walk(region)
    )


def _run_mapped(instruction: Instruction, operands: list[Any]) -> Any:
    name = instruction.op.name
    if name in _RESHAPES:
        return operands[0].view(instruction.shape.dtype)
    if name in _CALLS:
        return evaluate(instruction.regions[0], operands, _run_mapped)
    if name == "conditional":
        index, *inputs = operands
        branches = instruction.regions
        last = len(inputs) - 1
        index = ~index if index.dtype == bool else np.where((index < 0) | (index > last), last, index)
        result = nest(instruction.shape, (np.zeros((), leaf.dtype) for leaf in instruction.shape.leaves()))
        for number, (branch, x) in enumerate(zip(branches, inputs)):
            result = _run_where(index == number, branch, x, result)
        return result
    if name == "while":
        state = operands[0]
        while (running := evaluate(instruction.attrs["condition"], [state], _run_mapped)).any():
            state = _run_where(running, instruction.attrs["body"], state, state)
        return state
    value = apply(instruction.op, operands, instruction.attrs)
    return value.reshape(()) if name == "constant" else value


def _run_where(chosen: np.ndarray, region: Computation, argument: Any, otherwise: Any) -> Any:
    """A region's results at the chosen positions. It never sees the others, on which it might not finish."""
    if not chosen.any():
        return otherwise
    count = len(leaves_of(argument))
    chosen, *spread = np.broadcast_arrays(chosen, *leaves_of(argument), *leaves_of(otherwise))
    picked = nest(region.parameters[0].shape, (leaf[chosen] for leaf in spread[:count]))
    results = [leaf.copy() for leaf in spread[count:]]
    for result, value in zip(results, leaves_of(evaluate(region, [picked], _run_mapped))):
        result[chosen] = value
    return nest(region.root.shape, iter(results))
