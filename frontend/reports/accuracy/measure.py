"""The reports' one measure of error.

`absolute_errors` says how far each element is from a reference. All else is that error in some unit: a share of the
largest magnitude (`relative_error`), ULPs (`ulp_errors`), or a yes or no (`Tolerance`).
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction
from ....ir.types.convert import bits_of, total_order_key, widen
from ....ir.types.dtypes import BF16, C128, F16, F32, F64, KIND, DType, real_type
from .widening import is_inexact

DEFAULT_TOLERANCE = 0.05  # the relative error past which a result counts as wrong
_RESIDUE = 1e-6  # f64's rounding errors are 2e-9 of f32's
# How far two right implementations may differ, in ULPs of the largest magnitude. Narrower types get 1.
_DEFAULT_ULPS = {F64: 4096, F32: 256, F16: 4, BF16: 3}
_NOISE_MARGIN = 4
_MASK = -9e3  # the mildest in use is -1e4, less what rounding and the masked values take
_LONE_MASK = -9e8
_MASK_GAP = 100  # times the largest of the other elements
_ROUNDING = (ops.dot, ops.mapped_dot, ops.convolution, ops.fft, ops.triangular_solve, ops.cholesky)


def precise(x: np.ndarray) -> np.ndarray:
    return widen(x).astype(C128 if KIND[x.dtype] == "c" else F64, copy=False)


def largest(x: np.ndarray) -> float:
    """The largest finite magnitude."""
    magnitudes = np.abs(x)
    top = float(magnitudes.max(initial=0))
    return top if math.isfinite(top) else float(magnitudes[np.isfinite(x)].max(initial=0))


def largest_float(arrays: Iterable[np.ndarray]) -> float:
    """The largest finite magnitude in those arrays that hold floats."""
    return max((largest(precise(x)) for x in arrays if is_inexact(x.dtype)), default=0.0)


def has_nan(x: np.ndarray) -> bool:
    return is_inexact(x.dtype) and bool(np.isnan(x).any())


def absolute_errors(x: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Zero where the two are equal or both NaN, and infinite where only one of them is NaN or infinite."""
    x, reference = precise(x), precise(reference)
    errors = np.abs(x - reference)
    if not math.isnan(errors.max(initial=0)):
        return errors
    is_same = (x == reference) | (np.isnan(x) & np.isnan(reference))
    return np.where(is_same, 0, np.where(np.isnan(errors), np.inf, errors))


def masked(x: np.ndarray) -> np.ndarray:
    """The elements that serve as minus infinity, as -1e9 does among logits: alike, and far below all the others."""
    none = np.zeros((), bool)
    if x.dtype != F64 or x.min(initial=0) > _MASK:
        return none
    finite = np.where(np.isfinite(x), x, 0)
    lowest = finite.min()
    is_mask = finite <= lowest * (1 - 1 / _MASK_GAP)
    is_plausible = lowest <= (_MASK if is_mask.sum() > 1 else _LONE_MASK)
    return is_mask if is_plausible and 0 < largest(finite[~is_mask]) < -lowest / _MASK_GAP else none


def scale_of(exact: np.ndarray) -> float:
    """The magnitude that errors are a share of: the largest, but for a mask's, which would hide any error."""
    exact = precise(exact)
    is_mask = masked(exact)
    return largest(exact[~is_mask] if is_mask.any() else exact)


def relative_error(x: np.ndarray, exact: np.ndarray, scale: float | None = None) -> float:
    """The worst error, as a share of `scale` or else of `scale_of(exact)`. A NaN in `exact` allows anything."""
    if KIND[x.dtype] == "o":
        return 0.0
    exact = precise(exact)
    errors = absolute_errors(x, exact)
    is_mask = masked(exact)
    in_mask = float((errors[is_mask] / -exact[is_mask]).max()) if is_mask.any() else 0.0
    worst = float(np.max(errors, initial=0, where=~(np.isnan(exact) | is_mask)))
    if not worst:
        return in_mask
    scale = scale_of(exact) if scale is None else scale
    return max(worst / scale, in_mask) if scale else math.inf


def distribution_error(x: np.ndarray, exact: np.ndarray) -> float:
    """For random results: the mean error after sorting (the Wasserstein distance), as a share of the RMS of `exact`."""
    is_finite = np.isfinite(x) & np.isfinite(exact)
    x, exact = np.sort(x[is_finite]), np.sort(exact[is_finite])
    if not (errors := absolute_errors(x, exact)).any():
        return 0.0
    return float(errors.mean() / np.sqrt(np.mean(np.square(exact if exact.any() else x))))


def may_be_zero(x: np.ndarray, exact: np.ndarray, others: float) -> bool:
    """Whether a result looks like rounding errors alone: in f64 it is far smaller, also than the `others`."""
    return is_inexact(x.dtype) and largest_float([exact]) < _RESIDUE * min(largest_float([x]), others)


def ulp_errors(x: np.ndarray, exact: np.ndarray) -> tuple[float, float, float]:
    """The median and the worst error in ULPs of each element, and the worst in ULPs of the largest magnitude."""
    exact = precise(exact)
    errors = absolute_errors(x, exact)
    each = np.ravel(errors / _ulp(np.where(np.isfinite(exact), np.abs(exact), 0), x.dtype))
    scaled = errors.max(initial=0) / _ulp(largest(exact), x.dtype)
    return float(np.median(each)) if each.size else 0.0, float(each.max(initial=0)), float(scaled)


def _ulp(magnitude: Any, dtype: DType) -> Any:
    if not is_inexact(dtype):
        return 1.0
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.maximum(magnitude, float(info.smallest_normal)))[1]
    return np.ldexp(float(info.eps), exponent - 1)


@dataclass(frozen=True)
class Tolerance:
    """When two arrays count as the same."""

    ulps: int | None
    relative: float = 0.0  # with no `ulps`: the share of the largest magnitude that is allowed
    noise: float = 0.0  # with no `ulps`: the error that the program's own rounding was seen to make

    def exceeded(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Which elements differ by more than this allows. Any NaN equals any NaN."""
        if KIND[x.dtype] == "c":
            return np.asarray(self.exceeded(*(np.stack([np.real(z), np.imag(z)]) for z in (x, y))).any(axis=0))
        if KIND[x.dtype] != "f":
            return np.asarray(widen(x) != widen(y))
        a, b = precise(x), precise(y)
        if self.ulps == 0:
            return np.asarray((bits_of(x) != bits_of(y)) & ~(np.isnan(a) & np.isnan(b)))
        errors = absolute_errors(a, b)
        if self.ulps is None:
            b = np.where(np.isfinite(a), b, 0)
            scale = np.where(masked(b), -b, scale_of(b))
            is_far = errors > np.maximum(self.relative * scale, _NOISE_MARGIN * self.noise)
        else:
            i, j = (total_order_key(z).astype(np.uint64) for z in (x, y))
            steps = np.maximum(i, j) - np.minimum(i, j) - (np.signbit(a) != np.signbit(b))  # the zeros are one place
            is_far = steps > self.ulps
        return np.asarray((errors > 0) & (is_far | np.isinf(errors)))


def relative_tolerances(computation: Computation) -> dict[Instruction, float]:
    """For each value, the default tolerance of the coarsest type that is rounded to on the way to it."""
    found: dict[Instruction, float] = {}
    for x in computation:
        rounds = x.op.elementwise or x.op in _ROUNDING or x.op.target
        own = [relative_tolerance(leaf.dtype) for leaf in x.shape.leaves() if rounds]
        inner = [max(relative_tolerances(region).values()) for region in x.regions]
        found[x] = max([0.0, *own, *inner, *(found[operand] for operand in x.operands)])
    return found


def relative_tolerance(dtype: DType) -> float:
    return _DEFAULT_ULPS.get(real_type(dtype), 1) * float(ml_dtypes.finfo(dtype).eps) if is_inexact(dtype) else 0.0
