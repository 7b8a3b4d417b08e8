"""Each LAPACK op on one member of its batch, as calls of SciPy's routines. The results are the reference kernels'."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from ...ir import ops
from ...ir.ops.lapack import NOT_FINITE
from ...ir.types.dtypes import S32
from ..codegen.numbers import Numeric, choose
from ..loops.affine import Element
from ..loops.kernels import KernelBuilder, Local, Subscript
from . import textbook
from .matrices import Matrix
from .members import LapackMember, WorkArray
from .problems import Extent, LapackProblem


def write_routine(x: LapackMember) -> None:
    problem = x.problem
    if not problem.results[0].size or (problem.name == "gtsv" and not problem.operands[3].size):
        return _without_elements(x)
    if x.unit.machine.has_lapack:
        return _WRITERS[problem.name](x, problem)
    textbook.WRITERS[problem.name](x)


def _without_elements(x: LapackMember) -> None:
    """A solve for no columns would touch a first one all the same."""
    x.clear(*range(len(x.results)))
    for number in range(3) if x.problem.name == "gtsv" else ():
        x.start_from(number, number)


@contextlib.contextmanager
def _if_finite(x: LapackMember, spoiled: range) -> Iterator[None]:
    """An iteration would never finish on other input. Then these results are NaN, and the last is `info`."""
    is_finite = x.b.is_finite(x.operands[0], x.problem.operands[0].size)
    with x.b.only_if(~is_finite, rarely=True):
        for number in spoiled:
            if x.problem.results[number].is_read:
                result = x.result(number)
                for at in result.positions():
                    result[at] = math.nan
        x.result(-1)[0] = NOT_FINITE
    with x.b.only_if(is_finite):
        yield


def _lu(x: LapackMember, problem: LapackProblem) -> None:
    m, n = problem.sizes
    x.call("getrf", m, n, x.start_from(0, 0), m, *x.results[1:])


def _cholesky(x: LapackMember, problem: LapackProblem) -> None:
    n, _ = problem.sizes
    x.call("potrf", problem.letter("uplo"), n, x.start_from(0, 0), n, x.results[1])


def _triangular_solve(x: LapackMember, problem: LapackProblem) -> None:
    a, b = problem.operands
    letters = map(problem.letter, ("side", "uplo", "trans_x", "diag"))
    x.call("trsm", *letters, b.rows, b.columns, x.scalar(1), x.operands[0], a.rows, x.start_from(1, 0), b.rows)


def _qr(x: LapackMember, problem: LapackProblem) -> None:
    m, n = problem.sizes
    x.call("geqrf", m, n, x.start_from(0, 0), m, x.results[1], WorkArray(problem.dtype), x.integer())


def _real_work(x: LapackMember, count: int) -> list[Element]:
    """The argument that only the complex routine has."""
    return [x.array(x.problem.real, count)] if x.problem.is_complex else []


def _pivoted_qr(x: LapackMember, problem: LapackProblem) -> None:
    m, n = problem.sizes
    work = WorkArray(problem.dtype), *_real_work(x, 2 * n)
    x.call("geqp3", m, n, x.start_from(0, 0), m, x.start_from(1, 1), x.results[2], *work, x.integer())


def _householder_product(x: LapackMember, problem: LapackProblem) -> None:
    m, n = problem.sizes
    k = problem.operands[1].rows
    x.call("orgqr", m, n, k, x.start_from(0, 0), m, x.operands[1], WorkArray(problem.dtype), x.integer())


def _reflect(x: LapackMember, problem: LapackProblem) -> None:
    a, taus, c = problem.operands
    side = "RL"[problem.number("left")]
    adjoint = "C" if problem.is_complex else "T"
    trans = adjoint if problem.number("transpose") else "N"
    reflectors = x.spare_copy(0), a.rows, x.operands[1]  # it writes on their diagonal for a while
    product = x.start_from(2, 0), c.rows
    work = WorkArray(problem.dtype)
    x.call("ormqr", side, trans, c.rows, c.columns, taus.rows, *reflectors, *product, work, x.integer())


def _svd(x: LapackMember, problem: LapackProblem) -> None:
    m, n = problem.sizes
    short, long = sorted((m, n))
    _, values, u, vt, info = x.results
    mode = problem.letter("mode") if problem.finds_vectors else "N"
    with _if_finite(x, spoiled=range(1, 4)):
        arrays = m, n, x.start_from(0, 0), m, values, u, m, vt, problem.results[3].rows, WorkArray(problem.dtype)
        if problem.name == "gesvd":
            x.call("gesvd", mode, mode, *arrays, *_real_work(x, 5 * short), info)
        else:
            reals = 7 * short if mode == "N" else short * max(5 * short + 7, 2 * long + 2 * short + 1)
            x.call("gesdd", mode, *arrays, *_real_work(x, reals), x.array(S32, 8 * short), info)
        if mode == "N":
            x.clear(2, 3)
    if problem.results[0].is_read:
        x.start_from(0, 0)


def _eigh(x: LapackMember, problem: LapackProblem) -> None:
    n, _ = problem.sizes
    _, values, info = x.results
    mode = problem.letter("mode")
    work = [WorkArray(problem.dtype), *([WorkArray(problem.real)] if problem.is_complex else []), WorkArray(S32)]
    arguments = problem.letter("uplo"), n, x.start_from(0, 0), n, values, *work, info
    if mode == "N" or problem.results[0].is_read:
        return x.call("syevd", mode, *arguments)
    is_finite = x.b.is_finite(x.operands[0], n * n)  # to leave out the vectors is quicker, but spreads a NaN otherwise
    for job, condition in (("N", is_finite), ("V", ~is_finite)):
        with x.b.only_if(condition):
            x.call("syevd", job, *arguments)


def _eig(x: LapackMember, problem: LapackProblem) -> None:
    n, _ = problem.sizes
    *values, _, _, info = x.results
    jobs = {len(values): problem.letter("compute_left"), len(values) + 1: problem.letter("compute_right")}
    with _if_finite(x, spoiled=range(len(x.results) - 1)):
        packed = {number: x.results[number] for number in jobs}
        if not problem.is_complex:
            packed |= {number: x.array(problem.dtype, n * n) for number, job in jobs.items() if job == "V"}
        left, right = packed.values()
        work = WorkArray(problem.dtype), *_real_work(x, 2 * n)
        x.call("geev", *jobs.values(), n, x.spare_copy(0), n, *values, left, n, right, n, *work, info)
        for number, job in jobs.items():
            if job == "N":
                x.clear(number)
            elif not problem.is_complex:
                _unpair(x.b, Matrix(x.b, problem.operands[0], packed[number]), x.result(1), x.result(number))


def _unpair(b: KernelBuilder, packed: Matrix, imaginary: Matrix, vectors: Matrix) -> None:
    """LAPACK keeps two conjugate vectors as the real and the imaginary part of the first."""
    n = packed.rows
    for j in b.span(0, n):
        column = b.integer(j)
        is_first = (imaginary[j].real > 0) & (column < n - 1)
        is_second = (imaginary[j].real < 0) & (column > 0)
        first = is_second.select(column - 1, column).as_index()
        second = is_first.select(column + 1, column).as_index()
        for i in b.span(0, n):
            other = packed[i, second].real
            vectors[i, j] = Numeric((packed[i, first].real, is_first.select(other, is_second.select(-other, 0))))


def _schur(x: LapackMember, problem: LapackProblem) -> None:
    n, _ = problem.sizes
    _, vectors, *values, count, info = x.results
    mode = problem.letter("mode")
    x.clear(len(x.results) - 2, *([1] if mode == "N" else []))
    with _if_finite(x, spoiled=range(len(x.results) - 2)):
        unused = x.integer()  # stands for what sorting would need
        work = WorkArray(problem.dtype), *_real_work(x, n), unused
        x.call("gees", mode, "N", unused, n, x.start_from(0, 0), n, count, *values, vectors, n, *work, info)


def _hessenberg(x: LapackMember, problem: LapackProblem) -> None:
    n, _ = problem.sizes
    _, taus, info = x.results
    low, high = map(problem.number, ("low", "high"))
    x.call("gehrd", n, low, high, x.start_from(0, 0), n, taus, WorkArray(problem.dtype), info)


def _tridiagonal(x: LapackMember, problem: LapackProblem) -> None:
    n, _ = problem.sizes
    *arrays, info = x.results[1:]
    x.call("sytrd", problem.letter("uplo"), n, x.start_from(0, 0), n, *arrays, WorkArray(problem.dtype), info)


def _tridiagonal_solve(x: LapackMember, problem: LapackProblem) -> None:
    b = problem.operands[3]
    below, diagonal, above, solution = (x.start_from(number, number) for number in range(4))
    x.call("gtsv", b.rows, b.columns, below.after(1), diagonal, above, solution, b.rows, x.results[4])
    for number in range(3):
        if problem.results[number].is_read:
            x.start_from(number, number)


def _magnitude(number: Numeric) -> Local:
    if len(number.parts) == 1:
        return abs(number.real)
    scale = number.size().larger(float(np.finfo(np.float32).tiny))
    return (number * (1.0 / scale)).squared().sqrt() * scale


def _perturbed_solve(x: LapackMember, problem: LapackProblem) -> None:
    """The band has a row for what pivoting fills in, and then the three diagonals from the top."""
    b = problem.operands[3]
    n = b.rows
    shape = Extent(problem.dtype, 4, n)
    band = Matrix(x.b, shape, x.array(shape.dtype, shape.size))
    pivots = x.array(S32, n)
    below, diagonal, above = map(x.operand, range(3))
    x.b.clear(band.first, shape.size)
    for j in x.b.span(0, n):
        band[2, j] = diagonal[j]
    for j in x.b.span(1, n):
        band[1, j] = above[j - 1]
        band[3, j - 1] = below[j]
    x.call("gbtrf", n, n, 1, 1, band.first, shape.rows, pivots, x.integer())

    def with_column(j: Subscript, largest: Local) -> list[Local]:
        for i in range(3):
            largest = largest.apply(ops.maximum, _magnitude(band[i, j]))
        return [largest]

    (largest,) = x.b.fold(0, n, [band.number(0).real], with_column)
    least = largest.equals(0).select(1, largest) * float(np.finfo(problem.dtype).eps)
    for j in x.b.span(0, n):
        pivot = band[2, j]
        band[2, j] = choose(_magnitude(pivot) < least, pivot.like(least.with_sign_of(pivot.real)), pivot)
    x.call("gbtrs", "N", n, 1, 1, b.columns, band.first, shape.rows, pivots, x.start_from(3, 0), n, x.integer())


_WRITERS: dict[str, Callable[[LapackMember, LapackProblem], None]] = {
    "getrf": _lu,
    "potrf": _cholesky,
    "trsm": _triangular_solve,
    "geqrf": _qr,
    "geqp3": _pivoted_qr,
    "orgqr": _householder_product,
    "ormqr": _reflect,
    "gesdd": _svd,
    "gesvd": _svd,
    "syevd": _eigh,
    "geev": _eig,
    "gees": _schur,
    "gehrd": _hessenberg,
    "sytrd": _tridiagonal,
    "gtsv": _tridiagonal_solve,
    "perturbed": _perturbed_solve,
}
