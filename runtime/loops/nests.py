"""One loop nest for any layouts: a vector loop with a masked end, reductions in registers, and blocks to transpose."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.ops.indexing import IndexAxes
from ...ir.types.dtypes import C128
from ..codegen import accesses as arrays
from ..codegen.accesses import NEAR, Array, Block
from ..llvm.conversions import decode, encode
from ..llvm.elementwise import combine
from ..llvm.regions import call_region, horizontal, identity, reducer, widened
from ..llvm.writer import Value
from .affine import ZERO, Index, Lanes, Position, first_lanes
from .elements import Elements
from .interior import Interior
from .schedule import CHEAP, TINY, UNROLLABLE, Schedule
from .stages import Root, Stage

Totals = dict[Root, Value]  # the reductions that are in registers

_SHORT_ROW = 96  # the cost of a padded row that is written out, so that each vector's mask is known


class Span(NamedTuple):
    """A tile's range along one axis."""

    start: Index
    stop: Index
    multiple: int  # its length is a multiple of this

    @staticmethod
    def whole(size: int) -> Span:
        return Span(ZERO, Index(size), size)


class Nest:
    """A reduction's target has the nest's axes and its total's type. A `partial` one has no initial value yet."""

    owned: tuple[int, Value, Value] | None = None  # an axis of a scatter's result, and this task's range of it
    upcoming: Sequence[Array] = ()  # to prefetch

    def __init__(
        self,
        elements: Elements,
        stage: Stage,
        schedule: Schedule,
        targets: dict[Root, Array],
        spans: list[Span],
        partial: set[Root],
    ) -> None:
        self.elements = elements
        self.f = elements.f
        self.stage = stage
        self.schedule = schedule
        self.targets = targets
        self.spans = spans
        self.partial = partial
        self.position = [span.start for span in spans]
        self.lanes = Lanes(schedule.lanes)
        self.loops = [*schedule.order, *schedule.blocked]  # a blocked axis has two
        self.blocks: dict[int, Block] = {}
        self._held: dict[Root, list[tuple[Position, Value]]] = {}  # stores that wait for their neighbours in memory
        # Each reduction stays in registers from this depth in.
        self.depths = {
            root: max((depth + 1 for depth, axis in enumerate(self.loops) if axis not in root.reduced), default=0)
            for root in stage.roots
            if root.reduces
        }

    def emit(self) -> None:
        root = self.stage.roots[0]
        self.elements.joined_tests = self.schedule.joined_tests
        with self.elements.scope():
            if (x := root.value).op is ops.dynamic_update_slice:
                corner = self.elements.corner(x.operands[2:], x.shape.dims, self.stage.space.dims)
                self.targets[root] = self.targets[root]._replace(corner=tuple(index.times(-1) for index in corner))
            self._level(0, {})
        self.elements.joined_tests = {}

    def _level(self, depth: int, totals: Totals) -> Totals:
        opened = [root for root, at in self.depths.items() if at == depth]
        totals = totals | {root: self._identity(root).spread(self.schedule.lanes) for root in opened}
        if depth < len(self.loops):
            totals = self._loop(depth, totals) if depth < len(self.schedule.order) else self._block(depth, totals)
        else:
            totals = self._body(totals)
        for root in opened:
            self._flush(root, totals.pop(root), depth)
        return totals

    def _identity(self, root: Root) -> Value:
        return identity(self.f, reducer(root.value), self.targets[root].dtype)

    def _loop(self, depth: int, totals: Totals) -> Totals:
        f = self.f
        axis = self.loops[depth]
        schedule = self.schedule
        start, stop, multiple = self.spans[axis]
        step = schedule.lanes if axis in (schedule.vector, *schedule.blocked) else 1
        length = stop.minus(start)
        left = ZERO
        if axis == schedule.vector and multiple % step:
            left = Index(length.constant % step) if length.is_constant else Index.of(length.first(f) % step)
        stop = stop.minus(left)
        if length.is_constant and axis not in schedule.blocked and self._writes_out(depth, length.constant // step):
            with self._interleaving(depth, length.constant // step):
                for number in range(length.constant // step):
                    totals = self._round(depth, start.plus(number * step), totals)
        else:
            with f.loop(start.first(f), stop.first(f), step, list(totals.values()), f"dim{axis}") as loop:
                if axis in schedule.blocked:
                    self.blocks[axis] = Block(loop.index, f.intrinsic("smin", stop.first(f) - loop.index, step))
                if axis == schedule.vector and schedule.has_interior and not totals:
                    self._round_by_place(depth, loop.index)
                else:
                    carried = dict(zip(totals, loop.carried))
                    loop.carried = list(self._round(depth, Index.of(loop.index), carried).values())
            totals = dict(zip(totals, loop.carried))
        return totals if left == ZERO else self._tail(depth, stop, left.first(f), totals)

    def _round_by_place(self, depth: int, counter: Value) -> None:
        """One body for the edges, which is written first because it shows where they are, and one for the interior."""
        f = self.f
        choose, at_edge, inside, done = map(f.label, ("choose", "edge", "interior", "round.done"))

        def write_body(label: str) -> None:
            f.begin(label)
            with f.scope():
                self._round(depth, Index.of(counter), {})
            f.jump(done)

        interior = self.elements.interior = Interior(counter, self.schedule.dims[self.loops[depth]])
        f.jump(choose)
        write_body(at_edge)
        span = interior.settle()
        starts = len(span) - self.schedule.lanes + 1
        f.begin(choose)
        if starts > 0:
            with f.scope():
                f.branch((counter - span.start).compare("uge", starts), at_edge, inside, rarely=True)
            write_body(inside)
        else:
            f.jump(at_edge)
        f.begin(done)
        self.elements.interior = None

    @contextlib.contextmanager
    def _interleaving(self, depth: int, rounds: int) -> Iterator[None]:
        """Where the innermost rounds fill each other's gaps, as an image's colours do, they share one plain store."""
        axis = self.loops[depth]
        vector = self.schedule.vector
        is_innermost = depth == len(self.loops) - 1 and vector != axis
        if vector is None or not is_innermost or self.lanes.mask is not None or not 1 < rounds <= NEAR:
            yield
            return
        self._held = {
            root: []
            for root, target in self.targets.items()
            if not self.stage.scatter
            and (target.strides[axis], target.strides[vector]) == (1, rounds)
            and target.dtype != C128
        }
        yield
        for root, stores in self._held.items():
            if stores:  # a reduction has none
                positions, vectors = zip(*stores)
                arrays.store_interleaved(self.targets[root], positions[0], vectors)
        self._held = {}

    def _block(self, depth: int, totals: Totals) -> Totals:
        start, length = block = self.blocks[self.loops[depth]]
        with self.f.loop(start, start + length, 1, list(totals.values()), f"dim{self.loops[depth]}") as loop:
            self.elements.blocks[loop.index] = block
            loop.carried = list(self._round(depth, Index.of(loop.index), dict(zip(totals, loop.carried))).values())
            del self.elements.blocks[loop.index]
        return dict(zip(totals, loop.carried))

    def _writes_out(self, depth: int, rounds: int) -> bool:
        vector = self.schedule.vector
        cost = self.schedule.cost
        if vector is None and self.stage.space.size <= TINY:
            return rounds <= 1 or cost <= UNROLLABLE
        if self.loops[depth] == vector and self.schedule.tests_lanes and depth == len(self.loops) - 1:
            return rounds <= 1 or rounds * cost <= _SHORT_ROW
        innermost = depth == len(self.loops) - 1 and self.loops[depth] != vector
        return rounds <= (4 if innermost and cost <= 3 * CHEAP else 1)

    def _tail(self, depth: int, start: Index, left: Value, totals: Totals) -> Totals:
        full = self.lanes
        self.lanes = first_lanes(self.schedule.lanes, left)
        if left.constant is not None:
            totals = self._round(depth, start, totals)
        else:
            with self.f.when(left > 0, list(totals.values())) as branch:
                branch.carried = list(self._round(depth, start, totals).values())
            totals = dict(zip(totals, branch.carried))
        self.lanes = full
        return totals

    def _round(self, depth: int, index: Index, totals: Totals) -> Totals:
        axis = self.loops[depth]
        outer = self.position[axis]
        self.position[axis] = index._replace(step=int(axis == self.schedule.vector))
        with self.elements.scope():
            totals = self._level(depth + 1, totals)
        self.position[axis] = outer
        return totals

    def _body(self, totals: Totals) -> Totals:
        elements = self.elements
        position = tuple(self.position)
        lanes = self.lanes
        stores = []
        totals = dict(totals)
        for array in self.upcoming:
            arrays.prefetch(array, position, lanes)
        for root, target in self.targets.items():
            x = root.value
            self.f.comment(f"{x.shape} {x.op.name}")
            if root.reduces:
                term = widened(elements.value(root.looped, position, lanes), target.dtype)
                total = combine(reducer(x), target.dtype, totals[root], term)
                if lanes.mask is not None and self.schedule.vector in root.reduced:
                    total = lanes.mask.select(total, totals[root])
                totals[root] = total
            elif x.op is ops.scatter:
                self._scatter(root, position)
            elif target.dtype != x.shape.dtype:
                stores.append((root, elements.value(x, position, lanes)))
            else:
                stores.append((root, elements.raw(root.looped, position, lanes)))
        for root, raw in stores:  # after every load: a result may take its operand's place
            if root in self._held:
                self._held[root].append((position, raw.spread(lanes.width)))
            else:
                arrays.store(self.targets[root], position, lanes, raw)
        return totals

    def _flush(self, root: Root, total: Value, depth: int) -> None:
        """Add what the registers hold to the target, which the first round of the outer reduced loops starts."""
        f = self.f
        x = root.value
        target = self.targets[root]
        position = tuple(self.position)
        op = reducer(x)
        dtype = target.dtype
        lanes = self.lanes
        if self.schedule.vector in (None, *root.reduced):
            total = horizontal(op, dtype, total)
            lanes = Lanes()
        before = self._identity(root) if root in self.partial else self.elements.value(x.operands[1], (), Lanes())
        before = widened(before, dtype)
        progress = ZERO
        for axis in set(self.loops[:depth]) & set(root.reduced):
            progress = progress.plus(position[axis].minus(self.spans[axis].start)._replace(step=0))
        if progress != ZERO:
            earlier = decode(arrays.load(target, position, lanes, {}), dtype)
            before = progress.first(f).equals(0).select(before, earlier)
        arrays.store(target, position, lanes, encode(combine(op, dtype, before, total), dtype))

    def _scatter(self, root: Root, position: Position) -> None:
        x = root.value
        target = self.targets[root]
        f = self.f
        lanes = self.lanes
        axes = IndexAxes.of(x.attrs)
        starts, place = self.elements.window_starts(x, position, lanes)
        window = {axis: self.stage.space.dims[at] for axis, at in zip(axes.spanned(x.shape.rank), axes.window)}
        inside = f.value("i1", 1)
        for axis, start in starts.items():
            inside &= start.compare("ule", x.shape.dims[axis] - window.get(axis, 1))
            if self.owned is not None and axis == self.owned[0]:
                inside &= (start >= self.owned[1]) & (start < self.owned[2])
        if self.stage.space.size == 1:  # a lone element that is dropped goes to a spare place, which takes no jump
            starts = {axis: inside.select(start, 0) for axis, start in starts.items()}
            target = target._replace(pointer=inside.select(target.pointer, f.alloca(target.dtype.itemsize)))
            inside = f.value("i1", 1)
        for axis, start in starts.items():
            place[axis] = place[axis].plus(Index.of(start))
        with f.when(inside), self.elements.scope():
            update = self.elements.value(root.looped, position, lanes)
            old = decode(arrays.load(target, tuple(place), lanes, {}), target.dtype)
            arrays.store(
                target, tuple(place), lanes, encode(call_region(f, x.regions[0], [old, update])[0], target.dtype)
            )
