"""A tile stops at the last column that its mask shows, as a causal one hides most columns from the first rows.

Past that column, `where(mask, scores, c)` holds c, so each value that is computed from it and from the rows' own
numbers is the same in all of those columns. A maximum needs only one of them. A sum needs none if they are 0, and nor
does a product, if its other factor is finite. The tile computes that one value for each row, and says whether it was 0.
In the rare case that it was not, the loop runs again, with every column.

The graph says all this with masks of the form `iota < n`. `buffers/extents.py` then lets the loops stop at n. A band
hides the first columns too. There the tile shifts all its columns, so that those it needs come first.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.core.regions import single_op
from ...ir.plan.tiling import is_plain_reduction
from ...ir.program.trace import Trace, Value
from ...ir.types.dtypes import KIND, S32
from ...ir.values.literal import values_of
from ..lower.building import full, like, reduced, spread
from .grids import AxesOnGrid, GridTile
from .padding import PaddedParts
from .regions import GraphFacts, TiledRegion, is_cheap, operand_cut
from .shifts import can_shift

_FEWEST_COLUMNS = 256
_SMALLER = 2  # how many times smaller than the scores the mask's sources must be, for it to be read twice
_FEW_SOURCES = 8  # the same, for each array that a shift copies
_MOST_MASK_OPS = 64
_ALIGNED = 16  # columns
_NEUTRAL = {ops.add: -0.0, ops.maximum: -np.inf, ops.minimum: np.inf}


class HiddenColumns(NamedTuple):
    select: Instruction
    cut: AxesOnGrid  # of that
    shown: int  # its operand that is not the constant
    axes: Mapping[Instruction, int]  # the columns of the selection, and of each value that follows it along them
    readers: Sequence[Instruction]  # which reduce those columns
    may_shift: bool = False
    end: Value | None = None  # where the padding of the columns begins

    @staticmethod
    def of(region: TiledRegion, facts: GraphFacts, padding: PaddedParts) -> HiddenColumns | None:
        for x, cut in region.members:
            fillers = [slot for slot in (1, 2) if x.op is ops.select and constant_behind(x.operands[slot])]
            if len(fillers) != 1 or KIND[x.shape.dtype] != "f" or x.operands[0].shape.dims != x.shape.dims:
                continue
            if padding.is_masked_by(x):
                continue
            long = (axis for axis, size in enumerate(x.shape.dims) if size >= _FEWEST_COLUMNS and axis not in cut)
            for axis in long if _SMALLER * facts.source_sizes[x.operands[0]] <= x.shape.size else ():
                if x in region.followers and None not in cut and (found := _followers(x, axis, region, padding)):
                    hidden = HiddenColumns(x, cut, 3 - fillers[0], *found)
                    if region.followers.isdisjoint([x.operands[0], *hidden._other_factors()]):  # they are tested first
                        return hidden._replace(may_shift=hidden._can_shift(region))
        return None

    def masks_padding(self, x: Instruction) -> bool:
        """Of a follower. No other has an operand that differs along the columns and does not follow."""
        return (
            x.op is ops.select
            and x is not self.select
            and not (x.operands[0] in self.axes or _is_the_same_along(x.operands[0], self.axes[x]))
        )

    def _other_factors(self) -> list[Instruction]:
        return [y for x in self.readers if x.op is ops.dot for y in x.operands if y not in self.axes]

    def along_columns(self, x: Instruction) -> dict[int, int]:
        """The operands by which the columns come into this member, each with its axis."""
        if x is self.select:
            return {slot: self.axes[x] for slot in (0, self.shown)}
        slots = (0, 1) if x.op is ops.dot and x in self.readers else ()
        return {slot: _contracted(x, slot)[0] for slot in slots if x.operands[slot] not in self.axes}

    def _can_shift(self, region: TiledRegion) -> bool:
        """It costs a copy of the arrays that have columns, which is wasted on a mask with only one edge."""
        starts = [
            (x.operands[slot], operand_cut(links, slot), axis)
            for (x, _), links in region.members.items()
            for slot, axis in self.along_columns(x).items()
        ]
        is_worthwhile = _has_two_edges(self.select.operands[0]) and not any(map(self.masks_padding, self.axes))
        return is_worthwhile and can_shift(starts, region, self.select.shape.size // _FEW_SOURCES)

    def may_skip(self, trace: Trace) -> Value:
        factors = [trace.wrap(y) for y in self._other_factors() if KIND[y.shape.dtype] == "f"]
        tests = [reduced(ops.and_, ops.is_finite(y), np.True_, *range(y.ndim)) for y in factors]
        return functools.reduce(ops.and_, tests, np.True_)

    def bounds(self, trace: Trace) -> tuple[Value, Value]:
        """For each row, where the columns that it needs start and stop. They take in a hidden one at each end."""
        axis = self.axes[self.select]
        dims = self.select.shape.dims
        source = self.select.operands[0]
        targets = tuple(range(len(dims)))
        if source.op is ops.broadcast and axis in source.axis_maps()[0] and 1 not in source.operands[0].shape.dims:
            source, targets = source.operands[0], source.attrs["dimensions"]
        mask = trace.wrap(source) if self.shown == 1 else ops.not_(trace.wrap(source))
        columns = ops.iota(dtype=S32, dims=mask.shape, iota_dimension=targets.index(axis))
        last = reduced(ops.maximum, ops.select(mask, columns, like(-1, columns)), np.int32(-1), targets.index(axis))
        first = like(0, last)
        if self.may_shift:
            shown = ops.select(mask, columns, like(dims[axis], columns))
            first = reduced(ops.minimum, shown, np.int32(dims[axis]), targets.index(axis))
        # A row with nothing to see has the same weight in every column.
        is_blind = ops.compare(last, like(0, last), direction="LT")
        stops = ops.select(is_blind, like(dims[axis], last), ops.add(last, like(2, last)))
        starts = ops.select(is_blind, like(0, last), ops.maximum(ops.subtract(first, like(1, last)), like(0, last)))

        def for_each_row(x: Value) -> Value:
            x = ops.reshape(x, dims=tuple(1 if at == axis else dims[at] for at in targets))
            return ops.broadcast(x, dims=(*dims[:axis], 1, *dims[axis + 1 :]), dimensions=targets)

        return for_each_row(starts), for_each_row(stops)


def _has_two_edges(mask: Instruction) -> bool:
    """A guess: it holds for `(j <= i) & (j > i - n)` and for `abs(i - j) < n`, and not for `j <= i`."""
    edges = set()
    pending = [mask]
    for _ in range(_MOST_MASK_OPS):
        if pending and is_cheap(x := pending.pop()):
            edges |= {x} if x.op in (ops.compare, ops.abs_) else set()
            pending += x.operands
    return len(edges) > 1


def _followers(
    select: Instruction, axis: int, region: TiledRegion, padding: PaddedParts
) -> tuple[dict[Instruction, int], list[Instruction]] | None:
    axes = {select: axis}
    readers = []
    for x, _ in region.members:
        read = {slot: axes[y] for slot, y in enumerate(x.operands) if y in axes}
        if not read:
            continue
        (slot, own), *_ = read.items()
        follows = x.op.elementwise and all(axes.get(y) == own or _is_the_same_along(y, own) for y in x.operands)
        if follows or (read.keys() == {1} and _has_neutral_filler(x) and padding.is_masked_by(x)):
            axes[x] = own
        elif x.op is ops.transpose:
            axes[x] = x.attrs["dimensions"].index(own)
        elif x.op is ops.reduce and is_plain_reduction(x) and x.attrs["dimensions"] == (own,):
            if single_op(x.regions[0]) not in _NEUTRAL or KIND[x.shape.dtype] != "f":
                return None
            readers.append(x)
        elif x.op is ops.dot and len(read) == 1 and _contracted(x, slot) == (own,):
            readers.append(x)
        else:
            return None
    is_real = all(KIND[y.shape.dtype] in "biuf" for x in readers for y in x.operands)
    return (axes, readers) if is_real and not any(x in axes for x, _ in region.outputs) else None


def _has_neutral_filler(x: Instruction) -> bool:
    """Whether it is `where(mask, y, c)`, and c changes nothing in what reads it."""
    filler = constant_behind(x.operands[2]) if x.op is ops.select else None
    readers = (single_op(y.regions[0]) if y.op is ops.reduce else ops.add if y.op is ops.dot else None for y in x.users)
    return filler is not None and all(op and _NEUTRAL.get(op) == values_of(filler).item() for op in readers)


def _contracted(dot: Instruction, slot: int) -> tuple[int, ...]:
    return dot.attrs[("lhs_contracting_dims", "rhs_contracting_dims")[slot]]


def _is_the_same_along(x: Instruction, axis: int) -> bool:
    return not x.shape.dims or (x.op is ops.broadcast and axis not in x.axis_maps()[0])


class Skipping:
    """Inside one tile. `skips` says whether it may."""

    def __init__(self, hidden: HiddenColumns, tile: GridTile, bounds: Sequence[Value], skips: Value) -> None:
        self._hidden = hidden
        columns = np.int32(hidden.select.shape.dims[hidden.axes[hidden.select]])
        starts, stops = (tile.of(x, hidden.cut) for x in bounds)
        if hidden.end is not None:
            columns = ops.minimum(hidden.end, columns)
        rows = range(stops.ndim)
        stop = ops.select(skips, ops.minimum(reduced(ops.maximum, stops, np.int32(0), *rows), columns), columns)
        self.start = np.int32(0)
        if hidden.may_shift:
            start = ops.and_(reduced(ops.minimum, starts, columns, *rows), np.int32(-_ALIGNED))
            self.start = ops.select(skips, start, self.start)
        self._count = ops.opt_barrier(ops.subtract(stop, self.start))
        self._takes_all = ops.compare(self._count, columns, direction="GE")
        self._tails: dict[Instruction, Value] = {}  # one of the hidden columns
        self._tests: list[Value] = []

    def was_right(self) -> Value:
        return ops.or_(self._takes_all, functools.reduce(ops.and_, self._tests, np.True_))

    def operands_for(self, x: Instruction, operands: list[Value]) -> list[Value]:
        """Given the tiles of a member's operands."""
        axes = self._hidden.axes
        if x is self._hidden.select:
            self._tails[x] = _one_column(operands[3 - self._hidden.shown], axes[x])
        elif x in axes and self._hidden.masks_padding(x):
            self._tails[x] = self._tails[x.operands[1]]
        elif x in axes:
            tails = (self._tails[y] if y in axes else _one_column(z, axes[x]) for y, z in zip(x.operands, operands))
            self._tails[x] = x.op(*tails, **x.attrs)
        elif x in self._hidden.readers:
            op = single_op(x.regions[0]) if x.op is ops.reduce else ops.add
            (tail,) = (self._tails[y] for y in x.operands if y in axes)
            if op is ops.add:
                is_zero = ops.compare(tail, like(0, tail), direction="EQ")
                self._tests.append(reduced(ops.and_, is_zero, np.True_, *range(tail.ndim)))
            if x.op is ops.reduce:
                return [self._masked(operands[0], axes[x.operands[0]], _NEUTRAL[op or ops.add]), operands[1]]
            return [self._masked(y, _contracted(x, slot)[0], 0) for slot, y in enumerate(operands)]
        return operands

    def _masked(self, x: Value, axis: int, filler: float) -> Value:
        columns = ops.iota(dtype=S32, dims=x.shape, iota_dimension=axis)
        is_needed = ops.compare(columns, spread(self._count, x.shape), direction="LT")
        return ops.select(is_needed, x, full(filler, x.dtype, x.shape))


def _one_column(x: Value, axis: int) -> Value:
    limits = tuple(1 if at == axis else size for at, size in enumerate(x.shape))
    return ops.slice_(x, starts=(0,) * x.ndim, limits=limits, strides=(1,) * x.ndim) if x.ndim else x
