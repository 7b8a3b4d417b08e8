"""Where each NaN and infinity of an array arose. One that `select` drops, or that ends as a number, is forgotten."""

from __future__ import annotations

import re
from collections.abc import Callable

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core import regions
from ....ir.core.graph import Instruction
from ....ir.core.traits import Trait
from ....ir.types.dtypes import NAME
from ..accuracy.measure import has_nan
from .tracked import NAN, OVERFLOW, Evaluation, Origins, Symptom, Tracked, number

LOGARITHMS = (ops.log, ops.log2, ops.log_plus_one)
_WHERE = re.compile(r"jit\(_where\)+/select_n$")  # JAX's name for the op of `jnp.where`
_HAVE_POLES = (*LOGARITHMS, ops.divide, ops.rsqrt, ops.power, ops.atanh, ops.tan)


def origins_in(step: Evaluation, unrounded: Callable[[], np.ndarray]) -> tuple[Origins, Origins]:
    """Those of the result's NaNs, and those of its infinities. `unrounded` runs the op in f64 on our operands."""
    x = step.instruction
    if x.has(Trait.MOVES) or x.op is ops.dynamic_update_slice:
        nans = frozenset().union(*(y.nans for y in step.operands))
        infinities = frozenset().union(*(y.infinities for y in step.operands))
        none = frozenset[Symptom]()
        return nans if np.isnan(step.ours).any() else none, infinities if np.isinf(step.ours).any() else none
    is_nan = np.isnan(step.ours)
    is_infinite = np.isinf(step.ours)
    nans, unexplained = _inherited(step, is_nan, lambda y: np.isnan(y.ours) & y.has_computed_nan, lambda y: y.nans)
    written, new_nans = _inherited(step, unexplained, lambda y: np.isnan(y.ours), lambda y: y.nans)
    if (from_written := unexplained & ~new_nans).any():
        nans |= _use_of_written_nan(step, np.asarray(from_written), written)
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


def _use_of_written_nan(step: Evaluation, among: np.ndarray, earlier: Origins) -> Origins:
    """The origins of NaNs that come from a constant. They stay a mere marking for as long as each keeps its place."""
    x = step.instruction
    at = int(among.argmax())

    def here(detail: str, is_written: bool) -> Origins:
        flags = {"is_inherent": bool(np.isnan(step.exact.flat[at])), "is_written": is_written}
        return frozenset([step.symptom(NAN, at, float(among.mean()), detail, **flags)])

    if x.op is ops.select and any(map(_is_nan_constant, x.operands)):
        if tested := frozenset(origin for origin in step.operands[0].tested if origin.kind == NAN):
            return tested  # as where a median gives NaN if any element is one
        if _WHERE.search(x.location.op_name):
            return here("it picks a NaN that is written in the program", is_written=True)
        # Any other select is likely a part of a function such as `take`, which fails in this way.
        return here("it gives NaN for a failure, such as an index out of bounds or a singular matrix", is_written=False)
    if x.op in (ops.select, ops.convert) or (x.op is ops.scatter and regions.overwrites(x.regions[0])):
        return earlier
    detail = "it is given a NaN that is written in the program"
    return (earlier or here(detail, is_written=True)) if x.op.elementwise else earlier | here(detail, is_written=False)


def _is_nan_constant(x: Instruction) -> bool:
    while x.op in (ops.broadcast, ops.convert):
        x = x.operands[0]
    value = regions.scalar_constant(x)
    return value is not None and has_nan(value)


def is_lost(result: Tracked) -> bool:
    """Whether a result holds a NaN or an infinity that the program does not mean.

    It means those that it writes, such as the filling of a buffer, and log(0), which makes masks. But a result that
    has no number left is lost, unless it is a plain constant.
    """
    if result.is_finite:
        return False
    is_mask = all(origin.instruction.op in LOGARITHMS and origin.is_inherent for origin in result.infinities)
    if result.has_computed_nan or not is_mask:
        return True
    was_tested = any(origin.kind == NAN for origin in result.tested)
    return bool(result.nans or result.infinities or was_tested) and not np.isfinite(result.ours).any()


def _nan(step: Evaluation, new: np.ndarray, unrounded: np.ndarray) -> Symptom:
    at = int(new.argmax())
    if np.isfinite(unrounded.flat[at]):  # the type has no infinity, or infinities met inside a sum
        return _overflow(step, new, unrounded)
    infinities, unexplained = _inherited_infinities(step, new)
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
