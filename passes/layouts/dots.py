"""The constraint of a dot: BLAS takes stacks of matrices that have a unit stride on one of their two axes.

Beside its batch axes, a dot has three groups of axes: rows, columns and the inner (contracted) ones. Two of the three
arrays hold each group. A group's minor axes *merge* into one matrix axis as far as they lie together, in the same
order, in both. The others are *looped* over.

In `aki,kj->aij`, all row-major, the rows are a and i. The left operand has k between them, so only i merges, and there
is one product for each a. That is allowed if i is long enough. Inner axes must all merge.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...ir.ops.products import DotAxes
from ...ir.types.shape import Ints
from .constraint import Choice, Labelled
from .costs import BYTE, READS_PER_COPY, SMALL, STRIDED_ELEMENT

_LEAST_LOOPED_ROWS = 32  # thinner matrices spend more on packing the other operand than a copy would cost
_LEAST_STREAMED_SUM = 64  # elements: a shorter sum spends its time on adding up the lanes of a vector

_LHS, _RHS, _RESULT = range(3)  # the roles
_ROWS, _COLUMNS, _INNER = range(3)  # the groups
_MATRIX_GROUPS = ((_INNER, _ROWS), (_COLUMNS, _INNER), (_COLUMNS, _ROWS))  # of each role; minor first if row-major


class _MatrixAxis(NamedTuple):
    merged: Ints
    looped: Ints


def _lie_together(run: Ints, order: Ints) -> bool:
    start = order.index(run[0]) if run else 0
    return order[start : start + len(run)] == run


class Dot(Labelled):
    """The left operand's axes are their own labels. The right one's take their twin's, or else a new one."""

    def __init__(self, lhs: Ints, rhs: Ints, left: DotAxes, right: DotAxes, priced_bytes: Ints) -> None:
        self.priced_bytes = priced_bytes  # each operand's size, or 0 if reading it has no price
        twins = dict(zip(right.batch + right.contracting, left.batch + left.contracting))
        right_labels = [twins.get(axis, len(lhs) + axis) for axis in range(len(rhs))]
        columns = tuple(right_labels[axis] for axis in right.free)
        self.size = dict(enumerate(lhs)) | dict(zip(right_labels, rhs))
        self.groups = (left.free, columns, left.contracting)
        arrays = (range(len(lhs)), right_labels, left.batch + left.free + columns)
        super().__init__([tuple(label for label in labels if self.size[label] != 1) for labels in arrays])
        self.roles = tuple(role if len(labels) > 1 else None for role, labels in enumerate(self.labels))
        self.start = self._nearest_allowed(self.start)

    def _nearest_allowed(self, choice: Choice) -> Choice:
        for kept in (_RESULT, _LHS, _RHS):
            for other in filter(self.allows, self.repairs(choice, kept)):
                return other
        return self._as_stacks(choice, _RESULT)

    def _volume(self, labels: Iterable[int]) -> int:
        return math.prod(self.size[label] for label in labels)

    def _matrix_axis(self, labelled: list[Ints], group: int) -> _MatrixAxis:
        holders = [order for order, groups in zip(labelled, _MATRIX_GROUPS) if group in groups]
        axes = tuple(label for label in holders[0] if label in self.groups[group])
        count = len(axes)
        while not all(_lie_together(axes[:count], order) for order in holders):
            count -= 1
        return _MatrixAxis(axes[:count], axes[count:])

    def _matrix_axes(self, labelled: list[Ints]) -> list[_MatrixAxis]:
        return [self._matrix_axis(labelled, group) for group in (_ROWS, _COLUMNS, _INNER)]

    def allows(self, choice: Choice) -> bool:
        labelled = self.in_labels(choice)
        if not (self.groups[_ROWS] or self.groups[_COLUMNS]):  # a sum of products, with no matrix in it
            left, right = ([label for label in order if label in self.groups[_INNER]] for order in labelled[:_RESULT])
            return left == right
        axes = self._matrix_axes(labelled)
        if axes[_INNER].looped:
            return False
        if any(axis.looped and self._volume(axis.merged) < _LEAST_LOOPED_ROWS for axis in axes):
            return False
        for order, groups in zip(labelled, _MATRIX_GROUPS):
            first, second = (axes[group].merged for group in groups)
            if first and second and order[0] not in (first[0], second[0]):
                return False
        return True

    def _matrix_beside_vector(self) -> int | None:
        """The role of a matrix that is read once, straight from memory. Other products pack their operands."""
        rows, columns, inner = map(self._volume, self.groups)
        if inner < _LEAST_STREAMED_SUM or (rows > 1) == (columns > 1):
            return None
        return _LHS if rows > 1 else _RHS

    def price(self, choice: Choice) -> int:
        matrix = self._matrix_beside_vector()
        if matrix is None or self.in_labels(choice)[matrix][0] in self.groups[_INNER]:
            return 0
        return BYTE * self.priced_bytes[matrix] // READS_PER_COPY

    def preference(self, choice: Choice) -> int:
        volumes = [self._volume(labels) for labels in self.labels]
        if max(volumes) <= SMALL:
            return 0
        labelled = self.in_labels(choice)
        rows, columns, inner = self._matrix_axes(labelled)
        # Each further product of a loop packs the other operand once more.
        total = (self._volume(rows.looped) - 1) * volumes[_RHS]
        total += (self._volume(columns.looped) - 1) * volumes[_LHS]
        if inner.looped:
            total += volumes[_LHS]
        for order, volume in zip(labelled, volumes):
            if order and not any(order[0] in group for group in self.groups):  # a batch axis is minor
                total += STRIDED_ELEMENT * volume
        return total

    def _as_stacks(self, choice: Choice, leader: int) -> Choice:
        """Each array as a plain stack of matrices, with each group in the order that `leader` has for it."""
        labelled = self.in_labels(choice)
        ranking = dict.fromkeys(itertools.chain(labelled[leader], *labelled))
        stacks = []
        for order, groups in zip(labelled, _MATRIX_GROUPS):
            minor, major = ([label for label in ranking if label in self.groups[group]] for group in groups)
            if order and order[0] in major:
                minor, major = major, minor
            stacks.append(dict.fromkeys([*minor, *major, *order]))
        return self.from_labels(stacks)

    def repairs(self, choice: Choice, role: int) -> Iterable[Choice]:
        options = [dict.fromkeys(pair) for pair in zip(choice, self._as_stacks(choice, role))]
        options[role] = {choice[role]: None}
        return itertools.product(*options)

    def suggestions(self, choice: Choice) -> Iterator[Choice]:
        yield from super().suggestions(choice)
        for leader in (_LHS, _RHS, _RESULT):
            yield self._as_stacks(choice, leader)
        if (matrix := self._matrix_beside_vector()) is not None:
            labelled = self.in_labels(choice)
            labelled[matrix] = tuple(sorted(labelled[matrix], key=lambda label: label not in self.groups[_INNER]))
            yield from self.repairs(self.from_labels(labelled), matrix)
