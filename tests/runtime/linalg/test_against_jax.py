"""JAX's own linear algebra on our back ends, beside `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm
from minormajor.ir.ops.lapack import ROUTINES
from minormajor.ir.types.dtypes import C64, F32


def normal(dims, dtype=F32):
    real, imaginary = np.random.default_rng(0).standard_normal((2, *dims))
    return (real + 1j * imaginary if dtype == C64 else real).astype(dtype)


def check(function, a):
    module = mm.from_jax(function, a)
    wanted = jax.tree.leaves(jax.block_until_ready(jax.jit(function)(a)))
    for backend in ("interpreter", "numpy", "native"):
        for x, y in zip(jax.tree.leaves(mm.compile(module, backend)(a)), wanted, strict=True):
            np.testing.assert_allclose(x, y, atol=1e-3, rtol=1e-3, err_msg=backend)


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [((3, 3), F32), ((9, 2, 2), C64), pytest.param((2, 100, 100), C64, marks=pytest.mark.slow)],
    ids=str,
)
def test_signs_and_order(dims, dtype):
    """BLAS's threads and the size of the workspace change last bits, and with them a large matrix's signs."""
    decompositions = jnp.linalg.eigh, jnp.linalg.svd, jnp.linalg.eig, jax.lax.linalg.schur
    check(lambda a: [decompose(a) for decompose in decompositions], normal(dims, dtype))


@pytest.mark.parametrize("dims", [(3, 2), (4, 2, 5)], ids=str)
def test_singular_values_alone(dims):
    svd = functools.partial(jax.lax.linalg.svd, compute_uv=False)
    by_qr = functools.partial(svd, full_matrices=False, algorithm=jax.lax.linalg.SvdAlgorithm.QR)
    check(lambda a: (jnp.linalg.matrix_rank(a), svd(a), svd(a, full_matrices=False), by_qr(a)), normal(dims))


def test_singular_values_take_no_room_for_full_vectors():
    a = normal((1_000_000, 2))
    module = mm.from_jax(functools.partial(jnp.linalg.svd, compute_uv=False), a)
    for backend in ("numpy", "native"):
        np.testing.assert_allclose(mm.compile(module, backend)(a), np.linalg.svdvals(a), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype", "attrs", "fits", "overflows"),
    [
        ("syevd", F32, {"mode": "V", "uplo": "L"}, (32_766,) * 2, (32_767,) * 2),
        ("syevd", C64, {"mode": "V", "uplo": "L"}, (32_766,) * 2, (32_767,) * 2),
        ("gesdd", F32, {"mode": "A"}, (26_000,) * 2, (27_000,) * 2),
        ("gesdd", F32, {"mode": "S"}, (30_000, 24_000), (50_000, 24_000)),
        ("gesdd", C64, {"mode": "S"}, (10**6, 1000), (2 * 10**6, 1000)),
        ("gesvd", F32, {"mode": "S"}, (50_000,) * 2, (2**31, 1)),
        ("geqrf", F32, {}, (2, 6 * 10**7), (2, 7 * 10**7)),
        ("getrf", F32, {}, (2**31, 2, 2), (1, 2**31)),
    ],
    ids=str,
)
def test_sizes_that_overflow_32_bits_are_refused(name, dtype, attrs, fits, overflows):
    routine = functools.partial(ROUTINES[name, dtype], **{key: ord(letter) for key, letter in attrs.items()})
    mm.trace(lambda a: routine(a), jax.ShapeDtypeStruct(fits, dtype))
    with pytest.raises(mm.Error, match="overflows 32 bits"):
        mm.trace(lambda a: routine(a), jax.ShapeDtypeStruct(overflows, dtype))


def test_a_huge_eigenproblem_is_refused_at_the_users_line():
    with pytest.raises(mm.Error, match=r"(?s)f32\[33000,33000\].*too large for LAPACK.*test_against_jax.py"):
        mm.from_jax(lambda a: jnp.linalg.eigh(a), jax.ShapeDtypeStruct((33_000, 33_000), F32))


@pytest.mark.parametrize("dims", [(3, 3), (2, 9, 5, 3)], ids=str)
def test_pivots_and_their_permutation(dims):
    check(jax.lax.linalg.lu, normal(dims))
