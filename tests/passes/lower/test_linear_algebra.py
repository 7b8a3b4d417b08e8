import jax
import numpy as np
import pytest

import minormajor as mm

LU = jax.lax.linalg.lu


@pytest.mark.parametrize("dims", [(3, 3), (40, 4, 4), (2, 9, 5, 3), (7, 2, 4)], ids=str)
def test_a_small_permutation_takes_no_loop(dims):
    a = np.random.default_rng(0).standard_normal(dims, np.float32)
    executable = mm.compile(mm.from_jax(LU, a), backend="native")
    assert "while(" not in str(executable.module)
    assert "constant(nan)" not in str(executable.module)
    for found, wanted in zip(executable(a), LU(a), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(("trips", "shift"), [(2, 0), (4, 1)])
def test_other_loops_over_the_pivots_stay(trips, shift):
    def order(a):
        pivots = LU(a)[1]

        def swap(i, rows):
            j = pivots[i]
            return rows.at[i].set(rows[j]).at[j - shift].set(rows[i])

        return jax.lax.fori_loop(0, trips, swap, jax.numpy.arange(4, dtype=np.int32))

    a = np.roll(np.eye(4, dtype=np.float32), 1, 0)
    np.testing.assert_array_equal(mm.compile(mm.from_jax(order, a), backend="native")(a), order(a))
