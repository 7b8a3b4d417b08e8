"""Which statements become opaque ops, and why each cannot run."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from ..core.graph import Computation
from ..core.registry import Attrs
from ..support.errors import Error, Unsupported
from ..syntax.attributes import with_entries
from ..types.dtypes import F32, KIND
from ..types.layout import suffix_of
from ..types.shape import Shape, read_shape
from .annotations import one_line, read_record
from .reader import CALLEE_KEYS, InstrText, Token

_COLLECTIVE = re.compile(
    r"(ragged-)?all-|collective-|reduce-scatter|cross-replica|(send|recv)(-done)?$|(partition|replica)-id"
)
_NAME = re.compile(r"[\w.-]+")
# On a known op that we could not check, so that its printed text opens in the same way.
_MARK = 'mm_opaque="true"'
UNCHECKED = Token(f"{{{_MARK}}}", 0)


def why_unknown(opcode: str) -> str:
    if _COLLECTIVE.match(opcode):
        return f"{opcode} is a collective, and we run the program of one device"
    if "quantize" in opcode:
        return f"{opcode} works on quantized types, which are not supported"
    if opcode.endswith(("-start", "-update", "-done")):
        return f"{opcode} is part of an asynchronous op"
    return f"the op {opcode} is unknown or not supported"


def is_marked(statement: InstrText) -> bool:
    word = statement.attrs.get("frontend_attributes")
    return word is not None and _MARK in word.text and "mm_opaque" in read_record(word)


def marked(attrs: Attrs) -> Attrs:
    texts = dict(zip(attrs["keys"], attrs["texts"]))
    if _MARK not in (others := texts.get("frontend_attributes", "{}")):
        texts["frontend_attributes"] = with_entries(others, _MARK)
    return {**attrs, "keys": tuple(texts), "texts": tuple(texts.values())}


def excuse(statement: InstrText, operands: Sequence[Shape], error: Error, is_scheduled: bool) -> str | None:
    """Why a known op that fails our checks may yet be right in XLA's eyes; None if it is simply wrong."""
    opcode = statement.opcode.text
    leaves = [leaf for shape in (statement.shape, *operands) if shape for leaf in shape.leaves()]
    is_compiled = is_scheduled or any(suffix_of(leaf.layout) for leaf in leaves)
    if isinstance(error, Unsupported):
        return error.cause
    if is_compiled and any(bound is not None for leaf in leaves for bound in leaf.bounds):
        return f"this {opcode} has bounded sizes that our rule does not give: {error.cause}"
    if opcode.startswith("dynamic-") and len(operands) == 2 + ("update" in opcode) and operands[-1].rank == 1:
        return f"this {opcode} takes its start as one vector, as XLA once did"
    if opcode == "convolution" and "?" in statement.attrs.get("dim_labels", Token("", 0)).text:
        return "this convolution has axes without a label"
    if is_compiled and opcode in ("bitcast", "custom-call", "rng-bit-generator"):
        return f"this {opcode} follows its device's rules, and not ours: {error.cause}"
    return None


def may_mix_precisions(shapes: Iterable[Shape], is_scheduled: bool) -> bool:
    """A TPU's compiler drops the conversions between float types, and leaves ops whose types disagree."""
    leaves = [leaf for shape in shapes for leaf in shape.leaves()]
    is_compiled = is_scheduled or any(suffix_of(leaf.layout) for leaf in leaves)
    return is_compiled and len({leaf.dtype for leaf in leaves if KIND[leaf.dtype] == "f"}) > 1


def in_f32(shape: Shape) -> Shape:
    return shape.map_leaves(lambda leaf: Shape(F32, leaf.dims, leaf.layout) if KIND[leaf.dtype] == "f" else leaf)


def callee_names(key: str, word: Token) -> list[str]:
    return _NAME.findall(word.text) if key in CALLEE_KEYS else []


def opaque_attrs(
    statement: InstrText, operands: Sequence[Shape], refusal: str, callee: Callable[[Token], Computation | None]
) -> Attrs:
    """`callee` gives None for a computation that was not pasted along, whose name then stays text."""
    texts: dict[str, str] = {}
    callees: list[tuple[str, Computation]] = []
    for key, word in statement.attrs.items():
        if key in ("control-predecessors", "sharding"):  # the names may not outlast a pass; the other is an annotation
            continue
        found = [callee(Token(name, word.at)) for name in callee_names(key, word)]
        if found and None not in found:
            callees += [(key, computation) for computation in found if computation]
            texts[key] = ""
        else:
            texts[key] = one_line(word.text)
    return {
        "opcode": statement.opcode.text,
        "keys": tuple(texts),
        "texts": tuple(texts.values()),
        "callees": tuple(computation for _, computation in callees),
        "callee_keys": tuple(key for key, _ in callees),
        "takes": _taken(statement, operands),
        "gives": statement.shape,
        "refusal": refusal,
    }


def _taken(statement: InstrText, operands: Sequence[Shape]) -> Shape:
    """Before XLA has assigned layouts, a custom call's demands are in an attribute."""
    written = Shape.tuple_of(operands)
    if word := statement.attrs.get("operand_layout_constraints"):
        demanded = read_shape(f"({word.text[1:-1]})", 0)[0]
        if demanded.is_compatible_with(written):
            return demanded
    return written
