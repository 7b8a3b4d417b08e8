"""The two things that LLVM does for us: compile IR to object code, and load object code into this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import llvmlite.binding as llvm

from ...ir.plan.machine import Machine
from ...ir.support.errors import Unsupported
from ...ir.support.platform import at_fork
from ...ir.support.quotas import cache_sizes
from ..host.deputy import Deputy
from ..host.threads import thread_count
from .abi import PUBLIC

CallParams = ParamSpec("CallParams")
T = TypeVar("T")

# The least compiles several times faster than the full one, and keeps no value in a register for long.
_USUAL_AVX512 = frozenset({"avx512bw", "avx512dq", "avx512vl"})
LEAST_EFFORT = 0
FULL_EFFORT = 1  # higher ones only schedule the instructions once more, which the CPU does anyway

# Every call into LLVM but `Job.run` is made under this lock. A fork waits for it, since the child
# would have no thread to release the locks that LLVM and llvmlite take inside.
_lock = threading.RLock()
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_deputy = Deputy("minormajor-deputy")


def _uninterrupted(function: Callable[CallParams, T]) -> Callable[CallParams, T]:
    """Runs under the lock, and never on the main thread, where a signal's handler may raise between any two lines.

    llvmlite notes an object's new owner after the call that hands it over. With Ctrl-C between, both would free it.
    """

    @functools.wraps(function)
    def call(*args: CallParams.args, **kwargs: CallParams.kwargs) -> T:
        def locked() -> T:
            with _lock:
                return function(*args, **kwargs)

        if threading.current_thread() is not threading.main_thread():
            return locked()
        return _deputy.submit(locked).result()

    return call


@_uninterrupted
def require_executable_memory() -> None:
    """LLVM would load code without it, and crash at the first call."""
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise Unsupported(f"native code cannot run in a process that may not make memory executable: {error}") from None


@functools.cache
@_uninterrupted
def _detected() -> Machine:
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
    machine = _detected()
    if "avx512f" in machine.features and not machine.features >= _USUAL_AVX512:  # a Xeon Phi, or a virtual machine
        machine = machine.held_to("avx2")
    machine = machine.held_to(os.environ.get("MINORMAJOR_CPU"))
    caches = {1: machine.first_level_bytes, 2: machine.second_level_bytes} | cache_sizes()
    return machine._replace(threads=thread_count(), first_level_bytes=caches[1], second_level_bytes=caches[2])


def _target_machine(machine: Machine, effort: int) -> llvm.TargetMachine:
    if machine.triple != _detected().triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    placement: dict[str, Any] = {"reloc": "pic", "codemodel": "small"} if machine.library else {"jit": True}
    flags = [*(f"+{name}" for name in sorted(machine.features)), *(f"-{name}" for name in sorted(machine.absent))]
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu="x86-64" if machine.is_x86 else "", features=",".join(flags), opt=effort, **placement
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
    """One module on its way to object code. It may `run` on any thread."""

    @_uninterrupted
    def __init__(self, source: str, machine: Machine, effort: int = FULL_EFFORT) -> None:
        self._buffer = None
        self._code = b""
        self._settings = machine, effort
        context = llvm.create_context()
        self._module = llvm.parse_assembly(source, context)
        _close_after(self, self._module, context)  # the collector might take the context first
        self._module.verify()
        if machine.library:
            _hide_symbols(self._module, machine.library)
        with _compiler(machine, effort) as compiler:
            with compiler.target_data as layout:
                self._module.data_layout = str(layout)
            if " alwaysinline" in source:
                _inline(self._module, compiler)

    def run(self) -> None:
        """Nearly all the work, in one call, since each return from C waits for the GIL.

        llvmlite puts one lock around all its calls, which LLVM does not need for a module with its own context and
        compiler. It has no public way to leave that out. If the private one goes, jobs merely take turns.
        """
        with _compiler(*self._settings) as compiler:
            if unlocked := _unlocked_calls():
                self._buffer = unlocked.emit(compiler, self._module, 1, ctypes.c_char_p())
            else:
                self._code = _uninterrupted(compiler.emit_object)(self._module)

    def take_code(self) -> bytes:
        """Once it has run."""
        if (unlocked := _unlocked_calls()) and (buffer := self._buffer):
            self._buffer = None
            self._code = ctypes.string_at(unlocked.start(buffer), unlocked.size(buffer))
            unlocked.dispose(buffer)
        assert self._code, "LLVM gave no object code"
        return self._code


class _Unlocked(NamedTuple):
    emit: Callable[..., Any]
    start: Callable[..., Any]
    size: Callable[..., Any]
    dispose: Callable[..., Any]


@functools.cache
def _unlocked_calls() -> _Unlocked | None:
    names = ("TargetMachineEmitToMemory", "GetBufferStart", "GetBufferSize", "DisposeMemoryBuffer")
    try:
        return _Unlocked._make(getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn for name in names)  # noqa: SLF001
    except AttributeError:
        return None


@_uninterrupted
def compile_to_object(source: str, machine: Machine, effort: int = FULL_EFFORT) -> bytes:
    job = Job(source, machine, effort)
    job.run()
    return job.take_code()


def _hide_symbols(module: llvm.ModuleRef, prefix: str) -> None:
    """So that they clash with none of another library's, or of the program that links this one."""
    symbols = [*module.functions, *module.global_variables]
    public = [symbol for symbol in symbols if symbol.name.startswith(PUBLIC)]
    for symbol in symbols:
        if not symbol.name.startswith(("llvm.", PUBLIC)):
            symbol.name = f"{prefix}.{symbol.name}"
            if symbol.linkage == llvm.Linkage.external:
                symbol.visibility = "hidden"
    for symbol in public:
        symbol.name = symbol.name.removeprefix(PUBLIC)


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

    @_uninterrupted
    def __init__(self, objects: Iterable[bytes], machine: Machine, imports: Mapping[str, int]) -> None:
        require_executable_memory()
        for symbol, address in imports.items():
            llvm.add_symbol(symbol, address)
        with llvm.parse_assembly("") as empty:
            plain = machine._replace(features=frozenset(), absent=frozenset())  # it generates no code
            self._engine = engine = llvm.create_mcjit_compiler(empty, _target_machine(plain, LEAST_EFFORT))
            _close_after(self, engine)
            engine.remove_module(empty)  # an engine needs one to start, and would spend time compiling it
        for code in objects:
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()

    def address(self, function: str) -> int:
        with _lock:
            return self._engine.get_function_address(function)


def _close_after(owner: object, *resources: llvm.ModuleRef | llvm.ContextRef | llvm.ExecutionEngine) -> None:
    def close() -> None:
        with _lock:
            for resource in resources:
                resource.close()

    weakref.finalize(owner, close).atexit = False  # threads may run its code until the end
