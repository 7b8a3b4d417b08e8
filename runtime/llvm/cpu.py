"""Instructions on the CPU's own state, which each architecture spells in its own way."""

from __future__ import annotations

from .writer import Function, Value

_MXCSR_DEFAULT = 0x1F80  # round to nearest, mask every exception, keep subnormals. On ARM that is 0.
_MXCSR_FLAGS = 0x3F  # which only record the exceptions that have happened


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
