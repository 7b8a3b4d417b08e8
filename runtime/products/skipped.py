"""Zero times an infinite weight is NaN, even if the convolution skipped that zero. This puts those NaNs back.

An output meets a zero at some tap if it does so along any one axis. So each axis is mended alone.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir.core.graph import Instruction
from ...ir.ops.windows import WindowAxis
from ...ir.types.dtypes import F32, KIND, DType
from ...ir.types.shape import strides_of
from ..codegen.launcher import Launcher
from ..llvm.abi import TASK
from ..llvm.conversions import convert, encode, storage_type
from ..llvm.writer import Function, Unit, Value
from .searches import any_not_finite, is_not_finite


class _Numbers(NamedTuple):
    """The task's arguments after its pointers. Strides are in elements."""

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
    launcher: Launcher, x: Instruction, axis: int, window: WindowAxis, weights: Value, results: Value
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
    arguments = [weights, results, marks, *(launcher.f.value("i64", number) for number in numbers)]
    launcher.launch(launcher.unit.link(mend, rhs.dtype, out.dtype), arguments, count=1, parallel=False)


def mend(unit: Unit, name: str, weight_type: DType, result_type: DType) -> None:
    """Only the search for such a weight needs to be quick."""
    f = Function(unit, name, TASK, flags="")
    arguments = f.parameters[0]
    weights, results, marks = (f.load(arguments.offset(at, "ptr"), "ptr") for at in range(3))
    given = {field: f.load(arguments.offset(at, "i64"), "i64") for at, field in enumerate(_Numbers._fields, 3)}

    def index_along(element: Value, size: str, stride: str) -> Value:
        return element // given[stride] % given[size]

    with f.when(any_not_finite(weights, weight_type, given["weights"]), rarely=True):
        with f.loop(0, given["features"] * given["taps"]) as i:
            f.store(marks.offset(i.index), f.value("i8", 0))
        with f.loop(0, given["weights"]) as i, f.when(is_not_finite(weights, weight_type, i.index)):
            feature = index_along(i.index, "features", "weight_feature_stride")
            f.store(
                marks.offset(feature * given["taps"] + index_along(i.index, "taps", "tap_stride")), f.value("i8", 1)
            )
        nan = encode(convert(f.value("float", math.nan), F32, result_type), result_type)
        with f.loop(0, given["results"]) as i:
            marked = marks.offset(index_along(i.index, "features", "result_feature_stride") * given["taps"])
            first = given["first"] + index_along(i.index, "positions", "position_stride") * given["stride"]
            with f.loop(0, given["taps"], name="tap") as tap, f.when(f.load(marked.offset(tap.index), "i8") > 0):
                place = first + tap.index * given["tap_step"]
                with f.when(place.compare("ugt", given["last"]) | (place % given["lhs_dilate"] > 0)):
                    f.store(results.offset(i.index, storage_type(result_type)), nan)
    f.do("ret void")
