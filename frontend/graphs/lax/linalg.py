"""The part of `jax.lax.linalg` that HLO has ops for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ....ir import ops
from ....ir.program.trace import Value
from ....ir.support.errors import require
from ....ir.types.dtypes import KIND
from ..arrays.dispatch import public
from ..arrays.namespaces import delegating as _delegating
from ..arrays.promotion import match, reshaped
from .elementwise import conj

if TYPE_CHECKING:  # so that editors see the names that are delegated to JAX
    from jax.lax.linalg import *  # noqa: F403  # pyright: ignore[reportWildcardImportFromLibrary]


@public
def cholesky(x: Any, *, symmetrize_input: bool = True) -> Value:
    (x,) = match(x)
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2] and KIND[x.dtype] in "fc", "{} is no square float matrix", x)
    if symmetrize_input:
        x = (x + x.mT.conj()) / 2
    return ops.cholesky(x, lower=True)


@public
def triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Value:
    a, b = match(a, b)
    a = conj(a) if conjugate_a and KIND[a.dtype] == "c" else a
    matrix = b
    if b.ndim == a.ndim - 1:
        matrix = b[..., None] if left_side else b[..., None, :]
    flags = {"left_side": bool(left_side), "lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}
    solution = ops.triangular_solve(a, matrix, transpose_a="TRANSPOSE" if transpose_a else "NO_TRANSPOSE", **flags)
    return reshaped(solution, b.shape)


__all__ = ["cholesky", "triangular_solve"]

globals().update(_delegating(__name__, "lax.linalg"))
