"""QR of one tall, thin matrix. It has too few columns to share out, so the threads take pieces of its rows.

Each reflector takes one round. A short serial task adds up the pieces' dot products, and works out the multiple of the
reflector that each column loses. One pass over the rows then subtracts that, and takes the next round's dot products
on the way. The pieces depend on the sizes alone, so the results do not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...ir import ops
from ...ir.plan.machine import Machine
from ...ir.types.dtypes import F64, S64
from ...ir.types.layout import ceil_div
from ..codegen.launcher import Launcher, Pointers
from ..loops.affine import Element, Index
from ..loops.kernels import KernelBuilder, Local, Subscript, argument
from ..loops.nodes import Task
from .problems import LapackProblem

_PIECE = 1024  # rows. Three columns of them stay in the first-level cache.
_LEAST_ROWS = 8 * _PIECE  # with fewer, one core keeps the matrix in its cache
_MOST_COLUMNS = 96  # with more, panels of them are quicker
_COST = 2  # of an element in a round, in which half of the columns take part on average
_VECTORS = 4  # in each step of a dot product, so that they need not wait for each other


def applies(problem: LapackProblem) -> bool:
    if problem.name not in ("geqrf", "orgqr") or problem.batch != 1 or problem.is_complex:
        return False
    m, n = problem.sizes
    return m >= _LEAST_ROWS and 1 < n <= _MOST_COLUMNS and (problem.name == "geqrf" or problem.operands[1].rows == n)


def emit(launcher: Launcher, problem: LapackProblem, pointers: Pointers) -> None:
    m, n = problem.sizes
    pieces = ceil_div(m, _PIECE)
    shared = launcher.shared_scratch((1 + pieces) * n * problem.dtype.itemsize)

    def run(write: Callable[[_Round], None], tiles: int, turn: Pointers = ()) -> None:
        def define() -> Task:
            b = _Round(launcher.unit.machine, problem)
            with b.tiles({0: tiles}) as numbers:
                b.piece = numbers[0]
                write(b)
            return launcher.define(b.task(write.__name__.strip("_")))

        task = launcher.once((problem, write), define)
        launcher.launch(task.name, [*pointers, shared, *turn], tiles, tiles > 1, work=_COST * m * n * (tiles > 1))

    if problem.name == "geqrf":
        run(_start, pieces)
    prepare, apply = (_find_reflector, _reflect) if problem.name == "geqrf" else (_take_reflector, _multiply)
    for turn in launcher.rounds(0, n):
        run(prepare, 1, [turn])
        run(apply, pieces, [turn])


class _Round(KernelBuilder):
    """A task whose arguments are the operands, the results, shared memory, and the number of the round."""

    piece: Index

    def __init__(self, machine: Machine, problem: LapackProblem) -> None:
        super().__init__(machine)
        self.m, self.n = problem.sizes
        parts = problem.member(0)
        self.dtype = problem.dtype
        self.taus = parts[2 if problem.name == "geqrf" else 1]
        self.amounts = argument("shared", len(parts), self.dtype)  # for each column
        self._operand = parts[0]
        self._result = parts[len(problem.operands)]
        self._round = argument("round", len(parts) + 1, S64)

    def turn(self) -> Index:
        return self.load(self._round).as_index()

    def given(self, row: Subscript, column: Subscript) -> Local:
        return self.load(self._operand.after(column * self.m + row))

    def at(self, row: Subscript, column: Subscript) -> Element:
        return self._result.after(column * self.m + row)

    def rows_from(self, row: Subscript) -> tuple[Subscript, Subscript]:
        """The start and the stop of those in this task's piece."""
        first = self.piece * _PIECE
        return first - self.least(first - row, 0), self.least(first + _PIECE, self.m)

    def rewrite(
        self, row: Subscript, column: Index, new: Callable[[Index], Local], by: Callable[[Index], Local]
    ) -> None:
        """A column from a row on. The piece's part of its dot product with `by` is kept for the next round."""

        def step(i: Index, total: Local) -> Local:
            self.put(self.at(i, column), x := new(i))
            return x.multiply_add(by(i), total)

        lanes = _VECTORS * self.machine.vector_bytes // self.dtype.itemsize
        self.put(self._dots(self.piece, column), self.reduce(ops.add, self.dtype, *self.rows_from(row), lanes, step))

    def dot(self, column: Subscript) -> Local:
        """In f64, as all that the serial tasks compute."""
        pieces = ceil_div(self.m, _PIECE)
        return self.total(0, pieces, self.number(F64, 0), lambda piece: self.load(self._dots(piece, column)).to(F64))

    def _dots(self, piece: Subscript, column: Subscript) -> Element:
        return self.amounts.after((piece + 1) * self.n + column)


def _start(b: _Round) -> None:
    for k in b.span(0, b.n):
        with b.only_if(b.integer(b.piece).equals(0)):
            b.put(b.at(0, k), b.given(0, k))
        b.rewrite(1, k, lambda i, k=k: b.given(i, k), lambda i: b.given(i, 0))


def _find_reflector(b: _Round) -> None:
    """It is I - tau v v*, where v is 1 at row j and `scale` times column j below. This updates rows j and j + 1."""
    j = b.turn()
    limits = np.finfo(b.dtype)
    head = b.load(b.at(j, j)).to(F64)
    rest = b.dot(j)
    is_sure = rest > float(limits.tiny / limits.eps**3)  # that no square underflowed. If not, a NaN calls LAPACK in.
    diagonal = is_sure.select(-head.multiply_add(head, rest).sqrt().with_sign_of(head), math.nan)
    tau = (diagonal - head) / diagonal
    scale = 1.0 / (head - diagonal)
    below = b.load(b.at(j + 1, j)) * scale.to(b.dtype)
    for place, value in {b.at(j, j): diagonal, b.at(j + 1, j): below, b.taus.after(j): tau}.items():
        b.put(place, value.to(b.dtype))
    b.put(b.amounts.after(j), scale.to(b.dtype))
    for k in b.span(j + 1, b.n):
        top = b.load(b.at(j, k))
        amount = (scale.multiply_add(b.dot(k), top.to(F64)) * tau).to(b.dtype)
        b.put(b.amounts.after(k), amount)
        b.put(b.at(j, k), top - amount)
        b.put(b.at(j + 1, k), b.load(b.at(j + 1, k)) - below * amount)


def _reflect(b: _Round) -> None:
    j = b.turn()
    scale = b.load(b.amounts.after(j))
    for i in b.by_vectors(*b.rows_from(j + 2), b.machine.vector_bytes // b.dtype.itemsize):
        b.put(b.at(i, j), b.load(b.at(i, j)) * scale)
    for k in b.span(j + 1, b.n):
        factor = -b.load(b.amounts.after(k))

        def reflected(i: Index, k: Index = k, factor: Local = factor) -> Local:
            return b.load(b.at(i, j)).multiply_add(factor, b.load(b.at(i, k)))

        b.rewrite(j + 2, k, reflected, lambda i: b.load(b.at(i, j + 1)))


def _take_reflector(b: _Round) -> None:
    """Q is built from the last reflector back. Until round j, its row j and its column j are the identity's."""
    j = b.n - 1 - b.turn()
    tau = b.load(b.taus.after(j))
    b.put(b.amounts.after(j), tau)
    b.put(b.at(j, j), -tau + 1)
    for k in b.span(j + 1, b.n):
        dot = b.dot(k) + (b.given(j + 1, j) * b.load(b.at(j + 1, k))).to(F64)  # the last pass began below that row
        b.put(b.amounts.after(k), amount := dot.to(b.dtype) * tau)
        b.put(b.at(j, k), -amount)


def _multiply(b: _Round) -> None:
    j = b.n - 1 - b.turn()
    following = 0 - b.least(1 - j, 0)  # the last round has none
    for k in b.span(j, b.n):
        factor = -b.load(b.amounts.after(k))
        is_new = b.integer(k - j).equals(0)

        def reflected(i: Index, k: Index = k, factor: Local = factor, is_new: Local = is_new) -> Local:
            return b.given(i, j).multiply_add(factor, is_new.select(0, b.load(b.at(i, k))))

        b.rewrite(j + 1, k, reflected, lambda i: b.given(i, following))
