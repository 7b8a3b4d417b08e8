"""What stands in a library for the symbols that `native` finds in SciPy and in this process."""

from __future__ import annotations

from ..library.plumbing import ENTROPY, ENTROPY_BYTES
from ..llvm.abi import PUBLIC
from ..llvm.unit import Unit
from ..native.artifact import Artifact


def define_imports(unit: Unit, artifact: Artifact) -> list[str]:
    """Gives the routines that must come from a LAPACK."""
    needs = [*artifact.manifest.needs, *(symbol for function in artifact.shared.values() for symbol in function.needs)]
    linked = []
    for symbol in sorted(set(needs) - artifact.shared.keys()):
        if symbol.startswith(PUBLIC):
            linked.append(symbol.removeprefix(PUBLIC).removesuffix("_"))
        else:
            assert symbol == ENTROPY
            unit.define_zeros(symbol, ENTROPY_BYTES)
    return linked
