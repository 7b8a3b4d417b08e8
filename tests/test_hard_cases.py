"""Faults from public bug reports, and the whole kind of each: folded, run, and run in tiles on threads."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
from exact_values import random_array
from hard_cases import CASES, SLOW
from properties import assert_results

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.types.tuples import leaves_of

BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
LARGE = 300_007
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
compiled = pytest.mark.parametrize("backend", ["numpy", "native"])


@each_case
@pytest.mark.parametrize("backend", ["interpreter", "numpy", "native"])
def test_exact(case, backend):
    results = mm.jit(lambda *args: case["fn"](mnp, *args), backend)(*case["args"])
    assert_results(leaves_of(results), leaves_of(case["expect"]))


@each_case
def test_exact_when_folded(case):
    def function():
        return case["fn"](mnp, *map(mnp.asarray, case["args"]))

    assert_results(leaves_of(mm.jit(function, "numpy")()), leaves_of(case["expect"]))


@pytest.mark.parametrize("case", SLOW, ids=lambda case: case["id"])
def test_tables_fold_to_one_constant(case):
    module = mm.optimize(mm.trace(case["build"](mnp)))
    assert [node.op.name for node in module.instructions] == ["constant"]
    np.testing.assert_array_equal(mm.compile(module)(), case["build"](np)())


def rewritable(x, y):
    """What an algebraic simplifier, FMA contraction or excess precision would change."""
    tempting = [x + 0, 0 - x, x * 0, x - x, x / x, x / 3, (x + 3) - 3, (x * 3) * 5, x * y + x, x * x - y * y]
    return [*tempting, x * y / y, (x > y) * x, -(x - y), mnp.maximum(x, -x), (x * y).astype(np.float64), x == x]


def rewritable_by_numpy(x, y):
    def rounded(function):
        return lambda *xs: function(*(np.asarray(x).astype(np.float64) for x in xs)).astype(x.dtype)

    add, sub, mul, div = map(rounded, (np.add, np.subtract, np.multiply, np.divide))
    tempting = [add(x, 0), sub(0, x), mul(x, 0), sub(x, x), div(x, x), div(x, 3), sub(add(x, 3), 3), mul(mul(x, 3), 5)]
    tempting += [add(mul(x, y), x), sub(mul(x, x), mul(y, y)), div(mul(x, y), y), mul(x > y, x), -sub(x, y), abs(x)]
    return [*tempting, mul(x, y).astype(np.float64), x == x]


def odd_pairs(dtype, size):
    """Every pair of awkward values, and then random ones."""
    info = ml_dtypes.finfo(dtype)
    odd = [0.0, -0.0, 1, -3, np.nan, np.inf, -np.inf, *map(float, (info.max, info.smallest_subnormal, 1 + info.eps))]
    pairs = random_array(random.Random(0), np.dtype(dtype), (2, size))
    pairs[:, :100] = np.array(list(itertools.product(odd, odd))).T.astype(dtype)
    return pairs


@compiled
@pytest.mark.parametrize("size", [150, LARGE])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16, F8])
def test_each_op_rounds_once_and_none_is_rewritten(dtype, size, backend):
    x, y = odd_pairs(dtype, size)
    with np.errstate(all="ignore"):
        expected = rewritable_by_numpy(x, y)
    assert_results(mm.jit(rewritable, backend)(x, y), expected)


@compiled
@pytest.mark.parametrize("dtype", [np.float16, BF16, F8])
def test_narrow_sums_accumulate_in_f32(dtype, backend):
    def sums(x):
        windows = lax.reduce_window(x, dtype(0), lax.add, (4096, 1), (1, 1), "VALID")
        return x.sum(0), x.T.copy().sum(1), x.cumsum(0)[-1], windows[0], x[:, 0] @ mnp.ones_like(x)

    x = np.full((4096, 40), 2**-4, dtype)
    assert_results(mm.jit(sums, backend)(x), [np.full(40, 256, dtype)] * 5)


@compiled
@pytest.mark.parametrize("dtype", [np.float32, np.float64, BF16])
def test_a_nan_or_a_zeros_sign_survives_anywhere_in_a_large_reduction(dtype, backend):
    extrema = mm.jit(lambda x: (x.max(), x.min(), x.argmax(), x.argmin()), backend)
    for at in (0, 4096, LARGE // 2, LARGE - 1):
        x = np.zeros(LARGE, dtype)
        x[at] = -0.0
        assert_results(extrema(x)[:2], [dtype(0.0), dtype(-0.0)])
        x[at] = x[-1] = np.nan
        assert_results(extrema(x), [dtype(np.nan), dtype(np.nan), np.int64(at), np.int64(at)])


@compiled
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_edges(dtype, backend):
    info = np.iinfo(dtype)
    edges = sorted({info.min, max(-1, info.min), 0, 1, 7, info.bits - 1, info.bits, info.max})
    pairs = list(itertools.product(edges, edges))
    floats = [np.nan, np.inf, -np.inf, 2.0**info.bits, -(2.0**info.bits), -0.9, 7.9]

    def function(x, y, z):
        return lax.div(x, y), lax.rem(x, y), lax.shift_left(x, y), z.astype(dtype)

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1

    expected = [
        [quotient(a, b) for a, b in pairs],
        [a - quotient(a, b) * b for a, b in pairs],
        [a << b if 0 <= b < info.bits else 0 for a, b in pairs],
        [0, info.max, info.min, info.max, info.min, 0, 7],
    ]
    wrapped = [np.array([(n - info.min) % 2**info.bits + info.min for n in row], dtype) for row in expected]
    assert_results(mm.jit(function, backend)(*np.array(pairs, dtype).T, np.array(floats, np.float32)), wrapped)


@compiled
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint32, np.uint64])
def test_indices_at_their_types_extremes(dtype, backend):
    def function(x, i):
        rows = [lax.dynamic_slice(x, (at,), (2,), allow_negative_indices=False) for at in i]
        return x[i], x.at[i].add(1), lax.dynamic_update_slice(x, rows[0], (i[1],)), rows[1]

    x, info = np.arange(5, dtype=np.float32), np.iinfo(dtype)
    indices = np.array([info.min, info.max >> (dtype is np.uint64), 2], dtype)
    expected = [[0, 4, 2], [info.min == 0, 1, 3, 3, 4], [0, 1, 2, 0, 1], [3, 4]]
    assert_results(mm.jit(function, backend)(x, indices), [np.array(row, np.float32) for row in expected])
