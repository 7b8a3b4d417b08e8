"""Cholesky's method on one real matrix of middling size, with the lanes running down its columns."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.types.layout import ceil_div
from ..llvm.writer import Value
from .groups import Group
from .matrices import Index, Matrix, clear, copy
from .numbers import Number, sqrt
from .problems import Extent, Problem

_WIDTH = 4  # columns at a time: each vector that is loaded serves them all
_TWO_VECTORS_FROM = 8  # vectors in a column: below that, too much of a double one would lie above the diagonal
_LEAST_SIZE = 11  # from which it beats one number at a time
_MOST_BYTES = 1 << 19  # what the second-level cache holds


def applies(problem: Problem) -> bool:
    fits = problem.sizes[0] >= _LEAST_SIZE and problem.operands[0].nbytes <= _MOST_BYTES
    return problem.name == "potrf" and not problem.is_complex and problem.letter("uplo") == "L" and fits


def cholesky(group: Group) -> None:
    """It works on a copy that the identity pads to whole vectors. Lanes above the diagonal hold nothing of use."""
    loops = group.loops
    dtype = group.problem.dtype
    n, _ = group.problem.sizes
    lanes = max(loops.f.unit.vector_bytes // dtype.itemsize, _WIDTH)
    lanes *= 2 if n >= _TWO_VECTORS_FROM * lanes else 1
    blocks = ceil_div(n, lanes)
    panels = ceil_div(n, _WIDTH)
    padded = Extent(dtype, blocks * lanes, panels * _WIDTH)
    a = group.spare(padded)
    vectors = Matrix(loops, padded._replace(rows=blocks), a.pointer, lanes)
    given = group.operand(0)
    result = group.result(0, start_from=0)
    group.result(1)[0] = 0
    group.may_be_unsure()
    clear(a.pointer, padded.nbytes)
    for j in loops.span(0, n):
        copy(given.address(0, j), a.address(0, j), n * dtype.itemsize)
    for j in range(n, padded.columns):
        a[j, j] = 1

    for panel in loops.span(0, panels):
        first = panel * _WIDTH
        columns = [first + at for at in range(_WIDTH)]
        least = [a[j, j].real * group.noise for j in columns]
        for block in loops.span(first // lanes, blocks):
            _subtract_earlier_columns(group, a, vectors, block, columns)
        corner, scales = _factor_corner(group, a, columns, least)
        for block in loops.span(first // lanes, blocks):
            found: list[Number] = []
            for j, row, scale in zip(columns, corner, scales):
                found.append(_minus_products(vectors[block, j], found, row) * scale)
                vectors[block, j] = found[-1]
        for j, row in zip(columns, corner):
            a[j, j] = row[-1]

    for j in loops.span(0, n):
        copy(a.address(j, j), result.address(j, j), (n - j) * dtype.itemsize)


def _subtract_earlier_columns(group: Group, a: Matrix, vectors: Matrix, block: Index, columns: Sequence[Index]) -> None:
    def subtract(k: Index, sums: Sequence[Number]) -> list[Number]:
        earlier = vectors[block, k]
        return [total.minus_product(earlier, a[j, k]) for total, j in zip(sums, columns)]

    sums = group.loops.fold_numbers(0, columns[0], [vectors[block, j] for j in columns], subtract)
    for j, total in zip(columns, sums):
        vectors[block, j] = total


def _factor_corner(
    group: Group, a: Matrix, columns: Sequence[Index], least: Sequence[Value]
) -> tuple[list[list[Number]], list[Value]]:
    """The rows of the factor of the square on the diagonal, and the reciprocals of its diagonal."""
    corner: list[list[Number]] = []
    scales: list[Value] = []
    for i, noise in zip(columns, least):
        row: list[Number] = []
        for j, above, scale in zip(columns, corner, scales):
            row.append(_minus_products(a[i, j], row, above) * scale)
        square = _minus_products(a[i, i], row, row).real
        group.expect(square > noise)
        group.expect_invertible(square)
        root = sqrt(square)
        corner.append([*row, a.number(root)])
        scales.append(1.0 / root)
    return corner, scales


def _minus_products(total: Number, xs: Sequence[Number], ys: Sequence[Number]) -> Number:
    for x, y in zip(xs, ys):
        total = total.minus_product(x, y)
    return total
