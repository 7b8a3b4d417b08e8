"""The ways in which an op loses a real number, as one run of it shows them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core import regions
from ....ir.types.dtypes import NAME
from ..accuracy.measure import largest, precise
from .origins import too_large
from .tracked import ABSORPTION, CANCELLATION, OVERFLOW, UNDERFLOW, Evaluation, Symptom, Tracked, sample, sample_stride

SUMS = (ops.add, ops.subtract)
CANCELLED = 1 / 8  # a sum that is this share of its larger term has lost three bits
ABSORBED = 4  # a term of fewer ULPs of the other one keeps at most two bits
_LOST = 1 / 32  # of a value: four times what rounding to bf16 may take, and half of what rounding to f8 may


@dataclass(frozen=True)
class Magnitudes:
    """The finite, nonzero values that the shadow has for some results."""

    smallest: float = math.inf
    largest: float = 0.0
    count: int = 0
    subnormal: int = 0  # how many are under the smallest normal number of the type that was written

    @staticmethod
    def of(step: Evaluation) -> Magnitudes:
        sizes = np.abs(step.exact)
        low, high = float(sizes.min(initial=math.inf)), float(sizes.max(initial=0))
        info = ml_dtypes.finfo(step.ours.dtype)
        if not 0 < low <= high < float(info.max) / 2:
            is_mask = step.ours == info.min  # the lowest number stands in for minus infinity
            sizes = sizes[(sizes > 0) & (sizes < math.inf) & ~is_mask]
            low, high = float(sizes.min(initial=math.inf)), float(sizes.max(initial=0))
        tiny = float(info.smallest_normal)
        return Magnitudes(low, high, sizes.size, int(np.count_nonzero(sizes < tiny)) if low < tiny else 0)

    def __or__(self, other: Magnitudes) -> Magnitudes:
        ends = min(self.smallest, other.smallest), max(self.largest, other.largest)
        return Magnitudes(*ends, self.count + other.count, self.subnormal + other.subnormal)


def symptoms_of(
    step: Evaluation, magnitudes: Magnitudes, error: float, unrounded: Callable[[], np.ndarray]
) -> Iterator[Symptom]:
    """`error` is the result's, and `unrounded` runs the op in f64 on our operands."""
    x = step.instruction
    if magnitudes.largest > float(ml_dtypes.finfo(step.ours.dtype).max):
        yield from _overflow(step, unrounded())
    if magnitudes.subnormal:
        yield from _underflow(step, unrounded())
    if x.op in SUMS:
        yield from _cancellation(step, error)
        yield from _absorption(step)
    elif x.op is ops.scatter and regions.single_op(x.regions[0]) in SUMS:
        yield from _absorption_inside(step, unrounded())
    elif x.accumulates and all(regions.single_op(region) is ops.add for region in x.regions):
        yield from _cancellation_inside(step, error)


def _overflow(step: Evaluation, unrounded: np.ndarray) -> Iterator[Symptom]:
    sizes = np.abs(unrounded)
    past = (sizes > float(ml_dtypes.finfo(step.ours.dtype).max)) & (sizes < math.inf)
    past &= ~(np.abs(precise(step.ours) - unrounded) <= _LOST * sizes)
    if past.any():
        at = int(np.where(past, sizes, 0).argmax())
        yield step.symptom(OVERFLOW, at, float(past.mean()), too_large(unrounded.flat[at], step.ours.dtype))


def _underflow(step: Evaluation, unrounded: np.ndarray) -> Iterator[Symptom]:
    tiny = float(ml_dtypes.finfo(step.ours.dtype).smallest_normal)
    sizes = np.abs(unrounded)
    lost = np.abs(precise(step.ours) - unrounded)
    under = (sizes < tiny) & (lost > _LOST * sizes)
    if under.any():
        at = int(np.where(under, lost, 0).argmax())
        detail = f"{unrounded.flat[at]:.3g} is under {tiny:.3g}, the smallest normal {NAME[step.ours.dtype]}"
        yield step.symptom(UNDERFLOW, at, float(under.mean()), detail)


def _cancellation(step: Evaluation, error: float) -> Iterator[Symptom]:
    """The subtraction itself is exact. It lays bare what its operands have lost."""
    if not error:
        return
    exact = sample(step.exact)
    terms = [sample(y.exact) for y in step.operands]
    larger = np.maximum(*map(np.abs, terms))
    errors = np.abs(sample(step.ours) - exact)
    cancelled = (np.abs(exact) < CANCELLED * larger) & (errors > 0) & (errors < math.inf)
    if cancelled.any():
        at = int(np.where(cancelled, errors, 0).argmax())
        digits = tuple(_right_bits(y, term, cancelled) for y, term in zip(step.operands, terms))
        detail = f"terms of {larger[at]:.3g} leave {exact[at]:.3g}, so their errors count for far more"
        yield step.symptom(CANCELLATION, _position(step, at), float(cancelled.mean()), detail, digits=digits)


def _right_bits(operand: Tracked, exact: np.ndarray, among: np.ndarray) -> int | None:
    """As many as a rounding leaves that makes these errors. A greater loss has an earlier cause, and is left out."""
    errors = np.abs(sample(operand.ours) - exact)[among]
    if not errors.any():
        return None
    share = errors.sum() / max(np.abs(exact[among]).sum(), errors.sum())
    measured = round(-math.log2(share) - 2.5)  # rounding to n bits is off by 2 ** -(n + 2.5) on average
    return max(measured, ml_dtypes.finfo(operand.coarsest).nmant - 1, 1)


def _absorption(step: Evaluation) -> Iterator[Symptom]:
    first, second = (sample(y.ours) for y in step.operands)
    unrounded = first + second if step.instruction.op is ops.add else first - second
    smaller = np.minimum(np.abs(first), np.abs(second))
    larger = np.maximum(np.abs(first), np.abs(second))
    lost = np.abs(sample(step.ours) - unrounded)
    absorbed = (smaller < ABSORBED * float(ml_dtypes.finfo(step.ours.dtype).eps) * larger) & (lost > smaller / 8)
    absorbed &= lost < math.inf
    if absorbed.any():
        at = int(np.where(absorbed, lost, 0).argmax())
        detail = f"{smaller[at]:.3g} is too small to count beside {larger[at]:.3g} in {NAME[step.ours.dtype]}"
        yield step.symptom(ABSORPTION, _position(step, at), float(absorbed.mean()), detail)


def _absorption_inside(step: Evaluation, unrounded: np.ndarray) -> Iterator[Symptom]:
    """A scatter rounds after each update, so its totals can stall."""
    lost = np.abs(precise(step.ours) - unrounded)
    stalled = (lost > float(ml_dtypes.finfo(step.ours.dtype).eps) * np.abs(unrounded)) & (lost < math.inf)
    if stalled.any():
        detail = f"each update is rounded to {NAME[step.ours.dtype]}, and is too small to count beside the total"
        yield step.symptom(ABSORPTION, int(np.where(stalled, lost, 0).argmax()), float(stalled.mean()), detail)


def _cancellation_inside(step: Evaluation, error: float) -> Iterator[Symptom]:
    """A sum of many terms has cancelled if its error is far greater than any of theirs."""
    one_rounding = float(ml_dtypes.finfo(step.ours.dtype).eps) / 2
    if not max(one_rounding, *(y.error for y in step.operands)) < CANCELLED * error < math.inf:
        return
    exact = sample(step.exact)
    factors = step.operands[:1] if step.instruction.regions else step.operands
    if largest(exact) < math.prod(largest(sample(y.exact)) for y in factors):
        at = int(np.nan_to_num(np.abs(sample(step.ours) - exact)).argmax())
        detail = "the sum is smaller than its terms, so their errors count for far more"
        yield step.symptom(CANCELLATION, _position(step, at), 1.0, detail)


def _position(step: Evaluation, in_sample: int) -> int:
    return in_sample * sample_stride(step.ours.size)
