"""Elementwise ops and conversions: against exact arithmetic where there is one answer, and against JAX elsewhere."""

import itertools
import math
import operator
from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from op_checks import assert_same, edge_values, run, sample, types

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.types.convert import bits_of, convert, total_order_key, widen
from minormajor.ir.types.dtypes import (
    BF16,
    BITS,
    BY_NAME,
    C64,
    C128,
    F16,
    F32,
    F64,
    KIND,
    S64,
    U64,
    integer_range,
    unsigned_type,
)
from minormajor.ir.types.shape import shape_of

ELEMENTWISE = [op for op in mm.ops.values() if op.builtin and op.elementwise and len(op.attrs) == 1]
NARROW = [dtype for dtype in types("f") if dtype.itemsize < 4]
WITH_ZERO = [dtype for dtype in NARROW if "e8m0" not in dtype.name]


def pairs(dtype):
    return [x.ravel() for x in np.meshgrid(edge_values(dtype), edge_values(dtype))]


@pytest.mark.parametrize("dtype", types("biufc"), ids=str)
def test_scalars_and_empty_arrays_fare_like_any_other(dtype):
    for op in ELEMENTWISE:
        operands = [sample(dtype, (3,), seed) for seed, _ in enumerate(op.inputs)]
        try:
            op.infer(tuple(map(shape_of, operands)), {})
        except mm.Error:
            continue
        whole = run(op, *operands)
        assert_same(run(op, *(x[1] for x in operands)), whole[1], op)
        assert run(op, *(x[:0] for x in operands)).shape == (0,)


def integer_meanings(bits):
    def truncated(a, b):
        return int(Fraction(a, b)) if b else -1

    def raw(a):
        return a % 2**bits

    def power(a, b):
        return pow(a, b, 2**bits) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0

    return {
        ops.add: operator.add,
        ops.subtract: operator.sub,
        ops.multiply: operator.mul,
        ops.mulhi: lambda a, b: a * b >> bits,
        ops.divide: truncated,
        ops.remainder: lambda a, b: a - b * truncated(a, b),
        ops.power: power,
        ops.maximum: max,
        ops.minimum: min,
        ops.and_: operator.and_,
        ops.or_: operator.or_,
        ops.xor: operator.xor,
        ops.shift_left: lambda a, b: a << min(raw(b), bits),
        ops.shift_right_logical: lambda a, b: raw(a) >> min(raw(b), bits),
        ops.shift_right_arithmetic: lambda a, b: raw(a) - (raw(a) >> bits - 1 << bits) >> min(raw(b), bits),
        ops.negate: operator.neg,
        ops.abs_: abs,
        ops.not_: operator.invert,
        ops.sign: lambda a: (a > 0) - (a < 0),
        ops.popcnt: lambda a: raw(a).bit_count(),
        ops.count_leading_zeros: lambda a: bits - raw(a).bit_length(),
    }


def wrapped(n, dtype):
    low, _ = integer_range(dtype)
    return (n - low) % 2 ** BITS[dtype] + low


@pytest.mark.parametrize("dtype", types("iu"), ids=str)
def test_integers_wrap(dtype):
    for op, meaning in integer_meanings(BITS[dtype]).items():
        operands = pairs(dtype)[: len(op.inputs)]
        wanted = [wrapped(meaning(*row), dtype) for row in zip(*(widen(x).tolist() for x in operands))]
        assert widen(run(op, *operands)).tolist() == wanted, op


def every_value(dtype):
    return np.arange(2 ** BITS[dtype]).astype(unsigned_type(dtype)).view(dtype)


def magnitudes(dtype):
    """The finite values from 0 up, in order."""
    with np.errstate(invalid="ignore"):
        values = every_value(dtype).astype(F64)
    return np.unique(np.abs(values[np.isfinite(values)]))


@pytest.mark.parametrize("dtype", WITH_ZERO, ids=str)
def test_conversions_round_once_to_nearest_even(dtype):
    values = magnitudes(dtype)
    below, above = values[:-1], values[1:]
    middle, even = (below + above) / 2, np.where(np.arange(len(below)) % 2, above, below)
    for source, sign in itertools.product((F32, F64), (1,) if dtype.name.endswith("fnu") else (1, -1)):
        tie = middle.astype(source)
        for x, wanted in ((np.nextafter(tie, 0), below), (tie, even), (np.nextafter(tie, np.inf), above)):
            np.testing.assert_array_equal(convert(sign * x, dtype).astype(F64), sign * wanted)


@pytest.mark.parametrize(("source", "top"), [(np.dtype("i4"), 30), (S64, 62), (S64, 53), (U64, 63)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F32, C64], ids=str)
def test_large_integers_round_once(source, top, dtype):
    step = 2 ** (top - ml_dtypes.finfo(dtype).nmant)
    for sign in (1, -1)[: 1 + (KIND[source] == "i")]:
        x = np.array([sign * (2**top + tie * step // 2 + off) for tie in (1, 3) for off in (-1, 0, 1)], source)
        wanted = [sign * (2**top + steps * step) for steps in (0, 0, 1, 1, 2, 2)]
        assert [int(complex(y).real) for y in convert(x, dtype)] == wanted


@pytest.mark.parametrize("source", types("biufc"), ids=str)
def test_conversions_to_integers_saturate_or_wrap(source):
    x = edge_values(source)
    for dtype in types("iu"):
        low, high = integer_range(dtype)
        numbers = widen(x).real.tolist()
        if KIND[source] in "fc":
            wanted = [0 if math.isnan(n) else int(min(max(n, low), high)) for n in numbers]
        else:
            wanted = [wrapped(n, dtype) for n in numbers]
        assert widen(run(ops.convert, x, dtype=dtype)).tolist() == wanted, dtype
    for dtype in types("bfc"):
        assert_same(run(ops.convert, x[1], dtype=dtype), run(ops.convert, x, dtype=dtype)[1], dtype)


@pytest.mark.parametrize("dtype", WITH_ZERO, ids=str)
def test_narrow_arithmetic_is_the_exact_result_rounded(dtype):
    rng = np.random.default_rng(0)
    x, y = (np.concatenate([edges, rng.choice(every_value(dtype), 2000)]) for edges in pairs(dtype))
    with np.errstate(all="ignore"):
        for op, exact in (
            (ops.add, np.add),
            (ops.multiply, np.multiply),
            (ops.divide, np.divide),
            (ops.remainder, np.fmod),
        ):
            wanted = exact(x.astype(F64), y.astype(F64))
            defined = ~np.isnan(wanted) | (BITS[dtype] >= 8)  # the others have no NaN
            assert_same(run(op, x, y)[defined], convert(wanted, dtype)[defined], op)


@pytest.mark.parametrize("dtype", types("f"), ids=str)
def test_the_total_order_extends_the_usual_one(dtype):
    x = every_value(dtype) if dtype in NARROW else edge_values(dtype)
    with np.errstate(invalid="ignore"):
        ordered = x[np.argsort(total_order_key(x))].astype(F64)
    numbers = np.flatnonzero(ordered == ordered)
    assert (np.diff(numbers) == 1).all(), "NaNs lie at the ends"
    assert (ordered[numbers][:-1] <= ordered[numbers][1:]).all()
    assert len(np.unique(total_order_key(x))) == len(np.unique(bits_of(x)))


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_fma_rounds_once(dtype):
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    scales = 2.0 ** rng.choice([0, 0, 0, 3, -info.nmant, info.minexp // 2 - 3, info.maxexp // 2 - 2], (3, 600))
    x, y, z = (rng.uniform(-2, 2, (3, 600)) * scales).astype(dtype)
    z[::2] = -ops.multiply(x, y)[::2]
    result = run(ops.fma, x, y, z)
    neighbours = [np.nextafter(result, dtype.type(limit)) for limit in (-np.inf, np.inf)]
    for a, b, c, found, *others in zip(*([Fraction(float(n)) for n in v] for v in (x, y, z, result, *neighbours))):
        assert all(abs(a * b + c - found) <= abs(a * b + c - other) for other in others)
    big, inf, nan = float(info.max), np.inf, np.nan
    rows = [(big, 2, -big, big), (big, big, -inf, -inf), (big, 2, 1, inf), (inf, 0, 1, nan), (-0.0, big, -0.0, -0.0)]
    *operands, wanted = np.array([*rows, (1, 1, -1, 0), (inf, 1, 1, inf)], dtype).T
    assert_same(run(ops.fma, *operands), wanted)


EXACT = {
    ops.maximum: lax.max,
    ops.minimum: lax.min,
    ops.subtract: lax.sub,
    ops.sign: lax.sign,
    ops.abs_: lax.abs,
    ops.negate: lax.neg,
    ops.floor: lax.floor,
    ops.ceil: lax.ceil,
    ops.round_nearest_afz: lax.round,
    ops.round_nearest_even: lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    ops.is_finite: lax.is_finite,
}
ELEMENTARY = {
    ops.exponential: lax.exp,
    ops.exponential_minus_one: lax.expm1,
    ops.exp2: lax.exp2,
    ops.log: lax.log,
    ops.log2: jax.numpy.log2,
    ops.log_plus_one: lax.log1p,
    ops.logistic: lax.logistic,
    ops.sqrt: lax.sqrt,
    ops.rsqrt: lax.rsqrt,
    ops.sine: lax.sin,
    ops.cosine: lax.cos,
    ops.tan: lax.tan,
    ops.tanh: lax.tanh,
    ops.power: lax.pow,
    ops.atan2: lax.atan2,
    ops.divide: lax.div,
    ops.multiply: lax.mul,
}
REAL_ONLY = {ops.cbrt: lax.cbrt, ops.erf: lax.erf, ops.sinh: lax.sinh, ops.acosh: lax.acosh, ops.atanh: lax.atanh}


def both(table, operands):
    """(op, our result, JAX's) for each entry, from one compilation."""
    with jax.enable_x64():
        theirs = jax.jit(lambda *xs: [f(*xs[: len(op.inputs)]) for op, f in table.items()])(*operands)
    return [(op, run(op, *operands[: len(op.inputs)]), np.asarray(y)) for op, y in zip(table, theirs)]


@pytest.mark.parametrize("dtype", [BY_NAME["f8e4m3fn"], F16, F64], ids=str)
def test_exact_float_ops_agree_with_jax(dtype):
    for op, ours, theirs in both(EXACT, pairs(dtype)):
        assert_same(ours, theirs, op)


@pytest.mark.parametrize("dtype", [F32, C128], ids=str)
def test_elementary_functions_agree_with_jax(dtype):
    extra = {op: EXACT[op] for op in (ops.sign, ops.abs_, ops.maximum, ops.minimum)} if dtype == C128 else REAL_ONLY
    for op, ours, theirs in both(ELEMENTARY | extra, pairs(dtype)):
        on_the_cut = op is ops.atan2 and np.isclose(abs(theirs.real), np.pi)  # rounding decides the side
        usable = (np.isfinite(theirs) & ~np.asarray(on_the_cut)) | (dtype == F32)
        np.testing.assert_allclose(ours[usable], theirs[usable], rtol=2e-6, atol=1e-14, err_msg=op.name)


@pytest.mark.parametrize("dtype", [BY_NAME["f8e4m3fn"], BY_NAME["f8e5m2"], F16, F32], ids=str)
def test_reduce_precision_agrees_with_jax(dtype):
    x = every_value(dtype) if dtype in NARROW else np.random.default_rng(0).integers(0, 2**32, 9999, "u4").view(F32)
    formats = [(2, 1), (3, 0), (4, 2), (5, 10), (8, 7)]
    for (exponent, mantissa), wanted in zip(
        formats, jax.jit(lambda x: [lax.reduce_precision(x, *f) for f in formats])(x)
    ):
        ours = run(ops.reduce_precision, x, exponent_bits=exponent, mantissa_bits=mantissa)
        numbers = ~np.isnan(widen(x))
        assert_same(ours[numbers], np.asarray(wanted)[numbers], (exponent, mantissa))


def test_complex_infinities():
    huge, one = np.array([complex(np.inf, np.inf), complex(np.nan, np.inf)], C64), np.ones(2, C64)
    assert_same((run(ops.divide, one, huge), run(ops.rsqrt, huge), run(ops.power, one, huge)), (0 * one, 0 * one, one))
    assert run(ops.exponential_minus_one, np.complex64(1e30)) == np.inf


def test_the_gamma_functions_that_jax_calls_out_for():
    x = np.array([-np.inf, -1, 0.5, 1, 5], F32)
    assert_same(run(mm.ops["cpu_lgamma_ffi"], x), np.log([np.inf, np.inf, np.pi**0.5, 1, 24]).astype(F32))
    wanted = np.array([np.nan, np.nan, -math.log(4), 0, 25 / 12]) - np.euler_gamma
    assert_same(run(mm.ops["cpu_digamma_ffi"], x), wanted.astype(F32))


def test_select_clamp_and_compare():
    x = np.array([-np.inf, -0.0, 0.0, 5, np.nan], BF16)
    zero, one = np.zeros((), BF16), np.ones((), BF16)
    assert_same(run(ops.clamp, zero, x, one), np.array([0, 0, 0, 1, np.nan], BF16))
    assert_same(run(ops.select, np.array(False), x, -x), -x)
    assert run(ops.compare, x[:-1], x[1:], direction="LT").tolist() == [True, False, True, False]
    assert run(ops.compare, x[:-1], x[1:], direction="LT", total_order=True).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.add(np.zeros(2), np.zeros(3)), "sizes"),
        (lambda: ops.add(np.zeros(2), np.zeros(2, F32)), "type"),
        (lambda: ops.sine(np.zeros(2, S64)), "not defined"),
        (lambda: ops.complex_(np.zeros(2, F16), np.zeros(2, F16)), "f32 or f64"),
        (lambda: ops.compare(np.zeros(2), np.zeros(2), direction="<"), "direction"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(mm.Error, match=cause):
        call()
