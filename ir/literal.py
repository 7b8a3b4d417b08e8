"""Literals: immutable values that are equal when their bits are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import dtypes
from .convert import convert
from .layout import Layout, laid_out
from .shape import Shape, order_of, shape_of


class Literal:
    __slots__ = ("_values", "shape")
    _values: np.ndarray
    shape: Shape

    def __init__(self, values: Any, dtype: Any = None, layout: Layout | Sequence[int] | None = None) -> None:
        array = np.array(values, order="C")
        array = convert(array, dtypes.as_dtype(array.dtype if dtype is None else dtype))
        self.shape = shape_of(array).with_layout(layout)
        self._values = laid_out(array, order_of(self.shape))
        self._values.flags.writeable = False

    def to_numpy(self) -> Any:
        return self._values.copy(order="K")

    def __eq__(self, other: object) -> bool:
        same_shape = isinstance(other, Literal) and self.shape.without_layout() == other.shape.without_layout()
        return same_shape and (self is other or self._values.tobytes() == values_of(other).tobytes())

    def __hash__(self) -> int:
        return hash((self.shape.without_layout(), self._values.flat[:16].tobytes()))


def borrow(array: np.ndarray) -> Literal:
    """A literal over `array`'s own memory, whatever its strides. Nobody may write to it afterwards."""
    literal = object.__new__(Literal)
    literal._values = array.view()
    literal._values.flags.writeable = False
    literal.shape = shape_of(array)
    return literal


def values_of(literal: Literal) -> np.ndarray:
    """The literal's own read-only array."""
    return literal._values
