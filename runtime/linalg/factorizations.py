"""The direct methods, on a group of small matrices. They choose pivots and signs as LAPACK does.

Where rounding alone would decide (a singular matrix, two equal candidates for a pivot), they are unsure.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.types.dtypes import PRED, S32
from ..codegen.numbers import Numeric, choose
from ..loops.kernels import KernelBuilder, Local, Subscript
from .groups import MatrixGroup
from .matrices import Matrix, minus_dot, transposed_if


def lu(group: MatrixGroup) -> None:
    """Column by column, each brought up to date only when its turn comes."""
    loops = group.loops
    a = group.result(0, start_from=0)
    pivots = group.result(1)
    group.result(2)[0] = 0
    steps = min(a.rows, a.columns)

    def update(j: Subscript) -> None:
        for i in loops.span(1, a.rows):
            a[i, j] = minus_dot(a[i, j], 0, loops.least(i, j), lambda k, i=i: (a[i, k], a[k, j]))

    for j in loops.span(0, steps):
        update(j)
        row, size, runner_up = _largest_in_column(group, a, j)
        pivots[j] = row + 1
        _swap_rows(group, a, j, row)
        subtracted = loops.total(0, j, size.like(0), lambda k, j=j: a[j, k].size() * a[k, j].size())
        group.expect(size - runner_up >= subtracted * group.noise)
        group.expect_invertible(size)
        scale = a[j, j].reciprocal()
        for i in loops.span(j + 1, a.rows):
            a[i, j] = a[i, j] * scale
    if a.columns > steps:
        for j in loops.span(steps, a.columns):
            update(j)
    if a.rows != a.columns:  # in a square matrix, a NaN anywhere ends up in a pivot
        group.expect_finite(a)


def _largest_in_column(group: MatrixGroup, a: Matrix, j: Subscript) -> Sequence[Local]:
    """From the diagonal down: the first row of the largest size, that size, and the next largest."""
    loops = group.loops

    def step(i: Subscript, row: Local, best: Local, second: Local) -> list[Local]:
        size = a[i, j].size()
        wins = size > best
        return [
            wins.select(loops.integer(i, S32), row),
            wins.select(size, best),
            wins.select(best, size).larger(second),
        ]

    first = a[j, j].size()
    return loops.fold(j + 1, a.rows, [loops.integer(j, S32), first, first.like(0)], step)


def _swap_rows(group: MatrixGroup, a: Matrix, j: Subscript, row: Local) -> None:
    """Each lane has a `row` of its own, from j on."""
    loops = group.loops

    def swap(i: Subscript, chosen: Local) -> None:
        for column in loops.span(0, a.columns):
            upper = a[j, column]
            lower = a[i, column]
            a[j, column] = choose(chosen, lower, upper)
            a[i, column] = choose(chosen, upper, lower)

    if loops.lanes == 1 and not loops.unrolls:
        return swap(row.as_index(), loops.number(PRED, 1))
    for i in loops.span(j + 1, a.rows):
        chosen = row.equals(loops.integer(i, S32))
        if loops.unrolls:
            swap(i, chosen)
        else:
            with loops.only_if(chosen.any()):
                swap(i, chosen)


def cholesky(group: MatrixGroup) -> None:
    """The upper factor is the transpose of the lower factor of the transpose."""
    loops = group.loops
    a = transposed_if(group.problem.letter("uplo") == "U", group.result(0, start_from=0))
    group.result(1)[0] = 0
    for j in loops.span(0, a.rows):

        def reduced(i: Subscript, j: Subscript = j) -> Numeric:
            return minus_dot(a[i, j], 0, j, lambda k: (a[i, k], a[j, k].conjugate()))

        square = reduced(j).real
        group.expect(square > a[j, j].real * group.noise)
        group.expect_invertible(square)
        a[j, j] = root = square.sqrt()
        scale = 1.0 / root
        for i in loops.span(j + 1, a.rows):
            a[i, j] = reduced(i) * scale


def qr(group: MatrixGroup) -> None:
    loops = group.loops
    a = group.result(0, start_from=0)
    taus = group.result(1)
    zero = a.number(0).real
    steps = taus.rows
    if not group.problem.is_complex and steps == a.rows:  # a last real number needs no reflection
        steps -= 1
        taus[steps] = 0
    least_square = float(group.limits.tiny / group.limits.eps**3)  # so that what underflows is lost in the noise
    for j in loops.span(0, steps):

        def square(i: Subscript, j: Subscript = j) -> Local:
            return a[i, j].squared()

        head = a[j, j]
        rest = loops.total(j + 1, a.rows, (head - head.like(head.real)).squared(), square)
        length = rest + head.real * head.real
        noise = loops.total(0, j, zero, square) * group.noise**2
        group.expect((rest > noise) & (head.real * head.real >= noise) & (rest > least_square))
        group.expect_invertible(length)
        diagonal = -length.sqrt().with_sign_of(head.real)
        step = head - head.like(diagonal)
        taus[j] = Numeric(-part / diagonal for part in step.parts)
        scale = step.reciprocal()
        for i in loops.span(j + 1, a.rows):
            a[i, j] = a[i, j] * scale
        a[j, j] = diagonal
        _reflect_later_columns(loops, a, j, taus[j].conjugate())
    group.expect_finite(a)


def _reflect_later_columns(loops: KernelBuilder, a: Matrix, j: Subscript, tau: Numeric) -> None:
    """By I - tau v v*, where v is 1 at row j, and column j below that."""
    for column in loops.span(j + 1, a.columns):
        dot = minus_dot(a[j, column], j + 1, a.rows, lambda i, at=column: (-a[i, j].conjugate(), a[i, at]))
        amount = dot * tau
        a[j, column] = a[j, column] - amount
        for i in loops.span(j + 1, a.rows):
            a[i, column] = a[i, column].minus_product(a[i, j], amount)


def householder_product(group: MatrixGroup) -> None:
    """The last reflector is applied first, so that each one's column is free by the time that it is needed."""
    loops = group.loops
    a = group.result(0, start_from=0)
    taus = group.operand(1)
    for j in loops.span(taus.rows, a.columns):
        for i in loops.span(0, a.rows):
            a[i, j] = 0
        a[j, j] = 1
    for j in loops.span(0, taus.rows, backwards=True):
        tau = taus[j]
        _reflect_later_columns(loops, a, j, tau)
        for i in loops.span(0, j):
            a[i, j] = 0
        a[j, j] = a.number(1) - tau
        for i in loops.span(j + 1, a.rows):
            a[i, j] = a[i, j] * -tau
    group.expect_finite(a)


def tridiagonal_solve(group: MatrixGroup) -> None:
    """Elimination with pivoting. A swap of rows fills in a second diagonal above, which takes the place of `below`."""
    loops = group.loops
    for number in range(3):
        if group.problem.results[number].is_read:
            group.result(number, start_from=number)
    below, diagonal, above = map(group.spare_copy, range(3))
    b = group.result(3, start_from=3)
    group.result(4)[0] = 0
    last = b.rows - 1
    zero = b.number(0)
    above[last] = zero
    for i in loops.span(0, last):
        upper = diagonal[i], above[i], zero
        lower = below[i + 1], diagonal[i + 1], above[i + 1]
        swaps = upper[0].size() < lower[0].size()
        kept = [choose(swaps, y, x) for x, y in zip(upper, lower)]
        other = [choose(swaps, x, y) for x, y in zip(upper, lower)]
        group.expect_invertible(kept[0].size())
        diagonal[i] = scale = kept[0].reciprocal()
        above[i] = kept[1]
        below[i] = kept[2]
        factor = other[0] * scale
        diagonal[i + 1] = remaining = other[1].minus_product(factor, kept[1])
        above[i + 1] = other[2].minus_product(factor, kept[2])
        survives = remaining.size() >= other[1].size() * group.noise
        group.expect(survives)
        for j in loops.span(0, b.columns):
            first, second = b[i, j], b[i + 1, j]
            b[i, j] = top = choose(swaps, second, first)
            b[i + 1, j] = choose(swaps, first, second).minus_product(factor, top)
    group.expect_invertible(diagonal[last].size())
    scale = diagonal[last].reciprocal()
    for j in loops.span(0, b.columns):
        b[last, j] = b[last, j] * scale
        for i in loops.span(0, last, backwards=True):
            rest = b[i, j].minus_product(below[i], b[loops.least(i + 2, last), j])
            b[i, j] = rest.minus_product(above[i], b[i + 1, j]) * diagonal[i]
    group.expect_finite(b)
