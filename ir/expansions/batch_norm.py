"""Batch normalization. Each operand but the arrays themselves holds one number for each feature."""

from __future__ import annotations

from typing import Any

from .. import ops
from ..core.registry import define
from ..ops.rules import require_axes, require_kind
from ..program.trace import Value
from ..support.errors import require
from ..types.shape import Shape
from .building import full, spread, total

_ATTRS = "epsilon: float", "feature_index: int"


def _vector_shape(x: Shape, *vectors: Shape, feature_index: int, **_: Any) -> Shape:
    require_kind(x, "f")
    require_axes([feature_index], x, "the feature index")
    wanted = x.with_dims([x.dims[feature_index]])
    require(all(map(wanted.is_compatible_with, vectors)), "each vector must have the shape {}", wanted)
    return wanted


def _inference_shape(x: Shape, *vectors: Shape, **attrs: Any) -> Shape:
    _vector_shape(x, *vectors, **attrs)
    return x


def _training_shape(x: Shape, *vectors: Shape, **attrs: Any) -> Shape:
    return Shape.tuple_of([x, *[_vector_shape(x, *vectors, **attrs)] * 2])


def _gradient_shape(x: Shape, *others: Shape, **attrs: Any) -> Shape:
    require(x.is_compatible_with(others[-1]), "the gradient must have the shape {}", x)
    return _training_shape(x, *others[:-1], **attrs)


class _Features:
    """Moves between an array and vectors that hold one number for each of its features."""

    def __init__(self, x: Value, epsilon: float, feature_index: int) -> None:
        self._x = x
        self._epsilon = epsilon
        self._axis = feature_index
        self._size = x.shape[feature_index]

    def spread(self, vector: Value) -> Value:
        return spread(vector, self._x.shape, [self._axis])

    def total(self, x: Value) -> Value:
        return total(x, *(axis for axis in range(x.ndim) if axis != self._axis))

    def mean(self, x: Value) -> Value:
        return ops.divide(self.total(x), full(x.size // max(self._size, 1), x.dtype, [self._size]))

    def deviation(self, variance: Value) -> Value:
        return self.spread(ops.sqrt(ops.add(variance, full(self._epsilon, variance.dtype, [self._size]))))

    def normalized(self, mean: Value, variance: Value) -> Value:
        return ops.divide(ops.subtract(self._x, self.spread(mean)), self.deviation(variance))


@define(
    "batch-norm-inference",
    "x: T, scale: T, offset: T, mean: T, variance: T -> y: T",
    *_ATTRS,
    shape=_inference_shape,
    expands=True,
)
def inference(x: Value, scale: Value, offset: Value, mean: Value, variance: Value, **attrs: Any) -> Value:
    """`scale * (x - mean) / sqrt(variance + epsilon) + offset`"""
    features = _Features(x, **attrs)
    return ops.add(ops.multiply(features.spread(scale), features.normalized(mean, variance)), features.spread(offset))


@define("batch-norm-training", "x: T, scale: T, offset: T -> y", *_ATTRS, shape=_training_shape, expands=True)
def training(x: Value, scale: Value, offset: Value, **attrs: Any) -> Value:
    """The normalized array, and the mean and the variance of each of its features."""
    features = _Features(x, **attrs)
    mean = features.mean(x)
    centered = ops.subtract(x, features.spread(mean))
    variance = features.mean(ops.multiply(centered, centered))
    return inference(x, scale, offset, mean, variance, **attrs), mean, variance


@define(
    "batch-norm-grad",
    "x: T, scale: T, mean: T, variance: T, gradient: T -> y",
    *_ATTRS,
    shape=_gradient_shape,
    expands=True,
)
def gradients(x: Value, scale: Value, mean: Value, variance: Value, gradient: Value, **attrs: Any) -> Value:
    """The gradients of the array, the scale and the offset."""
    features = _Features(x, **attrs)
    normalized = features.normalized(mean, variance)
    along = ops.multiply(gradient, normalized)
    residual = ops.subtract(gradient, features.spread(features.mean(gradient)))
    residual = ops.subtract(residual, ops.multiply(normalized, features.spread(features.mean(along))))
    gain = ops.divide(features.spread(scale), features.deviation(variance))
    return ops.multiply(gain, residual), features.total(along), features.total(gradient)
