"""Reaching XLA itself, in a process where JAX's programs otherwise run as our code."""

from __future__ import annotations

from typing import Any

import jax

# Its value is part of the keys of JAX's caches, so XLA's executables and ours are never taken for each other.
_wanted: Any = jax.make_user_context(False)


def real_xla() -> Any:
    """A context in which whatever JAX compiles goes to XLA."""
    return _wanted(True)


def wants_real_xla() -> bool:
    return _wanted.value
