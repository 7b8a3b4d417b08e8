"""cuDNN's fused attention, and its gradient. Inside, every array has the axes (batch, head, position, feature)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import ops
from ..program.trace import Value
from ..support.errors import Unsupported, require
from ..types.dtypes import F32, PRED, S32
from ..types.shape import Shape
from .building import as_type, full, like, positions, product, reduced, reshaped, scaled, spread, total, transposed
from .meanings import Written, dot_dimensions, enum_name, meaning

_MASKS = ("NO_MASK", "PADDING", "CAUSAL", "PADDING_CAUSAL")
_POSITION = 2
_FEATURE = 3


@meaning("__cudnn$fmhaSoftmax", "__cudnn$fmhaScaleBiasSoftmax")
def _attention(written: Written, query: Value, key: Value, value: Value, *others: Value) -> Value:
    """In training it also gives the logarithm of each softmax's denominator, for the gradient to use."""
    config = _config(written)
    query = _in_order(query, config["bmm1_dot_dimension_numbers"], "lhs", contracting=_FEATURE)
    key = _in_order(key, config["bmm1_dot_dimension_numbers"], "rhs", contracting=_FEATURE)
    value = _in_order(value, config["bmm2_dot_dimension_numbers"], "rhs", contracting=_POSITION)
    bias, lengths = (others[0], others[1:]) if "Bias" in written.name else (None, others)
    scores, is_seen = _scores(config, query, key, bias, lengths)
    highest = reduced(ops.maximum, _masked(scores, is_seen, -math.inf), -math.inf, [3])
    powers = _masked(ops.exponential(ops.subtract(scores, _along_rows(highest, scores))), is_seen, 0)
    sums = total(powers, 3)
    weights = _masked(ops.divide(powers, _along_rows(sums, scores)), is_seen, 0)
    output = _product(weights, 3, _for_each_head(value, query), _POSITION)
    statistics = [ops.add(highest, ops.log(sums))] if len(written.results) == 3 else []
    return written.with_workspace(as_type(output, written.results[0].dtype), *statistics)


@meaning("__cudnn$fmhaSoftmaxBackward", "__cudnn$fmhaScaleBiasSoftmaxBackward")
def _gradients(
    written: Written, query: Value, key: Value, value: Value, statistics: Value, gradient: Value, *others: Value
) -> Value:
    """Those of the query, the key, the value and perhaps the bias."""
    config = _config(written)
    bias, (output, *lengths) = (others[0], others[1:]) if "Bias" in written.name else (None, others)
    query = _in_order(query, config["bmm1_grad_gemm1_dot_dimension_numbers"], "rhs", contracting=_POSITION)
    key = _in_order(key, config["bmm1_grad_gemm2_dot_dimension_numbers"], "rhs", contracting=_POSITION)
    value = _in_order(value, config["bmm2_grad_gemm2_dot_dimension_numbers"], "rhs", contracting=_FEATURE)
    gradient, output = (
        _in_order(x, config["bmm2_grad_gemm1_dot_dimension_numbers"], "rhs", contracting=_POSITION)
        for x in (gradient, output)
    )
    scores, is_seen = _scores(config, query, key, bias, lengths)
    weights = _masked(ops.exponential(ops.subtract(scores, _along_rows(statistics, scores))), is_seen, 0)
    of_weights = _product(gradient, _FEATURE, _for_each_head(value, query), _FEATURE)
    mean = total(ops.multiply(as_type(gradient, F32), as_type(output, F32)), _FEATURE)
    of_scores = _masked(ops.multiply(weights, ops.subtract(of_weights, _along_rows(mean, scores))), is_seen, 0)
    scale = float(config.get("fmha_scale", 1))
    found = [
        scaled(_product(of_scores, 3, _for_each_head(key, query), _POSITION), scale),
        scaled(_product(of_scores, 2, query, _POSITION), scale),
        _product(weights, 2, gradient, _POSITION),
        of_scores,
    ]
    return written.with_workspace(*map(_summed_to, found, written.results[:-1]))


def _config(written: Written) -> dict[str, Any]:
    config = written.config("cudnn_fmha_backend_config")
    is_packed = int(config.get("max_seg_per_batch", 0)) > 1 or config.get("is_paged_attention")
    if written.callees or is_packed or float(config.get("dropout_rate", 0)):
        raise Unsupported("it has dropout, packed or paged sequences, or a function that changes the scores")
    return config


def _in_order(x: Value, numbers: dict[str, Any], side: str, contracting: int) -> Value:
    """The dimension numbers of a product that `x` takes part in tell its axes."""
    dims = dot_dimensions(numbers)
    batch, (contracted,) = dims[f"{side}_batch_dims"], dims[f"{side}_contracting_dims"]
    (free,) = set(range(x.ndim)) - {*batch, contracted}
    return transposed(x, *batch, *((free, contracted) if contracting == _FEATURE else (contracted, free)))


def _product(lhs: Value, lhs_axis: int, rhs: Value, rhs_axis: int) -> Value:
    return product(as_type(lhs, F32), as_type(rhs, F32), F32, ([lhs_axis], [rhs_axis]), batch=2)


def _for_each_head(x: Value, query: Value) -> Value:
    """Adjacent heads of the query may share one of the key and the value."""
    batch, heads, *rest = x.shape
    shared = spread(x, (batch, heads, query.shape[1] // heads, *rest), (0, 1, 3, 4))
    return reshaped(shared, batch, query.shape[1], *rest)


def _summed_to(x: Value, shape: Shape) -> Value:
    """The gradient of an array that several heads, or the whole batch, share."""
    batch, heads, *rest = shape.dims
    parts = reshaped(x, batch, x.shape[0] // batch, heads, x.shape[1] // heads, *rest)
    return as_type(total(parts, 1, 3), shape.dtype)


def _along_rows(x: Value, scores: Value) -> Value:
    return spread(x, scores.shape, range(3))


def _masked(x: Value, is_seen: Value, otherwise: float) -> Value:
    return ops.select(is_seen, x, like(otherwise, x))


def _scores(
    config: dict[str, Any], query: Value, key: Value, bias: Value | None, lengths: Sequence[Value]
) -> tuple[Value, Value]:
    """The score of each query for each key, and whether the mask lets it see that key."""
    scores = _product(query, _FEATURE, _for_each_head(key, query), _FEATURE)
    scores = scaled(scores, float(config.get("fmha_scale", 1)))
    dims = scores.shape
    if bias is not None:
        scores = ops.add(scores, spread(as_type(bias, F32), dims, range(4)))
    mask = enum_name(config.get("mask_type", 0), _MASKS)
    if mask not in _MASKS:
        raise Unsupported(f"the mask {mask} is unknown")
    require(len(lengths) == 2 * ("PADDING" in mask), "its operands do not fit the mask {}", mask)
    row, column = positions(dims, 2), positions(dims, 3)
    bounds = [(at, "LT", spread(length, dims, [0])) for at, length in zip((row, column), lengths)]
    if "CAUSAL" in mask or config.get("is_causal_mask"):
        bounds.append((column, "LE", row))
    if (window := int(config.get("sliding_window_length", 0))) > 0:
        bounds.append((ops.subtract(row, column), "LT", full(window, S32, dims)))
    is_seen = full(True, PRED, dims)
    for x, direction, bound in bounds:
        is_seen = ops.and_(is_seen, ops.compare(x, bound, direction=direction))
    return scores, is_seen
