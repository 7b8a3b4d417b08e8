"""A large array as a formula: elementwise ops on stored parts, with no reshape, transpose or broadcast between them.

Take weights of four bits, two to a byte, with a scale for each group of 32:

    reshape(f32(reshape(stack([w & 15, w >> 4], -1), [512, 8, 32])) * scales[512, 8, 1], [512, 256])

Going from the result to its sources, we split its axes wherever a reshape or a concatenate does: into [512, 8, 16, 2].
Each part then has some of those axes, and is repeated along the others:

    f32((w[512, 8, 16, 1] >> shifts[1, 1, 1, 2]) & 15) * scales[512, 8, 1, 1]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.regions import scalar_constant
from ...ir.core.registry import Op
from ...ir.expansions.building import reshaped, spread, transposed
from ...ir.ops.products import DotAxes, accumulator_type, dot_axes
from ...ir.program.trace import Trace, Value
from ...ir.types.convert import convert
from ...ir.types.dtypes import BITS, KIND, DType
from ...ir.values.literal import Literal

MOVES = (ops.reshape, ops.transpose, ops.broadcast)
_LARGE_MATRIX = 1 << 15  # elements
_LEAST_SUMMED = 16
_MOST_VISITS = 96  # what lies beyond is stored
_SHIFTS = (ops.shift_left, ops.shift_right_logical, ops.shift_right_arithmetic)


class SplitAxis:
    """An axis of more than one element, which may yet turn out to be several."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._pieces: Sequence[SplitAxis] = ()

    def split(self, major: int) -> Sequence[SplitAxis]:
        self._pieces = SplitAxis(major), SplitAxis(self.size // major)
        return self._pieces

    def finest(self) -> list[SplitAxis]:
        return finest(self._pieces) if self._pieces else [self]


MergedAxes = tuple[tuple[SplitAxis, ...], ...]  # for each axis of an array, those that it is merged from, major first


def finest(axes: Iterable[SplitAxis]) -> list[SplitAxis]:
    return [piece for axis in axes for piece in axis.finest()]


def _regrouped(axes: Iterable[SplitAxis], dims: Sequence[int]) -> MergedAxes | None:
    """The same elements in the same order, as an array of these sizes. None if an axis would be cut unevenly."""
    pending = finest(axes)[::-1]
    groups = []
    for size in dims:
        group = []
        while size > 1:
            axis = pending.pop()
            if axis.size > size and axis.size % size == 0:
                axis, rest = axis.split(size)
                pending.append(rest)
            if size % axis.size:
                return None
            group.append(axis)
            size //= axis.size
        groups.append(tuple(group))
    return tuple(groups)


class StoredPart(NamedTuple):
    source: Instruction | bytes  # or else a few numbers that the formula brings along
    dtype: DType
    axes: tuple[SplitAxis, ...]  # in row-major order

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def numbers(self) -> np.ndarray | None:
        return np.frombuffer(self.source, self.dtype) if isinstance(self.source, bytes) else None

    def over(self, trace: Trace, axes: Sequence[SplitAxis]) -> Value:
        """With these axes, of which those that it lacks have size 1."""
        own = finest(self.axes)
        numbers = self.numbers()
        x = trace.wrap(self.source) if isinstance(self.source, Instruction) else ops.constant(value=Literal(numbers))
        x = transposed(reshaped(x, *(axis.size for axis in own)), *(own.index(axis) for axis in axes if axis in own))
        return reshaped(x, *(axis.size if axis in own else 1 for axis in axes))


class _FormulaStep(NamedTuple):
    op: Op
    attrs: tuple[tuple[str, Any], ...]
    dtype: DType
    operands: tuple[_FormulaTerm, ...]


_FormulaTerm = StoredPart | _FormulaStep


def _number(value: Any, dtype: DType) -> StoredPart:
    return StoredPart(convert(value, dtype).tobytes(), dtype, ())


def _value_of(term: _FormulaTerm) -> np.ndarray | None:
    numbers = term.numbers() if isinstance(term, StoredPart) and not term.axes else None
    return None if numbers is None else numbers.reshape(())


class Formula:
    """`admits` says which values are worth computing again. All the others are parts."""

    def __init__(self, root: Instruction, admits: Callable[[Instruction], bool]) -> None:
        self._admits = admits
        self._visits = 0
        whole = tuple((SplitAxis(size),) if size > 1 else () for size in root.shape.dims)
        self._root = self._term(root, whole)
        self.axes = [finest(group) for group in whole]  # for each of the root's
        terms = list(_terms_in(self._root))
        self.parts = list(dict.fromkeys(x for x in terms if isinstance(x, StoredPart) and _value_of(x) is None))
        self.computes = isinstance(self._root, _FormulaStep) and bool(self.parts)

    @property
    def largest(self) -> StoredPart:
        return max(self.parts, key=lambda part: part.size)

    def evaluate(self, parts: Sequence[Value], dims: Sequence[int] = ()) -> Value:
        """Inside a trace: on one element of each part, or on whole parts that are repeated to these sizes."""

        def whole(x: Value) -> Value:
            return spread(x, dims, range(x.ndim)) if dims else x

        values: dict[_FormulaTerm, Value] = dict(zip(self.parts, map(whole, parts)))
        for term in _terms_in(self._root):
            if term in values:
                continue
            if isinstance(term, _FormulaStep):
                values[term] = term.op(*map(values.__getitem__, term.operands), **dict(term.attrs))
            else:
                values[term] = whole(ops.constant(value=Literal(_value_of(term))))
        return values[self._root]

    def _term(self, x: Instruction, axes: MergedAxes) -> _FormulaTerm:
        self._visits += 1
        if (number := scalar_constant(x)) is not None:
            return StoredPart(number.tobytes(), x.shape.dtype, ())
        computed = self._computed(x, axes) if self._visits < _MOST_VISITS and self._admits(x) else None
        return computed or StoredPart(x, x.shape.dtype, sum(axes, ()))

    def _computed(self, x: Instruction, axes: MergedAxes) -> _FormulaTerm | None:
        dtype = x.shape.dtype
        if x.op is ops.iota:
            along = axes[x.attrs["iota_dimension"]]
            return StoredPart(convert(np.arange(math.prod(axis.size for axis in along)), dtype).tobytes(), dtype, along)
        if x.op is ops.concatenate:
            return self._joined(x, axes)
        if x.op not in MOVES:
            operands = tuple(self._term(y, axes if y.shape.rank else ()) for y in x.operands)
            return _FormulaStep(x.op, tuple(x.attrs.items()), dtype, operands)
        (source,) = x.operands
        dims = source.shape.dims
        if x.op is ops.reshape:
            moved = _regrouped(sum(axes, ()), dims)
        else:
            moved = tuple(axes[at] if size > 1 and at is not None else () for size, at in zip(dims, x.axis_maps()[0]))
        return None if moved is None else self._term(source, moved)

    def _joined(self, x: Instruction, axes: MergedAxes) -> _FormulaTerm | None:
        at = x.attrs["dimension"]
        sizes = {y.shape.dims[at] for y in x.operands}
        halves = _regrouped(axes[at], [len(x.operands), *sizes]) if len(sizes) == 1 else None
        if halves is None:
            return None
        picker, within = halves
        return _one_for_all([self._term(y, (*axes[:at], within, *axes[at + 1 :])) for y in x.operands], picker)


def _terms_in(term: _FormulaTerm) -> Iterator[_FormulaTerm]:
    """Each comes after its operands."""
    for operand in term.operands if isinstance(term, _FormulaStep) else ():
        yield from _terms_in(operand)
    yield term


def _one_for_all(terms: Sequence[_FormulaTerm], picker: tuple[SplitAxis, ...]) -> _FormulaTerm | None:
    """A term that is each of these in turn along `picker`, if they differ only in their constants."""
    first = terms[0]
    if all(term == first for term in terms):
        return first
    if any(term.dtype != first.dtype for term in terms):
        return None
    numbers = [number for number in map(_value_of, terms) if number is not None]
    if len(numbers) == len(terms):
        return StoredPart(b"".join(number.tobytes() for number in numbers), first.dtype, picker)
    steps = [term for term in terms if isinstance(term, _FormulaStep)]
    model = max(steps, key=lambda step: sum(1 for _ in _terms_in(step)) + (step.op is ops.and_), default=None)
    if model is None or not all(each := [_operands_as(model, term) for term in terms]):
        return None
    operands = [term for column in zip(*each) if (term := _one_for_all(column, picker))]
    return model._replace(operands=tuple(operands)) if len(operands) == len(model.operands) else None


def _operands_as(model: _FormulaStep, term: _FormulaTerm) -> Sequence[_FormulaTerm]:
    """Those with which the model's op gives this term: `w` is also `w >> 0`, and a byte `>> 4` is that `& 15`."""
    if isinstance(term, _FormulaStep) and term[:2] == model[:2]:
        return term.operands
    if model.op in _SHIFTS:
        return term, _number(0, term.dtype)
    if model.op is not ops.and_ or KIND[term.dtype] != "u" or not isinstance(term, _FormulaStep):
        return ()
    count = _value_of(term.operands[1]) if term.op is ops.shift_right_logical else None
    return () if count is None else (term, _number(2 ** max(BITS[term.dtype] - int(count), 0) - 1, term.dtype))


class DotSides(NamedTuple):
    """A dot's operands, with the axes of each by role."""

    dot: Instruction
    other: Instruction
    other_axes: DotAxes
    matrix: Instruction
    matrix_axes: DotAxes
    is_swapped: bool  # the matrix is on the left

    @staticmethod
    def of(dot: Instruction) -> list[DotSides]:
        """With each operand that is a large matrix of floats in that role, the larger first."""
        types = [x.shape.dtype for x in (*dot.operands, dot)]
        if KIND[accumulator_type(*types)] != "f" or not all(x.shape.is_static and x.shape.size for x in dot.operands):
            return []
        left, right = ((x, dot_axes(side, x.shape.rank, dot.attrs)) for side, x in zip(("lhs", "rhs"), dot.operands))
        both = [DotSides(dot, *left, *right, False), DotSides(dot, *right, *left, True)]
        large = [x for x in both if x.matrix.shape.size >= _LARGE_MATRIX and dot.reduction_size >= _LEAST_SUMMED]
        return sorted(large, key=lambda sides: -sides.matrix.shape.size)

    def by_role(self, formula: Formula) -> list[list[SplitAxis]]:
        return [[piece for axis in axes for piece in formula.axes[axis]] for axes in self.matrix_axes]

    def other_as(self, trace: Trace, *dims: int) -> Value:
        return reshaped(transposed(trace.wrap(self.other), *sum(self.other_axes, ())), *dims)


def sizes_of(axes: Sequence[SplitAxis]) -> list[int]:
    return [axis.size for axis in axes]
