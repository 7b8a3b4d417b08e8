"""When two arrays count as the same, and how far apart they are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.graph import Computation, Instruction
from ....ir.types.convert import bits_of, total_order_key, widen
from ....ir.types.dtypes import BF16, F16, F32, F64, KIND, DType, real_type
from ..accuracy.measure import largest, precise
from ..accuracy.widening import is_inexact

# The default tolerance, in ULPs of the largest magnitude. Narrower types get 1.
_DEFAULT_ULPS = {F64: 4096, F32: 256, F16: 4, BF16: 3}
_NOISE_MARGIN = 4
_ROUNDING = (ops.dot, ops.convolution, ops.fft, ops.triangular_solve, ops.cholesky)


@dataclass(frozen=True)
class Tolerance:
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
        finite = np.isfinite(a) & np.isfinite(b)
        if self.ulps == 0:
            near = bits_of(x) == bits_of(y)
        elif self.ulps is None:
            allowed = max(self.relative * largest(np.where(finite, b, 0)), _NOISE_MARGIN * self.noise)
            near = (a == b) | (finite & (np.abs(a - b) <= allowed))
        else:
            i, j = (total_order_key(z).astype(np.uint64) for z in (x, y))
            steps = np.maximum(i, j) - np.minimum(i, j) - (np.signbit(a) != np.signbit(b))  # the zeros are one place
            near = (a == b) | (finite & (steps <= self.ulps))
        return np.asarray(~(near | (np.isnan(a) & np.isnan(b))))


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


def ulp_errors(x: np.ndarray, exact: np.ndarray) -> tuple[float, float, float]:
    """The median and the worst error in ULPs of each element, and the worst in ULPs of the largest magnitude."""
    value = precise(x).ravel()
    target = precise(exact).ravel()
    same = (value == target) | (np.isnan(value) & np.isnan(target))
    error = np.where(same, 0, np.where(np.isfinite(value - target), np.abs(value - target), np.inf))
    each = error / _spacing(np.where(np.isfinite(target), np.abs(target), 0), x.dtype)
    scaled = error.max(initial=0) / _spacing(largest(target), x.dtype)
    return float(np.median(each)) if each.size else 0.0, float(each.max(initial=0)), float(scaled)


def _spacing(magnitude: Any, dtype: DType) -> Any:
    if not is_inexact(dtype):
        return 1.0
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.maximum(magnitude, float(info.smallest_normal)))[1]
    return np.ldexp(float(info.eps), exponent - 1)
