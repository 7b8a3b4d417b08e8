"""What the custom calls in other people's programs stand for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..core import regions
from ..core.registry import Attrs, Op, Registry, op_serving
from ..ops.lapack import ROUTINES
from ..signatures.signature import Signature
from ..support.callbacks import CallbackKernel
from ..support.errors import Unsupported, require
from ..types.convert import widen
from ..types.shape import TOKEN, Shape, order_of
from .trace import Tracer, Value, instruction_of, type_of, unpack

# These say where a value should live, or what may be assumed of it. On one device they change nothing.
_PLACEMENTS = ("MoveToDevice", "MoveToHost", "Sharding", "annotate_device_placement", "xla.sdy.FuncResultSharding")
_ANNOTATIONS = (*_PLACEMENTS, "AssumeGatherIndicesInBound")
_ELEMENTWISE = {
    f"mhlo.{op.name}": op
    for op in (ops.acos, ops.acosh, ops.asin, ops.asinh, ops.atanh, ops.cosh, ops.erf, ops.sinh, ops.tan)
}
_PORTABLE_LAPACK = {"Qr": "geqrf", "ProductOfElementaryHouseholderReflectors": "orgqr"}
_SVDS = {op.target: op for (name, _), op in ROUTINES.items() if name in ("gesdd", "gesvd")}

PYTHON_CALLBACK = "xla_ffi_python_cpu_callback"
_ANY_ARRAYS = Signature(["arrays: Ts"], [], ["Ts: list(type) >= 0"])


class UnknownTarget(Unsupported):
    """No op serves a custom call."""


def custom_call(
    target: str, operands: Sequence[Value], result_shape: Shape, config: Attrs, registry: Registry
) -> Value:
    """Apply the op behind a custom call, whose backend config holds these plain values. Several results are a tuple."""
    result = _dispatch(target, operands, result_shape, dict(config), registry)
    found = type_of(result)
    if result_shape.is_tuple and len(result_shape.elements) == 1 and not found.is_tuple:
        result = ops.tuple_(result)
        found = Shape.tuple_of([found])
    require(
        found.is_compatible_with(result_shape), "the custom call {!r} gives {}, not {}", target, found, result_shape
    )
    return result


def _dispatch(
    target: str, operands: Sequence[Value], result: Shape, config: dict[str, Any], registry: Registry
) -> Value:
    leaves = result.leaves()
    first = type_of(operands[0]) if operands else None
    if target == "LayoutConstraint" and "order" not in config and not result.is_tuple and result.dims is not None:
        return ops.layout_constraint(*operands, order=order_of(result))
    if target in _SVDS and config.get("mode") == ord("N") and len(leaves) == 5:
        return _singular_values(_SVDS[target], operands, leaves)
    if op := op_serving(registry, target):
        return op(*operands, **config)
    if target in _ANNOTATIONS and first:
        return operands[0] if len(operands) == 1 else ops.tuple_(*operands)
    if target in _ELEMENTWISE:
        return _ELEMENTWISE[target](*operands)
    if first and (op := ROUTINES.get((_PORTABLE_LAPACK.get(target, ""), first.dtype))):
        return op(*operands)
    if target in ("TopK", "mhlo.topk") and len(leaves) == 2 and leaves[0].rank:
        return ops.topk(*operands, k=config.get("k", leaves[0].dim(-1)), largest=config.get("largest", True))
    if target == "ApproxTopK" and len(operands) == 4 and len(leaves) == 2:
        return _approximate_top_k(operands, leaves[0], config.get("reduction_dim", -1))
    if target in ("AllocateBuffer", "GetRngSeed") and result.is_static and not result.is_tuple:  # any value will do
        return ops.broadcast(np.zeros((), result.dtype), dims=result.dims, dimensions=())
    if target == "dce_sink":
        return ops.tuple_()
    if target == PYTHON_CALLBACK:
        raise Unsupported(
            f"the custom call {target!r} calls a Python function that StableHLO does not hold: use mm.from_jax"
        )
    raise UnknownTarget(f"no op serves the custom call {target!r}: register one with `target={target!r}`")


def python_callback(
    function: Callable[..., Sequence[Any]], operands: Sequence[Value], results: Sequence[Shape], has_effects: bool
) -> list[Value]:
    """Call a function on the host, which may keep its arguments. It takes and gives None for each token.

    Ops with effects run in the program's order, so the op needs no token: each is handed on as it came.
    """
    are_tokens = [type_of(x) == TOKEN for x in operands]
    shape = Shape.tuple_of(result for result in results if result != TOKEN)

    kernel = CallbackKernel(function, are_tokens, [result == TOKEN for result in results])
    op = Op(PYTHON_CALLBACK, _ANY_ARRAYS, lambda *_, **__: shape, kernel, target=PYTHON_CALLBACK, stateful=has_effects)
    values = iter(unpack(op(*(x for x, is_token in zip(operands, are_tokens) if not is_token))))
    tokens = itertools.compress(operands, are_tokens)
    return [next(tokens if result == TOKEN else values) for result in results]


def _singular_values(svd: Op, operands: Sequence[Value], results: Sequence[Shape]) -> Value:
    """JAX declares vectors that nothing fills, either thin or full. Full ones may be far larger than the matrix."""
    matrix, values, _, _, info = unpack(svd(*operands, mode=ord("N"), thin=True))
    vectors = (ops.broadcast(np.zeros((), x.dtype), dims=x.dims, dimensions=()) for x in results[2:4])
    return ops.tuple_(matrix, values, *vectors, info)


def _approximate_top_k(operands: Sequence[Value], result: Shape, axis: int) -> Value:
    """The exact answer, as on XLA's CPU. The initial value, which loses to every element, tells which end is wanted."""
    x, positions, worst, _ = operands
    init = regions.scalar_constant(instruction_of(worst)) if isinstance(worst, Tracer) else worst
    if init is None or not isinstance(positions, Tracer) or regions.iota_axis(instruction_of(positions)) != axis:
        raise Unsupported("the custom call 'ApproxTopK' needs an iota for its indices, and a constant initial value")
    swap = list(range(type_of(x).rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    best = ops.topk(ops.transpose(x, dimensions=swap), k=result.dim(axis), largest=bool(np.signbit(widen(init))))
    return ops.tuple_(*(ops.transpose(part, dimensions=swap) for part in unpack(best)))
