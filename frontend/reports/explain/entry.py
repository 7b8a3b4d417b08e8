"""`mm.explain`: what the compiler decided about a program, and why; or, in a dump, what XLA did."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ....ir import ops
from ....ir.core.graph import Instruction, leaves_in, walk
from ....ir.module import Module
from ....ir.plan.target import CPU, Target
from ....ir.program.program import Program
from ....ir.support.collector import collector_paused
from ....ir.support.errors import BadValue, printable
from ....ir.syntax.printer import opcode_of
from ....ir.types.layout import memory_order, storage_of
from ....ir.values.memory import is_ready
from ....passes.cleanup.fold import Folding
from ....passes.pipeline import BEFORE_LAYOUTS, Pipeline
from ....passes.targets import resolve_target
from ...jit.backends import PlanningBackend, backend_named
from ...jit.entry_copies import conversion, layout_name
from ..rendering.progress import progress
from ..rendering.text import counted
from ..subjects.subject import Subject, subject_of
from .account import Account
from .advice import Advisor
from .findings import Allocation, Copy, Fix, Fusion, heaviest_first, largest_first
from .given import given_copies, working_computations
from .memory import Memory
from .padding import DumpFixes, padding_of, tiler_for
from .report import Report

_UNKNOWN_SIZES = "Some sizes are unknown, and those arrays are left out: explain a module with known sizes."


def explain(
    module: Any, *args: Any, backend: str = "native", target: str | Target | None = None, **kwargs: Any
) -> Report:
    """Report each copy with its cause and fix, the padding, folding, fusions and memory.

    It takes a module, an executable, or a function with its arguments. Of a dump, it reports the dump's own.
    """
    planner = _planner(backend)
    machine = resolve_target(target)
    with progress("explaining"):
        with progress("tracing"):
            subject = subject_of(module, args, kwargs)
        return _report(subject, planner, machine, target is not None)


def _report(subject: Subject, planner: PlanningBackend, machine: Target, is_target_named: bool) -> Report:
    program = subject.program
    with collector_paused():
        given = given_copies(program)
        ours = functools.cache(lambda: _our_account(subject, planner, machine))
        if not _is_dump(program):
            return Report(given.relaid, ours(), ours, False)
        memory = Memory(program)
        working = [x for computation in working_computations(program) for x in computation]
        transfers = counted(given.transfers, "move")
        remarks = [f"Not counted: {transfers} from one memory space to another."] if given.transfers else []
        dumps = Account(
            program,
            is_dump=True,
            copies=given.relaid,
            buffer_copies=given.plain,
            padding=padding_of(memory.arrays, DumpFixes(program, subject.names, memory.arrays, tiler_for(machine))),
            fusions=_fusions(working),
            usage=memory.usage(),
            remarks=(*remarks, *_unknown_sizes(working)),
        )
        return Report(given.relaid, dumps, ours, is_target_named and "mm_memory_report" not in program.marks)


def _planner(name: str) -> PlanningBackend:
    """`auto` is described by the code that it ends on."""
    backend = backend_named(name).final
    if not isinstance(backend, PlanningBackend):
        raise BadValue(f"the {name} back end takes no plan of ours, so there is none to explain: use native or numpy")
    return backend


def _is_dump(program: Program) -> bool:
    if program.marks.get("is_scheduled") == "true":
        return True
    everything = walk(program.entry)
    shapes = {x.shape for x in everything}
    has_tiles = any(storage_of(leaf.layout).tiles for shape in shapes for leaf in shape.leaves())
    return has_tiles or any(x.op is ops.opaque for x in everything)


@progress("planning")
@collector_paused()
def _our_account(subject: Subject, planner: PlanningBackend, machine: Target) -> Account:
    ready = subject.program.clone()
    ready.target = planner.target if machine is CPU else machine
    Pipeline(ready).run(BEFORE_LAYOUTS)
    advisor = Advisor(subject, ready)
    planned = advisor.planned
    account = Account(
        planned.final,
        is_dump=False,
        copies=advisor.copies(),
        buffer_copies=tuple(advisor.buffer_copies()),
        padding=advisor.padding(tiler_for(machine)),
        fusions=_fusions(planned.instructions),
        usage=planned.usage(),
        folding=tuple(note for _, note in ready.notes if isinstance(note, Folding)),
    )
    if machine is CPU:  # the rest is about our own code
        sized = [x for x in planned.instructions if all(y.shape.is_static for y in (x, *x.operands))]
        account = dataclasses.replace(
            account,
            buffer_copies=heaviest_first([*account.buffer_copies, *_copies_on_entry(subject, planned.final)]),
            hints=advisor.hints(),
            memory_fixes=advisor.memory_fixes(account.usage),
            scratch=largest_first(Allocation(planner.scratch_bytes(x), x.op.name, x.shape, x.location) for x in sized),
        )
    limited = ["Fixes were looked for only for the largest copies."] if advisor.gave_up else []
    return dataclasses.replace(account, remarks=(*limited, *_unknown_sizes(planned.instructions)))


def _unknown_sizes(instructions: Sequence[Instruction]) -> list[str]:
    return [] if all(x.shape.is_static for x in instructions) else [_UNKNOWN_SIZES]


def _copies_on_entry(subject: Subject, final: Program) -> Iterator[Copy]:
    """Of the arguments that were given, those that lie in memory otherwise than the program takes them."""
    parameters = [x for x in final.entry.parameters for _ in x.shape.leaves()]
    wanted = leaves_in(final.entry.parameters)
    for array, name, parameter, shape in zip(subject.leaves or (), subject.names, parameters, wanted):
        if array.size > 1 and not is_ready(array, shape):
            text = printable(name.text)
            action = f"pass {conversion(text, shape)}, made once"
            fix = Fix(action, array.nbytes, array.nbytes, "", lambda: Module(subject.program))
            reason = f"`{text}` is copied on entry, since the program takes it dense and {layout_name(shape)}"
            source = shape.with_layout(memory_order(array))
            yield Copy(array.nbytes, parameter.location, source, shape, fixes=(fix,), reason=reason)


def _fusions(instructions: Sequence[Instruction]) -> tuple[Fusion, ...]:
    found = []
    for fusion in instructions:
        if opcode_of(fusion) == "fusion" and fusion.regions:
            members = [x for x in fusion.regions[0] if opcode_of(x) not in ("parameter", "constant", "tuple")]
            lines = {x.location[:2]: x.location._replace(column=0) for x in members if x.location.file}
            found.append(Fusion(tuple(map(opcode_of, members)), fusion.shape, tuple(lines.values())))
    return tuple(found)
