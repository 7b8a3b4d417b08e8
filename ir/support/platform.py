"""Every call into the operating system that differs between Linux, macOS and Windows."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from collections.abc import Callable

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def yield_address() -> int | None:
    """Of a C function that offers this thread's core to another; None if there is none to be had."""
    try:
        function = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    except (OSError, TypeError, AttributeError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def huge_page_advice() -> int | None:
    """What asks `madvise` for huge pages, where there is such a thing."""
    return getattr(mmap, "MADV_HUGEPAGE", None)


def is_private(folder: os.PathLike[str]) -> bool:
    """Whether it is ours, and nobody else may write to it. On Windows that is left to the access list of its parent."""
    status = os.stat(folder)
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
