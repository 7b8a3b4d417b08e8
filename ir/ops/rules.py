"""What the shape rules of several ops share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..core.graph import Computation
from ..core.traits import IndexMap
from ..support.errors import require
from ..types.dtypes import KIND, DType
from ..types.shape import Shape, array_shape
from ..types.tuples import one_or_tuple


def ranked(shape: Shape) -> Shape:
    require(shape.dims is not None, "it needs a known rank, not {}", shape)
    return shape


def static(shape: Shape) -> Shape:
    require(shape.is_static and not shape.is_tuple, "it needs an array of known sizes, not {}", shape)
    return shape


def require_kind(shape: Shape, kinds: str) -> None:
    """Refuse an operand whose element type is of none of these kinds (see `dtypes.KIND`)."""
    require(not shape.is_tuple and KIND[shape.dtype] in kinds, "it is not defined on {}", shape)


def require_axes(axes: Sequence[int], shape: Shape, what: str) -> None:
    """Refuse a list of axes unless each is one of `shape`'s and appears once."""
    valid = len(set(axes)) == len(axes) and all(0 <= axis < ranked(shape).rank for axis in axes)
    require(valid, "{} {} must name distinct axes of {}", what, list(axes), shape)


def require_inside(x: Shape, sizes: Sequence[int | None]) -> None:
    fits = all(size is None or (size >= 0 and (whole is None or size <= whole)) for size, whole in zip(sizes, x.dims))
    require(fits, "a window of {} does not fit in {}", list(sizes), x)


def result_of(region: Computation, arguments: Sequence[Shape], what: str) -> Shape:
    """The shape that `region` gives, if it takes these arguments."""
    wanted = Shape.tuple_of(parameter.shape for parameter in region.parameters)
    given = Shape.tuple_of(arguments)
    require(wanted.is_compatible_with(given), "{} takes {}, not {}", what, wanted, given)
    return region.root.shape.without_layout()


def common_sizes(operands: Sequence[Shape]) -> Shape:
    """The sizes that one or more arrays must share."""
    require(operands, "it needs an operand")
    for operand in operands:
        require_kind(operand, "biufco")
    return functools.reduce(Shape.merge, operands)


def require_body(region: Computation, takes: Sequence[DType], gives: Sequence[DType], what: str) -> None:
    """Refuse a region unless it is a function on scalars of these types."""
    wanted = one_or_tuple([array_shape(dtype) for dtype in gives])
    result = result_of(region, [array_shape(dtype) for dtype in takes], what)
    require(result.is_compatible_with(wanted), "{} must give {}, not {}", what, wanted, result)


def same_positions(*operands: Shape, **_: Any) -> list[IndexMap]:
    """The index maps of an op that reads each operand at the result's own position."""
    return [IndexMap.following(range(operand.rank)) for operand in operands]


def same_axes(*operands: Shape, **_: Any) -> list[IndexMap]:
    """The index maps of an op whose operands run along its result axis for axis, but may be read anywhere on them."""
    return [IndexMap.shifting([None] * operand.rank)._replace(once=False) for operand in operands]
