"""A model of a TPU's layouts, from public dumps. A vector register is 8 rows of 128 lanes, each a 32-bit word."""

from __future__ import annotations

import itertools
from typing import Any

from ...ir.plan.target import Target
from ...ir.types.dtypes import BITS
from ...ir.types.layout import Layout
from ...ir.types.shape import Ints, Shape, order_of

LANES = 128
ROWS = 8
WORD_BITS = 32


def _power_of_two(size: int, least: int, most: int) -> int:
    """The smallest that holds `size`, within these bounds."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def tiles(shape: Shape) -> Layout:
    """f32[3,500] has T(4,128), bf16[64,500] T(8,128)(2,1), and s8[300] T(512)(128)(4,1)."""
    order = order_of(shape)
    bits = _power_of_two(BITS[shape.dtype], 4, WORD_BITS)
    packed = WORD_BITS // bits  # this many rows share a word
    if shape.rank == 1:
        cuts = [(_power_of_two(shape.size, packed * LANES, ROWS * LANES),)]
        packing = [(LANES,), (packed, 1)]
    else:
        cuts = [(_power_of_two(shape.dims[order[1]], packed, ROWS), LANES)]
        packing = [(packed, 1)]
    return Layout(order, cuts + packing if packed > 1 else cuts, element_bits=bits if bits < 8 else None)


def convolution(lhs: Shape, rhs: Shape, *, lhs_spec: Ints, rhs_spec: Ints, out_spec: Ints) -> list[Any]:
    """The matrix unit takes whole tiles, so batch and features are the two minor axes, as are a kernel's features."""
    choices = []
    for first, second, *spatial in (lhs_spec, rhs_spec, out_spec):
        choices.append([(second, first, *reversed(spatial)), (first, second, *reversed(spatial))])
    return [([x, kernel], [y]) for x, kernel, y in itertools.product(*choices)]


TPU = Target("tpu", tiles=tiles, layouts={"convolution": convolution})
