"""All that was found about one way to run a program: our plan, or a dump as it is."""

from __future__ import annotations

from dataclasses import dataclass

from ....ir.program.program import Program
from ....passes.cleanup.fold import Folding
from .findings import Allocation, Copy, Fix, Fusion, Hint, Padding
from .usage import Usage
from .workload import Workload


@dataclass(frozen=True)
class Account:
    program: Program  # in its final form
    is_dump: bool
    copies: tuple[Copy, ...]
    buffer_copies: tuple[Copy, ...]
    padding: tuple[Padding, ...]
    fusions: tuple[Fusion, ...]
    usage: Usage
    workload: Workload
    devices: int = 1  # all its figures are one device's
    memory_fixes: tuple[Fix, ...] = ()
    hints: tuple[Hint, ...] = ()
    scratch: tuple[Allocation, ...] = ()
    folding: tuple[Folding, ...] = ()
    remarks: tuple[str, ...] = ()
