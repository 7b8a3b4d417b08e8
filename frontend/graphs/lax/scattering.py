"""Gather and scatter, with JAX's three ways to treat an index that is out of bounds."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir import ops
from ....ir.program.trace import Value, trace_region
from ....ir.signatures.arguments import integers, one_of, other_axes
from ....ir.support.errors import require
from ....ir.types.dtypes import KIND, DType, integer_range
from ....ir.types.shape import Ints, array_shape
from ....ir.types.sizes import limits_of
from ..arrays.dispatch import exported, public
from ..arrays.promotion import convert, dtype_of, filled, like, match, stretch
from .movement import broadcast_in_dim, full, position
from .reductions import reduce_and


@exported
class GatherDimensionNumbers(NamedTuple):
    offset_dims: Ints
    collapsed_slice_dims: Ints
    start_index_map: Ints
    operand_batching_dims: Ints = ()
    start_indices_batching_dims: Ints = ()


@exported
class ScatterDimensionNumbers(NamedTuple):
    update_window_dims: Ints
    inserted_window_dims: Ints
    scatter_dims_to_operand_dims: Ints
    operand_batching_dims: Ints = ()
    scatter_indices_batching_dims: Ints = ()


@exported
class GatherScatterMode(enum.Enum):
    CLIP = "clip"
    FILL_OR_DROP = "fill"
    PROMISE_IN_BOUNDS = "promise_in_bounds"


def mode_of(mode: Any, default: str) -> str:
    """One of "clip", "fill" and "promise_in_bounds", for a name or for a member of our enumeration or of JAX's."""
    name = default if mode is None else mode
    name = name.name.lower() if isinstance(name, enum.Enum) else name
    name = "fill" if name in ("drop", "fill_or_drop") else name
    return one_of(name, [member.value for member in GatherScatterMode], "the mode")


def default_fill(dtype: DType) -> Any:
    kind = KIND[dtype]
    if kind in "iu":
        lowest, highest = integer_range(dtype)
        return highest if kind == "u" else lowest
    return True if kind == "b" else float("nan")


def _with_limits(indices: Value, x: Value, sizes: Sequence[int], axes: Ints) -> tuple[Value, Value]:
    """Indices in a type that is wide enough, and the last start at which a window of these sizes fits."""
    indices = position(indices, max((limits_of(size)[1] for size in x.shape), default=0), wrap=False)
    limits = [x.shape[axis] - sizes[axis] for axis in axes]
    if all(isinstance(limit, int) for limit in limits):
        return indices, stretch(convert(np.array(limits), indices.dtype), indices.shape)
    entries = (stretch(convert(limit, indices.dtype), (1,)) for limit in limits)
    return indices, stretch(ops.concatenate(*entries, dimension=0), indices.shape)


@public
def gather(
    operand: Any,
    start_indices: Any,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: Any = None,
    fill_value: Any = None,
) -> Value:
    (x,) = match(operand)
    (indices,) = match(start_indices)
    sizes = integers(slice_sizes)
    numbers = GatherDimensionNumbers(*map(integers, dimension_numbers))
    result = like(ops.gather(x, indices, index_vector_dim=indices.ndim - 1, slice_sizes=sizes, **numbers._asdict()), x)
    if mode_of(mode, "promise_in_bounds") != "fill":
        return result
    indices, limits = _with_limits(indices, x, sizes, numbers.start_index_map)
    inside = reduce_and((indices >= 0) & (indices <= limits), (indices.ndim - 1,))
    inside = broadcast_in_dim(inside, result.shape, other_axes(numbers.offset_dims, result.ndim))
    fill = filled(result, default_fill(x.dtype) if fill_value is None else fill_value)
    return like(ops.select(inside, result, fill), x)


def scatter_with(combine: Callable[..., Value], x: Any, indices: Any, updates: Any, numbers: Any, mode: Any) -> Value:
    """`combine(old, new)` gives each element that is hit."""
    x, updates = match(x, updates)
    (indices,) = match(indices)
    window, inserted, axes, batching, index_batching = ScatterDimensionNumbers(*map(integers, numbers))
    if mode_of(mode, "fill") == "clip":
        kept = other_axes(inserted + batching, x.ndim)
        require(len(kept) == len(window), "the window {} does not fit the axes {} of the operand", window, kept)
        sizes = [updates.shape[window[kept.index(axis)]] if axis in kept else 1 for axis in range(x.ndim)]
        indices, limits = _with_limits(indices, x, sizes, axes)
        indices = ops.clamp(filled(indices, 0), indices, limits)
    result = ops.scatter(
        x,
        indices,
        updates,
        to_apply=trace_region(combine, [array_shape(x.dtype)] * 2),
        update_window_dims=window,
        inserted_window_dims=inserted,
        scatter_dims_to_operand_dims=axes,
        input_batching_dims=batching,
        scatter_indices_batching_dims=index_batching,
        index_vector_dim=indices.ndim - 1,
    )
    return like(result, x)


def _scatter(name: str, combine: Callable[..., Value]) -> Callable[..., Value]:
    def function(
        operand: Any,
        scatter_indices: Any,
        updates: Any,
        dimension_numbers: Any,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
    ) -> Value:
        return scatter_with(combine, operand, scatter_indices, updates, dimension_numbers, mode)

    return public(function, name)


scatter = _scatter("scatter", lambda old, new: new)
scatter_add = _scatter("scatter_add", ops.add)
scatter_sub = _scatter("scatter_sub", ops.subtract)
scatter_mul = _scatter("scatter_mul", ops.multiply)
scatter_min = _scatter("scatter_min", ops.minimum)
scatter_max = _scatter("scatter_max", ops.maximum)


@public
def scatter_apply(
    operand: Any,
    scatter_indices: Any,
    func: Callable[[Value], Value],
    dimension_numbers: Any,
    *,
    update_shape: Sequence[int] = (),
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: Any = None,
) -> Value:
    unused = full(update_shape, 0, dtype_of(operand))
    return scatter_with(lambda old, _: func(old), operand, scatter_indices, unused, dimension_numbers, mode)


__all__ = ["GatherDimensionNumbers", "GatherScatterMode", "ScatterDimensionNumbers", "gather", "scatter"]
__all__ += ["scatter_add", "scatter_apply", "scatter_max", "scatter_min", "scatter_mul", "scatter_sub"]
