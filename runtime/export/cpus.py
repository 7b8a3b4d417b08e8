"""The CPUs that a library may be compiled for, and the code that asks whether the present one will do."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ...ir.plan.machine import Machine
from ...ir.support.errors import BadValue, Unsupported
from ..llvm.engine import host_machine
from ..llvm.spelling import bytes_text
from ..llvm.writer import Function, Unit, Value


class _Register(NamedTuple):
    """Where `cpuid` reports some features."""

    leaf: int
    subleaf: int
    number: int  # of eax, ebx, ecx and edx


_EXTENDED = 0x8000_0000  # the first of a second range of leaves
_BASIC = _Register(1, 0, 2)
_HAS_XGETBV = 27  # a bit of that register
# The bit of each feature that our code may use. A library goes without the others, so that it runs on more CPUs.
_BITS = {
    _BASIC: {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29},
    _Register(7, 0, 1): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    _Register(7, 0, 2): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512bitalg": 12, "avx512vpopcntdq": 14},
    _Register(7, 0, 3): {"avx512fp16": 23},
    _Register(7, 1, 0): {"avx512bf16": 5},
    _Register(_EXTENDED + 1, 0, 2): {"lzcnt": 5, "sse4a": 6},
}
_OPTIONAL = frozenset(name for bits in _BITS.values() for name in bits)
_SAVED_REGISTERS = {"avx": 0b110, "avx512f": 0b1110_0110}  # what the system must save, as bits of `xgetbv`

_EVERY_X86 = frozenset({"64bit", "cmov", "sse", "sse2"})
_V2 = _EVERY_X86 | {"popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"}
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}

# LLVM has no intrinsic for `cpuid`, and llvmlite assembles only for the machine that it runs on.
_CPUID = bytes.fromhex(  # void cpuid(int leaf, int subleaf, int registers[4])
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)


def machine_for(cpu: str | None) -> Machine:
    """With this machine's system, and its count of threads."""
    host = host_machine()
    if "windows" in host.triple:
        raise Unsupported("libraries can be exported on Linux and macOS, but not on Windows")
    system = host.triple.partition("-")[2]
    if cpu is None:
        machine = host._replace(features=host.features & (_OPTIONAL | _EVERY_X86 | {"neon"}))
    elif cpu == "aarch64":
        machine = Machine(f"aarch64-{system}", "generic", frozenset({"neon"}), threads=host.threads)
    elif isinstance(cpu, str) and cpu in _LEVELS:
        machine = Machine(f"x86_64-{system}", cpu, _LEVELS[cpu], threads=host.threads)
    else:
        raise BadValue(f"there is no cpu called {cpu!r}; there are {', '.join(_LEVELS)} and aarch64")
    return machine._replace(absent=_OPTIONAL - machine.features if machine.is_x86 else frozenset())


def required_features(machine: Machine) -> list[str]:
    """Those that some CPUs of its architecture lack."""
    return sorted(machine.features & _OPTIONAL)


def baseline(machine: Machine) -> Machine:
    """For code that must run on any CPU of the architecture. It uses `xgetbv` only where that exists."""
    features = _EVERY_X86 | {"xsave"} if machine.is_x86 else machine.features
    return machine._replace(features=features, absent=frozenset(), splits_vectors=False)


def has_features(f: Function, machine: Machine) -> Value:
    """Code that gives whether this CPU has them. It asks once, since a virtual machine takes microseconds to answer."""
    if not required_features(machine):
        return f.value("i1", 1)
    f.unit.globals["cpu.will_do"] = "@cpu.will_do = internal global i64 0, align 8"
    memo = Value(f, "ptr", 1, "@cpu.will_do")
    known = f.emit("i64", 1, f"load atomic i64, {memo} monotonic, align 8", pure=False)
    with f.when(known.equals(0), [known], rarely=True) as asked:
        asked.carried = [f.call(_define_check(f.unit, machine.features), "i1").resize("i64")]
        f.atomic("xchg", memo, asked.carried[0])
    return asked.carried[0] > 0


def _define_check(unit: Unit, features: frozenset[str]) -> str:
    name = unit.unique("cpuid")
    unit.globals[name] = (
        f"define internal void @{name}(i32, i32, ptr) naked noinline prologue {bytes_text(_CPUID)} {{ unreachable }}"
    )
    f = Function(unit, "cpu.check", {}, "i1")
    answers = f.alloca(16)

    def read(register: _Register) -> Value:
        f.call(name, "void", f.value("i32", register.leaf), f.value("i32", register.subleaf), answers)
        return f.load(answers.offset(register.number, "i32"), "i32")

    def expect(condition: Value) -> None:
        f.ret_if(~condition, lambda: f.value("i1", 0))

    masks: dict[_Register, int] = defaultdict(int)
    for register, bits in _BITS.items():
        for feature in features.intersection(bits):
            masks[register] |= 1 << bits[feature]
    saved = max(bits if feature in features else 0 for feature, bits in _SAVED_REGISTERS.items())
    if saved:
        masks[_BASIC] |= 1 << _HAS_XGETBV
    for register, mask in masks.items():
        last_leaf = read(_Register(register.leaf & _EXTENDED, 0, 0))
        expect(last_leaf.compare("uge", register.leaf))
        expect((read(register) & mask).equals(mask))
    if saved:
        unit.declarations["llvm.x86.xgetbv"] = "declare i64 @llvm.x86.xgetbv(i32)"
        expect((f.emit("i64", 1, "call i64 @llvm.x86.xgetbv(i32 0)", pure=False) & saved).equals(saved))
    f.ret(f.value("i1", 1))
    return f.name
