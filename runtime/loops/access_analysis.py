"""What one nest reads and writes, found by following each of its axes back through the members' index maps.

For a nest over `(i, j)` that computes `x.T[::2] + b[j]` on a row-major x of f32[8,6], the access to x has the strides
(2, 6), and the access to b (0, 1).
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.traits import IndexMap
from ...ir.ops.indexing import IndexAxes
from ...ir.plan.tiling import is_view, reads_in_step
from ...ir.types.dtypes import KIND, real_type
from .affine import MemRef
from .stages import Stage, own_cost, reads_per_element

WIDE = 8  # bytes
_SHORT = 2**30  # elements, whose indices are tested in 32 bits


class AffineStep(NamedTuple):
    """How a value's position moves when one axis of the nest moves by 1."""

    axis: int  # the value's own
    distance: int | None  # None if it jumps about


Steps = Sequence[AffineStep | None]  # for each axis of the nest; None where the position does not move


class JoinedTest(NamedTuple):
    """Two axes of a pad or a concatenate. For pixels of 3 colours, `0 <= w < W` is tested as `0 <= 3w + c < 3W`."""

    major: int
    minor: int


class Access(NamedTuple):
    strides: tuple[int | None, ...]  # in elements, for each axis of the nest; None where it jumps about
    weight: int  # how many times it happens for one element; 0 if only once for a whole sum
    stores: bool = False
    transposable: bool = False  # it may be loaded a square at a time


class AccessAnalysis:
    """`stored` holds the values that are loaded, and `targets` the memory of each root, by the nest's axes.

    `shown` has the axes along which a selection tests its position: see `Elements`.
    """

    def __init__(
        self,
        stage: Stage,
        stored: Mapping[Instruction, MemRef],
        targets: Sequence[MemRef],
        shown: Mapping[Instruction, Container[int]],
    ) -> None:
        self.accesses: list[Access] = []
        self.cost = 0  # machine instructions for one vector, beside the accesses
        self.wide_cost = 0  # how much of that, and how many of the accesses, are on elements of 64 bits
        self.counted: set[int] = set()  # axes whose index is used for more than an offset, and so cannot be joined
        self.has_only_bytes = True  # of integers or preds, in whatever differs from one element to the next
        self.draws = False  # random bits for each element, which is one long chain of steps
        self.bounded: list[tuple[Instruction, Steps]] = []  # pads and concatenates, which only test some indices
        self._stored = stored
        self._shown = shown
        self._seen: set[Hashable] = set()

        own = [AffineStep(axis, 1) if size > 1 else None for axis, size in enumerate(stage.space.dims)]
        for root, target in zip(stage.roots, targets):
            place = _followed(own, _scattered(stage.scatter)) if stage.scatter else own
            self.accesses.append(Access(_strides(target, place), weight=0 if root.reduces else 1, stores=True))
            self.wide_cost += target.dtype.itemsize == WIDE
            self._visit(root.looped, own, weight=1, transposable=not stage.scatter)
        if stage.scatter:
            self.counted = set(range(stage.space.rank))

    @property
    def tested(self) -> set[int]:
        """The axes along which a pad or a concatenate chooses between operands."""
        return {axis for x, steps in self.bounded for axis in _using_index(x, steps)}

    def tests_across(self, minor: int, major: int, size: int) -> dict[Instruction, JoinedTest] | None:
        """How to test the major axis once it is joined with the minor, which has this size. None if that cannot be."""
        tests = {}
        for x, steps in self.bounded:
            inner = steps[minor]
            outer = steps[major]
            if outer is None or major not in _using_index(x, steps):
                continue
            if inner is None or (inner.distance, outer.distance, x.shape.dims[inner.axis]) != (1, 1, size):
                return None
            is_read_one_way = sum(y is x for y, _ in self.bounded) == 1
            is_short = all(y.shape.size < _SHORT for y in (x, *x.operands))
            if not is_read_one_way or not is_short or any(x.attrs.get("interior", ())):
                return None
            tests[x] = JoinedTest(outer.axis, inner.axis)
        return tests

    def _visit(self, x: Instruction, steps: Steps, weight: int, transposable: bool) -> None:
        if (x, *steps) in self._seen:
            return
        self._seen.add((x, *steps))
        is_wide = any(steps) and any(real_type(y.shape.dtype).itemsize == WIDE for y in (x, *x.operands[-1:]))
        self.has_only_bytes &= not any(steps) or (x.shape.dtype.itemsize == 1 and KIND[x.shape.dtype] in "biu")
        if x in self._stored:
            self.wide_cost += weight if any(steps) and real_type(x.shape.dtype).itemsize == WIDE else 0
            self.accesses.append(Access(_strides(self._stored[x], steps), weight, transposable=transposable))
            return
        self.cost += own_cost(x) * weight
        self.draws |= x.op is ops.threefry and any(steps)
        if is_wide and x.op is not ops.threefry:  # which only packs its result so
            self.wide_cost += own_cost(x) * weight
        self.counted |= {axis for axis, step in enumerate(steps) if step and step.axis in self._shown.get(x, ())}
        if reads_in_step(x):
            for operand in x.operands:
                self._visit(operand, steps if operand.shape.dims else [None] * len(steps), weight, transposable)
            return
        if x.op is ops.iota or not is_view(x):
            if x.op in (ops.concatenate, ops.pad):
                self.bounded.append((x, steps))
            else:
                self.counted |= _using_index(x, steps)
            transposable = False
        for operand, index_map in zip(x.operands, x.index_maps()):
            self._visit(operand, _followed(steps, index_map), weight * reads_per_element(x), transposable)


def _using_index(x: Instruction, steps: Steps) -> set[int]:
    """Those of the nest's axes."""
    counted = _counted_axes(x)
    return {axis for axis, step in enumerate(steps) if step and step.axis in counted}


def _counted_axes(x: Instruction) -> Container[int]:
    """Along any other axis, its index only moves the places where its operands are read."""
    axes = range(x.shape.rank)
    if x.op is ops.iota:
        return [x.attrs["iota_dimension"]]
    if x.op is ops.concatenate:
        return [x.attrs["dimension"]]
    if x.op is ops.pad:
        return [axis for axis in axes if any(x.attrs[side][axis] for side in ("low", "high", "interior"))]
    if x.op is ops.gather:
        return [axis for axis in axes if axis not in x.attrs["offset_dims"]]
    return axes


def _strides(array: MemRef, steps: Steps) -> tuple[int | None, ...]:
    return tuple([_times(array.strides[step.axis], step.distance) if step else 0 for step in steps])


def _times(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a * b


def _scattered(scatter: Instruction) -> IndexMap:
    """A scatter's nest runs over its updates. This is where in the result each of them lands."""
    return IndexAxes.of(scatter.attrs).index_maps(scatter.shape.rank, scatter.operands[1].shape.rank)[0]


def _followed(steps: Steps, index_map: IndexMap) -> Steps:
    """The steps of a value, as those of the operand that it reads by this map."""
    moves = {
        ours: AffineStep(theirs, distance)
        for theirs, (ours, distance) in enumerate(zip(index_map.along, index_map.steps))
        if ours is not None
    }
    if index_map.along:
        moves |= dict.fromkeys(index_map.jumps, AffineStep(0, None))
    followed = []
    for step in steps:
        move = step and moves.get(step.axis)
        followed.append(AffineStep(move.axis, _times(move.distance, step.distance)) if step and move else None)
    return followed
