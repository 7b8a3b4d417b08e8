"""One large matrix on all our threads: cut into panels of columns, with calls of LAPACK and BLAS for each.

Most of the work is in products, which are our own where they are real.

The cuts depend on the sizes alone, so the results do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.types.dtypes import S32, S64, U8
from ...ir.types.layout import ceil_div
from ..codegen.launcher import Launcher, Pointers
from ..loops.affine import ZERO, Element
from ..loops.kernels import KernelBuilder, Subscript, argument
from ..loops.nodes import Task, arithmetic
from ..products.gemm import define_subtraction
from ..products.matrices import Matrices, Product
from .matrices import Matrix
from .members import LapackMember, serial_blas
from .problems import Extent, LapackProblem

_LEAST_SIZE = {"getrf": 192, "potrf": 256, "geqrf": 96, "orgqr": 96}  # from which panels beat one call, on two cores
_WIDTHS = ((1536, 128), (384, 64), (0, 32))  # from each size on: narrow panels share out well, wide ones multiply well
_SOLVED_ROWS = 64  # of a triangle at a time

Submatrix = tuple[Element, int]  # its first element and its leading dimension, as LAPACK takes them


class _PanelColumns(NamedTuple):
    """The columns of a panel."""

    start: Subscript
    width: Subscript

    @property
    def stop(self) -> Subscript:
        return self.start + self.width


class _Panels(LapackMember):
    """What a task sees. Its arguments are the operands, the results, shared memory, and the number of the round."""

    def __init__(self, launcher: Launcher, b: KernelBuilder, problem: LapackProblem) -> None:
        super().__init__(launcher.unit, b, problem, problem.member(0))
        self._launcher = launcher
        self.shared = argument("shared", len(problem.parts), problem.dtype)
        self.round = argument("round", len(problem.parts) + 1, S64)
        self.m = problem.results[0].rows
        self.n = problem.results[0].columns
        self.width = _width(problem)
        self.adjoint = "C" if problem.is_complex else "T"

    def span(self, number: Subscript, end: int | None = None) -> _PanelColumns:
        start = number * self.width
        return _PanelColumns(start, self.b.least((self.n if end is None else end) - start, self.width))

    def at(self, row: Subscript, column: Subscript, matrix: Element | None = None) -> Submatrix:
        """The part of the first result from there on."""
        whole = self.results[0] if matrix is None else matrix
        return whole.after(column * self.m + row), self.m

    def triangle(self, panel: _PanelColumns) -> Submatrix:
        """Where the T of a panel's reflectors is kept. Their product is I - V T V*."""
        return self.shared.after(panel.start * self.width), self.width

    def note_failure(self, info: Element, panel: _PanelColumns) -> None:
        """The first one counts. Panels are factored one at a time, so no two threads do this at once."""
        b = self.b
        column = b.load(info)
        with b.only_if((column > 0) & b.load(self.results[-1]).equals(0)):
            b.put(self.results[-1], column + b.integer(panel.start, S32))

    def subtract(self, trans: str, sizes: Sequence[Subscript], most: Sequence[int], *arrays: Submatrix) -> None:
        """c -= op(a) op(b), with the letters and sizes of `gemm`. Those sizes are at `most` so large.

        Our product takes the transposes, so that its vectors run down c. BLAS takes the rows that fill no vector.
        """
        dtype = self.problem.dtype
        (a, lda), (b, ldb), (c, ldc) = arrays
        m, n, k = sizes
        lanes = self.unit.vector_bytes // dtype.itemsize
        done = 0 if self.problem.is_complex else m - self.b.named(arithmetic("mod", ZERO + m, lanes))
        if not self.problem.is_complex:

            def transposed(letter: str, leading: int, rows: int, columns: int) -> Matrices:
                down, along = (dtype.itemsize, leading * dtype.itemsize)[:: 1 if letter == "N" else -1]
                return Matrices.of(dtype, (), [(columns, along)], [(rows, down)])

            rows, columns, depth = ceil_div(most[0], lanes) * lanes, *most[1:]
            factors = transposed(trans[1], ldb, depth, columns), transposed(trans[0], lda, rows, depth)
            product = Product(dtype, *factors, transposed("N", ldc, rows, columns))
            function, scratch_bytes = define_subtraction(self._launcher, product)
            self.b.call(function, b, a, c, n, done, k, self.array(U8, scratch_bytes))
        with self.b.only_if(self.b.integer(m - done) > 0):
            rest_of_a = a.after(done * (1 if trans[0] == "N" else lda)), lda
            rest_of_c = c.after(done), ldc
            minus_one, one = map(self.scalar, (-1, 1))
            self.call("gemm", *trans, m - done, n, k, minus_one, *rest_of_a, b, ldb, one, *rest_of_c)

    def reflect(self, trans: str, reflectors: Element, by: _PanelColumns, panel: _PanelColumns) -> None:
        work = self.array(self.problem.dtype, self.width**2), self.width
        sizes = self.m - by.start, panel.width, by.width
        arrays = *self.at(by.start, by.start, reflectors), *self.triangle(by), *self.at(by.start, panel.start)
        self.call("larfb", "L", trans, "F", "C", *sizes, *arrays, *work)


def _width(problem: LapackProblem) -> int:
    return next(width for size, width in _WIDTHS if min(problem.sizes) >= size)


def _solves_for_a_column(problem: LapackProblem) -> bool:
    """Then `trsm` would copy the whole triangle for nothing. `trsv` would not, but it skips a NaN that meets a zero."""
    return not problem.is_from_right and problem.right_hand_sides == 1


def applies(problem: LapackProblem) -> bool:
    if problem.name == "trsm":
        is_worth_it = problem.right_hand_sides > _width(problem) or _solves_for_a_column(problem)
        return problem.batch == 1 and problem.operands[0].size > 0 and is_worth_it
    has_reflectors = problem.name != "orgqr" or problem.operands[1].size > 0
    least = _LEAST_SIZE.get(problem.name)
    return problem.batch == 1 and least is not None and min(problem.sizes) >= least and has_reflectors


def emit(launcher: Launcher, problem: LapackProblem, pointers: Pointers) -> None:
    width = _width(problem)
    has_triangles = problem.name in ("geqrf", "orgqr")
    shared = launcher.shared_scratch(Extent(problem.dtype, width, problem.sizes[1]).nbytes * has_triangles)

    def each(write: Callable[[_Panels, Subscript], None], count: int, work: int = 0, turn: Pointers = ()) -> None:
        """`write(panels, number)` for each number below `count`."""

        def define() -> Task:
            b = KernelBuilder(launcher.unit.machine)
            with serial_blas(launcher.unit, b), b.tiles({0: count}) as numbers:
                write(_Panels(launcher, b, problem), numbers[0])
            return launcher.define(b.task(write.__name__.strip("_")))

        task = launcher.once((problem, write), define)
        launcher.launch(task.name, [*pointers, shared, *turn], count, True, task.scratch_bytes, work)

    if problem.name == "trsm":
        return each(_solve, ceil_div(problem.right_hand_sides, width), problem.work)
    count = ceil_div(problem.sizes[1], width)
    if problem.name == "orgqr":
        each(_gather_reflectors, ceil_div(problem.operands[1].rows, width))
        return each(_multiply_reflectors, count, problem.work)
    each(_copy, count)
    steps = ceil_div(min(problem.sizes), width)
    for turn in launcher.rounds(-1, steps):
        each(_advance, count, problem.work // count, [turn])
    if problem.name == "getrf" and steps > 1:
        each(_swap_finished_rows, steps - 1)


def _copy(x: _Panels, number: Subscript) -> None:
    panel = x.span(number)
    x.b.copy(x.at(0, panel.start, x.operands[0])[0], x.at(0, panel.start)[0], panel.width * x.m)
    if x.problem.name != "geqrf":
        with x.b.only_if(x.b.integer(number).equals(0)):
            x.b.put(x.results[-1], 0)


def _advance(x: _Panels, tile: Subscript) -> None:
    """In round k, panel k is applied to each later one. Panel k + 1 is then factored while the others are updated."""
    b = x.b
    update, factor = _STEPS[x.problem.name]
    steps = min(x.m, x.n)
    count = ceil_div(x.n, x.width)
    half = (count + 1) // 2  # threads start from the first index and from the middle: give them alternate panels
    index = b.integer(tile)
    turn = b.load(x.round)
    number = turn + 1 + (index < half).select(index * 2, (index - half) * 2 + 1)
    with b.only_if(number < count):
        panel = x.span(number.as_index())
        with b.only_if(turn >= 0):
            update(x, x.span(turn.as_index(), steps), panel)
        with b.only_if(index.equals(0) & (b.integer(panel.start) < steps)):
            factor(x, panel)


def _factor_lu(x: _Panels, panel: _PanelColumns) -> None:
    pivots = x.result(1)
    first = x.results[1].after(panel.start)
    x.call("getrf", x.m - panel.start, panel.width, *x.at(panel.start, panel.start), first, info := x.integer())
    x.note_failure(info, panel)
    for row in x.b.span(panel.start, x.b.least(panel.stop, x.m)):
        pivots[row] = pivots[row].real + x.b.integer(panel.start, S32)


def _update_lu(x: _Panels, by: _PanelColumns, panel: _PanelColumns) -> None:
    one = x.scalar(1)
    top = x.at(by.start, panel.start)
    x.call("laswp", panel.width, *x.at(0, panel.start), by.start + 1, by.stop, x.results[1], 1)
    x.call("trsm", "L", "L", "N", "U", by.width, panel.width, one, *x.at(by.start, by.start), *top)
    arrays = x.at(by.stop, by.start), top, x.at(by.stop, panel.start)
    x.subtract("NN", (x.m - by.stop, panel.width, by.width), (x.m, x.width, x.width), *arrays)


def _swap_finished_rows(x: _Panels, number: Subscript) -> None:
    panel = x.span(number)
    x.call("laswp", panel.width, *x.at(0, panel.start), panel.stop + 1, min(x.m, x.n), x.results[1], 1)


def _in_triangle(x: _Panels, row: Subscript, column: Subscript) -> Submatrix:
    """An upper factor is worked on as the transpose of a lower one."""
    return x.at(row, column) if x.problem.letter("uplo") == "L" else x.at(column, row)


def _factor_cholesky(x: _Panels, panel: _PanelColumns) -> None:
    uplo = x.problem.letter("uplo")
    corner = x.at(panel.start, panel.start)
    x.call("potrf", uplo, panel.width, *corner, info := x.integer())
    x.note_failure(info, panel)
    rest = x.n - panel.stop
    side, *sizes = ("R", rest, panel.width) if uplo == "L" else ("L", panel.width, rest)
    below = _in_triangle(x, panel.stop, panel.start)
    x.call("trsm", side, uplo, x.adjoint, "N", *sizes, x.scalar(1), *corner, *below)


def _update_cholesky(x: _Panels, by: _PanelColumns, panel: _PanelColumns) -> None:
    uplo = x.problem.letter("uplo")
    one, minus_one = map(x.scalar, (1, -1))
    beside, below = (_in_triangle(x, row, by.start) for row in (panel.start, panel.stop))
    trans = "N" if uplo == "L" else x.adjoint
    x.call("syrk", uplo, trans, panel.width, by.width, minus_one, *beside, one, *x.at(panel.start, panel.start))
    rest = x.n - panel.stop
    target = _in_triangle(x, panel.stop, panel.start)
    if uplo == "L":
        x.subtract("N" + x.adjoint, (rest, panel.width, by.width), (x.n, x.width, x.width), below, beside, target)
    else:
        x.subtract(x.adjoint + "N", (panel.width, rest, by.width), (x.width, x.n, x.width), beside, below, target)


def _factor_qr(x: _Panels, panel: _PanelColumns) -> None:
    rows = x.m - panel.start
    count = x.b.least(rows, panel.width)
    first, _ = triangle = x.triangle(panel)
    work = x.array(x.problem.dtype, x.width**2)
    x.call("geqrt", rows, panel.width, count, *x.at(panel.start, panel.start), *triangle, work, x.integer())
    t = Matrix(x.b, Extent(x.problem.dtype, x.width, x.width), first)
    taus = x.result(1)
    for j in x.b.span(0, count):
        taus[panel.start + j] = t[j, j]


def _update_qr(x: _Panels, by: _PanelColumns, panel: _PanelColumns) -> None:
    x.reflect(x.adjoint, x.results[0], by, panel)


_STEPS = {
    "getrf": (_update_lu, _factor_lu),
    "potrf": (_update_cholesky, _factor_cholesky),
    "geqrf": (_update_qr, _factor_qr),
}


def _gather_reflectors(x: _Panels, number: Subscript) -> None:
    panel = x.span(number, x.problem.operands[1].rows)
    taus = x.operands[1].after(panel.start)
    reflectors = x.at(panel.start, panel.start, x.operands[0])
    x.call("larft", "F", "C", x.m - panel.start, panel.width, *reflectors, taus, *x.triangle(panel))


def _multiply_reflectors(x: _Panels, index: Subscript) -> None:
    """Columns of the identity, which later reflectors than their own leave alone. So the last panel costs most."""
    number = ceil_div(x.n, x.width) - 1 - index
    panel = x.span(number)
    reflectors = x.problem.operands[1].rows
    x.b.clear(x.at(0, panel.start)[0], panel.width * x.m)
    q = x.result(0)
    for j in x.b.span(panel.start, panel.stop):
        q[j, j] = 1
    for earlier in x.b.span(0, x.b.least(number + 1, ceil_div(reflectors, x.width)), backwards=True):
        x.reflect("N", x.operands[0], x.span(earlier, reflectors), panel)


def _solve(x: _Panels, number: Subscript) -> None:
    """For some of the right-hand sides. Each block of unknowns takes off the terms of all that are known by then."""
    side, uplo, trans, _ = letters = list(map(x.problem.letter, ("side", "uplo", "trans_x", "diag")))
    n, _ = x.problem.sizes
    panel = x.span(number, x.problem.right_hand_sides)
    order = 1 if side == "L" else -1  # from the right, rows and columns change places
    backwards = ((uplo == "L") == (trans == "N")) != (side == "L")

    def in_triangle(row: Subscript, column: Subscript) -> Submatrix:
        row, column = (row, column)[:: order if trans == "N" else -order]
        return x.operands[0].after(column * n + row), n

    def unknowns(first: Subscript, matrix: Element | None = None) -> Submatrix:
        row, column = (first, panel.start)[::order]
        return x.at(row, column, matrix)

    x.call("lacpy", "A", *(n, panel.width)[::order], *unknowns(0, x.operands[1]), *unknowns(0))
    for block in x.b.span(0, ceil_div(n, _SOLVED_ROWS), backwards):
        start = block * _SOLVED_ROWS
        stop = x.b.least(start + _SOLVED_ROWS, n)
        known, count = (stop, n - stop) if backwards else (0, start)
        sizes = (stop - start, panel.width)[::order]
        factors = (in_triangle(start, known), unknowns(known))[::order]
        if _solves_for_a_column(x.problem):
            vectors = unknowns(known)[0], 1, x.scalar(1), unknowns(start)[0], 1
            stored = (stop - start, count)[:: 1 if trans == "N" else -1]
            x.call("gemv", trans, *stored, x.scalar(-1), *factors[0], *vectors)
        else:
            most = (*(_SOLVED_ROWS, x.width)[::order], n)
            x.subtract((trans + "N")[::order], (*sizes, count), most, *factors, unknowns(start))
        x.call("trsm", *letters, *sizes, x.scalar(1), *in_triangle(start, start), *unknowns(start))
