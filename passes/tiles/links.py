"""The axes along which a tile of an op's result needs only the same tile of its operands.

In `c[i, j] = sum(a[i, k] * b[k, j])` there are three such links. Along i, a tile of c needs that tile of a, and all of
b. Along k, the tiles of a and b give a part of every sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import single_op
from ...ir.core.traits import Trait
from ...ir.ops.lapack import ROUTINES
from ...ir.ops.windows import window_axes
from ...ir.plan.target import Abilities
from ...ir.plan.tiling import is_plain_reduction
from ...ir.types.dtypes import KIND, working_type

IDEMPOTENT = (ops.maximum, ops.minimum, ops.and_, ops.or_)
_ON_MATRICES = frozenset({*ROUTINES.values(), ops.cholesky, ops.triangular_solve})
_FIXED_TO_A_LAYOUT = (ops.bitcast, ops.select_and_scatter, ops.constant)
_WINDOW_ENDS = {ops.slice_: "limits", ops.gather: "slice_sizes", ops.dynamic_slice: "dynamic_slice_sizes"}


class AxisLink(NamedTuple):
    """Across a reshape the sizes may differ: the axes then share their major part."""

    operands: tuple[int | None, ...]  # each one's axis. One that has none is needed whole.
    result: int | None  # of each of its leaves. None if it is reduced.


def links_of(x: Instruction) -> list[AxisLink]:
    """An axis that is in no link cannot be cut."""
    if x.has_effects or x.op in _FIXED_TO_A_LAYOUT or any(y.shape.is_tuple for y in x.operands):
        return []
    leaves = x.shape.leaves()
    if not leaves or any(KIND[leaf.dtype] == "o" or not leaf.size for leaf in leaves):
        return []
    if x.op is ops.reshape:
        return list(_across_reshape(x.operands[0].shape.dims, x.shape.dims))
    if x.op in _ON_MATRICES or x.op is ops.fft:
        batch = x.operands[0].shape.rank - (len(x.attrs["fft_length"]) if x.op is ops.fft else 2)
        return [AxisLink((axis,) * len(x.operands), axis) for axis in range(batch)]
    if x.op.index_maps is None:
        return []
    maps = x.axis_maps()
    links = (
        AxisLink(tuple([along.index(axis) if axis in along else None for along in maps]), axis)
        for axis in range(leaves[0].rank)
    )
    return [*(link for link in links if _keeps_positions(x, link, leaves[0].dims)), *_reduced(x)]


def _across_reshape(before: Sequence[int], after: Sequence[int]) -> Iterator[AxisLink]:
    starts = {math.prod(after[:axis]): axis for axis, size in enumerate(after) if size > 1}
    for axis, size in enumerate(before):
        if size > 1 and (other := starts.get(math.prod(before[:axis]))) is not None:
            yield AxisLink((axis,), other)


def _keeps_positions(x: Instruction, link: AxisLink, dims: Sequence[int]) -> bool:
    axis = link.result
    assert axis is not None
    read = [(slot, at) for slot, at in enumerate(link.operands) if at is not None]
    if any(x.operands[slot].shape.dims[at] != dims[axis] for slot, at in read):
        return False
    if x.op.elementwise or x.op in (ops.broadcast, ops.iota, ops.dynamic_slice, ops.dynamic_update_slice):
        return True
    if x.op in (ops.sort, ops.partial_sort, ops.topk):
        return axis != x.attrs.get("dimension", len(dims) - 1)
    if x.op is ops.convolution:
        return axis == x.attrs["out_spec"][0] and x.attrs["batch_group_count"] == 1
    if x.op is ops.reduce_window:
        window = window_axes(x.attrs)[axis]
        return (window.size, window.stride, window.low, window.high, window.lhs_dilate) == (1, 1, 0, 0, 1)
    if x.op is ops.scatter:
        return link.operands[-1] is not None and axis not in x.attrs["scatter_dims_to_operand_dims"]
    maps = x.index_maps()
    return bool(read) and all((maps[slot].steps[at], maps[slot].starts[at]) == (1, 0) for slot, at in read)


def _reduced(x: Instruction) -> Iterator[AxisLink]:
    """Those whose partial results can be combined with no rounding of their own."""
    dtype = x.shape.leaves()[0].dtype
    if x.op is ops.dot and KIND[dtype] == "f":
        yield from (
            AxisLink(axes, None) for axes in zip(*(x.attrs[f"{side}_contracting_dims"] for side in ("lhs", "rhs")))
        )
    elif x.op is ops.reduce and is_plain_reduction(x):
        op = single_op(x.regions[0])
        if op in IDEMPOTENT or (op is ops.add and working_type(dtype) == dtype and KIND[dtype] != "b"):
            yield from (AxisLink((axis, None), None) for axis in x.attrs["dimensions"])


def resized_attributes(x: Instruction, operands: Sequence[Instruction], dims: Sequence[int]) -> Mapping[str, Any]:
    """Its attributes for these tiles of its operands, and a tile of its result with these sizes."""
    attrs = dict(x.clone(()).attrs if x.op.region_attrs else x.attrs)
    if "dims" in attrs:
        attrs["dims"] = tuple(dims)
    if name := _WINDOW_ENDS.get(x.op):
        attrs[name] = tuple(map(min, attrs[name], operands[0].shape.dims))
    return attrs


def runs_in_a_tile(x: Instruction, abilities: Abilities) -> bool:
    """Whether one thread can run it, once it has its layouts."""
    needs_no_code = x.has(Trait.NAMES_MEMORY) or x.has(Trait.REARRANGES) or x.has(Trait.CONTROL_FLOW)
    return needs_no_code or bool(abilities.runs_on_any_thread and abilities.runs_on_any_thread(x))
