"""Zero times an infinite weight is NaN, even if the convolution skipped that zero. This puts those NaNs back.

An output meets a zero at some tap if it does so along any one axis. So each axis is mended alone.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.windows import WindowAxis
from ...ir.types.dtypes import F32, KIND, PRED, S64, DType
from ...ir.types.shape import strides_of
from ..codegen.emitter import shared_task
from ..codegen.launcher import Launcher, Pointer
from ..loops.kernels import KernelBuilder, Local, argument
from ..loops.nodes import Number, cast


class _Numbers(NamedTuple):
    """The task's last argument. Strides are in elements."""

    weights: int
    results: int
    features: int
    weight_feature_stride: int
    result_feature_stride: int
    taps: int
    tap_stride: int
    positions: int
    position_stride: int
    # Output o meets tap t at the place `first + o * stride + t * tap_step` of the dilated input, which ends at `last`.
    first: int
    stride: int
    tap_step: int
    lhs_dilate: int
    last: int


def restore_nans(
    launcher: Launcher, x: Instruction, axis: int, window: WindowAxis, weights: Pointer, results: Pointer
) -> None:
    """Along one spatial axis of a convolution that has been computed."""
    lhs, rhs, out = (y.shape for y in (*x.operands, x))
    if KIND[rhs.dtype] != "f":
        return
    weight_feature, _, *tap_axes = x.attrs["rhs_spec"]
    _, result_feature, *position_axes = x.attrs["out_spec"]
    flips = x.attrs["rhs_reversal"][axis]
    numbers = _Numbers(
        weights=rhs.size,
        results=out.size,
        features=rhs.dims[weight_feature],
        weight_feature_stride=strides_of(rhs)[weight_feature] or 1,
        result_feature_stride=strides_of(out)[result_feature] or 1,
        taps=window.size,
        tap_stride=strides_of(rhs)[tap_axes[axis]] or 1,
        positions=out.dims[position_axes[axis]],
        position_stride=strides_of(out)[position_axes[axis]] or 1,
        first=(window.span - 1 if flips else 0) - window.low,
        stride=window.stride,
        tap_step=-window.rhs_dilate if flips else window.rhs_dilate,
        lhs_dilate=window.lhs_dilate,
        last=(lhs.dims[x.attrs["lhs_spec"][2 + axis]] - 1) * window.lhs_dilate,
    )
    marks = launcher.shared_scratch(numbers.features * numbers.taps)
    arguments = [weights, results, marks, launcher.constant("sizes", np.array(numbers, S64).tobytes())]
    launcher.launch(launcher.unit.link(mend, rhs.dtype, out.dtype), arguments, count=1, parallel=False)


@shared_task
def mend(b: KernelBuilder, weight_type: DType, result_type: DType) -> None:
    """Only the search for such a weight needs to be quick."""
    weights = argument("weights", 0, weight_type)
    results = argument("results", 1, result_type)
    marks = argument("marks", 2, PRED)
    given = {field: b.load(argument("sizes", 3, S64).after(at)) for at, field in enumerate(_Numbers._fields)}

    def index_along(element: Local, size: str, stride: str) -> Local:
        return element / given[stride] % given[size]

    with b.only_if(~b.is_finite(weights, given["weights"].as_index()), rarely=True):
        b.clear(marks, (given["features"] * given["taps"]).as_index())
        for i in b.span(0, given["weights"].as_index()):
            with b.only_if(~b.load(weights.after(i)).apply(ops.is_finite)):
                feature = index_along(b.integer(i), "features", "weight_feature_stride")
                tap = index_along(b.integer(i), "taps", "tap_stride")
                b.put(marks.after((feature * given["taps"] + tap).as_index()), 1)
        for i in b.span(0, given["results"].as_index()):
            feature = index_along(b.integer(i), "features", "result_feature_stride")
            marked = marks.after((feature * given["taps"]).as_index())
            first = given["first"] + index_along(b.integer(i), "positions", "position_stride") * given["stride"]
            for tap in b.span(0, given["taps"].as_index()):
                with b.only_if(b.load(marked.after(tap))):
                    place = first + b.integer(tap) * given["tap_step"]
                    with b.only_if((place < 0) | (place > given["last"]) | (place % given["lhs_dilate"] > 0)):
                        b.store([results.after(i)], [cast("convert", Number(F32, math.nan), result_type)])
