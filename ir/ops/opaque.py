"""The op that stands for all that we keep as text: a library's custom calls, collectives and async pairs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..core.graph import Instruction, walk
from ..core.registry import Attrs, Op, define
from ..signatures.signature import Signature
from ..support.errors import Unsupported
from ..types.layout import Layout, row_major
from ..types.shape import Shape

_NOT_RUN = "this module can be studied, but not run: "
# By written name: the expansions of those that can run. `ir.expansions` enters them.
MEANINGS: dict[str, Callable[..., Any]] = {}


def _pins(*operands: Shape, takes: Shape, gives: Shape, **_: Any) -> tuple[list[Layout], list[Layout]]:
    """As in XLA, a shape that shows no layout is row-major."""
    needs, results = ([leaf.layout or row_major(leaf.rank or 0) for leaf in side.leaves()] for side in (takes, gives))
    return needs, results


def written_name(attrs: Attrs) -> str:
    """An opaque op's opcode, or for a custom call its target."""
    texts = dict(zip(attrs["keys"], attrs["texts"]))
    return texts.get("custom_call_target", "").strip('"') if attrs["opcode"] == "custom-call" else attrs["opcode"]


def _expand(*operands: Any, **attrs: Any) -> Any:
    if attrs["refusal"]:
        raise Unsupported(_NOT_RUN + attrs["refusal"])
    return MEANINGS[written_name(attrs)](*operands, **attrs)


# It is in no registry, since nobody builds one but a reader.
opaque = Op(
    "opaque",
    Signature(
        ["operands: Ts"],
        [],
        [
            "Ts: list(type) >= 0",
            "opcode: string",
            "keys: list(string)",  # of its attributes in HLO text
            "texts: list(string)",  # their values as they were written; "" for one that names computations
            "callees: list(func)",
            "callee_keys: list(string)",  # the attribute that names each of them
            "takes: shape",  # the operands, as a tuple
            "gives: shape",
            "refusal: string",  # why it cannot run; "" if it has a meaning
        ],
    ),
    shape=lambda *operands, gives, **_: gives,
    expand=_expand,
    layouts=_pins,
    builtin=True,
    doc="An op that is known only by its text. It prints back, and the layouts that it was written with are pins.",
)


@define(
    "annotate", "x: T -> y: T", "call: string", target="minormajor.annotate", shape=lambda x, *, call: x, expands=True
)
def annotate(x: Any, *, call: str) -> Any:
    """The same value. It stands for a custom call such as `Sharding`, which only says where a value should live."""
    return x


def written_attribute(x: Instruction, key: str) -> str:
    """The text of an annotation, or of an opaque op's attribute; "" if it has none."""
    own = dict(zip(x.attrs["keys"], x.attrs["texts"])) if x.op is opaque else {}
    return own.get(key) or x.annotations.get(key, "")


def refuse_opaque(instructions: Iterable[Instruction]) -> None:
    for x in walk(instructions):
        if x.op is opaque and x.attrs["refusal"]:
            raise Unsupported(_NOT_RUN + x.attrs["refusal"], x.location)
