"""Sorts and top_k in native code, on lengths either side of each change of method."""

import ml_dtypes
import numpy as np
import pytest
from in_native import check_native, left_to_the_host

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir import ops
from minormajor.ir.program.trace import trace_region, type_of, unpack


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


def test_only_a_long_sort_goes_to_numpy():
    assert left_to_the_host(mm.compile(mm.trace(mnp.sort, mm.Shape("f32", [1 << 20])), "native")) == ["sort"]
    assert not left_to_the_host(mm.compile(mm.trace(mnp.sort, mm.Shape("f32", [1 << 12, 256])), "native"))
