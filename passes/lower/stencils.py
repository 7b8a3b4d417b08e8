"""A slice of a pad as a pad of its own, which tests positions only on the sides where it really reaches the padding."""

from __future__ import annotations

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.program.program import Program
from ...ir.program.trace import emit_before
from ..cleanup.rewriting import apply_rules

_MOST_SLICES = 9  # of one pad. With more, it is cheaper to write the padded array once than to test each position.


def lower_stencils(program: Program) -> bool:
    return apply_rules(program, {"slice": [slice_inside_pad]}, "lower-stencils")


def slice_inside_pad(x: Instruction) -> Instruction | None:
    """pad(a, 1)[2:, 1:-1] -> pad(a, ((-1, 1), (0, 0))), if the padded array itself is never needed"""
    pad = x.operands[0]
    if pad.op is not ops.pad or any(pad.attrs["interior"]):
        return None
    if (
        pad.is_root
        or not pad.shape.is_static
        or len(pad.uses) > _MOST_SLICES
        or not all(map(_is_plain_slice, pad.users))
    ):
        return None
    low = tuple(before - start for before, start in zip(pad.attrs["low"], x.attrs["starts"]))
    high = tuple(
        after - (size - limit) for after, size, limit in zip(pad.attrs["high"], pad.shape.dims, x.attrs["limits"])
    )
    return emit_before(x, ops.pad, *pad.operands, low=low, high=high, interior=pad.attrs["interior"])


def _is_plain_slice(x: Instruction) -> bool:
    return x.op is ops.slice_ and set(x.attrs["strides"]) == {1}
