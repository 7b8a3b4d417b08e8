"""From what the user gave to the two files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...ir.core.graph import CONTROL_FLOW, leaves_in, walk
from ...ir.ops.opaque import refuse_opaque
from ...ir.plan.machine import Machine
from ...ir.plan.steps import Plan
from ...ir.program.program import Program
from ...ir.support.collector import collector_paused
from ...ir.support.errors import Unsupported
from ...ir.support.files import FilePath, accessing, write_together
from ...ir.support.stack import extra_frames
from ...passes.pipeline import Pipeline
from ...runtime.export.cpus import machine_for
from ...runtime.export.header import header_text
from ...runtime.export.interface import interface_of
from ...runtime.export.library import compile_library
from ...runtime.export.linker import packer_for
from ...runtime.export.names import function_name
from ...runtime.native.lowerings import target_for
from ..jit.backends import EMITTER_FRAMES
from ..reports.subjects.subject import Subject, subject_of
from .checks import checks_in


def write_library(
    given: Any, args: Sequence[Any], kwargs: Mapping[str, Any], to: FilePath, name: str | None, cpu: str | None
) -> None:
    with accessing(to, "write") as path:
        folder = path.parent
    machine = machine_for(cpu)
    pack = packer_for(path, machine)
    name = function_name(name, path)
    subject = subject_of(given, args, kwargs)
    _refuse_unknown_sizes(subject)
    with collector_paused(), extra_frames(EMITTER_FRAMES):
        plan = _plan(subject.program.successor(None), machine)
        interface = interface_of(name, plan, [x.text for x in subject.names], subject.result_names, checks_in(plan))
        library = compile_library(plan, interface)
    files = {path: pack(library), folder / f"{name}.h": header_text(interface, library).encode()}
    with accessing(path, "write"):
        folder.mkdir(parents=True, exist_ok=True)
    write_together(files)


def _refuse_unknown_sizes(subject: Subject) -> None:
    for name, leaf in zip(subject.names, leaves_in(subject.program.entry.parameters)):
        if not leaf.is_static:
            raise Unsupported(f"`{name.text}` is {leaf}, but a library takes only known sizes: export it for one size")


def _plan(program: Program, machine: Machine) -> Plan:
    refuse_opaque(program.entry)
    for x in walk(program.entry, CONTROL_FLOW):
        if any(leaf.dtype.hasobject for leaf in x.shape.leaves()):
            raise Unsupported(f"{x.shape} holds Python objects, so it cannot be exported", x.location)
    program.target = target_for(machine)
    Pipeline(program).run(None)
    if program.plan is None:
        x = next((x for x in walk(program.entry) if not x.shape.is_static), program.entry.root)
        raise Unsupported(f"this {x.op.name} gives {x.shape}, but a library has only known sizes", x.location)
    return program.plan
