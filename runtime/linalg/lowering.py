"""A LAPACK op as the tasks that run it."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core.graph import Instruction
from ...ir.plan.steps import Step
from ..llvm.abi import TASK
from ..llvm.writer import Function, Unit, Value
from ..loops.launcher import Launcher
from . import small
from .problems import Problem
from .routines import Routine, write_routine
from .symbols import serial_blas

_THREADED_FROM = 1 << 16  # work: some ten microseconds
_CALL_WORK = 1 << 11  # what it costs LAPACK to start on a matrix
_GROUP_WORK = 1 << 7


def is_tiny(x: Instruction) -> bool:
    problem = Problem.of(x)
    return problem.batch == 1 and small.is_unrolled(problem)


def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
    problem = Problem.of(step.instruction)
    unit = launcher.unit
    pointers = [*operands, *results]
    if not problem.batch:
        return
    if lanes := small.lanes_for(unit, problem):
        task = launcher.once(problem, lambda: small.write_task(unit, problem, lanes))
        work = task.groups * (problem.work + _GROUP_WORK)
        launcher.launch(task.name, pointers, task.groups, work >= _THREADED_FROM, task.scratch_bytes, work)
        return
    launcher.inlining = False
    routine = launcher.once(problem, lambda: _write_calls(unit, problem))
    work = problem.batch * (problem.work + _CALL_WORK)
    if problem.batch == 1:  # then only one thread needs work arrays
        launcher.launch(routine.name, [*pointers, launcher.shared_scratch(routine.scratch_bytes)], 1, False, 0, work)
    else:
        launcher.launch(routine.name, pointers, problem.batch, work >= _THREADED_FROM, routine.scratch_bytes, work)


def _write_calls(unit: Unit, problem: Problem) -> Routine:
    """A task that calls LAPACK for each member of the batch."""
    routine = write_routine(unit, problem)
    f = Function(unit, problem.name, TASK)
    arguments, start, stop, scratch = f.parameters
    pointers = problem.pointers(arguments)
    if problem.batch == 1:
        scratch = f.load(arguments.offset(len(pointers), "ptr"), "ptr")
    with serial_blas(f), f.loop(start, stop, name="member") as member:
        f.call(routine.name, "void", *problem.member(pointers, member.index), scratch)
    f.do("ret void")
    return Routine(f.name, routine.scratch_bytes)
