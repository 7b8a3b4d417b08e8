"""Sizes that vary, in a library. Its entry checks them, and copies arrays into and out of padded ones."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from ...ir.types.shape import order_of, strides_of
from ...ir.types.sizes import Size, SizeArithmetic, SizeVariable, evaluated
from ..llvm.primitives import copy
from ..llvm.writer import Function, Value
from .interface import CArray, Sizes


class _WrittenSize(SizeArithmetic):
    def combined(self, name: str, a: Any, b: Any) -> Value:
        f = (a if isinstance(a, Value) else b).function
        return f.value("i64", a).binary(
            {"add": "add", "multiply": "mul", "divide": "sdiv", "remainder": "srem"}[name], b
        )


class SizeValues:
    """The variables' values in one call."""

    def __init__(self, f: Function, sizes: Sizes, given: Mapping[str, Value]) -> None:
        self._f = f
        self._sizes = sizes
        self._given = given
        self.variables: dict[SizeVariable, Value] = {}

    def of(self, size: Any) -> Value:
        found = evaluated(size, {x: _WrittenSize(value) for x, value in self.variables.items()})
        return self._f.value("i64", found.value if isinstance(found, _WrittenSize) else found)

    def read(self) -> Value:
        """Takes the variables from the parameters. Gives whether any is out of range."""
        is_bad = self._f.value("i1", 0)
        for size in self._sizes.given:
            number = self._given[size.name] - size.offset
            self.variables[size.variable] = value = number // size.factor
            is_bad |= self.is_outside(size.variable) | ~(value * size.factor).equals(number)
        return is_bad

    def is_outside(self, variable: SizeVariable) -> Value:
        return (self.variables[variable] < variable.low) | (self.variables[variable] > variable.high)

    def nbytes(self, array: CArray) -> Value:
        """The room that the caller gives it. Where a size depends on a value, that is the room for its bound."""
        sizes = array.shape.dims if self._sizes.is_computed(array.dims) else array.dims
        return self.of(math.prod(sizes) * array.shape.dtype.itemsize)

    def copy(self, array: CArray, dense: Value, padded: Value, is_result: bool) -> None:
        """A run at a time: the minor axes up to the first that varies lie alike in both."""
        order = order_of(array.shape)
        inner = 1 + next(at for at, axis in enumerate(order) if isinstance(array.dims[axis], Size))
        itemsize = array.shape.dtype.itemsize

        def nbytes_within(count: int) -> Value:
            return self.of(math.prod(array.dims[axis] for axis in order[:count]) * itemsize)

        with contextlib.ExitStack() as loops:
            for at, axis in reversed(list(enumerate(order))[inner:]):
                index = loops.enter_context(self._f.loop(0, self.of(array.dims[axis]))).index
                dense = dense.offset(index * nbytes_within(at))
                padded = padded.offset(index * (strides_of(array.shape)[axis] * itemsize))
            copy(*((padded, dense) if is_result else (dense, padded)), nbytes_within(inner))
