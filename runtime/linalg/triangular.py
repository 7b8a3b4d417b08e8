"""Triangular solves. The lanes hold either the members of a batch, or the right-hand sides of one member."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir.types.layout import ceil_div
from ...ir.values.memory import aligned_size
from ..codegen.numbers import Numeric
from ..llvm.abi import TASK
from ..llvm.conversions import register_type
from ..llvm.primitives import copy
from ..llvm.writer import Function, Unit, Value
from . import packing
from .groups import MatrixGroup, move
from .matrices import Loops, Matrix, Subscript, Transposed, transposed_if
from .problems import Extent, LapackProblem, ProblemTask

_SUMS = 12  # real ones at a time, which leaves four of sixteen registers for their terms
_MOST_ROWS = 8  # at a time
_MOST_BYTES = 1 << 21  # of a triangle that each panel reads afresh
_MOST_VECTORS = 3  # across a panel


def solve(group: MatrixGroup) -> None:
    a = group.operand(0)
    solution = group.result(0, start_from=1)
    b = transposed_if(_is_from_right(group.problem), solution)
    group.may_be_unsure()
    for column in group.loops.span(0, b.columns):
        _substitute(group.loops, group.problem, a, b, [column])
    group.expect_finite(solution)


def _is_from_right(problem: LapackProblem) -> bool:
    return problem.letter("side") == "R"


def right_hand_sides(problem: LapackProblem) -> int:
    b = problem.operands[1]
    return b.rows if _is_from_right(problem) else b.columns


def _substitute(
    loops: Loops, problem: LapackProblem, triangle: Matrix, b: Matrix | Transposed, columns: Sequence[Subscript]
) -> None:
    """Solves for these columns of `b`, a few rows at a time. A solve from the right is that of the transposes.

    A row's `turn` is its place in the order of solving, which is from the last row up if the triangle is upper. Of 14
    rows, 3 at a time, turns 0 and 1 go first. Turns 2 to 4 then take off the terms of all earlier turns in one loop,
    which reads each known value once for the three, and lastly their terms in each other, written out.
    """
    flipped = (problem.letter("trans_x") != "N") != _is_from_right(problem)
    a = transposed_if(flipped, triangle)
    backwards = (problem.letter("uplo") == "L") == flipped
    parts = 2 if problem.is_complex else 1
    height = a.rows if loops.unrolled else max(min(_SUMS // (parts * len(columns)), a.rows // 4, _MOST_ROWS), 1)

    def row(turn: Subscript) -> Subscript:
        return a.rows - 1 - turn if backwards else turn

    def entry(turn: Subscript, earlier: Subscript) -> Numeric:
        found = a[row(turn), row(earlier)]
        return found.conjugate() if problem.letter("trans_x") == "C" else found

    def solve_rows(first: Subscript, count: int) -> None:
        places = [(first + at, column) for at in range(count) for column in columns]
        sums = [b[row(turn), column] for turn, column in places]

        def subtract(earlier: Subscript, sums: Sequence[Numeric]) -> list[Numeric]:
            known = [b[row(earlier), column] for column in columns]
            factors = [entry(first + at, earlier) for at in range(count)]
            terms = [(factor, x) for factor in factors for x in known]
            return [total.minus_product(*term) for total, term in zip(sums, terms)]

        sums = loops.fold_numbers(0, first, sums, subtract)
        for at in range(count):
            turn = first + at
            factors = [entry(turn, first + earlier) for earlier in range(at)]
            scale = entry(turn, turn).reciprocal() if problem.letter("diag") == "N" else None
            for number, column in enumerate(columns):
                own = at * len(columns) + number
                for factor, known in zip(factors, sums[number :: len(columns)]):
                    sums[own] = sums[own].minus_product(factor, known)
                sums[own] = sums[own] * scale if scale else sums[own]
                b[row(turn), column] = sums[own]

    odd = a.rows % height
    solve_rows(0, odd)
    for block in loops.span(0, a.rows // height):
        solve_rows(block * height + odd, height)


class _PanelCut(NamedTuple):
    """How the right-hand sides are cut. The last vector overlaps the one before, if they do not come out even."""

    lanes: int
    vectors: int  # across one panel
    number: int

    @staticmethod
    def of(unit: Unit, problem: LapackProblem) -> _PanelCut:
        sides = right_hand_sides(problem)
        lanes = min(unit.vector_bytes // problem.real.itemsize, 1 << sides.bit_length() - 1)
        lanes = lanes if lanes * problem.real.itemsize >= packing.BLOCK_BYTES else 1
        vectors = ceil_div(sides, lanes)
        number = ceil_div(vectors, ceil_div(_MOST_VECTORS, 2 if problem.is_complex else 1))
        return _PanelCut(lanes, ceil_div(vectors, number), number)


def suits_panels(problem: LapackProblem) -> bool:
    return problem.name == "trsm" and problem.results[0].size > 0 and problem.operands[0].nbytes <= _MOST_BYTES


def write_panels(unit: Unit, problem: LapackProblem) -> ProblemTask:
    """A task with an index for each panel of each member."""
    f = Function(unit, "trsm", TASK)
    arguments, start, stop, scratch = f.parameters
    pointers = problem.pointers(arguments)
    loops = Loops(f)
    lanes, vectors, panels = _PanelCut.of(unit, problem)
    n, _ = problem.sizes
    shape = Extent(problem.dtype, n, vectors)
    for index in loops.span(start, stop):
        a, b, solution = problem.member(pointers, index // panels)
        first = index % panels * (vectors * lanes)
        _move_panel(loops, problem, b, first, lanes, vectors, scratch, inwards=True)
        _substitute(
            loops, problem, Matrix(loops, problem.operands[0], a), Matrix(loops, shape, scratch, lanes), range(vectors)
        )
        _move_panel(loops, problem, solution, first, lanes, vectors, scratch, inwards=False)
    f.do("ret void")
    return ProblemTask(f.name, problem.batch * panels, aligned_size(shape.nbytes * lanes))


def _move_panel(
    loops: Loops, problem: LapackProblem, b: Value, first: Value, lanes: int, vectors: int, panel: Value, inwards: bool
) -> None:
    f = loops.f
    n, _ = problem.sizes
    sides = right_hand_sides(problem)
    size = problem.dtype.itemsize
    for vector in loops.span(0, vectors):
        side = loops.least(first + vector * lanes, sides - lanes)
        packed = panel.offset(vector * (n * lanes * size))
        if _is_from_right(problem):
            for i in loops.span(0, n):
                _move_row(problem, b.offset((i * sides + side) * size), packed.offset(i * lanes * size), lanes, inwards)
        elif lanes > 1:
            mover = packing.pack if inwards else packing.unpack
            move(mover, problem.dtype, n, lanes, b.offset(side * (n * size)), packed, f.value("i64", lanes))
        else:
            column = b.offset(side * (n * size))
            copy(*((column, packed) if inwards else (packed, column)), n * size)


def _move_row(problem: LapackProblem, row: Value, packed: Value, lanes: int, inwards: bool) -> None:
    """Adjacent elements. Packed, their real parts come before their imaginary ones."""
    f = row.function
    parts = 2 if problem.is_complex else 1
    picks = [lane * parts + part for part in range(parts) for lane in range(lanes)]
    source, target = (row, packed) if inwards else (packed, row)
    numbers = f.load(source, register_type(problem.real), len(picks))
    if parts > 1:
        numbers = numbers.shuffle(picks if inwards else sorted(range(len(picks)), key=picks.__getitem__))
    f.store(target, numbers)
