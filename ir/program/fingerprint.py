"""All that decides what a program compiles to, as bytes that are the same in every process. Source lines do not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.graph import Computation, walk
from ..types.layout import Layout
from ..types.shape import Shape
from ..values.literal import Literal, values_of
from .program import Program

# Any other field of a program is part of its fingerprint, so a new one cannot be forgotten.
_NO_PART = ("entry", "name", "registry", "argument_names", "narrowed", "target", "tilings", "plan", "notes", "origin")
_PLAIN = (int, float, complex, str, bytes, np.dtype, Shape, Layout, Literal, Computation, type(None))


def has_fingerprint(program: Program) -> bool:
    """False if its meaning depends on Python code that is not ours, or on JAX's."""
    return all(
        x.op.builtin and x.op.kernel is not None and not x.op.stateful and all(map(_is_plain, x.attrs.values()))
        for x in walk(program.entry)
    )


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def constants_of(program: Program) -> list[np.ndarray]:
    return [values_of(value) for x in walk(program.entry) for value in x.attrs.values() if isinstance(value, Literal)]


def fingerprint(program: Program, constants: list[np.ndarray]) -> Iterator[bytes | memoryview]:
    settings = {name: value for name, value in vars(program).items() if name not in _NO_PART}
    yield repr({name: sorted(x) if isinstance(x, frozenset) else x for name, x in settings.items()}).encode()
    computations = {computation: number for number, computation in enumerate(program.entry.nested())}
    shapes: dict[Shape, int] = {}

    def spelled(value: Any) -> Any:
        if isinstance(value, int | str):
            return value
        if isinstance(value, tuple):
            return tuple(map(spelled, value))
        if isinstance(value, Computation):
            return computations[value]
        if isinstance(value, Literal):
            return spelled(value.shape)  # its elements follow at the end
        if isinstance(value, Shape):
            return shapes.setdefault(value, len(shapes))
        return value.name if isinstance(value, np.dtype) else value

    for computation in computations:
        numbers = {x: number for number, x in enumerate(computation)}
        lines = [
            (x.op.name, spelled(x.shape), [numbers[y] for y in x.operands], x.attrs and spelled((*x.attrs.items(),)))
            for x in numbers
        ]
        yield repr((lines, numbers[computation.root])).encode()
    yield repr(list(map(str, shapes))).encode()
    for values in constants:
        yield repr(values.strides).encode()
        yield values.ravel(order="K").view(np.uint8).data
