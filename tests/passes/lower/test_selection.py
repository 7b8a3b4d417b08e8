"""A sort that is read at a few positions becomes a partial sort, and gives the very same bits."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from in_native import check_native
from properties import assert_results, interpret

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.frontend.jit.backends import NATIVE
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.ir.program.trace import trace_region

RNG = np.random.default_rng(0)
TIES = RNG.choice([0.0, -0.0, np.nan, -np.nan, 1.5, -np.inf], (4, 601), p=[0.3, 0.3, 0.1, 0.1, 0.1, 0.1])
X = np.where(RNG.random(TIES.shape) < [[0], [0.2], [0.6], [1]], TIES, RNG.standard_normal(TIES.shape))


def sorts_in(module):
    steps = NATIVE.plan(program_of(module), None).entry.all_steps()
    return [step.instruction.op.name for step in steps if "sort" in step.instruction.op.name]


def ends_and_middle(x):
    ordered = mnp.sort(x)
    return ordered[:, :3], ordered[1:, 295:305:2], ordered[:, 300], ordered[:, -40:]


def by_two_keys(x):
    _, second, third = lax.sort((x > 0, x, mnp.cumsum(mnp.ones(x.shape, np.int32), 1)), num_keys=2)
    return second[:, 100:104], third[:, 500]


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (ends_and_middle, np.float32),
        (ends_and_middle, ml_dtypes.bfloat16),
        (lambda x: mnp.argsort(x.T, 0, descending=True)[np.array([[5, 600], [-1, 250]])], np.float64),
        (by_two_keys, np.float32),
        (lambda x: mnp.sort(x, 0)[1], np.float32),
        (lambda x: mnp.sort(x[:, 1:].reshape(4, 24, 25))[..., 12], ml_dtypes.bfloat16),
        (lambda x: mnp.argsort(x[:, :590].reshape(-1, 10), descending=True)[:, 3:5], np.float64),
        (lambda x: (mnp.argsort(x)[::-1, ::-1][:, :5], mnp.argsort(x)[:, 7]), np.float32),
    ],
)
def test_a_few_positions_are_selected(function, dtype):
    module = mm.trace(function, x := X.astype(dtype))
    assert sorts_in(module) == ["partial-sort"]
    check_native(module, x)


@pytest.mark.parametrize("function", [lambda x: jnp.median(x[:, 1:], 1), lambda x: jnp.percentile(x, np.r_[5, 95], 1)])
def test_jaxs_medians_and_quantiles(function):
    module = mm.from_jax(function, x := X.astype(np.float32))
    assert sorts_in(module) == ["partial-sort"]
    check_native(module, x)


def test_starts_that_are_out_of_bounds_are_moved_first():
    def f(x):
        axes = {"offset_dims": (1, 2), "collapsed_slice_dims": (), "start_index_map": (1, 0), "index_vector_dim": 1}
        return ops.gather(mnp.sort(x), np.int32([[-7, 9], [900, -1], [40, 1]]), slice_sizes=(2, 3), **axes)

    module = mm.trace(f, X)
    assert sorts_in(module) == ["partial-sort"]
    check_native(module, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: mnp.sort(x)[:, :300],
        lambda x, i: mnp.sort(x)[0],
        lambda x, i: mnp.sort(x)[:, i],
        lambda x, i: (ordered := mnp.sort(x), ordered[:, 0]),
        lambda x, i: mnp.sort(x[:, :20])[:, 0],
    ],
)
def test_other_sorts_stay(function):
    assert sorts_in(mm.trace(function, X, np.int32(1))) == ["sort"]


def partial(x, starts=(1, 9), limits=(3, 10)):
    less = trace_region(lambda a, b: a < b, [mm.Shape("s32")] * 2)
    return ops.partial_sort(x, dimension=1, starts=starts, limits=limits, to_apply=less)


def test_the_op_prints_parses_and_goes_to_jax():
    x = RNG.integers(0, 99, (2, 10), np.int32)
    module = mm.parse(str(mm.trace(partial, x)))
    for results in (interpret(module, [x]), [np.asarray(mm.compile(module, "xla")(x))]):
        assert_results(results, [np.sort(x)[:, [1, 2, 9]]], None, "")
    with pytest.raises(mm.Error, match=r"\[9:11\] is no run"):
        mm.trace(lambda x: partial(x, limits=(3, 11)), x)
