"""Eigenproblems and singular values of small matrices, by Jacobi's rotations, which need no branch for each matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..llvm.writer import Value
from .groups import Group
from .matrices import Index, Matrix, Transposed, transposed_if
from .numbers import Number, choose, larger, sqrt, with_sign
from .problems import Part

_MOST_SWEEPS = 30  # convergence is quadratic, and ten are rarely needed


class _Rotation(NamedTuple):
    """[[cosine, sine], [-sine*, cosine]]. It moves `shift` from the first diagonal element to the second."""

    cosine: Value
    sine: Number
    shift: Value

    @staticmethod
    def clearing(first: Value, corner: Number, second: Value, needed: Value) -> _Rotation:
        """For [[first, corner], [corner*, second]]. Where it is not needed, it changes no value."""
        gap = second - first
        square = corner.squared()
        ratio = needed.select(with_sign(gap.like(2), gap) / (abs(gap) + sqrt(gap * gap + square * 4.0)), 0)
        tangent = corner * ratio
        cosine = 1.0 / sqrt(tangent.squared() + 1.0)
        return _Rotation(cosine, tangent * cosine, square * ratio)

    def of(self, x: Number, y: Number) -> tuple[Number, Number]:
        """Two elements of one row."""
        return (x * self.cosine).minus_product(self.sine.conjugate(), y), (y * self.cosine).plus_product(self.sine, x)


def eigh(group: Group) -> None:
    loops = group.loops
    n, _ = group.problem.sizes
    given = transposed_if(group.problem.letter("uplo") == "U", group.operand(0))
    a = group.spare(group.problem.operands[0])
    values = group.result(1)
    vectors = group.result(0) if group.problem.results[0].is_read else None
    group.result(2)[0] = 0
    group.may_be_unsure()
    both = transposed_if(group.problem.letter("uplo") == "U", a)
    for j in loops.span(0, n):
        a[j, j] = given[j, j].real
        for i in loops.span(j + 1, n):
            both[i, j] = given[i, j]
            both[j, i] = given[i, j].conjugate()
    scale = _normalize(group, a)
    if vectors:
        for at in vectors.positions():
            vectors[at] = 0
        for j in loops.span(0, n):
            vectors[j, j] = 1

    def rotate(p: Index, q: Index) -> Value:
        first, second = a[p, p].real, a[q, q].real
        needed = _matters(group, a[p, q], first, second)
        rotation = _Rotation.clearing(first, a[p, q], second, needed)
        for k in loops.span(0, n):
            a[k, p], a[k, q] = x, y = rotation.of(a[k, p], a[k, q])
            a[p, k] = x.conjugate()
            a[q, k] = y.conjugate()
            if vectors:
                vectors[k, p], vectors[k, q] = rotation.of(vectors[k, p], vectors[k, q])
        a[p, p] = first - rotation.shift
        a[q, q] = second + rotation.shift
        a[p, q] = a[q, p] = 0
        return needed

    _sweep(group, n, rotate)
    for j in loops.span(0, n):
        values[j] = a[j, j].real * scale
    _sort(group, values, vectors, descending=False)


def singular_values(group: Group) -> None:
    """Rotates pairs of columns until all are orthogonal. Their lengths are the values."""
    loops = group.loops
    m, n = group.problem.sizes
    if group.problem.results[0].is_read:
        group.result(0, start_from=0)
    matrix = group.spare_copy(0)
    values = group.result(1)
    group.result(4)[0] = 0
    group.may_be_unsure()
    scale = _normalize(group, matrix)
    a = transposed_if(m < n, matrix)
    zero = matrix.number(0)

    def squared_length(j: Index) -> Value:
        return loops.total(0, a.rows, zero.real, lambda i: a[i, j].squared())

    def rotate(p: Index, q: Index) -> Value:
        first, second = squared_length(p), squared_length(q)
        corner = loops.minus_dot(zero, 0, a.rows, lambda i: (-a[i, p].conjugate(), a[i, q]))
        needed = _matters(group, corner, first * float(4 * a.rows), second)  # a dot has rounding errors of its own
        rotation = _Rotation.clearing(first, corner, second, needed)
        for i in loops.span(0, a.rows):
            a[i, p], a[i, q] = rotation.of(a[i, p], a[i, q])
        return needed

    _sweep(group, a.columns, rotate)
    for j in loops.span(0, a.columns):
        values[j] = sqrt(squared_length(j)) * scale
    _sort(group, values, None, descending=True)
    group.expect(values[a.columns - 1].real > values[0].real * group.noise)


def _normalize(group: Group, a: Matrix) -> Value:
    """Divide by a power of two, so that no square overflows. Gives that power."""
    total = group.loops.total(0, a.rows * a.columns, a.number(0).real, lambda at: a[at].size())
    total = total.equals(0).select(1, total)
    group.expect_invertible(total * float(group.limits.eps))
    group.expect_invertible(total)
    power = (total.bits & -(1 << group.limits.nmant)).as_float()
    inverse = 1.0 / power
    for at in a.positions():
        a[at] = a[at] * inverse
    return power


def _matters(group: Group, corner: Number, first: Value, second: Value) -> Value:
    """Whether an element off the diagonal is more than a rounding error beside its two on the diagonal."""
    eps = float(group.limits.eps)
    return corner.squared() > larger(abs(first * second) * (eps / 2) ** 2, first.like(float(group.limits.tiny) / eps))


def _pairs(group: Group, n: int) -> Iterator[tuple[Index, Index]]:
    for p in group.loops.span(0, n - 1):
        for q in group.loops.span(p + 1, n):
            yield p, q


def _sweep(group: Group, n: int, rotate: Callable[[Index, Index], Value]) -> None:
    """Over all pairs, until no lane needs a rotation."""
    f = group.loops.f
    moved = group.spare(Part(group.problem.real, 1))
    done = f.label("converged")
    group.flush()
    with f.scope(), f.loop(0, _MOST_SWEEPS, name="sweep"):
        moved[0] = 0
        for p, q in _pairs(group, n):
            moved[0] = rotate(p, q).select(1, moved[0].real)
        unsettled = (moved[0].real > 0).any()
        group.flush()
        f.branch(unsettled, again := f.label("again"), done)
        f.begin(again)
    f.jump(done)
    f.begin(done)
    group.expect(moved[0].real.equals(0))


def _sort(group: Group, values: Matrix, vectors: Matrix | Transposed | None, descending: bool) -> None:
    for p, q in _pairs(group, values.rows):
        x, y = values[p], values[q]
        swaps = x.real < y.real if descending else x.real > y.real
        values[p] = choose(swaps, y, x)
        values[q] = choose(swaps, x, y)
        if vectors:
            for k in group.loops.span(0, vectors.rows):
                x, y = vectors[k, p], vectors[k, q]
                vectors[k, p] = choose(swaps, y, x)
                vectors[k, q] = choose(swaps, x, y)
