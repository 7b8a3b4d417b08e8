"""One member of a batch, for code that calls LAPACK: every argument by its address, and work arrays as it asks."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...ir.ops.lapack import full_name, work_length
from ...ir.types.dtypes import S32, DType
from ..llvm.abi import PUBLIC
from ..llvm.unit import Unit
from ..loops.affine import Element, Index
from ..loops.kernels import KernelBuilder, constant_table
from .matrices import Matrix
from .problems import LapackProblem
from .symbols import address_of

_COUNT_CALLERS = "blas.count_callers"
_MOST_LETTERS = 4  # among the arguments of one routine


class WorkArray(NamedTuple):
    """Stands for two arguments: a work array, and its length."""

    dtype: DType


Argument = Element | Index | int | str | WorkArray  # an array, an integer (known now or not), or a letter


class LapackMember:
    """`parts` are its operands and then its results. Its work arrays may go `on_stack`, and not in scratch."""

    def __init__(
        self, unit: Unit, b: KernelBuilder, problem: LapackProblem, parts: Sequence[Element], on_stack: bool = False
    ) -> None:
        self.unit = unit
        self.b = b
        self.problem = problem
        self.operands = parts[: len(problem.operands)]
        self.results = parts[len(problem.operands) :]
        self.array = b.stack if on_stack else b.scratch

    def operand(self, number: int) -> Matrix:
        return Matrix(self.b, self.problem.operands[number], self.operands[number])

    def result(self, number: int) -> Matrix:
        return Matrix(self.b, self.problem.results[number], self.results[number])

    def start_from(self, operand: int, result: int) -> Element:
        """LAPACK works in place, so a result starts as a copy of an operand."""
        self.b.copy(self.operands[operand], self.results[result], self.problem.operands[operand].size)
        return self.results[result]

    def spare_copy(self, operand: int) -> Element:
        part = self.problem.operands[operand]
        self.b.copy(self.operands[operand], spare := self.array(part.dtype, part.size), part.size)
        return spare

    def clear(self, *results: int) -> None:
        for number in results:
            if self.problem.results[number].is_read:
                self.b.clear(self.results[number], self.problem.results[number].size)

    def scalar(self, number: float) -> Element:
        return constant_table("scalar", np.array(number, self.problem.dtype))

    def integer(self) -> Element:
        """A place for an integer result."""
        return self.b.stack(S32)

    def call(self, name: str, *arguments: Argument) -> None:
        """`name` is the real routine's, without its type's letter. A `WorkArray` needs all sizes known now."""
        routine = full_name(name, self.problem.dtype)
        lengths = iter(_work_lengths(routine, arguments))
        plain: list[Element | Index | int] = []
        for argument in arguments:
            if isinstance(argument, WorkArray):
                plain += [self.array(argument.dtype, length := next(lengths)), length]
            else:
                plain.append(ord(argument) if isinstance(argument, str) else argument)
        constants = constant_table(routine, np.array([x if isinstance(x, int) else 0 for x in plain], S32))
        addresses = [constants.after(at) if isinstance(x, int) else self._address(x) for at, x in enumerate(plain)]
        # Fortran takes the length of each letter after the other arguments, and ignores any more. SciPy's adds them.
        is_fortran = bool(self.unit.machine.library)
        symbol = f"{PUBLIC}{routine}_" if is_fortran else f"lapack.{routine}"
        self.unit.imports.add(symbol)
        self.b.call(symbol, *addresses, *[1] * _MOST_LETTERS * is_fortran)

    def _address(self, x: Element | Index) -> Element:
        if isinstance(x, Element):
            return x
        self.b.put(place := self.integer(), self.b.integer(x, S32))
        return place


def _work_lengths(routine: str, arguments: Sequence[Argument]) -> list[int]:
    """Given a length of -1, a routine only writes the length that it would like into the work array."""
    answers = []
    arrays = []
    for argument in arguments:
        if isinstance(argument, WorkArray):
            answers.append(np.zeros(1, argument.dtype))
            arrays += [answers[-1], np.array(-1, np.int32)]
        elif isinstance(argument, Element | Index):
            arrays.append(np.zeros(1, np.complex128))
        else:
            arrays.append(np.array(ord(argument) if isinstance(argument, str) else argument, np.int32))
    if answers:
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))
        prototype(address_of(routine))(*(array.ctypes.data for array in arrays))
    return [work_length(answer[0]) for answer in answers]


@contextmanager
def serial_blas(unit: Unit, b: KernelBuilder) -> Iterator[None]:
    """Code whose calls of BLAS stay on its own thread. An exported library leaves those as its user has set them."""
    if unit.machine.library:
        yield
        return
    unit.imports.add(_COUNT_CALLERS)
    b.call(_COUNT_CALLERS, 1)
    yield
    b.call(_COUNT_CALLERS, -1)
