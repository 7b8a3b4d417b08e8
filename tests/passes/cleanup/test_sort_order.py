"""Comparisons in the order of a sort keep their answers on every pair of special values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm

SPECIAL = [-np.nan, -np.inf, -1, -0.0, 0.0, 1, np.inf, np.nan]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_searchsorted_among_special_values(side, dtype):
    queries = np.array(SPECIAL, dtype)
    table = np.array([-np.inf, -1, 0.0, -0.0, 1, np.inf, np.nan, -np.nan], dtype)
    search = jax.jit(lambda table, queries: jnp.searchsorted(table, queries, side))
    module = mm.from_stablehlo(search.lower(table, queries).as_text())
    assert "TOTALORDER" not in str(mm.optimize(module))
    np.testing.assert_array_equal(mm.compile(module, "native")(table, queries), search(table, queries))
