"""Sorts and top_k in native code, on lengths either side of each change of method."""

import ml_dtypes
import numpy as np
import pytest
from in_native import check_native

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jit.backends import NATIVE
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.ir.program.trace import trace_region, type_of, unpack
from minormajor.runtime.library import sorting
from minormajor.runtime.llvm import engine
from minormajor.runtime.native.emitter import listing


def tied(dims, dtype, seed=0):
    """Many equal values, and for floats both zeros, both infinities and NaN."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(dims) * 10.0 ** rng.integers(0, 5, dims)
    if "float" not in np.dtype(dtype).name:
        return x.astype(np.int64).astype(dtype)
    special = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, 1.5], dims)
    with np.errstate(over="ignore"):
        return np.where(rng.random(dims) < 0.3, special, x).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.int8, np.uint32, np.uint64, np.bool_])
def test_by_one_key(dtype):
    def f(*xs):
        return [(mnp.sort(x), mnp.argsort(x, descending=True)) for x in xs]

    check_native(f, tied((3, 13), dtype), tied((2, 777), dtype))


@pytest.mark.parametrize("dims", [(1,), (3, 1)])
def test_rows_of_one_element(dims):
    check_native(lambda *xs: [mnp.sort(x) for x in xs], tied(dims, np.int32), tied(dims, np.float64))


def test_along_a_major_axis_by_two_keys_with_a_third_array():
    arrays = tied((300, 5), np.int8) // 64, tied((300, 5), np.float64), tied((300, 5), np.float16, seed=1)
    check_native(lambda *xs: lax.sort(xs, dimension=0, num_keys=2), *arrays)


@pytest.mark.parametrize("length", [1, 2, 7, 64, 1001])
def test_by_a_comparator_that_has_no_keys(length):
    def f(numerators, denominators):
        def less(a, b, c, d):
            return a * d < b * c

        region = trace_region(less, [type_of(numerators).with_dims(())] * 4)
        return unpack(ops.sort(numerators, denominators, dimension=1, is_stable=True, to_apply=region))

    check_native(f, *np.random.default_rng(length).integers(1, 9, (2, 3, length), np.int32))


def test_a_comparator_that_is_no_order_still_gives_a_permutation():
    def f(x):
        region = trace_region(lambda a, b: (a + 2 * b) % 3 == 0, [type_of(x).with_dims(())] * 2)
        return ops.sort(x, dimension=0, to_apply=region)

    x = np.arange(500)
    assert sorted(mm.jit(f, "native")(x)) == x.tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_top_k(dtype):
    def f(x):
        smallest = unpack(ops.topk(x, k=5, largest=False))
        return smallest, lax.top_k(x, 1), lax.top_k(x, 300), lax.top_k(x[:, :9], 9)

    x = tied((3, 2003), dtype)
    x[0].sort()  # each element is better than all before it
    check_native(f, x)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_values_at_every_length_round_the_networks(dtype):
    """Each row has one more tie than the next, so the quicksort meets parts of many lengths."""
    x = tied((300, 300), dtype)
    x[np.triu_indices(300)] = 7
    check_native(lambda x: (mnp.sort(x), mnp.sort(x[:5, :129], descending=True), mnp.sort(x[-17:], 0)), x)


def orderings(length):
    ramp = np.arange(length)
    extremes = np.random.default_rng(0).choice([-(2**31), 2**31 - 1, 0], length, p=[0.45, 0.45, 0.1])
    rows = ramp, -ramp, ramp % 9, ramp * 0, np.minimum(ramp, ramp[::-1]), extremes, tied(length, np.int32)
    return np.stack(rows).astype(np.int32)


def test_rows_that_are_ordered_periodic_or_constant():
    check_native(lambda x: (mnp.sort(x), mnp.argsort(x)[:, 700:710], lax.top_k(x, 10)), orderings(4500))


@pytest.mark.parametrize("level", ["sse4", "avx2"])
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_narrower_vectors(level, dtype, monkeypatch):
    monkeypatch.setenv("MINORMAJOR_CPU", level)
    check_native(lambda x: (mnp.sort(x), lax.top_k(x, 3)), tied((2, 777), dtype))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow), np.int32])
def test_threads_share_long_rows(dtype, monkeypatch):
    def f(x, y):
        return mnp.sort(x), mnp.argsort(x[1], descending=True), lax.sort((y, x[0]), num_keys=2)

    monkeypatch.setattr(engine, "thread_count", lambda: 7)
    monkeypatch.setattr(sorting, "_SHORTEST_SHARE", 100)
    x = orderings(1001)[[5, 3]] if dtype is np.int32 else tied((2, 1001), dtype)
    check_native(f, x, tied(1001, np.int8) // 64)


def test_a_long_sort_is_cut_for_the_threads(monkeypatch):
    monkeypatch.setattr(engine, "thread_count", lambda: 7)
    plan = NATIVE.plan(program_of(mm.trace(mnp.sort, mm.Shape("f32", [1 << 22]))), None)
    assert "parallel tile in 0..7" in listing(plan, "loops")
