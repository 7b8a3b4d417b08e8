"""Steps that some CPUs take in one instruction. Every path gives the same bits, but for `fma`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .abi import PUBLIC
from .spelling import width
from .writer import Function, Operand, Value, mangled

_WORD_BITS = 32  # what a table of shuffles picks


def info(x: Value) -> np.finfo:
    return np.finfo(f"f{width(x.element) // 8}")


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """a b + c. A CPU that cannot fuse them rounds twice, since the C library's `fma` is a hundred times slower."""
    return a.function.intrinsic("fma", a, b, c) if a.function.unit.machine.has_fma else a * b + c


def cancelling_fma(a: Value, b: Operand, c: Operand) -> Value:
    """a b + c, where the two nearly cancel, so that the product's low bits count on every CPU.

    A result that its type can hold is exact. Near the end of the range it may overflow instead.
    """
    a, b, c = a.function.align(a, b, c)
    if a.function.unit.machine.has_fma:
        return fma(a, b, c)
    if a.element == "float":
        return fma(*(x.cast("fpext", "double") for x in (a, b, c))).cast("fptrunc", "float")
    product = a * b
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low  # Dekker's exact product
    return c + product + lost


def _halves(x: Value) -> tuple[Value, Value]:
    """An f64 as the sum of two that have 26 bits each, so that their products are exact."""
    high = ((x.bits + (1 << 26)) & -(1 << 27)).as_float()
    return high, x - high


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def at_most(x: Value, limit: float) -> Value:
    """NaN stays."""
    return (x > limit).select(limit, x)


def at_least(x: Value, limit: float) -> Value:
    """NaN stays."""
    return (x < limit).select(limit, x)


def _fills_avx512(x: Value) -> bool:
    return x.lanes * width(x.element) == 512 and "avx512dq" in x.function.unit.features


def _avx512(name: str, x: Value, *others: Value | int) -> Value:
    """One AVX-512 instruction on every lane, in the current rounding mode."""
    function = x.function
    arguments = [function.value("i32", other) for other in others]
    tail = [x.like(0), function.value(f"i{x.lanes}", -1), function.value("i32", 4)]
    callee = f"llvm.x86.avx512.mask.{name}.{'ps' if x.element == 'float' else 'pd'}.512"
    return function.call(callee, x.type, x, *arguments, *tail, pure=True)


def extremum(which: str, x: Value, y: Value) -> Value:
    """The "max" or the "min", which propagates NaN and puts -0 below +0."""
    is_max = which == "max"
    if "neon" in x.function.unit.features:
        return x.function.intrinsic(f"{which}imum", x, y)
    beats = "ogt" if is_max else "olt"
    if x.constant is not None:
        x, y = y, x
    if (known := y.constant) is not None and not math.isnan(known):
        wins_ties = known == 0 and (math.copysign(1, known) > 0) == is_max
        return y.compare(beats[:2] + "e" if wins_ties else beats, x).select(y, x)
    if x.lanes == 1:  # a recurrence need not wait for a branch that is predicted
        is_special = (abs(x) + abs(y)).compare("ueq", 0.0)  # a NaN, or two zeros
        return patched(x.compare(beats, y).select(x, y), is_special, lambda: _exact_extremum(is_max, x, y))
    return _exact_extremum(is_max, x, y)


def _exact_extremum(is_max: bool, x: Value, y: Value) -> Value:
    beats = "ogt" if is_max else "olt"
    if _fills_avx512(x):
        ordered = _avx512("range", x, y, 0b0101 if is_max else 0b0100)
    else:  # the two differ only in which of two zeros they pick
        first, second = x.compare(beats, y).select(x, y).bits, y.compare(beats, x).select(y, x).bits
        ordered = (first & second if is_max else first | second).as_float()
    return x.compare("uno", y).select(x + y, ordered)


def power_of_two(exponent: Value) -> Value:
    """The float of an integer's width that is 2**exponent, which must be normal. Only the low bits count."""
    form = info(exponent)
    return ((exponent << form.nmant) + ((form.maxexp - 1) << form.nmant)).as_float()


def scaled(x: Value, exponent: Value) -> Value:
    """x * 2**exponent, rounded once, for an x near 1 (or 0, or NaN) and a whole float that barely overflows."""
    if _fills_avx512(x):
        return _avx512("scalef", x, exponent)
    lowest = 2 * info(x).minexp + 4
    whole = (exponent > lowest).select(exponent, lowest).cast("fptosi", "i32")
    half = whole.binary("ashr", 1)
    first, second = (power_of_two(part.resize(x.bits.element, signed=True)) for part in (half, whole - half))
    return x * first * second


def split(x: Value) -> tuple[Value, Value]:
    """A fraction in [0.75, 1.5) and an exponent. That is -inf for 0, inf for inf, and NaN for NaN or below 0."""
    if _fills_avx512(x):
        fraction = _avx512("getmant", x, 0b1111)
        return fraction, _avx512("getexp", x) - _avx512("getexp", fraction)
    form = info(x)
    subnormal = x < float(form.smallest_normal)
    bits = subnormal.select(x * 2.0**form.nmant, x).bits
    whole = (bits - x.like(0.75).bits).binary("ashr", form.nmant)
    exponent = whole.resize("i32").cast("sitofp", x.element) - subnormal.select(x.like(form.nmant), 0.0)
    exponent = x.equals(0).select(-math.inf, (x < 0).select(math.nan, (x < math.inf).select(exponent, x)))
    return abs((bits - (whole << form.nmant)).as_float()), exponent


def _as_integer(mask: Value) -> Value:
    whole = f"i{mask.lanes}"
    return mask if mask.lanes == 1 else mask.function.emit(whole, 1, f"bitcast {mask} to {whole}")


def count_of(mask: Value) -> Value:
    """How many lanes are set."""
    return mask.function.intrinsic("ctpop", _as_integer(mask).resize("i64"))


def partitioned(vector: Value, mask: Value, keeps_rest: bool = False) -> Value:
    """The lanes of the mask come first, in their order. The others follow in any order, if they are to be kept."""
    f = vector.function
    words = vector.lanes * width(vector.element) // _WORD_BITS
    if vector.lanes == 1:
        return vector
    if words * _WORD_BITS == 512:
        compress = functools.partial(f.call, f"llvm.x86.avx512.mask.compress.{mangled(vector)}", vector.type, vector)
        rest = compress(vector, ~mask).shuffle(range(vector.lanes)[::-1]) if keeps_rest else vector
        return compress(rest, mask)
    row = _shuffles(f, vector.lanes, words).offset(_as_integer(mask).resize("i64") * words)
    picks = f.load(row, "i8", words).resize("i32")
    old = new = f.emit("i32", words, f"bitcast {vector} to {picks.type}")
    if words * _WORD_BITS == 256:
        new = f.call("llvm.x86.avx2.permd", old.type, old, picks)
    else:
        for word in range(words):
            picked = f.emit("i32", 1, f"extractelement {old}, {picks.shuffle([word])}")
            new = f.emit("i32", words, f"insertelement {new}, {picked}, i32 {word}")
    return f.emit(vector.element, vector.lanes, f"bitcast {new} to {vector.type}")


def _shuffles(f: Function, lanes: int, words: int) -> Value:
    """For each mask, the words that `partitioned` picks."""
    name = f"partitions.{lanes}x{words}"
    if name not in f.unit.names:
        is_set = np.arange(1 << lanes)[:, None] >> np.arange(words) * lanes // words & 1
        f.table(name, np.argsort(-is_set, kind="stable").astype(np.uint8).tobytes())
    return f.address_of(name)


def patched(usual: Value, unusual: Value, slow: Callable[[], Value]) -> Value:
    """`usual`, with the lanes of the mask `unusual` taken from `slow()`, which runs only if there are any."""
    with usual.function.when(unusual.any(), [usual], rarely=True) as block:
        block.carried = [unusual.select(slow(), usual)]
    return block.carried[0]


def copy(source: Value, target: Value, nbytes: Operand) -> None:
    """The two may overlap."""
    f = source.function
    f.call("llvm.memmove.p0.p0.i64", "void", target, source, f.value("i64", nbytes), f.value("i1", 0))


def fill(target: Value, nbytes: Operand, byte: Operand = 0) -> None:
    f = target.function
    f.call("llvm.memset.p0.i64", "void", target, f.value("i8", byte), f.value("i64", nbytes), f.value("i1", 0))


def lane_by_lane(name: str, *operands: Value) -> Value:
    """The f64 function of this name on each lane: the C library's, or SciPy's for a name such as "special.psi"."""

    def one(*scalars: Value) -> Value:
        x, *others = (scalar.cast("fpext", "double") for scalar in scalars)
        if name.startswith("special."):
            x.function.unit.imports.add(name)
            result = x.function.call(name, "double", x, x.function.value("i32", 0))  # Cython adds an argument
        elif name == "lgamma":  # the plain one writes the sign to a global variable
            result = x.function.call(f"{PUBLIC}lgamma_r", "double", x, x.function.alloca(4))
        else:
            result = x.binary("frem", others[0]) if name == "fmod" else x.function.intrinsic(name, x, *others)
        return result.cast("fptrunc", scalars[0].element)

    def each(*vectors: Value) -> Value:
        function = vectors[0].function
        element = vectors[0].element
        lanes = vectors[0].lanes
        slots = [function.alloca(lanes * width(element) // 8) for _ in vectors]
        for slot, vector in zip(slots, vectors):
            function.store(slot, vector)
        with function.loop(0, lanes, name="lane") as lane:
            places = [slot.offset(lane.index, element) for slot in slots]
            function.store(places[0], one(*(function.load(place, element) for place in places)))
        return function.load(slots[0], element, lanes)

    return one(*operands) if operands[0].lanes == 1 else operands[0].function.outlined(f"libm.{name}", each, *operands)
