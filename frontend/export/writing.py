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
from ...passes.sizes import has_varying_sizes, pad_to_capacity, with_symbolic_sizes
from ...runtime.export.cpus import machine_for
from ...runtime.export.header import header_text
from ...runtime.export.interface import CSize, Sizes, interface_of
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
    refuse_opaque(subject.program.entry)
    with collector_paused(), extra_frames(EMITTER_FRAMES):
        program, sizes = _padded(subject)
        plan = _plan(program.successor(None), machine)
        arguments = [x.text for x in subject.names]
        interface = interface_of(name, plan, arguments, subject.result_names, checks_in(plan), sizes)
        library = compile_library(plan, interface)
    files = {path: pack(library), folder / f"{name}.h": header_text(interface, library).encode()}
    with accessing(path, "write"):
        folder.mkdir(parents=True, exist_ok=True)
    write_together(files)


def _padded(subject: Subject) -> tuple[Program, Sizes]:
    """At its bounds."""
    if not has_varying_sizes(subject.program):
        return subject.program, Sizes()
    symbolic = with_symbolic_sizes(subject.program)
    given = []
    for number, (variable, ((leaf, axis), factor, offset)) in enumerate(symbolic.sources.items()):
        shape = leaves_in(subject.program.entry.parameters)[leaf]
        if shape.bounds[axis] is None:
            cure = "a library needs a bound on each size that varies, as in f32[<=512,64]"
            raise Unsupported(f"`{subject.names[leaf].text}` is {shape}, but {cure}")
        given.append(CSize("n" if len(symbolic.sources) == 1 else f"n{number}", variable, factor, offset))
    entry = symbolic.program.entry
    dims = [leaf.dims for leaf in leaves_in([*entry.parameters, entry.root])]
    try:
        padded = pad_to_capacity(symbolic, {})
    except Unsupported as error:
        raise Unsupported(f"{error.cause}: export a library for each size", error.location) from None
    return padded.program, Sizes(given, padded.sizes, list(symbolic.computed.values()), symbolic.guards, dims)


def _plan(program: Program, machine: Machine) -> Plan:
    for x in walk(program.entry, CONTROL_FLOW):
        if any(leaf.dtype.hasobject for leaf in x.shape.leaves()):
            raise Unsupported(f"{x.shape} holds Python objects, so it cannot be exported", x.location)
    program.target = target_for(machine)
    Pipeline(program).run(None)
    if program.plan is None:
        x = next((x for x in walk(program.entry) if not x.shape.is_static), program.entry.root)
        raise Unsupported(f"this {x.op.name} gives {x.shape}, but a library has only known sizes", x.location)
    return program.plan
