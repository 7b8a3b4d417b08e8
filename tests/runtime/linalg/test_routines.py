"""Native code against the reference kernels, which are LAPACK itself."""

import itertools

import numpy as np
import pytest
import threadpoolctl

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.module import program_of
from minormajor.ir.ops import lapack
from minormajor.ir.ops.lapack import ROUTINES
from minormajor.ir.plan.machine import Machine
from minormajor.ir.program.trace import unpack
from minormajor.ir.types.dtypes import BF16, C64, C128, F32, F64, KIND
from minormajor.passes.lower.linear_algebra import lower_linear_algebra
from minormajor.runtime.native.lowerings import target_for

slow = pytest.mark.slow
# The type, the batch and the size: unrolled and in loops, alone and in vectors with a last group that is not full.
WAYS = [(F32, (), 2), (C128, (11,), 3), (F64, (), 5), (F32, (3, 7), 9), (F64, (), 26)]
MORE_WAYS = [(C64, (), 2), (F32, (11,), 3), (C64, (), 7), (C64, (9,), 6), (F64, (9,), 1), (F32, (2,), 70)]
SOLVES = [
    (C64, (), 2, 2),
    (C64, (9,), 4, 3),
    (C64, (), 9, 19),
    (F32, (2,), 35, 3),
    (F64, (), 50, 37),
    (C128, (), 370, 40),
    (C128, (), 370, 1),
    (F64, (), 531, 75),
]


def cases(names, quick, slower):
    return pytest.mark.parametrize(names, [*quick, *(pytest.param(*case, marks=slow) for case in slower)], ids=str)


def normal(dtype, *dims, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *dims))
    return (real + 1j * imaginary if KIND[dtype] == "c" else real).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def call(name, *operands, **attrs):
    codes = {key: ord(value) if isinstance(value, str) else value for key, value in attrs.items()}
    return unpack(ROUTINES[name, operands[0].dtype](*operands, **codes))


def native(function, *arguments):
    executable = mm.compile(mm.trace(function, *arguments), backend="native")
    assert "left to the host" not in executable.source
    return executable


def assert_close(found, wanted, roundings=500):
    """Each matrix is held to its own magnitude."""
    for x, y in zip(found, wanted, strict=True):
        if KIND[y.dtype] == "i":
            np.testing.assert_array_equal(x, y)
            continue
        scale = np.abs(np.where(np.isfinite(y), y, 0)).max(tuple(range(1, y.ndim)), initial=1e-30, keepdims=True)
        np.testing.assert_allclose(x / scale, y / scale, rtol=0, atol=roundings * np.finfo(y.dtype).eps)


def check(function, *arguments):
    with np.errstate(all="ignore"):
        assert_close(native(function, *arguments)(*arguments), function(*arguments))


@cases("dtype, m, n", [(F32, 8193, 7), (F64, 9100, 19)], [(F32, 70001, 2), (F64, 8192, 96)])
def test_tall_qr(dtype, m, n):
    def factors(a):
        return *call("geqrf", a), *call("orgqr", *call("geqrf", a))

    a = normal(dtype, m, n)
    executable = native(factors, a)
    assert "find_reflector" in executable.source
    limits = np.finfo(dtype)
    one_column = np.arange(n) == n // 2
    awkward = [a * np.where(one_column, scale, 1).astype(dtype) for scale in (0, limits.tiny**0.7, limits.max**0.7)]
    spoiled = [np.where(a > 4 * ~one_column, value, a) for value in (np.nan, np.inf)]
    for x in (a, np.triu(a), *awkward, *spoiled):
        with np.errstate(all="ignore"):
            assert_close(*([y.T for y in results] for results in (executable(x), factors(x))))


@cases("dtype, batch, n", WAYS, MORE_WAYS)
def test_factorizations(dtype, batch, n):
    def factors(a, positive, b):
        return (
            *call("getrf", a),
            *call("potrf", positive, uplo="LU"[n % 2]),
            *(reflectors := call("geqrf", a)),
            *call("orgqr", *reflectors),
            *call("trsm", positive, b, side="L", uplo="U", trans_x="C", diag="N"),
        )

    a = normal(dtype, *batch, n, n)
    check(factors, a, a @ adjoint(a) + n * np.eye(n, dtype=dtype), normal(dtype, *batch, n, 2))


@cases("batch, m, n", [((9,), 2, 3)], [((), 4, 2), ((9,), 9, 6), ((), 5, 8)])
def test_matrices_that_are_not_square(batch, m, n):
    def factors(a, square):
        product = call("orgqr", square, call("geqrf", square[..., : min(m, n) - 1])[1])
        return *call("getrf", a), *call("geqrf", a), call("gesdd", a, mode="A")[1], *product

    check(factors, normal(F64, *batch, m, n), normal(F64, *batch, m, m))


@cases("dtype, batch, n, others", SOLVES[:1], SOLVES[1:])
def test_every_triangular_solve(dtype, batch, n, others):
    def solutions(a, left, right):
        return tuple(
            call("trsm", a, left if side == "L" else right, side=side, uplo=uplo, trans_x=trans, diag=diag)[0]
            for side, uplo, trans, diag in itertools.product("LR", "LU", "NTC", "NU")
        )

    a = normal(dtype, *batch, n, n) / n + 2 * np.eye(n, dtype=dtype)
    check(solutions, a, normal(dtype, *batch, n, others), normal(dtype, *batch, others, n))


@cases("dtype, n, others", [(F64, 530, 1)], [(F32, 741, 1), (F32, 741, 70)])
def test_a_nan_in_a_large_triangle_spreads_though_it_meets_a_zero(dtype, n, others):
    def solutions(a, b):
        return tuple(call("trsm", a, b, side="L", uplo="L", trans_x=trans, diag="N")[0].T for trans in "NT")

    a = normal(dtype, n, n) / n + 2 * np.eye(n, dtype=dtype)
    b = normal(dtype, n, others)
    b[0] = 0
    executable = native(solutions, a, b)
    assert_close(executable(a, b), solutions(a, b))
    a[400, 0] = np.nan
    assert np.isnan(executable(a, b)[0][:, 400]).all()
    assert_close(executable(a, b), solutions(a, b))


def awkward(dtype, n):
    """Small integers tie for pivots and are often singular. The last few are huge, tiny or not finite."""
    a = np.random.default_rng(n).integers(-2, 4, (120, n, n)).astype(dtype)
    a[:3] = np.array([0, 1, 0.1]).reshape(3, 1, 1)
    a[3] = np.eye(n)
    a[4] = np.arange(n * n).reshape(n, n)
    for at, (i, j, value) in enumerate(itertools.product((0, -1), (0, -1), (np.nan, np.inf)), 1):
        a[-at, i, j] = value
    a[-9] *= np.finfo(dtype).max / 100
    a[-10] *= np.finfo(dtype).tiny * 100
    return a


@cases("dtype, n, alone", [(F32, 3, False)], [(F64, 3, True), (F32, 7, True), (C128, 5, False), (F32, 30, False)])
def test_awkward_matrices_give_what_lapack_gives(dtype, n, alone):
    def factors(a):
        tridiagonal = call("gtsv", a[..., 0], a[..., 1], a[..., 2], a)
        values = call("syevd", a, mode="V", uplo="L")[1:], call("gesdd", a, mode="N")[1::3]
        return *call("getrf", a), *call("potrf", a, uplo="L"), *call("geqrf", a), *tridiagonal, *values[0], *values[1]

    a = awkward(dtype, n)
    executable = native(factors, a[0] if alone else a)
    with np.errstate(all="ignore"):
        found = map(np.stack, zip(*map(executable, a))) if alone else executable(a)
        assert_close(found, factors(a))


@cases("dtype, n", [(F64, 100)], [(F32, 270), (C64, 200)])
def test_a_nan_spreads_through_a_large_matrix_as_in_lapack(dtype, n):
    def factors(a):
        reflectors = call("geqrf", a)
        return *reflectors, *call("orgqr", *reflectors), *call("getrf", a), *call("potrf", a, uplo="L")

    a = normal(dtype, n, n) + 3 * n * np.eye(n, dtype=dtype)
    executable = native(factors, a)
    for at, value in [((70, 40), np.nan), ((3, n - 5), np.nan), ((50, 50), np.inf)]:
        spoiled = a.copy()
        spoiled[at] = value
        with np.errstate(all="ignore"):
            found = executable(spoiled)
            assert np.isfinite(found[2][:, :40]).all()
            assert_close(found, factors(spoiled))


@cases("batch, n", [((), 5), ((), 20)], [((9,), 5)])
def test_singular_solves_give_the_infinities_of_blas(batch, n):
    def solutions(a, b):
        return tuple(call("trsm", a, b, side=side, uplo="L", trans_x="N", diag="N")[0] for side in "LR")

    a = np.ones((*batch, n, n), F32)
    a[..., 2, 2] = 0
    check(solutions, a, normal(F32, *batch, n, n))


def test_a_tall_matrix_has_no_drifting_norm():
    a = np.full((13_000, 1), 2.0**-12 * 0.99, F32)
    a[1] = 1
    found, _ = native(lambda a: tuple(call("geqrf", a)), a)(a)
    np.testing.assert_allclose(-found[0, 0], np.linalg.norm(a.astype(F64)), rtol=1e-4)


@cases("dtype, n", [(F32, 5)], [(C128, 5), (F64, 1), (C64, 1)])
def test_the_other_routines(dtype, n, capfd):
    def results(a, tall, spoiled, marks):
        reflectors = call("geqrf", tall)
        diagonals = a[..., 0], a[..., -1], a[..., 0, :]
        return (
            *call("geqp3", tall, marks),
            *call("ormqr", *reflectors, tall, left=True, transpose=True),
            *call("gesdd", spoiled, mode="A"),
            *call("gesvd", tall, mode="S"),
            *call("gesdd", tall, mode="N"),
            *call("geev", spoiled, compute_left="V", compute_right="V"),
            *call("geev", a, compute_left="N", compute_right="V"),
            *call("gees", spoiled, mode="V", sort="N"),
            *call("gehrd", a, low=1, high=n),
            *call("sytrd", a, uplo="U"),
            *call("gtsv", *diagonals, a),
            *call("perturbed", *diagonals, a),
        )

    a = normal(dtype, 3, n, n)
    a[0, :, 0] = a[0, 0, -1] = 0
    spoiled = a.copy()
    spoiled[1, 0, 0] = np.nan
    check(results, a, normal(dtype, 3, n + 2, n), spoiled, np.eye(3, n, 2, np.int32))
    assert capfd.readouterr() == ("", "")


def test_empty_problems():
    def results(none, flat):
        return *call("getrf", none), *call("getrf", flat), *call("gesdd", flat, mode="A"), *call("geqrf", flat)

    check(results, np.zeros((0, 3, 3), F32), np.zeros((2, 0, 3), F32))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_ops_of_hlo(dtype):
    def results(a):
        factor = ops.cholesky(a, lower=True)
        return factor, ops.triangular_solve(factor, a, lower=True, transpose_a="TRANSPOSE"), ops.cholesky(a)

    a = np.array([[[4, 2], [2, 5]], [[1, 2], [2, 1]]], dtype)
    for found, wanted in zip(native(results, a)(a), results(a)):
        np.testing.assert_array_equal(found.astype(F32), wanted.astype(F32))


@slow
@pytest.mark.parametrize("dtype", [F64, C64], ids=str)
def test_large_matrices_do_not_depend_on_the_threads_of_blas(dtype):
    def factors(a, positive):
        lower, upper = (call("potrf", positive, uplo=uplo) for uplo in "LU")
        wide, tall = (call("geqrf", part) for part in (a[:200], a[:, :200]))
        products = *call("orgqr", *tall), *call("orgqr", call("geqrf", a)[0], tall[1])
        hollow = positive * (np.arange(n) % 100 != 99)
        failed = call("potrf", hollow, uplo="L")[1], call("getrf", hollow)[2]
        return *call("getrf", a[:200]), *call("getrf", a[:, :250]), *lower, *upper, *failed, *wide, *tall, *products

    n = 333
    a = normal(dtype, n, n)
    positive = a @ adjoint(a) + n * np.eye(n, dtype=dtype)
    executable = native(factors, a, positive)
    with threadpoolctl.threadpool_limits(1):
        wanted = factors(a, positive)
        alone = executable(a, positive)
    with threadpoolctl.threadpool_limits(2):
        together = executable(a, positive)
        assert {found["num_threads"] for found in threadpoolctl.threadpool_info()} <= {2}
    assert_close(alone, wanted, roundings=5000)
    assert_close(together, alone, roundings=0)


@pytest.mark.parametrize("dtype", [F32, C64])
@pytest.mark.parametrize(("name", "attrs"), [("geqrf", {}), ("gesdd", {"mode": "S"}), ("gesvd", {"mode": "S"})])
def test_long_norms_are_taken_in_double_off_x86(name, attrs, dtype, monkeypatch):
    a = normal(dtype, 2000, 3)
    module = mm.trace(lambda a: tuple(call(name, a, **attrs)), a)
    program = program_of(module).clone()
    program.target = target_for(Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})))
    assert lower_linear_algebra(program)
    wide = call(name, a.astype(np.result_type(dtype, F64)), **attrs)
    monkeypatch.setattr(lapack, "IS_X86", False)
    for results in (mm.Module(program)(a), module(a)):
        for found, expected, shape in zip(results, wide, module.result_shape.elements, strict=True):
            np.testing.assert_array_equal(found, np.asarray(expected).astype(shape.dtype), strict=True)
