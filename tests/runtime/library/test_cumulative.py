"""Cumulative sums whose axis is cut into pieces for the threads."""

import ml_dtypes
import numpy as np
import pytest
from in_native import check_native

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.runtime.library import cumulative
from minormajor.runtime.llvm import engine


@pytest.mark.parametrize("dtype", [np.float32, np.int8, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.slow)])
def test_pieces_along_either_axis_and_in_either_direction(dtype, monkeypatch):
    def f(x, y):
        return lax.cumsum(x, 1), lax.cumsum(x, 1, reverse=True), lax.cummax(x[0], 0), lax.cumsum(y, 0, reverse=True)

    monkeypatch.setattr(cumulative, "_SHORTEST_PIECE", 64)
    rng = np.random.default_rng(0)
    check_native(f, *(rng.integers(-3, 4, dims).astype(dtype) for dims in [(2, 1003), (333, 19)]))


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    x = np.random.default_rng(0).standard_normal(300_001)
    results = []
    for threads in (1, 5):
        monkeypatch.setattr(engine, "thread_count", lambda threads=threads: threads)
        results.append(mm.compile(mm.trace(mnp.cumsum, x), "native")(x))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], x.cumsum(), atol=1e-9)


def test_a_long_product_of_factors_that_cancel_does_not_overflow():
    x = np.tile(np.float32([2, 0.5]), 100_000)
    np.testing.assert_array_equal(mm.jit(mnp.cumprod, "native")(x), x.cumprod())
