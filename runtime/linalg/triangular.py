"""Triangular solves. The lanes hold either the members of a batch, or the right-hand sides of one member."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.types.layout import ceil_div
from ..codegen.numbers import Numeric
from ..llvm.unit import Unit
from ..loops.affine import Element, Index
from ..loops.kernels import KernelBuilder, Subscript
from ..loops.nodes import Task, compute
from .groups import MatrixGroup
from .matrices import BLOCK_BYTES, Matrix, Transposed, Triangle, fold_numbers, move_members, transposed_if
from .problems import Extent, LapackProblem

_SUMS = 12  # real ones at a time, which leaves four of sixteen registers for their terms
_MOST_ROWS = 8  # at a time
_MOST_BYTES = 1 << 21  # of a triangle that each panel reads afresh
_MOST_VECTORS = 3  # across a panel


def solve(group: MatrixGroup) -> None:
    a = group.operand(0)
    solution = group.result(0, start_from=1)
    b = transposed_if(group.problem.is_from_right, solution)
    for column in group.loops.span(0, b.columns):
        _substitute(group.loops, group.problem, a, b, [column])
    group.expect_finite(solution)


def _substitute(
    loops: KernelBuilder, problem: LapackProblem, a: Matrix, b: Matrix | Transposed, columns: Sequence[Subscript]
) -> None:
    """Solves for these columns of `b`, a few rows at a time.

    Of 14 rows, 3 at a time, turns 0 and 1 go first. Turns 2 to 4 then take off the terms of all earlier turns in one
    loop, which reads each known value once for the three, and lastly their terms in each other, written out.
    """
    triangle = Triangle(problem, a)
    row = triangle.row
    entry = triangle.entry
    parts = 2 if problem.is_complex else 1
    height = a.rows if loops.unrolls else max(min(_SUMS // (parts * len(columns)), a.rows // 4, _MOST_ROWS), 1)

    def solve_rows(first: Subscript, count: int) -> None:
        places = [(first + at, column) for at in range(count) for column in columns]
        sums = [b[row(turn), column] for turn, column in places]

        def subtract(earlier: Subscript, sums: Sequence[Numeric]) -> list[Numeric]:
            known = [b[row(earlier), column] for column in columns]
            factors = [entry(first + at, earlier) for at in range(count)]
            terms = [(factor, x) for factor in factors for x in known]
            return [total.minus_product(*term) for total, term in zip(sums, terms)]

        sums = fold_numbers(loops, 0, first, sums, subtract)
        for at in range(count):
            turn = first + at
            factors = [entry(turn, first + earlier) for earlier in range(at)]
            scale = None if triangle.has_ones else entry(turn, turn).reciprocal()
            for number, column in enumerate(columns):
                own = at * len(columns) + number
                for factor, known in zip(factors, sums[number :: len(columns)]):
                    sums[own] = sums[own].minus_product(factor, known)
                sums[own] = sums[own] * scale if scale else sums[own]
                b[row(turn), column] = sums[own]

    if odd := a.rows % height:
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
        sides = problem.right_hand_sides
        lanes = min(unit.vector_bytes // problem.real.itemsize, 1 << sides.bit_length() - 1)
        lanes = lanes if lanes * problem.real.itemsize >= BLOCK_BYTES else 1
        vectors = ceil_div(sides, lanes)
        number = ceil_div(vectors, ceil_div(_MOST_VECTORS, 2 if problem.is_complex else 1))
        return _PanelCut(lanes, ceil_div(vectors, number), number)


def suits_panels(problem: LapackProblem) -> bool:
    return problem.name == "trsm" and problem.results[0].size > 0 and problem.operands[0].nbytes <= _MOST_BYTES


def panels_task(unit: Unit, problem: LapackProblem) -> Task:
    """It has a tile for each panel of each member."""
    loops = KernelBuilder(unit.machine)
    lanes, vectors, panels = _PanelCut.of(unit, problem)
    shape = Extent(problem.dtype, problem.sizes[0], vectors)
    panel = Matrix(loops, shape, loops.scratch(shape.dtype, shape.size * lanes), lanes)
    with loops.tiles({0: problem.batch, 1: panels}) as numbers, loops.side_by_side(lanes):
        a, b, solution = problem.member(numbers[0])
        first = numbers[1] * (vectors * lanes)
        _move_panel(unit, loops, problem, "in", b, first, panel)
        _substitute(loops, problem, Matrix(loops, problem.operands[0], a), panel, range(vectors))
        _move_panel(unit, loops, problem, "out", solution, first, panel)
    return loops.task("trsm", problem.batch * problem.work // 2)


def _move_panel(
    unit: Unit, loops: KernelBuilder, problem: LapackProblem, direction: str, b: Element, first: Index, panel: Matrix
) -> None:
    lanes = loops.lanes
    sides = problem.right_hand_sides
    for vector in loops.span(0, panel.columns):
        side = loops.least(first + vector * lanes, sides - lanes)
        if not problem.is_from_right:
            packed = panel.first.after(vector * (panel.rows * lanes))
            move_members(unit, loops, direction, b.after(side * panel.rows), packed, panel.rows, lanes)
            continue
        for i in loops.span(0, panel.rows):
            element = b.after(i * sides + side + loops.lane)
            if direction == "in":
                panel[i, vector] = Numeric(map(loops.load, element.parts()))
            else:
                parts = [part.expression for part in panel[i, vector].parts]
                loops.store([element], [compute(ops.complex_, b.dtype, *parts)] if problem.is_complex else parts)
