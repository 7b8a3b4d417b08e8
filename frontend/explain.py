"""`mm.explain`: what the compiler decided about a module, and why."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..ir import ops
from ..ir.buffers import Buffer
from ..ir.errors import Location, printable
from ..ir.graph import Instruction
from ..ir.module import Module
from ..ir.registry import Layouts
from ..ir.shape import Shape, physical_order
from ..ir.text.files import FilePath
from ..passes.fold import Folding
from ..passes.pipeline import AFTER_LAYOUTS, Pipeline
from ..runtime.numpy.kernels import scratch_bytes
from . import drawing
from .drawing import moved_bytes, size_text
from .layout_advice import Advisor, Demand, Fix
from .optimize import optimize, require_module
from .reports import Line, as_data, as_rich, as_text, counted, heading

_LISTED = 12  # entries of each list that the text shows; `to_dict` has them all


@dataclass(frozen=True)
class Copy:
    """A change of layout, from `source` to `shape`."""

    nbytes: int
    location: Location
    source: Shape
    shape: Shape
    runs: int = 1  # in each call, as far as the trips of its loops can be read
    demands: tuple[Demand, ...] = ()  # of what made the array, and of what reads it
    fixes: tuple[Fix, ...] = ()


@dataclass(frozen=True)
class Allocation:
    """Memory that an op needs, for its result or as scratch."""

    nbytes: int
    op: str
    shape: Shape
    location: Location


@dataclass(frozen=True)
class Fusion:
    ops: tuple[str, ...]
    shape: Shape
    locations: tuple[Location, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` found. Print it, or draw it."""

    copies: tuple[Copy, ...]  # the largest first
    given_copies: tuple[Copy, ...]  # those in the module as it was given: XLA's, if it is one of XLA's dumps
    scratch: tuple[Allocation, ...]  # what kernels copy for themselves
    folding: tuple[Folding, ...]
    fusions: tuple[Fusion, ...]
    live_at_peak: tuple[Allocation, ...]  # results and intermediate values; arguments and constants are not counted
    _module: Module
    _remarks: tuple[str, ...]

    @property
    def bytes_copied(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    @property
    def scratch_bytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.scratch)

    @property
    def peak_bytes(self) -> int:
        return sum(allocation.nbytes for allocation in self.live_at_peak)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, ready for `json.dumps`."""
        totals = {"bytes_copied": self.bytes_copied, "scratch_bytes": self.scratch_bytes, "peak_bytes": self.peak_bytes}
        return {**totals, **as_data(self), "remarks": list(self._remarks)}

    def to_dot(self) -> str:
        """The optimized graph in Graphviz's language, with layouts on the edges and copies in red."""
        return drawing.to_dot(self._module)

    def draw(self, path: FilePath) -> None:
        """Write `to_dot()` to a .dot file; or, where Graphviz is installed, render it as .svg, .png or .pdf."""
        drawing.draw(self._module, path)

    def to_networkx(self) -> Any:
        """The optimized graph as a `networkx.MultiDiGraph`."""
        return drawing.to_networkx(self._module)

    def __repr__(self) -> str:
        return f"<Report: {counted(len(self.copies), 'copy', 'copies')}, {self.bytes_copied:,} bytes copied>"

    def __str__(self) -> str:
        return as_text(_lines(self))

    def __rich__(self) -> Any:
        return as_rich(_lines(self))


def explain(module: Module) -> Report:
    """Optimize a module, and report each copy with its cause and its fix, the folding, the fusions and the memory."""
    ready = require_module(module)._clone()
    Pipeline(ready).run_before_layouts()
    advisor = Advisor(ready)
    final = optimize(advisor.assigned, passes=AFTER_LAYOUTS)
    everything = _whole_array_ops(final)
    copies, remarks = _explained_copies(everything, advisor), []
    if advisor.gave_up:
        remarks.append("Fixes were looked for only for the largest copies.")
    if not all(x.shape.is_static for x in everything):
        remarks.append("Some sizes are unknown, and those arrays are left out: explain a module with known sizes.")
    scratch = (_allocation(scratch_bytes(x), x, x.shape) for x in everything if _has_sizes(x))
    return Report(
        copies,
        _largest_first(_copy(x, nbytes) for x in _whole_array_ops(module) if (nbytes := _given_bytes(x))),
        _largest_first(allocation for allocation in scratch if allocation.nbytes),
        tuple(note for _, note in ready._notes if isinstance(note, Folding)),
        tuple(_fusion(x) for x in everything if x.op is ops.fusion),
        _largest_first(_live_at_peak(final)),
        final,
        tuple(remarks),
    )


def _whole_array_ops(module: Module) -> list[Instruction]:
    found = list(module._entry)
    for instruction in found:
        if instruction.op.layouts is Layouts.PASS:
            found += itertools.chain.from_iterable(instruction.regions)
    return found


def _has_sizes(instruction: Instruction) -> bool:
    return all(x.shape.is_static for x in (instruction, *instruction.operands))


def _largest_first(entries: Any) -> Any:
    return tuple(sorted(entries, key=lambda entry: -entry.nbytes))


def _copy(x: Instruction, nbytes: int) -> Copy:
    return Copy(nbytes, x.location, x.operands[0].shape, x.shape)


def _given_bytes(x: Instruction) -> int:
    """XLA moves data with `copy`, and with any `transpose` whose written layouts do not make it a bitcast."""
    if x.op is not ops.transpose or not (_has_sizes(x) and x.shape.layout and x.operands[0].shape.layout):
        return moved_bytes(x)
    read = tuple(x.attrs["dimensions"][axis] for axis in physical_order(x.shape))
    return 0 if read == physical_order(x.operands[0].shape) else x.shape.nbytes


def _explained_copies(everything: list[Instruction], advisor: Advisor) -> tuple[Copy, ...]:
    """The copies of the final module. Fusion clones them, so each finds its clash by its line and its shapes."""
    clashes = defaultdict(list)
    for clash in reversed(advisor.clashes):
        clashes[_copy(clash.copy, moved_bytes(clash.copy))].append(clash)
    copies = []
    for copy in _largest_first(_copy(x, nbytes) for x in everything if (nbytes := moved_bytes(x))):
        if alike := clashes[copy]:
            clash = alike.pop() if len(alike) > 1 else alike[0]
            demands, fixes = advisor.advise(clash)
            copy = dataclasses.replace(copy, runs=clash.runs, demands=demands, fixes=fixes)
        copies.append(copy)
    return tuple(copies)


def _fusion(fusion: Instruction) -> Fusion:
    members = [x for x in fusion.regions[0] if x.op not in (ops.parameter, ops.constant, ops.tuple_)]
    locations = dict.fromkeys(x.location._replace(op_type="", op_name="", column=0) for x in members if x.location.file)
    return Fusion(tuple(x.op.name for x in members), fusion.shape, tuple(locations))


def _allocation(nbytes: int, maker: Instruction, shape: Shape) -> Allocation:
    return Allocation(nbytes, maker.op.name, shape, maker.location)


def _live_at_peak(module: Module) -> list[Allocation]:
    makers: dict[Buffer, Instruction] = {}
    for computation in module._entry.programs():
        for instruction in computation:
            for buffer in instruction.buffers:
                makers.setdefault(buffer.whole or buffer, instruction)
    for buffer in module._result_buffers:
        makers.setdefault(buffer, module._entry.root)
    buffers = [buffer for buffer in makers if buffer.kind in ("arena", "result", "own") and buffer.donor is None]
    growth: Counter[int] = Counter()
    for buffer in buffers:
        growth[buffer.live[0]] += buffer.nbytes
        growth[buffer.live[1] + 1] -= buffer.nbytes
    steps = sorted(growth)
    totals = dict(zip(steps, itertools.accumulate(growth[step] for step in steps)))
    peak = max(totals, key=totals.__getitem__, default=0)
    return [_allocation(x.nbytes, makers[x], x.shape) for x in buffers if x.nbytes and x.live[0] <= peak <= x.live[1]]


# The report as text.


def _amount(nbytes: int) -> str:
    return f"{size_text(nbytes)} ({nbytes:,} bytes)" if nbytes >= 1000 else size_text(nbytes)


def _table(rows: list[tuple[str, ...]]) -> Iterator[Line]:
    """Columns that line up. The last one is a location."""
    shown = [[printable(cell) for cell in row] for row in rows[:_LISTED]]
    widths = [max(map(len, column)) for column in zip(*shown)]
    for *cells, where in shown:
        yield [("  " + "".join(f"{cell:{width}}  " for cell, width in zip(cells, widths)), ""), (where, "cyan")]
    if len(rows) > _LISTED:
        yield [(f"  and {len(rows) - _LISTED:,} more", "dim")]


def _short(shape: Shape) -> str:
    return str(shape) if len(shape.leaves()) < 3 else f"({len(shape.leaves())} arrays)"


def _allocations(allocations: tuple[Allocation, ...]) -> Iterator[Line]:
    return _table([(size_text(x.nbytes), x.op, _short(x.shape), str(x.location)) for x in allocations])


def _copy_lines(number: int, copy: Copy) -> Iterator[Line]:
    def near(location: Location) -> str:
        if not location.file or location[:2] == copy.location[:2]:
            return ""
        return f" (line {location.line})" if location.file == copy.location.file else f" ({location})"

    repeats = f", {copy.runs:,} times a call" if copy.runs > 1 else ""
    what = f" of {copy.shape.without_layout()}{repeats}, at "
    yield [(f"  {number}. ", ""), (size_text(copy.nbytes), "bold red"), (what, ""), (str(copy.location), "cyan")]
    for verb, demand in zip(("made as  ", "wanted as"), copy.demands):
        own = f"{demand.op} " in demand.reason and demand.origin == demand.location
        cause = "" if own else f" by {demand.op}{near(demand.location)}"
        cause += f"{':' if own else ', because'} {demand.reason}{near(demand.origin)}"
        yield [(f"     {verb} ", ""), (str(demand.layout), "bold"), (cause, "")]
    for fix in copy.fixes:
        yield [("     fix: ", "bold green"), (f"{fix.action}: saves {size_text(fix.saves)}", "green")]


def _fusion_row(fusion: Fusion) -> tuple[str, ...]:
    work = Counter(name for name in fusion.ops if name not in ("broadcast", "bitcast"))
    names = [name if count == 1 else f"{count} {name}" for name, count in work.items()]
    shown = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
    return _short(fusion.shape), shown, str(fusion.locations[-1] if fusion.locations else Location())


def _lines(report: Report) -> list[Line]:
    copies, given = report.copies, report.given_copies
    summary = f"{len(copies):,}, of {_amount(report.bytes_copied)} in all" if copies else "none"
    lines = heading("Copies", summary, "red" if copies else "green")[1:]
    for number, copy in enumerate(copies[:_LISTED], 1):
        lines += _copy_lines(number, copy)
    if len(copies) > _LISTED:
        lines.append([(f"  and {len(copies) - _LISTED:,} more", "dim")])
    if given:
        total = f"{len(given):,}, of {_amount(sum(copy.nbytes for copy in given))} in all"
        lines += heading("Copies in the module as given (XLA's, if it is a dump)", total)
        lines += _table([(size_text(x.nbytes), f"{x.source} to {x.shape}", str(x.location)) for x in given])
    if report.scratch:
        lines += heading("Scratch", f"{_amount(report.scratch_bytes)}, which kernels fill for themselves")
        lines += _allocations(report.scratch)
    if report.folding:
        declined = [(x.op, _short(x.shape), x.declined, str(x.location)) for x in report.folding if x.declined]
        folded = counted(len(report.folding) - len(declined), "op")
        lines += heading("Folding", f"{folded} computed at compile time, {len(declined):,} declined")
        lines += _table(declined)
    if report.fusions:
        members = counted(sum(len(fusion.ops) for fusion in report.fusions), "op")
        lines += heading("Fusions", f"{len(report.fusions):,}, of {members} in all")
        lines += _table([_fusion_row(x) for x in sorted(report.fusions, key=lambda x: -x.shape.nbytes)])
    if report.live_at_peak:
        lines += heading("Peak memory", f"{_amount(report.peak_bytes)}, beside arguments and constants")
        lines += _allocations(report.live_at_peak)
    for remark in report._remarks:
        lines += [[], [(remark, "yellow")]]
    return lines
