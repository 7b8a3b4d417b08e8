"""What JAX's libraries emit runs here, as JAX lowers it and as XLA optimizes it."""

import jax
import numpy as np
import pytest
from jax_programs import PROGRAMS, optimized_dump
from speed import agree
from workloads import WORKLOADS

import minormajor as mm


def assert_agree(got, want, exact):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if exact or theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, strict=True)
        else:
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * abs(np.asarray(theirs)).max(), strict=True)


def both_ways(function, arguments):
    """JAX's results, and ours through `from_jax` and through the optimized dump."""
    compiled, leaves = jax.jit(function).lower(*arguments).compile(), jax.tree.leaves(arguments)
    dump, constants = optimized_dump(compiled)
    imported = mm.compile(mm.from_jax(function, *arguments), backend="numpy")(*leaves)
    return compiled(*arguments), imported, mm.compile(mm.parse(dump), backend="numpy")(*constants, *leaves)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    expected, *ours = both_ways(*PROGRAMS[name])
    for results in ours:
        assert_agree(results, expected, exact=name == "random_bits")


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_from_jax(name):
    function, arguments = WORKLOADS[name](jax.numpy, jax.lax)
    expected, *ours = both_ways(function, arguments)
    for results in ours:
        assert agree(results, expected, arguments)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_to_jax(name):
    function, arguments = WORKLOADS[name](mm.numpy, mm.lax)
    module = mm.optimize(mm.trace(function, *arguments))
    assert agree(mm.to_jax(module)(*arguments), mm.compile(module, backend="numpy")(*arguments), arguments)
