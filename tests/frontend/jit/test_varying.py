"""Modules whose sizes vary, from tracing to calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from properties import fenced
from varying import RESIZING, assert_same, check_lengths, codes_of

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

parse = mm.Shape.parse
ROWS = parse("f32[<=12,3]")
TABLE = np.linspace(0, 1, 36, dtype=np.float32).reshape(12, 3)


def rows(n):
    return np.random.default_rng(n).standard_normal((n, 3), np.float32)


def size(x):
    return lax.dimension_size(x, 0)


def pull_back(x, y):
    result, pullback = mm.vjp(lambda x: mnp.sin(x) * y, x)
    return pullback(result)[0]


def in_a_loop(x, y):
    n = size(x)
    return lax.fori_loop(0, n, lambda i, x: x + mnp.arange(n - 1).sum() * y[i], x)


FUNCTIONS = {
    "attention": lambda x, y: mm.nn.softmax(mnp.tril(x @ y.T)) @ y,
    "size as a value": lambda x, y: (x.sum(0) / size(x), size(x).astype(np.float32), mnp.sqrt(size(y) * 2)),
    "size as a size": lambda x, y: (mnp.arange(size(x)), mnp.zeros((size(x) // 2 + 1, 2)), mnp.eye(size(x) - 1)),
    "reshape": lambda x, y: (x.T.reshape(size(x), 3), mnp.broadcast_to(x[0], (size(y), 3)), mnp.tile(x, (2, 1))),
    "slice to a size": lambda x, y: (x + mnp.asarray(TABLE)[: size(x)], mnp.asarray(TABLE).at[: size(x)].set(y)),
    "one hot": lambda x, y: mm.nn.one_hot(x.argmax(0), size(x)),
    "grad": lambda x, y: mm.grad(lambda x, y: (x * y).sum() ** 2 / size(x).astype(np.float32))(x, y),
    "grad of a closure": lambda x, y: mm.grad(lambda w: (mnp.tanh(x @ w) * y[:, 0] * mnp.arange(size(x))).sum())(x[0]),
    "size in a closure": lambda x, y: (lambda n: mm.grad(lambda w: w.sum() * mnp.ones(n).sum() / n**2)(x[0]))(size(x)),
    "vmap": lambda x, y: mm.vmap(mnp.outer)(x, y),
    "jvp": lambda x, y: mm.jvp(mnp.sin, (x,), (y,)),
    "vjp": pull_back,
    "scan": lambda x, y: lax.scan(lambda c, r: (c * r[0] + r[1], c), x[0], (x, y)),
    "loop": in_a_loop,
    "joins": lambda x, y: (mnp.hstack([x, y]), mnp.vstack([x, y]), mnp.roll(x, 1, 0), mnp.diff(x, axis=0)),
    "along an axis": lambda x, y: (mnp.take_along_axis(x, y.argsort(0), 0), lax.top_k(x.T, 2)[1], lax.cummax(x)),
    "associative": lambda x, y: lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x, y), True),
    "searching": lambda x, y: (mnp.searchsorted(mnp.sort(x[:, 0]), y), x.take(y.argmax(1) + 9, 0, mode="wrap")),
    "flat products": mnp.vdot,
    "others": lambda x, y: (
        mnp.array_equal(x, y),
        mnp.average(x, 0, y[:, 0] ** 2),
        x.view(np.uint8),
        mnp.trace(x @ y.T),
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("attention", "size as a size") else pytest.param(name, marks=pytest.mark.slow)
        for name in FUNCTIONS
    ],
)
def test_a_function_traces_and_runs_from_its_text(name):
    module = mm.parse(str(mm.trace(FUNCTIONS[name], ROWS, ROWS)))
    assert "?" not in str(module.result_shape)
    reference = mm.jit(FUNCTIONS[name], backend="interpreter")
    exe = check_lengths(module, lambda n: (rows(n), rows(n)[::-1] + 1), (5, 12, 4), reference=reference)
    assert len(codes_of(exe)) == 1
    assert_same(module(rows(3), rows(3)), reference(rows(3), rows(3)))


@pytest.mark.parametrize(("text", "capacities"), [("f32[?,3]", [32, 128, 512]), ("f32[<=200,3]", [50, 200])])
def test_many_sizes_compile_a_few_times(text, capacities):
    exe = mm.compile(mm.trace(lambda x: x - x.mean(0), parse(text)), backend="numpy")
    for n in range(1, 201):
        x = TABLE[np.arange(n) % 12]
        assert_same(exe(x), x - x.mean(0))
    assert [code.shapes[0].dims[0] for code in codes_of(exe)] == capacities


def test_sizes_that_need_another_program():
    """A slice that is cut short, an axis that is stretched, and an empty one."""

    def function(x, y):
        return (x + y)[:3], x[2:].sum()

    exe = mm.compile(mm.trace(function, ROWS, ROWS), backend="numpy")
    for n, m in [(1, 1), (5, 5), (2, 2), (1, 4), (4, 1), (0, 0), (3, 3), (12, 12)]:
        assert_same(exe(rows(n), rows(m)), function(rows(n), rows(m))[:1] + (np.asarray(rows(n)[2:].sum()),))


@pytest.mark.parametrize("backend", ["interpreter", "auto"])
def test_bad_sizes_are_refused(backend):
    exe = mm.compile(mm.trace(lambda x, y: (x * y).max(), ROWS, ROWS), backend=backend)
    exe(rows(4), rows(4))
    for n, m, cause in [(13, 13, "past the bound"), (4, 5, "broadcast"), (0, 0, "empty axis")]:
        with pytest.raises(mm.Error, match=cause):
            exe(rows(n), rows(m))
    with pytest.raises(mm.Error, match="f64"):
        exe(rows(4), rows(4).astype(np.float64))
    with pytest.raises(mm.Error, match="dimension_size"):
        mm.trace(lambda x: mnp.arange(x.shape[0]), ROWS)


def test_results_are_the_callers_own_and_layouts_hold():
    module = mm.optimize(mm.trace(lambda x, w: (x, x @ w), ROWS, TABLE[:3]), (), [(0, 1), (0, 1)], [None, (0, 1)])
    exe = mm.compile(module)
    first = exe(rows(12), TABLE[:3])
    exe(rows(12) + 1, TABLE[:3])
    assert exe(rows(7), TABLE[:3])[1].flags.f_contiguous
    np.testing.assert_array_equal(first[0], rows(12))
    np.testing.assert_allclose(first[1], rows(12) @ TABLE[:3], 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, y: x @ x.T, "f32[<=12,<=12]"),
        (lambda x, y: x + y, "f32[<=12,3]"),
        (lambda x, y: mm.ops["add"](x, y), "f32[<=7,3]"),
        (lambda x, y: mnp.concatenate([x, y]), "f32[<=19,3]"),
        (lambda x, y: y.reshape(-1, 2), "f32[<=10,2]"),
        (lambda x, y: mnp.pad(x[1::2].sum(1, keepdims=True), 1), "f32[<=8,3]"),
        (lambda x, y: x[-3:5], "f32[<=12,3]"),
        (lambda x, y: x[y.argmax(1)], "f32[<=7,3]"),
    ],
)
def test_bounds_survive(function, shape):
    module = mm.trace(function, ROWS, parse("f32[<=7,3]"))
    for derived in (module, mm.parse(str(module)), mm.optimize(module)):
        assert str(derived.result_shape.without_layout()) == shape


@pytest.mark.parametrize("backend", ["interpreter", "numpy", "native"])
def test_a_size_that_is_a_value(backend):
    exe = mm.compile(mm.parse(str(mm.parse(RESIZING))), backend=backend)
    x = rows(8)
    for n in (5, 0, 8):
        assert_same(exe(x, n), (x[:n].T.ravel(), x[:n].sum(0), np.array(n, np.int32)))
    assert exe.backend == backend
    for n, cause in [(9, "past the bound"), (-1, "negative")]:
        with pytest.raises(mm.Error, match=cause):
            exe(x, n)


@pytest.mark.parametrize("given", ["shapes", "symbols"])
def test_from_jax(given):
    def function(x, y):
        return jax.nn.log_softmax(x @ TABLE.T, 0), jnp.concatenate([x, y], 1).reshape(-1, 2)[:4]

    (n,) = jax.export.symbolic_shape("n", constraints=["n <= 12", "n >= 2"])
    spec = ROWS if given == "shapes" else jax.ShapeDtypeStruct((n, 3), np.float32)
    module = mm.from_jax(function, spec, spec)
    assert str(module.result_shape.elements[0]) == "f32[<=12,12]"
    exe = check_lengths(module, lambda n: (rows(n), rows(n) + 1), (5, 12))
    with pytest.raises(mm.Error):
        exe(rows(4), rows(5))


def test_what_jax_cannot_prove_is_assumed_and_checked():
    exe = check_lengths(mm.trace(lambda x: mnp.split(x, 2)[1], ROWS), lambda n: (rows(n),), (6, 2))
    np.testing.assert_array_equal(exe(rows(12)), rows(12)[6:])
    with pytest.raises(mm.Error):
        exe(rows(5))


def test_sizes_that_are_multiples():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, 3"), np.float32)
    module = mm.from_stablehlo(jax.export.export(jax.jit(lambda x: x.reshape(2, -1).sum(0)))(spec))
    exe = check_lengths(module, lambda n: (rows(n),), (6, 2, 20))
    assert len(codes_of(exe)) == 1
    with pytest.raises(mm.Error):
        exe(rows(5))


def test_explain_counts_at_the_bounds_and_says_what_is_specialized():
    def function(x):
        return mnp.tanh(x @ x.T) @ x

    bounded, largest = (mm.explain(function, parse(text), backend="numpy") for text in ("f32[<=99,3]", "f32[99,3]"))
    assert bounded.peak_bytes == largest.peak_bytes > 0 and "specialized" not in str(bounded)
    module = mm.trace(mnp.fft.fft, parse("c64[<=8]"))
    assert "specialized" in str(mm.explain(module, backend="numpy"))
    assert_same(module(np.ones(5, np.complex64)), np.array([5, 0, 0, 0, 0], np.complex64))


@pytest.mark.slow
@pytest.mark.parametrize("function", [mnp.add, FUNCTIONS["attention"], lambda x, y: (x + y)[:3].T.ravel()])
def test_stablehlo_keeps_the_bounds(function):
    text = mm.to_stablehlo(mm.trace(function, ROWS, ROWS))
    assert "tensor<?x3xf32, #stablehlo.bounds<12, ?>>" in text
    module = mm.from_stablehlo(text)
    assert module.parameter_shapes == (ROWS, ROWS) and "?" not in str(module.result_shape)
    for backend in ("interpreter", "numpy"):
        exe = mm.compile(module, backend=backend)
        for n in (5, 12):
            assert_same(exe(rows(n), rows(n) + 1), function(rows(n), rows(n) + 1))
    if function is mnp.add:
        with pytest.raises(mm.Error):
            exe(rows(4), rows(5))


def test_the_ops_on_sizes_go_through_stablehlo():
    module = mm.from_stablehlo(mm.to_stablehlo(mm.parse(RESIZING)))
    assert str(module.result_shape.elements[0]) == "f32[<=24]"
    assert_same(module(TABLE[:8], 5), mm.parse(RESIZING)(TABLE[:8], 5))


def test_a_feed_keeps_its_bound():
    def double():
        x, token = lax.infeed(lax.create_token(), ROWS)
        lax.outfeed(token, mm.nn.softmax(x, 0))

    exe = mm.compile(mm.parse(str(mm.trace(double))))
    for n in (3, 12):
        exe.infeed.put(rows(n))
        exe()
        assert_same(exe.outfeed.get(timeout=1), mm.nn.softmax(rows(n), 0))
    with pytest.raises(mm.Error, match="<=12"):
        exe.infeed.put(rows(13))


@pytest.mark.parametrize("shape", ["f32[<=100,40]", "f32[40,<=100]"])
def test_native_code_uses_arrays_where_they_lie(shape):
    exe = mm.compile(mm.trace(lambda x: mnp.exp(x) - x.max(-1, keepdims=True), parse(shape)), "native")
    for length in (33, 77):
        x = np.random.default_rng(0).standard_normal([size or length for size in parse(shape).dims], np.float32)
        assert_same(exe(fenced(x, at_end=True)), np.exp(x) - x.max(-1, keepdims=True))
        assert not exe._fit._route.padded and not exe._fit._route.cuts


def test_a_size_that_jax_needs_to_be_a_number_is_checked():
    module = mm.from_jax(lambda x: (x[:, 0] + jnp.arange(3.0), x.sum()), ROWS)
    assert module(rows(3))[0].shape == (3,)
    with pytest.raises(mm.Error, match=r"f32\[3,3\]"):
        module(rows(5))


def test_what_jax_cannot_trace_on_unknown_sizes_is_an_error_of_ours():
    with pytest.raises(mm.Error, match="on sizes that vary: Symbolic dimension 'n0' used in a context"):
        mm.from_jax(lambda x: x * int(x.shape[0]), ROWS)


def test_slices_are_assumed_to_be_long_enough_to_agree():
    def curvature(x):
        return x[2:] - 2 * x[1:-1] + x[:-2]

    module = mm.from_jax(curvature, ROWS)
    assert_same(module(rows(7)), curvature(rows(7)))
    with pytest.raises(mm.Error):
        module(rows(1))


def test_a_table_is_assumed_to_be_long_enough():
    module = mm.from_jax(lambda x: x + jnp.asarray(TABLE)[: x.shape[0]], parse("f32[?,3]"))
    assert_same(module(rows(7)), rows(7) + TABLE[:7])
    with pytest.raises(mm.Error):
        module(rows(13))


def test_what_jax_asks_only_while_it_lowers_is_assumed_too():
    def backwards(x):
        return jax.lax.scan(lambda total, row: (total + row, total), x[0], x[1:], reverse=True)

    assert_same(mm.from_jax(backwards, ROWS)(rows(5)), tuple(map(np.asarray, backwards(rows(5)))))


def test_a_sum_that_starts_another_reads_no_padding():
    def twice(x):
        total = lax.reduce(x, x.dtype.type(0), lax.add, (0,))
        return lax.reduce(total, total, lax.add, ())

    exe = mm.compile(mm.trace(twice, parse("bf16[<=100]")), "native")
    assert exe(fenced(np.ones(64, jnp.bfloat16), at_end=True)) == 128
