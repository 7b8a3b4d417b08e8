"""How far along each axis a fusion's loops read their inputs and write their outputs.

A need says which elements matter. This says which are touched, and that can be more: `where(iota < n, x, 0)` loads x
wherever it is computed, and roots that share a nest all go as far as the last of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ...ir.core.graph import Instruction
from ...ir.core.traits import Trait
from ...ir.plan.steps import RunTimeExtent
from ..loops import nodes
from ..loops.affine import Index, Memory, MemRef, Position, Variable
from ..loops.elements import Elements
from ..loops.fusions import FusionJob, limits_of_root, limits_of_shown
from ..loops.nodes import Expression
from ..loops.stages import Stage, plan_stages

End = RunTimeExtent | int | None  # one past the last index that is touched; None if that is not known
Touch = tuple[int, Sequence[End]]  # by an argument of the task, along each of its axes

_ANYWHERE = Index.of(Variable("anywhere"))


class _LoadFinder(Elements):
    """Notes each position at which an input is loaded."""

    def __init__(self, arrays: Sequence[Instruction], shown: Mapping[Instruction, Mapping[int, RunTimeExtent]]) -> None:
        super().__init__({x: MemRef.dense(Memory("", None), x.shape) for x in arrays}, vector_bytes=16)
        self.loads: list[tuple[Instruction, Position]] = []
        self.ends: dict[Variable, End] = {}
        self._ends_of_shown = shown

    def _operands(self, x: Instruction, position: Position) -> list[Expression]:
        """What a selection shows is read anywhere before its end."""
        inside = list(position)
        for axis, end in self._ends_of_shown.get(x, {}).items():
            self.ends[variable := Variable("shown")] = end
            inside[axis] = Index.of(variable)
        places = (tuple(inside) if slot == 1 else position for slot in range(len(x.operands)))
        return [self.at(y, at if y.shape.dims else ()) for y, at in zip(x.operands, places)]

    def _loaded(self, x: Instruction, position: Position) -> Expression:
        self.loads.append((x, position))
        return nodes.Number(x.shape.dtype, 0)


def touches(job: FusionJob, extents: Mapping[Instruction, Sequence[RunTimeExtent | None]]) -> Iterator[Touch]:
    """Each extent is taken to be 1 or more."""
    stages = plan_stages(job.members, job.outputs, job.tiling, job.in_place)
    stored = list(job.inputs)
    for stage in stages:
        variables = [Variable(f"i{axis}", axis) for axis in range(stage.space.rank)]
        position = tuple(map(Index.of, variables))
        for root in stage.roots:
            ends = _ends(stage, extents, is_alone=len(stages) == 1)
            if root.reduces:  # which reads nothing past its own extents
                ends |= {axis: end for axis, end in limits_of_root(root, extents).items() if axis in root.reduced}
            by_variable = {x: ends.get(axis, stage.space.dims[axis]) for axis, x in enumerate(variables)}
            finder = _LoadFinder(stored, limits_of_shown(extents))
            finder.at(root.looped, position)
            is_update = root.value.has(Trait.UPDATES)
            looped_slot = 2 if stage.scatter else int(is_update)
            for slot, y in enumerate(root.value.operands if root.reduces or is_update else ()):
                if stage.scatter and slot == 1:
                    finder.window_starts(root.value, position)
                elif slot != looped_slot:
                    # Another task may compute it, with other extents or none.
                    finder.loads += [(x, (_ANYWHERE,) * x.shape.rank) for x in _sources(y, job)]
            for x, at in finder.loads:
                if x in job.inputs:
                    yield job.inputs.index(x), [_end_of(index, by_variable | finder.ends) for index in at]
            if root.output is not None:  # a sum may be finished by another task, which has no extents
                own = [None] * root.value.shape.rank if root.reduces or is_update else list(by_variable.values())
                yield len(job.inputs) + root.output, own
        stored += [root.value for root in stage.roots if root.output is None]


def _sources(value: Instruction, job: FusionJob) -> set[Instruction]:
    needed = {value}
    for member in reversed(job.members):
        needed.update(member.operands if member in needed else ())
    return needed.intersection(job.inputs)


def _ends(
    stage: Stage, extents: Mapping[Instruction, Sequence[RunTimeExtent | None]], is_alone: bool
) -> dict[int, End]:
    """Where all of its roots stop together. If a sum's axis is cut, each tile takes at least one element of it."""
    first, *others = (limits_of_root(root, extents) for root in stage.roots)
    summed = {axis for root in stage.roots for axis in root.reduced if is_alone or axis in stage.tiled}
    return {axis: end for axis, end in first.items() if axis not in summed and all(x.get(axis) == end for x in others)}


def _end_of(index: Index, ends: Mapping[Variable, End]) -> End:
    last = index.constant
    varying: RunTimeExtent | None = None
    for term, step in index.terms:
        if (end := ends.get(term)) is None or (varying and not isinstance(end, int)):
            return None
        if step > 0 and isinstance(end, int):
            last += step * (end - 1)
        elif step > 0 and isinstance(end, RunTimeExtent):
            varying = end._replace(factor=step * end.factor, offset=step * (end.offset - 1))
    return varying._replace(offset=varying.offset + last + 1) if varying else last + 1
