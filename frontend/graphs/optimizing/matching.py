"""The names by which a rewrite finds its nodes."""

from __future__ import annotations

import difflib

from ....ir import ops
from ....ir.core.graph import Instruction
from ....ir.core.registry import DEFAULT
from ....ir.ops.opaque import written_name
from ....ir.support.errors import BadValue

_NEARLY_THE_SAME = 0.85  # by difflib's measure: one wrong letter in seven


def names_of(x: Instruction) -> tuple[str, ...]:
    """Its op's name, and those that its text shows."""
    if x.op is ops.opaque:
        return x.opcode, written_name(x.attrs)
    if x.op.target:
        return x.op.name, "custom-call", x.attrs["call"] if x.op is ops.annotate else x.op.target
    return (x.op.name,)


def refuse_misspelt(name: str) -> None:
    """A module may hold an op of any name, so only one that is very close to a built-in op's is taken for a slip."""
    if name in DEFAULT or not name[:1].islower() or name.endswith(("-start", "-update", "-done")):
        return
    builtin = [known for known, op in DEFAULT.items() if op.builtin and not op.target]
    for meant in difflib.get_close_matches(name, builtin, 1, _NEARLY_THE_SAME):
        raise BadValue(f'there is no op called {name!r}: write "{meant}", or for such a target "custom-call"')
