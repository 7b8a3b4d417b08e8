"""Matrices for the algorithms. One text of an algorithm gives loops over memory, or straight code on registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ...ir.types.dtypes import F32, S32, DType
from ..codegen.emitter import shared_task
from ..codegen.numbers import Numeric
from ..codegen.transposes import transpose_rows
from ..llvm.unit import Unit
from ..loops.affine import Element
from ..loops.kernels import KernelBuilder, Local, Subscript
from .problems import Extent, LapackProblem

BLOCK_BYTES = 16  # CPUs shuffle quickest within this much of a vector


def fold_numbers(
    b: KernelBuilder, start: Subscript, stop: Subscript, numbers: Sequence[Numeric], step: Callable[..., list[Numeric]]
) -> list[Numeric]:
    """`numbers = step(index, numbers)` for each index."""
    size = len(numbers[0].parts)

    def joined(parts: Sequence[Local]) -> list[Numeric]:
        return [Numeric(parts[at : at + size]) for at in range(0, len(parts), size)]

    def split(numbers: Sequence[Numeric]) -> list[Local]:
        return [part for number in numbers for part in number.parts]

    return joined(b.fold(start, stop, split(numbers), lambda index, *parts: split(step(index, joined(parts)))))


def minus_dot(
    first: Numeric, start: Subscript, stop: Subscript, factors: Callable[[Subscript], tuple[Numeric, Numeric]]
) -> Numeric:
    b = first.real.builder
    return fold_numbers(b, start, stop, [first], lambda at, sums: [sums[0].minus_product(*factors(at))])[0]


class Matrix:
    """Column-major, with each real number of it a vector: lane l belongs to matrix l of a group.

    With one lane that is LAPACK's own layout. Unrolled code keeps the elements in registers until `flush`.
    """

    def __init__(self, builder: KernelBuilder, part: Extent, first: Element, lanes: int = 1) -> None:
        self.rows = part.rows
        self.columns = part.columns
        self.first = first
        self._builder = builder
        self._lanes = lanes
        self._reals = first.parts()
        self._held: dict[int, Numeric] = {}
        self._changed: dict[int, None] = {}

    def __getitem__(self, at: Subscript) -> Numeric:
        position = self._position(at)
        if not self._builder.unrolls:
            return self._load(position)
        if position not in self._held:
            self._held[position] = self._load(position)
        return self._held[position]

    def __setitem__(self, at: Subscript, value: Numeric | Local | float) -> None:
        position = self._position(at)
        number = value if isinstance(value, Numeric) else self.number(value)
        if self._builder.unrolls:
            self._held[position] = number
            self._changed[position] = None
        else:
            self._store(position, number)

    def number(self, real: Local | float) -> Numeric:
        """A real number, in the type of the elements."""
        zero = self._builder.number(self._reals[0].dtype, 0)
        return Numeric((zero.like(real), zero)[: len(self._reals)])

    def positions(self) -> Iterator[Subscript]:
        """One index for each element, in the order of memory."""
        return self._builder.span(0, self.rows * self.columns)

    def flush(self) -> None:
        for position in self._changed:
            self._store(position, self._held[position])
        self._held.clear()
        self._changed.clear()

    def _position(self, at: Subscript) -> Subscript:
        return at[0] + at[1] * self.rows if type(at) is tuple else at

    def _places(self, position: Subscript) -> list[Element]:
        parts = len(self._reals)
        first = self._reals[0].after(self._builder.lane if self._lanes > 1 else 0)
        return [first.after((position * parts + part) * self._lanes) for part in range(parts)]

    def _load(self, position: Subscript) -> Numeric:
        return Numeric(map(self._builder.load, self._places(position)))

    def _store(self, position: Subscript, number: Numeric) -> None:
        self._builder.store(self._places(position), [part.expression for part in number.parts])


def move_members(
    unit: Unit, b: KernelBuilder, direction: str, members: Element, packed: Element, size: int, count: Subscript
) -> None:
    """ "in" to the builder's lanes or "out" of them, for `count` matrices of `size` elements that lie in a row."""
    if b.lanes == 1:
        return b.copy(members, packed, size) if direction == "in" else b.copy(packed, members, size)
    reals = members.parts()
    dtype = F32 if members.dtype == S32 else reals[0].dtype
    numbers = size * len(reals)
    side = min(BLOCK_BYTES // dtype.itemsize, 1 << numbers.bit_length() - 1)
    b.call(unit.link(pack, dtype, direction, b.lanes, side), members, count, numbers, packed)


@shared_task
def pack(b: KernelBuilder, dtype: DType, direction: str, lanes: int, side: int) -> None:
    members, count, numbers = b.array("members", dtype), b.parameter("count"), b.parameter("numbers")
    packed = b.array("packed", dtype)
    transpose_rows(b, direction, members, count, numbers, (lanes, side), lambda at: packed.after(at * lanes))


class Transposed:
    """A view, for algorithms that serve both triangles or both sides."""

    def __init__(self, matrix: Matrix) -> None:
        self.rows = matrix.columns
        self.columns = matrix.rows
        self._matrix = matrix

    def __getitem__(self, at: tuple[Subscript, Subscript]) -> Numeric:
        return self._matrix[at[::-1]]

    def __setitem__(self, at: tuple[Subscript, Subscript], value: Numeric | Local | float) -> None:
        self._matrix[at[::-1]] = value


def transposed_if(condition: bool, matrix: Matrix) -> Matrix | Transposed:
    return Transposed(matrix) if condition else matrix


class Triangle:
    """That of a solve. A solve from the right is that of the transposes.

    A row's `turn` is its place in the order of solving, which is from the last row up if the triangle is upper.
    """

    def __init__(self, problem: LapackProblem, matrix: Matrix) -> None:
        flipped = (problem.letter("trans_x") != "N") != problem.is_from_right
        self.rows = matrix.rows
        self.has_ones = problem.letter("diag") == "U"
        self._matrix = transposed_if(flipped, matrix)
        self._backwards = (problem.letter("uplo") == "L") == flipped
        self._conjugates = problem.letter("trans_x") == "C"

    def row(self, turn: Subscript) -> Subscript:
        return self.rows - 1 - turn if self._backwards else turn

    def entry(self, turn: Subscript, earlier: Subscript) -> Numeric:
        found = self._matrix[self.row(turn), self.row(earlier)]
        return found.conjugate() if self._conjugates else found
