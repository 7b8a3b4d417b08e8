"""Tasks that run our own algorithms: which problems they take, with how many lanes, and how far unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.ops.reductions import LONGEST_RUN
from ...ir.types.layout import ceil_div
from ...ir.values.memory import aligned_size
from ..llvm.abi import TASK
from ..llvm.primitives import copy
from ..llvm.writer import Function, Unit, Value
from . import factorizations, triangular
from .groups import MatrixGroup
from .matrices import Loops
from .problems import LapackProblem, ProblemTask
from .routines import write_routine
from .symbols import serial_blas

_MOST_UNROLLED = 200  # of `LapackProblem.work`: LLVM then takes some ten milliseconds
_LEAST_LANES = 4  # so that 32-bit pivots fill a vector too
_MEASURED_LANES = 8
_LEAST_GROUP = 3  # matrices, for which vectors beat one at a time
_MOST_PACKED = 1 << 19  # bytes of a group, which must stay in the second-level cache


class _Algorithm(NamedTuple):
    write: Callable[[MatrixGroup], None]
    # The `LapackProblem.work` up to which it beats one call for each member, as measured with AVX2.
    alone: int
    in_groups: int


_ALGORITHMS = {
    "getrf": _Algorithm(factorizations.lu, 20**3, 44**3),
    "potrf": _Algorithm(factorizations.cholesky, 24**3, 32**3),
    "trsm": _Algorithm(triangular.solve, _MOST_UNROLLED, 12**3),
    "geqrf": _Algorithm(factorizations.qr, 24**3, 64**3),
    "orgqr": _Algorithm(factorizations.householder_product, 20**3, 56**3),
    "gtsv": _Algorithm(factorizations.tridiagonal_solve, 128, 1 << 22),
}


def applies(problem: LapackProblem, vector_bytes: int) -> bool:
    return lanes_for(problem, vector_bytes) > 0


def lanes_for(problem: LapackProblem, vector_bytes: int) -> int:
    """How many members of the batch to take at a time; 0 if none of these algorithms beats LAPACK on it."""
    algorithm = _ALGORITHMS.get(problem.name)
    if algorithm is None or not all(part.size for part in problem.parts):
        return 0
    if problem.name != "gtsv" and max(problem.sizes) > LONGEST_RUN:  # our sums are running totals, and would drift
        return 0
    lanes = max(vector_bytes // problem.real.itemsize, _LEAST_LANES)
    filled = min(problem.batch, lanes) / lanes
    limit = algorithm.in_groups * min(lanes / _MEASURED_LANES, 1) * filled**3
    fits = lanes * sum(part.nbytes for part in problem.operands) <= _MOST_PACKED
    if problem.batch >= _LEAST_GROUP and problem.work <= limit and fits:
        return lanes
    return 1 if problem.work <= algorithm.alone else 0


def is_unrolled(problem: LapackProblem) -> bool:
    return problem.work <= _MOST_UNROLLED


def write_task(unit: Unit, problem: LapackProblem) -> ProblemTask:
    lanes = lanes_for(problem, unit.vector_bytes)
    f = Function(unit, problem.name, TASK)
    arguments, start, stop, scratch = f.parameters
    pointers = problem.pointers(arguments)
    groups = ceil_div(problem.batch, lanes)
    loops = Loops(f, is_unrolled(problem))
    scratch_bytes = 0
    for index in Loops(f).span(start, stop) if groups > 1 else [0]:
        first = problem.member(pointers, index * lanes)
        count = f.value("i64", loops.least(problem.batch - index * lanes, lanes))
        group = MatrixGroup(problem, loops, lanes, first, count, scratch)
        _ALGORITHMS[problem.name].write(group)
        scratch_bytes = group.scratch_bytes
        if (unsure := group.finish()) is not None:
            with f.when(unsure.any(), rarely=True):
                scratch_bytes += _redo(problem, first, unsure, count, scratch.offset(scratch_bytes))
    f.do("ret void")
    return ProblemTask(f.name, groups, scratch_bytes)


def _redo(problem: LapackProblem, first: Sequence[Value], unsure: Value, count: Value, scratch: Value) -> int:
    """By LAPACK. Gives the bytes of scratch that this takes."""
    f = scratch.function
    routine = write_routine(f.unit, problem)
    with serial_blas(f):
        if unsure.lanes > 1:
            for lane in Loops(f).span(0, count):
                with f.when(f.emit("i1", 1, f"extractelement {unsure}, {lane}")):
                    f.call(routine.name, "void", *problem.member(first, lane), scratch)
            return routine.scratch_bytes
        if not is_unrolled(problem):
            f.call(routine.name, "void", *first, scratch)
            return routine.scratch_bytes
        # What has its address taken cannot stay in registers, so LAPACK gets copies.
        copies = [f.alloca(aligned_size(part.nbytes)) for part in problem.parts]
        inputs = len(problem.operands)
        for part, own, spare in zip(problem.operands, first, copies):
            copy(own, spare, part.nbytes)
        f.call(routine.name, "void", *copies, f.alloca(routine.scratch_bytes))
        for part, own, spare in zip(problem.results, first[inputs:], copies[inputs:]):
            copy(spare, own, part.nbytes)
        return 0
