"""The two things that LLVM does for us: compile IR to object code, and load object code into this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping

import llvmlite.binding as llvm

from ...ir.support.platform import at_fork
from .machine import Machine

# Every call into LLVM but a batch's `Job.run` is made under this lock. A fork waits for it, since the child
# would have no thread to release the locks that LLVM and llvmlite take inside.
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


_idle_compilers: dict[tuple[Machine, int], list[llvm.TargetMachine]] = {}  # each serves one thread at a time


@contextlib.contextmanager
def _compiler(machine: Machine, effort: int) -> Iterator[llvm.TargetMachine]:
    idle = _idle_compilers.setdefault((machine, effort), [])
    with _lock:
        compiler = idle.pop() if idle else _target_machine(machine, effort)
    try:
        yield compiler
    finally:
        idle.append(compiler)


class Job:
    """One module on its way to object code: made, then `run` on any thread, and then `close`d.

    An effort of 0 compiles several times faster than 2, and keeps no value in a register for long.
    """

    def __init__(self, source: str, machine: Machine, effort: int = 2) -> None:
        self._settings = machine, effort
        self._buffer = None
        with _lock, _compiler(machine, effort) as compiler:
            self._context = llvm.create_context()
            self._module = llvm.parse_assembly(source, self._context)
            self._module.verify()
            with compiler.target_data as layout:
                self._module.data_layout = str(layout)
            if " alwaysinline" in source:
                _inline(self._module, compiler)

    def run(self) -> None:
        """Nearly all the work, in one call, since each return from C waits for the GIL.

        llvmlite puts one lock around all its calls, which LLVM does not need for a module with its own context and
        compiler. It has no public way to leave that out. If the private one goes, jobs merely take turns.
        """
        locked = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory
        with _compiler(*self._settings) as compiler:
            self._buffer = getattr(locked, "_cfn", locked)(compiler, self._module, 1, ctypes.c_char_p())

    def close(self) -> bytes:
        """The object code, which is empty unless it has run."""
        library = llvm.ffi.lib
        code = b""
        with _lock:
            if buffer := self._buffer:
                code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
                library.LLVMPY_DisposeMemoryBuffer(buffer)
            self._module.close()
            self._context.close()
        return code


def compile_to_object(source: str, machine: Machine, effort: int = 2) -> bytes:
    with _lock:
        job = Job(source, machine, effort)
        job.run()
        return job.close()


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
