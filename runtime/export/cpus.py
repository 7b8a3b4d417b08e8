"""The CPUs that a library may be compiled for."""

from __future__ import annotations

from ...ir.plan.machine import Machine
from ...ir.support.errors import BadValue, Unsupported
from ..llvm.cpu import OPTIONAL_FEATURES
from ..llvm.engine import host_machine

_EVERY_X86 = frozenset({"64bit", "cmov", "sse", "sse2"})
_V2 = _EVERY_X86 | {"popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


def machine_for(cpu: str | None) -> Machine:
    """With this machine's system, and its count of threads."""
    host = host_machine()
    if "windows" in host.triple:
        raise Unsupported("libraries can be exported on Linux and macOS, but not on Windows")
    system = host.triple.partition("-")[2]
    if cpu is None:
        machine = host._replace(features=host.features & (OPTIONAL_FEATURES | _EVERY_X86 | {"neon"}))
    elif cpu == "aarch64":
        machine = Machine(f"aarch64-{system}", "generic", frozenset({"neon"}), threads=host.threads)
    elif isinstance(cpu, str) and cpu in _LEVELS:
        machine = Machine(f"x86_64-{system}", cpu, _LEVELS[cpu], threads=host.threads)
    else:
        raise BadValue(f"there is no cpu called {cpu!r}; there are {', '.join(_LEVELS)} and aarch64")
    return machine._replace(absent=OPTIONAL_FEATURES - machine.features if machine.is_x86 else frozenset())


def required_features(machine: Machine) -> list[str]:
    """Those that some CPUs of its architecture lack."""
    return sorted(machine.features & OPTIONAL_FEATURES)


def baseline(machine: Machine) -> Machine:
    """For code that must run on any CPU of the architecture. It uses `xgetbv` only where that exists."""
    features = _EVERY_X86 | {"xsave"} if machine.is_x86 else machine.features
    return machine._replace(features=features, absent=frozenset(), splits_vectors=False)
