"""Two programs that should give the same results, and where they do not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.core.graph import Instruction, walk
from ....ir.core.interpreter import OverBudget, run, work_limit
from ....ir.program.program import Program
from ....ir.support.errors import Error
from ....ir.types.convert import convert
from ....ir.types.dtypes import KIND
from ..accuracy.measure import Tolerance, absolute_errors, has_nan
from . import sums
from .running import CallArguments, expected_work, results_of, work_of_op

_PATIENCE = 10  # times the work that is expected, after which a run counts as endless
_READERS_OF_NAN_BITS = (ops.bitcast_convert, ops.compare, ops.sort, ops.partial_sort, ops.topk)


@dataclass(frozen=True)
class Mismatch:
    """The first element that differs; or, with no values, why the second program gave no results."""

    result: int = 0
    index: tuple[int, ...] = ()
    expected: Any = None
    actual: Any = None
    failure: str = ""


class Inconclusive(Exception):
    """The module as written does not finish on these arguments, or refuses them."""


class Sides:
    def __init__(self, written: Program, other: Program, ulps: int | None) -> None:
        self.written = written
        self.other = other
        self.tolerance = Tolerance(ulps or 0)
        self.work = expected_work(written.entry) + expected_work(other.entry)
        self._everything = walk([*written.entry, *other.entry])

    def mismatch(self, arguments: CallArguments, is_patient: bool = False) -> Mismatch | None:
        """Made-up arguments can keep a loop running for ever, so only a patient run of `written` has no limit."""
        work = self.work

        def counted(x: Instruction, operands: Sequence[Any]) -> Any:
            nonlocal work
            work += work_of_op(x)
            return run(x, operands)

        if is_patient:
            expected = results_of(self.written, arguments, counted)
        else:
            try:
                with work_limit(_PATIENCE * work):
                    expected = results_of(self.written, arguments, counted)
            except Exception as error:  # a user's kernel may refuse a NaN in any way
                raise Inconclusive from error
        try:
            with work_limit(_PATIENCE * work):
                actual = results_of(self.other, arguments)
        except OverBudget:
            return Mismatch(failure="it does not finish")
        except Error as error:
            return Mismatch(failure=f"it fails: {error.cause}")
        if [x.shape for x in actual] != [x.shape for x in expected]:
            return Mismatch(failure="its results have other sizes")
        wrong = list(map(self.tolerance.exceeded, actual, expected))
        if _any(wrong):
            with contextlib.suppress(OverBudget), work_limit(_PATIENCE**2 * work):
                self._excuse(wrong, arguments, expected, actual)
        for at, mask in enumerate(wrong):
            if mask.any():
                index = tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
                return Mismatch(at, index, expected[at][index], actual[at][index])
        return None

    def _excuse(
        self, wrong: list[np.ndarray], arguments: CallArguments, expected: list[np.ndarray], actual: list[np.ndarray]
    ) -> None:
        """Clears the elements that differ only by what the numerics leave free."""
        if self._reads_nan_bits:
            plain = (results_of(side, arguments, _with_plain_nans) for side in (self.other, self.written))
            wrong[:] = map(np.logical_and, wrong, map(self.tolerance.exceeded, *plain))
        if not _any(wrong) or not any(map(sums.is_sum, self._everything)):
            return
        for spreads in sums.allowances([self.written, self.other], arguments):
            for at, spread in enumerate(spreads):
                if wrong[at].any() and spread.any():
                    is_near = (spread > 0) & (absolute_errors(actual[at], expected[at]) <= spread)
                    wrong[at] = wrong[at] & ~is_near
            if not _any(wrong):
                return

    @functools.cached_property
    def _reads_nan_bits(self) -> bool:
        return any(x.op in _READERS_OF_NAN_BITS and x.attrs.get("total_order", True) for x in self._everything)


def _any(masks: Sequence[np.ndarray]) -> bool:
    return any(mask.any() for mask in masks)


def _with_plain_nans(x: Instruction, operands: Sequence[Any]) -> Any:
    """A NaN's sign and payload are not promised, and these ops would turn them into numbers or an order."""
    if x.op in _READERS_OF_NAN_BITS:
        operands = [
            np.where(np.isnan(y), convert(np.nan, y.dtype), y) if KIND[y.dtype] == "f" and has_nan(y) else y
            for y in operands
        ]
    return run(x, operands)
