"""Comparisons in the order of `jnp.sort`, which `searchsorted` and `interp` make at each step of their search.

JAX gives both zeros one sign and all NaNs one payload, and then compares the bits. Plain comparisons give the same
answer in a third of the steps. A sort's own comparator is left as it is, since sorts turn it into keys.
"""

from __future__ import annotations

import math

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.program.trace import emit_before
from ...ir.types.dtypes import BF16, F16, F32, F64
from ...ir.values.literal import values_of

_IEEE_TYPES = (F16, BF16, F32, F64)


def compare_in_sort_order(x: Instruction) -> Instruction | None:
    """canonical(a) <= canonical(b) in the total order -> a <= b or isnan(b); and a < b is not b <= a"""
    direction = x.attrs["direction"]
    if not x.attrs["total_order"] or direction in ("EQ", "NE") or x.operands[0].shape.dtype not in _IEEE_TYPES:
        return None
    a, b = map(_before_canonical, x.operands if direction in ("LE", "GT") else x.operands[::-1])
    if a is None or b is None:
        return None
    in_order = emit_before(x, ops.compare, a, b, direction="LE", total_order=False)
    is_last = emit_before(x, ops.compare, b, b, direction="NE", total_order=False)
    result = emit_before(x, ops.or_, in_order, is_last)
    return result if direction in ("LE", "GE") else emit_before(x, ops.not_, result)


def _before_canonical(key: Instruction) -> Instruction | None:
    """x, if the key is `select(x != x, nan, select(x == 0, 0, x))`, with a positive NaN and a positive zero."""
    if key.op is not ops.select or (inner := key.operands[2]).op is not ops.select:
        return None
    is_nan, nan, _ = key.operands
    is_zero, zero, x = inner.operands
    if _compared(is_nan, "NE", x) is not x or (other := _compared(is_zero, "EQ", x)) is None:
        return None
    return x if _is_filled_with(nan, math.nan) and _is_filled_with(zero, 0) and _is_filled_with(other, 0) else None


def _is_filled_with(x: Instruction, number: float) -> bool:
    """To the bit, so that both sides have the same NaN."""
    literal = constant_behind(x)
    return literal is not None and values_of(literal).tobytes() == np.array(number, x.shape.dtype).tobytes()


def _compared(test: Instruction, direction: str, x: Instruction) -> Instruction | None:
    """What `x` is compared with."""
    matches = test.op is ops.compare and test.attrs["direction"] == direction and not test.attrs["total_order"]
    return test.operands[1] if matches and test.operands[0] is x else None
