"""The arrays that a traced function uses become constants by value: each has the elements that it had at that use."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..support.errors import BadValue, Location
from ..types.shape import shape_of
from ..values.arrays import as_array
from ..values.literal import Literal, borrow, values_of
from ..values.sharing import close_over, constant_copy, have_same_bits

_TRACKED_FROM = 1 << 20  # bytes. A smaller array is simply copied at each use.
# An unrolled loop over a large table must not read all of it at every step. So once a trace has compared this many
# bytes, which takes about a second, it compares an array only at its 2nd, 4th, 8th... use and at the end.
_MOST_COMPARED = 1 << 32


@dataclass
class _Captured:
    source: np.ndarray  # holding it keeps its address from being reused
    literal: Literal
    location: Location
    uses: int = 1
    is_unchecked: bool = False  # at its latest use

    def is_current(self) -> bool:
        """Whether the copy still equals its source. A change that may have reached an unchecked use is refused."""
        is_same = have_same_bits(self.source, values_of(self.literal))
        if self.is_unchecked and not is_same:
            raise BadValue(
                f"the {shape_of(self.source)} array that is used here was written to between many uses in one trace. "
                "Use a new array for the new values",
                self.location,
            )
        self.is_unchecked = False
        return is_same


class Constants:
    """Those of one trace and the traces inside it.

    A function that `may_retrace` will read its arrays again, so no call may write over them though they be donated.
    A graph that `runs_at_once`, before any code of the user's can write to an array, needs no copies.
    """

    def __init__(self, *, may_retrace: bool = False, runs_at_once: bool = False) -> None:
        self._may_retrace = may_retrace
        self._runs_at_once = runs_at_once
        self._captured: dict[Hashable, _Captured] = {}
        self._compared_bytes = 0

    def literal(self, value: Any, location: Location) -> Literal:
        array = as_array(value)
        if self._runs_at_once or isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):  # it is immutable
            return borrow(array)
        if self._may_retrace:
            close_over(array)
        is_temporary = array.dtype != getattr(value, "dtype", None)  # made from a list, or from another byte order
        if array.nbytes < _TRACKED_FROM or array.dtype.hasobject or is_temporary:
            return borrow(constant_copy(array))
        place = array.ctypes.data, array.dtype, array.shape, array.strides
        known = self._captured.get(place)
        if known is None or not self._can_reuse(known):
            known = self._captured[place] = _Captured(array.view(), borrow(constant_copy(array)), location)
        return known.literal

    def finish(self) -> None:
        for known in self._captured.values():
            if known.is_unchecked:
                known.is_current()
        self._captured.clear()

    def _can_reuse(self, known: _Captured) -> bool:
        known.uses += 1
        if self._compared_bytes > _MOST_COMPARED and known.uses.bit_count() > 1:
            known.is_unchecked = True
            return True
        self._compared_bytes += known.source.nbytes
        return known.is_current()
