"""`minormajor.jax`: a stand-in for `jax.jit` that runs native code. JAX is loaded when `jit` is first called."""

from __future__ import annotations

from .entry import jit

__all__ = ["jit"]


def __dir__() -> list[str]:
    return __all__
