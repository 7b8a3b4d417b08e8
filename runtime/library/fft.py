"""FFTs as sweeps over an array. A sweep takes a tile of transforms into the cache, works on it, and puts it back.

Each axis is one sweep, with a transform in each lane. A last axis that is long, or has too few rows to fill the
lanes, is two: seen as a matrix of n = a * b, it has its columns transformed, twisted and written out as rows, and
then the columns of that. Any length works, but `passes.lower.fft` has rewritten those that would be slow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.core.graph import Instruction
from ...ir.ops.linalg import prime_factors
from ...ir.plan.steps import Step
from ...ir.types.dtypes import F64, DType, real_type
from ...ir.types.layout import ceil_div, row_major
from ...ir.types.shape import Shape, physical_order
from ...ir.values.memory import aligned_size
from ..codegen.fusions import copy_into
from ..codegen.launcher import Launcher, Pointers
from ..llvm.unit import Unit
from ..loops.affine import Element
from ..loops.kernels import KernelBuilder, Local, Subscript, argument, constant_table
from ..loops.nodes import Task
from . import fft_kernels as kernels

_LONGEST_ROW = 4096  # whose tile stays in a second-level cache
# So few rows leave most lanes idle, which matters once they are this long.
_FEW_ROWS = 3
_LONG_ROW = 64
_PARALLEL_FROM = 1 << 17  # of `_FftPass.work`: some ten microseconds
_MOST_SKEW = 4  # how much shorter than it could be a matrix's short side may be, to fill more lanes


class _FftPass(NamedTuple):
    """Transforms of `length`, in an array that is [outer, length, inner]. With no `inner`, lanes lie along `outer`."""

    kind: str
    outer: int
    length: int
    inner: int = 0
    twists: bool = False  # it is the first of two, and writes [outer, inner, length]

    @property
    def work(self) -> int:
        return self.outer * max(self.inner, 1) * self.length * (sum(prime_factors(self.length)) + 8)


def applies(x: Instruction) -> bool:
    return bool(x.shape.size and x.operands[0].shape.size)


def scratch_bytes(x: Instruction) -> int:
    return sum(_spare_bytes(x))


def _in_rows(shape: Shape) -> Shape:
    return shape.with_layout(row_major(shape.rank))


def _spare_bytes(x: Instruction) -> tuple[int, int]:
    """For the operand, if it is to be reordered or overwritten; and for the result, if it is to be reordered."""
    operand = x.operands[0].shape
    overwrites = x.attrs["fft_type"] == "IRFFT" and len(x.attrs["fft_length"]) > 1
    source, target = (aligned_size(shape.nbytes) for shape in (operand, x.shape))
    return source * (overwrites or not _lies_in_rows(operand)), target * (not _lies_in_rows(x.shape))


def _lies_in_rows(shape: Shape) -> bool:
    return physical_order(shape) == physical_order(_in_rows(shape))


def emit(launcher: Launcher, step: Step, operands: Pointers, results: Pointers) -> None:
    x = step.instruction
    operand = x.operands[0].shape
    dtype = real_type(x.shape.dtype)
    for_operand, for_result = _spare_bytes(x)
    spare = launcher.shared_scratch(for_operand + for_result)
    source = operands[0]
    if not _lies_in_rows(operand):
        copy_into(launcher, operand, source, _in_rows(operand), spare)
        source = spare
    result = spare.offset(for_operand) if for_result else results[0]
    for sweep in _sweeps(x, launcher.unit.vector_bytes // dtype.itemsize):
        target = spare if x.attrs["fft_type"] == "IRFFT" and sweep.inner else result
        task = launcher.once((sweep, dtype), lambda sweep=sweep: _define_sweep(launcher, sweep, dtype))
        parallel = sweep.work >= _PARALLEL_FROM
        launcher.launch(task.name, [source, target], task.tiles, parallel, task.scratch_bytes, sweep.work)
        source = target
    if for_result:
        copy_into(launcher, _in_rows(x.shape), result, x.shape, results[0])


def _sweeps(x: Instruction, lanes: int) -> list[_FftPass]:
    """Each but the first can work in place, or is the last of an IRFFT."""
    kind = x.attrs["fft_type"]
    lengths = x.attrs["fft_length"]
    dims = (x.operands[0] if kind == "IRFFT" else x).shape.dims
    columns = [
        _FftPass(kind.replace("R", ""), math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :]))
        for axis in range(len(dims) - len(lengths), len(dims) - 1)
        if dims[axis] > 1
    ]
    rows = _FftPass(kind, math.prod(dims[:-1]), lengths[-1])
    if kind == "IRFFT":
        return [*columns, rows]
    is_unwieldy = rows.length > _LONGEST_ROW or (rows.outer <= _FEW_ROWS and rows.length >= _LONG_ROW)
    if kind == "RFFT" or not is_unwieldy or (short := _short_side(rows.length, lanes)) == 1:
        return [rows, *columns]
    long = rows.length // short
    return [_FftPass(kind, rows.outer, short, long, twists=True), _FftPass(kind, rows.outer, long, short), *columns]


def _short_side(length: int, lanes: int) -> int:
    """Of the matrix that is nearly square, and leaves the fewest lanes idle."""
    sides = [side for side in range(math.isqrt(length), 0, -1) if length % side == 0]

    def vectors(side: int) -> int:
        return ceil_div(side, lanes) * (length // side) + ceil_div(length // side, lanes) * side

    return min((side for side in sides if side * _MOST_SKEW >= sides[0]), key=vectors)


def _radices(length: int) -> list[int]:
    """The first pass needs no twiddles, so the dearest radix goes there."""
    primes = prime_factors(length)
    fours, twos = divmod(primes.count(2), 2)
    return [*(prime for prime in reversed(primes) if prime > 2), *[2] * twos, *[4] * fours]


def _digits_reversed(length: int) -> np.ndarray:
    """The row in which the passes expect each element. For the radices 2 and 4, that is 0, 2, 4, 6, 1, 3, 5, 7."""
    return np.arange(length).reshape(_radices(length)[::-1]).T.ravel()


def _roots(exponents: Any, count: int) -> np.ndarray:
    """exp(-2 pi i exponents / count), from an angle of at most an eighth of a turn, so right to the last bit or so."""
    quarters, rest = np.divmod(8 * np.asarray(exponents) + count, 2 * count)
    return np.exp(-0.25j * np.pi * ((rest - count) / count)) * np.array([1, -1j, -1, 1j])[quarters % 4]


def _define_sweep(launcher: Launcher, sweep: _FftPass, dtype: DType) -> Task:
    return launcher.define(_SweepBuilder(launcher.unit, sweep, dtype).task(sweep.kind.lower()))


class _SweepBuilder(KernelBuilder):
    """A task over a sweep's tiles. Its arguments are the source and the target, which it sees as floats."""

    def __init__(self, unit: Unit, sweep: _FftPass, dtype: DType) -> None:
        super().__init__(unit.machine)
        self.unit = unit
        self.sweep = sweep
        self.dtype = dtype
        self.source = argument("source", 0, dtype)
        self.target = argument("target", 1, dtype)
        self.tile = self.scratch(dtype, 0)
        lanes = unit.vector_bytes // dtype.itemsize
        transforms = sweep.inner or sweep.outer  # that lie side by side
        counts = {0: sweep.outer if sweep.inner else 1, 1: ceil_div(transforms, lanes)}
        with self.tiles(counts) as numbers, self.side_by_side(lanes):
            self.first = numbers[1] * lanes
            self.used = self.least(transforms - self.first, lanes)
            if sweep.inner:
                self._columns(numbers[0])
            else:
                {"RFFT": self._of_reals, "IRFFT": self._to_reals}.get(sweep.kind, self._rows)(sweep.length)

    # What a tile goes through.

    def _rows(self, length: int) -> None:
        swaps = self.sweep.kind == "IFFT"
        self._move_rows("in", self.source, self._places(_digits_reversed(length), swaps))
        self._transform(length)
        self._move_rows("out", self.target, self._places(np.arange(length), swaps), 1 / length if swaps else 1)

    def _columns(self, outer: Subscript) -> None:
        kind, _, length, inner, twists = self.sweep
        swaps = kind == "IFFT"
        start = outer * (2 * length * inner)
        self._move_columns("in", self.source.after(start), self._places(_digits_reversed(length), swaps))
        self._transform(length)
        if twists:
            self._twist()
        move = self._move_rows if twists else self._move_columns
        move("out", self.target.after(start), self._places(np.arange(length), swaps), 1 / length if swaps else 1)

    def _of_reals(self, length: int) -> None:
        half = length // 2
        spectrum = self._places(np.arange(half + 1))
        if length % 2:
            self.clear(self.tile, length * 2 * self.lanes)
            self._move_rows("in", self.source, self._places(_digits_reversed(length))[::2])
            self._transform(length)
            self._move_rows("out", self.target, spectrum)
            return
        self._move_rows("in", self.source, self._places(_digits_reversed(half)))
        self._transform(half)
        self.copy(self.tile, self._row(half), 2 * self.lanes)
        self._untangle(half, spectrum, -1j * _roots(np.arange(half // 2 + 1), length))
        self._move_rows("out", self.target, spectrum, 0.5)

    def _to_reals(self, length: int) -> None:
        """A transform that is read backwards is the inverse one. What must be real in the spectrum is taken to be."""
        half = length // 2
        if length % 2:  # the real part of the transform of half of the spectrum, doubled
            self.clear(self.tile, length * 2 * self.lanes)
            self._move_rows("in", self.source, self._places(_digits_reversed(length)[: half + 1]))
            self.put(self._row(0), self.load(self._row(0)) * 0.5)
            self.put(self._row(0, part=1), 0)
            self._transform(length)
            self._move_rows("out", self.target, self._places(-np.arange(length) % length)[::2], 2 / length)
            return
        spectrum = self._places(np.append(_digits_reversed(half), half))
        self._move_rows("in", self.source, spectrum)
        for row in (0, half):
            self.put(self._row(row, part=1), 0)
        self._untangle(half, spectrum, 1j * _roots(-np.arange(half // 2 + 1), length))
        self._transform(half)
        self._move_rows("out", self.target, self._places(-np.arange(half) % half), 1 / length)

    # Calls of the kernels.

    def _call(self, kernel: Callable[..., None], variant: Sequence[Any], *given: Element | Local | Subscript) -> None:
        self.call(self.unit.link(kernel, self.dtype, *variant), self.tile, *given)

    def _move_rows(self, direction: str, array: Element, places: np.ndarray, scale: float = 1) -> None:
        floats = len(places)
        count = min(self.lanes, 1 << (floats.bit_length() - 1))
        rows = array.after(self.first * floats), self.used, floats
        self._call(kernels.move_rows, [direction, count], *rows, _table(places), self.number(self.dtype, scale))

    def _move_columns(self, direction: str, array: Element, places: np.ndarray, scale: float = 1) -> None:
        columns = array.after(self.first * 2), self.sweep.inner * 2, self.used, len(places) // 2
        self._call(kernels.move_columns, [direction], *columns, _table(places), self.number(self.dtype, scale))

    def _transform(self, length: int) -> None:
        self._reserve(length + 1)
        span = 1
        for radix in _radices(length):
            twiddles = self._numbers(_roots(np.outer(np.arange(span), np.arange(1, radix)), span * radix))
            if radix in kernels.WRITTEN_OUT:
                self._call(kernels.small_pass, [radix], length // (span * radix), span, twiddles)
            else:
                self._reserve(length + radix)
                roots = self._numbers(_roots(np.arange(radix), radix))
                groups = length // (span * radix)
                self._call(kernels.prime_pass, [], groups, span, twiddles, radix, roots, self._row(length))
            span *= radix

    def _untangle(self, half: int, places: np.ndarray, twiddles: np.ndarray) -> None:
        self._call(kernels.untangle, [], half, _table(places), self._numbers(twiddles))

    def _twist(self) -> None:
        length = self.sweep.length
        whole = length * self.sweep.inner
        shift = whole.bit_length() // 2
        by_lane = _roots(np.outer(np.arange(length), np.arange(self.lanes)), whole)
        tile = _table(np.stack([np.real(by_lane), np.imag(by_lane)], axis=1).astype(self.dtype))
        coarse = self._numbers(_roots(np.arange(0, whole, 1 << shift), whole), F64)
        fine = self._numbers(_roots(np.arange(1 << shift), whole), F64)
        self._call(kernels.twist, [], length, self.first, tile, coarse, fine, shift)

    # Memory.

    def _row(self, number: int, part: int = 0) -> Element:
        return self.tile.after((2 * number + part) * self.lanes + self.lane)

    def _reserve(self, rows: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, aligned_size(rows * 2 * self.unit.vector_bytes))

    def _places(self, rows: np.ndarray, swaps: bool = False) -> np.ndarray:
        """For the two floats of each complex number, given its row."""
        return ((2 * rows[:, None] + ([1, 0] if swaps else [0, 1])) * self.lanes).astype(np.uint32).ravel()

    def _numbers(self, numbers: np.ndarray, dtype: DType | None = None) -> Element:
        parts = np.stack([np.real(numbers), np.imag(numbers)], axis=-1)
        return _table(parts.astype(self.dtype if dtype is None else dtype))


def _table(values: np.ndarray) -> Element:
    return constant_table("table", values)
