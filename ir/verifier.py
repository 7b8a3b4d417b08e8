"""The verifier recomputes what a graph stores, and reports every place where the two differ."""

from __future__ import annotations

from collections.abc import Iterator

from . import ops
from .core.graph import Computation, Instruction
from .plan.check import Problem, plan_problems
from .program.program import Program
from .support.errors import BadValue, Error
from .syntax.printer import Printer

_SHOWN = 20  # instructions
_WIDTH = 200  # characters of each


class InvalidModule(BadValue):
    """A graph that breaks the rules of the IR."""


def verify(program: Program, blame: str = "") -> None:
    """Raise unless the graph is sound, and its plan too. `blame` names the pass that ran last."""
    problems: dict[Instruction, list[str]] = {}
    owners: set[Computation] = set()
    for computation in program.entry.nested():
        shared = [(computation.root, "its computation has two callers")] if computation in owners else []
        owners.add(computation)
        for instruction, why in (*shared, *_structure(computation), *_shapes(computation)):
            problems.setdefault(instruction, []).append(why)
    for instruction, why in plan_problems(program.plan) if program.plan and not problems else ():
        problems.setdefault(instruction, []).append(why)
    if problems:
        heading = f"the pass {blame!r} broke the graph:" if blame else "the module is invalid:"
        raise InvalidModule("\n".join([heading, *_excerpts(program, problems)]), next(iter(problems)).location)


def _excerpts(program: Program, problems: dict[Instruction, list[str]]) -> Iterator[str]:
    """Each instruction at fault, with its complaints beneath it."""
    printer = Printer(program.entry)
    for instruction, complaints in list(problems.items())[:_SHOWN]:
        try:
            line = printer.line(instruction)
        except (LookupError, TypeError, ValueError):  # it is too broken to be spelled out
            line = f"{instruction.shape} {instruction.op.name}"
        yield f"  {line if len(line) <= _WIDTH else line[:_WIDTH] + '...'}  // from {instruction.location}"
        yield from (f"  ^ {why}" for why in complaints)
    if len(problems) > _SHOWN:
        yield f"  and {len(problems) - _SHOWN} more"


def _structure(computation: Computation) -> Iterator[Problem]:
    uses: dict[Instruction, set[tuple[Instruction, int]]] = {}
    for instruction in computation:
        for slot, operand in enumerate(instruction.operands):
            if operand in uses:
                uses[operand].add((instruction, slot))
            else:
                yield instruction, f"operand {slot} is not defined before it"
        uses[instruction] = set()
    for instruction, found in uses.items():
        if found != instruction.uses.keys():
            yield instruction, "its use list is out of date"
    if computation.root not in uses:
        yield computation.root, "the root is not in its computation"
    numbered = {x: x.attrs["number"] for x in uses if x.op is ops.parameter}
    if numbered != {parameter: number for number, parameter in enumerate(computation.parameters)}:
        yield computation.root, "the parameters are not numbered from 0"


def _shapes(computation: Computation) -> Iterator[Problem]:
    for instruction in computation:
        if instruction.op is ops.parameter:
            continue
        try:
            _, shape = instruction.op.infer(tuple(x.shape for x in instruction.operands), instruction.attrs)
        except Error as error:
            yield instruction, error.cause
        else:
            if not shape.is_compatible_with(instruction.shape):
                yield instruction, f"its operands give {shape}"
