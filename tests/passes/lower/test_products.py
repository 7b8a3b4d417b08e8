"""The rewrites that spare a product needless work."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import minormajor as mm
from minormajor.passes.lower import depthwise

RNG = np.random.default_rng(0)


def whole(*dims, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return RNG.integers(-3, 4, dims).astype(dtype)


def compiled_and_checked(module, *args):
    executable = mm.compile(module, "native")
    expected = mm.compile(module, "interpreter")(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, (executable(*args), expected)), strict=True):
        np.testing.assert_array_equal(*(np.asarray(x, np.float64) for x in (ours, theirs)))
    return executable


def by_text(function, *args):
    return mm.from_stablehlo(jax.jit(function).lower(*args).as_text())


def dots_of(executable):
    return [line for line in str(executable.module).splitlines() if " dot(" in line]


def widened(w, scales):
    return w.astype(scales.dtype) * scales


SCALED = {
    "groups along rows": (lambda x, w, s: widened(w, s).reshape(256, -1) @ x, (128,), (256, 4, 32), (256, 4, 1)),
    "groups along columns": (
        lambda x, w, s: x @ widened(w, s).reshape(128, -1),
        (1, 1, 128),
        (4, 32, 256),
        (4, 1, 256),
    ),
    "repeated scales": (lambda x, w, s: x @ widened(w, s.repeat(32, 1)).T, (1, 128), (256, 128), (256, 4)),
    "squares with a zero point": (
        lambda x, w, s: x @ (widened(w, s.repeat(16, 0).repeat(32, 1)) - 1),
        (128,),
        (128, 256),
        (8, 8),
    ),
    "a batch": (
        lambda x, w, s: jnp.einsum("dbe,nebd->bn", x, widened(w, s)),
        (8, 5, 4),
        (210, 4, 5, 8),
        (210, 1, 5, 1),
    ),
}


@pytest.mark.parametrize("case", SCALED)
def test_a_matrix_that_one_row_reads_is_never_stored(case):
    function, *dims = SCALED[case]
    dtype = ml_dtypes.bfloat16 if len(case) % 2 else np.float32
    args = [whole(*sizes, dtype=dtype) for sizes in dims]
    assert not dots_of(compiled_and_checked(by_text(function, *args), *args))


def test_long_rows_of_weights_are_prefetched():
    args = whole(130), whole(130, 33_000), whole(33_000)
    assert "prefetch" in compiled_and_checked(by_text(lambda x, w, s: x @ widened(w, s), *args), *args).source


def test_groups_that_cross_rows_and_weights_with_other_readers():
    def function(x, w, s):
        shared = widened(w, s).reshape(384, -1)
        return (2 * widened(w, s + 1)).reshape(256, -1) @ x, shared @ x[:96], shared

    args = whole(144), whole(384, 3, 32, dtype=np.int8), whole(384, 3, 1)
    assert dots_of(compiled_and_checked(by_text(function, *args), *args))


@pytest.mark.parametrize(
    ("narrow", "wide", "is_exact"),
    [(np.int8, np.int32, True), (np.uint8, np.float32, True), (np.int16, ml_dtypes.bfloat16, False)],
)
def test_integers_are_widened_by_the_product(narrow, wide, is_exact):
    args = whole(40, 50, dtype=wide), (whole(60, 50) * 301).astype(np.int32).astype(narrow)
    executable = compiled_and_checked(by_text(lambda x, w: x @ w.astype(wide).T, *args), *args)
    assert (" convert(" not in str(executable.module)) == is_exact


@pytest.mark.parametrize("seed", range(8))
def test_a_depthwise_convolution_is_a_sum_of_shifts(monkeypatch, seed):
    monkeypatch.setattr(depthwise, "_LEAST_RESULTS", 1)
    rng = np.random.default_rng(seed)
    rank, features = 1 + seed % 2, rng.choice([1, 5, 16]).item()

    def each(*options):
        return tuple(rng.choice(options, rank).tolist())

    dtype = ml_dtypes.bfloat16 if seed % 3 == 0 else np.float32
    x, w = whole(2, features, *each(14, 19), dtype=dtype), whole(features, 1, *each(1, 2, 3), dtype=dtype)
    w.flat[0] = np.inf if seed > 5 else 1
    specs = {f"{name}_spec": tuple(rng.permutation(rank + 2).tolist()) for name in ("lhs", "rhs", "out")}
    args = [array.transpose(np.argsort(spec)).copy() for array, spec in zip((x, w), specs.values())]
    attrs = {"pad_low": each(-1, 0, 2, 30), "pad_high": each(-2, 0, 1), "rhs_dilate": each(1, 4), **specs}
    attrs |= {"rhs_reversal": each(0, 1), "window_stride": each(1), "lhs_dilate": each(1)}
    module = mm.trace(lambda *xs: mm.ops["convolution"](*xs, dtype=dtype, feature_group_count=features, **attrs), *args)
    with np.errstate(invalid="ignore"):
        assert "convolution(" not in str(compiled_and_checked(module, *args).module)


@pytest.fixture(scope="module")
def experts():
    def both_ways(x, w, sizes, dy):
        y, backwards = jax.vjp(lambda x, w: jax.lax.ragged_dot(x, w, sizes), x, w)
        return y, *backwards(dy)

    args = [whole(100, 40), whole(6, 40, 50), np.zeros(6, np.int32), whole(100, 50)]
    return by_text(both_ways, *args), args


@pytest.mark.parametrize("sizes", [(37, 0, 1, 40, 2, 20), (0, 0, 9, 0, 0, 0), (60, -25, 30, -99, 200, 5)], ids=str)
@pytest.mark.parametrize("weight", [1, np.inf])
def test_a_ragged_dot_that_jax_wrote_as_a_dense_one(experts, sizes, weight):
    module, (x, w, _, dy) = experts
    w = w.copy()
    w[2, 7, 9] = weight
    with np.errstate(invalid="ignore"):
        executable = compiled_and_checked(module, x, w, np.int32(sizes), dy)
    assert "[6,100," not in str(executable.module)
