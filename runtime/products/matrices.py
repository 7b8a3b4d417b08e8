"""Arrays as sizes and strides, and as the stacks of matrices that a product reads and writes."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ir.types.dtypes import KIND, DType
from ...ir.types.shape import Shape, strides_of
from .mapped import MappedElements

StridedAxis = tuple[int, int]  # a size, and a stride in bytes
StridedAxes = tuple[StridedAxis, ...]  # minor first

_LANE_BYTES = 4
_MOST_VECTORS_IN_A_STRETCH = 4


class Copying(enum.Enum):
    ALONG = "the columns of both matrices are adjacent, a vector at a time"
    ACROSS = "the source's rows are adjacent, and the target's columns"
    SCATTERED = "nothing is"


class Grouping(enum.Enum):
    SINGLE = "each element is a number"
    ADJACENT = "each element is two or four numbers side by side, which share one lane of 32 bits"
    APART = "the same, with each number `partner` bytes after the last"


class ElementFormat(NamedTuple):
    """How a kernel reads one element of a matrix."""

    dtype: DType
    grouping: Grouping = Grouping.SINGLE
    member: DType | None = None  # what each number of a group becomes in its lane
    mapped: MappedElements | None = None

    @property
    def name(self) -> str:
        numbers = (self.mapped or self.dtype).name
        return numbers if self.member is None else f"{numbers}.{self.grouping.name}.{self.member.name}"

    @property
    def numbers(self) -> int:
        return 1 if self.member is None else _LANE_BYTES // self.member.itemsize

    @property
    def nbytes(self) -> int:
        """From one element to an adjacent one."""
        return self.dtype.itemsize * (self.numbers if self.grouping is Grouping.ADJACENT else 1)

    @property
    def streamed_bytes(self) -> int:
        """The same in memory, which for a mapped element is that of its largest part."""
        return self.nbytes // self.dtype.itemsize * self.mapped.weight_bytes if self.mapped else self.nbytes

    def stretch(self, lanes: int) -> int:
        """How many elements along k are read with one look at the tables, if they are adjacent."""
        run = self.mapped.run.size // self.numbers if self.mapped else lanes
        return max(math.gcd(run, _MOST_VECTORS_IN_A_STRETCH * lanes), lanes)

    @property
    def is_flipped(self) -> bool:
        """Whether each byte is moved by 128, since VNNI multiplies only signed bytes by unsigned ones."""
        return self.member is not None and self.member.itemsize == 1 and KIND[self.member] != KIND[self.dtype]


class Matrices(NamedTuple):
    """A stack of matrices, each of whose three indices may run over several axes."""

    dtype: DType
    batch: StridedAxes
    rows: StridedAxes
    columns: StridedAxes
    partner: int = 0  # if each element is a group of numbers, the bytes from one of them to the next
    member: DType | None = None  # see `ElementFormat`
    mapped: MappedElements | None = None

    @staticmethod
    def of(
        dtype: DType, batch: Iterable[StridedAxis], rows: Iterable[StridedAxis], columns: Iterable[StridedAxis]
    ) -> Matrices:
        return Matrices(dtype, merged(batch), merged(rows), merged(columns))

    @property
    def transposed(self) -> Matrices:
        mapped = self.mapped and self.mapped.transposed
        return Matrices(self.dtype, self.batch, self.columns, self.rows, self.partner, self.member, mapped)

    @property
    def format(self) -> ElementFormat:
        if not self.partner:
            return ElementFormat(self.dtype, mapped=self.mapped)
        grouping = Grouping.ADJACENT if self.partner == self.dtype.itemsize else Grouping.APART
        return ElementFormat(self.dtype, grouping, self.member, self.mapped)

    @property
    def element_bytes(self) -> int:
        return self.format.nbytes if self.partner else self.dtype.itemsize

    def with_grouped_rows(self, member: DType) -> Matrices:
        (size, stride), *rest = self.rows
        count = _LANE_BYTES // member.itemsize
        return self._replace(rows=merged([(size // count, count * stride), *rest]), partner=stride, member=member)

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

    def in_groups(self, a_member: DType, b_member: DType) -> Product | None:
        """With neighbours along k sharing a lane, as numbers of these types. None if some would be left over."""
        count = _LANE_BYTES // a_member.itemsize
        if self.lanewise or self.a.columns[0][0] % count or self.b.rows[0][0] % count:
            return None
        a = self.a.transposed.with_grouped_rows(a_member).transposed
        return self._replace(a=a, b=self.b.with_grouped_rows(b_member))


def axes_of(shape: Shape, numbers: Iterable[int], strides: Sequence[int] = ()) -> list[StridedAxis]:
    """Some of the axes of an array, which by default is dense in its layout."""
    strides = strides or strides_of(shape)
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
