"""How the arrays that a traced function uses become constants, each with the values that it has at that use.

A small array is copied at each use. A large one is borrowed, or copied once, and a checksum tells whether the function
writes to it. Then a copy is made again. But a borrowed array's earlier values are lost, so the trace is refused.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..support.errors import BadValue, Location
from ..types.shape import shape_of
from ..values.arrays import as_array
from ..values.literal import Literal, borrow, values_of
from ..values.sharing import Pool, checksum, close_over, constant_copy, is_frozen, is_numpys

BORROW_FROM = 1 << 20  # bytes
# A trace checks every use until it has read this much again, which takes about half a second. From then on it checks
# an array's 2nd, 4th, 8th... use and the end, or an unrolled loop over a large table would read it at every step.
_RECHECKED_BYTES = 1 << 31


@dataclass
class _Large:
    source: np.ndarray  # holding it keeps its address from being reused
    literal: Literal
    checksum: int | None  # None if nobody can write to the source
    is_borrowed: bool
    first_use: Location
    uses: int = 1
    is_unchecked: bool = False  # at its latest use

    def has_changed(self) -> bool:
        """Refuses a change that may have reached an earlier use."""
        if self.checksum is None or checksum(self.source) == self.checksum:
            self.is_unchecked = False
            return False
        if self.is_borrowed or self.is_unchecked:
            raise BadValue(
                f"the {shape_of(self.source)} array that is used here was written to later in the trace. "
                "An array so large is not copied at each use: use its `.copy()`, or a new array for the new values",
                self.first_use,
            )
        return True


class Constants:
    """Those of one trace and the traces inside it.

    Without `watches`, the caller vouches that none of the user's code runs before the graph has. `earlier` holds what
    other traces of the same function borrowed, so that an array that it computes anew for each is kept only once.
    """

    def __init__(self, borrows: bool = False, watches: bool = True, earlier: Pool | None = None) -> None:
        self._borrows = borrows
        self._watches = watches
        self._earlier = earlier
        self._large: dict[Hashable, _Large] = {}
        self._rechecked_bytes = 0

    def literal(self, value: Any, location: Location) -> Literal:
        array = as_array(value)
        if self._earlier is not None:
            close_over(array)
        if array.nbytes < BORROW_FROM or array.dtype.hasobject:
            return borrow(constant_copy(array) if self._watches else array.copy())
        source = np.asarray(value) if isinstance(value, np.ndarray) else array  # before any change of byte order
        place = source.ctypes.data, source.dtype, source.shape, source.strides
        known = self._large.get(place)
        if known is None or self._changed_before_use(known):
            known = self._large[place] = self._first_use(source, array, location)
        return known.literal

    def finish(self) -> None:
        for known in self._large.values():
            if known.is_borrowed or known.is_unchecked:
                known.has_changed()
            if known.is_borrowed and known.checksum is not None and self._earlier is not None:
                self._earlier.add(values_of(known.literal), known.checksum)

    def _first_use(self, source: np.ndarray, array: np.ndarray, location: Location) -> _Large:
        frozen = is_frozen(source)
        if not self._watches or (frozen and not is_numpys(source)):  # a mapped file, say, which may be vast
            return _Large(source, borrow(array), None, False, location)
        source = source.view()  # whose shape nobody can assign to
        its_checksum = checksum(source)
        if not (self._borrows or frozen) or array.dtype != source.dtype:
            return _Large(source, borrow(array.copy(order="K")), its_checksum, False, location)
        equal = None if self._earlier is None else self._earlier.equal_to(array, its_checksum)
        return _Large(source, borrow(array if equal is None else equal), its_checksum, True, location)

    def _changed_before_use(self, known: _Large) -> bool:
        if known.checksum is None:
            return False
        known.uses += 1
        if self._rechecked_bytes > _RECHECKED_BYTES and known.uses.bit_count() > 1:
            known.is_unchecked = True
            return False
        self._rechecked_bytes += known.source.nbytes
        return known.has_changed()
