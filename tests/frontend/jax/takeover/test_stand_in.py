"""`minormajor.jax.jit` beside `jax.jit`. XLA flushes subnormals and we keep them, which tells whose code has run."""

import copy
import dataclasses
import functools
import gc
import inspect
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.buffer_callback import buffer_callback

import minormajor as mm
from minormajor.frontend.jax.takeover import compiling, programs
from minormajor.jax import jit
from minormajor.runtime.xla import callables

pytestmark = pytest.mark.filterwarnings("error:minormajor cannot compile")
slow = pytest.mark.slow

X = np.linspace(-1, 2, 6, dtype=np.float32).reshape(2, 3)
TINY = np.float32(2**-100)


def shrink(x):
    return x * np.float32(2**-40)


def assert_ours(value):
    assert np.all(np.asarray(value) == np.float32(2**-140))


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert type(a) is type(b) and jax.typeof(a) == jax.typeof(b)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if a.dtype != jax.dtypes.float0:
            np.testing.assert_allclose(np.asarray(a).astype(complex), np.asarray(b).astype(complex), 1e-5, 1e-6)


@pytest.fixture
def compiled(monkeypatch):
    """A weak reference to each program that is compiled."""
    made = []

    class Watched(callables.XlaCallable):
        def __init__(self, *args):
            super().__init__(*args)
            made.append(weakref.ref(self))

    monkeypatch.setattr(programs, "XlaCallable", Watched)
    return made


def test_it_has_the_parameters_of_jax_jit():
    assert mm.jax.jit is jit
    assert list(inspect.signature(jit).parameters) == list(inspect.signature(jax.jit).parameters)


def test_it_runs_our_code_and_leaves_xla_its_own_mode():
    assert np.asarray(jax.jit(shrink)(TINY)) == 0
    assert_ours(jit(shrink)(TINY))
    ours, theirs = jax.jit(lambda x: ((y := jit(shrink)(x)), y * 3))(TINY)
    assert_ours(ours)
    assert np.asarray(theirs) == 0


def test_xlas_next_kernel_on_the_same_thread_flushes_as_ever():
    """Its operand is normal, so only the mode decides. XLA's own `==` would take a subnormal for zero."""
    assert np.asarray(jax.jit(lambda x: shrink(jit(lambda x: x + x)(x)))(TINY)) == 0


def test_pytrees_keys_weak_types_and_odd_arrays():
    large = jnp.arange(5000.0)
    closed_key = jax.random.key(7)

    def function(tree, key, scale, *, empty, narrow, unused):
        draws = jax.random.split(key), jax.random.key_data(closed_key)
        odd = empty + 1, narrow[0] * narrow[0], -narrow[1], ~narrow[2], narrow[3] * 1j
        return {"y": tree["x"] * scale + large[:3], "draws": draws, "weak": scale * 2, "same": tree, "none": None}, odd

    narrow = [jnp.asarray(X * 2).astype(kind) for kind in (jnp.int4, jnp.float4_e2m1fn, bool, jnp.bfloat16)]
    args = {"x": X}, jax.random.key(0), 2.0
    kwargs = {"empty": jnp.zeros((0, 3)), "narrow": narrow, "unused": 1}
    assert_same(jit(function, keep_unused=True)(*args, **kwargs), jax.jit(function)(*args, **kwargs))


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, jnp.float4_e2m1fn])
def test_large_arrays_of_four_bits_are_read_packed(dtype):
    def function(even, odd, turned):
        return even, even[1:, 3:].astype(np.float32), odd.astype(np.float32), turned.T.astype(np.float32)

    codes = np.random.default_rng(0).integers(0, 16, (3, 31, 50), np.uint8).view(dtype)
    args = jnp.asarray(codes), jnp.asarray(codes[..., 1:]), jnp.asarray(codes[0])
    assert_same(jit(function)(*args), jax.jit(function)(*args))


def test_scaled_and_ragged_products_still_run_on_xla_too():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, (2, rows, 64)).astype(jnp.float8_e4m3fn) for rows in (3, 5))
    scales = [(2.0 ** rng.integers(-3, 3, (2, rows, 2))).astype(jnp.float8_e8m0fnu) for rows in (3, 5)]
    x, w = (np.float32(y) * np.float32(scale).repeat(32, 2) for y, scale in zip((a, b), scales))
    for wrap in (jit, jax.jit):
        assert np.array_equal(wrap(jax.nn.scaled_matmul)(a, b, *scales), x @ w.mT)
        by_groups = wrap(jax.lax.ragged_dot)(x[0], w.mT, np.int32([1, 2]))
        assert np.array_equal(by_groups, np.vstack([x[0, :1] @ w[0].T, x[0, 1:] @ w[1].T]))


def test_the_64_bit_setting():
    third = jit(lambda x: x / 3)
    assert third(np.float64(1)).dtype == np.float32
    with jax.enable_x64():
        assert third(np.float64(1)) == np.float64(1) / 3


def test_static_arguments_decorators_and_methods():
    @jit(static_argnames="n")
    def power(x, n=2):
        """Its own words."""
        return x ** len(range(n))

    class Scaler:
        factor = 3

        @functools.partial(jit, static_argnums=[0])
        def scale(self, x):
            return x * self.factor

    assert [power(2), power(2, 3), power(2, n=3), Scaler().scale(2)] == [4, 8, 8, 6]
    assert (power.__name__, power.__doc__, str(inspect.signature(power))) == ("power", "Its own words.", "(x, n=2)")
    assert power.__wrapped__(2) == 4


def test_mistakes_get_the_errors_of_jax():
    with pytest.raises(TypeError, match="callable"):
        jit(3)
    with pytest.raises(jax.errors.TracerBoolConversionError, match="the argument flag"):
        jit(lambda flag: 1 if flag else 2)(True)
    with pytest.raises(TypeError, match=r"shrink.* abstract array"):
        jit(shrink)("text")
    with pytest.raises(ValueError, match="static_argnums"):
        jit(shrink, static_argnums=4)


def test_stages_and_caches(compiled):
    traces = []

    def function(x):
        traces.append(x)
        return shrink(x)

    assert jit(function).eval_shape(TINY).shape == ()
    assert not compiled
    assert_ours(jit(function).trace(TINY).lower().compile()(TINY))
    assert_ours(jit(function)(TINY))
    assert_ours(jit(function)(jax.device_put(TINY, jax.devices()[0])))
    assert (len(traces), len(compiled)) == (1, 1)
    jit(function).clear_cache()
    assert_ours(jit(function)(TINY))
    assert len(traces) == 2
    with jax.disable_jit():
        jit(function)(TINY)
    assert traces[-1] is TINY


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_works_without_its_original(copied):
    duplicate = copied(jit(functools.partial(shrink)))
    gc.collect()
    assert_ours(duplicate(TINY))


def test_a_donated_buffer_is_updated_in_place():
    update = jit(lambda state, x: {"a": state["a"] + x, "b": state["b"] * 2}, donate_argnames="state")
    state = {"a": jnp.array(X), "b": jnp.array(X + 1)}
    addresses = jax.tree.map(lambda x: x.unsafe_buffer_pointer(), state)
    program = update.lower(state, X).compile()
    assert " copy(" not in program.as_text() and program.memory_analysis().temp_size_in_bytes < X.nbytes
    new = update(state, X)
    assert state["a"].is_deleted()
    assert jax.tree.map(lambda x: x.unsafe_buffer_pointer(), new) == addresses
    assert_same(new, {"a": jnp.array(X * 2), "b": jnp.array(X * 2 + 2)})


@pytest.mark.parametrize(
    "function",
    [
        lambda inner, a, b: inner(lambda a, b: (b, a))(a, b),
        lambda inner, a, b: inner(lambda a, b: (a @ b, a + b))(a, a),
        lambda inner, a, b: (inner(lambda a: a + 1)(a), a * b),
        lambda inner, a, b: inner(lambda a, b: (a + 1, b.T * 2))(a, a.T.T + 0),
    ],
)
def test_a_donated_buffer_is_not_overwritten_while_it_is_needed(function):
    def run(inner):
        square = jnp.arange(9.0).reshape(3, 3)
        return jax.jit(functools.partial(function, inner), donate_argnums=(0, 1))(square + 1, square * 2)

    assert_same(run(jit), run(jax.jit))


@pytest.mark.parametrize(
    "run",
    [
        lambda f: jit(jit(f))(TINY),
        lambda f: jax.vmap(jit(f))(np.full(3, TINY)),
        lambda f: jax.lax.map(jit(f), np.full(3, TINY)),
        lambda f: jax.jvp(jit(f), [TINY], [TINY])[1],
        lambda f: jax.vjp(jit(f), TINY)[1](TINY)[0],
        lambda f: jax.vjp(jax.checkpoint(jit(f)), TINY)[1](TINY)[0],
        lambda f: jax.jit(lambda x: jit(lambda: f(x))())(TINY),
        lambda f: jit(f, inline=True, compiler_options={"xla_cpu_enable_fast_math": False})(TINY),
    ],
)
def test_it_stays_our_code_under_transformations(run):
    assert_ours(run(shrink))


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda xs, ts: (steep(xs[0]), 3 * jnp.cos(xs[0]) * ts[0]))


@pytest.mark.parametrize(
    "run",
    [
        lambda jit: jax.grad(jit(lambda x, n: (clipped(x) ** 2 * n).sum()), (0, 1), allow_int=True)(X, 3),
        pytest.param(lambda jit: jax.grad(jax.grad(jax.grad(jit(lambda x: steep(x) * x))))(0.5), marks=slow),
        pytest.param(lambda jit: jax.hessian(jit(lambda x: ((x @ x.T) ** 2).sum()))(X), marks=slow),
        lambda jit: jit(lambda x, zero: (x, zero))(X, np.zeros(2, jax.dtypes.float0))[0],
        pytest.param(lambda jit: jit(lambda x: jnp.sort(-x) @ jnp.linalg.inv(x.T @ x + jnp.eye(3)))(X), marks=slow),
        lambda jit: jit(lambda token, x: (jax.lax.after_all(token), x + 1))(jax.lax.create_token(), X)[1],
        lambda jit: jit(lambda: None)(),
    ],
)
def test_it_gives_what_jax_gives(run):
    assert_same(run(jit), run(jax.jit))


def test_a_reference_is_updated():
    total = jax.new_ref(jnp.zeros(3))

    @jit
    def add(x):
        total[...] += x

    add(X[0])
    add(X[1])
    np.testing.assert_array_equal(total[...], X.sum(0))


def test_a_collective_over_one_device_is_ours():
    mesh = jax.sharding.Mesh(jax.devices()[:1], "i")

    def shard(x):
        x = jax.lax.all_to_all(jax.lax.ppermute(x, "i", [(0, 0)]), "i", 0, 0, tiled=True)
        x = jax.lax.psum_scatter(jax.lax.all_gather(x, "i", tiled=True), "i", tiled=True)
        return shrink(jax.lax.psum(x * (1 + jax.lax.axis_index("i")), "i"))

    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    assert_ours(jit(sharded(shard))(np.full(2, TINY)))
    assert_ours(jax.jit(sharded(jit(shard)))(np.full(2, TINY)))


def test_exports_imports_and_other_platforms_get_the_function_itself(compiled):
    function = jit(lambda x: x * 2)
    assert "multiply" in function.trace(X).lower(lowering_platforms=("tpu",)).as_text()
    assert "multiply" in jax.export.export(function)(X).mlir_module()
    assert "multiply" in str(mm.from_jax(function, X))
    assert not compiled


@slow
def test_on_arrays_that_xla_partitions_it_is_jax_jit():
    script = """if True:
        import jax, numpy as np, minormajor as mm
        jax.config.update("jax_num_cpu_devices", 2)
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
        double = mm.jax.jit(lambda x: x * 2, in_shardings=rows, out_shardings=rows)
        assert double(np.arange(4)).tolist() == [0, 2, 4, 6] and "multiply" in double.lower(np.arange(4)).as_text()
    """
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", script], check=True, cwd=os.path.dirname(__file__)
    )


def test_xla_runs_a_foreign_kernel_and_we_run_what_lies_around_it():
    kernel = buffer_callback(lambda _, out, x: np.copyto(np.asarray(out), x), jax.ShapeDtypeStruct((), np.float32))
    assert_ours(jit(lambda x: shrink(kernel(x * 2)) / 2)(TINY))
    assert "xla_buffer" in mm.jax.summary()[-1].reason


@pytest.mark.parametrize("broken", [(compiling, "emit"), (compiling, "Importer")])
def test_a_fault_of_ours_ends_on_xla_too(monkeypatch, broken):
    monkeypatch.setattr(*broken, None)
    with pytest.warns(UserWarning, match="XLA runs it"):
        assert jit(lambda x: x + 12345)(1) == 12346


def test_threads_call_it_at_once():
    function = jit(lambda x: jnp.tanh(x @ x).sum(0) @ x)
    inputs = [jnp.asarray(np.random.default_rng(seed).normal(size=(96, 96)), np.float32) for seed in range(4)]
    expected = [np.asarray(function(x)) for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        for at, result in enumerate(threads.map(lambda x: np.asarray(function(x)), inputs * 50)):
            np.testing.assert_array_equal(result, expected[at % 4])


def test_code_lives_as_long_as_what_can_call_it(compiled):
    function = jit(lambda x: shrink(x))
    assert_ours(function(TINY))
    executable = jit(lambda x: shrink(abs(x))).lower(TINY).compile()
    gc.collect()
    assert_ours(function(TINY))
    assert_ours(executable(TINY))
    del function, executable
    for _ in range(2):
        gc.collect()
    assert [code() for code in compiled] == [None, None]


def test_a_call_of_unknown_code_is_an_error():
    jit(shrink)(TINY)
    with pytest.raises(Exception, match="lower it again"):
        jax.ffi.ffi_call("minormajor", jax.ShapeDtypeStruct((), np.float32))(TINY, program=np.int64(5)).item()


@pytest.mark.skipif(os.name == "nt", reason="it cannot signal itself")
def test_ctrl_c_stops_an_endless_loop():
    count = jit(lambda step: jax.lax.while_loop(lambda x: x < 5, lambda x: x + step, 0))
    assert count(1) == 5
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        try:
            count(0).block_until_ready()
        finally:
            str(count(1))
    assert count(2) == 6


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: mm.jit(jax.nn.relu)(X),
        lambda: mm.jit(lambda key: key)(jax.random.key(0)),
        lambda: mm.jit(lambda f: f)(jax.tree_util.Partial(np.add, X)),
    ],
)
def test_the_errors_of_mm_jit_point_here(mistake):
    with pytest.raises(mm.Error, match=r"minormajor\.jax\.jit"):
        mistake()


def test_a_mutable_unhashable_object_is_refused_as_by_jax():
    @dataclasses.dataclass
    class Scale:
        factor: float

        def __call__(self, x):
            return x * self.factor

    with pytest.raises(TypeError, match="unhashable"):
        jit(Scale(2))(1.0)


def test_what_jax_refuses_is_refused_in_its_words():
    class Slotted:
        __slots__ = ()

        def __call__(self, x):
            return x

    class Incomparable:
        def __hash__(self):
            return 1

        def __eq__(self, other):
            raise NotImplementedError

    def generator(x):
        yield x

    with pytest.raises(TypeError, match="generator function"):
        jit(generator)
    with pytest.raises(TypeError, match="staticmethod"):
        jit(staticmethod(shrink))
    with pytest.raises(TypeError, match="weak reference"):
        jit(Slotted())(1)
    add = jit(lambda x, _: x + 3, static_argnums=iter([1]))
    assert add(1, 1) == add(1, Incomparable()) == 4
    with pytest.raises(ValueError, match="static arguments should be comparable"):
        add(1, Incomparable())


def test_a_large_array_is_captured_by_value():
    weights = np.ones((600, 600), np.float32)
    function = jit(lambda x: x @ weights)
    assert function(weights[0].copy())[0] == 600
    weights *= 2
    assert function(np.ones(600, np.float32))[0] == 600


def test_many_donated_leaves_need_none_of_xlas_passes():
    leaves = [jnp.zeros(8) for _ in range(300)]
    program = jit(lambda xs: [x + 1 for x in xs], donate_argnums=0).lower(leaves).compile()
    assert " copy(" not in program.as_text()
    assert np.sum(program(leaves)) == 2400 and leaves[-1].is_deleted()


def test_equal_functions_share_their_code(compiled):
    class Model:
        def __init__(self, scale):
            self.scale = scale

        def apply(self, x):
            return x * self.scale

    model = Model(2)
    first = jit(model.apply)
    assert first(1.0) == jit(model.apply)(1.0) == 2
    assert len(compiled) == 1
    assert jit(Model(3).apply)(1.0) == 3
    second = jit(model.apply)
    del first
    gc.collect()
    np.testing.assert_array_equal(second(X), X * 2)


def test_an_executable_says_why_it_cannot_be_serialized():
    with pytest.raises(mm.Error, match="only this process"):
        serialize_executable.serialize(jit(shrink).lower(TINY).compile())
