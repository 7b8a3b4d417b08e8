"""cuBLAS's products: `activation(alpha * dot(a, b) + beta * c + bias)`, rounded once to the result's type."""

from __future__ import annotations

import math
from typing import Any

from .. import ops
from ..ops.products import accumulator_type
from ..program.trace import Value
from ..support.errors import Unsupported, require
from ..syntax.attributes import operand_type
from ..types.dtypes import KIND, DType
from ..types.layout import inverse
from ..types.shape import Shape, order_of
from . import activations
from .building import as_type, largest_magnitude, reshaped, saturated, scalar_like, scaled, spread, transposed
from .meanings import Written, dot_dimensions, enum_name, meaning

_F8 = "__cublas$lt$matmul$f8"
_EPILOGUES = ("DEFAULT", "BIAS", "RELU", "BIAS_RELU", "GELU", "GELU_AUX", "BIAS_GELU", "BIAS_GELU_AUX")
_ACTIVATIONS = {"RELU": activations.relu, "GELU": activations.tanh_gelu, "SILU": activations.silu}


@meaning("__cublas$gemm", "__cublas$lt$matmul", _F8)
def _gemm(written: Written, lhs: Value, rhs: Value, *others: Value) -> Value:
    """The other operands are `c` if beta is not 0, an f8 product's scales, and the bias if the epilogue has one."""
    config = written.config("gemm_backend_config")
    result = written.results[0]
    epilogue = enum_name(config.get("epilogue", 0), _EPILOGUES)
    parts = epilogue.split("_")
    if not set(parts) <= {"DEFAULT", "BIAS", "AUX", *_ACTIVATIONS}:
        raise Unsupported(f"the epilogue {epilogue} is unknown")
    beta = float(config.get("beta", 0))
    scales = [x for x in others if written.name == _F8 and not x.ndim]
    addends = [x for x in others if written.name != _F8 or x.ndim]
    wanted = bool(beta) + ("BIAS" in parts)
    require(len(addends) == wanted, "beta={} and the epilogue {} add {} operand(s)", beta, epilogue, wanted)
    require(written.name != _F8 or len(scales) >= 2, "it needs a scalar scale for each factor")

    y = _product(lhs, rhs, result.dtype, config)
    for scale in scales[:2]:
        y = ops.multiply(y, scalar_like(scale, y))
    if beta:
        y = ops.add(y, scaled(as_type(addends[0], y.dtype), beta))
    if "BIAS" in parts:
        laid_out = [shape for shape in written.operand_shapes if shape.rank][-1]
        bias = _along_minor_axes(addends[-1], laid_out, result)
        y = ops.add(y, as_type(bias, y.dtype))
    extra = [as_type(y, written.results[1].dtype)] if "AUX" in parts else []
    for name in filter(_ACTIVATIONS.__contains__, parts):
        y = _ACTIVATIONS[name](y)
    if config.get("damax_output"):
        extra.append(as_type(largest_magnitude(y), written.results[1].dtype))
    if len(scales) > 2 and result.dtype.itemsize == 1:
        y = ops.multiply(y, scalar_like(scales[-1], y))
    return written.with_workspace(saturated(y, result.dtype), *extra)


def _product(lhs: Value, rhs: Value, dtype: DType, config: dict[str, Any]) -> Value:
    """`alpha * dot(lhs, rhs)`, in the type that it is summed in."""
    require("dot_dimension_numbers" in config, "its backend_config has no dot_dimension_numbers")
    dims = dot_dimensions(config["dot_dimension_numbers"])
    algorithm = str(config.get("precision_config", {}).get("algorithm", ""))
    if (rounded := operand_type(algorithm.lower().removeprefix("alg_"))) and KIND[lhs.dtype] == "f":
        lhs, rhs = as_type(lhs, rounded), as_type(rhs, rounded)
    lhs = _with_batch(lhs, "lhs", [rhs.shape[axis] for axis in dims["rhs_batch_dims"]], dims)
    rhs = _with_batch(rhs, "rhs", [lhs.shape[axis] for axis in dims["lhs_batch_dims"]], dims)
    y = ops.dot(lhs, rhs, dtype=accumulator_type(lhs.dtype, rhs.dtype, dtype), **dims)
    alpha = complex(float(config.get("alpha_real", 1)), float(config.get("alpha_imag", 0)))
    return scaled(y, alpha if KIND[y.dtype] == "c" else alpha.real)


def _with_batch(x: Value, side: str, batch: list[int], dims: dict[str, tuple[int, ...]]) -> Value:
    """A factor with no batch axes serves the whole batch. Edits `dims` to match."""
    if dims[f"{side}_batch_dims"] or not batch:
        return x
    dims[f"{side}_batch_dims"] = tuple(range(len(batch)))
    dims[f"{side}_contracting_dims"] = tuple(axis + len(batch) for axis in dims[f"{side}_contracting_dims"])
    return spread(x, (*batch, *x.shape), range(len(batch), len(batch) + x.ndim))


def _along_minor_axes(bias: Value, laid_out: Shape, result: Shape) -> Value:
    """cuBLAS adds the bias to each row of a row-major result, and to each column of a column-major one."""
    order = order_of(result)
    sizes = [result.dims[axis] for axis in order]
    count = next((count for count in range(result.rank + 1) if math.prod(sizes[:count]) == bias.size), None)
    require(count is not None, "a bias of {} elements does not fit the minor axes of {}", bias.size, result)
    axes = order[:count][::-1]
    in_memory = reshaped(transposed(bias, *order_of(laid_out)[::-1]), *(result.dims[axis] for axis in axes))
    in_order = transposed(in_memory, *inverse([sorted(axes).index(axis) for axis in axes]))
    return spread(in_order, result.dims, sorted(axes))
