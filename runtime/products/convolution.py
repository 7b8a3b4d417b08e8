"""A convolution as a matrix product: a row for each position, and a term for each tap and input feature.

The patches are never unfolded, since strides alone describe them. Padding and holes are written once, into a copy.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.core.graph import Instruction
from ...ir.ops.windows import WindowAxis, window_axes
from ...ir.types.dtypes import DType
from ...ir.types.layout import dense_strides
from ..loops.launcher import Launcher
from . import gemm, gemm_tasks
from .gemm import View, extent, in_order
from .gemm_kernels import linked

_WHOLE = WindowAxis(1, 1, 0, 0)
_MOST_GROWTH = 64  # a copy that is this many times its operand and result is nearly all padding, and may not fit
_CLEARED_ALONE = 1 << 18


def convolve(launcher: Launcher, x: Instruction, wide: DType, lhs: View, rhs: View, out: View) -> bool:
    attrs = x.attrs
    lhs, rhs, out = (v._replace(axes=v.at(attrs[f"{n}_spec"])) for v, n in ((lhs, "lhs"), (rhs, "rhs"), (out, "out")))
    (outputs, output_step), inputs, *taps = rhs.axes
    window = window_axes({"window_size": [size for size, _ in taps], **attrs})
    groups = attrs["feature_group_count"] * attrs["batch_group_count"]
    per_group = outputs // groups
    depthwise = inputs[0] == 1 and per_group <= 2 < attrs["feature_group_count"]

    if depthwise or lhs.dtype != wide or any(w.low > 0 or w.high > 0 or w.lhs_dilate > 1 for w in window):
        grown = [_WHOLE, _WHOLE, *(w._replace(low=max(w.low, 0), high=max(w.high, 0)) for w in window)]
        padded = [(w.padded(size), step) for w, (size, step) in zip(grown, lhs.axes)]
        if extent(padded) > _MOST_GROWTH * (extent(lhs.axes) + extent(out.axes)):
            return False
        lhs = _padded_copy(launcher, lhs, wide, grown, features_minor=depthwise)
    (_, image_step), (_, feature_step), *space = lhs.axes
    lhs = lhs.shifted(sum(max(-w.low, 0) * step for w, (_, step) in zip(window, space)))
    rhs = rhs.shifted(sum((size - 1) * step for (size, step), flips in zip(taps, attrs["rhs_reversal"]) if flips))
    taps = [(size, -step if flips else step) for (size, step), flips in zip(taps, attrs["rhs_reversal"])]

    images, (_, out_feature_step), *positions = out.axes
    slides = [(count, w.stride * step) for (count, _), w, (_, step) in zip(positions, window, space)]
    reaches = [(w.size, w.rhs_dilate * step) for w, (_, step) in zip(window, space)]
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
    return True


def _padded_copy(launcher: Launcher, x: View, wide: DType, window: Sequence[WindowAxis], features_minor: bool) -> View:
    dims = tuple(w.padded(size) for w, (size, _) in zip(window, x.axes))
    order = sorted(range(len(dims)), key=lambda axis: (not (features_minor and axis == 1), x.axes[axis][1]))
    axes = [(size, stride * wide.itemsize) for size, stride in zip(dims, dense_strides(dims, tuple(order)))]
    nbytes = extent(axes) * wide.itemsize + 4 * launcher.unit.vector_bytes  # a depthwise tile reads whole vectors
    copy = View(launcher.shared_scratch(nbytes), wide, axes)
    if extent(axes) > extent(x.axes):
        launcher.launch(linked(launcher.unit, gemm_tasks.clear), [copy.pointer], nbytes, nbytes > _CLEARED_ALONE)
    inside = [(size, w.lhs_dilate * step) for w, (size, _), (_, step) in zip(window, x.axes, axes)]
    corner = sum(w.low * step for w, (_, step) in zip(window, axes))
    gemm.copy(launcher, x, copy.shifted(corner)._replace(axes=inside))
    return copy
