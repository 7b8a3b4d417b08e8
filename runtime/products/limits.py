"""How much of a product is needed, where only the run knows.

Each of a product's four sizes runs over some axes. If only the major one stops early, the size is simply smaller. For
the rows of f32[8,<=512,64], the minor one does. Those axes then stay apart, and the tables of offsets get their sizes
at run time.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ..llvm.writer import Value
from .elements import lesser
from .matrices import StridedAxes, StridedAxis, in_order, merged

Stop = Value | None  # along one axis: an i64 from 1 to its size, or None for all of it

WHOLE_VECTORS = 16  # elements: a multiple of every vector's lanes
_WIDEST_ELEMENT = 8  # bytes


class Limit(NamedTuple):
    """On one of a product's sizes. Its axes are minor first."""

    sizes: Sequence[int]
    stops: Sequence[Stop]
    has_vectors: bool = False  # which may run along the minor axis

    @property
    def is_inner(self) -> bool:
        return any(stop is not None for stop in self.stops[:-1])

    def only_major(self) -> Limit | None:
        stops = [*[None] * (len(self.stops) - 1), self.stops[-1]]
        return None if stops[-1] is None else self._replace(stops=stops)

    def rounded(self, at: int, multiple: int = WHOLE_VECTORS) -> Limit:
        stops = list(self.stops)
        if (stop := stops[at]) is not None:
            stops[at] = lesser((stop + (multiple - 1)) & -multiple, self.sizes[at])
        return self._replace(stops=stops)

    def count(self) -> Value:  # pyright: ignore[reportIncompatibleMethodOverride]
        whole = math.prod(size for size, stop in zip(self.sizes, self.stops) if stop is None)
        return functools.reduce(operator.mul, [stop for stop in self.stops if stop is not None]) * whole


def limited(stops: Sequence[Stop], *arrays: Sequence[StridedAxis]) -> tuple[list[StridedAxes], Limit | None]:
    """The same axes in several arrays, in the order of the first, as `Matrices` holds them. And their limit."""
    *arrays, stops = in_order(*arrays, stops)  # pyright: ignore[reportAssignmentType, reportArgumentType]
    if all(stop is None for stop in stops):
        return list(map(merged, arrays)), None
    has_vectors = any(abs(axes[0][1]) <= _WIDEST_ELEMENT for axes in arrays)
    limit = Limit([size for size, _ in arrays[0]], stops, has_vectors)
    return list(map(tuple if limit.is_inner else merged, arrays)), limit


def covering(windows: Value, stride: int, first_end: int, size: int) -> Stop:
    """How much of an axis so many windows read."""
    return lesser(windows.function.intrinsic("smax", (windows - 1) * stride + first_end, 1), size)


def count_in(indices: range, stop: Stop) -> Stop:
    """How many of them lie before the stop, if the first does."""
    return None if stop is None else lesser((stop + (indices.step - 1 - indices.start)) // indices.step, len(indices))
