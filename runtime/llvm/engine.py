"""The two things that LLVM does for us: compile IR to object code, and load object code into this process."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Iterable, Mapping

import llvmlite.binding as llvm

from ...ir.support.platform import at_fork
from .machine import Machine

# Every call into LLVM, disposal too, is made under this lock. A fork waits for it, since the child would have no
# thread to release the locks that LLVM and llvmlite take inside.
_lock = threading.RLock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def _detected() -> Machine:
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        if not triple.startswith("x86_64"):  # NEON is all that the code asks of ARM, and every aarch64 CPU has it
            is_arm = triple.startswith(("aarch64", "arm64"))
            return Machine(triple, llvm.get_host_cpu_name(), frozenset({"neon"} if is_arm else ()))
        found = llvm.get_host_cpu_features()
        present = frozenset(name for name in found if found[name])
        return Machine(triple, llvm.get_host_cpu_name(), present, frozenset(found) - present)


def host_machine() -> Machine:
    """`MINORMAJOR_CPU` holds it to what an older one has."""
    return _detected().held_to(os.environ.get("MINORMAJOR_CPU"))


def _target_machine(machine: Machine, effort: int) -> llvm.TargetMachine:
    _detected()
    flags = [*(f"+{name}" for name in sorted(machine.features)), *(f"-{name}" for name in sorted(machine.absent))]
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu="x86-64" if machine.is_x86 else "", features=",".join(flags), opt=effort, jit=True
    )


_compiler_for = functools.cache(_target_machine)  # an engine takes its own away with it, but these can be kept


def compile_to_object(source: str, machine: Machine, effort: int = 2) -> bytes:
    """An effort of 0 compiles several times faster than 2, and keeps no value in a register for long."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        compiler = _compiler_for(machine, effort)
        module.verify()
        with compiler.target_data as layout:
            module.data_layout = str(layout)
        if " alwaysinline" in source:
            _inline(module, compiler)
        return compiler.emit_object(module)


def _inline(module: llvm.ModuleRef, compiler: llvm.TargetMachine) -> None:
    """So that a loop of tiny kernels keeps its state in registers."""
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(compiler, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, builder)


class LoadedCode:
    """Object code in this process. Its functions live as long as it does.

    `imports` gives the address of each symbol that the code uses and lacks, beside those of the C library.
    """

    def __init__(self, objects: Iterable[bytes], machine: Machine, imports: Mapping[str, int]) -> None:
        with _lock:
            for symbol, address in imports.items():
                llvm.add_symbol(symbol, address)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(machine, 0))
            weakref.finalize(self, _dispose, self._engine).atexit = False  # threads may run its code until the end
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        with _lock:
            return self._engine.get_function_address(function)


def _dispose(engine: llvm.ExecutionEngine) -> None:
    with _lock:
        engine.close()
