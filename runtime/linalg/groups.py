"""A group of matrices, one in each lane, as an algorithm sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...ir.types.dtypes import S32, DType, real_type
from ...ir.values.memory import aligned_size
from ..llvm.conversions import register_type
from ..llvm.primitives import copy
from ..llvm.writer import Value
from . import packing
from .matrices import Loops, Matrix
from .problems import Extent, LapackProblem

# A difference of fewer roundings than this, times the root of the size, may be zero in another order of the sums.
_NOISE = 16


class MatrixGroup:
    """Algorithms handle only the usual case, and say which matrices they are unsure of. LAPACK does those again.

    `pointers` are those of the first member's parts, and `count` says how many lanes have members of their own.
    """

    def __init__(
        self, problem: LapackProblem, loops: Loops, lanes: int, pointers: Sequence[Value], count: Value, scratch: Value
    ) -> None:
        self.problem = problem
        self.loops = loops
        self.lanes = lanes
        self.limits = np.finfo(problem.dtype)
        self.noise = _NOISE * math.sqrt(min(problem.sizes)) * float(self.limits.eps)  # relative to the terms of a sum
        self.scratch_bytes = 0
        self._pointers = pointers
        self._count = count
        self._scratch = scratch
        self._results: dict[int, Matrix] = {}
        self._sure: Matrix | None = None

    def spare(self, part: Extent) -> Matrix:
        pointer = self._scratch.offset(self.scratch_bytes)
        self.scratch_bytes += aligned_size(part.nbytes * self.lanes)
        return self._matrix(part, pointer)

    def operand(self, number: int) -> Matrix:
        """Only to be read."""
        if self.lanes == 1:
            return Matrix(self.loops, self.problem.operands[number], self._pointers[number])
        return self.spare_copy(number)

    def spare_copy(self, operand: int) -> Matrix:
        matrix = self.spare(self.problem.operands[operand])
        self._fill(matrix, operand)
        return matrix

    def result(self, number: int, start_from: int | None = None) -> Matrix:
        """It may start as a copy of an operand."""
        part = self.problem.results[number]
        if self.lanes == 1:
            matrix = self._matrix(part, self._pointers[len(self.problem.operands) + number])
        else:
            matrix = self.spare(part)
        self._results[number] = matrix
        if start_from is not None:
            self._fill(matrix, start_from)
        return matrix

    def may_be_unsure(self) -> None:
        """To be said outside all loops, before any `expect`."""
        self._sure = self.spare(Extent(S32, 1))
        self._sure[0] = 1

    def expect(self, condition: Value) -> None:
        assert self._sure is not None
        self._sure[0] = condition.select(self._sure[0].real, 0)

    def expect_finite(self, matrix: Matrix) -> None:
        zero = matrix.number(0).real
        total = self.loops.total(0, matrix.rows * matrix.columns, zero, lambda at: matrix[at].size())
        self.expect(total <= float(self.limits.max))

    def expect_invertible(self, size: Value) -> None:
        """That it and its reciprocal are both normal numbers."""
        tiny = float(self.limits.tiny)
        self.expect((size >= tiny) & (size <= 1 / tiny))

    def finish(self) -> Value | None:
        """Store the results. Gives the lanes that it is unsure of, if there can be any."""
        unsure = None if self._sure is None else self._sure[0].real.equals(0)
        for number, matrix in self._results.items():
            part = self.problem.results[number]
            if part.is_read:
                matrix.flush()
                if self.lanes > 1:
                    self._move(packing.unpack, part, len(self.problem.operands) + number, matrix)
        return unsure

    def _matrix(self, part: Extent, pointer: Value) -> Matrix:
        return Matrix(self.loops, part, pointer, self.lanes)

    def _fill(self, matrix: Matrix, operand: int) -> None:
        part = self.problem.operands[operand]
        if self.lanes > 1:
            self._move(packing.pack, part, operand, matrix)
        elif self.loops.unrolled:
            source = self.operand(operand)
            for at in matrix.positions():
                matrix[at] = source[at]
        else:
            copy(self._pointers[operand], matrix.pointer, part.nbytes)

    def _move(self, mover: Callable[..., None], part: Extent, number: int, matrix: Matrix) -> None:
        move(mover, part.dtype, part.size, self.lanes, self._pointers[number], matrix.pointer, self._count)


def move(
    mover: Callable[..., None], dtype: DType, size: int, lanes: int, members: Value, packed: Value, count: Value
) -> None:
    """Call `pack` or `unpack` for members of `size` elements."""
    f = members.function
    real = np.dtype(np.float32) if dtype == S32 else real_type(dtype)
    numbers = f.value("i64", size * dtype.itemsize // real.itemsize)
    f.call(f.unit.link(mover, register_type(real), lanes), "void", members, packed, numbers, count)
