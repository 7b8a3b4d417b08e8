"""Where each NaN and infinity of an array arose. One that `select` drops, or that ends as a number, is forgotten."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.traits import Trait
from ....ir.types.dtypes import NAME
from .tracked import NAN, OVERFLOW, Evaluation, Symptom, Tracked, number

Origins = frozenset[Symptom]
LOGARITHMS = (ops.log, ops.log2, ops.log_plus_one)
_HAVE_POLES = (*LOGARITHMS, ops.divide, ops.rsqrt, ops.power, ops.atanh, ops.tan)


def origins_in(step: Evaluation, unrounded: Callable[[], np.ndarray]) -> tuple[Origins, Origins]:
    """Those of the result's NaNs, and those of its infinities. `unrounded` runs the op in f64 on our operands."""
    x = step.instruction
    if x.has(Trait.MOVES) or x.op is ops.dynamic_update_slice:  # a NaN that was written has its origin where it is used
        nans = frozenset().union(*(y.nans for y in step.operands))
        infinities = frozenset().union(*(y.infinities for y in step.operands))
        none = frozenset[Symptom]()
        return nans if np.isnan(step.ours).any() else none, infinities if np.isinf(step.ours).any() else none
    is_nan = np.isnan(step.ours)
    is_infinite = np.isinf(step.ours)
    nans, new_nans = _inherited(step, is_nan, lambda y: np.isnan(y.ours) & bool(y.nans), lambda y: y.nans)
    infinities, new_infinities = _inherited_infinities(step, is_infinite)
    if new_nans.any():
        nans |= {_nan(step, new_nans, unrounded())}
    if new_infinities.any():
        infinities |= {_infinity(step, new_infinities, unrounded())}
    return nans, infinities


def _inherited_infinities(step: Evaluation, among: np.ndarray) -> tuple[Origins, np.ndarray]:
    return _inherited(step, among, lambda y: np.isinf(y.ours), lambda y: y.infinities)


def _inherited(
    step: Evaluation, among: np.ndarray, marks: Callable[[Tracked], np.ndarray], origins: Callable[[Tracked], Origins]
) -> tuple[Origins, np.ndarray]:
    """The origins in operands that account for these elements, and the elements that no operand accounts for."""
    found = frozenset[Symptom]()
    left = among
    for slot, operand in enumerate(step.operands):
        if operand.is_finite:
            continue
        reaching = marks(operand) if step.instruction.op.elementwise else marks(operand).any()
        if step.instruction.op is ops.select:
            reaching = reaching & (step.operands[0].ours == (slot == 1))
        if (among & reaching).any():
            found |= origins(operand)
            left = left & ~reaching
    return found, np.asarray(left)


def _nan(step: Evaluation, new: np.ndarray, unrounded: np.ndarray) -> Symptom:
    at = int(new.argmax())
    if np.isfinite(unrounded.flat[at]):  # the type has no infinity, or infinities met inside a sum
        return _overflow(step, new, unrounded)
    infinities, unexplained = _inherited_infinities(step, new)
    if any(not y.is_finite and not y.nans and np.isnan(y.ours).any() for y in step.operands):
        detail = "it is given a NaN that is written in the program, as for an index out of bounds"
    else:
        detail = "it is not defined for these operands" if unexplained.flat[at] else "it makes NaN of an infinity"
    is_inherent = bool(np.isnan(step.exact.flat[at]))
    return step.symptom(NAN, at, float(new.mean()), detail, is_inherent=is_inherent, infinities=infinities)


def _infinity(step: Evaluation, new: np.ndarray, unrounded: np.ndarray) -> Symptom:
    at = int(new.argmax())
    op = step.instruction.op
    if np.isinf(unrounded.flat[at]) and (op in _HAVE_POLES or op.name.endswith("gamma_ffi")):
        is_inherent = not np.isfinite(step.exact.flat[at])
        detail = "it is infinite for these operands"
        return step.symptom(OVERFLOW, at, float(new.mean()), detail, is_inherent=is_inherent, is_pole=True)
    return _overflow(step, new, unrounded)


def _overflow(step: Evaluation, new: np.ndarray, unrounded: np.ndarray) -> Symptom:
    at = int(np.where(new, np.nan_to_num(np.abs(unrounded)), -1).argmax())
    is_inherent = not np.isfinite(step.exact.flat[at])
    detail = too_large(number(unrounded.flat[at]), step.ours.dtype)
    return step.symptom(OVERFLOW, at, float(new.mean()), detail, is_inherent=is_inherent)


def too_large(value: complex, dtype: np.dtype) -> str:
    if not np.isfinite(value):
        return "the value is too large even for f64"
    limit = float(ml_dtypes.finfo(dtype).max)
    what = f"{value:.3g}" if abs(value) > limit else "a value inside the op"
    return f"{what} is past {limit:.5g}, the largest {NAME[dtype]}"
