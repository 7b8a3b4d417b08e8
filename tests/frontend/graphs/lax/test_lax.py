"""Each function of `lax` against JAX's, over types, empty arrays and NaNs."""

import inspect

import jax
import numpy as np
import pytest
from against_jax import BF16, check, check_handed_to_jax, names_used

import minormajor as mm
from minormajor import lax

UNARY = """
abs acos acosh asin asinh atan atanh bitwise_not cbrt ceil clz conj cos cosh erf exp exp2 expm1 floor imag is_finite log
log1p logistic neg population_count real reciprocal round rsqrt sign sin sinh sqrt square stop_gradient tan tanh
"""
BINARY = """
add atan2 bitwise_and bitwise_or bitwise_xor complex div eq ge gt le lt max min mul mulhi ne rem shift_left
shift_right_arithmetic shift_right_logical sub
"""
GATHER = "lax.GatherDimensionNumbers((1,), (0,), (0,))"
SCATTER = "lax.ScatterDimensionNumbers((1,), (0,), (0,))"
ELEMENTWISE = [
    *(f"lax.{name}(n), lax.{name}(e)" for name in UNARY.split()),
    *(f"lax.{name}(n, y[:1]), lax.{name}(e, s)" for name in BINARY.split()),
    "lax.pow(lax.abs(x), lax.abs(y)), lax.pow(x, k), lax.integer_pow(n, 5), lax.integer_pow(x, -2)",
    "lax.round(n, lax.RoundingMethod.TO_NEAREST_EVEN), lax.reduce_precision(n, 3, 1)",
    "lax.clamp(s.real, n.real, y.real), lax.select(p, x, n), lax.select(k > 0, x, y)",
    "lax.select_n(abs(i), v, v + v, v * v)",
    "lax.convert_element_type(x, np.int16), lax.bitcast_convert_type(x, np.uint8), lax.select_n(p, x, y)",
    *(f"lax.reduce_{name}(n, (1,)), lax.reduce_{name}(e.real, (0,))" for name in ("sum", "prod", "max", "min")),
    *(f"lax.reduce_{name}(x, (1,)), lax.reduce_{name}(e, (0,))" for name in ("and", "or", "xor")),
    *(f"lax.cum{name}(n, 1), lax.cum{name}(x, 0, True)" for name in ("sum", "prod", "max", "min")),
    "lax.cumlogsumexp(n.real * 1.0, 1), lax.cumlogsumexp(x.real * 1.0, 0, True)",
    "lax.argmax(n.real, 1, np.int32), lax.argmin(n.real, 0, np.uint8)",
    "lax.sort(n), lax.sort((x, n, p), 0, num_keys=2), lax.sort_key_val(v, i)",
    "lax.top_k(x, 2), lax.top_k(t, 1, axis=1)",
]
STRUCTURED = [
    "lax.iota(x.dtype, 3), lax.broadcasted_iota(np.int8, (2, 3), 1), lax.full((2,), 1.0), lax.full_like(x, 2)",
    "lax.broadcast(v, (2,)), lax.broadcast_in_dim(v, (4, 0), (0,)), lax.reshape(x, (12,), (1, 0)), lax.collapse(t, 1)",
    "lax.transpose(t, (2, 0, 1)), lax.rev(t, (0, 2)), lax.expand_dims(x, (-1,)), lax.squeeze(x[:1], (0,))",
    "lax.concatenate([x, e, y], 0), lax.split(x, (1, 3), 1), lax.pad(x, s, ((1, -1, 2), (0, 0, 0)))",
    "lax.slice(x, (1, 0), (3, 4), (1, 2)), lax.slice_in_dim(x, -3, None, 2, 1), lax.index_in_dim(x, -1, 1, False)",
    "lax.dynamic_slice(x, (-k, 2 * k), (1, 3)), lax.dynamic_slice(x, i[:2], (2, 2))",
    "lax.dynamic_slice(x, (-2, 9), (1, 1)), lax.dynamic_slice_in_dim(x, far, 2, 1)",
    "lax.dynamic_index_in_dim(x, -k, keepdims=False)",
    "lax.dynamic_update_slice(m, x, (k, k)), lax.dynamic_update_slice_in_dim(m, x, far, 0)",
    "lax.dynamic_update_index_in_dim(x, v, k, 0), lax.optimization_barrier({'a': x, 'b': 1.0})",
    f"[lax.gather(x, j, {GATHER}, (1, 2), mode=mode) for mode in ('clip', lax.GatherScatterMode.FILL_OR_DROP)]",
    "lax.gather(x, j, lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,)), (1, 1), mode='fill', fill_value=1)",
    *(
        f"[lax.scatter{name}(m, j, x, {SCATTER}, mode=mode) for mode in (None, 'clip')]"
        for name in ("", "_add", "_sub", "_mul", "_min", "_max")
    ),
    f"lax.scatter_apply(m, j, lax.neg, {SCATTER}, update_shape=(3, 4))",
    "lax.reduce(n, np.zeros((), n.dtype), lax.add, (1,)), lax.reduce(e, s, lambda a, b: lax.max(a, b), (0,))",
    "lax.reduce((x, p), (xp.zeros_like(s), True), lambda a, b: (a[0] + b[0], a[1] & b[1]), (1, 0))",
    "lax.reduce_window(n, -np.inf, lax.max, (2, 2), (1, 2), 'SAME')",
    "lax.reduce_window(x, np.zeros((), x.dtype), lax.add, (2, 2), None, ((1, 0), (0, 2)), (2, 1), (1, 2))",
    "lax.associative_scan(lax.add, t, axis=2), lax.associative_scan(xp.matmul, xp.stack([m, m.T, -m]), reverse=True)",
    "lax.dot(x, v), lax.batch_matmul(t, t.mT), lax.dot(e.T, e, precision=lax.Precision.HIGHEST)",
    "lax.dot_general(t, x, (((2,), (1,)), ((1,), (0,))), preferred_element_type=np.float32)",
    "lax.conv(image, kernel, (2, 1), 'SAME'), lax.conv(image[:0], kernel, (1, 1), 'VALID')",
    "lax.conv_with_general_padding(image, kernel, (1, 2), ((1, 2), (-1, 0)), (2, 1), (1, 2))",
    "lax.conv_general_dilated(image, kernel[:, :2], (1, 1), 'SAME_LOWER', feature_group_count=2)",
    "lax.conv_general_dilated(image.T, kernel.T, (1, 2), 'SAME', dimension_numbers=('WHCN', 'WHIO', 'NHWC'))",
    "lax.conv_general_dilated(image, kernel, (1, 1), 'VALID', None, None, "
    "lax.conv_dimension_numbers(image.shape, kernel.shape, None), batch_group_count=2)",
    "[lax.conv_transpose(image.transpose(0, 2, 3, 1), kernel.T, (2, 3), padding, transpose_kernel=flips) "
    "for padding, flips in (('SAME', False), ('VALID', True))]",
    "lax.fft(x, lax.FftType.FFT, (4,)), lax.fft(lax.fft(t, 'rfft', (3, 4)), 'irfft', (3, 4))",
    "lax.linalg.cholesky(m @ m.T + xp.eye(4, dtype=m.dtype)), lax.linalg.triangular_solve(m, x, transpose_a=True), "
    "lax.linalg.triangular_solve(m, v, left_side=True, lower=True, unit_diagonal=True)",
    "lax.rng_bit_generator(i.astype(np.uint32), (2, 3)), "
    "lax.rng_bit_generator(j[:2, 0].astype(np.uint64), (3,), np.uint64, lax.RandomAlgorithm.RNG_THREE_FRY)",
    "lax.cond(k > 0, lambda a: {'z': a + y}, lambda a: {'z': -a}, x), lax.cond(k - 1, lambda: 1.0, lambda: 2.0)",
    "[lax.switch(at, [lax.neg, lambda a: a * s, lax.abs], x) for at in (k, -k, far, 7)]",
    "lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + s, None), (0, 0, None))[:2]",
    "lax.fori_loop(0, 3, lambda at, c: c + x[at] * at, v), lax.fori_loop(k, k + 2, lambda at, c: c + at, 0)",
    "lax.fori_loop(0, 2, lambda a, c: lax.fori_loop(0, a + 1, lambda b, d: d + x[a, b], c), 0)",
    "lax.scan(lambda c, row: (c + row['a'].sum(dtype=x.dtype), (c, row['b'])), 0, {'a': x, 'b': p}, reverse=True)",
    "lax.scan(lambda c, _: (c * s, c), v, None, 3), lax.scan(lambda c, row: (c, row), 1.0, e), lax.map(xp.sum, t)",
    "lax.composite(lambda a: a + a, 'my.double')(x)",
]
SPECIAL = [
    "lax.bessel_i0e(x), lax.bessel_i1e(x), lax.erf_inv(x), lax.erfc(n), lax.lgamma(x), lax.digamma(x), lax.erfc(e)",
    "lax.igamma(abs(x), abs(y)), lax.igammac(abs(x), abs(s)), lax.betainc(abs(x), abs(y), abs(x) / 2)",
    "lax.nextafter(x, y), lax.zeta(abs(x) + 1, abs(y)), lax.polygamma(xp.ones_like(x), abs(x))",
]


@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_elementwise_and_reductions(expression):
    narrow = [] if "conj" in expression or "complex" in expression else [BF16]  # no complex type is made of bf16
    check(expression, [np.float32, *narrow, np.int32, np.uint8, np.complex64])


@pytest.mark.parametrize("expression", STRUCTURED)
def test_structured(expression):
    check(expression, [np.float32, np.int32])


@pytest.mark.parametrize("expression", SPECIAL)
def test_special_functions(expression):
    check(expression, [np.float32])


@pytest.mark.parametrize("expression", STRUCTURED)
def test_calls_go_to_jax_when_told(expression):
    check_handed_to_jax(expression, np.float32)


def test_padtype_to_pads():
    for kind in ("SAME", "SAME_LOWER", "VALID"):
        sizes = (7, 8), (4, 3), (2, 5), kind
        assert lax.padtype_to_pads(*sizes) == list(map(tuple, jax.lax.padtype_to_pads(*sizes)))


def test_jax_dimension_numbers_and_modes_serve_as_well():
    x, rows = np.arange(6.0).reshape(3, 2), np.array([[2], [5]])
    numbers, mode = jax.lax.GatherDimensionNumbers((1,), (0,), (0,)), jax.lax.GatherScatterMode.FILL_OR_DROP
    assert lax.gather(x, rows, numbers, (1, 2), mode=mode, fill_value=-1).tolist() == [[4, 5], [-1, -1]]


def test_rng_uniform():
    samples = lax.rng_uniform(np.float32(2), np.float32(3), (100,))
    assert samples.dtype == np.float32 and 2 <= samples.min() < samples.max() < 3


@pytest.mark.parametrize("layout", [(0, 1), mm.Layout((0, 1))])
def test_with_layout_pins_and_keeps_the_values(layout):
    x = np.arange(6.0).reshape(2, 3)
    assert mm.trace(lambda x: lax.with_layout(x, layout), x).instructions[-1].attrs["order"] == (0, 1)
    assert (lax.with_layout(x, layout) == x).all()


def test_feeds_in_a_loop():
    def step(_, token):
        (x, (y,)), token = lax.infeed(token, mm.Shape.parse("(f32[2,3], (s32[]))"), [0, 1])
        return lax.after_all(lax.outfeed(token, (x * 2, y + 1)))

    def program():
        lax.fori_loop(0, 2, step, lax.create_token())
        return 0

    exe, x = mm.compile(mm.trace(program), backend="interpreter"), np.ones((2, 3), np.float32)
    assert list(exe.infeed.layout_vector) == [0, 1]
    for number in range(2):
        exe.infeed.put((x, (np.int32(number),)), timeout=5)
    exe()
    outputs = [exe.outfeed.get(timeout=5) for _ in range(2)]
    assert [(doubled.sum(), count) for doubled, count in outputs] == [(12, 1), (12, 2)]


def test_a_known_size_is_a_value_and_a_number():
    def function(x):
        size = lax.dimension_size(x, -1)
        return size, lax.iota(np.int32, size - 1)

    x = np.zeros((2, 4), np.float32)
    for size, counts in (function(x), mm.jit(function)(x)):
        assert (size, size.dtype, counts.tolist()) == (4, np.int32, [0, 1, 2])


def test_no_function_is_left_untested():
    with open(__file__) as source:
        tested = names_used("lax", [*ELEMENTWISE, *STRUCTURED, *SPECIAL, source.read()])
    assert {name for name in lax.__all__ if inspect.isfunction(getattr(lax, name))} <= tested
