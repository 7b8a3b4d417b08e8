"""How JAX lowers, for us, the ops that it cannot lower for a CPU or would lower to a slow form."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.interpreters import mlir

from .private_names import private

RAGGED_DOT = "minormajor.ragged_dot"  # a custom call, since CHLO's own op refuses some forms that JAX allows
_INLINES_THREEFRY = (0, 11)
_THREEFRY = "jax._src.random.threefry2x32"  # `jax.extend` has the primitive too, but takes long to import


def _portable_rules() -> Iterator[tuple[Any, Any]]:
    """XLA can run what these write."""
    if scaled_matmul := private("jax._src.cudnn.scaled_matmul_stablehlo:_scaled_matmul_p_wrapper"):
        yield scaled_matmul, mlir.lower_fun(_scaled_matmul, multiple_results=True)
    # JAX 0.12 writes Threefry out at each use. Its twin stays a function, which `threefry.py` can make one op.
    lower_threefry = private(f"{_THREEFRY}:_threefry2x32_cpu_lowering_rule")
    if lower_threefry and (threefry := private(f"{_THREEFRY}:threefry2x32_p")):
        twin = type(threefry)(threefry.name)
        twin.multiple_results = True
        twin.def_effectful_abstract_eval(threefry.abstract_eval)
        mlir.register_lowering(twin, lower_threefry, inline=False)
        yield threefry, mlir.lower_fun(twin.bind, multiple_results=True)


def _rules_for_import() -> Iterator[tuple[Any, Any]]:
    if lower_dot := private("jax._src.lax.lax:_dot_general_lower"):  # the CPU's rule refuses most algorithms
        yield jax.lax.dot_general_p, lower_dot
    ragged_dot = private("jax._src.lax.lax:ragged_dot_general_p")
    if ragged_dot and (dense := private("jax._src.lax.lax:_ragged_dot_general_impl")):
        yield ragged_dot, functools.partial(_lower_ragged_dot, dense)


def _lower_ragged_dot(dense: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    """JAX's `dense` form multiplies every row by every group's matrix."""
    (result,) = context.avals_out
    numbers = params["ragged_dot_dimension_numbers"]
    contracting, batch = numbers.dot_dimension_numbers
    axes = {
        "lhs_contracting_dims": contracting[0],
        "rhs_contracting_dims": contracting[1],
        "lhs_batch_dims": batch[0],
        "rhs_batch_dims": batch[1],
        "lhs_ragged_dims": numbers.lhs_ragged_dimensions,
        "rhs_group_dims": numbers.rhs_group_dimensions,
    }
    call = jax.ffi.ffi_call(RAGGED_DOT, jax.ShapeDtypeStruct(result.shape, result.dtype))
    text = json.dumps({name: list(map(int, listed)) for name, listed in axes.items()})
    has_algorithm = isinstance(params["precision"], jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset)
    if has_algorithm or params.get("group_offset") is not None:
        return mlir.lower_fun(dense, multiple_results=False)(context, *operands, **params)
    return mlir.lower_fun(lambda *arrays: call(*arrays, axes=text), multiple_results=False)(context, *operands)


def _scaled_matmul(lhs: Any, rhs: Any, lhs_scale: Any, rhs_scale: Any, *, preferred_element_type: Any) -> list[Any]:
    """[batch, m, k] times [batch, n, k], which JAX lowers only for a GPU. Each scale serves a block along k."""

    def widened(x: Any, scales: Any) -> Any:
        blocks = x.astype(preferred_element_type).reshape(*scales.shape, x.shape[-1] // max(scales.shape[-1], 1))
        return (blocks * scales.astype(preferred_element_type)[..., None]).reshape(x.shape)

    return [widened(lhs, lhs_scale) @ widened(rhs, rhs_scale).mT]


_PORTABLE_RULES = tuple(_portable_rules())
IMPORT_RULES: Any = (*_PORTABLE_RULES, *_rules_for_import())


def lower_for_the_switch() -> None:
    """In every program that JAX lowers for the CPU from now on, some of which XLA will run."""
    for primitive, rule in _PORTABLE_RULES:
        if jax.__version_info__ >= _INLINES_THREEFRY or primitive.name != "threefry2x32":
            mlir.register_lowering(primitive, rule, platform="cpu")
