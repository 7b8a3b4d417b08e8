"""What one call does on one device: its arithmetic, the bytes that it reads and writes, and its collectives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ....ir import ops
from ....ir.core.graph import CALLS, Computation, Instruction, leaves_in, walk
from ....ir.core.traits import Trait
from ....ir.ops.opaque import written_attribute
from ....ir.program.program import Program
from ....ir.program.trace import add_parameter
from ....ir.support.errors import Location
from ....passes.cleanup.infer import expand
from ....passes.cleanup.inline import inline
from ....passes.partitioning.partition import COLLECTIVES
from .given import calls_on_arrays, working_computations
from .trips import runs_in


@dataclass(frozen=True)
class Load:
    flops: int = 0
    bytes_moved: int = 0  # read from memory and written to it; what stays inside a fusion is not counted
    collective_bytes: int = 0  # of the larger side of each collective

    def __add__(self, other: Load) -> Load:
        return Load(
            self.flops + other.flops,
            self.bytes_moved + other.bytes_moved,
            self.collective_bytes + other.collective_bytes,
        )


class OpLoad(NamedTuple):
    op: str
    location: Location
    load: Load  # over all its runs


@dataclass(frozen=True)
class Workload:
    parts: tuple[OpLoad, ...]
    are_trips_known: bool
    uncounted: tuple[str, ...]  # the opaque ops, of whose arithmetic nothing is known

    @property
    def total(self) -> Load:
        return sum((part.load for part in self.parts), Load())

    def summed_by(self, key: Callable[[OpLoad], str]) -> dict[str, Load]:
        """Those with the largest share of any of the three totals come first."""
        sums: dict[str, Load] = defaultdict(Load)
        for part in self.parts:
            sums[key(part)] += part.load
        totals = vars(self.total).values()

        def share(load: Load) -> float:
            return max(amount / max(total, 1) for amount, total in zip(vars(load).values(), totals))

        return {name: sums[name] for name in sorted(sums, key=lambda name: -share(sums[name])) if share(sums[name])}

    def by_layer(self, depth: int | None = None) -> dict[str, Load]:
        return self.summed_by(lambda part: "/".join(part.location.layer.split("/")[:depth]))


def workload_of(program: Program) -> Workload:
    """With a plan, these are the counts of `profile`. Without one, every update is taken to work in place."""
    runs = runs_in(program)
    plan = program.plan
    parts = []
    uncounted = {}
    for x, in_place in _working(program):
        assert x.parent is not None
        times = runs[x.parent].times
        for member, flops, nbytes in _counts(x, in_place):
            location = member.location if member.location.file or member.location.op_name else x.location
            name = _name(member if member.has(Trait.CONTRACTS) else x)
            parts.append(OpLoad(name, location, Load(flops * times, nbytes * times)))
        if x.opcode.startswith(COLLECTIVES):
            parts.append(OpLoad(_name(x), x.location, Load(collective_bytes=_collective_bytes(x) * times)))
        elif x.op is ops.opaque and x.opcode in ("custom-call", "fusion") and x.operands:
            uncounted[_name(x)] = None
    for block in plan.entry.all_blocks() if plan else ():
        assert block.root.parent is not None
        moves = [(block.leaving, block.root), *((step.entering, step.instruction) for step in block.steps)]
        for moved, x in moves:
            nbytes = sum(2 * move.shape.padded_nbytes for move in moved) * runs[block.root.parent].times
            parts.append(OpLoad("copy", x.location, Load(bytes_moved=nbytes)))
    return Workload(tuple(parts), all(each.is_known for each in runs.values()), tuple(uncounted))


def _working(program: Program) -> Iterable[tuple[Instruction, bool]]:
    """Each instruction that computes something, and whether it writes over its operand."""
    if program.plan:
        steps = [step for step in program.plan.entry.all_steps() if not step.blocks]
        return [(step.instruction, bool(step.writes) and step.writes[0] in step.reads) for step in steps]
    everything = [x for computation in working_computations(program) for x in computation]
    idle = {x for x in everything if x.has(Trait.NAMES_MEMORY) or x.opcode == "bitcast" or calls_on_arrays(x)}
    sized = [x for x in everything if all(y.shape.is_static for y in walk([x, *x.operands], CALLS))]
    return [(x, True) for x in sized if x not in idle]


def _counts(x: Instruction, in_place: bool) -> Iterator[tuple[Instruction, int, int]]:
    """Each op in a step, with its FLOPs and bytes."""
    from ....runtime.native.work import work_in

    if x.opcode.endswith(("-done", "-update")):  # its start has been counted
        return
    for each in work_in(x, in_place):
        yield each.instruction, each.flops + _flops_inside(each.instruction), each.nbytes


def _flops_inside(x: Instruction) -> int:
    """Of an op that stands for other ops, as a dump's library calls and nested fusions do."""
    from ....runtime.native.work import work_in

    if not (x.has(CALLS) or (x.op.expand and not x.op.kernel)):
        return 0
    alone = Computation()
    alone.root = alone.insert(x.clone([add_parameter(alone, y.shape, y.location) for y in x.operands]))
    program = Program(alone)
    inline(program)
    expand(program)
    return sum(each.flops for y in alone if y.operands for each in work_in(y, in_place=True))


def _collective_bytes(x: Instruction) -> int:
    """The start of an asynchronous one gives its operands back too, so its results are read at its end."""
    opcode = x.opcode
    if opcode.endswith("-done"):
        return 0
    results = x.users if opcode.endswith("-start") else [x]
    return max(sum(leaf.padded_nbytes for leaf in leaves_in(side)) for side in (x.operands, results))


def _name(x: Instruction) -> str:
    return written_attribute(x, "custom_call_target").strip('"') or x.opcode.removesuffix("-start")
