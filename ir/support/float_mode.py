"""The CPU's floating-point mode. XLA's threads flush subnormals, even in a callback, and new threads inherit that."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Params = ParamSpec("Params")
T = TypeVar("T")

_ENVIRONMENT_BYTES = 64  # more than any system's `fenv_t`


def flushes_subnormals(smallest_normal: float = sys.float_info.min) -> bool:
    return smallest_normal / 2 == 0


@functools.cache
def _c_library() -> tuple[ctypes.CDLL, object]:
    """And its `FE_DFL_ENV`."""
    if os.name == "nt":
        return ctypes.CDLL("ucrtbase"), ctypes.byref(ctypes.c_uint64(0x3F00003F))
    library = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    return library, ctypes.c_void_p(-1)


def set_ieee_mode() -> None:
    """For the calling thread."""
    if flushes_subnormals():
        library, default = _c_library()
        library.fesetenv(default)


def in_ieee_mode(function: Callable[Params, T]) -> Callable[Params, T]:
    """The function keeps subnormals whoever calls it, and leaves the caller's mode as it was."""

    @functools.wraps(function)
    def call(*args: Params.args, **kwargs: Params.kwargs) -> T:
        if not flushes_subnormals():
            return function(*args, **kwargs)
        library, default = _c_library()
        theirs = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        library.fegetenv(theirs)
        try:
            library.fesetenv(default)
            return function(*args, **kwargs)
        finally:
            library.fesetenv(theirs)

    return call
