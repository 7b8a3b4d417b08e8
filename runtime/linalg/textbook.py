"""LU, Cholesky and solves by the textbook's loops, so that an exported library needs no LAPACK for small problems.

The algorithms on groups do nearly all such work, and come here with what they are unsure of: a matrix that is singular
or not finite, say. These give LAPACK's results then, and its `info`.
"""

from __future__ import annotations

import contextlib

from ...ir.types.dtypes import S32
from ..codegen.numbers import Numeric, choose
from ..loops.kernels import Local, Subscript
from .matrices import Matrix, Triangle, minus_dot, transposed_if
from .members import LapackMember
from .problems import LapackProblem

_MOST_ROWS = 32  # of a matrix to factor or to solve with. On larger ones a real LAPACK is much faster.


def serves(problem: LapackProblem) -> bool:
    return problem.name == "gtsv" or (problem.name in WRITERS and problem.sizes[0] <= _MOST_ROWS)


def _divided(x: Numeric, y: Numeric) -> Numeric:
    """Both are scaled first, since the reciprocal of a subnormal number overflows."""
    if len(x.parts) == 1:
        return Numeric((x.real / y.real,))
    size = y.size()
    return Numeric(part / size for part in x.parts) * Numeric(part / size for part in y.parts).reciprocal()


def _unless_failed(x: LapackMember) -> contextlib.AbstractContextManager[None]:
    return x.b.only_if(x.b.load(x.results[-1]).equals(0))


def _fail_if(x: LapackMember, condition: Local, row: Subscript) -> None:
    """The first failure counts."""
    with x.b.only_if(condition), _unless_failed(x):
        x.b.put(x.results[-1], x.b.integer(row + 1, S32))


def _lu(x: LapackMember) -> None:
    b = x.b
    x.start_from(0, 0)
    a = x.result(0)
    b.put(x.results[-1], 0)
    for j in b.span(0, min(a.rows, a.columns)):

        def larger(i: Subscript, row: Local, best: Local, j: Subscript = j) -> list[Local]:
            size = a[i, j].size()
            return [(size > best).select(b.integer(i, S32), row), (size > best).select(size, best)]

        chosen, size = b.fold(j + 1, a.rows, [b.integer(j, S32), a[j, j].size()], larger)
        x.result(1)[j] = chosen + 1
        _fail_if(x, size.equals(0), j)
        with b.only_if(~size.equals(0)):
            row = chosen.as_index()
            for column in b.span(0, a.columns):
                a[j, column], a[row, column] = a[row, column], a[j, column]
            for i in b.span(j + 1, a.rows):
                a[i, j] = _divided(a[i, j], a[j, j])
        for column in b.span(j + 1, a.columns):
            factor = a[j, column]
            for i in b.span(j + 1, a.rows):
                a[i, column] = a[i, column].minus_product(a[i, j], factor)


def _cholesky(x: LapackMember) -> None:
    b = x.b
    x.start_from(0, 0)
    a = transposed_if(x.problem.letter("uplo") == "U", x.result(0))
    b.put(x.results[-1], 0)
    for j in b.span(0, a.rows):

        def reduced(i: Subscript, j: Subscript = j) -> Numeric:
            return minus_dot(a[i, j], 0, j, lambda k: (a[i, k], a[j, k].conjugate()))

        with _unless_failed(x):
            a[j, j] = square = reduced(j).real
            _fail_if(x, ~(square > 0), j)
            with _unless_failed(x):
                a[j, j] = root = square.sqrt()
                for i in b.span(j + 1, a.rows):
                    a[i, j] = reduced(i) * (1.0 / root)


def _triangular_solve(x: LapackMember) -> None:
    b = x.b
    x.start_from(1, 0)
    triangle = Triangle(x.problem, x.operand(0))
    solution = transposed_if(x.problem.is_from_right, x.result(0))
    for side in b.span(0, solution.columns):
        for turn in b.span(0, solution.rows):

            def factors(earlier: Subscript, turn: Subscript = turn, side: Subscript = side) -> tuple[Numeric, Numeric]:
                return triangle.entry(turn, earlier), solution[triangle.row(earlier), side]

            place = triangle.row(turn), side
            rest = minus_dot(solution[place], 0, turn, factors)
            solution[place] = rest if triangle.has_ones else _divided(rest, triangle.entry(turn, turn))


def _tridiagonal_solve(x: LapackMember) -> None:
    """A swap of rows fills in a second diagonal above, which takes the place of `below`."""
    b = x.b
    below, diagonal, above = (Matrix(b, x.problem.operands[at], x.spare_copy(at)) for at in range(3))
    for number in range(4):
        x.start_from(number, number)
    solution = x.result(3)
    last = solution.rows - 1
    above[last] = zero = solution.number(0)
    b.put(x.results[-1], 0)
    for i in b.span(0, last):
        upper = diagonal[i], above[i], zero
        lower = below[i + 1], diagonal[i + 1], above[i + 1]
        swaps = ~(upper[0].size() >= lower[0].size())
        kept = [choose(swaps, second, first) for first, second in zip(upper, lower)]
        other = [choose(swaps, first, second) for first, second in zip(upper, lower)]
        _fail_if(x, kept[0].size().equals(0), i)
        with _unless_failed(x):
            factor = _divided(other[0], kept[0])
            diagonal[i], above[i], below[i] = kept
            diagonal[i + 1] = other[1].minus_product(factor, kept[1])
            above[i + 1] = other[2].minus_product(factor, kept[2])
            for j in b.span(0, solution.columns):
                first, second = solution[i, j], solution[i + 1, j]
                solution[i, j] = top = choose(swaps, second, first)
                solution[i + 1, j] = choose(swaps, first, second).minus_product(factor, top)
    _fail_if(x, diagonal[last].size().equals(0), last)
    with _unless_failed(x):
        for j in b.span(0, solution.columns):
            for i in b.span(0, solution.rows, backwards=True):
                for distance, band in ((1, above), (2, below)):
                    with b.only_if(b.integer(i + distance) <= last):
                        solution[i, j] = solution[i, j].minus_product(band[i], solution[i + distance, j])
                solution[i, j] = _divided(solution[i, j], diagonal[i])


WRITERS = {"getrf": _lu, "potrf": _cholesky, "trsm": _triangular_solve, "gtsv": _tridiagonal_solve}
