"""LU, Cholesky and solves by the textbook's loops, with LAPACK's arguments, so that small problems need no LAPACK.

The algorithms of `linalg` do nearly all such work, and come here with what they are unsure of: a matrix that is
singular or not finite, say.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...ir.types.dtypes import C64, C128, F32, F64, S32, DType
from ..codegen.numbers import Numeric, choose, sqrt
from ..linalg.matrices import Loops, Matrix
from ..linalg.problems import Extent, LapackProblem
from ..llvm.writer import Function, Unit, Value

_MOST_ROWS = 32  # of a matrix to factor or to solve with. On larger ones a real LAPACK is much faster.
_TYPES = {"s": F32, "d": F64, "c": C64, "z": C128}


class _FortranArguments:
    """Those of a Fortran routine, by name. Each is an address."""

    def __init__(self, f: Function, names: list[str], dtype: DType) -> None:
        self.f = f
        self.loops = Loops(f)
        self._pointers = dict(zip(names, f.parameters))
        self._dtype = dtype

    def integer(self, name: str) -> Value:
        return self.f.load(self._pointers[name], "i32").resize("i64")

    def is_letter(self, name: str, letter: str) -> Value:
        return self.f.load(self._pointers[name], "i8").equals(ord(letter))

    def matrix(self, name: str, leading: str | None = None, dtype: DType | None = None) -> Matrix:
        """With no leading dimension, it is a vector."""
        rows: Any = self.integer(leading) if leading else 1
        return Matrix(self.loops, Extent(self._dtype if dtype is None else dtype, rows), self._pointers[name])

    def set_info(self, number: Value | int) -> None:
        self.f.store(self._pointers["info"], self.loops.integer(number, 1))

    def fail_if(self, condition: Value, row: Value) -> None:
        self.f.ret_if(condition, lambda: self.set_info(row + 1))


def serves(problem: LapackProblem) -> bool:
    return problem.name == "gtsv" or (problem.name in _ROUTINES and problem.sizes[0] <= _MOST_ROWS)


def define(unit: Unit, symbol: str, routine: str) -> None:
    """`routine` starts with its type's letter."""
    write, names = _ROUTINES[routine[1:]]
    f = Function(unit, symbol, dict.fromkeys(names.split(), "ptr"), flags="")
    write(_FortranArguments(f, names.split(), _TYPES[routine[0]]))
    f.ret()


def _divided(x: Numeric, y: Numeric) -> Numeric:
    """Both are scaled first, since the reciprocal of a subnormal number overflows."""
    if len(x.parts) == 1:
        return Numeric((x.real / y.real,))
    size = y.size()
    return Numeric(part / size for part in x.parts) * Numeric(part / size for part in y.parts).reciprocal()


def _at(is_transposed: Value, i: Value, j: Value) -> tuple[Value, Value]:
    return is_transposed.select(j, i), is_transposed.select(i, j)


def _lu(x: _FortranArguments) -> None:
    f, loops = x.f, x.loops
    m, n = map(x.integer, "mn")
    a = x.matrix("a", "lda")
    info = x.matrix("info", dtype=S32)
    x.set_info(0)
    for j in loops.span(0, loops.least(m, n)):

        def larger(i: Value, row: Value, best: Value, j: Value = j) -> list[Value]:
            size = a[i, j].size()
            return [(size > best).select(i, row), (size > best).select(size, best)]

        row, size = loops.fold(j + 1, m, [j, a[j, j].size()], larger)
        x.matrix("pivots", dtype=S32)[j] = loops.integer(row + 1, 1)
        with f.when(size.equals(0) & info[0].real.equals(0)):
            x.set_info(j + 1)
        with f.when(~size.equals(0)):
            for column in loops.span(0, n):
                a[j, column], a[row, column] = a[row, column], a[j, column]
            for i in loops.span(j + 1, m):
                a[i, j] = _divided(a[i, j], a[j, j])
        for column in loops.span(j + 1, n):
            factor = a[j, column]
            for i in loops.span(j + 1, m):
                a[i, column] = a[i, column].minus_product(a[i, j], factor)


def _cholesky(x: _FortranArguments) -> None:
    """The upper factor is the transpose of the lower factor of the transpose."""
    loops = x.loops
    n = x.integer("n")
    a = x.matrix("a", "lda")
    is_upper = x.is_letter("uplo", "U")
    x.set_info(0)
    for j in loops.span(0, n):

        def reduced(i: Value, j: Value = j) -> Numeric:
            def factors(k: Value) -> tuple[Numeric, Numeric]:
                return a[_at(is_upper, i, k)], a[_at(is_upper, j, k)].conjugate()

            return loops.minus_dot(a[_at(is_upper, i, j)], 0, j, factors)

        a[j, j] = square = reduced(j).real
        x.fail_if(~(square > 0), j)
        a[j, j] = root = sqrt(square)
        for i in loops.span(j + 1, n):
            a[_at(is_upper, i, j)] = reduced(i) * (1.0 / root)


def _triangular_solve(x: _FortranArguments) -> None:
    """A solve from the right is that of the transposes. Our code always passes 1 for alpha."""
    loops = x.loops
    a = x.matrix("a", "lda")
    b = x.matrix("b", "ldb")
    from_right = x.is_letter("side", "R")
    size, sides = _at(from_right, x.integer("m"), x.integer("n"))
    flipped = ~x.is_letter("trans", "N") ^ from_right
    forwards = x.is_letter("uplo", "L") ^ flipped
    conjugates = x.is_letter("trans", "C")
    has_ones = x.is_letter("diag", "U")

    def row(turn: Value) -> Value:
        return forwards.select(turn, size - 1 - turn)

    def entry(turn: Value, earlier: Value) -> Numeric:
        found = a[_at(flipped, row(turn), row(earlier))]
        return choose(conjugates, found.conjugate(), found)

    for side in loops.span(0, sides):
        for turn in loops.span(0, size):

            def factors(earlier: Value, turn: Value = turn, side: Value = side) -> tuple[Numeric, Numeric]:
                return entry(turn, earlier), b[_at(from_right, row(earlier), side)]

            place = _at(from_right, row(turn), side)
            rest = loops.minus_dot(b[place], 0, turn, factors)
            b[place] = choose(has_ones, rest, _divided(rest, entry(turn, turn)))


def _tridiagonal_solve(x: _FortranArguments) -> None:
    """A swap of rows fills in a second diagonal above, which takes the place of `below`."""
    f, loops = x.f, x.loops
    n, sides = map(x.integer, ("n", "sides"))
    below, diagonal, above = map(x.matrix, ("below", "diagonal", "above"))
    b = x.matrix("b", "ldb")
    zero = b.number(0)
    x.set_info(0)
    for i in loops.span(0, n - 1):
        has_next = i + 2 < n
        upper = diagonal[i], above[i], zero
        lower = below[i], diagonal[i + 1], choose(has_next, above[loops.least(i + 1, n - 2)], zero)
        swaps = ~(upper[0].size() >= lower[0].size())
        kept = [choose(swaps, second, first) for first, second in zip(upper, lower)]
        other = [choose(swaps, first, second) for first, second in zip(upper, lower)]
        x.fail_if(kept[0].size().equals(0), i)
        factor = _divided(other[0], kept[0])
        diagonal[i], above[i], below[i] = kept
        diagonal[i + 1] = other[1].minus_product(factor, kept[1])
        with f.when(has_next):
            above[i + 1] = other[2].minus_product(factor, kept[2])
        for j in loops.span(0, sides):
            first, second = b[i, j], b[i + 1, j]
            b[i, j] = top = choose(swaps, second, first)
            b[i + 1, j] = choose(swaps, first, second).minus_product(factor, top)
    x.fail_if(diagonal[n - 1].size().equals(0), n - 1)
    for j in loops.span(0, sides):
        for i in loops.span(0, n, backwards=True):
            for distance, band in ((1, above), (2, below)):
                with f.when(i + distance < n):
                    b[i, j] = b[i, j].minus_product(band[i], b[i + distance, j])
            b[i, j] = _divided(b[i, j], diagonal[i])


_ROUTINES: dict[str, tuple[Callable[[_FortranArguments], None], str]] = {
    "getrf": (_lu, "m n a lda pivots info"),
    "potrf": (_cholesky, "uplo n a lda info"),
    "trsm": (_triangular_solve, "side uplo trans diag m n alpha a lda b ldb"),
    "gtsv": (_tridiagonal_solve, "n sides below diagonal above b ldb info"),
}
