"""The signature of `jax.jit`, with no import of JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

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
    """`jax.jit`, with its parameters and its results. On one CPU the function runs as minormajor's native code.

    What minormajor cannot compile runs on XLA, with a warning.
    """
    options = {name: value for name, value in locals().items() if name != "fun" and value is not _UNSPECIFIED}
    from . import marking

    return functools.partial(marking.jit, **options) if fun is _UNSPECIFIED else marking.jit(fun, **options)
