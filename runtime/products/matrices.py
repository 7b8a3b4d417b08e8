"""Arrays as sizes and strides, and as the stacks of matrices that a product reads and writes."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ir.types.dtypes import DType
from ...ir.types.shape import Shape, strides_of

StridedAxis = tuple[int, int]  # a size, and a stride in bytes
StridedAxes = tuple[StridedAxis, ...]  # minor first


class Copying(enum.Enum):
    ALONG = "the columns of both matrices are adjacent, a vector at a time"
    ACROSS = "the source's rows are adjacent, and the target's columns"
    SCATTERED = "nothing is"


class Pairing(enum.Enum):
    SINGLE = "each element is a number"
    ADJACENT = "each element is two numbers side by side, which become two bf16 in the place of one f32"
    APART = "the same, with the second number `partner` bytes after the first"


class Matrices(NamedTuple):
    """A stack of matrices, each of whose three indices may run over several axes."""

    dtype: DType
    batch: StridedAxes
    rows: StridedAxes
    columns: StridedAxes
    partner: int = 0  # if each element is a pair of numbers, the bytes from the first to the second

    @staticmethod
    def of(
        dtype: DType, batch: Iterable[StridedAxis], rows: Iterable[StridedAxis], columns: Iterable[StridedAxis]
    ) -> Matrices:
        return Matrices(dtype, merged(batch), merged(rows), merged(columns))

    @property
    def transposed(self) -> Matrices:
        return Matrices(self.dtype, self.batch, self.columns, self.rows, self.partner)

    @property
    def pairing(self) -> Pairing:
        if not self.partner:
            return Pairing.SINGLE
        return Pairing.ADJACENT if self.partner == self.dtype.itemsize else Pairing.APART

    @property
    def element_bytes(self) -> int:
        return self.dtype.itemsize * (2 if self.pairing is Pairing.ADJACENT else 1)

    def with_paired_rows(self) -> Matrices:
        (size, stride), *rest = self.rows
        return self._replace(rows=merged([(size // 2, 2 * stride), *rest]), partner=stride)

    def adjacent(self, axes: StridedAxes, count: int) -> bool:
        """Whether each group of `count` indices along `axes` lies side by side."""
        size, stride = axes[0]
        return stride == self.element_bytes and (len(axes) == 1 or size % count == 0)

    def copying(self, lanes: int) -> Copying:
        """The best way to copy it into a matrix whose columns are adjacent."""
        if self.adjacent(self.columns, lanes):
            return Copying.ALONG
        return Copying.ACROSS if self.adjacent(self.rows, lanes) else Copying.SCATTERED


class Product(NamedTuple):
    """c = a b, accumulated in the type `wide`. No size is 0."""

    wide: DType
    a: Matrices
    b: Matrices
    c: Matrices
    lanewise: bool = False  # each column has an a of its own, one element on from the last's: a depthwise convolution

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Of the batch, and then m rows, n columns and the contraction axis k."""
        return extent(self.c.batch), extent(self.c.rows), extent(self.c.columns), extent(self.b.rows)

    @property
    def transposed(self) -> Product:
        return Product(self.wide, self.b.transposed, self.a.transposed, self.c.transposed)


def axes_of(shape: Shape, numbers: Iterable[int]) -> list[StridedAxis]:
    """Some of the axes of an array that is dense in its layout."""
    strides = strides_of(shape)
    return [(shape.dims[number], strides[number] * shape.dtype.itemsize) for number in numbers]


def extent(axes: Iterable[StridedAxis]) -> int:
    return math.prod([size for size, _ in axes])


def in_order(leader: Sequence[StridedAxis], *others: Sequence[StridedAxis]) -> list[list[StridedAxis]]:
    """The same axes as they are in several arrays, all sorted from minor to major in the first."""
    order = [at for at, (size, _) in enumerate(leader) if size > 1]
    order.sort(key=lambda at: abs(leader[at][1]))
    return [[axes[at] for at in order] for axes in (leader, *others)]


def merged(axes: Iterable[StridedAxis]) -> StridedAxes:
    """The same offsets, from as few axes as can give them."""
    found: list[StridedAxis] = []
    for size, stride in axes:
        if found and stride == math.prod(found[-1]):
            minor_size, minor_stride = found.pop()
            found.append((minor_size * size, minor_stride))
        elif size > 1:
            found.append((size, stride))
    return tuple(found) or ((1, 0),)
