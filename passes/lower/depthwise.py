"""A convolution in which each feature has a few taps of its own has no matrix in it, and waits for memory.

As a sum of shifted arrays it needs no padded copy of its input, and it fuses with whatever follows.
"""

from __future__ import annotations

import functools
import itertools
import math

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.expansions.building import as_type, full, grouped, reshaped, spread, transposed
from ...ir.ops.products import accumulator_type
from ...ir.ops.windows import window_axes
from ...ir.program.trace import Value
from ...ir.types.dtypes import KIND
from .building import on_tracers

_MOST_TAPS = 9
_LEAST_RESULTS = 1 << 17  # for which a fusion is worth compiling


@on_tracers
def sum_of_shifts(x: Instruction, lhs: Value, rhs: Value) -> Value | None:
    """convolution(x, w) -> x[:-1] * w[0] + x[1:] * w[1]"""
    attrs = x.attrs
    wide = accumulator_type(lhs.dtype, rhs.dtype, x.shape.dtype)
    features, inputs, *sizes = (rhs.shape[axis] for axis in attrs["rhs_spec"])
    window = window_axes({"window_size": sizes, **attrs})
    is_depthwise = inputs == attrs["batch_group_count"] == 1 and features == attrs["feature_group_count"]
    if not is_depthwise or any(axis.lhs_dilate > 1 or axis.stride > 1 for axis in window):
        return None
    if KIND[wide] != "f" or not lhs.size or not 0 < math.prod(sizes) <= _MOST_TAPS or x.shape.size < _LEAST_RESULTS:
        return None

    _, feature_axis, *space = attrs["out_spec"]
    dims = x.shape.dims
    image = transposed(lhs, *(ours for _, ours in sorted(zip(attrs["out_spec"], attrs["lhs_spec"]))))
    weights = grouped(as_type(rhs, wide), attrs["rhs_spec"][2:], attrs["rhs_spec"][:2])
    terms = []
    for number, taps in enumerate(itertools.product(*map(range, sizes))):
        low = [0] * len(dims)
        for axis, tap, along, flips in zip(space, taps, window, attrs["rhs_reversal"]):
            low[axis] = along.low - (along.size - 1 - tap if flips else tap) * along.rhs_dilate
        high = tuple(size - given - before for size, given, before in zip(dims, image.shape, low))
        shifted = ops.pad(image, full(0, image.dtype), low=tuple(low), high=high, interior=(0,) * len(dims))
        weight = ops.slice_(weights, starts=(number, 0), limits=(number + 1, features), strides=(1, 1))
        terms.append(ops.multiply(as_type(shifted, wide), spread(reshaped(weight, features), dims, [feature_axis])))
    return as_type(functools.reduce(ops.add, terms, full(0, wide, dims)), x.shape.dtype)
