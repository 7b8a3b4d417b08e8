"""LLVM IR to machine code in this process."""

from __future__ import annotations

import functools
import os
import platform

import llvmlite.binding as llvm

# LLVM's targets and contexts are not shared safely. llvmlite takes this lock for every call, its finalizers' too,
# so a fork must wait for it: the child would have no thread to release it.
_lock = llvm.ffi.lib._lock  # noqa: SLF001
os.register_at_fork(before=_lock.__enter__, after_in_parent=_lock.__exit__, after_in_child=_lock.__exit__)


@functools.cache
def _host() -> tuple[str, frozenset[str]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    return llvm.get_host_cpu_name(), features | (
        {"neon", "fma"} if platform.machine() in ("arm64", "aarch64") else set()
    )


def host_features() -> frozenset[str]:
    """What generated code may use. `MINORMAJOR_CPU=avx2` holds it to AVX2, as on an older machine."""
    features = _host()[1]
    if os.environ.get("MINORMAJOR_CPU") == "avx2":
        return frozenset(name for name in features if not name.startswith(("avx512", "avx10", "amx", "evex", "avxn")))
    return features


class MachineCode:
    """One compiled unit. Its functions live as long as it does."""

    def __init__(self, source: str, features: frozenset[str], effort: int = 2) -> None:
        cpu, everything = _host()
        with _lock:
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                cpu=cpu if features == everything else "haswell",
                features=",".join(f"+{name}" for name in sorted(features) if name != "fma" or "neon" not in features),
                opt=effort,
                jit=True,
            )
            self._context = llvm.create_context()
            module = llvm.parse_assembly(source, self._context)
            module.verify()
            if " alwaysinline" in source:  # so that a loop of tiny kernels keeps its state in registers
                passes = llvm.create_new_module_pass_manager()
                passes.add_always_inliner_pass()
                passes.add_sroa_pass()
                passes.add_global_dead_code_eliminate_pass()
                passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        return self._engine.get_function_address(function)

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()  # before the context that its module lives in


def provide(symbol: str, address: int) -> None:
    """Let generated code call a function of this process by name."""
    llvm.add_symbol(symbol, address)
