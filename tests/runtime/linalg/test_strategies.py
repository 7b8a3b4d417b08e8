"""Which code runs a LAPACK op. Each choice gives the same values, so only these tests notice a slow one."""

import pytest

from minormajor.ir.types.dtypes import F32
from minormajor.runtime.linalg import small
from minormajor.runtime.linalg.lowering import needs_blas_threads, strategy_for
from minormajor.runtime.linalg.problems import Extent, LapackProblem

AVX2_BYTES = 32


def problem(name, batch, n):
    square = Extent(F32, n, n)
    return LapackProblem(name, batch, (square,) * (2 if name == "trsm" else 1), (square,), (("side", ord("L")),))


@pytest.mark.parametrize(
    ("name", "batch", "n", "strategy", "lanes"),
    [
        ("getrf", 1, 3, "small", 1),
        ("getrf", 1000, 3, "small", 8),
        ("geqrf", 1000, 40, "small", 8),
        ("getrf", 1, 100, "lapack", 0),
        ("potrf", 1, 400, "blocked", 0),
        ("potrf", 8, 400, "lapack", 0),
        ("trsm", 1, 400, "panels", 0),
        ("trsm", 1, 2000, "blocked", 0),
        ("syevd", 1000, 3, "lapack", 0),
    ],
)
def test_the_strategy_follows_the_sizes(name, batch, n, strategy, lanes):
    assert strategy_for(problem(name, batch, n), AVX2_BYTES).name == strategy
    assert small.lanes_for(problem(name, batch, n), AVX2_BYTES) == lanes


@pytest.mark.parametrize(("m", "n", "strategy"), [(20000, 48, "tall"), (1000, 48, "lapack"), (20000, 400, "blocked")])
def test_threads_share_the_rows_of_a_tall_qr(m, n, strategy):
    a = Extent(F32, m, n)
    assert strategy_for(LapackProblem("geqrf", 1, (a,), (a, Extent(F32, n)), ()), AVX2_BYTES).name == strategy


@pytest.mark.parametrize(("batch", "n", "has_threads"), [(1, 1000, True), (1, 100, False), (8, 1000, False)])
def test_eigenvalues_of_one_large_matrix_take_the_threads_of_blas(batch, n, has_threads):
    a = Extent(F32, n, n)
    values_only = LapackProblem("syevd", batch, (a,), (a, Extent(F32, n)), (("mode", ord("N")),))
    assert needs_blas_threads(values_only) == has_threads
