"""Tasks that run our own algorithms: which problems they take, with how many lanes, and how far unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.ops.reductions import LONGEST_RUN
from ...ir.types.layout import ceil_div
from ..llvm.unit import Unit
from ..loops.affine import Element
from ..loops.kernels import KernelBuilder, Subscript
from ..loops.nodes import Task
from . import factorizations, triangular
from .groups import MatrixGroup
from .members import LapackMember, serial_blas
from .problems import LapackProblem
from .routines import write_routine

_MOST_UNROLLED = 200  # of `LapackProblem.work`: LLVM then takes some ten milliseconds
_GROUP_WORK = 1 << 7  # what it costs to start on a group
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


def groups_task(unit: Unit, problem: LapackProblem) -> Task:
    b = KernelBuilder(unit.machine)
    lanes = lanes_for(problem, unit.vector_bytes)
    groups = ceil_div(problem.batch, lanes)
    with b.tiles({0: groups}) as numbers, b.side_by_side(lanes):
        first = numbers[0] * lanes
        count = b.least(problem.batch - first, lanes)
        b.unrolls = is_unrolled(problem)
        group = MatrixGroup(unit, b, problem, problem.member(first), count)
        _ALGORITHMS[problem.name].write(group)
        group.store_results()
        with b.only_if(group.sure[0].real.equals(0).any(), rarely=True):
            if lanes > 1:
                group.sure.flush()
            b.unrolls = False
            with serial_blas(unit, b), b.side_by_side(1):
                if lanes > 1:
                    _redo_lanes(unit, b, problem, first, count, group.sure.first)
                else:
                    _redo_alone(unit, b, problem, problem.member(first))
    return b.task(problem.name, groups * (problem.work + _GROUP_WORK))


def _redo_lanes(
    unit: Unit, b: KernelBuilder, problem: LapackProblem, first: Subscript, count: Subscript, sure: Element
) -> None:
    for lane in b.span(0, count):
        with b.only_if(b.load(sure.after(lane)).equals(0)):
            write_routine(LapackMember(unit, b, problem, problem.member(first + lane)))


def _redo_alone(unit: Unit, b: KernelBuilder, problem: LapackProblem, parts: Sequence[Element]) -> None:
    if not is_unrolled(problem):
        return write_routine(LapackMember(unit, b, problem, parts))
    # What has its address taken cannot stay in registers, so LAPACK gets copies.
    copies = [b.stack(part.dtype, part.size) for part in problem.parts]
    inputs = len(problem.operands)
    for part, own, spare in zip(problem.operands, parts, copies):
        b.copy(own, spare, part.size)
    write_routine(LapackMember(unit, b, problem, copies, on_stack=True))
    for part, own, spare in zip(problem.results, parts[inputs:], copies[inputs:]):
        b.copy(spare, own, part.size)
