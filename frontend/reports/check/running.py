"""Running a program on the interpreter, with a look at every op and a limit on the work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import CALLS, Computation, Instruction
from ....ir.core.interpreter import evaluate, run
from ....ir.ops.control import branch_number
from ....ir.program.program import Program
from ....ir.types.tuples import leaves_of
from ....passes.cleanup.trip_counts import trip_count

CallArguments = tuple[Any, ...]  # an array, or a nested tuple of them, for each parameter
InstructionKernel = Callable[[Instruction, Sequence[Any]], Any]

_OP_COST = 2000  # in elements, as `work_limit` counts it
_UNCOUNTED_TRIPS = 100


def results_of(program: Program, arguments: CallArguments, kernel: InstructionKernel = run) -> list[np.ndarray]:
    """`kernel` computes each op on arrays, in loops, branches, calls and fusions too."""
    return leaves_of(evaluate(program.entry, arguments, functools.partial(_step, kernel)))


def _step(kernel: InstructionKernel, x: Instruction, operands: Sequence[Any]) -> Any:
    if not x.has(CALLS):
        return kernel(x, operands)
    inner = functools.partial(_step, kernel)
    if x.op is ops.conditional:
        number = branch_number(operands[0], len(x.regions))
        return evaluate(x.regions[number], [operands[number + 1]], inner)
    if x.op is not ops.while_:
        return evaluate(x.regions[0], operands, inner)
    condition, body = x.regions
    (state,) = operands
    while evaluate(condition, [state], inner):
        state = evaluate(body, [state], inner)
    return state


def values_in(computation: Computation, arguments: CallArguments) -> dict[Instruction, Any]:
    values = dict(zip(computation.parameters, arguments))
    evaluate(computation, arguments, lambda x, operands: values.setdefault(x, run(x, operands)))
    return values


def work_of_op(x: Instruction) -> int:
    return _OP_COST + sum(leaf.size or 0 for leaf in x.shape.leaves())


def expected_work(computation: Computation) -> int:
    """About what `work_limit` counts in one run."""
    work = 0
    for x in computation:
        trips = trip_count(x) if x.op is ops.while_ else 1
        work += work_of_op(x) + sum(map(expected_work, x.regions)) * (_UNCOUNTED_TRIPS if trips is None else trips)
    return work
