"""Whole programs on the numpy back end: its fast paths against the interpreter, its buffers, and its threads."""

import itertools
import os
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import workloads
from programs import random_program
from properties import assert_same, check_backend, check_donation

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.types.convert import convert
from minormajor.ir.types.dtypes import BY_NAME
from minormajor.ir.types.layout import has_layout
from minormajor.ir.types.shape import order_of
from minormajor.ir.types.tuples import leaves_of
from minormajor.ir.values.memory import ALLOCATOR
from minormajor.runtime.numpy import blocks, elementwise, runner, source, tiles

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -7.0, 1e-40, 3e38, np.inf, -np.inf, np.nan]


def check(function, *arguments, ulps=0):
    """Gives the executable."""
    module = mm.trace(function, *arguments)
    executable = mm.compile(module, "numpy")
    with warnings.catch_warnings(action="error"):
        results = leaves_of(executable(*arguments))
    for got, want in zip(results, leaves_of(mm.compile(module, "interpreter")(*arguments)), strict=True):
        assert_same(got, want, ulps)
    return executable


def drawn(values, dims, dtype="f32", seed=0):
    return convert(np.random.default_rng(seed).choice(np.array(values), dims), BY_NAME[dtype])


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16", "f16", "f8e5m2", "s32", "u8"])
@pytest.mark.parametrize("dims", [(200,), (60, 70)])
def test_extrema_and_selections_keep_zeros_and_nans(dtype, dims):
    def function(x, y, z):
        bounds = [convert(bound, x.dtype) for bound in (0.0, -0.0, 1.0, -1.0, np.nan)]
        by_constants = [pick(*pair) for pick in (lax.max, lax.min) for c in bounds for pair in ((x, c), (c, y))]
        clamped = lax.clamp(x, y, z), lax.clamp(bounds[0], x, bounds[2]), lax.clamp(y, mnp.full_like(x, -1), z)
        selected = mnp.where(x < y, y, z), mnp.where(x[0] < y[0], x * y, bounds[1])
        return lax.max(x, y), mnp.minimum(x, y[0]), *by_constants, *clamped, *selected

    check(function, *(drawn(SPECIAL, dims, dtype, seed) for seed in range(3)))


@pytest.mark.parametrize("dtype", ["f32", "s32", "u8"])
def test_ops_on_scalars(dtype):
    def function(x, y):
        ops = (lax.max, lax.min, lax.div, lax.rem, lax.add, lambda x, y: lax.clamp(x, y, x + x), lambda x, _: abs(x))
        return *(op(x, y) for op in ops), x.astype("int8"), x.astype("float64"), x.astype("bfloat16")

    values = convert(np.array(SPECIAL), BY_NAME[dtype])
    ours, reference = (mm.jit(function, backend) for backend in ("numpy", "interpreter"))
    for x, y in itertools.product(values, repeat=2):
        for got, want in zip(ours(x, y), reference(x, y)):
            assert_same(got, want)


@pytest.mark.parametrize("dtype", ["s8", "s32", "s64", "u32"])
def test_integer_division_by_constants(dtype):
    x = drawn([*range(-20, 20), -1e30, 1e30], 500, dtype)
    check(lambda x: tuple(op(x, x.dtype.type(c)) for op in (lax.div, lax.rem) for c in (0, 1, 7, 8, 127)), x)


@pytest.mark.parametrize("values", [[-128.9, 127.9, -0.5], [128.0, 1.0], [-129.0, 1.0], [2.0**31, 1.0], [np.nan, 1.0]])
def test_floats_saturate_into_integers(values):
    check(lambda x: (x.astype("int8"), x.astype("uint8"), x.astype("int32")), drawn(values, 3000))


ELEMENTARY = ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "rsqrt", "logistic", "erf"]


@pytest.mark.parametrize("name", ELEMENTARY)
def test_elementary_functions_stay_within_four_ulps(name):
    spread = np.arange(0, 1 << 32, 100_003, dtype=np.uint64).astype(np.uint32).view("f4")
    check(
        getattr(lax, name),
        np.concatenate([spread, np.linspace(-5, 5, 20_001, dtype="f4"), SPECIAL], dtype="f4"),
        ulps=4,
    )


def test_powers():
    x, y = drawn([*SPECIAL, 1.7, -2.0], (40, 50)), drawn([*SPECIAL, 1.7, -2.0], (40, 1), seed=1)
    check(lambda x, y: (x**y, x**0.5, x**1.7, 2.5**x), x, y, ulps=4)


@pytest.mark.parametrize(
    "dims", [(700, 3), (3, 700), (50, 9, 70), (5, 5000), (4100, 3, 40), (3, 200_000), (40, 16, 900)]
)
def test_reductions_over_every_set_of_axes(dims):
    every = [axes for count in range(len(dims)) for axes in itertools.combinations(range(len(dims)), count + 1)]
    check(lambda x: tuple(op(x * 2, axes) for op in (mnp.sum, mnp.max) for axes in every), drawn([-2, 0, 1], dims))
    check(lambda x: tuple(mnp.min(x, axes) for axes in every), drawn(range(999), dims, "s32"))


@pytest.mark.parametrize("dims", [(4, 5), (300, 20), (2000, 300)])
def test_reductions_of_signed_zeros(dims):
    def function(x):
        sums = [lax.reduce(-abs(x), start, lax.add, (axis,)) for start in np.array([0, -0.0], "f4") for axis in (0, 1)]
        return *sums, *(op(y, axis) for op in (mnp.max, mnp.min) for y in (x, -x) for axis in (0, 1, None))

    check(function, drawn([-0.0] * 30 + [0.0], dims))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s32"])
def test_argmax_keeps_the_first(dtype):
    x = drawn([0.0, -0.0, -1.0, 2.0] * 9 + [np.nan], (40_000, 7), dtype)
    check(lambda x: (mnp.argmax(x, 1), mnp.argmin(x, 0)), x)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f8e4m3fn"])
def test_a_chain_on_every_value_of_a_narrow_float(dtype):
    def function(x, y):
        return workloads.gelu(mnp, x) * y, mnp.exp(x * y - 1) > 1

    x = np.arange(1 << 18).astype(f"u{BY_NAME[dtype].itemsize}").view(BY_NAME[dtype]).reshape(512, 512)
    check(function, x, x.T)


def test_large_views_copies_and_pads():
    def function(x):
        padded = lax.pad(x, np.float32(7), [(2, -3, 0), (-1, 2, 1)])
        return x[::-1], x[1::2, 3:], x.T, x.T + 1, padded, mnp.pad(x, 1), mnp.concatenate([x, -x], 1)

    check(function, np.arange(1024 * 512, dtype="f4").reshape(1024, 512))


def test_sums_of_small_integers_that_may_wrap_are_exact():
    x = drawn([-128, 127], (40, 3000), "s8")
    check(lambda x: tuple(mnp.matmul(x, x.T, preferred_element_type=t) for t in ("int8", "int32", "int64")), x)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0), (1, 2, 0)])
def test_results_and_buffers_have_the_strides_of_their_layouts(monkeypatch, order):
    seen, kernel_for = [], runner.kernel_for

    def spying(x):
        def spy(*arrays):
            seen.extend(zip(arrays, [*(operand.shape for operand in x.operands), x.shape], strict=True))
            kernel(*arrays)

        return (kernel := kernel_for(x)) and spy

    def function(xp, x):
        return ((x * 2) @ x.swapaxes(1, 2) + 1) @ x - 3

    monkeypatch.setattr(runner, "kernel_for", spying)
    x = drawn(range(5), (3, 4, 5))
    result = mm.jit(lambda x: function(mnp, x), "numpy", in_layouts=[order], out_layouts=[order])(x)
    assert_same(result, function(np, x))
    assert len(seen) == 6 and all(has_layout(array, order_of(shape)) for array, shape in seen)
    assert has_layout(result, order)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_when_every_array_counts_as_large(monkeypatch, seed):
    monkeypatch.setattr(tiles, "TILE", 4)
    monkeypatch.setattr(tiles, "_LEAST_ROW", 2)
    monkeypatch.setattr(source, "LARGE_COPY", 2)
    monkeypatch.setattr(blocks, "TILE", 4)
    monkeypatch.setattr(blocks, "_LARGEST_TILE", 6)
    monkeypatch.setattr(elementwise, "_FEW", 2)
    check_backend(random_program(seed), "numpy")
    check_donation(random_program(seed), "numpy")


@pytest.mark.parametrize("name", ["transformer_f32", "transformer_bf16"])
def test_a_transformer_block_needs_under_half_the_memory_of_its_intermediates(monkeypatch, name):
    function, arguments = workloads.WORKLOADS[name](mnp, lax)
    module = mm.trace(function, *arguments)
    free = ("parameter", "broadcast", "reshape", "transpose")  # NumPy's views cost nothing
    every = sum(x.shape.nbytes for x in module.instructions if x.op.name not in free)
    executable = mm.compile(module, "numpy")
    ALLOCATOR.usage()
    monkeypatch.setattr(ALLOCATOR, "_spare", {})  # or old blocks would go uncounted
    tracemalloc.start()
    try:
        executable(*arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < peak <= every / 2


DIGEST = """
import hashlib, minormajor as mm, numpy as np, workloads

def function(x, w, ids):
    y = workloads.softmax(mm.numpy, x @ w)
    z = x.astype("f8").ravel()[:50_000]
    return y.sum(), y.sum(0), y.at[ids].add(y), x[:1] @ w, w @ x[0], x.T @ x[:, :2], z @ z

arguments = *workloads.normal((700, 900), (900, 900)), np.arange(700) ** 2 % 700
print(hashlib.sha256(b"".join(y.tobytes() for y in mm.jit(function, "numpy")(*arguments))).hexdigest())
"""


def test_results_do_not_depend_on_the_number_of_threads():
    def digest(count):
        settings = {**os.environ, "MINORMAJOR_THREADS": count, "OPENBLAS_NUM_THREADS": count}
        return subprocess.check_output(
            [sys.executable, "-c", DIGEST], env=settings, cwd=Path(workloads.__file__).parent
        )

    assert digest("1") == digest("3")


def test_threads_may_call_one_executable_at_once():
    function = mm.jit(lambda x: ((x @ x.T + 1) * 2).sum(0), "numpy")
    xs = [drawn(range(3), (600, 8), seed=seed) for seed in range(4)] * 3
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(xs, pool.map(function, xs)):
            assert_same(result, ((x @ x.T + 1) * 2).sum(0))


def test_a_call_leaves_numpys_settings_alone():
    with np.errstate(all="raise"):
        before = np.geterr(), np.getbufsize()
        assert np.isnan(mm.jit(lambda x: x / x, "numpy")(np.zeros(1 << 19, "f4"))).all()
        assert (np.geterr(), np.getbufsize()) == before
