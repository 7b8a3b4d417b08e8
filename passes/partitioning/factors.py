"""The axes of an op's operands and results that can only be cut together.

In `c[i, j] = sum(a[i, k] * b[k, j])` the factors are i, j and k. The op can work on a part of any of them, though a
part of k, which no result has, gives only a partial sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction, leaves_in
from ...ir.core.traits import Trait
from ...ir.ops.indexing import IndexAxes
from ...ir.types.shape import Ints, Shape

_MAKES_AXES = (ops.broadcast, ops.iota)

ArrayAxis = tuple[int, int]  # an array, counting the operands and then the results; and one of its axes


class Factor(NamedTuple):
    places: tuple[ArrayAxis, ...]
    divides: int = 0  # if not 0, the count of its parts must divide this


def factors_of(x: Instruction) -> list[Factor]:
    """An axis that is in none is needed whole."""
    operands = leaves_in(x.operands)
    results = x.shape.leaves()
    if len(operands) != len(x.operands) or not results or not all(y.is_static for y in (*operands, *results)):
        return []
    if x.op is ops.reshape:
        return list(_reshape_factors(operands[0].dims, x.shape.dims))
    if x.op in (ops.layout_constraint, ops.cholesky, ops.triangular_solve, ops.fft):
        whole = 0 if x.op is ops.layout_constraint else len(x.attrs["fft_length"]) if x.op is ops.fft else 2
        return [Factor(tuple((at, axis) for at in range(len(operands) + 1))) for axis in range(x.shape.rank - whole)]
    if x.op.index_maps is None or x.op is ops.constant:
        return []
    factors = []
    maps = x.axis_maps()
    for axis, size in enumerate(results[0].dims):
        read = [(slot, along.index(axis)) for slot, along in enumerate(maps) if axis in along]
        if x.has(Trait.INDEXES):  # a window that is shorter than the axis may lie in any part of it
            read = [(slot, at) for slot, at in read if operands[slot].dims[at] == size]
        if read or x.op in _MAKES_AXES:
            factors.append(Factor((*read, *((len(operands) + at, axis) for at in range(len(results))))))
    return factors + [Factor(tuple(places)) for places in _reduction_axes(x, operands)]


def _reduction_axes(x: Instruction, operands: Sequence[Shape]) -> Iterator[Sequence[ArrayAxis]]:
    attrs = x.attrs
    count = len(operands) // 2
    if x.op is ops.dot:
        yield from (((0, a), (1, b)) for a, b in zip(attrs["lhs_contracting_dims"], attrs["rhs_contracting_dims"]))
    elif x.op is ops.convolution:
        yield (0, attrs["lhs_spec"][1]), (1, attrs["rhs_spec"][1])
    elif x.op is ops.reduce:
        yield from ([(slot, axis) for slot in range(count)] for axis in attrs["dimensions"])
    elif x.op is ops.gather:  # each device looks up the rows that it has, and gives zeros for the others
        yield from ([(0, axis)] for axis in attrs["collapsed_slice_dims"])
    elif x.op is ops.scatter:
        axes = IndexAxes.of(attrs)
        for axis, of_updates in axes.listing(operands[count].rank).items():
            if axis not in axes.index_batching:
                yield [(count, axis), *((count + 1 + at, of_updates) for at in range(count))]


def _reshape_factors(before: Ints, after: Ints) -> Iterator[Factor]:
    """Two axes that start at the same offset share their major part: in [6, 10] to [4, 15], that is a part of 2."""
    starts = {math.prod(after[:axis]): axis for axis, size in enumerate(after) if size > 1}
    for axis, size in enumerate(before):
        if size > 1 and (other := starts.get(math.prod(before[:axis]))) is not None:
            yield Factor(((0, axis), (1, other)), 0 if size == after[other] else math.gcd(size, after[other]))


def sized_attributes(x: Instruction, operands: Sequence[Shape], dims: Ints) -> dict[str, Any]:
    """Its attributes for shorter operands. Where they set the result's sizes, they ask for `dims` or for what fits."""
    attrs = dict(x.clone(()).attrs)
    sizes = operands[0].dims if operands and not operands[0].is_tuple else ()
    if "dims" in attrs and not x.shape.is_tuple:
        attrs["dims"] = dims
    for name in {"slice_sizes", "dynamic_slice_sizes"} & attrs.keys():
        attrs[name] = tuple(map(min, attrs[name], sizes))
    if x.op is ops.slice_:
        spans = [min(max((n - 1) * step + 1, 0), size) for n, step, size in zip(dims, attrs["strides"], sizes)]
        attrs["starts"] = tuple(min(start, size - span) for start, size, span in zip(attrs["starts"], sizes, spans))
        attrs["limits"] = tuple(start + span for start, span in zip(attrs["starts"], spans))
    if x.op is ops.pad:
        filled = [size + max(size - 1, 0) * gap for size, gap in zip(sizes, attrs["interior"])]
        attrs["low"] = tuple(min(low, max(n - full, 0)) for low, n, full in zip(attrs["low"], dims, filled))
        attrs["high"] = tuple(n - full - low for low, n, full in zip(attrs["low"], dims, filled))
    return attrs
