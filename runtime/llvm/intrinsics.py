"""Which intrinsics a machine has. LLVM ends the process on one that it cannot select, so the writer asks first."""

from __future__ import annotations

from ...ir.plan.machine import Machine
from ...ir.support.errors import Unsupported

# An intrinsic that the CPU has no instruction for becomes a call of one of these, so no task may take its name.
_MATH = ("sin", "cos", "tan", "pow", "fmod", "fma", "floor", "ceil", "trunc", "rint", "round")
LIBRARY_FUNCTIONS = (*_MATH, *(f"{name}f" for name in _MATH), "memcpy", "memmove", "memset")

# An x86 intrinsic's name has its feature, as in `llvm.x86.sse2.pause`, but for these.
_X86_FEATURES = {"avx512": "avx512dq", "sse41": "sse4.1", "sse42": "sse4.2"}


def require_intrinsic(name: str, machine: Machine) -> None:
    """Any name passes that is not one architecture's own: LLVM expands those, or calls the C library."""
    match name.split("."):
        case ["llvm", "x86", "avx512", "vpdpbusd", _]:
            present = not machine.features.isdisjoint({"avx512vnni", "avxvnni"})
        case ["llvm", "x86", extension, *_]:
            present = machine.is_x86 and _X86_FEATURES.get(extension, extension) in machine.features
        case ["llvm", "aarch64", *_]:
            present = "neon" in machine.features
        case _:
            present = True
    if not present:
        raise Unsupported(f"native code asked for {name}, which this CPU lacks; please report it")
