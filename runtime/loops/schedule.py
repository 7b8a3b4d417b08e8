"""How one nest runs: the order of its loops, and the axis that its vectors lie along, chosen by what it reads.

Take `(x * y).sum(2)` on row-major f32[100,50,3], with 8 lanes. Axes 0 and 1 follow each other in every array, so they
are joined into one of 5,000. Lanes along axis 2 would be mostly idle, and need a sum across them for each result. Lanes
along the joined axis lie 3 apart, which one wide load and a shuffle can serve. So that is the vector axis, and the
short sum runs inside it, in a register.

Costs are in machine instructions. The constants were tuned on `benchmarks/families.py`, with AVX-512 and AVX2.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.plan.machine import Machine
from ...ir.types.layout import ceil_div
from ...ir.types.shape import order_of
from ..llvm.interleaved import NEAR
from .access_analysis import WIDE, Access, AccessAnalysis, JoinedTest
from .affine import MemRef
from .elements import LANES_ALONG_SUM_FROM
from .stages import Stage

TINY = 16  # elements of a nest that may be written out one by one
CHEAP = 12  # the cost of a body that may be written several times over
UNROLLABLE = 40  # and of one that a tiny nest may write out for each element
_OVERLAPPED = 48  # and of one in a long sum that takes several vectors at once
_OVERLAPPED_FROM = 1 << 22  # elements
_LIVE_PER_VECTOR = 8  # registers that each of those vectors is taken to need
_DRAWN_FROM = 512  # random numbers, from which several vectors are drawn at once
_MOST_AROUND_A_DRAW = 400  # the cost of such a body
_IDLE_SHARE = 0.3  # of the lanes, that its last vector may leave idle
_TWICE_WRITTEN = 200  # and of one that gains enough from an interior to be compiled twice
_INTERIOR_FROM = 4  # vectors along the axis
_WHOLE_VECTORS = (4, 8, 16)  # sizes that need no mask
_SHORT_SUM = 32  # elements that may be reduced inside the vector loop
_SUM_ACROSS_LANES = 12
_SUM_IN_MEMORY = 2  # to load a total and to store it
_TRANSPOSING = 8  # to get one vector out of a transposed square
_PER_LANE = 2  # to load or store a lane by itself
_USUAL_LANES = 8
_MOST_BLOCKED = 2  # axes
_NARROWEST = 4  # bytes that a lane is counted as: narrower types are computed in registers of this width
_WIDE_SHARE = 0.4  # of the cost. Below it, the few values of 64 bits take two registers each.
_UNROLLED_FROM = 64  # elements for each register that a cheap body takes at once
_UNROLLED_WITH_TAIL_FROM = 1024  # the same, if a masked end is left over


class Schedule(NamedTuple):
    dims: list[int]  # the stage's, once axes that follow each other in all memory have been joined
    order: list[int]  # of the loops, from the outside in
    cost: int  # of one round of the body
    vector: int | None = None  # the axis that the lanes lie along
    lanes: int = 1
    blocked: Sequence[int] = ()  # axes along which an operand that disagrees with the vector's is consecutive
    work: float = 0  # for one element: machine instructions, if each served eight elements
    joined_tests: Mapping[Instruction, JoinedTest] = {}
    joined_limits: Mapping[int, int] = {}  # for an axis that has a run-time extent, the one that it was joined to
    has_interior: bool = False  # the vector loop gets a second body, for where no pad or concatenate has an edge
    tests_lanes: bool = False  # a pad or a concatenate chooses between operands along the vector axis
    total_lanes: int | None = None  # if the totals have fewer than the vector, which leaves registers for the body

    def loop_along(self, axis: int, size: int) -> tuple[int, int]:
        """The axis whose loop runs over this one of the stage's, and its steps for each of this one's."""
        minor = self.joined_limits.get(axis, axis)
        return minor, 1 if minor == axis else self.dims[minor] // size

    def longest_run(self, reduced: Collection[int], extents: Mapping[int, int]) -> int:
        """How many additions follow each other in a sum over these axes: in registers, and then in memory."""
        loops = [*self.order, *self.blocked]
        in_registers = list(itertools.takewhile(reduced.__contains__, reversed(loops)))
        rounds = {axis: extents.get(axis, self.dims[axis]) for axis in reduced}
        if self.vector is not None and self.vector in rounds:
            rounds[self.vector] = ceil_div(rounds[self.vector], self.lanes)
        inner = math.prod(count for axis, count in rounds.items() if axis in in_registers)
        outer = math.prod(count for axis, count in rounds.items() if axis not in in_registers)
        return inner * outer if self.blocked else inner + outer - 1


class Scheduler:
    """`extents` are a tile's, on the axes that are cut. `limited` ones end where only the run knows.

    A reduction's target has the nest's axes.
    """

    def __init__(
        self,
        stage: Stage,
        stored: Mapping[Instruction, MemRef],
        targets: Sequence[MemRef],
        extents: Mapping[int, int],
        machine: Machine,
        limited: Collection[int] = (),
        shown: Mapping[Instruction, Container[int]] = {},
    ) -> None:
        self.stage = stage
        self.analysis = AccessAnalysis(stage, stored, targets, shown)
        self.sums = [set(root.reduced) for root in stage.roots if root.reduces]
        is_wide = self.analysis.wide_cost >= _WIDE_SHARE * (self.analysis.cost + len(self.analysis.accesses))
        self.vector_registers = machine.vector_registers
        self.lanes = machine.vector_bytes // (WIDE if is_wide else _NARROWEST)
        self.dims = list(stage.space.dims)
        long_axes = [axis for axis in order_of(stage.space) if self.dims[axis] > 1]
        self.joined_tests: dict[Instruction, JoinedTest] = {}
        self.tested = self.analysis.tested
        self.limited = set(limited)
        self.joined_limits: dict[int, int] = {}
        loops = self._join(long_axes, cut=set(extents))
        self.sizes = {axis: extents.get(axis, self.dims[axis]) for axis in loops}  # minor to major

    def _join(self, order: list[int], cut: set[int]) -> list[int]:
        """Run on from one axis into the next, where every array does."""
        joined = order[:1]
        for major in order[1:]:
            minor = joined[-1]
            strides = [(access.strides[minor], access.strides[major]) for access in self.analysis.accesses]
            follows = all(inner is not None and outer == inner * self.dims[minor] for inner, outer in strides)
            reduced_alike = all((minor in axes) == (major in axes) for axes in self.sums)
            may_join = follows and reduced_alike and not {minor, major} & (cut | self.analysis.counted)
            tests = self._tests_across(minor, major) if major in self.tested else {}
            if may_join and minor not in self.tested | self.limited and tests is not None:
                if major in self.limited:
                    self.limited.add(minor)
                    self.joined_limits[major] = minor
                self.joined_tests |= tests
                self.tested |= {minor} if tests else set()
                self.dims[minor] *= self.dims[major]
                self.dims[major] = 1
            else:
                joined.append(major)
        return joined

    def _tests_across(self, minor: int, major: int) -> dict[Instruction, JoinedTest] | None:
        """It pays to test every lane only where the minor axis cannot fill a vector. An op keeps just one such test."""
        size = self.stage.space.dims[minor]
        tests = self.analysis.tests_across(minor, major, size) if self.dims[minor] == size < self.lanes else None
        return None if tests and tests.keys() & self.joined_tests.keys() else tests

    def schedule(self) -> Schedule:
        cost = self.analysis.cost + len(self.analysis.accesses)
        order = list(reversed(self.sizes))
        candidates = [axis for axis, size in self.sizes.items() if size > 1]  # a tile may have just one of an axis
        if scatter := self.stage.scatter:  # window by window; only the elements of one window are sure to land apart
            candidates = [axis for axis in candidates if axis in scatter.attrs["update_window_dims"]]
            order.sort(key=lambda axis: (axis in candidates, axis))
        vector = min(candidates, key=self._vector_time, default=None)
        if vector is None or self._is_written_out(cost) or self._vector_time(vector) >= self._scalar_time():
            work = _USUAL_LANES * self._scalar_time()
            return Schedule(
                self.dims, order, cost, work=work, joined_tests=self.joined_tests, joined_limits=self.joined_limits
            )

        lanes = min(self.lanes, _power_of_two_from(self.sizes[vector]))
        blocked = self._blocked_axes(vector) if lanes == self.lanes else []
        inner = [] if blocked else self._inside_vector_loop(order, vector)
        outer = [axis for axis in order if axis != vector and axis not in inner]
        is_tested = vector in self.tested
        is_long = self.sizes[vector] >= _INTERIOR_FROM * lanes
        return Schedule(
            self.dims,
            [*outer, vector, *inner],
            cost,
            vector,
            lanes * self._registers(vector, cost),
            blocked,
            _USUAL_LANES * self._vector_time(vector),
            self.joined_tests,
            self.joined_limits,
            has_interior=is_tested and is_long and not blocked and cost <= _TWICE_WRITTEN,
            tests_lanes=is_tested,
            total_lanes=lanes if self._is_long_sum(cost) and all(vector in axes for axes in self.sums) else None,
        )

    def _is_written_out(self, cost: int) -> bool:
        """On a few elements, masks cost more than they save: a load must wait for a masked store to finish."""
        size = self.stage.space.size
        return size <= TINY and (bool(self.analysis.bounded) or (size not in _WHOLE_VECTORS and cost <= UNROLLABLE))

    def _blocked_axes(self, vector: int) -> list[int]:
        across = dict.fromkeys(self._consecutive_axis(access, vector) for access in self.analysis.accesses)
        return [axis for axis in across if axis is not None][:_MOST_BLOCKED]

    def _inside_vector_loop(self, order: list[int], vector: int) -> list[int]:
        if self.sums:  # A short sum stays in registers. A long one keeps the order of memory.
            reduced = [axis for axis in order if all(axis in axes and vector not in axes for axes in self.sums)]
            return reduced if self._volume(reduced) <= _SHORT_SUM else []
        minor = order[order.index(vector) + 1 :]  # a few of these, so that each cache line is finished in one visit
        return minor if self._volume(minor) <= NEAR and not self.stage.scatter else []

    def _volume(self, axes: Sequence[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def _registers(self, vector: int, cost: int) -> int:
        """A cheap body takes several registers at once, which keeps several sums in flight."""
        is_dense = all(access.strides[vector] in (0, 1) for access in self.analysis.accesses)
        size = self.sizes[vector]
        most = self.vector_registers // _LIVE_PER_VECTOR
        if self._draws_many(cost) and is_dense:
            return next(x for x in (most, 2, 1) if x == 1 or -size % (x * self.lanes) <= size * _IDLE_SHARE)
        if self.analysis.counted or not is_dense:
            return 1
        if self._is_long_sum(cost):
            counts = (most, 2)
            return next((x for x in counts if size % (x * self.lanes) == 0 or size >= 2 * _UNROLLED_WITH_TAIL_FROM), 1)
        if cost > CHEAP or self.tested:
            # Bytes have room for more lanes. With four times as many, the masked edges cost more than that saves.
            return 2 if self.analysis.has_only_bytes and size >= 2 * _UNROLLED_FROM and not self.sums else 1
        for count in (4, 2):
            least = (
                _UNROLLED_WITH_TAIL_FROM if vector in self.limited or size % (count * self.lanes) else _UNROLLED_FROM
            )
            if size >= least * count:
                return count
        return 1

    def _draws_many(self, cost: int) -> bool:
        """One vector of random bits leaves most of a core idle, since each step waits for the last."""
        is_large = self.stage.space.size >= _DRAWN_FROM
        return self.analysis.draws and cost <= _MOST_AROUND_A_DRAW and not self.tested and is_large

    def _is_long_sum(self, cost: int) -> bool:
        """Then several vectors go through the body side by side, so that their latencies overlap."""
        is_large = self.stage.space.size >= _OVERLAPPED_FROM
        return CHEAP < cost <= _OVERLAPPED and bool(self.sums) and not self.tested and is_large

    def _consecutive_axis(self, access: Access, vector: int) -> int | None:
        """The axis along which to load a square of an operand whose lanes lie far apart."""
        stride = access.strides[vector]
        if not access.transposable or stride is None or abs(stride) <= NEAR:
            return None
        long = (axis for axis, size in self.sizes.items() if size >= self.lanes // 2)
        return next((axis for axis in long if access.strides[axis] == 1), None)

    def _vector_time(self, axis: int) -> float:
        """The cost of one element, if the lanes run along `axis`."""
        size = self.sizes[axis]
        vectors = ceil_div(size, self.lanes)
        per_vector = self.analysis.cost + sum(
            self._access_time(access, axis) * (access.weight or 1 / vectors) for access in self.analysis.accesses
        )
        sums_across = sum(axis in axes for axes in self.sums)
        long_sums = (axes for axes in self.sums if self._volume([*axes & self.sizes.keys()]) > _SHORT_SUM)
        per_vector += _SUM_IN_MEMORY * sum(axis not in axes for axes in long_sums)
        return (per_vector * vectors + _SUM_ACROSS_LANES * sums_across) / size

    def _access_time(self, access: Access, axis: int) -> int:
        stride = access.strides[axis]
        if stride in (0, 1):
            return 1
        if stride is not None and abs(stride) <= NEAR:  # whole vectors, and a shuffle
            return abs(stride) * (2 if access.stores else 1) + 1
        if self._consecutive_axis(access, axis) is not None:
            return _TRANSPOSING
        return _PER_LANE * min(self.lanes, self.sizes[axis])

    def _scalar_time(self) -> float:
        """The cost of one element with no vector axis."""
        loop_overhead = 1
        time = self.analysis.cost + sum(access.weight for access in self.analysis.accesses) + loop_overhead
        x = self.stage.roots[0].value
        if x.op is ops.dot and (contracted := x.attrs["lhs_contracting_dims"]):
            length = x.operands[0].shape.dims[contracted[-1]]
            if length >= LANES_ALONG_SUM_FROM:
                return time / min(length, self.lanes) + _SUM_ACROSS_LANES
        return time


def _power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()
