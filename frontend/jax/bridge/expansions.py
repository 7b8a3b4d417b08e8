"""StableHLO that is no single op of ours: dynamic ops, older spellings, composites and custom calls."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ....ir import ops
from ....ir.core.graph import Instruction
from ....ir.core.registry import DEFAULT, ignores_config, op_serving
from ....ir.expansions.block_scaling import scaled_dot
from ....ir.expansions.building import as_type
from ....ir.expansions.ragged import ragged_dot
from ....ir.ops.deferred import size_value
from ....ir.program.custom_calls import PYTHON_CALLBACK, custom_call, python_callback
from ....ir.program.size_values import size_values
from ....ir.program.trace import Value, current_trace, instruction_of, type_of
from ....ir.support.errors import Unsupported, require
from ....ir.types.bounds import is_symbolic, limits
from ....ir.types.dtypes import BY_NAME, S32
from ....ir.types.shape import Shape
from ....ir.types.tuples import one_or_tuple
from ...graphs.arrays.promotion import choose
from . import internals
from .importer import Importer, UnknownSize, rule
from .internals import Operation
from .lowerings import RAGGED_DOT


def _values(x: Instruction) -> tuple[Any, ...] | None:
    trace = current_trace()
    return size_values(x, trace and trace.all_captures())


def _folded(sizes: Value | Instruction) -> tuple[Any, ...]:
    if (found := _values(sizes if isinstance(sizes, Instruction) else instruction_of(sizes))) is None:
        raise UnknownSize("a dynamic op's sizes must fold to constants, but these depend on an argument")
    return found


def _bounds(shape: Shape) -> list[int]:
    return [-1 if limit is None else limit for limit in limits(shape)]


@rule("dynamic_broadcast_in_dim", "dynamic_iota")
def _dynamic_result(importer: Importer, op: Operation, *operands: Value) -> Value:
    (result,) = op.shapes
    name = op.name.split("_")[1]
    dims = result.dims if result.is_static else _folded(operands[-1])
    return importer.by_table(op, *operands[:-1], name=name, dims=dims)


@rule("rng")
def _rng(importer: Importer, op: Operation, a: Value, b: Value, sizes: Value) -> Value:
    return ops.rng(a, b, distribution=f"rng_{op.attrs['rng_distribution'].lower()}", dims=_folded(sizes))


@rule("dynamic_gather")
def _dynamic_gather(importer: Importer, op: Operation, x: Value, indices: Value, sizes: Value) -> Value:
    return importer.by_table(op, x, indices, name="gather", slice_sizes=_folded(sizes))


@rule("dynamic_conv")
def _dynamic_conv(importer: Importer, op: Operation, lhs: Value, rhs: Value, padding: Value) -> Value:
    edges = _folded(padding)
    return importer.by_table(op, lhs, rhs, name="convolution", pad_low=edges[::2], pad_high=edges[1::2])


@rule("dynamic_pad")
def _dynamic_pad(importer: Importer, op: Operation, x: Value, value: Value, *amounts: Value) -> Value:
    low, high, interior = map(_folded, amounts)
    return ops.pad(x, value, low=low, high=high, interior=interior)


@rule("dynamic_reshape")
def _dynamic_reshape(importer: Importer, op: Operation, x: Value, sizes: Value) -> Value:
    (result,) = op.shapes
    if result.is_static:
        return ops.reshape(x, dims=result.dims)
    if result.dims is None or None in limits(result) or _values(instruction_of(sizes)) is not None:
        return ops.reshape(x, dims=_folded(sizes))
    return ops.dynamic_reshape(x, *(as_type(sizes[axis], S32) for axis in range(result.rank)), bounds=_bounds(result))


@rule("real_dynamic_slice")
def _real_dynamic_slice(importer: Importer, op: Operation, x: Value, starts: Value, ends: Value, steps: Value) -> Value:
    """The start need not fold if the result's sizes are known, or if the limit is written as the start plus them."""
    (result,) = op.shapes
    strides = _folded(steps)
    end = instruction_of(ends)
    is_sum = end.op is ops.add and end.operands[0] is instruction_of(starts)
    if set(strides) == {1} and (result.is_static or is_sum):
        sizes = result.dims if result.is_static else _folded(end.operands[1])
        return ops.dynamic_slice(x, *(starts[axis] for axis in range(x.ndim)), dynamic_slice_sizes=sizes)
    return ops.slice_(x, starts=_folded(starts), limits=_folded(ends), strides=strides)


@rule("get_dimension_size")
def _get_dimension_size(importer: Importer, op: Operation, x: Value) -> Value:
    axis = op.attrs["dimension"]
    return ops.get_dimension_size(x, dimension=axis) if x.shape[axis] is None else size_value(x.shape[axis])


@rule("set_dimension_size")
def _set_dimension_size(importer: Importer, op: Operation, x: Value, size: Value) -> Value:
    axis = op.attrs["dimension"]
    bounds = _bounds(op.shapes[0])
    bounds[axis] = max(bounds[axis], _bounds(instruction_of(x).shape)[axis])
    return ops.set_dimension_size(x, size, dimension=axis, bounds=bounds)


def _dynamic_call(importer: Importer, op: Operation, target: str, operands: Sequence[Value]) -> Any:
    """JAX's custom calls for the dynamic ops that StableHLO lacks. On known sizes, jaxlib's refinement removes them."""
    if importer.is_symbolic and target == "shape_assertion":
        test = instruction_of(operands[0])
        is_equation = test.op is ops.compare and test.attrs["direction"] == "EQ"
        # By `==`, so that sizes which must be equal become one variable.
        holds = _folded(test.operands[0]) == _folded(test.operands[1]) if is_equation else _folded(test)[0]
        require(holds, "{}", op.attrs["error_message"])
        return []
    if importer.is_symbolic and target == "stablehlo.dynamic_top_k":
        return ops.topk(operands[0], k=_folded(operands[1])[0], largest=True)
    if importer.is_symbolic and target == "stablehlo.dynamic_reduce_window":
        *arrays, size, stride, lhs_dilate, rhs_dilate, padding = operands
        window = {"window_size": size, "window_stride": stride, "lhs_dilate": lhs_dilate, "rhs_dilate": rhs_dilate}
        body = importer.region(importer.program.functions[op.attrs["called_computations"][0]].regions[0])
        edges = _folded(padding)
        attrs = {name: _folded(value) for name, value in window.items()}
        return ops.reduce_window(*arrays, to_apply=body, pad_low=edges[::2], pad_high=edges[1::2], **attrs)
    raise UnknownSize(f"the custom call {target} needs sizes that fold to constants")


@rule("einsum", "unary_einsum")
def _einsum(importer: Importer, op: Operation, *operands: Value) -> Value:
    if not all(type_of(x).is_static and not is_symbolic(type_of(x)) for x in operands):
        raise UnknownSize("einsum needs known sizes")
    einsum = functools.partial(jax.numpy.einsum, op.attrs["einsum_config"], preferred_element_type=op.shapes[0].dtype)
    with jax.enable_x64():
        program, _ = internals.lower(einsum, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands], sys.maxsize)
    expansion = Importer(program, importer.registry, keeps_locations=False)
    return expansion.block(program.functions["main"].regions[0], operands)


@rule("chlo.broadcast_select")
def _broadcast_select(importer: Importer, op: Operation, *operands: Value) -> Value:
    return choose(*operands)


@rule("torch_index_select")
def _index_select(importer: Importer, op: Operation, x: Value, indices: Value) -> Value:
    axis = op.attrs["dim"] % x.ndim
    batch = range(op.attrs["batch_dims"])
    return ops.gather(
        x,
        indices,
        offset_dims=[*range(len(batch), axis), *range(axis + indices.ndim - len(batch), op.shapes[0].rank)],
        collapsed_slice_dims=[axis],
        start_index_map=[axis],
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
        index_vector_dim=indices.ndim,
        slice_sizes=[1 if at == axis or at in batch else size for at, size in enumerate(x.shape)],
    )


@rule("batch_norm_inference", "batch_norm_training", "batch_norm_grad")
def _batch_norm(importer: Importer, op: Operation, *operands: Value) -> Value:
    ours = DEFAULT[op.name.removeprefix("stablehlo.").replace("_", "-")]
    return ours(*operands, epsilon=op.attrs["epsilon"], feature_index=op.attrs["feature_index"])


@rule("chlo.ragged_dot")
def _ragged_dot(importer: Importer, op: Operation, *operands: Value) -> Value:
    if not all(type_of(x).is_static and not is_symbolic(type_of(x)) for x in operands):
        raise UnknownSize(f"{op.name} needs known sizes")
    numbers = op.attrs["ragged_dot_dimension_numbers"]
    attrs = {name.replace("batching", "batch").replace("dimensions", "dims"): axes for name, axes in numbers.items()}
    return ragged_dot(*operands, dtype=op.shapes[0].dtype, **attrs)


@rule("composite")
def _composite(importer: Importer, op: Operation, *operands: Value) -> Value:
    if op.attrs["name"] == "chlo.top_k":
        return ops.topk(*operands, k=op.shapes[0].dims[-1], largest=True)
    if op.attrs["name"] == "xla.scaled_dot" and len(operands) == 4 and all(x.ndim for x in operands):
        return _scaled_dot(op, operands)
    return importer.call(op.attrs["decomposition"], operands)


def _scaled_dot(op: Operation, operands: Sequence[Value]) -> Value:
    """JAX scales in bf16. So does our op, unless an operand is wider."""
    bf16 = BY_NAME["bf16"]
    contracting, batch = op.attrs["composite_attributes"]["dimension_numbers"]
    return scaled_dot(
        *(x if x.dtype.itemsize == 1 else as_type(x, bf16) for x in operands),
        dtype=op.shapes[0].dtype,
        lhs_contracting_dims=contracting[0],
        rhs_contracting_dims=contracting[1],
        lhs_batch_dims=batch[0],
        rhs_batch_dims=batch[1],
    )


def _is_for_one_device(importer: Importer) -> bool:
    return all(importer.program.attrs.get(f"mhlo.num_{what}", 1) == 1 for what in ("partitions", "replicas"))


@rule("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_broadcast", "collective_permute")
def _collective(importer: Importer, op: Operation, *operands: Value) -> list[Value]:
    """A device that is alone gets back what it sent."""
    groups = op.attrs.get("replica_groups", op.attrs.get("source_target_pairs"))
    names_device_0 = isinstance(groups, np.ndarray) and groups.size > 0 and not groups.any()
    if not (names_device_0 and _is_for_one_device(importer)):
        raise Unsupported(f"the collective {op.name} is supported over one device alone")
    return [as_type(x, shape.dtype) for x, shape in zip(operands, op.shapes)]


@rule("sdy.manual_computation")
def _on_each_device(importer: Importer, op: Operation, *operands: Value) -> list[Value]:
    (body,) = op.regions
    if not _is_for_one_device(importer) or body.shapes != list(map(type_of, operands)):
        raise Unsupported(f"{op.name} is supported on one device alone")
    return importer.block(body, operands)


@rule("custom_call")
def _custom_call(importer: Importer, op: Operation, *operands: Value) -> Value:
    target = op.attrs["call_target_name"]
    config = op.attrs.get("mhlo.backend_config", op.attrs.get("backend_config"))
    if target.startswith("stablehlo.dynamic_") or target == "shape_assertion":
        return _dynamic_call(importer, op, target, operands)
    if target == PYTHON_CALLBACK and importer.program.callbacks:
        function = importer.program.callbacks[op.attrs["mhlo.backend_config"]["index"]]
        return python_callback(function, operands, op.shapes, op.attrs.get("has_side_effect", False))
    if target == RAGGED_DOT:
        return ragged_dot(*operands, dtype=op.shapes[0].dtype, **json.loads(op.attrs["mhlo.backend_config"]["axes"]))
    if target == "LayoutConstraint":
        require(len(op.attrs.get("result_layouts", ())) == 1, "LayoutConstraint needs one result layout")
        return ops.layout_constraint(*operands, order=op.attrs["result_layouts"][0].tolist())
    ours = op_serving(importer.registry, target)
    if ours and ignores_config(ours):
        return custom_call(target, operands, one_or_tuple(op.shapes), {}, importer.registry)
    if ours and isinstance(config, str) and config.startswith("{"):
        return ours(*operands, **ours.signature.decode_attrs(json.loads(config)))
    config = config if isinstance(config, dict) and config else op.attrs.get("mhlo.attributes", {})
    value = custom_call(target, operands, one_or_tuple(op.shapes), config, importer.registry)
    return ops.annotate(value, call=target) if any(value is x for x in operands) else value
