"""The first loop pass: a fusion's stages run together, one tile at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir.plan.machine import Machine
from ...ir.types.shape import Shape
from .affine import ZERO, Index, Memory, MemRef
from .builder import Builder
from .cuts import Cuts, Span
from .nests import Nest, OwnedRange
from .nodes import Expression, Statement, Task, arithmetic, node
from .stages import Root


@node
class Stages(Statement):
    """Nests over whole arrays, and how they are to be cut. A scatter is shared out by an axis of its result instead."""

    cuts: Cuts
    owned_axis: int | None
    partials: Mapping[Root, Shape]  # of the reductions that each tile leaves a part of
    strides: Sequence[Expression]  # that only the run knows
    body: Sequence[Nest] = ()  # pyright: ignore[reportIncompatibleVariableOverride]

    def __str__(self) -> str:
        return "stages" + "".join(f", {cut.size} in tiles of {cut.extent}" for cut in self.cuts.values())


def tile(task: Task, machine: Machine) -> Task:
    """Put the nests in a parallel loop over tiles. Scratch then holds one tile of each value that they keep."""
    stages = task.body[0]
    if not isinstance(stages, Stages):
        return task
    b = Builder()
    counts = {at: cut.pieces for at, cut in stages.cuts.items()}
    with b.tiles(counts if stages.owned_axis is None else {0: machine.threads}) as numbers:
        starts: dict[Memory, Index] = {}
        for stride in stages.strides:
            b.let(stride)
        for nest in stages.body:
            pieces = {nest.stage.tiled[at]: numbers[at] for at in stages.cuts}
            spans = list(nest.spans)
            for at, cut in stages.cuts.items():
                spans[nest.stage.tiled[at]] = span = cut.span(numbers[at])
                b.named(span.stop)
            for stop in (stop for own in (*nest.sum_stops.values(), *nest.shown.values()) for stop in own.values()):
                b.named(stop)
            for axis, stop in nest.stops.items():
                spans[axis] = _up_to(spans[axis], stop, stages.cuts, nest, axis)
                b.named(spans[axis].stop)
            for root, target in nest.targets.items():
                if root in stages.partials:
                    own = tuple(pieces.get(axis, ZERO) if axis in root.reduced else ZERO for axis in range(len(spans)))
                    starts[target.memory] = MemRef.dense(target.memory, stages.partials[root]).offset(own)
                elif root.output is None:
                    starts[target.memory] = target.offset(tuple(span.start for span in spans)).times(-1)
            sources = {x: _moved(array, starts) for x, array in nest.sources.items()}
            targets = {root: _moved(array, starts) for root, array in nest.targets.items()}
            owned = None if stages.owned_axis is None else _owned(b, nest, stages.owned_axis, numbers[0], machine)
            b.add(replace(nest, spans=spans, sources=sources, targets=targets, owned=owned))
    return task._replace(body=b.statements)


def _up_to(span: Span, stop: Index, cuts: Cuts, nest: Nest, axis: int) -> Span:
    """A tile that lies past the extent is empty, unless it has its part of a sum to write."""
    cut = next((cut for at, cut in cuts.items() if nest.stage.tiled[at] == axis), None)
    if cut is None:
        return Span(ZERO, stop, 1)
    least = int(nest.must_visit(axis))
    length = arithmetic("clamp", stop.minus(span.start).plus(-least), cut.extent - least).plus(least)
    return Span(span.start, span.start.plus(length), 1)


def _moved(array: MemRef, starts: Mapping[Memory, Index]) -> MemRef:
    return array._replace(start=starts[array.memory]) if array.memory in starts else array


def _owned(b: Builder, nest: Nest, axis: int, number: Index, machine: Machine) -> OwnedRange:
    size = nest.stage.roots[0].value.shape.dims[axis]
    start, stop = (b.named(arithmetic("div", edge.times(size), machine.threads)) for edge in (number, number.plus(1)))
    return OwnedRange(axis, start, stop)
