"""The values that padding must hold for a reduction to ignore it."""

from __future__ import annotations

from typing import Any

from ...ir import ops
from ...ir.core import regions
from ...ir.core.graph import Computation
from ...ir.types.convert import convert, extremes, widen
from ...ir.types.dtypes import KIND, DType


def has_zero(dtype: DType) -> bool:
    return bool(widen(convert(0, dtype)) == 0)


def identity_of(body: Computation) -> Any:
    """The number that leaves any other as it is, to the bit; None if the body has none that we know."""
    op = regions.single_op(body)
    if op is None:
        return None
    dtype = body.root.shape.dtype
    if op is ops.add and has_zero(dtype):
        return {"f": -0.0, "c": complex(-0.0, -0.0)}.get(KIND[dtype], 0)
    if KIND[dtype] == "c":  # 1 times an infinite complex number is NaN
        return None
    if op in (ops.maximum, ops.minimum):
        return extremes(dtype)[op is ops.minimum]
    return {ops.multiply: 1, ops.and_: -1, ops.or_: 0, ops.xor: 0}.get(op)
