"""Transforms, solvers, random bits and custom calls."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from op_checks import assert_same, run

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.core.interpreter import evaluate
from minormajor.ir.core.registry import Registry
from minormajor.ir.module import program_of
from minormajor.ir.ops.lapack import ROUTINES
from minormajor.ir.program.custom_calls import custom_call
from minormajor.ir.types.dtypes import BF16, C64, C128, F32, F64, KIND, PRED, S32, U64
from minormajor.ir.types.shape import Shape
from minormajor.ir.types.tuples import leaves_of


def normal(dtype, *dims, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *dims))
    return (real + 1j * imaginary if KIND[dtype] == "c" else real).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


@pytest.mark.parametrize("lengths", [(1,), (5,), (4, 6), (2, 3, 3)])
def test_transforms(lengths):
    x = normal(F32, 2, *lengths)
    wanted = x.astype(C128)
    for axis, n in enumerate(lengths, 1):
        waves = np.exp(-2j * np.pi * np.outer(range(n), range(n)) / n)
        wanted = np.moveaxis(np.tensordot(waves, wanted, (1, axis)), 0, axis)
    for forwards, backwards, given in (("FFT", "IFFT", x.astype(C64)), ("RFFT", "IRFFT", x)):
        spectrum = run(ops.fft, given, fft_type=forwards, fft_length=lengths)
        np.testing.assert_allclose(spectrum, wanted[..., : spectrum.shape[-1]], atol=1e-5)
        np.testing.assert_allclose(run(ops.fft, spectrum, fft_type=backwards, fft_length=lengths), given, atol=1e-5)
    assert run(ops.fft, np.zeros((2, 0)), fft_type="RFFT", fft_length=[0]).shape == (2, 0)


@pytest.mark.parametrize("dtype", [F32, C128], ids=str)
def test_triangular_solve(dtype):
    a, b = normal(dtype, 2, 3, 3) + 3 * np.eye(3, dtype=dtype), normal(dtype, 2, 3, 3, seed=1)
    turns = {"NO_TRANSPOSE": lambda a: a, "TRANSPOSE": lambda a: a.swapaxes(1, 2), "ADJOINT": adjoint}
    for left, lower, unit, turn in itertools.product(*[(False, True)] * 3, turns):
        x = run(ops.triangular_solve, a, b, left_side=left, lower=lower, unit_diagonal=unit, transpose_a=turn)
        matrix = turns[turn](np.where(np.eye(3) * unit, 1, np.tril(a) if lower else np.triu(a)))
        np.testing.assert_allclose(matrix @ x if left else x @ matrix, b, atol=1e-5)
    assert run(ops.triangular_solve, a, b[..., :0], left_side=True).shape == (2, 3, 0)


@pytest.mark.parametrize("dtype", [BF16, F64, C64], ids=str)
def test_cholesky(dtype):
    factor = np.array([[2, 0], [1 + 1j * (dtype == C64), 3]])
    matrices = np.stack([np.tril(factor @ adjoint(factor)), -np.eye(2)])
    wanted = np.stack([factor, np.full((2, 2), np.nan)])
    a, wanted = ((x if dtype == C64 else x.real).astype(dtype) for x in (matrices, wanted))
    assert_same(run(ops.cholesky, a, lower=True), wanted)
    assert_same(run(ops.cholesky, adjoint(a).astype(dtype), lower=False), adjoint(wanted).astype(dtype))


@pytest.mark.parametrize("algorithm", ["rng_default", "rng_three_fry"])
def test_random_bits_are_those_of_xla(algorithm):
    cases = [("u4", ()), ("u1", (3, 5, 1)), ("u2", (3, 2, 3)), ("u8", (7,)), ("u4", (0, 2))]
    state, choice = np.array([0x0123456789ABCDEF, 2**64 - 2], U64), lax.RandomAlgorithm[algorithm.upper()]
    with jax.enable_x64():
        wanted = jax.jit(lambda s: [lax.rng_bit_generator(s, dims, dtype, choice) for dtype, dims in cases])(state)
    ours = [
        run(ops.rng_bit_generator, state, algorithm=algorithm, dtype=np.dtype(dtype), dims=dims)
        for dtype, dims in cases
    ]
    assert_same(ours, wanted)


def test_philox_carries_into_a_third_word_of_state():
    state, both = run(ops.rng_bit_generator, np.array([7, 2**64 - 1, 3], U64), dtype=F32, dims=[8])
    _, second = run(ops.rng_bit_generator, np.array([7, 0, 4], U64), dtype=S32, dims=[4])
    assert (state.tolist(), both[4:].tobytes()) == ([7, 1, 4], second.tobytes())


@pytest.mark.parametrize(("dtype", "low", "high"), [(BF16, 1, 1.03125), (S32, -2, 3), (PRED, 0, 1)], ids=str)
def test_rng_keeps_to_its_interval(dtype, low, high):
    x = run(ops.rng, np.array(low, dtype), np.array(high, dtype), distribution="rng_uniform", dims=[2000])
    assert np.unique(x.astype(F64)).tolist() == np.arange(low, high, 2**-7 if dtype == BF16 else 1).tolist()


def test_normal_rng_has_its_mean_and_deviation():
    x = run(ops.rng, np.float32(5), np.float32(2), distribution="rng_normal", dims=[40_000])
    np.testing.assert_allclose([x.mean(), x.std()], [5, 2], atol=0.2)  # twenty standard errors


def decompositions(square, tall, vector):
    """Every LAPACK routine that JAX calls. Vectors, which are unique only up to a phase, go as their magnitudes."""
    linalg, hermitian = lax.linalg, square @ adjoint(square)
    reflectors, taus = jnp.linalg.qr(tall, mode="raw")
    reflectors = reflectors.swapaxes(-1, -2)
    marked = jnp.zeros(vector.shape, S32).at[..., -1].set(1)
    vectors = [
        linalg.svd(tall, full_matrices=False),
        linalg.svd(adjoint(tall), algorithm=linalg.SvdAlgorithm.QR)[:2],
        linalg.eigh(hermitian, lower=False),
        linalg.eig(square),
        linalg.schur(square),
    ]
    return jax.tree.map(jnp.abs, vectors), [
        linalg.lu(tall),
        linalg.cholesky(hermitian),
        linalg.triangular_solve(square, tall, transpose_a=True, conjugate_a=True),
        linalg.qr(tall),
        linalg.qr(tall, pivoting=True, full_matrices=False),
        jax._src.lax.linalg.geqp3(tall, marked),
        linalg.ormqr(reflectors, taus, tall, transpose=True),
        linalg.svd(tall, compute_uv=False),
        linalg.hessenberg(square),
        linalg.tridiagonal(hermitian),
        [linalg.tridiagonal_solve(vector, vector + 3, -vector, square, perturb_singular=p) for p in (False, True)],
    ]


def check_against_jax(function, *arguments, atol=0.0):
    with jax.enable_x64():
        wanted, module = jax.tree.leaves(jax.jit(function)(*arguments)), mm.from_jax(function, *arguments)
    for number, (ours, theirs) in enumerate(
        zip(leaves_of(evaluate(program_of(module).entry, arguments)), wanted, strict=True)
    ):
        np.testing.assert_allclose(ours, np.asarray(theirs), atol=atol, err_msg=f"result {number}", strict=True)
    return module


@pytest.mark.parametrize(("dtype", "batch", "size"), [(F64, (2,), 4), (C64, (), 3), (F32, (), 1)], ids=str)
def test_lapack_calls_agree_with_jax(dtype, batch, size):
    arguments = [normal(dtype, *batch, *dims) for dims in ((size, size), (size + 2, size), (size,))]
    module = check_against_jax(decompositions, *arguments, atol=1e-9 if dtype == F64 else 1e-4)
    assert {node.op for node in module.instructions} >= {op for (_, of), op in ROUTINES.items() if of == dtype}


def test_bad_matrices_give_nans_in_silence(capfd):
    def program(a):
        return jnp.linalg.svd(a), jnp.linalg.eigvals(a), jnp.linalg.cholesky(-abs(a))[1], lax.linalg.schur(a)

    for bad in (np.nan, np.inf):
        a = np.array([[1, 2], [3, bad]], F32)
        assert all(np.isnan(x).all() for x in evaluate(program_of(mm.from_jax(program, a)).entry, [a]))
    assert capfd.readouterr() == ("", "")


def test_sparse_products_and_approximate_top_k():
    def program(data, columns, starts, x):
        matrix = sparse.BCSR((data, columns, starts), shape=(3, 4))
        return matrix @ x, matrix @ x[:, 0], lax.approx_max_k(x, 2), lax.approx_min_k(x, 3, reduction_dimension=0)

    data, columns, starts = normal(F32, 4), np.array([3, 0, 1, 4], S32), np.array([0, 2, 2, 3], S32)
    check_against_jax(program, data, columns, starts, normal(F32, 4, 5), atol=1e-6)
    with pytest.raises(mm.Error, match="out of range"):
        mm.ops["cpu_csr_sparse_dense_ffi"](data, starts, columns + 1, normal(F32, 4))


def call(target, result, *operands, **config):
    return custom_call(target, operands, Shape.parse(result), config, Registry())


def test_custom_calls_that_stand_for_plain_ops():
    x = np.array([1, 3, 2], F32)
    assert_same(call("Sharding", "f32[3]", x), x)
    assert_same(call("LayoutConstraint", "f32[3]{0}", x), x)
    assert_same(call("mhlo.erf", "(f32[3])", x), [ops.erf(x)])
    assert_same(call("TopK", "(f32[2], s32[2])", x), (x[1:], np.array([1, 2], S32)))


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda a: call("mystery", "f32[]", a), "no op serves the custom call 'mystery'"),
        (lambda a: call("Sharding", "f32[]", a), "gives f32"),
        (lambda a: call("lapack_dgetrf_ffi", "f32[]", a), "not defined on"),
        (lambda a: call("lapack_spotrf_ffi", "f32[]", a, uplo=0), "letters LU"),
        (lambda a: call("lapack_spotrf_ffi", "f32[]", a, uplo=ord("L")), "must be f32"),
        (lambda a: call("lapack_sorgqr_ffi", "f32[]", a, a[0]), "do not fit"),
        (lambda a: ops.cholesky(a), "square"),
        (lambda a: ops.triangular_solve(a[:, :2], a), "right-hand side"),
        (lambda a: ops.fft(a, fft_type="RFFT", fft_length=[4]), "needs f32"),
        (lambda a: ops.fft(a, fft_type="FFT", fft_length=[3]), "not defined on"),
        (lambda a: ops.rng_bit_generator(a, dtype=S32, dims=[]), "state"),
    ],
)
def test_refusals(attempt, cause):
    with pytest.raises(mm.Error, match=cause):
        attempt(np.zeros((2, 3), F32))
