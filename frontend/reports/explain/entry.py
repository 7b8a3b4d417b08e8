"""`mm.explain`: what the compiler decided about a program, and why; or, in a dump, what XLA did."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ....ir import ops
from ....ir.core.graph import Instruction, leaves_in, walk
from ....ir.module import Module, program_of
from ....ir.plan.target import CPU, Target
from ....ir.program.program import Program
from ....ir.support.collector import collector_paused
from ....ir.support.errors import BadValue, printable
from ....ir.types.layout import memory_order, storage_of
from ....ir.values.memory import is_ready
from ....passes.cleanup.fold import Folding
from ....passes.partitioning.partition import Devices, devices_of, partition
from ....passes.pipeline import BEFORE_LAYOUTS, Pipeline
from ....passes.targets import resolve_target
from ...jit.backends import PlanningBackend, backend_named
from ...jit.entry_copies import conversion, layout_name
from ...jit.executable import Executable, before_padding
from ..rendering.progress import progress
from ..rendering.text import counted, size_text
from ..subjects.subject import Subject, subject_of
from ..subjects.varying import at_its_bounds, remarks_on_sizes, written_at_bounds
from .account import Account
from .advice import Advisor
from .findings import Allocation, Copy, Fix, Fusion, heaviest_first, largest_first
from .given import given_copies, working_computations
from .memory import MemoryUse
from .padding import DumpFixes, padding_of, tiler_for
from .report import Report
from .workload import workload_of

_UNKNOWN_SIZES = "Some sizes are unknown, and those arrays are left out: give them bounds, or pass arguments."
_MODELLED = (
    "Assumed: the written shardings spread through the ops, an array that none reaches is whole on every device, and "
    "each op is split in the way that communicates least. Halo exchanges are not counted, and XLA may choose otherwise."
)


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
        as_given = before_padding(module) if isinstance(module, Executable) else None
        varying = program_of(module) if isinstance(module, Module) else as_given or subject.program
        return _report(subject, planner, machine, target is not None, varying)


def _report(
    subject: Subject, planner: PlanningBackend, machine: Target, is_target_named: bool, varying: Program
) -> Report:
    program = written_at_bounds(subject.program) if _is_dump(subject.program) else subject.program

    @functools.cache
    def ours() -> Account:
        largest = dataclasses.replace(subject, program=at_its_bounds(subject.program))
        account = _our_account(largest, planner, machine, devices)
        return dataclasses.replace(account, remarks=(*account.remarks, *remarks_on_sizes(varying)))

    with collector_paused():
        given = given_copies(program)
        devices = devices_of(program)
        if not _is_dump(program):
            # Shardings come before layouts, so until XLA has finished, the layouts in such a text mean nothing.
            return Report(given.relaid if devices.number == 1 else (), ours(), ours, False)
        memory = MemoryUse(program)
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
            workload=workload_of(program),
            devices=devices.number,
            remarks=(*remarks, *_unknown_sizes(working), *_on_devices(program, devices._replace(are_modelled=False))),
        )
        return Report(given.relaid, dumps, ours, is_target_named and "mm_memory_report" not in program.marks)


def _planner(name: str) -> PlanningBackend:
    """`auto` is described by the code that it ends on."""
    backend = backend_named(name).final
    if not isinstance(backend, PlanningBackend):
        raise BadValue(f"the {name} back end takes no plan of ours, so there is none to explain: use native or numpy")
    return backend


def _is_dump(program: Program) -> bool:
    """Whether XLA has finished with it. A collective or a custom call says nothing of that."""
    if program.marks.get("is_scheduled") == "true" or "mm_memory_report" in program.marks:
        return True
    storages = {storage_of(leaf.layout) for shape in {x.shape for x in walk(program.entry)} for leaf in shape.leaves()}
    return any(storage.tiles for storage in storages)


@progress("planning")
@collector_paused()
def _our_account(subject: Subject, planner: PlanningBackend, machine: Target, devices: Devices) -> Account:
    ready = subject.program.clone()
    if devices.are_modelled:
        partition(ready)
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
        workload=workload_of(planned.final),
        devices=devices.number,
        folding=tuple(note for _, note in ready.notes if isinstance(note, Folding)),
    )
    if machine is CPU:  # the rest is about our own code
        sized = [x for x in planned.instructions if all(y.shape.is_static for y in (x, *x.operands))]
        on_entry = () if devices.are_modelled else _copies_on_entry(subject, planned.final)
        account = dataclasses.replace(
            account,
            buffer_copies=heaviest_first([*account.buffer_copies, *on_entry]),
            hints=advisor.hints(),
            memory_fixes=advisor.memory_fixes(account.usage),
            scratch=largest_first(Allocation(planner.scratch_bytes(x), x.op.name, x.shape, x.location) for x in sized),
        )
    limited = ["Fixes were looked for only for the largest copies."] if advisor.gave_up else []
    assumed = (*_on_devices(planned.final, devices), *_on_offloading(subject.program))
    return dataclasses.replace(account, remarks=(*limited, *_unknown_sizes(planned.instructions), *assumed))


def _on_devices(local: Program, devices: Devices) -> list[str]:
    if devices.number == 1:
        return []
    arguments = size_text(sum(leaf.padded_nbytes or 0 for leaf in leaves_in(local.entry.parameters)))
    remark = f"All sizes are for one of {devices.number:,} devices, whose arguments take another {arguments}."
    return [remark, _MODELLED] if devices.are_modelled else [f"{remark} The module's shapes are taken as one device's."]


def _on_offloading(program: Program) -> list[str]:
    offloads = any(x.op is ops.annotate and x.attrs["call"] == "MoveToHost" for x in walk(program.entry))
    return ["Arrays that the module moves to the host are counted as if they stayed on the device."] if offloads else []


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
        if fusion.opcode == "fusion" and fusion.regions:
            members = [x for x in fusion.regions[0] if x.opcode not in ("parameter", "constant", "tuple")]
            lines = {x.location[:2]: x.location._replace(column=0) for x in members if x.location.file}
            found.append(Fusion(tuple(x.opcode for x in members), fusion.shape, tuple(lines.values())))
    return tuple(found)
