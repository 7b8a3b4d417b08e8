"""The way to and from JAX. Each function loads the bridge, and with it JAX, on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from ....ir.core.graph import Computation
from ....ir.core.registry import Registry
from ....ir.module import Module
from ....ir.ops import deferred
from ....ir.program.control_flow import inline
from ....ir.program.trace import Value, type_of
from ....ir.support.hooks import Hook
from ....ir.types.shape import Shape


def from_stablehlo(source: Any, registry: Registry | None = None) -> Module:
    """Read StableHLO: text, bytecode, a portable artifact, or a `jax.export.Exported`."""
    from . import annotations, sources

    return annotations.with_stated_donations(sources.from_stablehlo(source, registry))


def from_jax(function: Callable[..., Any], *args: Any, registry: Registry | None = None) -> Module:
    """Trace a JAX function on arrays or shapes. Its parameters and results are the flattened pytrees."""
    from . import annotations, sources

    return annotations.with_stated_donations(sources.from_jax(function, args, registry))


def to_stablehlo(module: Module) -> str:
    """The module as StableHLO text. Tuples among its parameters and results are flattened."""
    from . import functions

    return functions.to_stablehlo(module)


def to_jax(module: Module) -> Callable[..., Any]:
    """The module as a JAX function, which also works under `jax.jit` and on sharded arguments."""
    from . import functions

    return functions.to_jax(module)


@deferred.import_stablehlo.implement
def _specialized(code: str, shapes: tuple[Shape, ...]) -> Computation:
    from . import sources

    return sources.specialized(code, shapes)


@cast(Hook, deferred.stablehlo_call.expand).implement
def _stablehlo_call(*arguments: Value, code: str, result: Shape) -> Value:
    return inline(_specialized(code, tuple(map(type_of, arguments))), arguments)
