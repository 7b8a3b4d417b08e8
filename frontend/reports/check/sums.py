"""How far the order of its sums may move a program's results.

A tolerance for all that follows a sum would hide a wrong last bit anywhere in a model. So there is none unless the
two sides hold a sum that is *reordered*: the other side has its terms too, but not its total. Then each sum whose
total differs is nudged by as much as another order could, and the results may differ by as much as that moves them.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.graph import Instruction
from ....ir.core.interpreter import run
from ....ir.core.regions import single_op
from ....ir.core.registry import apply
from ....ir.ops.lapack import ROUTINES
from ....ir.program.program import Program
from ....ir.types.convert import convert
from ....ir.types.dtypes import F64, KIND, working_type
from ....ir.types.tuples import leaves_of, nest
from ..accuracy.measure import absolute_errors, largest, precise, relative_tolerance
from ..accuracy.widening import is_inexact
from .running import CallArguments, results_of

_PRODUCTS = (ops.dot, ops.convolution)
_SOLVERS = frozenset({ops.fft, ops.triangular_solve, ops.cholesky, *ROUTINES.values()})
_RANDOM_NUDGES = 16  # a tie between two totals is broken the other way by one in four
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


def is_sum(x: Instruction) -> bool:
    """Whether the numerics leave the order of its terms free."""
    if x.op in (ops.reduce, ops.reduce_window):
        return single_op(x.regions[0]) in (ops.add, ops.multiply) and is_inexact(x.shape.dtype)
    return x.op in _SOLVERS or (x.op in _PRODUCTS and is_inexact(x.shape.dtype))


def allowances(sides: Sequence[Program], arguments: CallArguments) -> Iterator[list[np.ndarray]]:
    """How far each element of each result may differ, growing with each nudge; nothing if no sum is reordered."""
    first, second = (_Fingerprints(program, arguments) for program in sides)
    if not (first.has_reordered(second) or second.has_reordered(first)):
        return
    rng = np.random.default_rng(0)
    spreads = [np.zeros(x.shape) for x in first.results]
    for direction in (1, -1, *[None] * _RANDOM_NUDGES):
        for own, other in ((first, second), (second, first)):
            nudged = results_of(
                own.program, arguments, functools.partial(_nudged, own.differing(other), direction, rng)
            )
            moved = (absolute_errors(x, y) if KIND[x.dtype] != "o" else 0 for x, y in zip(nudged, own.results))
            spreads = list(map(np.maximum, spreads, moved))
        yield spreads


class _Fingerprints:
    """The fingerprints of all the arrays in one run, and of each sum's terms and total."""

    def __init__(self, program: Program, arguments: CallArguments) -> None:
        self.program = program
        self._seen = set(_fingerprints(arguments))
        self._sums: dict[tuple[frozenset[int], int], list[Instruction]] = defaultdict(list)
        self.results = results_of(program, arguments, self._watch)

    def _watch(self, x: Instruction, operands: Sequence[Any]) -> Any:
        value = run(x, operands)
        self._seen.update(_fingerprints(value))
        if is_sum(x):
            terms = frozenset(_fingerprints(tuple(operands[:1] if x.op.region_attrs else operands)))
            total = hash(tuple(bits.tobytes() for bits in _float_bits(value)))
            self._sums[terms, total].append(x)
        return value

    def has_reordered(self, other: _Fingerprints) -> bool:
        return any(terms <= other._seen for terms, _ in self._sums.keys() - other._sums.keys())

    def differing(self, other: _Fingerprints) -> set[Instruction]:
        return {x for key in self._sums.keys() - other._sums.keys() for x in self._sums[key]}


def _float_bits(value: Any) -> Iterator[np.ndarray]:
    """Of each array of floats, in f64 and with one pattern for all NaNs."""
    for array in leaves_of(value):
        if is_inexact(array.dtype):
            numbers = np.ravel(precise(array)).view(F64)
            yield np.where(np.isnan(numbers), np.nan, numbers).view(np.uint64)


def _fingerprints(value: Any) -> Iterator[int]:
    """A sum of scrambled bits, so that it does not depend on the elements' order."""
    for bits in _float_bits(value):
        for _ in range(2):
            bits = (bits ^ (bits >> np.uint64(32)) ^ _SCRAMBLE) * _SCRAMBLE
        yield int(bits.sum())


def _nudged(
    sums: set[Instruction], direction: int | None, rng: np.random.Generator, x: Instruction, operands: Sequence[Any]
) -> Any:
    if x not in sums:
        return run(x, operands)
    if x.op in _SOLVERS:
        totals = leaves_of(run(x, operands))
        is_finite = all(np.isfinite(precise(operand)).all() for operand in operands)
        magnitudes = [largest(precise(total)) if is_finite else np.inf for total in totals]
    else:
        totals = [_applied(x, list(map(precise, operands)))]
        magnitudes = [_magnitude(x, operands, totals[0])]

    def moved(total: np.ndarray, magnitude: Any, dtype: Any) -> np.ndarray:
        if not is_inexact(dtype):
            return total
        info = ml_dtypes.finfo(working_type(dtype))
        error = relative_tolerance(working_type(dtype)) * np.where(magnitude > info.max, np.inf, magnitude)
        if x.op in _PRODUCTS:  # with FMA or without it, each product underflows in its own way
            error = error + operands[0].size * float(info.smallest_subnormal)
        signs = direction or rng.choice([-1, 1], total.shape)
        start = np.where(np.isfinite(error), precise(total), 0)  # past an overflow, even a NaN might have been a number
        return convert(start + signs * error * (1 + 1j if KIND[dtype] == "c" else 1), dtype)

    return nest(x.shape, map(moved, totals, magnitudes, (leaf.dtype for leaf in x.shape.leaves())))


def _applied(x: Instruction, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The sum on operands of another type."""
    return apply(x.op, operands, {**x.attrs, "dtype": np.result_type(*operands)} if x.op in _PRODUCTS else x.attrs)


def _magnitude(x: Instruction, operands: Sequence[np.ndarray], total: np.ndarray) -> np.ndarray:
    """What the rounding errors are a share of. It is infinite where some order overflows, or a product underflows."""
    sizes = [np.abs(precise(operand)) for operand in operands]
    if x.op in _PRODUCTS or single_op(x.regions[0]) is ops.add:
        return _applied(x, [np.where(np.isfinite(size), size, 0) for size in sizes])
    info = ml_dtypes.finfo(working_type(x.shape.dtype))
    highest = _applied(x, [np.where(np.isfinite(size) & (size > 1), size, 1) for size in sizes])
    lowest = _applied(x, [np.where((size > 0) & (size < 1), size, 1) for size in sizes])
    in_range = (highest <= info.max) & (lowest >= info.smallest_normal)
    return np.where(in_range, np.where(np.isfinite(total), np.abs(total), 0), np.inf)
