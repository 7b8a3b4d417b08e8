"""The elementwise ops on values in registers. All but the elementary functions give the interpreter's bits.

An op's rule is one entry in the table that fits it: `_ELEMENTARY`, `_ON_FLOATS`, `_ON_INTEGERS` or `_ON_ANY_TYPE`.
`_ON_COMPLEX` has the few that are left on complex numbers, once the passes have split them.
A rule on floats gets f32 or f64 values, and its result is rounded to the op's own type afterwards.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import ml_dtypes

from ...ir import ops
from ...ir.core.graph import Instruction, constant_behind
from ...ir.core.registry import Op
from ...ir.ops.elementwise import digamma, lgamma
from ...ir.ops.random import threefry_rounds
from ...ir.types.convert import widen
from ...ir.types.dtypes import BF16, BITS, F16, F32, F64, KIND, NAME, PRED, DType, is_narrow_float
from ...ir.values.literal import values_of
from . import elementary, interleaved
from .conversions import convert, decode, encode, integer_to_float, is_nan, register_type, rounded, wrapped
from .elementary import constant_power
from .primitives import cancelling_fma, extremum, lane_by_lane, patched
from .spelling import width
from .writer import Function, Unit, Value

_ROUNDING = {2: 5, 1: 10}  # machine instructions to round to a narrow float of so many bytes
# Each with a rough count of its machine instructions in f32.
_ELEMENTARY: dict[Op, tuple[Callable[..., Value], int]] = {
    ops.exponential: (elementary.exp, 14),
    ops.exponential_minus_one: (elementary.expm1, 22),
    ops.exp2: (elementary.exp2, 14),
    ops.log2: (elementary.log2, 19),
    ops.log: (elementary.log, 17),
    ops.log_plus_one: (elementary.log1p, 30),
    ops.logistic: (elementary.logistic, 24),
    ops.power: (elementary.power, 70),
    ops.rsqrt: (elementary.rsqrt, 16),
    ops.cbrt: (elementary.cbrt, 48),
    ops.sine: (elementary.sin, 24),
    ops.cosine: (elementary.cos, 24),
    ops.tan: (elementary.tan, 32),
    ops.tanh: (elementary.tanh, 26),
    ops.sinh: (elementary.sinh, 40),
    ops.cosh: (elementary.cosh, 22),
    ops.asin: (elementary.asin, 44),
    ops.acos: (elementary.acos, 44),
    ops.asinh: (elementary.asinh, 56),
    ops.acosh: (elementary.acosh, 48),
    ops.atanh: (elementary.atanh, 42),
    ops.atan2: (elementary.atan2, 36),
    ops.erf: (elementary.erf, 26),
}
_NORMAL_EXPONENTS = 126  # of f32
_BY_ROOTS = 10
_LANE_BY_LANE = 600  # for a vector's calls of the C library
_COSTS = {op: count for op, (_, count) in _ELEMENTARY.items()} | {
    ops.add_products: 5,
    ops.divide: 6,
    ops.sqrt: 8,
    ops.remainder: 16,
    ops.maximum: 3,
    ops.minimum: 3,
    ops.clamp: 6,
    ops.sign: 3,
    ops.convert: 2,
    ops.reduce_precision: 10,
    ops.threefry: 110,
    lgamma: _LANE_BY_LANE,
    digamma: _LANE_BY_LANE,
}


def has_rule(instruction: Instruction) -> bool:
    """Whether `apply` can compute this. What it cannot is not fused, and runs its reference kernel."""
    op = instruction.op
    if op in _ON_COMPLEX and any(KIND[x.shape.dtype] == "c" for x in (instruction, *instruction.operands)):
        return True
    if not op.elementwise or any(KIND[x.shape.dtype] not in "biuf" for x in (instruction, *instruction.operands)):
        return False
    if KIND[instruction.operands[-1].shape.dtype] == "f":
        return op in _ON_ANY_TYPE or op in _ON_FLOATS or op in _ELEMENTARY
    return op in _ON_ANY_TYPE or op in _ON_INTEGERS


def cost(instruction: Instruction) -> int:
    """Roughly how many machine instructions one vector of results takes."""
    dtype = instruction.shape.dtype
    if instruction.op is ops.power and KIND[dtype] == "f" and constant_power(_exponent(instruction), dtype):
        return _BY_ROOTS
    if instruction.op is ops.power and dtype == F64:
        return _LANE_BY_LANE
    own = _COSTS.get(instruction.op, 1)
    return own + _ROUNDING[dtype.itemsize] if is_narrow_float(dtype) else own


def _exponent(power: Instruction) -> float | None:
    literal = constant_behind(power.operands[1])
    return None if literal is None else widen(values_of(literal)).item()


def apply(instruction: Instruction, operands: Sequence[Value], inline: bool = True) -> Value:
    """The instruction's result. Unless `inline`, an elementary function is a call, compiled once for all its uses."""
    op = instruction.op
    dtype = instruction.operands[-1].shape.dtype
    function = operands[0].function
    lanes = max(x.lanes for x in operands)
    operands = [x.spread(lanes) for x in operands]
    if KIND[dtype] == "c" or op is ops.complex_:
        return _ON_COMPLEX[op](*operands)
    if op in _ON_ANY_TYPE:
        return _ON_ANY_TYPE[op](dtype, *operands, **instruction.attrs)
    if KIND[dtype] != "f":
        return wrapped(_ON_INTEGERS[op](dtype, *operands), dtype)
    if op in _ON_FLOATS:
        result = _ON_FLOATS[op](*operands)
        return result if op in _EXACT_IN_16_BITS and dtype in (F16, BF16) else rounded(result, dtype, short_nans=True)
    if op is ops.power and (by_roots := constant_power(operands[1].constant, dtype)):
        return rounded(by_roots(operands[0]), dtype)
    body = _ELEMENTARY[op][0]
    # With no zero to underflow to, a type needs to see results that are too small for f32.
    wide = F64 if dtype == F64 or NAME[dtype] == "f8e8m0fnu" else F32
    operands = [x.cast("fpext", register_type(wide)) for x in operands]
    return convert(body(*operands) if inline else function.outlined(op.name, body, *operands), wide, dtype)


def combine(op: Op, dtype: DType, a: Value, b: Value) -> Value:
    """One step of a reduction by add, multiply, maximum, minimum, and, or, or xor. Narrow floats stay unrounded."""
    a, b = a.function.align(a, b)
    if op in _ON_ANY_TYPE:
        return _ON_ANY_TYPE[op](dtype, a, b)
    return _ON_FLOATS[op](a, b) if a.is_float else wrapped(_ON_INTEGERS[op](dtype, a, b), dtype)


def _intrinsic(name: str) -> Callable[[Value], Value]:
    return lambda x: x.function.intrinsic(name, x)


def _float_quotient(x: Value, y: Value) -> Value:
    """A power of two has an exact inverse, so the product with that has the very bits of the quotient."""
    fraction, exponent = math.frexp(y.constant or 0)
    return x * (1 / (y.constant or 1)) if abs(fraction) == 0.5 and abs(exponent) < _NORMAL_EXPONENTS else x / y


def _float_remainder(x: Value, y: Value) -> Value:
    """One fused multiply-add is exact while the quotient is a small whole number, which may be one too large."""
    quotient = x.function.intrinsic("trunc", abs(x) / abs(y))
    rest = cancelling_fma(-quotient, abs(y), abs(x))
    rest = x.function.intrinsic("copysign", (rest < 0).select(rest + abs(y), rest), x)
    hard = quotient.compare("uge", 2.0 ** (23 if x.element == "float" else 52)) | abs(rest).compare("uge", math.inf)
    return patched(rest, hard, lambda: lane_by_lane("fmod", x, y))


_ON_FLOATS: dict[Op, Callable[..., Value]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.divide: _float_quotient,
    ops.remainder: _float_remainder,
    ops.negate: operator.neg,
    ops.abs_: abs,
    ops.sign: lambda x: x.compare("one", 0).select(x.function.intrinsic("copysign", 1.0, x), x),
    ops.floor: _intrinsic("floor"),
    ops.ceil: _intrinsic("ceil"),
    ops.round_nearest_even: _intrinsic("rint"),
    ops.round_nearest_afz: _intrinsic("round"),
    ops.sqrt: _intrinsic("sqrt"),
    ops.real: lambda x: x,
    ops.imag: lambda x: x.like(0),
}
_EXACT_IN_16_BITS = {  # so their results need no rounding
    *(ops.remainder, ops.negate, ops.abs_, ops.sign, ops.real, ops.imag),
    *(ops.floor, ops.ceil, ops.round_nearest_even, ops.round_nearest_afz),
}


def _quotient(dtype: DType, x: Value, y: Value) -> Value:
    """Rounded toward zero. A divisor that would trap counts as 1."""
    signed = KIND[dtype] == "i"
    bits = width(x.element)
    traps = y.equals(0) | (y.equals(-1) & x.equals(1 << (bits - 1))) if signed else y.equals(0)
    divisor = y if y.constant not in (None, 0, -1) else traps.select(1, y)
    if x.lanes == 1 or bits == 64 or y.constant is not None:
        return x.binary("sdiv" if signed else "udiv", divisor)
    # Vector units divide floats alone. With twice the bits, the quotient's whole part is exact.
    element = "double" if bits == 32 else "float"
    ratio = integer_to_float(x, signed, element) / integer_to_float(divisor, signed, element)
    return ratio.cast("fptosi" if signed or bits < 32 else "fptoui", "i32").resize(x.element)


def _integer_power(dtype: DType, x: Value, y: Value) -> Value:
    function = x.function
    signed = KIND[dtype] == "i"
    exponent = (y < 0).select(y & 1, y) if signed else y
    bits = width(x.element) if y.constant is None or y.constant < 0 else int(y.constant).bit_length()
    with function.loop(0, bits, carried=[x.like(1), x, exponent], name="bit") as loop:
        product, square, remaining = loop.carried
        loop.carried = [(remaining & 1).equals(0).select(product, product * square), square * square, remaining >> 1]
    return ((y < 0) & abs(x).compare("ne", 1)).select(0, loop.carried[0]) if signed else loop.carried[0]


def _shift_right_arithmetic(dtype: DType, x: Value, count: Value) -> Value:
    unused = width(x.element) - BITS[dtype]
    return (x << unused).binary("ashr", x.function.intrinsic("umin", count, BITS[dtype] - 1) + unused)


def _count_leading_zeros(dtype: DType, x: Value) -> Value:
    zeros = x.function.intrinsic("ctlz", encode(x, dtype), extra=[x.function.value("i1", 0)])
    return zeros - (width(x.element) - BITS[dtype])


def _upper_product(dtype: DType, x: Value, y: Value) -> Value:
    a, b = (operand.resize(f"i{2 * width(x.element)}", KIND[dtype] == "i") for operand in (x, y))
    return (a * b >> BITS[dtype]).resize(x.element)


def _threefry(dtype: DType, *words: Value) -> Value:
    """A call of a shared function, since a program may draw in hundreds of places. Words travel through memory."""
    f = words[0].function
    lanes = words[0].lanes
    block = f.alloca(4 * lanes * len(words))
    for at, word in enumerate(words):
        f.store(block.offset(at * lanes, "i32"), word)
    f.call(f.unit.link(threefry, lanes), "void", block)
    low, high = (f.load(block.offset(at * lanes, "i32"), "i32", lanes).resize("i64") for at in range(2))
    return high << 32 | low


def threefry(unit: Unit, name: str, lanes: int) -> None:
    """Replaces the first two of the four vectors that its argument points at."""
    f = Function(unit, name, {"words": "ptr"}, flags="")
    places = [f.parameters[0].offset(at * lanes, "i32") for at in range(4)]
    for place, word in zip(places, threefry_rounds(*(f.load(place, "i32", lanes) for place in places))):
        f.store(place, word)
    f.ret()


_ON_INTEGERS: dict[Op, Callable[..., Value]] = {
    ops.add: lambda dtype, x, y: x | y if dtype == PRED else x + y,
    ops.subtract: lambda _, x, y: x - y,
    ops.multiply: lambda dtype, x, y: x & y if dtype == PRED else x * y,
    ops.divide: lambda dtype, x, y: y.equals(0).select(-1, _quotient(dtype, x, y)),
    ops.remainder: lambda dtype, x, y: x - _quotient(dtype, x, y) * y,
    ops.threefry: _threefry,
    ops.mulhi: _upper_product,
    ops.power: _integer_power,
    ops.negate: lambda _, x: -x,
    ops.abs_: lambda dtype, x: abs(x) if KIND[dtype] == "i" else x,
    ops.sign: lambda dtype, x: _extremum("min", dtype, _extremum("max", dtype, x, x.like(-(KIND[dtype] == "i"))), 1),
    ops.and_: lambda _, x, y: x & y,
    ops.or_: lambda _, x, y: x | y,
    ops.xor: lambda _, x, y: x ^ y,
    ops.not_: lambda _, x: ~x,
    # An oversized shift is poison, which is never selected.
    ops.shift_left: lambda dtype, x, n: n.compare("ult", BITS[dtype]).select(x << n, 0),
    ops.shift_right_logical: lambda dtype, x, n: n.compare("ult", BITS[dtype]).select(encode(x, dtype) >> n, 0),
    ops.shift_right_arithmetic: _shift_right_arithmetic,
    ops.popcnt: lambda dtype, x: x.function.intrinsic("ctpop", encode(x, dtype)),
    ops.count_leading_zeros: _count_leading_zeros,
}


def _extremum(which: str, dtype: DType, x: Value, y: Value | int) -> Value:
    if x.is_float:
        return extremum(which, x, x.like(y))
    if dtype == PRED:
        return x | y if which == "max" else x & y
    return x.function.intrinsic(("s" if KIND[dtype] == "i" else "u") + which, x, y)


def total_order_key(x: Value, dtype: DType) -> Value:
    """Signed integers that sort as -NaN < -inf < ... < -0 < +0 < ... < inf < NaN."""
    bits = encode(x, dtype).bits
    top = width(bits.element) - 1
    if NAME[dtype].endswith("fnu"):  # there is no sign bit
        return bits ^ (1 << top)
    if NAME[dtype].endswith("fnuz"):  # the one NaN has the bits of -0, and comes first
        return (bits < 0).select(-bits | (1 << top), bits)
    bits = bits << (top + 1 - BITS[dtype])
    return bits ^ (bits.binary("ashr", top) >> 1)


def _compare(dtype: DType, x: Value, y: Value, *, direction: str, total_order: bool) -> Value:
    relation = direction.lower()
    if total_order:
        x, y = total_order_key(x, dtype), total_order_key(y, dtype)
    if x.is_float:
        return x.compare("une" if relation == "ne" else f"o{relation}", y)
    return x.compare(relation if relation in ("eq", "ne") else ("u" if KIND[dtype] in "bu" else "s") + relation, y)


def _reduce_precision(dtype: DType, x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    if dtype.itemsize == 1:  # these have no infinity to carry into, so they go by way of a type that has
        wide = F16 if float(ml_dtypes.finfo(dtype).max) < 2**16 else F32
        return rounded(_reduce_precision(wide, x, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits), dtype)
    info = ml_dtypes.finfo(dtype)
    result = x
    if (dropped := info.nmant - mantissa_bits) > 0:
        raw = encode(x, dtype)
        bits = (raw.bits + ((raw.bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)) & -(1 << dropped)
        result = decode(bits.cast("bitcast", raw.element), dtype)
    if exponent_bits < info.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        size = abs(result)
        size = (size >= 2.0 ** (bias + 1)).select(math.inf, (size < 2.0 ** (1 - bias)).select(0.0, size))
        result = x.function.intrinsic("copysign", size, result)
    return is_nan(x).select(x if mantissa_bits else math.inf, result)


def _fused_multiply_add(dtype: DType, x: Value, y: Value, addend: Value) -> Value:
    if dtype == F64 or (dtype == F32 and x.function.unit.machine.has_fma):
        return x.function.intrinsic("fma", x, y, addend)
    # The product is exact in f64. Rounding the sum to odd there leaves the result's rounding the only one.
    a, b, c = (operand.cast("fpext", "double") for operand in (x, y, addend))
    total = a * b + c
    part = total - a * b
    error = (a * b - (total - part)) + (c - part)
    toward_zero = total.bits + (error.bits ^ total.bits).binary("ashr", 63)
    return convert(error.compare("one", 0).select((toward_zero | 1).as_float(), total), F64, dtype)


def _add_products(dtype: DType, a: Value, b: Value, c: Value, d: Value, *, subtracts: bool) -> Value:
    def total(element: str) -> Value:
        first, second = (x.cast("fpext", element) * y.cast("fpext", element) for x, y in ((a, b), (c, d)))
        return first - second if subtracts else first + second

    if dtype != F32:
        return convert(total("double"), F64, dtype)
    usual = total("float")
    known = [abs(x.constant) for x in (a, b, c, d) if x.constant is not None]
    if 0 in known:  # then it overflows only if the result does
        return usual
    return patched(usual, abs(usual).compare("uge", 2.0**127), lambda: total("double").cast("fptrunc", "float"))


_ON_COMPLEX: dict[Op, Callable[..., Value]] = {
    ops.real: functools.partial(interleaved.part, 0),
    ops.imag: functools.partial(interleaved.part, 1),
    ops.complex_: interleaved.joined,
    ops.select: Value.select,
}

# Each takes the type of the last operand, then the operands and attributes, and gives a value that needs no rounding.
_ON_ANY_TYPE: dict[Op, Callable[..., Value]] = {
    ops.maximum: functools.partial(_extremum, "max"),
    ops.minimum: functools.partial(_extremum, "min"),
    ops.clamp: lambda dtype, low, x, high: _extremum("min", dtype, _extremum("max", dtype, x, low), high),
    ops.select: lambda _, pred, on_true, on_false: pred.select(on_true, on_false),
    ops.compare: _compare,
    ops.is_finite: lambda _, x: abs(x) < math.inf,
    ops.convert: lambda source, x, *, dtype: convert(x, source, dtype),
    ops.reduce_precision: _reduce_precision,
    ops.fma: _fused_multiply_add,
    ops.add_products: _add_products,
    lgamma: lambda dtype, x: convert(elementary.lgamma(convert(x, dtype, F64)), F64, dtype),
    digamma: lambda dtype, x: convert(elementary.digamma(convert(x, dtype, F64)), F64, dtype),
}
