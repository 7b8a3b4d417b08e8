"""A group of matrices, one in each lane, as an algorithm sees it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...ir.types.dtypes import S32
from ..llvm.unit import Unit
from ..loops.affine import Element
from ..loops.kernels import KernelBuilder, Local, Subscript
from .matrices import Matrix, move_members
from .problems import Extent, LapackProblem

# A difference of fewer roundings than this, times the root of the size, may be zero in another order of the sums.
_NOISE = 16


class MatrixGroup:
    """Algorithms handle only the usual case, and say which matrices they are unsure of. LAPACK does those again.

    `parts` are those of the first member, and `count` says how many lanes have members of their own.
    """

    def __init__(
        self, unit: Unit, loops: KernelBuilder, problem: LapackProblem, parts: Sequence[Element], count: Subscript
    ) -> None:
        self.problem = problem
        self.loops = loops
        self.limits = np.finfo(problem.dtype)
        self.noise = _NOISE * math.sqrt(min(problem.sizes)) * float(self.limits.eps)  # relative to the terms of a sum
        self.sure = self.spare(Extent(S32, 1))  # 1 or 0
        self.sure[0] = 1
        self._unit = unit
        self._parts = parts
        self._count = count
        self._results: dict[int, Matrix] = {}

    def spare(self, part: Extent) -> Matrix:
        lanes = self.loops.lanes
        return Matrix(self.loops, part, self.loops.scratch(part.dtype, part.size * lanes), lanes)

    def operand(self, number: int) -> Matrix:
        """Only to be read."""
        if self.loops.lanes == 1:
            return Matrix(self.loops, self.problem.operands[number], self._parts[number])
        return self.spare_copy(number)

    def spare_copy(self, operand: int) -> Matrix:
        matrix = self.spare(self.problem.operands[operand])
        self._fill(matrix, operand)
        return matrix

    def result(self, number: int, start_from: int | None = None) -> Matrix:
        """It may start as a copy of an operand."""
        part = self.problem.results[number]
        if self.loops.lanes == 1:
            matrix = Matrix(self.loops, part, self._parts[len(self.problem.operands) + number])
        else:
            matrix = self.spare(part)
        self._results[number] = matrix
        if start_from is not None:
            self._fill(matrix, start_from)
        return matrix

    def expect(self, condition: Local) -> None:
        self.sure[0] = condition.select(self.sure[0].real, 0)

    def expect_finite(self, matrix: Matrix) -> None:
        zero = matrix.number(0).real
        total = self.loops.total(0, matrix.rows * matrix.columns, zero, lambda at: matrix[at].size())
        self.expect(total <= float(self.limits.max))

    def expect_invertible(self, size: Local) -> None:
        """That it and its reciprocal are both normal numbers."""
        tiny = float(self.limits.tiny)
        self.expect((size >= tiny) & (size <= 1 / tiny))

    def store_results(self) -> None:
        for number, matrix in self._results.items():
            part = self.problem.results[number]
            if part.is_read:
                matrix.flush()
                if self.loops.lanes > 1:
                    members = self._parts[len(self.problem.operands) + number]
                    move_members(self._unit, self.loops, "out", members, matrix.first, part.size, self._count)

    def _fill(self, matrix: Matrix, operand: int) -> None:
        size = self.problem.operands[operand].size
        if self.loops.lanes == 1 and self.loops.unrolls:
            source = self.operand(operand)
            for at in matrix.positions():
                matrix[at] = source[at]
        else:
            move_members(self._unit, self.loops, "in", self._parts[operand], matrix.first, size, self._count)
