"""The functions that users call. They import JAX only then."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .switch import turn

_UNSPECIFIED: Any = ...  # stands for JAX's own default, which is private


def jit(
    fun: Callable[..., Any] = _UNSPECIFIED,
    /,
    *,
    in_shardings: Any = _UNSPECIFIED,
    out_shardings: Any = _UNSPECIFIED,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    device: Any = None,
    backend: str | None = None,
    inline: Any = False,
    compiler_options: dict[str, Any] | None = None,
) -> Any:
    """`jax.jit`, with its parameters and its results. On the CPU the function runs as minormajor's native code.

    What minormajor cannot compile runs on XLA, with a warning.
    """
    options = {name: value for name, value in locals().items() if name != "fun" and value is not _UNSPECIFIED}
    from . import marking

    return functools.partial(marking.jit, **options) if fun is _UNSPECIFIED else marking.jit(fun, **options)


def enable(strict: bool = False) -> None:
    """From now on, every program that JAX compiles for the CPU runs as our code. What it has compiled is dropped.

    What we cannot compile runs on XLA with a warning, or under `strict` is an error.
    """
    importlib.import_module("jax")
    turn(is_on=True, is_strict=strict)


def disable() -> None:
    """Give JAX's programs back to XLA, but for those of `jit`."""
    turn(is_on=False)
