"""Which op a statement names, and its attributes, in any of the ways that XLA spells them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import ops
from ..core.graph import Computation
from ..core.registry import DEFAULT, Op
from ..ops.tiled import observes_tiles
from ..support.errors import BadShape, BadValue
from ..syntax.attributes import BITCAST_ORDERS, fields_of, implied_attrs, kernel_window, needs_result_shape, read_ints
from ..syntax.literals import unquote
from ..types.shape import Shape
from .annotations import read_record
from .reader import InstrText, Reader, Token

# Hints, and facts about devices and schedules: none of them changes a value.
_ANNOTATIONS = frozenset(
    """backend_config cross_program_prefetch_index execution_thread frontend_attributes indices_are_sorted
    infeed_config inferred_dimension is_composite operand_precision origin original_value outfeed_config
    output_to_operand_aliasing parameter_replication result_accuracy sharding statistics
    unique_indices""".split()  # noqa: SIM905
)
_OWN_ANNOTATIONS = {
    "convolution": ("algorithm", "convolution_kind"),
    "dot": ("algorithm",),  # its rounding is made into other ops
    "map": ("dimensions",),
    "topk": ("is_stable",),
}
_DROPPED = ("control-predecessors", "outfeed_shape")
_RESPELLED = {"compare": ("order",), "conditional": ("true_computation", "false_computation")}


def read_attrs(
    reader: Reader, op: Op, statement: InstrText, operands: list[Shape], call: Callable[[str], Computation]
) -> dict[str, Any]:
    """`call` gives the computation of a name."""
    words = dict(statement.attrs)
    if statement.shape is None and needs_result_shape(op):
        raise BadValue(f"{op.name} needs its result's shape written, as in `f32[2,3] {op.name}(...)`")
    attrs = implied_attrs(op, statement.shape, operands) if statement.shape else {}
    _respell(op, words)
    for field in fields_of(op):
        word = words.get(field.key)
        if word is None and field.default is None:
            raise BadValue(f"{op.name} needs the attribute {field.key}")
        text, at = word or (field.default or "", statement.opcode.at)
        with reader.blaming(at):
            attrs.update(zip(field.names, field.read(text)))
            if field.key in op.region_attrs:
                names = attrs[field.key]
                attrs[field.key] = tuple(map(call, names)) if isinstance(names, tuple) else call(names)
    if op is ops.convolution:
        size = attrs.pop("window_size")
        if len(operands) == 2 and any(a and a != b for a, b in zip(kernel_window(attrs, operands), size)):
            raise BadShape(f"the window's size {list(size)} is not that of the kernel {operands[1]}")
    if op is ops.bitcast:
        hidden = read_record(words.get("frontend_attributes"))
        attrs |= {name: read_ints(unquote(hidden[f"mm_{name}"])) for name in BITCAST_ORDERS if f"mm_{name}" in hidden}
    return attrs


def _respell(op: Op, words: dict[str, Token]) -> None:
    """Where HLO has two ways to say one thing, put it as `fields_of` reads it."""
    if op is ops.conditional and "true_computation" in words and "false_computation" in words:
        first, second = words.pop("true_computation"), words.pop("false_computation")
        words["branch_computations"] = Token(f"{{{first.text},{second.text}}}", first.at)
    if op is ops.topk:
        words.setdefault("largest", Token("true", 0))
    if op is ops.broadcast:
        words.setdefault("dimensions", Token("{}", 0))
    if op is ops.compare and (order := words.pop("order", None)):  # since JAX 0.12
        words["type"] = Token({"TOTAL": "TOTALORDER", "PARTIAL": "FLOAT"}.get(order.text, order.text), order.at)


def hlo_op(opcode: str) -> Op | None:
    op = DEFAULT.get(opcode)
    return op if op is not None and op.builtin and not op.target and op is not ops.elided_constant else None


@functools.cache
def keys_of(op: Op) -> frozenset[str]:
    """Every attribute that this op may have in text."""
    return annotation_keys(op).union((field.key for field in fields_of(op)), _DROPPED, _RESPELLED.get(op.name, ()))


@functools.cache
def annotation_keys(op: Op) -> frozenset[str]:
    """The attributes that an instruction of this op keeps as text."""
    if op is ops.opaque:  # it holds the others itself
        return frozenset({"sharding"})
    return _ANNOTATIONS.union(_OWN_ANNOTATIONS.get(op.name, ()))


def tiled_bitcast_attrs(statement: InstrText, operands: list[Shape]) -> dict[str, Shape] | None:
    hidden = read_record(statement.attrs.get("frontend_attributes"))
    if "mm_operand" in hidden:
        return {name: Shape.parse(unquote(hidden[f"mm_{name}"])) for name in ("operand", "result")}
    is_dense = any(f"mm_{name}" in hidden for name in BITCAST_ORDERS)
    if not is_dense and statement.shape and len(operands) == 1 and observes_tiles(operands[0], statement.shape):
        return {"operand": operands[0], "result": statement.shape}
    return None
