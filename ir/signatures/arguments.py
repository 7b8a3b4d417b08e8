"""Reading the arguments of `mnp`, `lax` and their ops that are no arrays: axes, sizes and options."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..support.errors import BadIndex, BadShape, BadValue, Unsupported
from ..types.shape import Ints
from ..types.sizes import as_size


def integers(values: Any) -> Ints:
    """One integer or a sequence of them, as a tuple."""
    values = (None,) if values is None else values
    if not isinstance(values, tuple | list | range) and not (isinstance(values, np.ndarray) and values.ndim):
        return (as_size(values),)
    if any(value is None for value in values):
        raise Unsupported(f"{values} holds an unknown size: use lax.dimension_size, or -1 in reshape")
    return tuple(map(as_size, values))


def _known(rank: int | None) -> int:
    if rank is None:
        raise Unsupported("this function has no rule for an array of unknown rank")
    return rank


def axis_of(axis: Any, rank: int | None) -> int:
    """An axis counted from the front."""
    axis = operator.index(axis)
    rank = _known(rank)
    if not -rank <= axis < rank:
        raise BadIndex(f"axis {axis} is out of bounds for an array of rank {rank}")
    return axis % rank


def axes_of(axes: Any, rank: int) -> Ints:
    """Distinct axes counted from the front. None stands for all."""
    if axes is None:
        return tuple(range(_known(rank)))
    found = tuple(axis_of(axis, rank) for axis in integers(axes))
    if len(set(found)) != len(found):
        raise BadShape(f"an axis is repeated in {axes}")
    return found


def other_axes(axes: Sequence[int], rank: int) -> Ints:
    return tuple(axis for axis in range(rank) if axis not in axes)


def replaced(values: Iterable[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return tuple(value if at == axis else old for at, old in enumerate(values))


def one_of(value: Any, choices: Iterable[Any], what: str) -> Any:
    if value not in tuple(choices):
        raise BadValue(f"{what} must be one of {list(choices)}, not {value!r}")
    return value


def refuse_out(out: Any) -> None:
    if out is not None:
        raise Unsupported("`out` is not supported: arrays are immutable, so use the result")
