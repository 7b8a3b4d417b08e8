"""Large dots and convolutions in native code."""

import itertools

import numpy as np
import pytest
from products import F8, TYPES, check, check_any_convolution, check_dot, numbers
from properties import fenced_for

import minormajor as mm
from minormajor.ir import ops
from minormajor.ir.ops.windows import WindowAxis
from minormajor.ir.types.convert import convert
from minormajor.ir.types.dtypes import BF16, BY_NAME, C64, F32, F64, PRED, S8, S32, S64, U8, integer_range
from minormajor.runtime.llvm.engine import host_machine
from minormajor.runtime.native import lowerings
from minormajor.runtime.products import convolution, gemm_kernels, pairs
from minormajor.runtime.products.slides import slides_of


@pytest.fixture
def no_loop_emitter(monkeypatch):
    """Small dots take the general path too, so that every edge of it is cheap to reach."""
    monkeypatch.setitem(lowerings.LOWERINGS, ops.dot, lowerings.LOWERINGS[ops.dot][1:])


@pytest.fixture
def pairs_on_any_cpu(monkeypatch):
    """Where the CPU cannot multiply pairs of bf16, two plain steps replace that instruction."""

    def in_two_steps(x, y, total):
        assert total.lanes >= 4
        for half in (lambda v: v.bits << 16, lambda v: v.bits & -(1 << 16)):
            total += half(x).as_float() * half(y).as_float()
        return total

    monkeypatch.setattr(pairs, "_PAIRING_FEATURES", frozenset())
    if "avx512bf16" not in host_machine().features:
        monkeypatch.setattr(gemm_kernels, "_paired_fma", in_two_steps)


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
        (700, 40, 410),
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


def test_contraction_axes_in_runs_that_no_vector_divides(each_width, no_loop_emitter):
    rng = np.random.default_rng(0)
    for dtype in (F32, BF16):
        lhs = numbers(rng, (40, 2, 2, 28), dtype)
        rhs = numbers(rng, (40, 2, 9, 28), dtype)
        axes = {"lhs_contracting_dims": (0, 2, 3), "rhs_contracting_dims": (0, 1, 3)}
        check(ops.dot, [lhs, rhs], rng, any_layout=False, dtype=F32, lhs_batch_dims=(), rhs_batch_dims=(), **axes)


def test_an_infinity_stays_in_its_own_row_and_column(no_loop_emitter):
    for m, layout in [(2, (1, 0)), (2, (0, 1)), (50, (1, 0))]:
        a, b = np.ones((m, 70), F32), np.ones((70, 70), F32)
        a[1, 60] = b[60, 60] = np.inf
        product = mm.jit(lambda a, b: a @ b, backend="native", in_layouts=[None, layout])(a, b)
        assert np.array_equal(product, np.einsum("ik,kj->ij", a, b))


@pytest.mark.parametrize("types", [(BF16, BF16, BF16), (F8, F8, F32), (BF16, F8, F32)])
def test_narrow_factors_in_pairs(pairs_on_any_cpu, types):
    rng = np.random.default_rng(0)
    shapes = [((), (70,), (83,), (98,)), ((2,), (3, 20), (15, 3), (6, 32)), ((), (20,), (30,), (2102,))]
    for groups in shapes * 3:
        check_dot(rng, *groups, types)


@pytest.mark.parametrize(
    "names", ["s8 s8 s32", "u8 u8 s32", "u8 s8 s8", "s8 u8 u32", "s4 s8 s32", "u4 s4 s16", "s16 s16 s32", "u16 s8 s32"]
)
def test_narrow_integers_share_lanes(some_width, no_loop_emitter, names):
    rng = np.random.default_rng(len(names))
    *types, result = (BY_NAME[name] for name in names.split())
    for m, n, k in [(70, 83, 100), (3, 50, 264), (20, 130, 4500), (1, 70, 68), (40, 2, 130)]:
        extremes = [*integer_range(types[0]), *integer_range(types[1]), -1, 0, 1, 77]
        operands = [convert(rng.choice(extremes, dims), dtype) for dims, dtype in zip([(m, k), (k, n)], types)]
        check(ops.dot, operands, rng, dtype=result, lhs_contracting_dims=(1,), rhs_contracting_dims=(0,))


@pytest.mark.parametrize(
    ("n", "k", "dtype"), [(96, 100, F32), (203, 1100, F32), (601, 99, F64), (150, 2100, BF16), (131, 128, S8)]
)
def test_a_matrix_times_its_transpose(some_width, n, k, dtype):
    x = numbers(np.random.default_rng(n), (k, n), dtype)
    expected = convert(x.T.astype(F64) @ x.astype(F64), S32 if dtype == S8 else dtype)
    for operand, factors in [(x, lambda x: (x.T, x)), (x.T.copy(), lambda x: (x, x.T))]:
        module = mm.trace(lambda x, f=factors: mm.numpy.matmul(*f(x), preferred_element_type=expected.dtype), operand)
        executable = mm.compile(module, "native")
        assert "gemm_tasks.mirror" in executable.source
        assert np.array_equal(executable(*fenced_for(executable, [operand], True)), expected)


def test_half_a_product_whose_last_vector_steps_back_over_the_diagonal(each_width):
    for n in (290, 338, 371):
        x = numbers(np.random.default_rng(n), (n, 1100), F32)
        assert np.array_equal(mm.jit(lambda x: x @ x.T, backend="native")(x), x @ x.T)


@pytest.mark.parametrize(("left", "right"), [(2.0**-130, 2.0**100), (2.0**-65, 2.0**-65), (3, 2.0**-133)])
def test_subnormal_factors_and_sums_are_kept(left, right):
    a, b = np.zeros((100, 130), BF16), np.zeros((130, 90), BF16)
    a[-1, -1], b[-1, -1] = left, right
    product = mm.jit(lambda a, b: mm.numpy.matmul(a, b, preferred_element_type=F32), backend="native")(a, b)
    assert product[-1, -1] == left * right and np.count_nonzero(product) == 1


def test_narrow_sums_round_once():
    ones = np.ones((64, 1030), BF16)
    assert np.all(mm.jit(lambda x: x @ x.T, backend="native")(ones) == BF16.type(1030))


@pytest.mark.parametrize(("rows", "depth", "dtype"), [(0, 9, F32), (9, 0, F32), (40, 40, C64), (40, 40, PRED)])
def test_empty_complex_and_boolean_dots(no_loop_emitter, rows, depth, dtype):
    check_dot(np.random.default_rng(0), (), (rows,), (40,), (depth,), (dtype,) * 3, any_layout=False)


@pytest.mark.parametrize("seed", range(6))
def test_convolutions(some_width, seed):
    rng = np.random.default_rng(seed)

    for _ in range(15):
        check_any_convolution(rng)


def convolution_attrs(rank, **given):
    plain = tuple(range(rank + 2))
    ones = dict.fromkeys(("window_stride", "lhs_dilate", "rhs_dilate"), (1,) * rank)
    zeros = dict.fromkeys(("pad_low", "pad_high", "rhs_reversal"), (0,) * rank)
    return {"dtype": F32, "lhs_spec": plain, "rhs_spec": plain, "out_spec": plain, **ones, **zeros, **given}


@pytest.mark.parametrize("types", [(BF16, BF16, BF16), (F8, BF16, F32), (S8, S8, S32), (U8, S8, S32)], ids=str)
def test_convolutions_whose_features_share_lanes(pairs_on_any_cpu, types):
    rng = np.random.default_rng(0)
    for features, padding, stride, holes in [(20, 1, 1, 1), (12, 0, 2, 1), (18, 2, 1, 2), (7, 1, 1, 1)]:
        operands = numbers(rng, (2, features, 13, 14), types[0]), numbers(rng, (35, features, 3, 2), types[1])
        given = {"pad_low": (padding, 0), "window_stride": (1, stride), "lhs_dilate": (holes, 1)}
        check(ops.convolution, operands, rng, **convolution_attrs(2, dtype=types[2], rhs_reversal=(0, 1), **given))


def test_a_convolution_keeps_subnormal_factors():
    x, w = np.zeros((2, 20, 13, 14), BF16), np.full((35, 20, 3, 3), 2.0**100, BF16)
    x[-1, -1, -1, -1] = 2.0**-130
    y = mm.jit(lambda x, w: ops.convolution(x, w, **convolution_attrs(2, pad_low=(1, 1))), "native")(x, w)
    assert np.all(y[-1, :, -1, -1] == 2.0**-30) and np.count_nonzero(y) == 35


def test_slides_hold_each_tap_that_meets_an_element_once():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        size, taps = rng.integers(1, 9, 2).tolist()
        stride, lhs_dilate, rhs_dilate = rng.choice([1, 1, 2, 3, 4, 6, 25], 3).tolist()
        low, high = rng.choice([-3, 0, 1, 2, 7, 60], 2).tolist()
        window = WindowAxis(taps, stride, low, high, lhs_dilate, rhs_dilate)
        expected = []
        for output, tap in itertools.product(range(window.positions(size)), range(taps)):
            place, hole = divmod(output * stride + tap * rhs_dilate - low, lhs_dilate)
            expected += [(output, tap, place)] * (not hole and 0 <= place < size)
        found = []
        outputs = []
        for slide in slides_of(window, size):
            outputs += slide.outputs
            for (j, output), (t, tap) in itertools.product(enumerate(slide.outputs), enumerate(slide.taps)):
                place = slide.start + j * slide.stride + t * slide.dilation
                found += [(output, tap, place)] * (0 <= place < size)
        assert sorted(found) == expected and len(set(outputs)) == len(outputs), (window, size)


@pytest.mark.parametrize("seed", range(3))
def test_sparse_convolutions_in_small_parts(some_width, monkeypatch, seed):
    """Some weights are infinite, and so make NaN of the zeros that are skipped."""
    monkeypatch.setattr(convolution, "_SMALL_PART", 256)
    rng = np.random.default_rng(seed)

    def each(*options):
        return tuple(rng.choice(options, rank).tolist())

    for _ in range(12):
        rank = rng.integers(1, 3)
        groups, inputs, outputs = [(1, 1, 1), (1, 9, 2), (1, 3, 16), (9, 1, 1), (2, 8, 3)][rng.integers(5)]
        lhs = numbers(rng, (rng.integers(1, 4), groups * inputs, *each(1, 5, 21)), F32)
        rhs = numbers(rng, (groups * outputs, inputs, *each(1, 3, 4, 9)), F32)
        rhs.flat[rng.integers(rhs.size, size=rng.integers(3))] = np.inf
        attrs = convolution_attrs(
            rank,
            window_stride=each(1, 1, 2, 3),
            pad_low=each(-1, 1, 3, 30),
            pad_high=each(2, 8, 30),
            lhs_dilate=each(1, 2, 3, 4),
            rhs_dilate=each(1, 1, 2, 9),
            rhs_reversal=each(0, 1),
            feature_group_count=groups,
        )
        with np.errstate(invalid="ignore"):
            check(ops.convolution, [lhs, rhs], rng, **attrs)


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({"lhs_dilate": 10**6, "window_stride": 10**6, "pad_high": 2}, [[1, 2], [3, 4]]),
        ({"rhs_dilate": 10**6, "pad_low": 10**6, "pad_high": 10**6}, [[5, 10], [15, 20]]),
        ({"window_stride": 10**6, "pad_low": 10**6, "pad_high": 3}, [[0, 0], [0, 1 + 4 + 12 + 20]]),
    ],
)
def test_zeros_that_no_memory_could_hold(attrs, expected):
    attrs = convolution_attrs(2, **{name: (value, value) for name, value in attrs.items()})
    run = mm.jit(lambda x, w: ops.convolution(x, w, **attrs), backend="native")
    result = run(np.arange(1, 5, dtype=F32).reshape(1, 1, 2, 2), np.arange(1, 10, dtype=F32).reshape(1, 1, 3, 3))
    assert result[0, 0].tolist() == expected


@pytest.mark.parametrize("rows", [1, 5])
def test_a_few_rows_times_a_large_matrix(rows):
    check_dot(np.random.default_rng(rows), (), (rows,), (1100,), (301,), (F32, F32, F32), any_layout=False)


@pytest.mark.parametrize("backend", ["interpreter", "numpy", "native"])
@pytest.mark.parametrize("dtype", [F32, C64], ids=str)
def test_the_padding_of_an_empty_image_meets_the_weights(backend, dtype):
    attrs = convolution_attrs(2, dtype=dtype, pad_low=(2, 0), lhs_dilate=(3, 1))
    weights = np.array([1, np.nan, np.inf], dtype).reshape(3, 1, 1, 1)
    result = mm.jit(lambda x, w: ops.convolution(x, w, **attrs), backend)(np.ones((1, 1, 0, 2), dtype), weights)
    assert result.shape == (1, 3, 2, 2) and not result[0, 0].any() and np.isnan(result[0, 1:]).all()
