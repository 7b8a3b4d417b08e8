"""One loop nest, for any layouts: a vector loop with a masked end, reductions in registers, and blocks for transposes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.dtypes import working_type
from ...ir.graph import Instruction
from ...ir.ops.indexing import IndexAxes
from . import arrays
from .arrays import Array, Block
from .conversions import decode, encode
from .elements import Elements, call_region, horizontal, identity, reducer
from .elementwise import combine
from .indices import ZERO, Index, Lanes, Position, first_lanes
from .llvm import Value
from .stages import TINY, Root, Stage


class Span(NamedTuple):
    """A tile's range along one axis."""

    start: Index
    stop: Index
    multiple: int  # its length is a multiple of this

    @staticmethod
    def whole(size: int) -> Span:
        return Span(ZERO, Index(size), size)

    @property
    def length(self) -> int | None:
        length = self.stop.minus(self.start)
        return length.constant if length.is_constant else None


class Nest:
    """A reduction's target has the nest's axes, and is `partial` if the initial value is left for later."""

    def __init__(
        self, elements: Elements, stage: Stage, targets: Sequence[Array], spans: list[Span], partial: set[Root]
    ) -> None:
        self.elements, self.f, self.stage, self.spans, self.partial = elements, elements.f, stage, spans, partial
        self.targets = dict(zip(stage.roots, targets))
        self.position = [span.start for span in spans]
        self.loops = [*stage.order, *stage.blocked]  # a blocked axis has two
        self.lanes = Lanes(stage.lanes)
        self.blocks: dict[int, Block] = {}
        self.owned: tuple[int, Value, Value] | None = None  # the only part of a scatter's result that this task writes
        # Each reduction stays in registers from this depth in.
        self.depths: dict[Root, int] = {}
        for root in stage.roots:
            if root.reduces:
                kept = [at for at, axis in enumerate(self.loops) if axis not in root.value.attrs["dimensions"]]
                self.depths[root] = max(kept, default=-1) + 1

    def emit(self) -> None:
        x = self.stage.roots[0].value
        if x.op is ops.dynamic_update_slice:
            corner = self.elements.corner(x.operands[2:], x.shape.dims, self.stage.space.dims)
            root = self.stage.roots[0]
            self.targets[root] = self.targets[root]._replace(corner=tuple(index.times(-1) for index in corner))
        with self.elements.scope():
            self._level(0, {})

    def _level(self, depth: int, totals: dict[Root, Value]) -> dict[Root, Value]:
        opened = [root for root, at in self.depths.items() if at == depth]
        totals = totals | {root: self._identity(root).spread(self.stage.lanes) for root in opened}
        totals = self._body(totals) if depth == len(self.loops) else self._loop(depth, totals)
        for root in opened:
            self._flush(root, totals.pop(root), depth)
        return totals

    def _identity(self, root: Root) -> Value:
        return identity(self.f, reducer(root.value), root.value.shape.dtype)

    def _loop(self, depth: int, totals: dict[Root, Value]) -> dict[Root, Value]:
        f, axis, stage = self.f, self.loops[depth], self.stage
        span = self.spans[axis]
        if depth >= len(stage.order):
            block = self.blocks[axis]
            with f.loop(block.start, block.start + block.length, 1, list(totals.values()), f"dim{axis}") as loop:
                self.elements.blocks[loop.index] = block
                loop.carried = self._round(depth, Index.of(loop.index), dict(zip(totals, loop.carried)))
                del self.elements.blocks[loop.index]
            return dict(zip(totals, loop.carried))
        step = stage.lanes if axis == stage.vector or axis in stage.blocked else 1
        ragged = axis == stage.vector and span.multiple % step != 0
        length, stop = span.length, span.stop
        if ragged:
            left = f.value("i64", length % step) if length is not None else span.stop.minus(span.start).first(f) % step
            stop = stop.minus(Index.of(left))
        rounds = None if length is None else length // step if ragged else -(-length // step)
        if rounds is not None and axis not in stage.blocked and (rounds <= 1 or self._writes_out(depth, rounds)):
            for number in range(rounds):
                totals = dict(zip(totals, self._round(depth, span.start.plus(number * step), totals)))
        else:
            with f.loop(span.start.first(f), stop.first(f), step, list(totals.values()), f"dim{axis}") as loop:
                if axis in stage.blocked:
                    self.blocks[axis] = Block(loop.index, f.intrinsic("smin", stop.first(f) - loop.index, step))
                loop.carried = self._round(depth, Index.of(loop.index), dict(zip(totals, loop.carried)))
            totals = dict(zip(totals, loop.carried))
        return self._tail(depth, stop, span.stop.minus(stop).first(f), totals) if ragged else totals

    def _writes_out(self, depth: int, rounds: int) -> bool:
        if self.stage.vector is None and self.stage.space.size <= TINY:
            return self.stage.cost <= 40
        return (
            depth == len(self.loops) - 1
            and rounds <= 4
            and self.stage.cost <= 12
            and self.loops[depth] != self.stage.vector
        )

    def _tail(self, depth: int, start: Index, left: Value, totals: dict[Root, Value]) -> dict[Root, Value]:
        if left.constant == 0:
            return totals
        full, self.lanes = self.lanes, first_lanes(self.stage.lanes, left)
        if left.constant is not None:
            carried = self._round(depth, start, totals)
        else:
            with self.f.when(left > 0, list(totals.values())) as branch:
                branch.carried = self._round(depth, start, totals)
            carried = branch.carried
        self.lanes = full
        return dict(zip(totals, carried))

    def _round(self, depth: int, index: Index, totals: dict[Root, Value]) -> list[Value]:
        axis = self.loops[depth]
        outer, self.position[axis] = self.position[axis], index._replace(step=int(axis == self.stage.vector))
        with self.elements.scope():
            totals = self._level(depth + 1, totals)
        self.position[axis] = outer
        return list(totals.values())

    def _body(self, totals: dict[Root, Value]) -> dict[Root, Value]:
        elements, position, lanes = self.elements, tuple(self.position), self.lanes
        stores, totals = [], dict(totals)
        for root, target in self.targets.items():
            x = root.value
            self.f.comment(f"{x.shape} {x.op.name}")
            if root.reduces:
                total = combine(reducer(x), x.shape.dtype, totals[root], elements.value(x.operands[0], position, lanes))
                summed_lanes = lanes.mask is not None and self.stage.vector in x.attrs["dimensions"]
                totals[root] = (
                    lanes.mask.select(total, totals[root]) if lanes.mask is not None and summed_lanes else total
                )
            elif x.op is ops.scatter:
                self._scatter(root, position)
            elif target.dtype != x.shape.dtype:
                stores.append((target, encode(elements.value(x, position, lanes), target.dtype)))
            else:
                stores.append(
                    (target, elements.raw(x.operands[1] if x.op is ops.dynamic_update_slice else x, position, lanes))
                )
        for target, raw in stores:  # after every load: a result may take its operand's place
            arrays.store(target, position, lanes, raw)
        return totals

    def _flush(self, root: Root, total: Value, depth: int) -> None:
        """Add what the registers hold to the target, which the first round of the outer reduced loops starts."""
        x, target, position = root.value, self.targets[root], tuple(self.position)
        op, dtype, reduced = reducer(x), working_type(x.shape.dtype), x.attrs["dimensions"]
        lanes = Lanes() if self.stage.vector is None or self.stage.vector in reduced else self.lanes
        if lanes.count == 1:
            total = horizontal(op, dtype, total)
        before = self._identity(root) if root in self.partial else self.elements.value(x.operands[1], (), Lanes())
        moved = [
            position[a].minus(self.spans[a].start)._replace(step=0) for a in set(self.loops[:depth]) if a in reduced
        ]
        if any(index != ZERO for index in moved):
            first = sum((index.first(self.f) for index in moved), start=self.f.value("i64", 0)).equals(0)
            before = first.select(before, decode(arrays.load(target, position, lanes, {}), dtype))
        arrays.store(target, position, lanes, encode(combine(op, dtype, before, total), dtype))

    def _scatter(self, root: Root, position: Position) -> None:
        x, target, f, lanes = root.value, self.targets[root], self.f, self.lanes
        starts, place = self.elements.window_starts(x, position, lanes)
        inside = f.value("i1", 1)
        for axis, start in starts.items():
            window = x.operands[2].shape.dims[spans[axis]] if axis in (spans := _window_axes(x)) else 1
            inside &= start.compare("ule", x.shape.dims[axis] - window)
            place[axis] = place[axis].plus(Index.of(start))
            if self.owned is not None and axis == self.owned[0]:
                inside &= (start >= self.owned[1]) & (start < self.owned[2])
        with f.when(inside), self.elements.scope():
            update = self.elements.value(x.operands[2], position, lanes)
            old = decode(arrays.load(target, tuple(place), lanes, {}), target.dtype)
            arrays.store(target, tuple(place), lanes, encode(call_region(x.regions[0], [old, update]), target.dtype))


def _window_axes(scatter: Instruction) -> dict[int, int]:
    """For each axis of the operand that a window spans, the updates' axis."""
    axes = IndexAxes.of(scatter.attrs)
    return dict(zip(axes.spanned(scatter.shape.rank), axes.window))
