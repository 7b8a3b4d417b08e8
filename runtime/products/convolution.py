"""A convolution as a matrix product: a row for each position, and a term for each tap and input feature.

The patches are never unfolded, since strides alone describe them. Padding and holes are written once, into a copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.core.graph import Instruction
from ...ir.ops.windows import WindowAxis, window_axes
from ...ir.plan.steps import Step
from ...ir.types.dtypes import DType
from ...ir.types.layout import dense_strides
from ..llvm.writer import Value
from ..loops.launcher import Launcher
from . import gemm, gemm_tasks
from .gemm import View, extent, in_order

_WHOLE = WindowAxis(1, 1, 0, 0)
_MOST_GROWTH = 64  # a copy that is this many times its operand and result is nearly all padding, and may not fit
_CLEARED_ALONE = 1 << 18


def _window(x: Instruction) -> list[WindowAxis]:
    sizes = [x.operands[1].shape.dims[axis] for axis in x.attrs["rhs_spec"][2:]]
    return window_axes({"window_size": sizes, **x.attrs})


def _is_depthwise(x: Instruction) -> bool:
    outputs, inputs = (x.operands[1].shape.dims[axis] for axis in x.attrs["rhs_spec"][:2])
    groups = x.attrs["feature_group_count"]
    return inputs == 1 and outputs // (groups * x.attrs["batch_group_count"]) <= 2 < groups


def _growth(x: Instruction) -> list[WindowAxis] | None:
    """How each axis of the input grows in its copy; None if it is read where it lies."""
    window = _window(x)
    padded = any(w.low > 0 or w.high > 0 or w.lhs_dilate > 1 for w in window)
    if not (padded or _is_depthwise(x) or x.operands[0].shape.dtype != gemm.summed_type(x)):
        return None
    return [_WHOLE, _WHOLE, *(w._replace(low=max(w.low, 0), high=max(w.high, 0)) for w in window)]


def _copied_elements(x: Instruction) -> int:
    dims = [x.operands[0].shape.dims[axis] for axis in x.attrs["lhs_spec"]]
    return math.prod(map(WindowAxis.padded, growth, dims)) if (growth := _growth(x)) else 0


def applies(x: Instruction) -> bool:
    most = _MOST_GROWTH * (x.operands[0].shape.size + x.shape.size)
    return gemm.summed_type(x) is not None and _copied_elements(x) <= most


def scratch_bytes(x: Instruction) -> int:
    wide = gemm.summed_type(x)
    return 0 if wide is None else _copied_elements(x) * wide.itemsize


def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
    x = step.instruction
    attrs = x.attrs
    wide = gemm.summed_type(x)
    assert wide is not None
    views = map(View.dense, [*operands, *results], [y.shape for y in (*x.operands, x)])
    lhs, rhs, out = (v._replace(axes=v.at(attrs[f"{side}_spec"])) for v, side in zip(views, ("lhs", "rhs", "out")))
    (outputs, output_step), inputs, *taps = rhs.axes
    window = _window(x)
    groups = attrs["feature_group_count"] * attrs["batch_group_count"]
    per_group = outputs // groups
    depthwise = _is_depthwise(x)

    if growth := _growth(x):
        lhs = _padded_copy(launcher, lhs, wide, growth, features_minor=depthwise)
    (_, image_step), (_, feature_step), *space = lhs.axes
    lhs = lhs.shifted(sum(max(-w.low, 0) * stride for w, (_, stride) in zip(window, space)))
    rhs = rhs.shifted(sum((size - 1) * stride for (size, stride), flips in zip(taps, attrs["rhs_reversal"]) if flips))
    taps = [(size, -stride if flips else stride) for (size, stride), flips in zip(taps, attrs["rhs_reversal"])]

    images, (_, out_feature_step), *positions = out.axes
    slides = [(count, w.stride * stride) for (count, _), w, (_, stride) in zip(positions, window, space)]
    reaches = [(w.size, w.rhs_dilate * stride) for w, (_, stride) in zip(window, space)]
    c_rows, a_rows = in_order([images, *positions], [(images[0], image_step), *slides])
    b_rows, a_columns = in_order([inputs, *taps], [(inputs[0], feature_step), *reaches])
    group_step = images[0] * image_step if attrs["batch_group_count"] > 1 else inputs[0] * feature_step
    a = lhs.matrices([(groups, group_step)], a_rows, a_columns)
    b = rhs.matrices([(groups, per_group * output_step)], b_rows, [(per_group, output_step)])
    c = out.matrices([(groups, per_group * out_feature_step)], c_rows, [(per_group, out_feature_step)])
    if depthwise:  # a group is too narrow for a vector, so the lanes run over groups
        a = a._replace(batch=((per_group, 0),))
        b, c = (array._replace(batch=array.columns, columns=array.batch) for array in (b, c))
    gemm.multiply(launcher, wide, a, b, c, lanewise=depthwise)


def _padded_copy(launcher: Launcher, x: View, wide: DType, window: Sequence[WindowAxis], features_minor: bool) -> View:
    dims = tuple(w.padded(size) for w, (size, _) in zip(window, x.axes))
    order = sorted(range(len(dims)), key=lambda axis: (not (features_minor and axis == 1), x.axes[axis][1]))
    axes = [(size, stride * wide.itemsize) for size, stride in zip(dims, dense_strides(dims, tuple(order)))]
    nbytes = extent(axes) * wide.itemsize + 4 * launcher.unit.vector_bytes  # a depthwise tile reads whole vectors
    copy = View(launcher.shared_scratch(nbytes), wide, axes)
    if extent(axes) > extent(x.axes):
        launcher.launch(launcher.unit.link(gemm_tasks.clear), [copy.pointer], nbytes, nbytes > _CLEARED_ALONE)
    inside = [(size, w.lhs_dilate * stride) for w, (size, _), (_, stride) in zip(window, x.axes, axes)]
    corner = sum(w.low * stride for w, (_, stride) in zip(window, axes))
    gemm.copy(launcher, x, copy.shifted(corner)._replace(axes=inside))
    return copy
