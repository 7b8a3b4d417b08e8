"""`minormajor.jax`: JAX's programs run as our native code. JAX is loaded when one of these is first called."""

from __future__ import annotations

from .entry import disable, enable, jit
from .log import summary

__all__ = ["disable", "enable", "jit", "summary"]


def __dir__() -> list[str]:
    return __all__
