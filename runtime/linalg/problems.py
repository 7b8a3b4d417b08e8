"""A LAPACK op as native code sees it: one routine, on each of a batch of dense column-major matrices."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.lapack import ROUTINES
from ...ir.types.dtypes import KIND, DType, real_type
from ...ir.types.shape import Shape
from ..loops.affine import Element
from ..loops.kernels import Subscript, argument

NAMES = {op: name for (name, _), op in ROUTINES.items()}


class Extent(NamedTuple):
    """What one member of the batch has of an operand or a result. A vector is one column."""

    dtype: DType
    rows: int
    columns: int = 1
    is_read: bool = True  # a result that nothing reads may be left as it is

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class LapackProblem(NamedTuple):
    """Equal problems share their code."""

    name: str  # of the real routine, without its type's letter
    batch: int  # how many members it has
    operands: tuple[Extent, ...]
    results: tuple[Extent, ...]
    attrs: tuple[tuple[str, int], ...]

    @staticmethod
    def of(x: Instruction) -> LapackProblem:
        batch_rank = max(operand.shape.rank for operand in x.operands) - 2

        def part(shape: Shape, is_read: bool = True) -> Extent:
            rows, columns = (*shape.dims[batch_rank:], 1, 1)[:2]
            return Extent(shape.dtype, rows, columns, is_read)

        operands = tuple(part(operand.shape) for operand in x.operands)
        results = tuple(part(leaf, _is_read(x, number)) for number, leaf in enumerate(x.shape.leaves()))
        batch = math.prod(x.operands[0].shape.dims[:batch_rank])
        return LapackProblem(NAMES[x.op], batch, operands, results, tuple(x.attrs.items()))

    @property
    def dtype(self) -> DType:
        return self.operands[0].dtype

    @property
    def real(self) -> DType:
        return real_type(self.dtype)

    @property
    def is_complex(self) -> bool:
        return KIND[self.dtype] == "c"

    @property
    def is_iterative(self) -> bool:
        return self.name in ("syevd", "gesdd", "gesvd", "geev", "gees")

    @property
    def finds_vectors(self) -> bool:
        """Of an SVD or a Hermitian eigenproblem. JAX asks for them even where it wants only the values."""
        vectors = {"syevd": self.results[:1], "gesdd": self.results[2:4], "gesvd": self.results[2:4]}.get(self.name, ())
        return any(part.is_read for part in vectors) and self.letter("mode") != "N"

    @property
    def is_from_right(self) -> bool:
        """Of a triangular solve."""
        return self.letter("side") == "R"

    @property
    def right_hand_sides(self) -> int:
        return self.operands[1].rows if self.is_from_right else self.operands[1].columns

    @property
    def parts(self) -> tuple[Extent, ...]:
        return self.operands + self.results

    @property
    def sizes(self) -> tuple[int, int]:
        """Of the first operand."""
        return self.operands[0].rows, self.operands[0].columns

    @property
    def work(self) -> int:
        """Roughly the operations for one member of the batch."""
        passes = min(self.sizes) * (8 if self.is_iterative else 1)
        if self.name in ("gtsv", "perturbed"):
            passes = 16
        return passes * max(part.size for part in self.parts if part.is_read) * (4 if self.is_complex else 1)

    def letter(self, name: str) -> str:
        return chr(self.number(name))

    def number(self, name: str) -> int:
        return dict(self.attrs)[name]

    def member(self, index: Subscript) -> list[Element]:
        """Where each part of one member of the batch lies, in a task whose arguments are the parts."""
        names = [f"in{at}" for at in range(len(self.operands))] + [f"out{at}" for at in range(len(self.results))]
        return [argument(names[at], at, part.dtype).after(index * part.size) for at, part in enumerate(self.parts)]


def _is_read(x: Instruction, number: int) -> bool:
    return x.is_root or any(user.op is not ops.get_tuple_element or user.attrs["index"] == number for user in x.users)
