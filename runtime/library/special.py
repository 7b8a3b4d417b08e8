"""The special functions that JAX calls out for, by the C pointers of SciPy's own."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ...ir.core.graph import Instruction
from ...ir.ops.elementwise import digamma, lgamma
from ...ir.plan.steps import Step
from ...ir.types.dtypes import F64
from ...ir.types.shape import physical_order
from ..codegen.launcher import Launcher
from ..host.capsules import offered_by, opened
from ..llvm.abi import TASK, WORD
from ..llvm.conversions import convert, decode, encode, storage_type
from ..llvm.writer import Function, Unit, Value

# SciPy's name for each, and its value at minus infinity.
FUNCTIONS = {lgamma: ("gammaln", math.inf), digamma: ("psi", math.nan)}
_COST = 100  # machine instructions for an element
_THREADED_FROM = 512  # elements


def applies(x: Instruction) -> bool:
    long = [[axis for axis in physical_order(y.shape) if y.shape.dims[axis] > 1] for y in (x, *x.operands)]
    return long[0] == long[1]


def emit(launcher: Launcher, step: Step, operands: Sequence[Value], results: Sequence[Value]) -> None:
    x = step.instruction
    size = x.shape.size
    name = launcher.once((x.op, x.shape.dtype), lambda: _write_task(launcher.unit, x))
    launcher.launch(name, [*operands, *results], size, size >= _THREADED_FROM, work=size * _COST)


def _write_task(unit: Unit, x: Instruction) -> str:
    name, at_minus_infinity = FUNCTIONS[x.op]
    dtype = x.shape.dtype
    f = Function(unit, name, TASK)
    arguments, start, stop, _ = f.parameters
    source, target = (f.load(arguments.offset(WORD * number), "ptr") for number in range(2))
    unit.imports.add(symbol := f"special.{name}")
    with f.loop(start, stop) as loop:
        offset = loop.index * dtype.itemsize
        wide = convert(decode(f.load(source.offset(offset), storage_type(dtype)), dtype), dtype, F64)
        found = f.call(symbol, "double", wide, f.value("i32", 0))  # Cython adds an argument, for methods
        result = wide.equals(-math.inf).select(at_minus_infinity, found)
        f.store(target.offset(offset), encode(convert(result, F64, dtype), dtype))
    f.do("ret void")
    return f.name


def address_of(name: str) -> int:
    """A function of several types is offered once for each, with a number before its name."""
    offered = offered_by("scipy.special.cython_special")
    exports = (opened(offered[key]) for key in offered if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", key))
    return next(export.address for export in exports if export.signature.startswith("double (double,"))
