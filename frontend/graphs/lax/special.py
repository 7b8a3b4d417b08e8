"""CHLO's special functions. Each means its expansion, which JAX supplies on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ....ir.core.graph import Computation
from ....ir.module import program_of
from ....ir.program.control_flow import inline
from ....ir.program.trace import Value, type_of
from ....ir.support.errors import require
from ....ir.types.dtypes import KIND
from ....ir.types.shape import Shape
from ...jax.bridge.interop import from_jax
from ..arrays.dispatch import polymorphic
from ..arrays.partial_shapes import numpy_level
from .elementwise import alike

_ARITIES: dict[str, int] = {}


@functools.lru_cache(maxsize=256)
def _expansion(function: str, shape: Shape) -> Computation:
    import jax

    with jax.enable_x64(True):
        return program_of(from_jax(getattr(jax.lax, function), *[shape] * _ARITIES[function])).entry


def _special_shape(*operands: Shape, function: str) -> Shape:
    require(
        _ARITIES.get(function) == len(operands), "there is no function {!r} of {} operands", function, len(operands)
    )
    require(KIND[operands[0].dtype] == "f", "{} is not defined on {}", function, operands[0])
    return functools.reduce(Shape.merge, operands)


@numpy_level("special", "operands: N * T -> y: T", "function: string", shape=_special_shape)
def _evaluate(*operands: Value, function: str) -> Value:
    """The special function that `jax.lax` knows by this name."""
    return inline(_expansion(function, _special_shape(*map(type_of, operands), function=function)), operands)


def _special(name: str, arity: int) -> Callable[..., Value]:
    def function(*operands: Any) -> Value:
        return _evaluate(*alike(*operands), function=name)

    _ARITIES[name] = arity
    return polymorphic(function, name)


bessel_i0e = _special("bessel_i0e", 1)
bessel_i1e = _special("bessel_i1e", 1)
erf_inv = _special("erf_inv", 1)
erfc = _special("erfc", 1)
lgamma = _special("lgamma", 1)
digamma = _special("digamma", 1)
polygamma = _special("polygamma", 2)
igamma = _special("igamma", 2)
igammac = _special("igammac", 2)
betainc = _special("betainc", 3)
nextafter = _special("nextafter", 2)
zeta = _special("zeta", 2)

__all__ = ["bessel_i0e", "bessel_i1e", "betainc", "digamma", "erf_inv", "erfc", "igamma", "igammac", "lgamma"]
__all__ += ["nextafter", "polygamma", "zeta"]
