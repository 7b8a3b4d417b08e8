"""The lowering table for LAPACK ops: which tasks run each one.

Our own algorithms serve the usual case. Where one meets a NaN or an infinity, LAPACK computes the result again, so that
they spread exactly as they do on the other back ends.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from ...ir.core.graph import Instruction
from ...ir.plan.steps import Step
from ..codegen.launcher import Launcher, Pointers
from ..llvm.unit import Unit
from ..loops.affine import Memory
from ..loops.kernels import KernelBuilder
from ..loops.nodes import Task
from . import blocked, small, tall, triangular
from .members import LapackMember, serial_blas
from .problems import LapackProblem
from .routines import write_routine

_THREADED_FROM = 1 << 16  # work: some ten microseconds
_CALL_WORK = 1 << 11  # what it costs LAPACK to start on a matrix
_BLAS_THREADS_ABOVE = 48 * 48  # elements. OpenBLAS's threads change no bit of a smaller matrix's decomposition.
_BLAS_THREADS_PAY = 1 << 28  # work of some milliseconds, beside which their spinning afterwards costs little


class Strategy(NamedTuple):
    name: str
    applies: Callable[[LapackProblem, int], bool]  # given the bytes of a vector
    emit: Callable[[Launcher, LapackProblem, Pointers], None]  # given the operands and then the results
    needs_finite: bool = False  # a result that is not finite is computed again by LAPACK


def strategy_for(problem: LapackProblem, vector_bytes: int) -> Strategy:
    return next(strategy for strategy in _STRATEGIES if strategy.applies(problem, vector_bytes))


def is_tiny(x: Instruction) -> bool:
    problem = LapackProblem.of(x)
    return problem.batch == 1 and small.is_unrolled(problem)


def emit(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    problem = LapackProblem.of(step.instruction)
    pointers = [*operands, *results]
    strategy = strategy_for(problem, launcher.unit.vector_bytes)
    launcher.inlining &= strategy.emit is _emit_small
    strategy.emit(launcher, problem, pointers)
    if strategy.needs_finite:
        _launch_calls(launcher, problem, pointers, blas_threads=problem.batch == 1, only_mends=True)


def _launch(launcher: Launcher, task: Task, pointers: Pointers) -> None:
    launcher.launch(task.name, pointers, task.tiles, task.work >= _THREADED_FROM, task.scratch_bytes, task.work)


def _emit_task(
    build: Callable[[Unit, LapackProblem], Task], launcher: Launcher, problem: LapackProblem, pointers: Pointers
) -> None:
    _launch(launcher, launcher.once((problem, build), lambda: launcher.define(build(launcher.unit, problem))), pointers)


def needs_blas_threads(problem: LapackProblem) -> bool:
    """One large matrix has no other way to use every core.

    And an iteration turns a last bit into another sign or order, so its sums must be the very ones of `jax.jit`.
    """
    if problem.batch == 1 and problem.work >= _BLAS_THREADS_PAY:
        return True
    if not problem.is_iterative or problem.operands[0].size <= _BLAS_THREADS_ABOVE:
        return False
    return problem.finds_vectors or problem.name in ("geev", "gees")


def _emit_calls(launcher: Launcher, problem: LapackProblem, pointers: Pointers) -> None:
    _launch_calls(launcher, problem, pointers, needs_blas_threads(problem))


def _launch_calls(
    launcher: Launcher, problem: LapackProblem, pointers: Pointers, blas_threads: bool, only_mends: bool = False
) -> None:
    """The members of the batch share our threads, unless each is to have BLAS's own."""
    is_serial = blas_threads or problem.batch == 1  # then only one thread needs work arrays

    def define() -> Task:
        b = KernelBuilder(launcher.unit.machine, Memory("shared", len(pointers)) if is_serial else None)
        guard = contextlib.nullcontext() if blas_threads else serial_blas(launcher.unit, b)
        (_mend_members if only_mends else _call_for_members)(launcher.unit, b, problem, guard)
        each = problem.results[0].size if only_mends else problem.work + _CALL_WORK
        return launcher.define(b.task(problem.name, problem.batch * each))

    task = launcher.once(problem, define)
    if is_serial:
        shared = launcher.shared_scratch(task.scratch_bytes)
        launcher.launch(task.name, [*pointers, shared], task.tiles, parallel=False, work=task.work)
    else:
        _launch(launcher, task, pointers)


def _call_for_members(
    unit: Unit, b: KernelBuilder, problem: LapackProblem, guard: AbstractContextManager[None]
) -> None:
    with guard, b.tiles({0: problem.batch}) as numbers:
        write_routine(LapackMember(unit, b, problem, problem.member(numbers[0])))


def _mend_members(unit: Unit, b: KernelBuilder, problem: LapackProblem, guard: AbstractContextManager[None]) -> None:
    """Those whose first result is not finite."""
    with b.tiles({0: problem.batch}) as numbers:
        member = LapackMember(unit, b, problem, problem.member(numbers[0]))
        with b.only_if(~b.is_finite(member.results[0], problem.results[0].size), rarely=True), guard:
            write_routine(member)


_emit_small = functools.partial(_emit_task, small.groups_task)
_emit_panels = functools.partial(_emit_task, triangular.panels_task)
_STRATEGIES = (  # the first that applies is taken
    Strategy("small", small.applies, _emit_small),  # it has LAPACK redo single members of the batch
    Strategy("panels", lambda problem, _: triangular.suits_panels(problem), _emit_panels, needs_finite=True),
    Strategy("tall", lambda problem, _: tall.applies(problem), tall.emit, needs_finite=True),
    Strategy("blocked", lambda problem, _: blocked.applies(problem), blocked.emit, needs_finite=True),
    Strategy("lapack", lambda *_: True, _emit_calls),
)
