"""A sum of any length is within 1e-4 of the sum of its terms' magnitudes, on every back end.

The terms are the worst for a running total in f32: a 1, and then many that are each just lost beside it.
"""

import ml_dtypes
import numpy as np
import pytest

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

BACKENDS = ["interpreter", "numpy", "native"]


def window_sum(x, sizes, strides):
    return lax.reduce_window(x, x.dtype.type(0), lax.add, sizes, strides, "VALID")


def dilated_sum(x, sizes, dilation):
    return lax.reduce_window(x, x.dtype.type(0), lax.add, sizes, (1,) * x.ndim, "VALID", base_dilation=dilation)


def correlated(x, kernel, groups=1):
    return lax.conv_general_dilated(x, kernel, (1,), "VALID", feature_group_count=groups)


def times(a, b):
    return mnp.matmul(a, b, preferred_element_type=np.result_type(np.float32, a.dtype))


# A function, the sizes of its terms, the axes that it sums, and the sizes of any operand of ones.
CASES = {
    "everything": (lambda x: x.sum(), (2_000_003,), (0,)),
    "rows": (lambda x: x.sum(1), (9, 100_003), (1,)),
    "narrow columns": (lambda x: x.sum(0), (200_003, 5), (0,)),
    "wide columns": (lambda x: x.sum(0), (4001, 300), (0,)),
    "few columns": (lambda x: x.sum(0), (4001, 3), (0,)),
    "strided columns": (lambda x: x[:, ::2].sum(0), (50_001, 7), (0,)),
    "two outer axes": (lambda x: x.sum((0, 2)), (90, 2, 91, 17), (0, 2)),
    "outer and inner axes": (lambda x: x.sum((0, 2)), (9001, 3, 5), (0, 2)),
    "transposed": (lambda x: (x.T + x.reshape(x.shape[::-1]) * 0).sum(1), (9001, 33), (0,)),
    "rows, then used": (lambda x: x * 0 + x.sum(1, keepdims=True), (3, 200_003), (1,)),
    "columns, then used": (lambda x: x * 0 + x.sum(0), (5001, 40), (0,)),
    "rows and columns": (lambda x: x.sum(0) + x.max(1)[0], (5001, 40), (0,)),
    "cumulative": (lambda x: mnp.cumsum(x), (200_003,), (0,)),
    "cumulative, down": (lambda x: mnp.cumsum(x, 0), (5001, 19), (0,)),
    "cumulative, backwards": (lambda x: lax.cumsum(x[::-1], 0, reverse=True), (200_003,), (0,)),
    "window": (lambda x: window_sum(x, (5001,), (1,)), (5020,), (0,)),
    "square window": (lambda x: window_sum(x, (90, 90, 1), (90, 90, 1)), (90, 90, 9), (0, 1)),
    "dilated window": (lambda x: dilated_sum(x, (10_001,), (2,)), (5020,), (0,)),
    "dilated window, down": (lambda x: dilated_sum(x, (9001, 1), (3, 1)), (3001, 9), (0,)),
    "small dot": (times, (8001,), (0,), (8001,)),
    "vectors": (times, (1_000_003,), (0,), (1_000_003,)),
    "dots of rows": (lambda x, y: mnp.einsum("nk,nk->n", x, y), (3, 300_001), (1,), (3, 300_001)),
    "dots of columns": (lambda x, y: mnp.einsum("kn,kn->n", x, y), (5001, 20), (0,), (5001, 20)),
    "matrix and vector": (times, (5, 300_001), (1,), (300_001,)),
    "vector and matrix": (times, (40_001,), (0,), (40_001, 70)),
    "thin matrices": (times, (3, 20_001), (1,), (20_001, 2)),
    "stacks": (times, (2, 5, 20_001), (2,), (2, 20_001, 6)),
    "convolution": (correlated, (2, 3, 9003), (1, 2), (4, 3, 9001)),
    "depthwise convolution": (lambda x, y: correlated(x, y, 4), (1, 4, 3003), (2,), (4, 1, 3001)),
}


def check(backend, dtype, function, dims, reduced, *others):
    terms = np.full(dims, 2.0**-24 * 0.99).astype(dtype)
    terms[tuple(0 if axis in reduced else slice(None) for axis in range(len(dims)))] = 1
    operands = [terms, *(np.ones(sizes, dtype) for sizes in others)]
    exact = mm.jit(function, "interpreter")(*(x.real.astype(np.float64) for x in operands))
    np.testing.assert_allclose(mm.jit(function, backend)(*operands), exact, rtol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_f32(name, backend):
    check(backend, np.float32, *CASES[name])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["wide columns", "strided columns", "cumulative, down", "thin matrices"])
def test_complex(name, backend):
    check(backend, np.complex64, *CASES[name])


@pytest.mark.parametrize("backend", BACKENDS)
def test_narrow_products(backend):
    check(backend, ml_dtypes.bfloat16, lambda a, b: mnp.matmul(a, b, preferred_element_type="f4"), *CASES["stacks"][1:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["columns, then used", "cumulative, down", "window", "dilated window"])
def test_a_narrow_sum_rounds_once(name, backend):
    function, dims, _ = CASES[name]
    exact = mm.jit(function, "interpreter")(np.ones(dims))
    np.testing.assert_array_equal(mm.jit(function, backend)(np.ones(dims, np.float16)), exact.astype(np.float16))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_large_matrices(backend):
    check(backend, np.float32, times, (34, 1_200_001), (1,), (1_200_001, 33))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_counting_past_the_last_odd_f32(backend):
    assert mm.jit(mnp.cumsum, backend)(np.ones(20_000_000, np.float32))[-1] == 2e7


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_reduction_over_pairs_ignores_the_lanes_past_its_end(reduce):
    x = np.random.default_rng(0).random(2101, np.float32)

    def pairs(xp, x):
        return getattr(-xp.exp(x[:, None] - x), reduce)(1)

    np.testing.assert_allclose(mm.jit(lambda x: pairs(mnp, x), "native")(x), pairs(np, x), rtol=1e-5)
