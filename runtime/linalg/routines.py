"""Each LAPACK op on one member of its batch, as calls of SciPy's routines. The results are the reference kernels'."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.ops.lapack import NOT_FINITE
from ...ir.types.dtypes import S32
from ..codegen.numbers import Numeric, choose, larger, sqrt, with_sign
from ..llvm.primitives import copy, extremum, fill
from ..llvm.writer import Function, Unit, Value
from ..products.searches import any_not_finite
from .fortran import FortranCaller, WorkArray
from .matrices import Loops, Matrix
from .problems import Extent, LapackProblem


class Routine(NamedTuple):
    """A function that takes one member's operands and results, and then scratch."""

    name: str
    scratch_bytes: int


def write_routine(unit: Unit, problem: LapackProblem) -> Routine:
    parameters = {f"part{number}": "ptr" for number in range(len(problem.parts))}
    f = Function(unit, f"lapack_{problem.name}", parameters | {"scratch": "ptr"})
    *pointers, scratch = f.parameters
    member = LapackMember(problem, FortranCaller(f, problem.dtype, scratch), pointers)
    if problem.results[0].size:
        _WRITERS[problem.name](member, problem, member.call)
    else:
        member.clear(*range(len(problem.results)))
    f.do("ret void")
    return Routine(f.name, member.call.scratch_bytes)


class LapackMember:
    """The arrays of one member of the batch, for code that calls LAPACK on them."""

    def __init__(self, problem: LapackProblem, call: FortranCaller, pointers: Sequence[Value]) -> None:
        self.problem = problem
        self.call = call
        self.f = call.f
        self.loops = Loops(call.f)
        self.operands = pointers[: len(problem.operands)]
        self.results = pointers[len(problem.operands) :]

    def start_from(self, operand: int, result: int) -> Value:
        """LAPACK works in place, so a result starts as a copy of an operand."""
        copy(self.operands[operand], self.results[result], self.problem.operands[operand].nbytes)
        return self.results[result]

    def spare_copy(self, operand: int) -> Value:
        part = self.problem.operands[operand]
        copy(self.operands[operand], spare := self.call.array(part.dtype, part.size), part.nbytes)
        return spare

    def clear(self, *results: int) -> None:
        for number in results:
            if self.problem.results[number].is_read:
                fill(self.results[number], self.problem.results[number].nbytes)

    def operand(self, number: int) -> Matrix:
        return Matrix(self.loops, self.problem.operands[number], self.operands[number])

    def result(self, number: int) -> Matrix:
        return Matrix(self.loops, self.problem.results[number], self.results[number])

    def is_finite(self) -> Value:
        """Whether all of the first operand is."""
        count = self.problem.operands[0].nbytes // self.problem.real.itemsize
        return ~any_not_finite(self.operands[0], self.problem.real, count)

    @contextlib.contextmanager
    def if_finite(self, spoiled: range) -> Iterator[None]:
        """An iteration would never finish on other input. Then these results are NaN, and the last is `info`."""
        is_finite = self.is_finite()
        with self.f.when(~is_finite, rarely=True):
            for number in spoiled:
                if self.problem.results[number].is_read:
                    result = self.result(number)
                    for at in result.positions():
                        result[at] = math.nan
            self.result(-1)[0] = NOT_FINITE
        with self.f.when(is_finite):
            yield


def _lu(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    m, n = problem.sizes
    call("getrf", m, n, x.start_from(0, 0), m, *x.results[1:])


def _cholesky(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    n, _ = problem.sizes
    call("potrf", problem.letter("uplo"), n, x.start_from(0, 0), n, x.results[1])


def _triangular_solve(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    a, b = problem.operands
    letters = map(problem.letter, ("side", "uplo", "trans_x", "diag"))
    call("trsm", *letters, b.rows, b.columns, call.scalar(1), x.operands[0], a.rows, x.start_from(1, 0), b.rows)


def _qr(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    m, n = problem.sizes
    call("geqrf", m, n, x.start_from(0, 0), m, x.results[1], WorkArray(problem.dtype), call.integer())


def _real_work(problem: LapackProblem, call: FortranCaller, count: int) -> list[Value]:
    """The argument that only the complex routine has."""
    return [call.array(problem.real, count)] if problem.is_complex else []


def _pivoted_qr(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    m, n = problem.sizes
    work = WorkArray(problem.dtype), *_real_work(problem, call, 2 * n)
    call("geqp3", m, n, x.start_from(0, 0), m, x.start_from(1, 1), x.results[2], *work, call.integer())


def _householder_product(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    m, n = problem.sizes
    k = problem.operands[1].rows
    call("orgqr", m, n, k, x.start_from(0, 0), m, x.operands[1], WorkArray(problem.dtype), call.integer())


def _reflect(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    a, taus, c = problem.operands
    side = "RL"[problem.number("left")]
    adjoint = "C" if problem.is_complex else "T"
    trans = adjoint if problem.number("transpose") else "N"
    reflectors = x.spare_copy(0), a.rows, x.operands[1]  # it writes on their diagonal for a while
    product = x.start_from(2, 0), c.rows
    call(
        "ormqr",
        side,
        trans,
        c.rows,
        c.columns,
        taus.rows,
        *reflectors,
        *product,
        WorkArray(problem.dtype),
        call.integer(),
    )


def _svd(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    m, n = problem.sizes
    short, long = sorted((m, n))
    _, values, u, vt, info = x.results
    mode = problem.letter("mode") if problem.finds_vectors else "N"
    with x.if_finite(spoiled=range(1, 4)):
        arrays = m, n, x.start_from(0, 0), m, values, u, m, vt, problem.results[3].rows, WorkArray(problem.dtype)
        if problem.name == "gesvd":
            call("gesvd", mode, mode, *arrays, *_real_work(problem, call, 5 * short), info)
        else:
            reals = 7 * short if mode == "N" else short * max(5 * short + 7, 2 * long + 2 * short + 1)
            call("gesdd", mode, *arrays, *_real_work(problem, call, reals), call.array(S32, 8 * short), info)
        if mode == "N":
            x.clear(2, 3)
    if problem.results[0].is_read:
        x.start_from(0, 0)


def _eigh(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    n, _ = problem.sizes
    _, values, info = x.results
    mode = problem.letter("mode")
    work = [WorkArray(problem.dtype), *([WorkArray(problem.real)] if problem.is_complex else []), WorkArray(S32)]
    arguments = problem.letter("uplo"), n, x.start_from(0, 0), n, values, *work, info
    if mode == "N" or problem.results[0].is_read:
        return call("syevd", mode, *arguments)
    is_finite = x.is_finite()  # to leave out the vectors is quicker, but it spreads a NaN differently
    for job, condition in (("N", is_finite), ("V", ~is_finite)):
        with x.f.when(condition):
            call("syevd", job, *arguments)


def _eig(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    n, _ = problem.sizes
    *values, _, _, info = x.results
    jobs = {len(values): problem.letter("compute_left"), len(values) + 1: problem.letter("compute_right")}
    with x.if_finite(spoiled=range(len(x.results) - 1)):
        packed = {number: x.results[number] for number in jobs}
        if not problem.is_complex:
            packed |= {number: call.array(problem.dtype, n * n) for number, job in jobs.items() if job == "V"}
        left, right = packed.values()
        work = WorkArray(problem.dtype), *_real_work(problem, call, 2 * n)
        call("geev", *jobs.values(), n, x.spare_copy(0), n, *values, left, n, right, n, *work, info)
        for number, job in jobs.items():
            if job == "N":
                x.clear(number)
            elif not problem.is_complex:
                _unpair(x.loops, Matrix(x.loops, problem.operands[0], packed[number]), x.result(1), x.result(number))


def _unpair(loops: Loops, packed: Matrix, imaginary: Matrix, vectors: Matrix) -> None:
    """LAPACK keeps two conjugate vectors as the real and the imaginary part of the first."""
    n = packed.rows
    for j in loops.span(0, n):
        is_first = (imaginary[j].real > 0) & (j + 1 < n)
        is_second = (imaginary[j].real < 0) & (j > 0)
        first = j - is_second.resize("i64")
        second = j + is_first.resize("i64")
        for i in loops.span(0, n):
            other = packed[i, second].real
            vectors[i, j] = Numeric((packed[i, first].real, is_first.select(other, is_second.select(-other, 0))))


def _schur(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    n, _ = problem.sizes
    _, vectors, *values, count, info = x.results
    mode = problem.letter("mode")
    x.clear(len(x.results) - 2, *([1] if mode == "N" else []))
    with x.if_finite(spoiled=range(len(x.results) - 2)):
        unused = call.integer()  # stands for what sorting would need
        work = WorkArray(problem.dtype), *_real_work(problem, call, n), unused
        call("gees", mode, "N", unused, n, x.start_from(0, 0), n, count, *values, vectors, n, *work, info)


def _hessenberg(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    n, _ = problem.sizes
    _, taus, info = x.results
    low, high = map(problem.number, ("low", "high"))
    call("gehrd", n, low, high, x.start_from(0, 0), n, taus, WorkArray(problem.dtype), info)


def _tridiagonal(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    n, _ = problem.sizes
    *arrays, info = x.results[1:]
    call("sytrd", problem.letter("uplo"), n, x.start_from(0, 0), n, *arrays, WorkArray(problem.dtype), info)


def _tridiagonal_solve(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    b = problem.operands[3]
    below, diagonal, above, solution = (x.start_from(number, number) for number in range(4))
    if not b.size:  # LAPACK would touch a first column all the same
        return x.clear(4)
    call("gtsv", b.rows, b.columns, below.offset(b.dtype.itemsize), diagonal, above, solution, b.rows, x.results[4])
    for number in range(3):
        if problem.results[number].is_read:
            x.start_from(number, number)


def _magnitude(number: Numeric) -> Value:
    if len(number.parts) == 1:
        return abs(number.real)
    scale = larger(number.size(), number.real.like(float(np.finfo(np.float32).tiny)))
    return sqrt((number * (1.0 / scale)).squared()) * scale


def _perturbed_solve(x: LapackMember, problem: LapackProblem, call: FortranCaller) -> None:
    """The band has a row for what pivoting fills in, and then the three diagonals from the top."""
    b = problem.operands[3]
    n = b.rows
    shape = Extent(problem.dtype, 4, n)
    band = Matrix(x.loops, shape, call.array(shape.dtype, shape.size))
    pivots = call.array(S32, n)
    below, diagonal, above = map(x.operand, range(3))
    fill(band.pointer, shape.nbytes)
    for j in x.loops.span(0, n):
        band[2, j] = diagonal[j]
    for j in x.loops.span(1, n):
        band[1, j] = above[j - 1]
        band[3, j - 1] = below[j]
    call("gbtrf", n, n, 1, 1, band.pointer, shape.rows, pivots, call.integer())

    def with_column(j: Value, largest: Value) -> list[Value]:
        for i in range(3):
            largest = extremum("max", largest, _magnitude(band[i, j]))
        return [largest]

    (largest,) = x.loops.fold(0, n, [band.number(0).real], with_column)
    least = largest.equals(0).select(1, largest) * float(np.finfo(problem.dtype).eps)
    for j in x.loops.span(0, n):
        pivot = band[2, j]
        band[2, j] = choose(_magnitude(pivot) < least, pivot.like(with_sign(least, pivot.real)), pivot)
    call("gbtrs", "N", n, 1, 1, b.columns, band.pointer, shape.rows, pivots, x.start_from(3, 0), n, call.integer())


_WRITERS: dict[str, Callable[[LapackMember, LapackProblem, FortranCaller], None]] = {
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
