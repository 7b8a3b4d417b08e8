"""The lowering table for LAPACK ops: which tasks run each one.

Our own algorithms serve the usual case. Where one meets a NaN or an infinity, LAPACK computes the result again, so that
they spread exactly as they do on the other back ends.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.core.graph import Instruction
from ...ir.plan.steps import Step
from ..codegen.launcher import Launcher
from ..llvm.abi import TASK
from ..llvm.writer import Function, Unit, Value
from ..products.searches import any_not_finite
from . import blocked, small, triangular
from .problems import LapackProblem, ProblemTask
from .routines import write_routine
from .symbols import serial_blas

_THREADED_FROM = 1 << 16  # work: some ten microseconds
_CALL_WORK = 1 << 11  # what it costs LAPACK to start on a matrix
_GROUP_WORK = 1 << 7
_BLAS_THREADS_ABOVE = 48 * 48  # elements. OpenBLAS's threads change no bit of a smaller matrix's decomposition.


class Strategy(NamedTuple):
    name: str
    applies: Callable[[LapackProblem, int], bool]  # given the bytes of a vector
    emit: Callable[[Launcher, LapackProblem, Sequence[Value]], None]  # given the operands and then the results
    needs_finite: bool = False  # a result that is not finite is computed again by LAPACK


def strategy_for(problem: LapackProblem, vector_bytes: int) -> Strategy:
    return next(strategy for strategy in _STRATEGIES if strategy.applies(problem, vector_bytes))


def is_tiny(x: Instruction) -> bool:
    problem = LapackProblem.of(x)
    return problem.batch == 1 and small.is_unrolled(problem)


def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
    problem = LapackProblem.of(step.instruction)
    pointers = [*operands, *results]
    strategy = strategy_for(problem, launcher.unit.vector_bytes)
    launcher.inlining &= strategy.emit is _emit_small
    strategy.emit(launcher, problem, pointers)
    if strategy.needs_finite:
        count = problem.batch * problem.results[0].nbytes // problem.real.itemsize
        with launcher.f.when(any_not_finite(results[0], problem.real, count), rarely=True):
            _launch_calls(launcher, problem, pointers, blas_threads=problem.batch == 1)


def _launch(launcher: Launcher, task: ProblemTask, pointers: Sequence[Value], work: int) -> None:
    launcher.launch(task.name, pointers, task.indices, work >= _THREADED_FROM, task.scratch_bytes, work)


def _emit_small(launcher: Launcher, problem: LapackProblem, pointers: Sequence[Value]) -> None:
    task = launcher.once((problem, small), lambda: small.write_task(launcher.unit, problem))
    _launch(launcher, task, pointers, task.indices * (problem.work + _GROUP_WORK))


def _emit_panels(launcher: Launcher, problem: LapackProblem, pointers: Sequence[Value]) -> None:
    task = launcher.once((problem, triangular), lambda: triangular.write_panels(launcher.unit, problem))
    _launch(launcher, task, pointers, problem.batch * problem.work // 2)


def _needs_blas_threads(problem: LapackProblem) -> bool:
    """An iteration turns a last bit into another sign or order, so its sums must be the very ones of `jax.jit`."""
    if not problem.is_iterative or problem.operands[0].size <= _BLAS_THREADS_ABOVE:
        return False
    return problem.finds_vectors or problem.name in ("geev", "gees")


def _emit_calls(launcher: Launcher, problem: LapackProblem, pointers: Sequence[Value]) -> None:
    _launch_calls(launcher, problem, pointers, _needs_blas_threads(problem))


def _launch_calls(launcher: Launcher, problem: LapackProblem, pointers: Sequence[Value], blas_threads: bool) -> None:
    """The members of the batch share our threads, unless each is to have BLAS's own."""
    is_serial = blas_threads or problem.batch == 1
    task = launcher.once(problem, lambda: _write_calls(launcher.unit, problem, is_serial, blas_threads))
    work = problem.batch * (problem.work + _CALL_WORK)
    if is_serial:  # then only one thread needs work arrays
        pointers = [*pointers, launcher.shared_scratch(task.scratch_bytes)]
        launcher.launch(task.name, pointers, task.indices, parallel=False, work=work)
    else:
        _launch(launcher, task, pointers, work)


def _write_calls(unit: Unit, problem: LapackProblem, is_serial: bool, blas_threads: bool) -> ProblemTask:
    """A task that calls LAPACK for each member of the batch."""
    routine = write_routine(unit, problem)
    f = Function(unit, problem.name, TASK)
    arguments, start, stop, scratch = f.parameters
    pointers = problem.pointers(arguments)
    if is_serial:
        scratch = f.load(arguments.offset(len(pointers), "ptr"), "ptr")
    guard = contextlib.nullcontext() if blas_threads else serial_blas(f)
    with guard, f.loop(start, stop, name="member") as member:
        f.call(routine.name, "void", *problem.member(pointers, member.index), scratch)
    f.do("ret void")
    return ProblemTask(f.name, problem.batch, routine.scratch_bytes)


_STRATEGIES = (  # the first that applies is taken
    Strategy("small", small.applies, _emit_small),  # it has LAPACK redo single members of the batch
    Strategy("panels", lambda problem, _: triangular.suits_panels(problem), _emit_panels, needs_finite=True),
    Strategy("blocked", lambda problem, _: blocked.applies(problem), blocked.emit, needs_finite=True),
    Strategy("lapack", lambda *_: True, _emit_calls),
)
