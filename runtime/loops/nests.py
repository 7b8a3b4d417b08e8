"""A stage as loops: serial ones in the schedule's order, around a body for one element.

A reduction stays in an accumulator from the deepest loop on that it does not reduce. If some of its axes lie further
out, each visit adds to what memory holds, and the first starts from the initial value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import field
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.indexing import IndexAxes
from ...ir.types.dtypes import S64
from . import nodes
from .affine import ZERO, Element, Index, Memory, MemRef, Variable
from .builder import Builder
from .cuts import Span
from .elements import Elements, only_before
from .nodes import Accumulator, Combine, Expression, Number, Statement, arithmetic, cast, in_bounds, node
from .reductions import identity, reducer
from .schedule import Schedule
from .stages import Root, Stage

_LISTED = 512  # windows of a scatter that a thread looks through at a time


class OwnedRange(NamedTuple):
    """The part of a scatter's result that one tile writes: from `start` up to `stop` along this axis."""

    axis: int
    start: Index
    stop: Index


@node
class Nest(Statement):
    """A stage over a range of each axis. It has a body once it has been `expanded`.

    A reduction's target has the nest's axes and its total's type. A `partial` one gets its initial value later.
    """

    stage: Stage
    schedule: Schedule
    spans: Sequence[Span]
    sources: Mapping[Instruction, MemRef]
    targets: Mapping[Root, MemRef]
    partial: Set[Root]
    owned: OwnedRange | None = None
    upcoming: Sequence[MemRef] = ()  # to prefetch
    stops: Mapping[int, Index] = field(default_factory=dict)  # the run-time extents of some axes
    # Each reduction's own, past which it must not read.
    sum_stops: Mapping[Root, Mapping[int, Index]] = field(default_factory=dict)
    shown: Mapping[Instruction, Mapping[int, Index]] = field(default_factory=dict)  # see `Elements`
    body: Sequence[Statement] = ()
    totals: Sequence[tuple[Accumulator, Root]] = ()

    @property
    def loops(self) -> list[int]:
        """Their axes. A blocked one has two."""
        return [*self.schedule.order, *self.schedule.blocked]

    def depth_of(self, root: Root) -> int:
        """How many loops lie around a reduction's accumulator."""
        return max((depth + 1 for depth, axis in enumerate(self.loops) if axis not in root.reduced), default=0)

    def must_visit(self, axis: int) -> bool:
        """Whether a sum would be left unwritten if the range of this axis were empty."""
        return any(axis in root.reduced and axis in self.loops[: self.depth_of(root)] for root in self.stage.roots)

    def __str__(self) -> str:
        ranges = "" if self.body else f" over {self.stage.space.without_layout()}"
        return "nest for " + ", ".join(root.value.op.name for root in self.stage.roots) + ranges


class _Expansion:
    def __init__(self, nest: Nest, vector_bytes: int) -> None:
        self.nest = nest
        self.schedule = schedule = nest.schedule
        self.b = Builder()
        self.elements = Elements(nest.sources, vector_bytes, schedule.vector, schedule.joined_tests, nest.shown)
        self.targets = dict(nest.targets)
        self.position = [span.start for span in nest.spans]
        self.loops = nest.loops
        self.totals: dict[Root, Accumulator] = {}
        self.depths = {root: nest.depth_of(root) for root in nest.stage.roots if root.reduces}
        self._block_lengths: dict[int, Index] = {}
        root = nest.stage.roots[0]
        if (x := root.value).op is ops.dynamic_update_slice:
            corner = self.elements.corner(x.operands[2:], x.shape.dims, nest.stage.space.dims)
            self.targets[root] = self.targets[root]._replace(corner=tuple(self.b.named(i).times(-1) for i in corner))

    def level(self, depth: int) -> None:
        opened = [root for root, at in self.depths.items() if at == depth]
        with self.b.accumulating(list(map(self._identity, opened))) as totals:
            self.totals |= zip(opened, totals)
            if depth < len(self.loops):
                with self._loop(depth):
                    self.level(depth + 1)
            else:
                self._body()
        for root in opened:
            self._flush(root, depth)

    def _identity(self, root: Root) -> Expression:
        dtype = self.targets[root].dtype
        return Number(dtype, identity(reducer(root.value), dtype))

    @contextlib.contextmanager
    def _loop(self, depth: int) -> Iterator[None]:
        axis = self.loops[depth]
        before = self.position[axis]
        start, stop, multiple = self.nest.spans[axis]
        is_block = depth >= len(self.schedule.order)
        step = self.schedule.lanes if axis in self.schedule.blocked and not is_block else 1
        if is_block:
            loop = self.b.loop(Variable(f"i{axis}", axis), before, before.plus(self._block_lengths[axis]), kind="block")
        elif self.nest.owned and axis == self._last_listed_axis():
            loop = self._owned_windows(self.nest.owned, axis)
        else:
            variable = Variable(f"block{axis}" if axis in self.schedule.blocked else f"i{axis}", axis)
            loop = self.b.loop(variable, start, stop, step=step, multiple=multiple)
        with loop as index:
            self.position[axis] = index
            if axis in self.schedule.blocked and not is_block:
                self._block_lengths[axis] = self.b.named(arithmetic("min", stop.minus(index), step))
            yield
        self.position[axis] = before

    def _last_listed_axis(self) -> int | None:
        """Of a scatter's loops over its windows, the innermost, unless that runs in blocks."""
        inside = self.nest.stage.roots[0].value.attrs["update_window_dims"]
        listing = [axis for axis in self.loops if axis not in inside and self.schedule.dims[axis] > 1]
        return listing[-1] if listing and listing[-1] not in self.schedule.blocked else None

    @contextlib.contextmanager
    def _owned_windows(self, owned: OwnedRange, axis: int) -> Iterator[Index]:
        """A loop over those that land in this tile's part. They are listed first, since no CPU could predict a test."""
        b = self.b
        start, stop, _ = self.nest.spans[axis]
        listed = Element(Memory("owned", None, stack_bytes=(_LISTED + 1) * S64.itemsize), S64, ZERO)
        count = listed.after(_LISTED)
        with b.loop(Variable("first"), start, stop, step=_LISTED) as first:
            b.store([count], [Number(S64, 0)])
            with b.loop(Variable("window"), first, first + arithmetic("min", stop - first, _LISTED)) as window:
                self.position[axis] = window
                starts, _ = self.elements.window_starts(self.nest.stage.roots[0].value, tuple(self.position))
                is_owned = in_bounds((starts[owned.axis] - owned.start, owned.stop - owned.start))
                so_far = Index.of(nodes.load(count))
                following = so_far + Index.of(cast("convert", is_owned, S64))
                b.store([listed.after(so_far), count], [nodes.Count(S64, window), nodes.Count(S64, following)])
            with b.loop(Variable("number"), 0, Index.of(nodes.load(count))) as number:
                yield b.named(Index.of(nodes.load(listed.after(number))))

    def _body(self) -> None:
        position = tuple(self.position)
        for array in self.nest.upcoming:
            self.b.add(nodes.Prefetch(array.at(position)))
        stored = {}
        for root, target in self.targets.items():
            if root.value.op is ops.scatter:
                self._scatter(root)
                continue
            value = cast("exact", self.elements.at(root.looped, position), target.dtype)
            if root.reduces:
                total = self.totals[root]
                value = self._within_extents(root, value)
                self.b.assign([total], [Combine(target.dtype, reducer(root.value), total.read(), value)])
            else:
                stored[root] = value
        if stored:
            self.b.store([self.targets[root].at(position) for root in stored], list(stored.values()))

    def _within_extents(self, root: Root, value: Expression) -> Expression:
        """The loop may go further than a sum: for another root's sake, or since a tile takes at least one element."""
        for axis, stop in self.nest.sum_stops.get(root, {}).items():
            overshoots = self.nest.spans[axis].start != ZERO and self.nest.must_visit(axis)
            if axis in root.reduced and (self.nest.stops.get(axis) != stop or overshoots):
                size = self.schedule.dims[axis]
                value = only_before(stop, tuple(self.position), axis, size, value, self._identity(root))
        return value

    def _flush(self, root: Root, depth: int) -> None:
        x = root.value
        element = self.targets[root].at(tuple(self.position))
        dtype = element.dtype
        before = self._identity(root)
        if root not in self.nest.partial:
            before = cast("exact", self.elements.at(x.operands[1], ()), dtype)
        progress = ZERO
        for axis in sorted(set(self.loops[:depth]) & set(root.reduced)):
            progress = progress.plus(self.position[axis].minus(self.nest.spans[axis].start))
        if progress != ZERO:
            before = nodes.Select(dtype, in_bounds((progress, 1)), before, nodes.load(element))
        self.b.store([element], [Combine(dtype, reducer(x), before, self.totals[root].read())])

    def _scatter(self, root: Root) -> None:
        x = root.value
        space = self.nest.stage.space
        position = tuple(self.position)
        axes = IndexAxes.of(x.attrs)
        starts, place = self.elements.window_starts(x, position)
        window = {axis: space.dims[at] for axis, at in zip(axes.spanned(x.shape.rank), axes.window)}
        tests: list[tuple[Index, Index | int]] = []
        tests += [(start, x.shape.dims[axis] - window.get(axis, 1) + 1) for axis, start in starts.items()]
        if owned := self.nest.owned:
            tests.append((starts[owned.axis].minus(owned.start), owned.stop.minus(owned.start)))
        fits = in_bounds(*tests)
        is_lone = space.size == 1  # then one that is dropped reads at 0, which takes no jump
        for axis, start in starts.items():
            kept = Index.of(nodes.Select(S64, fits, nodes.Count(S64, start), Number(S64, 0))) if is_lone else start
            place[axis] = place[axis].plus(kept)
        old = nodes.load(element := self.targets[root].at(tuple(place)))
        new = nodes.CallRegion(old.dtype, x.regions[0], [old, self.elements.at(root.looped, position)])
        with self.b.when(None if is_lone else fits):
            self.b.add(nodes.Store([element], [new], only_if=fits if is_lone else None))


def expanded(nest: Nest, vector_bytes: int) -> tuple[Sequence[Statement], list[tuple[Accumulator, Root]]]:
    """The loops, and the root that each of their accumulators is for."""
    expansion = _Expansion(nest, vector_bytes)
    expansion.level(0)
    return expansion.b.statements, [(total, root) for root, total in expansion.totals.items()]
