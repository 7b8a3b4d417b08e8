"""How often each computation of a finished program runs in one call."""

from __future__ import annotations

from typing import NamedTuple

from ....ir import ops
from ....ir.core.graph import Computation, Instruction, walk
from ....ir.program.program import Program
from ....ir.support.errors import Location
from ....ir.types.shape import Shape
from ....passes.cleanup.inline import inline
from ....passes.cleanup.trip_counts import trip_count
from .findings import Copy, needed_bytes


class Runs(NamedTuple):
    times: int = 1
    is_known: bool = True

    def copy(self, location: Location, source: Shape, shape: Shape, kind: str = "copy", reason: str = "") -> Copy:
        return Copy(needed_bytes(shape), location, source, shape, self.times, (), (), kind, reason, self.is_known)


def runs_in(program: Program) -> dict[Computation, Runs]:
    """A branch counts as taken."""
    trips = _trips(program)
    runs = {program.entry: Runs()}
    for x in walk(program.entry):
        if x.op.region_attrs and x.parent is not None:
            times, is_known = runs[x.parent]
            count = trips.get(x, 1)
            inner = Runs(times, False) if count is None else Runs(times * count, is_known)
            runs.update(dict.fromkeys(x.regions, inner))
    return runs


def _trips(program: Program) -> dict[Instruction, int | None]:
    """Fusions and copies hide a loop's counter, so it is read in a clone that has neither."""
    loops = _loops(program)
    if not loops:
        return {}
    plain = program.clone()
    twins = _loops(plain)
    inline(plain)
    for x in walk(plain.entry):
        if x.op is ops.copy or (x.op is ops.bitcast and x.shape.dims == x.operands[0].shape.dims == ()):
            x.replace_with(x.operands[0])
        elif x.op is ops.get_tuple_element and x.operands[0].op is ops.tuple_:
            x.replace_with(x.operands[0].operands[x.attrs["index"]])
    return dict(zip(loops, map(trip_count, twins)))


def _loops(program: Program) -> list[Instruction]:
    return [x for x in walk(program.entry) if x.op is ops.while_]
