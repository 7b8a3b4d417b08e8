"""How one nest runs: the order of its loops, and the axis that its vectors lie along, chosen by what it reads."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.indexing import IndexAxes
from ...ir.plan.tiling import is_view
from ...ir.types.layout import ceil_div
from ...ir.types.shape import order_of
from .accesses import NEAR, Array
from .stages import Stage, own_cost, repeats

TINY = 16  # elements of a nest that may be written out one by one
CHEAP = 12  # machine instructions of a body that may be written several times over
_SHORT_SUM = 32
_HORIZONTAL, _TRANSPOSED = 12, 8  # machine instructions to sum a vector's lanes, and to get one by transposing

# How a value's position moves with one axis of the nest: along which of its own axes, and by how much (None: anyhow).
Motion = tuple[int, int | None] | None


class Schedule(NamedTuple):
    dims: list[int]  # the stage's, once axes that follow each other in all memory have been joined
    order: list[int]  # of the loops, from the outside in
    cost: int  # machine instructions for one round of the body
    vector: int | None = None
    lanes: int = 1
    blocked: Sequence[int] = ()  # axes along which an operand that disagrees with the vector's is consecutive


class _Access(NamedTuple):
    strides: tuple[int | None, ...]  # for each axis of the nest; None where it jumps about
    weight: int  # how many times it happens for one element; 0 if only once for a whole sum
    stores: bool
    transposable: bool


class _Survey:
    """What one nest reads and writes, found by following each of its axes back through the members."""

    def __init__(self, stage: Stage, stored: Mapping[Instruction, Array], targets: Sequence[Array]) -> None:
        self.stored = stored
        self.accesses: list[_Access] = []
        self.cost, self.widest, self.picks = 0, max(target.dtype.itemsize for target in targets), False
        self.counted: set[int] = set()  # axes whose index is used for more than an offset
        self._seen: set[Hashable] = set()
        own: list[Motion] = [(axis, 1) if size > 1 else None for axis, size in enumerate(stage.space.dims)]
        for root, target in zip(stage.roots, targets):
            place = _followed(own, stage.scatter, 0) if stage.scatter else own
            self._note(target, place, int(not root.reduces), stores=True)
            self._visit(root.looped, own, 1, direct=not stage.scatter)
        if stage.scatter:
            self.counted = set(range(stage.space.rank))

    def _visit(self, x: Instruction, motions: Sequence[Motion], weight: int, direct: bool) -> None:
        if (key := (x, *motions)) in self._seen:
            return
        self._seen.add(key)
        self.widest = max(self.widest, x.shape.dtype.itemsize if any(motions) else 1)
        if x in self.stored:
            return self._note(self.stored[x], motions, weight, transposable=direct)
        self.cost += own_cost(x) * weight
        if x.op is ops.iota or not (x.op.elementwise or is_view(x) or x.op in (ops.copy, ops.bitcast_convert)):
            self.counted |= {axis for axis, motion in enumerate(motions) if motion}
            self.picks |= x.op in (ops.concatenate, ops.pad)
            direct = False
        for slot, operand in enumerate(x.operands):
            self._visit(operand, _followed(motions, x, slot), weight * repeats(x), direct)

    def _note(
        self, array: Array, motions: Sequence[Motion], weight: int, stores: bool = False, transposable: bool = False
    ) -> None:
        strides = (_times(array.strides[motion[0]], motion[1]) if motion else 0 for motion in motions)
        self.accesses.append(_Access(tuple(strides), weight, stores, transposable))


def _times(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a * b


def _followed(motions: Sequence[Motion], x: Instruction, slot: int) -> list[Motion]:
    """The motions of `x`, as those of one of its operands."""
    moves = _operand_moves(x, slot) if x.operands[slot].shape.dims else {}
    return [
        (move[0], _times(move[1], motion[1])) if motion and (move := moves.get(motion[0])) else None
        for motion in motions
    ]


def _operand_moves(x: Instruction, slot: int) -> Mapping[int, Motion]:
    """By axis of `x`, or of a scatter's updates."""
    if x.op is ops.scatter:
        index_map = IndexAxes.of(x.attrs).index_maps(x.shape.rank, x.operands[1].shape.rank)[slot]
    else:
        index_map = x.index_maps()[slot]
    moves = {
        ours: (theirs, step)
        for theirs, (ours, step) in enumerate(zip(index_map.along, index_map.steps))
        if ours is not None
    }
    return moves | dict.fromkeys(index_map.jumps, (0, None))


class Scheduler:
    """`extents` are a tile's, on the axes that are cut. A reduction's target has the nest's axes."""

    def __init__(
        self,
        stage: Stage,
        stored: Mapping[Instruction, Array],
        targets: Sequence[Array],
        extents: Mapping[int, int],
        vector_bytes: int,
    ) -> None:
        self.stage, self.survey = stage, _Survey(stage, stored, targets)
        self.sums = [set(root.reduced) for root in stage.roots if root.reduces]
        self.lanes = vector_bytes // max(self.survey.widest, 4)
        self.dims = list(stage.space.dims)
        order = self._join([axis for axis in order_of(stage.space) if self.dims[axis] > 1], set(extents))
        self.sizes = {axis: extents.get(axis, self.dims[axis]) for axis in order}  # minor to major

    def _join(self, order: list[int], cut: set[int]) -> list[int]:
        """Run on from one axis into the next, where every array does."""
        joined, accesses = order[:1], self.survey.accesses
        for major in order[1:]:
            minor = joined[-1]
            steps = [(access.strides[minor], access.strides[major]) for access in accesses]
            follows = all(inner is not None and outer == inner * self.dims[minor] for inner, outer in steps)
            alike = all((minor in axes) == (major in axes) for axes in self.sums)
            if follows and alike and not {minor, major} & (cut | self.survey.counted):
                self.dims[minor], self.dims[major] = self.dims[minor] * self.dims[major], 1
            else:
                joined.append(major)
        return joined

    def schedule(self) -> Schedule:
        survey, sizes, scatter, size = self.survey, self.sizes, self.stage.scatter, self.stage.space.size
        cost, order, candidates = survey.cost + len(survey.accesses), list(sizes)[::-1], list(sizes)
        if scatter:  # window by window; only the elements of one window are sure to land apart
            candidates = [axis for axis in sizes if axis in scatter.attrs["update_window_dims"]]
            order.sort(key=lambda axis: (axis in candidates, axis))
        vector = min(candidates, key=self._time, default=None)
        # On a few elements, masks cost more than they save: a load must wait for a masked store to finish.
        written_out = size <= TINY and (survey.picks or (size not in (4, 8, 16) and cost <= 40))
        if vector is None or written_out or self._time(vector) >= self._scalar_time():
            return Schedule(self.dims, order, cost)
        lanes = min(self.lanes, 1 << (sizes[vector] - 1).bit_length())
        across = [self._consecutive_axis(access, vector) for access in survey.accesses]
        blocked = [axis for axis in dict.fromkeys(across) if axis is not None and lanes == self.lanes][:2]
        # A short sum goes inside the vector loop, to stay in registers. A long one keeps the order of memory.
        inner = [axis for axis in order if self.sums and all(axis in axes and vector not in axes for axes in self.sums)]
        if math.prod(sizes[axis] for axis in inner) > _SHORT_SUM or blocked:
            inner = []
        minor = order[order.index(vector) + 1 :]
        if not (self.sums or blocked or scatter) and math.prod(sizes[axis] for axis in minor) <= NEAR:
            inner = minor  # so that each cache line is finished in one visit
        order = [*(axis for axis in order if axis != vector and axis not in inner), vector, *inner]
        return Schedule(self.dims, order, cost, vector, lanes * self._registers(vector, cost), blocked)

    def _registers(self, vector: int, cost: int) -> int:
        """A cheap body takes several registers at once, which keeps several sums in flight."""
        size, survey = self.sizes[vector], self.survey
        if cost > CHEAP or survey.counted or any(access.strides[vector] not in (0, 1) for access in survey.accesses):
            return 1
        return next((n for n in (4, 2) if size >= (64 if size % (n * self.lanes) == 0 else 1024) * n), 1)

    def _consecutive_axis(self, access: _Access, vector: int) -> int | None:
        """The axis along which to load a square of an operand whose lanes lie far apart."""
        stride = access.strides[vector]
        if not access.transposable or stride is None or abs(stride) <= NEAR:
            return None
        long = (axis for axis, size in self.sizes.items() if size >= self.lanes // 2)
        return next((axis for axis in long if access.strides[axis] == 1), None)

    def _time(self, axis: int) -> float:
        """Machine instructions for one element, if the lanes run along `axis`."""
        size = self.sizes[axis]
        vectors, time = ceil_div(size, self.lanes), self.survey.cost
        for access in self.survey.accesses:
            stride = access.strides[axis]
            if stride in (0, 1):
                each = 1
            elif stride is not None and abs(stride) <= NEAR:
                each = abs(stride) * (1 + access.stores) + 1
            else:
                each = 2 * min(self.lanes, size) if self._consecutive_axis(access, axis) is None else _TRANSPOSED
            time += each * (access.weight or 1 / vectors)
        return (time * vectors + _HORIZONTAL * sum(axis in axes for axes in self.sums)) / size

    def _scalar_time(self) -> float:
        x, time = self.stage.roots[0].value, self.survey.cost + sum(a.weight for a in self.survey.accesses) + 1
        if x.op is ops.dot and (summed := x.attrs["lhs_contracting_dims"]):
            length = x.operands[0].shape.dims[summed[-1]]
            if length >= 8:  # then the lanes run along the sum
                return time / min(length, self.lanes) + _HORIZONTAL
        return time
