"""How far an array is from its f64 twin."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ....ir.types.convert import widen
from ....ir.types.dtypes import C128, F64, KIND

DEFAULT_TOLERANCE = 0.05
_RESIDUE = 1e-6  # f64's rounding errors are 2e-9 of f32's


def precise(x: np.ndarray) -> np.ndarray:
    return widen(x).astype(C128 if KIND[x.dtype] == "c" else F64, copy=False)


def largest(x: np.ndarray) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(x)
    top = float(magnitudes.max(initial=0))
    return top if math.isfinite(top) else float(magnitudes[np.isfinite(x)].max(initial=0))


def greatest(results: Iterable[np.ndarray]) -> float:
    """The largest magnitude among the floats."""
    return max((largest(precise(x)) for x in results if KIND[x.dtype] in "fc"), default=0.0)


def may_be_zero(x: np.ndarray, exact: np.ndarray, others: float) -> bool:
    """Whether a result looks like rounding errors alone: its twin is far smaller than it, and than the `others`."""
    return KIND[x.dtype] in "fc" and greatest([exact]) < _RESIDUE * min(greatest([x]), others)


def has_nan(x: np.ndarray) -> bool:
    return KIND[x.dtype] in "fc" and bool(np.isnan(x).any())


def distance(x: np.ndarray, exact: np.ndarray, scale: float | None = None) -> float:
    """The worst error, as a share of `scale` or else of the largest magnitude. Where `exact` is NaN, all is right."""
    if KIND[x.dtype] == "o":
        return 0.0
    x, exact = precise(x), precise(exact)
    errors = np.abs(x - exact)
    worst = float(errors.max(initial=0))
    if math.isnan(worst):
        worst = float(np.where((x == exact) | np.isnan(exact), 0, errors).max())
    if not worst:
        return 0.0
    scale = largest(exact) if scale is None else scale
    return worst / scale if scale and not math.isnan(worst) else math.inf
