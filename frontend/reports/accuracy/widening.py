"""The same op in a wider float type, and which ops that makes a difference to."""

from __future__ import annotations

import re
from typing import Any

import ml_dtypes
import numpy as np

from ....ir import ops
from ....ir.core.graph import CALLS, Computation, Instruction, walk
from ....ir.core.registry import DEFAULT, Attrs, Op
from ....ir.core.traits import Trait
from ....ir.program.custom_calls import PYTHON_CALLBACK
from ....ir.program.trace import emit
from ....ir.support.errors import Error
from ....ir.types.convert import convert
from ....ir.types.dtypes import C64, C128, F64, KIND, DType
from ....ir.types.shape import Shape
from ....ir.values.literal import Literal, borrow, values_of
from ....ir.values.sharing import distinct

HOLDERS = (ops.parameter, ops.tuple_, ops.get_tuple_element, ops.opt_barrier)  # they hand on values of any type
_READS_BITS = ("bitcast-convert", "bitcast", "nextafter")
_NEVER_ROUND = (
    *(ops.select, ops.clamp, ops.maximum, ops.minimum, ops.compare, ops.is_finite, ops.topk),
    *(ops.negate, ops.sign, ops.real, ops.imag, ops.complex_, ops.dynamic_update_slice),
    *(ops.floor, ops.ceil, ops.round_nearest_even, ops.round_nearest_afz),
)
_SINGLE_LAPACK = re.compile(r"(?<=^lapack_)[sc]")


def is_inexact(dtype: DType) -> bool:
    return KIND[dtype] in "fc"


def wider(value: Any, floor: DType) -> Any:
    """A value, a shape or an attribute, with each float type that is narrower than `floor` raised to it."""
    if isinstance(value, np.dtype):
        narrow = KIND[value] == "f" and value.itemsize < floor.itemsize
        return floor if narrow else C128 if (value, floor) == (C64, F64) else value
    if isinstance(value, Shape):
        return value.map_leaves(lambda leaf: leaf.with_dtype(wider(leaf.dtype, floor)))
    if isinstance(value, Literal):
        return borrow(wider(values_of(value), floor))
    if isinstance(value, np.ndarray):
        return cast(value, wider(value.dtype, floor))
    if isinstance(value, Computation):
        return _wider_computation(value, floor)
    return tuple(wider(part, floor) for part in value) if type(value) is tuple else value


def cast(x: np.ndarray, dtype: DType) -> np.ndarray:
    """`convert`, under which a broadcast stays a view."""
    if x.dtype == dtype or 0 not in x.strides:
        return convert(x, dtype)
    return np.broadcast_to(convert(distinct(x), dtype), x.shape)


def _wider_computation(computation: Computation, floor: DType) -> Computation:
    computation = computation.clone()
    for x in list(computation):
        if makes_floats_of_bits(x):  # the same random numbers, in the wider type
            x.replace_with(
                emit(computation, ops.convert, [x], {"dtype": wider(x.shape.dtype, floor)}, x.location, x.next)
            )
        else:
            x.op, x.attrs = wider_op(x, floor)
            x.shape = wider(x.shape, floor)
    return computation


def wider_op(x: Instruction, floor: DType) -> tuple[Op, Attrs]:
    """The op and the attributes that do this instruction's work on wider operands."""
    if x.op is ops.reduce_precision and _changes_nothing(x):  # JAX marks the values that `remat` saves in this way
        return ops.copy, {}
    op = x.op
    if floor == F64 and op.builtin and _SINGLE_LAPACK.search(op.name):
        op = DEFAULT[_SINGLE_LAPACK.sub(lambda letter: {"s": "d", "c": "z"}[letter[0]], op.name)]
    return op, {name: wider(value, floor) for name, value in x.attrs.items()}


def _changes_nothing(x: Instruction) -> bool:
    info = ml_dtypes.finfo(x.shape.dtype)
    return x.attrs["exponent_bits"] >= info.nexp and x.attrs["mantissa_bits"] >= info.nmant


def has_f64_meaning(x: Instruction) -> bool:
    """False for an op that reads a float's bits, or that exists for a narrower type alone."""
    operands = tuple(operand.shape for operand in x.operands)
    if x.op.name in _READS_BITS and (x.op.name == "nextafter" or x.shape.dtype != operands[0].dtype):
        return not any(is_inexact(shape.dtype) for shape in (x.shape, *operands))
    if x.op.target is None:
        return True
    if x.op.target == PYTHON_CALLBACK:
        return (x.shape, *operands) == wider((x.shape, *operands), F64)
    try:
        op, attrs = wider_op(x, F64)
        _, shape = op.infer(wider(operands, F64), attrs)
    except Error:
        return False
    return shape == wider(x.shape, F64).without_layout()


def rounds(x: Instruction) -> bool:
    """Whether an op that calls no whole arrays may give another number than the exact one."""
    if not any(is_inexact(leaf.dtype) for leaf in x.shape.leaves()):
        return False
    if x.op in HOLDERS or x.op in _NEVER_ROUND or x.has(Trait.MOVES):
        return False
    if x.op is ops.abs_:
        return KIND[x.operands[0].shape.dtype] == "c"
    if x.op is ops.convert:
        return not _holds(x.shape.dtype, x.operands[0].shape.dtype)
    return any(rounds(inner) for region in x.regions for inner in region) if x.regions else True


def _holds(target: DType, source: DType) -> bool:
    """Whether a float type has every number of another type."""
    if not is_inexact(source):
        return KIND[source] == "b"
    wide, narrow = ml_dtypes.finfo(target), ml_dtypes.finfo(source)
    return wide.nmant >= narrow.nmant and wide.maxexp >= narrow.maxexp and wide.minexp <= narrow.minexp


class Roles:
    """What a wider type means to each instruction of a program."""

    def __init__(self, entry: Computation) -> None:
        everything = [x for x in walk(entry, CALLS) if not x.has(CALLS)]
        samplers = _samplers(everything)
        self.samplers = [x for x in everything if x in samplers]
        # These run in their own types even in the shadow.
        self.fixed = {x for x in everything if not all(map(has_f64_meaning, walk([x])))} | samplers
        self.rounding = dict.fromkeys(x for x in everything if x not in self.fixed and rounds(x))

    def narrower_than(self, floor: DType) -> list[Instruction]:
        """Those that round, and that `floor` would change."""
        return [x for x in self.rounding if any(wider(y.shape, floor) != y.shape for y in (x, *x.operands))]


def _samplers(instructions: list[Instruction]) -> set[Instruction]:
    """The float ops of each call that makes floats of bits. Random numbers are data: no other draw is more exact."""
    drawn: set[Instruction] = set()
    calls = {x.location[:3] for x in instructions if makes_floats_of_bits(x)}
    for x in instructions:
        floats = [y for y in x.operands if not y.shape.is_tuple and is_inexact(y.shape.dtype)]
        if x.location.file and x.location[:3] in calls and all(y in drawn or y.op is ops.constant for y in floats):
            drawn.add(x)
    return {x for x in drawn if x.op not in HOLDERS}


def makes_floats_of_bits(x: Instruction) -> bool:
    return x.op is ops.bitcast_convert and is_inexact(x.shape.dtype) and not is_inexact(x.operands[0].shape.dtype)
