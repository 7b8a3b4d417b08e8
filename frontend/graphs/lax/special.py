"""CHLO's special functions. Each means its expansion, which JAX supplies on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ....ir.core.graph import Computation
from ....ir.module import program_of
from ....ir.ops import deferred
from ....ir.program.control_flow import inline
from ....ir.program.trace import Value, type_of
from ....ir.types.shape import Shape
from ...jax.bridge.interop import from_jax
from ..arrays.dispatch import numpy_level, polymorphic
from .elementwise import alike


@functools.lru_cache(maxsize=256)
def _expansion(function: str, shape: Shape) -> Computation:
    import jax

    with jax.enable_x64(True):
        return program_of(from_jax(getattr(jax.lax, function), *[shape] * deferred.SPECIAL_ARITIES[function])).entry


@numpy_level(deferred.special)
def _evaluate(*operands: Value, function: str) -> Value:
    return inline(_expansion(function, deferred.special.shape(*map(type_of, operands), function=function)), operands)


def _special(name: str) -> Callable[..., Value]:
    def function(*operands: Any) -> Value:
        return _evaluate(*alike(*operands), function=name)

    return polymorphic(function, name)


bessel_i0e = _special("bessel_i0e")
bessel_i1e = _special("bessel_i1e")
erf_inv = _special("erf_inv")
erfc = _special("erfc")
lgamma = _special("lgamma")
digamma = _special("digamma")
polygamma = _special("polygamma")
igamma = _special("igamma")
igammac = _special("igammac")
betainc = _special("betainc")
nextafter = _special("nextafter")
zeta = _special("zeta")

__all__ = ["bessel_i0e", "bessel_i1e", "betainc", "digamma", "erf_inv", "erfc", "igamma", "igammac", "lgamma"]
__all__ += ["nextafter", "polygamma", "zeta"]
