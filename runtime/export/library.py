"""From a plan to all the object code of a library."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.plan.machine import Machine
from ...ir.plan.steps import Plan
from ...ir.support.errors import TooLarge
from ...ir.values.memory import ALIGNMENT
from ..linalg import textbook
from ..linalg.problems import NAMES, LapackProblem
from ..llvm.engine import compile_to_object
from ..llvm.spelling import bytes_text
from ..llvm.unit import Unit
from ..native.artifact import Artifact
from ..native.emitter import emit
from ..native.lowerings import target_for
from .cpus import baseline
from .entry import Variants, constant_symbol, define_entries, variant_prefix
from .imports import define_imports
from .interface import Interface

_MOST_CONSTANT_BYTES = 15 << 27  # code finds its data by offsets of 32 bits
_CONSTANT_BYTES_PER_OBJECT = 1 << 24  # LLVM reads them as text, which is three times as long


class LibraryCode(NamedTuple):
    machine: Machine
    objects: Sequence[bytes]
    lapack: Sequence[str]  # the routines that it leaves to whoever links it


def compile_library(plan: Plan, interface: Interface) -> LibraryCode:
    constant_bytes = sum(buffer.nbytes for buffer in plan.constants)
    if constant_bytes > _MOST_CONSTANT_BYTES:
        limit = f"a library holds {_MOST_CONSTANT_BYTES:,}"
        raise TooLarge(f"the constants take {constant_bytes:,} bytes, and {limit}: make the largest ones arguments")
    problems = [LapackProblem.of(step.instruction) for step in plan.entry.all_steps() if step.instruction.op in NAMES]
    has_lapack = not all(map(textbook.serves, problems))
    machine = plan.target.abilities.machine._replace(library=interface.name, has_lapack=has_lapack)
    first = _emitted(plan, machine, max(machine.threads, 2))
    # Work that is cut for many threads can be slow on one: each of a scatter's tasks reads all the indices.
    artifacts = [_emitted(plan, machine, 1), first] if first.manifest.is_threaded else [first]
    objects = []
    lapack: set[str] = set()
    for artifact in artifacts:
        assert interface.checks.keys() >= set(artifact.manifest.host_steps)
        imports = Unit(artifact.manifest.machine)
        lapack.update(define_imports(imports, artifact))
        objects += [*artifact.objects, *(function.code for function in artifact.shared.values()), _compiled(imports)]
    entries = Unit(baseline(machine))
    define_entries(entries, interface, plan, Variants(artifacts[0].manifest, first.manifest if artifacts[1:] else None))
    objects += [_compiled(entries), *map(_compiled, _constant_units(first.constants, entries.machine))]
    return LibraryCode(machine, objects, sorted(lapack))


def _emitted(plan: Plan, machine: Machine, threads: int) -> Artifact:
    own = machine._replace(library=f"{machine.library}.{variant_prefix(threads)}", threads=threads)
    return emit(dataclasses.replace(plan, target=target_for(own)))


def _constant_units(constants: Sequence[np.ndarray], machine: Machine) -> Iterator[Unit]:
    unit = Unit(machine)
    nbytes = 0
    for number, values in enumerate(constants):
        symbol = constant_symbol(number)
        unit.globals[symbol] = f"@{symbol} = constant {bytes_text(values.tobytes())}, align {ALIGNMENT}"
        nbytes += values.nbytes
        if nbytes >= _CONSTANT_BYTES_PER_OBJECT or number == len(constants) - 1:
            yield unit
            unit = Unit(machine)
            nbytes = 0


def _compiled(unit: Unit) -> bytes:
    return compile_to_object(str(unit), unit.machine)
