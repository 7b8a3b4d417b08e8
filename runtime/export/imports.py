"""What stands in a library for the symbols that `native` finds in SciPy and in Python."""

from __future__ import annotations

import re

from ...ir.plan.steps import Plan
from ..library.plumbing import ENTROPY, ENTROPY_BYTES
from ..linalg.problems import NAMES, LapackProblem
from ..linalg.symbols import THREAD_GUARD_BYTES
from ..llvm.writer import Function, Unit
from ..native.artifact import Artifact
from . import gamma, lapack
from .symbols import call_c, define_zeros

_MOST_LETTERS = 4  # among the arguments of one routine


def define_imports(unit: Unit, artifact: Artifact, plan: Plan) -> list[str]:
    """Gives the routines that must come from a LAPACK."""
    needs = [*artifact.manifest.needs, *(symbol for function in artifact.shared.values() for symbol in function.needs)]
    instructions = (step.instruction for step in plan.entry.all_steps())
    is_own = all(lapack.serves(LapackProblem.of(x)) for x in instructions if x.op in NAMES)
    linked = []
    for symbol in sorted(set(needs) - artifact.shared.keys()):
        match symbol.split("."):
            case ["special", name]:
                gamma.define(unit, symbol, name)
            case ["lapack", "thread_guard"]:  # empty, so that the threads of BLAS are left as the user set them
                define_zeros(unit, symbol, THREAD_GUARD_BYTES)
            case ["lapack", routine] if is_own:
                lapack.define(unit, symbol, routine)
            case ["lapack", routine]:
                _forward(unit, symbol, routine, artifact.source)
                linked.append(routine)
            case _:
                assert symbol == ENTROPY
                define_zeros(unit, symbol, ENTROPY_BYTES)
    return linked


def _forward(unit: Unit, symbol: str, routine: str, source: str) -> None:
    """Fortran takes the length of each letter after the other arguments, and ignores any more."""
    (declared,) = re.findall(rf"^declare void @{re.escape(symbol)}\((.*)\)", source, re.MULTILINE)
    f = Function(unit, symbol, {f"argument{number}": "ptr" for number in range(declared.count("ptr"))}, flags="")
    call_c(f, f"{routine}_", "void", *f.parameters, *[f.value("i64", 1)] * _MOST_LETTERS)
    f.ret()
