"""What the side-by-side run knows of an array, and what it notes about an op."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....ir.core.graph import Instruction
from ....ir.types.dtypes import F64, DType
from ..accuracy.measure import largest, precise

OVERFLOW = "overflow"
UNDERFLOW = "underflow"
NAN = "nan"
CANCELLATION = "cancellation"
ABSORPTION = "absorption"
ROUNDING = "rounding"
_SAMPLE = 4096  # elements of an array whose digits are looked at. All are checked for range.


@dataclass(frozen=True, eq=False)
class Symptom:
    """Something that happened to an op's elements. It may well be harmless."""

    kind: str
    instruction: Instruction
    within: tuple[str, ...]  # the loops and branches around it, outermost first
    index: tuple[int, ...]  # of one element that shows it
    operands: tuple[Any, ...]  # at that element; or their largest magnitudes, if the op is not elementwise
    value: Any
    exact: Any  # the shadow's
    share: float  # of the elements that it happened to
    detail: str
    is_inherent: bool = False  # it happens in f64 too
    is_written: bool = False  # a NaN that the program spells out, which may only mark the elements that have no value
    is_pole: bool = False  # an infinity that is the exact answer, as of 1 / 0
    infinities: frozenset[Symptom] = frozenset()  # for a NaN: the origins of those that it was made of
    digits: tuple[int | None, ...] = ()  # for a cancellation: each operand's right mantissa bits, or None for all


Origins = frozenset[Symptom]


@dataclass(frozen=True)
class Tracked:
    ours: np.ndarray
    exact: np.ndarray  # the shadow's, in f64; or the very array `ours`, if nothing has been rounded yet
    is_finite: bool = True
    nans: Origins = frozenset()  # where the NaNs in `ours` arose. A constant that was only moved has no origin.
    infinities: Origins = frozenset()  # likewise. One that was written or passed in has no origin.
    error: float = 0.0  # as `relative_error` gives it, roughly
    coarsest: DType = F64  # of the types that were rounded to on the way
    tested: Origins = frozenset()  # of the NaNs and infinities that a comparison read on the way, and so had a say

    @property
    def has_computed_nan(self) -> bool:
        return any(not origin.is_written for origin in self.nans)


@dataclass(frozen=True)
class Evaluation:
    """One run of an op that gives an array; or one array of an op that gives several."""

    instruction: Instruction
    within: tuple[str, ...]
    operands: list[Tracked]
    ours: np.ndarray
    exact: np.ndarray

    def symptom(self, kind: str, position: int, share: float, detail: str, **fields: Any) -> Symptom:
        """`position` counts the result's elements in row-major order."""
        index = tuple(map(int, np.unravel_index(position, self.ours.shape)))
        operands = tuple(self._operand_at(x.ours, index) for x in self.operands)
        values = number(self.ours[index]), number(self.exact[index])
        return Symptom(kind, self.instruction, self.within, index, operands, *values, share, detail, **fields)

    def _operand_at(self, x: np.ndarray, index: tuple[int, ...]) -> Any:
        if not x.ndim or self.instruction.op.elementwise:
            return number(x[index if x.ndim else ()])
        return largest(precise(x))


def number(element: Any) -> Any:
    return precise(np.asarray(element)).item()


def sample_stride(size: int) -> int:
    """It has no factor in common with any axis, so that the sample visits every row and column alike."""
    stride = max(size // _SAMPLE, 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def sample(x: np.ndarray) -> np.ndarray:
    """Evenly spread elements, in f64."""
    stride = sample_stride(x.size or 1)
    return precise(x.reshape(-1)[::stride] if x.flags.c_contiguous else x.flat[::stride])
