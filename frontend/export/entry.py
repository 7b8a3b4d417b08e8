"""The public function. What needs LLVM is loaded on its first call."""

from __future__ import annotations

from typing import Any

from ...ir.support.files import FilePath
from ..graphs.arrays.dispatch import within_limits


@within_limits("export this program")
def export(
    fn_or_module: Any, /, *args: Any, to: FilePath, name: str | None = None, cpu: str | None = None, **kwargs: Any
) -> None:
    """Write a C library that needs no Python, and the header `name.h` beside it.

    `to` ends in .so, .dylib or .a. `name` is the C function's, and by default the library's own without `lib`. `cpu` is
    this machine's by default, or "x86-64-v2", "x86-64-v3", "x86-64-v4" or "aarch64". The arguments give only types and
    sizes; what the function closes over goes inside the library.
    """
    from .writing import write_library

    write_library(fn_or_module, args, kwargs, to, name, cpu)
