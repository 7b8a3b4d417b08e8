"""Pads and concatenates of short axes, which a nest joins into longer ones."""

import numpy as np
import pytest

import minormajor as mm
from minormajor import lax


def check(function, dims, dtype):
    x = np.arange(np.prod(dims)).reshape(dims).astype(dtype)
    np.testing.assert_array_equal(mm.jit(function, "native")(x), mm.jit(function, "interpreter")(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dims", [(7, 3, 3, 4), (7, 3, 3, 2), (4, 2, 5, 3)])
@pytest.mark.parametrize("outer", [(0, -1, 0), (1, 2, 0)])
def test_a_pad_of_two_axes_that_each_lie_over_a_short_one(dims, dtype, outer):
    check(lambda x: lax.pad(x, dtype(-1), [outer, (0, 0, 0), (2, 0, 0), (0, 0, 0)]), dims, dtype)


def check_any_edges(rng):
    dims = tuple(rng.integers(2, 5, rng.integers(3, 7)).tolist())
    dtype = [np.float32, np.float64, np.int8][rng.integers(3)]
    paddings = [[(*rng.integers(0, 3, 1), *rng.integers(-1, 3, 1), 0) for _ in dims] for _ in range(2)]
    axes = rng.random((2, len(dims))) < 0.4
    kinds = rng.integers(3, size=2)
    along = rng.integers(len(dims), size=2)

    def function(x):
        for padding, is_padded, kind, axis in zip(paddings, axes, kinds, along):
            if kind:
                x = lax.pad(x, dtype(-1), [each if flag else (0, 0, 0) for each, flag in zip(padding, is_padded)])
            else:
                x = lax.concatenate([x, -x], int(axis))
        return x

    check(function, dims, dtype)


@pytest.mark.parametrize("seed", range(30))
def test_edges_along_any_axes(seed):
    check_any_edges(np.random.default_rng(seed))
