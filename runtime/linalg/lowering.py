"""A LAPACK op as the tasks that run it."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core.graph import Instruction
from ...ir.plan.steps import Step
from ..llvm.abi import TASK
from ..llvm.writer import Function, Unit, Value
from ..loops.launcher import Launcher
from . import blocked, small, triangular
from .problems import Problem, Task
from .routines import write_routine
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

    def launch(task: Task, work: int) -> None:
        launcher.launch(task.name, pointers, task.indices, work >= _THREADED_FROM, task.scratch_bytes, work)

    if method := small.method_for(unit, problem):
        task = launcher.once(problem, lambda: small.write_task(unit, problem, method))
        return launch(task, task.indices * (problem.work + _GROUP_WORK))
    launcher.inlining = False
    if triangular.suits_panels(problem):
        task = launcher.once(problem, lambda: triangular.write_panels(unit, problem))
        return launch(task, problem.batch * problem.work // 2)
    if blocked.applies(problem):
        return blocked.emit(launcher, problem, pointers)
    task = launcher.once(problem, lambda: _write_calls(unit, problem))
    if problem.batch == 1:  # then only one thread needs work arrays
        pointers.append(launcher.shared_scratch(task.scratch_bytes))
        task = task._replace(scratch_bytes=0)
    launch(task, problem.batch * (problem.work + _CALL_WORK))


def _write_calls(unit: Unit, problem: Problem) -> Task:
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
    return Task(f.name, problem.batch, routine.scratch_bytes)
