"""The verifier recomputes what a graph stores, and reports every place where the two differ."""

from __future__ import annotations

from collections.abc import Iterator

from .errors import BadValue, Error
from .graph import Computation, Instruction
from .module import Module

Problem = tuple[Instruction, str]


class InvalidModule(BadValue):
    pass


def verify(module: Module, blame: str = "") -> None:
    problems = []
    owners: set[Computation] = set()
    for computation in module._entry.nested():
        if computation in owners:
            problems.append((computation.root, "its computation has two callers"))
        owners.add(computation)
        problems += [*_structure(computation), *_shapes(computation)]
    if problems:
        lines = [f"  {at.shape} {at.op.name}, from {at.location}: {why}" for at, why in problems[:20]]
        heading = f"the pass {blame!r} broke the graph:" if blame else "the module is invalid:"
        raise InvalidModule("\n".join([heading, *lines]), problems[0][0].location)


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
    numbered = {x: x.attrs["number"] for x in uses if x.op.name == "parameter"}
    if numbered != {parameter: number for number, parameter in enumerate(computation.parameters)}:
        yield computation.root, "the parameters are not numbered from 0"


def _shapes(computation: Computation) -> Iterator[Problem]:
    for instruction in computation:
        if instruction.op.name == "parameter":
            continue
        try:
            _, shape = instruction.op.infer(tuple(x.shape for x in instruction.operands), instruction.attrs)
        except Error as error:
            yield instruction, error.cause
        else:
            if not shape.is_compatible_with(instruction.shape):
                yield instruction, f"its operands give {shape}"
