"""JAX's random bits become one op, but only where that is what the function computes."""

import jax
import numpy as np
import pytest

import minormajor as mm
from minormajor.frontend.jax.bridge.internals import lower

KEY = np.array([7, 2**32 - 3], np.uint32)


def draws(key):
    keys = jax.random.split(key, 3)
    return (
        jax.random.bits(key, (3, 5)),
        jax.vmap(lambda key: jax.random.bits(key, (4,)))(keys),
        jax.random.fold_in(key, 9),
    )


def names(module):
    return [node.op.name for node in module.instructions]


@pytest.mark.parametrize("backend", ["interpreter", "numpy", "native", "xla"])
def test_the_bits_are_jaxs(backend):
    module = mm.from_jax(draws, KEY)
    assert names(module).count("threefry") == 4 and "while" not in names(module)
    np.testing.assert_equal(mm.compile(mm.parse(str(module)), backend)(KEY), jax.device_get(draws(KEY)))


def test_a_function_that_only_has_the_name_is_imported_as_written():
    text = lower(draws, [KEY], pass_from=2**20)[0].text()
    assert "call @threefry2x32" in text
    module = mm.from_stablehlo(text.replace("[13, 15, 26, 6]", "[13, 15, 26, 7]"))
    assert "threefry" not in names(module)
    assert not np.array_equal(mm.compile(module)(KEY)[0], draws(KEY)[0])
