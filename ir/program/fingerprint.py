"""All that decides what a program compiles to, as bytes that are the same in every process. Source lines do not."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.graph import Computation
from ..types.layout import Layout
from ..types.shape import Shape
from ..values.literal import Literal, values_of
from .program import Program

# Any other field of a program is part of its fingerprint, so a new one cannot be forgotten.
_NO_PART = ("entry", "name", "registry", "argument_names", "narrowed", "target", "tilings", "plan", "notes", "origin")


class Fingerprint(NamedTuple):
    graph: bytes
    constants: list[np.ndarray]

    def parts(self) -> Iterator[bytes | memoryview]:
        yield self.graph
        for values in self.constants:
            yield repr(values.strides).encode()
            yield values.ravel(order="K").view(np.uint8).data


def fingerprint(program: Program) -> Fingerprint | None:
    """None if the program's meaning depends on Python code that is not ours, or on JAX's."""
    computations = {computation: number for number, computation in enumerate(program.entry.nested())}
    shapes: dict[Shape, int] = {}
    constants: list[np.ndarray] = []

    def spelled(value: Any) -> Any:
        if isinstance(value, Shape):
            return shapes.setdefault(value, len(shapes))
        if isinstance(value, Computation):
            return computations[value]
        if isinstance(value, Literal):
            constants.append(values_of(value))
            return value.shape
        if isinstance(value, frozenset):
            return sorted(value)
        if isinstance(value, complex | bytes | np.dtype | Layout):
            return repr(value)
        raise TypeError

    graph: list[Any] = [{name: value for name, value in vars(program).items() if name not in _NO_PART}]
    for computation in computations:
        numbers = {x: number for number, x in enumerate(computation)}
        if not all(op.builtin and op.kernel is not None and not op.stateful for op in {x.op for x in numbers}):
            return None
        graph.append([(x.op.name, x.shape, [numbers[y] for y in x.operands], x.attrs) for x in numbers])
        graph.append(numbers[computation.root])
    try:
        text = json.dumps(graph, default=spelled, check_circular=False)
    except TypeError:
        return None
    return Fingerprint("\n".join([text, *map(str, shapes)]).encode(), constants)
