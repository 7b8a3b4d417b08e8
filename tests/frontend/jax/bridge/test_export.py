"""Modules go back out: as StableHLO, as JAX functions, and to the xla back end."""

import os
import subprocess
import sys
from importlib.metadata import entry_points

import jax
import ml_dtypes
import numpy as np
import pytest
from hlo_text import entry
from jax.extend.backend import get_backend, get_compile_options
from jax_programs import PROGRAMS, normal

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

X, W = normal(4, 3), normal(3, 5)


def layer(x, w):
    y = mnp.tanh(x @ w)
    return y.T, mnp.argmax(y, axis=1)


def run(module, *arguments, backend="interpreter"):
    return mm.compile(module, backend=backend)(*arguments)


def assert_close(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def in_subprocess(script, **environment):
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.strip()


@pytest.mark.parametrize("name", PROGRAMS)
def test_stablehlo_reads_back_with_the_same_bits(name):
    function, arguments = PROGRAMS[name]
    module, leaves = mm.from_jax(function, *arguments), jax.tree.leaves(arguments)
    again = mm.from_stablehlo(mm.to_stablehlo(mm.optimize(module)))
    for got, want in zip(jax.tree.leaves(run(again, *leaves)), jax.tree.leaves(run(module, *leaves)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_xla_runs_our_stablehlo_with_its_lapack_calls():
    function, (a,) = PROGRAMS["decompositions"]
    text, client = mm.to_stablehlo(mm.from_jax(function, a)), get_backend("cpu")
    executable = client.compile_and_load(text, client.devices()[:1], get_compile_options(1, 1))
    assert_close(executable.execute([jax.device_put(a)]), function(a))


def test_stablehlo_keeps_layouts_unknown_sizes_and_feeds():
    def relay(x):
        fed, token = lax.infeed(lax.create_token(), mm.Shape.parse("f32[4,3]"))
        lax.outfeed(token, lax.with_layout(fed, (0, 1)))
        return -x

    module = mm.from_stablehlo(mm.to_stablehlo(mm.trace(relay, mm.Shape.parse("f32[?,3]{0,1}"))))
    assert str(module.parameter_shapes[0]) == "f32[?,3]{0,1}"
    assert [node.attrs["order"] for node in module.instructions if node.op.name == "layout-constraint"] == [(0, 1)]
    executable = mm.compile(module, backend="interpreter")
    executable.infeed.put(X)
    assert_close((executable(X[:2]), executable.outfeed.get(timeout=5)), (-X[:2], X))


def test_to_jax_runs_eagerly_under_jit_and_under_vmap():
    module = mm.optimize(mm.trace(layer, X, W))
    function, expected = mm.to_jax(module), run(module, X, W)
    assert isinstance(function(X, W)[0], jax.Array)
    assert_close(function(X, W), expected)
    assert_close(jax.jit(lambda x: function(x, W)[0] + 1)(X), expected[0] + 1)
    assert_close(jax.vmap(function, (1, None))(np.stack([X, -X], 1), W)[0], np.stack([expected[0], -expected[0]]))
    with jax.disable_jit():
        assert_close(function(X, W), expected)


def test_to_jax_specializes_partial_shapes():
    function = mm.to_jax(mm.trace(lambda x: (x + mnp.sum(x, axis=0)).reshape(-1), mm.Shape.parse("f32[?,3]")))
    for x in (X, X[:2]):
        assert_close(jax.jit(function)(x), (x + x.sum(0)).ravel())


def test_to_jax_explains_its_limits():
    function = mm.to_jax(mm.trace(mnp.sin, np.zeros(2)))
    assert function(np.zeros(2)).dtype == np.float64
    with pytest.raises(mm.Error, match="jax_enable_x64"):
        jax.jit(function)(np.zeros(2))
    with pytest.raises(mm.Error, match=r"f64\[2\]"):
        function(np.zeros(3))
    assert mm.to_jax(mm.trace(mnp.negative, np.float32(0)))(2.0) == -2
    with pytest.raises(mm.Error, match="differentiate"):
        jax.grad(mm.to_jax(mm.trace(mnp.sin, np.float32(0))))(np.float32(0))
    with pytest.raises(mm.Error, match="module"):
        mm.to_jax(layer)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16", "?"])
def test_users_ops_run_inside_loops(dtype):
    spec = {"inputs": ["x: T"], "outputs": ["y: T"], "attrs": ["T: type"], "shape": lambda x: x}
    registry = mm.Registry()
    roll = mm.register_op("Roll", kernel=lambda x: np.roll(x, 1), registry=registry, **spec)
    twice = mm.register_op("Twice", expand=lambda x: roll(roll(x)), registry=registry, **spec)
    x = (np.arange(12).reshape(4, 3) / 7).astype(dtype)
    module = mm.trace(lambda x: lax.fori_loop(0, 2, lambda _, y: twice(y), x), x)
    np.testing.assert_array_equal(mm.to_jax(module)(x), np.roll(x, 4), strict=True)


def test_stateful_ops_keep_their_order_through_branches():
    log = []
    spec = {"inputs": ["x: float"], "outputs": ["y: float"], "shape": lambda x: x, "registry": mm.Registry()}
    note = mm.register_op("Note", kernel=lambda x: log.append(float(x)) or x, stateful=True, **spec)
    module = mm.trace(lambda x: [note(x), lax.cond(x > 0, note, mnp.abs, 2 * x), note(x), x][-1], np.float32(0))
    assert [run(module, np.float32(x), backend="xla") for x in (1, -1)] == [1, -1]
    assert log == [1, 2, 1, -1, -1]
    with pytest.raises(mm.Error, match="stateful"):
        jax.jit(mm.to_jax(module))(np.float32(1))


def test_lapack_goes_back_through_its_kernels():
    function, arguments = PROGRAMS["solve_and_determinant"]
    assert_close(jax.jit(mm.to_jax(mm.from_jax(function, *arguments)))(*arguments), function(*arguments))


def test_ops_that_stablehlo_or_xla_lack():
    module = mm.parse(
        entry(
            "z = c64[4] parameter(0)",
            "r = c64[4] reverse(z), dimensions={0}",
            "most = c64[4] maximum(z, r)",
            "less = pred[4] compare(z, r), direction=LT",
            "either = pred[4] add(less, less)",
            "x = f32[4] real(z)",
            "low = (f32[2], s32[2]) topk(x), k=2, largest=false",
            "bytes = u8[2,8]{0,1} bitcast(x)",
            "magnitude = u8[2,8] abs(bytes)",
            "size = s32[2,8] convert(magnitude)",
            "mixed = s32[8,8] dot(size, bytes), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
            "ROOT all = (c64[4], pred[4], (f32[2], s32[2]), s32[8,8]) tuple(most, either, low, mixed)",
        )
    )
    z = np.array([1 + 2j, 3 - 1j, -2j, 1 + 5j], np.complex64)
    assert_close(run(module, z, backend="xla"), run(module, z))


def test_the_back_end_honours_layouts_and_keeps_64_bits():
    x, w = np.asfortranarray(X, np.float64), W.astype(np.float64)
    function = mm.jit(lambda x, w: x @ w, backend="xla", in_layouts=[(0, 1), None], out_layouts=[(0, 1)])
    for argument in (x, np.ascontiguousarray(x)):
        result = function(argument, w)
        np.testing.assert_allclose(result, x @ w, rtol=1e-12, strict=True)
        assert result.flags.f_contiguous and result.flags.writeable
    executable = mm.compile(mm.trace(lambda x: x, X), backend="xla")
    assert "func.func" in executable.source
    assert not np.shares_memory(executable(X), X)


def test_the_back_end_takes_a_pin_beside_a_users_kernel():
    halve = mm.register_op(
        "Halve", ["x: float"], ["y: float"], shape=lambda x: x, kernel=lambda x: x / 2, registry=mm.Registry()
    )
    function = mm.jit(lambda x: halve(lax.with_layout(x + 1, (0, 1))), backend="xla")
    np.testing.assert_array_equal(function(X), (X + 1) / 2)


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda x: x.astype(ml_dtypes.float6_e2m3fn).astype("f4"), X, "f6e2m3fn"),
        (lambda x: lax.sort(x), X.astype(ml_dtypes.int4), "sort on s4"),
        (lambda x: (lax.outfeed(lax.create_token(), x), x)[1], X, "outfeed"),
    ],
)
def test_the_back_end_refuses_first(function, argument, cause):
    with pytest.raises(mm.Error, match=cause):
        mm.jit(function, backend="xla")(argument)


ON_FOUR_DEVICES = """
import jax, ml_dtypes, numpy as np, minormajor as mm
from minormajor import lax, numpy as mnp

x, w = np.arange(32, dtype="f4").reshape(8, 4), np.ones((4, 4), "f4")
module = mm.trace(lambda x, w: (x @ w, mnp.sum(x, axis=0)), x, w)
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    rows = jax.sharding.NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), jax.P("rows"))
    sharded = jax.device_put(x, rows)
    product, total = jax.jit(mm.to_jax(module))(sharded, w)
    assert (np.asarray(product) == x @ w).all() and (np.asarray(total) == x.sum(0)).all()
    assert len(product.sharding.device_set) == 4
    assert kind == jax.sharding.AxisType.Explicit or product.addressable_shards[0].data.shape == (2, 4)
    assert (mm.compile(module, backend="xla")(sharded, w)[0] == x @ w).all()

# Handed over as they are, these end the process on JAX 0.10.
quotient = mm.trace(lambda: lax.div(np.array([5, -2**31], "i4"), np.array([0, -1], "i4")))
assert mm.to_jax(quotient)().tolist() == [-1, -2**31]
bits = np.array([[1, 2], [3, 0]]).astype(ml_dtypes.uint2)
assert (mm.jit(lambda x: lax.concatenate([x, x], 1), backend="xla")(bits) == np.hstack([bits, bits])).all()
print("done")
"""


def test_sharded_arguments_and_programs_that_would_abort():
    assert in_subprocess(ON_FOUR_DEVICES, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4") == "done"


ON_A_GPU = """
import jax, numpy as np, minormajor as mm
from minormajor import numpy as mnp

x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
module = mm.optimize(mm.trace(lambda x: mnp.tanh(x @ x.T / 16), x), in_layouts=[(0, 1)], out_layouts=[(0, 1)])
result = mm.compile(module, backend="xla")(x)
np.testing.assert_allclose(result, np.tanh(x @ x.T / 16), atol=1e-5)
assert result.flags.f_contiguous
print(mm.to_jax(module)(x).device.platform)
"""


def test_on_a_gpu():
    if not any(plugin.name.startswith(("xla_cuda", "xla_rocm")) for plugin in entry_points(group="jax_plugins")):
        pytest.skip("JAX has no GPU plugin here")
    if (platform := in_subprocess(ON_A_GPU, JAX_PLATFORMS="")) == "cpu":
        pytest.skip("there is no GPU here")
    assert platform == "gpu"


@pytest.mark.parametrize("prepare", [lambda module: module, mm.optimize])
def test_an_inner_pin_reaches_xla(prepare):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    module = prepare(mm.trace(lambda x: mm.lax.with_layout(x + 1, (0, 1)) * 2, x))
    on_xla = mm.compile(module, backend="xla")
    assert "LayoutConstraint" in mm.to_stablehlo(module) and "LayoutConstraint" in on_xla.source
    assert "f32[4,6]{0,1}" in jax.jit(mm.to_jax(module)).lower(x).compile().as_text()
    np.testing.assert_array_equal(on_xla(x), (x + 1) * 2)


@pytest.mark.parametrize("target", ["gpu", "tpu"])
def test_a_targets_layouts_reach_xla(target):
    x, kernel = np.ones((2, 3, 8, 8), np.float32), np.ones((4, 3, 3, 3), np.float32)
    module = mm.trace(lambda x, k: mm.lax.conv_general_dilated(x, k, (1, 1), "SAME"), x, kernel)
    laid = mm.optimize(module, target=target)
    on_xla = mm.compile(laid, backend="xla")
    for text in (mm.to_stablehlo(laid), on_xla.source, jax.jit(mm.to_jax(laid)).lower(x, kernel).as_text()):
        assert text.count("@LayoutConstraint") == 4
    assert "LayoutConstraint" not in mm.compile(module, backend="xla").source
    np.testing.assert_array_equal(on_xla(x, kernel), mm.compile(module)(x, kernel))
