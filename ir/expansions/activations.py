"""The activations that cuBLAS and cuDNN apply to a product."""

from __future__ import annotations

import math

from .. import ops
from ..program.trace import Value
from .building import like, scaled

_GELU_CUBIC = 0.044715


def relu(x: Value) -> Value:
    return ops.maximum(x, like(0, x))


def relu6(x: Value) -> Value:
    return ops.clamp(like(0, x), x, like(6, x))


def leaky_relu(x: Value, slope: float) -> Value:
    return _where_positive(x, scaled(x, slope))


def elu(x: Value) -> Value:
    return _where_positive(x, ops.exponential_minus_one(x))


def silu(x: Value) -> Value:
    return ops.multiply(x, ops.logistic(x))


def exact_gelu(x: Value) -> Value:
    return _gated(x, ops.erf(scaled(x, math.sqrt(0.5))))


def tanh_gelu(x: Value) -> Value:
    cubic = ops.add(x, scaled(ops.multiply(ops.multiply(x, x), x), _GELU_CUBIC))
    return _gated(x, ops.tanh(scaled(cubic, math.sqrt(2 / math.pi))))


def _gated(x: Value, gate: Value) -> Value:
    return ops.multiply(x, scaled(ops.add(like(1, x), gate), 0.5))


def _where_positive(x: Value, otherwise: Value) -> Value:
    return ops.select(ops.compare(x, like(0, x), direction="GT"), x, otherwise)
