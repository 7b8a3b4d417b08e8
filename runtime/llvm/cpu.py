"""Instructions on the CPU's own state and features, which each architecture spells in its own way."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from .spelling import bytes_text
from .writer import Function, Unit, Value

_MXCSR_DEFAULT = 0x1F80  # round to nearest, mask every exception, keep subnormals. On ARM that is 0.
_MXCSR_FLAGS = 0x3F  # which only record the exceptions that have happened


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
OPTIONAL_FEATURES = frozenset(name for bits in _BITS.values() for name in bits)
_SAVED_REGISTERS = {"avx": 0b110, "avx512f": 0b1110_0110}  # what the system must save, as bits of `xgetbv`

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


def swap_float_mode(f: Function, mode: Value | None = None) -> Value:
    """Sets `mode`, by default IEEE's, and gives the one that was set. To set it is slow, so that is seldom done.

    XLA's threads flush subnormals, and new threads inherit that.
    """
    if not f.unit.machine.is_x86:
        old = f.call("llvm.aarch64.get.fpcr", "i64")
        new = f.value("i64", 0 if mode is None else mode)
        with f.when(old.compare("ne", new)):
            f.call("llvm.aarch64.set.fpcr", "void", new)
        return old
    memory = f.alloca(4)
    f.call("llvm.x86.sse.stmxcsr", "void", memory)
    old = f.load(memory, "i32")
    new = f.value("i32", _MXCSR_DEFAULT if mode is None else mode)
    with f.when(((old ^ new) & ~_MXCSR_FLAGS).compare("ne", 0)):
        f.store(memory, new)
        f.call("llvm.x86.sse.ldmxcsr", "void", memory)
    return old


def read_clock(f: Function) -> Value:
    """Ticks at a steady rate, in some ten nanoseconds. ARM keeps its cycle counter from users, but not its timer."""
    if "neon" not in f.unit.features:
        return f.call("llvm.readcyclecounter", "i64")
    name = "llvm.read_volatile_register.i64"
    f.unit.declarations[name] = f"declare i64 @{name}(metadata)"
    return f.emit("i64", 1, f'call i64 @{name}(metadata !{{!"cntvct_el0"}})', pure=False)


def pause(f: Function) -> None:
    """In a loop that spins."""
    if f.unit.machine.is_x86:
        f.call("llvm.x86.sse2.pause", "void")


def has_features(f: Function, features: frozenset[str]) -> Value:
    """Code that gives whether this CPU has them. It asks once, since a virtual machine takes microseconds to answer."""
    if not features & OPTIONAL_FEATURES:
        return f.value("i1", 1)
    f.unit.globals["cpu.will_do"] = "@cpu.will_do = internal global i64 0, align 8"
    memo = f.address_of("cpu.will_do")
    known = f.emit("i64", 1, f"load atomic i64, {memo} monotonic, align 8", pure=False)
    with f.when(known.equals(0), [known], rarely=True) as asked:
        asked.carried = [f.call(_define_check(f.unit, features), "i1").resize("i64")]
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
