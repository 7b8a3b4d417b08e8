"""Writing the generated Python: names, objects that it refers to, and what can be done once instead of at each call."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.types.dtypes import NAME, DType
from ...ir.types.layout import dense_strides
from .conversions import LARGE_COPY, copy


class Val(NamedTuple):
    """A value in the generated code."""

    name: str
    dtype: DType  # as it is held: f32, inside a fusion, for a narrow float
    dims: tuple[int, ...] | None  # 1 wherever NumPy is left to broadcast; None for a NumPy scalar
    static: bool = False  # the same array object at every call, so that views of it are made once


def subscript(parts: Sequence[str]) -> str:
    """An index that always gives an array."""
    parts = list(parts)
    while parts and parts[-1] == ":":
        parts.pop()
    return f"[{', '.join(parts)}]" if parts else ""


class PySource:
    """The body of `instantiate(arena, scratch)`, which makes views once and gives the function to run."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"np": np, "ndarray": np.ndarray, "asarray": np.asarray}
        self.setup: list[str] = []
        self.lines: list[str] = []
        self.depth = 0
        self.scratch_bytes = 0
        self._numbers = itertools.count()
        self._made: dict[str, str] = {}
        self._objects: dict[int, str] = {}

    def fresh(self, hint: str) -> str:
        return f"{hint.replace('-', '_')}_{next(self._numbers)}"

    def line(self, text: str, at: int | None = None) -> None:
        self.lines.insert(len(self.lines) if at is None else at, "    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.depth += 1
        count = len(self.lines)
        yield
        if all(line.lstrip().startswith("#") for line in self.lines[count:]):
            self.line("pass")
        self.depth -= 1

    def refer(self, thing: Any, hint: str) -> str:
        """The name of a Python object."""
        if id(thing) not in self._objects:
            self._objects[id(thing)] = name = self.fresh(hint)
            self.namespace[name] = thing
        return self._objects[id(thing)]

    def dtype(self, dtype: DType) -> str:
        self.namespace[NAME[dtype]] = dtype
        return NAME[dtype]

    def let(self, hint: str, expression: str, static: bool = False) -> str:
        if not static:
            self.line(f"{(name := self.fresh(hint))} = {expression}")
            return name
        if expression not in self._made:
            self._made[expression] = self.fresh(hint)
            self.setup.append(f"{self._made[expression]} = {expression}")
        return self._made[expression]

    def derive(self, base: Val, suffix: str, dims: Sequence[int], static: bool = True) -> Val:
        """A view of `base`."""
        static = static and base.static
        name = self.let("view", base.name + suffix, static) if suffix else base.name
        return Val(name, base.dtype, tuple(dims), static)

    def over(self, memory: str, offset: int | str, dtype: DType, dims: Sequence[int], order: Sequence[int]) -> str:
        """The expression for a dense array in a block of bytes."""
        strides = tuple(stride * dtype.itemsize for stride in dense_strides(dims, order))
        return f"ndarray({tuple(dims)}, {self.dtype(dtype)}, {memory}, {offset}, {strides})"

    def copy(self, value: Val, target: Val) -> None:
        if target.dims is None:
            self.line(f"{target.name} = {self.scalar(value).name}")
        elif math.prod(target.dims) < LARGE_COPY or target.dtype.hasobject:
            self.line(f"{target.name}[...] = {value.name}")
        else:
            self.line(f"{self.refer(copy, 'copy')}({value.name}, {target.name})")

    def scalar(self, value: Val) -> Val:
        """The NumPy scalar that an array of one element holds."""
        if value.dims is None:
            return value
        return Val(f"{value.name}[{', '.join('0' * len(value.dims)) or '()'}]", value.dtype, None)
