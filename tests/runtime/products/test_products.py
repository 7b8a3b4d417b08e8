"""Large dots and convolutions in native code."""

import numpy as np
import pytest
from products import F8, TYPES, check_any_convolution, check_dot

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.types.dtypes import BF16, C64, F32, F64, PRED, S64
from minormajor.runtime.native import lowerings


@pytest.fixture
def no_loop_emitter(monkeypatch):
    """Small dots take the general path too, so that every edge of it is cheap to reach."""
    monkeypatch.setitem(lowerings.LOWERINGS, ops.dot, lowerings.LOWERINGS[ops.dot][1:])


@pytest.mark.parametrize("seed", range(6))
def test_dots_of_any_axes_and_layouts(some_width, no_loop_emitter, seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        batch = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
        groups = [tuple(rng.choice([1, 2, 5, 16, 19, 32], rng.integers(3)).tolist()) for _ in range(3)]
        check_dot(rng, batch, *groups, TYPES[rng.integers(len(TYPES))])


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 2100, 70),
        (1, 64, 2100),
        (3, 130, 4111),
        (16, 333, 100),
        (200, 1, 300),
        (7, 4200, 33),
        (600, 70, 530),
        (101, 600, 1030),
        (1100, 10, 40),
    ],
)
def test_dots_of_several_blocks(some_width, no_loop_emitter, m, n, k):
    rng = np.random.default_rng(m + n)
    for types in TYPES[1:7] + TYPES[6:10:3]:
        check_dot(rng, (), (m,), (n,), (k,), types)


@pytest.mark.parametrize("dtype", [F64, S64, F32])
def test_thin_products_fill_their_results(each_width, no_loop_emitter, dtype):
    rng = np.random.default_rng(0)
    for rows, columns in [((200,), ()), ((), (201,)), ((6,), ()), ((3,), (2,)), ((67,), (3,))]:
        check_dot(rng, (), rows, columns, (130,), (dtype,) * 3, any_layout=False)


def test_an_infinity_stays_in_its_own_row_and_column(no_loop_emitter):
    for m, layout in [(2, (1, 0)), (2, (0, 1)), (50, (1, 0))]:
        a, b = np.ones((m, 70), F32), np.ones((70, 70), F32)
        a[1, 60] = b[60, 60] = np.inf
        product = mm.jit(lambda a, b: a @ b, backend="native", in_layouts=[None, layout])(a, b)
        assert np.array_equal(product, np.einsum("ik,kj->ij", a, b))


@pytest.mark.parametrize("types", [(BF16, BF16, BF16), (F8, F8, F32), (BF16, F8, F32)])
def test_narrow_terms_in_pairs(types):
    rng = np.random.default_rng(0)
    for groups in [((), (70,), (83,), (98,)), ((2,), (3, 20), (40,), (6, 32)), ((), (20,), (30,), (2102,))] * 3:
        check_dot(rng, *groups, types)


@pytest.mark.parametrize(("left", "right"), [(2.0**-130, 2.0**100), (2.0**-65, 2.0**-65), (3, 2.0**-133)])
def test_subnormal_terms_and_sums_are_kept(left, right):
    a, b = np.zeros((100, 130), BF16), np.zeros((130, 90), BF16)
    a[-1, -1], b[-1, -1] = left, right
    product = mm.jit(lambda a, b: mm.numpy.matmul(a, b, preferred_element_type=F32), backend="native")(a, b)
    assert product[-1, -1] == left * right and np.count_nonzero(product) == 1


def test_narrow_sums_round_once():
    ones = np.ones((64, 1030), BF16)
    assert np.all(mm.jit(lambda x: x @ x.T, backend="native")(ones) == BF16.type(1030))


@pytest.mark.parametrize(("rows", "terms", "dtype"), [(0, 9, F32), (9, 0, F32), (40, 40, C64), (40, 40, PRED)])
def test_empty_complex_and_boolean_dots(no_loop_emitter, rows, terms, dtype):
    check_dot(
        np.random.default_rng(0), (), (rows,), (40,), (terms,), (dtype,) * 3, any_layout=False, native=rows * terms > 0
    )


@pytest.mark.parametrize("seed", range(6))
def test_convolutions(some_width, seed):
    rng = np.random.default_rng(seed)

    for _ in range(15):
        check_any_convolution(rng)
