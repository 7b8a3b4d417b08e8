"""StableHLO's ops that we cannot run, as opaque ops that print as HLO."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ....ir.core.graph import Computation
from ....ir.core.registry import Attrs
from ....ir.program.trace import Value, type_of
from ....ir.syntax.literals import quote
from ....ir.types.shape import Shape
from ....ir.types.tuples import one_or_tuple
from .internals import Operation

_KEYS = {
    "call_target_name": "custom_call_target",
    "has_side_effect": "custom_call_has_side_effect",
    "mhlo.backend_config": "backend_config",
}
_AXES = ("all_gather_dim", "scatter_dimension", "dimension")  # HLO has a list for each
_API_VERSIONS = ("UNSPECIFIED", "ORIGINAL", "STATUS_RETURNING", "STATUS_RETURNING_UNIFIED", "TYPED_FFI")
_LEFT_OUT = ("operand_layouts", "result_layouts", "called_computations")
_ANNOTATIONS = ("mhlo.frontend_attributes", "mhlo.sharding", "sdy.sharding")


def opaque_attrs(op: Operation, operands: Sequence[Value], regions: Sequence[Computation], refusal: str) -> Attrs:
    takes = _laid_out([type_of(x) for x in operands], op.attrs.get("operand_layouts"))
    texts = dict(_attributes(op))
    if op.attrs.get("operand_layouts"):
        texts["operand_layout_constraints"] = "{" + ", ".join(map(str, takes)) + "}"
    callee_key = "to_apply" if len(regions) == 1 else "called_computations"
    if regions:
        texts[callee_key] = ""
    return {
        "opcode": op.name.rpartition(".")[2].replace("_", "-"),
        "keys": tuple(texts),
        "texts": tuple(texts.values()),
        "callees": tuple(regions),
        "callee_keys": (callee_key,) * len(regions),
        "takes": Shape.tuple_of(takes),
        "gives": one_or_tuple(_laid_out(op.shapes, op.attrs.get("result_layouts"))),
        "refusal": refusal,
    }


def _laid_out(shapes: Sequence[Shape], orders: Sequence[np.ndarray] | None) -> Sequence[Shape]:
    if not orders or len(orders) != len(shapes) or any(shape.is_tuple for shape in shapes):
        return shapes
    return [shape.with_layout(order.tolist()) if shape.dims else shape for shape, order in zip(shapes, orders)]


def _attributes(op: Operation) -> Iterator[tuple[str, str]]:
    for name, value in op.attrs.items():
        if name in (*_LEFT_OUT, *_ANNOTATIONS) or (type(value) in (str, dict, tuple) and len(value) == 0):
            continue
        if name in _AXES:
            yield "dimensions", f"{{{value}}}"
        elif name == "channel_handle":
            yield "channel_id", str(value.get("handle", 0))
        elif name == "api_version" and value in range(len(_API_VERSIONS)):
            yield name, f"API_VERSION_{_API_VERSIONS[value]}"
        else:
            key = _KEYS.get(name) or "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
            yield key, _text(value)


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _text(value.tolist())
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quote(key)}:{_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + ",".join(map(_text, value)) + "}"
    if isinstance(value, str):
        return "true" if value == "unit" else quote(value.encode(errors="surrogateescape"))
    return str(value).lower()
