"""Writing calls of Fortran routines: every argument by its address, and work arrays of the sizes that they ask for."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...ir.ops.lapack import full_name, work_length
from ...ir.types.dtypes import DType
from ...ir.values.memory import aligned_size
from ..llvm.writer import Function, Value
from .symbols import address_of

_INTEGER_BYTES = 4


class WorkArray(NamedTuple):
    """Stands for two arguments: a work array, and its length."""

    dtype: DType


Argument = Value | int | str | WorkArray  # a pointer, an integer (known now or not), or a letter


class FortranCaller:
    """Calls routines of one element type from a function, and allocates its scratch."""

    def __init__(self, f: Function, dtype: DType, scratch: Value) -> None:
        self.f = f
        self.scratch_bytes = 0
        self._dtype = dtype
        self._scratch = scratch

    def array(self, dtype: DType, count: int) -> Value:
        pointer = self._scratch.offset(self.scratch_bytes)
        self.scratch_bytes += aligned_size(max(count, 1) * dtype.itemsize)
        return pointer

    def scalar(self, number: float) -> Value:
        """The address of a real number, in the routines' type."""
        return self.f.table("scalar", np.array(number, self._dtype).tobytes())

    def integer(self) -> Value:
        """A place for an integer result."""
        return self.f.alloca(_INTEGER_BYTES)

    def __call__(self, name: str, *arguments: Argument) -> None:
        """`name` is the real routine's, without its type's letter. A `WorkArray` needs all sizes known now."""
        f = self.f
        routine = full_name(name, self._dtype)
        lengths = iter(_work_lengths(routine, arguments))
        plain: list[Value | int | str] = []
        for argument in arguments:
            if isinstance(argument, WorkArray):
                plain += [self.array(argument.dtype, length := next(lengths)), length]
            else:
                plain.append(argument)
        codes = [ord(x) if isinstance(x, str) else x for x in plain]
        known = [x if isinstance(x, int) else 0 for x in codes]
        constants = f.table(routine, np.array(known, np.int32).tobytes())
        pointers = [
            self._address(x) if isinstance(x, Value) else constants.offset(number * _INTEGER_BYTES)
            for number, x in enumerate(plain)
        ]
        f.unit.imports.add(f"lapack.{routine}")
        f.call(f"lapack.{routine}", "void", *pointers)

    def _address(self, value: Value) -> Value:
        if value.element == "ptr":
            return value
        self.f.store(place := self.f.alloca(_INTEGER_BYTES), value.resize("i32"))
        return place


def _work_lengths(routine: str, arguments: Sequence[Argument]) -> list[int]:
    """Given a length of -1, a routine only writes the length that it would like into the work array."""
    answers = []
    arrays = []
    for argument in arguments:
        if isinstance(argument, WorkArray):
            answers.append(np.zeros(1, argument.dtype))
            arrays += [answers[-1], np.array(-1, np.int32)]
        elif isinstance(argument, Value):
            arrays.append(np.zeros(1, np.complex128))
        else:
            arrays.append(np.array(ord(argument) if isinstance(argument, str) else argument, np.int32))
    if answers:
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))
        prototype(address_of(routine))(*(array.ctypes.data for array in arrays))
    return [work_length(answer[0]) for answer in answers]
