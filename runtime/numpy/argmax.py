"""`argmax` and `argmin` by NumPy's own functions. The reference kernel would interpret their body."""

from __future__ import annotations

import numpy as np

from ...ir import ops
from ...ir.core import regions
from ...ir.core.graph import Instruction
from ...ir.core.registry import apply
from ...ir.types.convert import widen
from ...ir.types.dtypes import KIND, Array
from .blocks import Kernel


def argmax_kernel(instruction: Instruction) -> Kernel | None:
    if not (name := regions.arg_reduction(instruction)):
        return None
    attrs = instruction.attrs
    (axis,) = attrs["dimensions"]
    find = getattr(np, name)

    def kernel(x: Array, _iota: Array, worst: Array, zero: Array, values: Array, indices: Array) -> None:
        first = find(widen(x), axis, keepdims=True)
        values[...] = np.take_along_axis(x, first, axis).squeeze(axis)
        indices[...] = first.squeeze(axis)
        if KIND[x.dtype] == "f" and not values.all():  # of zeros that tie, the body keeps the last one's sign
            iota = apply(ops.iota, (), {"dtype": indices.dtype, "dims": x.shape, "iota_dimension": axis})
            values[...], indices[...] = apply(ops.reduce, [x, iota, worst, zero], attrs)

    return kernel
