"""What a report lists, as plain records."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ....ir.module import Module
from ....ir.support.errors import Location
from ....ir.types.layout import Layout, ceil_div, storage_of
from ....ir.types.shape import Shape

_UNCOUNTED_TRIPS = 16  # what a loop whose trips cannot be read weighs in a ranking, as in layout assignment


@dataclass(frozen=True)
class Demand:
    """One side of a clash. `op` makes or reads the array in `layout`, for a `reason` that lies at `origin`."""

    layout: Layout
    op: str
    location: Location
    reason: str
    origin: Location


@dataclass(frozen=True)
class Fix:
    """A change that was tried, with all that a user must do for it."""

    action: str
    saves: int  # of `bytes_copied`; or, for a buffer's copy, for padding or for the peak, of those bytes
    saves_per_call: int  # of `bytes_per_call`
    in_jax: str  # "" where JAX has no way
    _make: Callable[[], Module] = field(compare=False, repr=False)

    @functools.cached_property
    def module(self) -> Module:
        """The module with this fix applied."""
        return self._make()


@dataclass(frozen=True)
class Copy:
    """An array of the shape `source` is written again as `shape`."""

    nbytes: int
    location: Location
    source: Shape
    shape: Shape
    runs: int = 1  # in each call. A loop whose trips cannot be read counts once.
    demands: tuple[Demand, ...] = ()  # of what made the array, and of what reads it
    fixes: tuple[Fix, ...] = ()
    kind: str = "copy"  # in a dump, also "retiling", "transpose" or "reshape"
    reason: str = ""  # why a buffer is copied though its layout stays
    runs_known: bool = True


@dataclass(frozen=True)
class Padding:
    """An array that takes more room than its elements need."""

    nbytes: int
    padded_nbytes: int
    op: str
    shape: Shape
    location: Location
    fixes: tuple[Fix, ...] = ()


@dataclass(frozen=True)
class Hint:
    """A large matrix that multiplies a vector, and that is read faster in `layout`: with the contraction axis minor."""

    nbytes: int
    argument: int  # its place in `in_layouts`
    layout: Layout
    location: Location
    action: str


@dataclass(frozen=True)
class Allocation:
    """Memory that an op needs, for its result or as scratch."""

    nbytes: int
    op: str
    shape: Shape
    location: Location


@dataclass(frozen=True)
class Fusion:
    ops: tuple[str, ...]
    shape: Shape
    locations: tuple[Location, ...]


def needed_bytes(shape: Shape) -> int:
    """Without padding. A layout may pack narrow elements, which `Shape.nbytes` counts as a byte each."""
    bits = storage_of(shape.layout).element_bits
    return min(shape.nbytes, ceil_div(shape.size * bits, 8)) if bits else shape.nbytes


def bytes_per_call(copies: Iterable[Copy]) -> int:
    return sum(copy.nbytes * copy.runs for copy in copies)


def weight(copy: Copy) -> int:
    return copy.nbytes * copy.runs * (1 if copy.runs_known else _UNCOUNTED_TRIPS)


def heaviest_first(copies: Iterable[Copy]) -> tuple[Copy, ...]:
    return tuple(sorted(copies, key=weight, reverse=True))


def largest_first(allocations: Iterable[Allocation]) -> tuple[Allocation, ...]:
    return tuple(sorted((x for x in allocations if x.nbytes), key=lambda x: -x.nbytes))
