"""cuDNN's convolutions. The window and the labels of a backward one are those of the forward one that it belongs to."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from .. import ops
from ..ops.products import accumulator_type
from ..program.trace import Value
from ..support.errors import Unsupported, require
from ..syntax.attributes import fields_of
from ..types.dtypes import BY_NAME, F32, KIND, S32, DType
from ..types.layout import inverse
from ..types.shape import Ints, array_shape
from . import activations
from .building import as_type, grouped, largest_magnitude, reshaped, saturated, scalar_like, scaled, spread, transposed
from .meanings import Written, enum_name, meaning

_MODES = ("kNone", "kSigmoid", "kRelu", "kRelu6", "kReluX", "kTanh", "kBandPass", "kElu", "kLeakyRelu", "kGeluExact")
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "kNone": lambda x: x,
    "kSigmoid": ops.logistic,
    "kRelu": activations.relu,
    "kRelu6": activations.relu6,
    "kTanh": ops.tanh,
    "kElu": activations.elu,
    "kGeluExact": activations.exact_gelu,
}
_NODE = re.compile(r"(\d+):\[(\w+)\](\w+)\(([\d,]*)\);")  # of a serialized graph: `30:[f32]scale(28);`
_UNARY_NODES = {"relu": activations.relu, "elu": activations.elu, "amax": largest_magnitude}
_BINARY_NODES = {"add": ops.add, "scale": ops.multiply, "invscale": ops.divide, "min": ops.minimum, "max": ops.maximum}


class _Axes:
    """How one of the three arrays holds (batch, feature, *space), or for the kernel (out, in, *space).

    An int8 array may have one more axis, which holds vectors of 4 or 32 adjacent features. Its label is `?`, or none.
    """

    def __init__(self, labels: str, roles: str, dims: Sequence[int]) -> None:
        labels = labels.ljust(len(dims), "?")
        roles += "0123456789"[: len(labels.replace("?", "")) - 2]
        require(sorted(labels.replace("?", "", 1)) == sorted(roles), "the labels {} do not fit its arrays", labels)
        self._dims = dims
        self._groups = [[labels.index(role)] for role in roles]
        self._groups[1] += [labels.index("?")] if "?" in labels else []
        self.sizes = tuple(math.prod(dims[axis] for axis in group) for group in self._groups)

    def gathered(self, x: Value) -> Value:
        return grouped(x, *self._groups)

    def scattered(self, x: Value) -> Value:
        require(tuple(x.shape) == self.sizes, "it gives the sizes {}, not {}", list(x.shape), list(self.sizes))
        order = [axis for group in self._groups for axis in group]
        return transposed(reshaped(x, *(self._dims[axis] for axis in order)), *inverse(order))


class _CudnnConvolution:
    """A forward convolution of an input with a kernel, given the sizes of those and of its output."""

    def __init__(self, written: Written, *dims: Sequence[int]) -> None:
        self.config = written.config("cudnn_conv_backend_config")
        self.is_reordered = bool(self.config.get("reordered_int8_nchw_vect"))
        labels = re.split("_|->", written.texts["dim_labels"])
        self.input, self.kernel, self.output = map(_Axes, labels, ("bf", "oi", "bf"), dims)
        field = next(field for field in fields_of(ops.convolution) if field.key == "window")
        self.window = dict(zip(field.names, field.read(written.texts.get("window", "{}"))))
        del self.window["window_size"]
        self.groups = int(written.texts.get("feature_group_count", 1))
        require(int(written.texts.get("batch_group_count", 1)) == 1, "cuDNN has no groups of the batch")
        shapes = (array_shape(F32, self.input.sizes), array_shape(F32, self.kernel.sizes))
        found = ops.convolution.infer(shapes, self._attrs(F32, feature_group_count=self.groups))[1].dims
        require(found == self.output.sizes, "its output has the sizes {}, not {}", found, self.output.sizes)

    def _attrs(self, dtype: DType, **changes: Any) -> dict[str, Any]:
        axes = tuple(range(len(self.input.sizes)))
        return {"dtype": dtype, "lhs_spec": axes, "rhs_spec": axes, "out_spec": axes, **self.window, **changes}

    def run(self, lhs: Value, rhs: Value, **changes: Any) -> Value:
        """The result is in the type that it is summed in, and scaled as the config says."""
        dtype = S32 if KIND[lhs.dtype] in "iu" else accumulator_type(lhs.dtype, rhs.dtype, lhs.dtype)
        y = ops.convolution(lhs, rhs, **self._attrs(dtype, **changes))
        scale = float(self.config.get("conv_result_scale", 1))
        return y if scale == 1 else scaled(_inexact(y), scale)

    def forward(self, x: Value, kernel: Value) -> Value:
        kernel = _kernel_in_order(kernel, *self.kernel.sizes) if self.is_reordered else self.kernel.gathered(kernel)
        return self.run(self.input.gathered(x), kernel, feature_group_count=self.groups)

    def extents(self) -> list[tuple[int, ...]]:
        """For each spatial axis: the dilated lengths of the input, the kernel and the output, and the low padding."""
        window = self.window
        return list(
            zip(
                _dilated(self.input.sizes, window["lhs_dilate"]),
                _dilated(self.kernel.sizes, window["rhs_dilate"]),
                _dilated(self.output.sizes, window["window_stride"]),
                window["pad_low"],
            )
        )


def _kernel_in_order(kernel: Value, outputs: int, inputs: int, height: int, width: int) -> Value:
    """XLA may split an int8 kernel's outputs as [a, 4, 2] and its inputs as [b, 8, 4], and mix those axes."""
    parts = reshaped(kernel, inputs // 32, height, width, outputs // 8, 2, 8, 4, 4)
    return grouped(parts, [3, 6, 4], [0, 5, 7], [1], [2])


def _bias_in_order(bias: Value) -> Value:
    return grouped(reshaped(bias, bias.size // 32, 2, 4, 4), [0, 2, 1, 3])


def _dilated(sizes: Ints, steps: Ints) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(sizes[2:], steps)]


def _inexact(x: Value) -> Value:
    return as_type(x, F32) if KIND[x.dtype] in "iu" else x


def _finished(written: Written, axes: _Axes, y: Value) -> Value:
    return written.with_workspace(axes.scattered(saturated(y, written.results[0].dtype)))


@meaning("__cudnn$convForward")
def _forward(written: Written, x: Value, kernel: Value) -> Value:
    convolution = _CudnnConvolution(written, x.shape, kernel.shape, written.results[0].dims)
    return _finished(written, convolution.output, convolution.forward(x, kernel))


@meaning("__cudnn$convBiasActivationForward")
def _fused(written: Written, x: Value, kernel: Value, bias: Value, side_input: Value | None = None) -> Value:
    """`activation(conv_result_scale * convolution + side_input_scale * side_input + bias)`"""
    convolution = _CudnnConvolution(written, x.shape, kernel.shape, written.results[0].dims)
    config = convolution.config
    y = _inexact(convolution.forward(x, kernel))
    if side_input is not None and (scale := float(config.get("side_input_scale", 0))):
        y = ops.add(y, scaled(as_type(convolution.output.gathered(side_input), y.dtype), scale))
    bias = _bias_in_order(bias) if convolution.is_reordered else reshaped(bias, y.shape[1])
    y = ops.add(y, spread(as_type(bias, y.dtype), y.shape, [1]))
    mode = enum_name(config.get("activation_mode", 0), _MODES)
    if mode == "kLeakyRelu":
        y = activations.leaky_relu(y, float(config.get("leakyrelu_alpha", 0)))
    elif mode in _ACTIVATIONS:
        y = _ACTIVATIONS[mode](y)
    else:
        raise Unsupported(f"the activation {mode} is unknown")
    return _finished(written, convolution.output, y)


@meaning("__cudnn$convForwardGraph")
def _with_graph(written: Written, x: Value, kernel: Value, *others: Value) -> Value:
    """Elementwise nodes follow the convolution. One that lacks an operand in the graph takes the call's next one."""
    convolution = _CudnnConvolution(written, x.shape, kernel.shape, written.results[0].dims)
    remaining = list(others)
    values: dict[str, Value] = {}
    maxima = []
    y = None
    for number, type_name, name, listed in _NODE.findall(convolution.config["serialized_graph"]):
        operands = [_at_least_f32(values[other]) for other in listed.split(",") if other]
        if name == "conv":
            value = convolution.output.scattered(convolution.forward(x, kernel))
        elif name in _BINARY_NODES:
            operands += [_like(remaining.pop(0), operands[0])] if len(operands) == 1 else []
            value = _BINARY_NODES[name](*operands)
        elif name in _UNARY_NODES:
            value = _UNARY_NODES[name](*operands)
        else:
            raise Unsupported(f"the node {name} of its graph is unknown")
        values[number] = saturated(value, BY_NAME[type_name])
        if name == "amax":
            maxima.append(values[number])
        else:
            y = values[number]
    require(y is not None and not remaining, "its graph does not fit its operands")
    return written.with_workspace(y, *maxima)


def _at_least_f32(x: Value) -> Value:
    return as_type(x, accumulator_type(x.dtype, x.dtype, F32))


def _like(operand: Value, x: Value) -> Value:
    return scalar_like(operand, x) if operand.size == 1 else as_type(operand, x.dtype)


@meaning("__cudnn$convBackwardInput")
def _input_gradient(written: Written, gradient: Value, kernel: Value) -> Value:
    """The gradient, dilated by the strides, is convolved with the kernel reversed and with its features swapped."""
    convolution = _CudnnConvolution(written, written.results[0].dims, kernel.shape, gradient.shape)
    window = convolution.window
    groups = convolution.groups
    outputs, inputs, *taps = convolution.kernel.sizes
    by_group = reshaped(convolution.kernel.gathered(kernel), groups, outputs // groups, inputs, *taps)
    swapped = grouped(by_group, [0, 2], [1], *([axis] for axis in range(3, by_group.ndim)))
    y = convolution.run(
        convolution.output.gathered(gradient),
        swapped,
        feature_group_count=groups,
        window_stride=window["lhs_dilate"],
        lhs_dilate=window["window_stride"],
        rhs_reversal=tuple(1 - flips for flips in window["rhs_reversal"]),
        pad_low=tuple(kernel - 1 - low for _, kernel, _, low in convolution.extents()),
        pad_high=tuple(x + low - output for x, _, output, low in convolution.extents()),
    )
    return _finished(written, convolution.input, y)


@meaning("__cudnn$convBackwardFilter")
def _kernel_gradient(written: Written, x: Value, gradient: Value) -> Value:
    """The input is convolved with the gradient, and the sum runs over the batch in place of the features."""
    convolution = _CudnnConvolution(written, x.shape, written.results[0].dims, gradient.shape)
    window = convolution.window
    swapped = (1, 0, *range(2, len(convolution.input.sizes)))
    y = convolution.run(
        convolution.input.gathered(x),
        convolution.output.gathered(gradient),
        lhs_spec=swapped,
        rhs_spec=swapped,
        out_spec=swapped,
        batch_group_count=convolution.groups,
        window_stride=window["rhs_dilate"],
        rhs_dilate=window["window_stride"],
        rhs_reversal=(0,) * len(window["rhs_reversal"]),
        pad_high=tuple(output + kernel - 1 - x - low for x, kernel, output, low in convolution.extents()),
    )
    if reversed_axes := tuple(axis for axis, flips in enumerate(window["rhs_reversal"], 2) if flips):
        y = ops.reverse(y, dimensions=reversed_axes)
    return _finished(written, convolution.kernel, y)
