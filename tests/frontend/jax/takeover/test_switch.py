"""The switch for the whole process. XLA flushes subnormals and we keep them, which tells whose code has run."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap

import data_parallel
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout

import minormajor as mm
from minormajor.frontend.jax.takeover import compiling, executables, programs
from minormajor.passes.pipeline import Pipeline
from minormajor.runtime.host import disk_cache

slow = pytest.mark.slow
TINY = np.float32(2**-100)
SCALE = np.float32(2**-40)
X = np.linspace(-1, 2, 6, dtype=np.float32).reshape(2, 3)


def is_ours(value):
    return bool(np.all(np.asarray(value) == np.float32(2**-140)))


@pytest.fixture
def switched_on():
    mm.jax.enable(strict=True)
    yield
    mm.jax.disable()


def python(script, *options, **variables):
    """What the script printed last, as JSON."""
    prelude = "import json, sys, jax, jax.numpy as jnp, numpy as np\n"
    command = [sys.executable, "-W", "error::UserWarning", "-c", prelude + textwrap.dedent(script), *options]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_it_takes_eager_ops_jits_and_gradients_until_it_is_off():
    shrink = jax.jit(lambda x: x * SCALE)
    programs = [
        lambda: jnp.multiply(TINY, SCALE),
        lambda: shrink(TINY),
        lambda: jax.vjp(shrink, TINY)[1](TINY)[0],
        lambda: jax.lax.scan(lambda x, _: (x * SCALE, None), TINY, length=1)[0],
    ]
    assert not any(is_ours(program()) for program in programs)
    mm.jax.enable()
    try:
        assert all(is_ours(program()) for program in programs)
    finally:
        mm.jax.disable()
    assert not any(is_ours(program()) for program in programs)


def test_programs_of_one_signature_share_a_stub_and_keep_their_own_code(switched_on, monkeypatch):
    assert jax.jit(lambda x: x + 1)(X).tolist() == (X + 1).tolist()
    monkeypatch.setattr(executables.Template, "compile", None)
    functions = [jax.jit(lambda x, n=n: x * n) for n in range(3)]
    assert [f(X).tolist() for f in functions * 2] == [(X * n).tolist() for n in range(3)] * 2


def test_compare_and_the_xla_back_end_reach_xla_itself(switched_on):
    def shrink(x):
        return jnp.multiply(x, SCALE)

    assert is_ours(shrink(TINY))
    assert mm.jit(lambda x: x * SCALE, "xla")(TINY) == 0
    report = mm.compare(shrink, TINY, ulps=0)
    assert not report.ok and report.first_divergence.theirs == 0
    assert is_ours(shrink(TINY))


def test_lowering_and_exporting_give_the_program_itself(switched_on):
    double = jax.jit(lambda x: x * SCALE)
    assert "multiply" in double.lower(TINY).as_text()
    exported = jax.export.export(double)(TINY)
    assert "multiply" in exported.mlir_module() and is_ours(exported.call(TINY))


def test_jaxs_tools_describe_the_program_and_not_the_stub(switched_on):
    x = np.ones((256, 256), np.float32)
    compiled = jax.jit(lambda x: jnp.sort(x @ x) @ x).lower(x).compile()
    assert compiled.cost_analysis()["flops"] >= 4 * 256**3
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes == x.nbytes <= memory.temp_size_in_bytes
    assert memory.generated_code_size_in_bytes > 0
    with pytest.raises(mm.Error, match="only this process"):
        serialize_executable.serialize(compiled)


def test_a_layout_that_the_user_asks_for_is_kept(switched_on):
    by_columns = Format(Layout(major_to_minor=(1, 0)), jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    result = jax.jit(lambda x: x + 1, in_shardings=by_columns, out_shardings=by_columns, donate_argnums=0)(
        jax.device_put(X, by_columns)
    )
    assert result.format.layout.major_to_minor == (1, 0) and result.tolist() == (X + 1).tolist()


def test_an_empty_result_can_be_read(switched_on):
    assert np.asarray(jax.jit(lambda: jnp.zeros((0, 3)))()).shape == (0, 3)


def test_a_callbacks_thread_flushes_subnormals_and_our_code_in_it_does_not():
    found = {}

    def callback(x):
        before = np.multiply(TINY, SCALE)
        assert before == 0 or jax.__version_info__ >= (0, 11)  # which no longer flushes in a callback
        found.update({name: mm.jit(lambda x: x * SCALE, name)(TINY) for name in ("interpreter", "numpy", "native")})
        found["folded"] = mm.jit(lambda: mm.numpy.asarray(TINY) * SCALE)()
        found["eager"] = mm.numpy.multiply(TINY, SCALE)
        assert np.multiply(TINY, SCALE) == before
        return x

    jax.jit(lambda x: jax.pure_callback(callback, x, x))(X).block_until_ready()
    assert len(found) == 5 and all(map(is_ours, found.values()))


def test_donated_arrays_that_swap_places(switched_on):
    a, b = jnp.array(X), jnp.array(X + 1)
    results = jax.jit(lambda a, b: (b, a[::-1] + b), donate_argnums=(0, 1))(a, b)
    assert a.is_deleted() and b.is_deleted()
    np.testing.assert_array_equal(results, [X + 1, X[::-1] + (X + 1)])


def test_the_users_own_mistake_gets_xlas_error(switched_on):
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        jax.jit(lambda x: x + 2, compiler_options={"no_such_option": 1})(X)


def test_too_large_a_workspace_is_xlas_usual_error(switched_on):
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        jax.jit(lambda x: jnp.cumsum(jnp.broadcast_to(x, (2**21, 2**21)), 1).max())(1.0).block_until_ready()


def test_a_callback_may_call_jax_while_its_program_waits_in_the_queue(switched_on):
    long = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, x: jnp.sin(x), x))
    x = np.ones(5000, np.float32)
    outer = jax.jit(lambda x: jax.pure_callback(lambda x: np.asarray(long(x)), x, x))
    expected = long(long(x).block_until_ready()).block_until_ready()
    for _ in range(3):
        np.testing.assert_array_equal(outer(long(x)), expected)


def test_a_program_may_be_dropped_while_its_calls_wait(switched_on):
    x = jnp.ones(50_000)
    for number in range(4):
        x = jax.jit(lambda x, n=number: jax.lax.fori_loop(0, 300, lambda _, x: jnp.sin(x) * 0 + x + n, x))(x)
        jax.clear_caches()
    assert x[0] == 1 + 300 * 6


def test_strict_makes_a_fall_back_an_error_and_the_summary_says_why(monkeypatch):
    monkeypatch.setattr(compiling, "emit", None)
    try:
        mm.jax.enable(strict=True)
        with pytest.raises(mm.Error, match=r"cannot compile.*NoneType"):
            jax.jit(lambda x: x + 54321)(1)
        mm.jax.enable()
        with pytest.warns(UserWarning, match="XLA runs it"):
            assert jax.jit(jax.named_call(lambda x: x + 54321))(1) == 54322
    finally:
        mm.jax.disable()
    entry = mm.jax.summary()[-1]
    assert entry.runner == "XLA" and "NoneType" in entry.reason and entry.seconds > 0
    assert entry.reason in str(mm.jax.summary())


def test_from_disk_a_program_needs_no_pass_and_gets_its_own_callbacks(switched_on, tmp_path, monkeypatch):
    monkeypatch.setenv("MINORMAJOR_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_code_version", lambda: b"this")
    monkeypatch.setattr(executables, "_templates", {})

    def run(offset):
        return jax.jit(lambda x: jax.pure_callback(lambda x: np.asarray(x) + offset, x, x * 2))(X).tolist()

    assert run(1) == (X * 2 + 1).tolist()
    executables._templates.clear()
    programs._alive.clear()
    monkeypatch.setattr(Pipeline, "run", None)
    monkeypatch.setattr(executables.Template, "compile", None)
    assert run(5) == (X * 2 + 5).tolist()
    assert "on disk" in mm.jax.summary()[-1].reason


@slow
def test_the_variable_needs_no_import_and_without_it_nothing_of_ours_is_loaded():
    script = """
        value = float(np.asarray(jnp.multiply(np.float32(2**-100), np.float32(2**-40))))
        is_loaded = "minormajor.ir" in sys.modules
        import minormajor as mm
        print(json.dumps([value, is_loaded, len(mm.jax.summary()) > 0, mm.jit(lambda x: x + 1)(1).item()]))
    """
    assert python(script, MINORMAJOR_JAX="1") == [2**-140, True, True, 2]
    assert python(script, MINORMAJOR_JAX="0") == [0, False, False, 2]


def test_programs_that_share_a_context_keep_their_own_constants(switched_on):
    lowered = [jax.jit(lambda x, k=k: x + np.full(X.shape, k, X.dtype).cumsum(0)).lower(X) for k in range(12)]
    assert len({id(each.compiler_ir().context) for each in lowered}) in (2, 3)
    np.testing.assert_array_equal(lowered[1].compile()(X), X + np.ones_like(X).cumsum(0))


def test_small_programs_share_a_context_for_longer(switched_on):
    contexts = []
    for k in range(30):
        lowered = jax.jit(lambda x, k=k: x + k).lower(X)
        np.testing.assert_array_equal(lowered.compile()(X), X + k)
        contexts.append(lowered.compiler_ir().context)
    assert len(set(map(id, contexts))) <= 2


@slow
def test_each_devices_part_is_ours_and_collectives_are_xlas():
    script = """
        import minormajor as mm
        jax.config.update("jax_num_cpu_devices", 4)
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("i", "j"))
        scale = np.float32(2**-40)

        def part(x):
            def trip(_, state):
                return jax.lax.ppermute(state[0], "i", [(0, 1), (1, 0)]) + 1, state[1] + jnp.sin(state[0])

            shifted, total = jax.lax.fori_loop(0, 3, trip, (x, x))
            tiny = (x * 0 + np.float32(2**-100)) * scale
            return jax.lax.psum(shifted * jax.lax.axis_index("j"), "j") + total, tiny

        x = np.arange(24, dtype=np.float32).reshape(4, 6)
        spec = jax.P("i", "j")

        def results():
            mapped = jax.jit(jax.shard_map(part, mesh=mesh, in_specs=spec, out_specs=spec))(x)
            pmapped = jax.pmap(lambda x: jax.lax.pmean(x * x, "k") - x, "k")(x)
            rows = jax.device_put(x, jax.NamedSharding(mesh, spec))
            automatic = jax.jit(lambda x: (x @ x.T, (x * 0 + np.float32(2**-100)) * scale))(rows)
            explicit = jax.device_put(x, jax.NamedSharding(jax.make_mesh((2, 2), ("i", "j")), spec))
            return [*mapped, pmapped, *automatic, (explicit * 0 + np.float32(2**-100)) * scale, explicit.sum(0)]

        theirs = results()
        mm.jax.enable(strict=True)
        ours = results()
        for a, b in zip(ours, theirs):
            np.testing.assert_allclose(a, b, 1e-6, 1e-30)
            assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
        print(json.dumps([[float(np.asarray(ours[at]).min()) for at in (1, 4, 5)], str(mm.jax.summary())]))
    """
    tiny, summary = python(script)
    assert tiny == [2**-140] * 3
    assert "collective_permute" in summary and "all_reduce" in summary


@slow
def test_two_hosts_train_together_on_our_code():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [sys.executable, "-m", "minormajor", "python", "--summary", data_parallel.__file__, address]
    options = {"env": os.environ | {"MINORMAJOR_JAX": "strict"}, "stdout": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([*command, str(number)], stderr=subprocess.STDOUT, **options) for number in range(2)]
    try:
        outputs = [host.communicate(timeout=120)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert all(re.search(r"step .* both +XLA runs .*all.reduce", output) for output in outputs), outputs
    (losses,) = {re.search(r"went from (\S+) to (\S+)", output).groups() for output in outputs}
    assert float(losses[1]) < float(losses[0]) / 50


@slow
@pytest.mark.parametrize(
    ("function", "loads_the_compiler"),
    [
        ("lambda x: x + 1", False),
        ("lambda x: jnp.linalg.eigh(x @ x.T)[0]", False),
        ("lambda x: jax.pure_callback(np.sin, x, x)", False),
        ("lambda x: jax.scipy.special.digamma(x)", False),
        ("lambda x: jax.lax.rng_uniform(x[0, 0], x[0, 0], (3,))", None),
    ],
)
def test_a_restart_finds_any_kind_of_program_on_disk(function, loads_the_compiler, tmp_path):
    script = f"""
        result = jax.jit({function})(np.eye(40, dtype="f4") + 1)
        is_loaded = "minormajor.passes" in sys.modules
        import minormajor as mm
        print(json.dumps([np.asarray(result).tolist(), mm.jax.summary()[0].reason, is_loaded]))
    """
    first, second = (python(script, MINORMAJOR_JAX="strict", MINORMAJOR_CACHE=str(tmp_path)) for _ in range(2))
    assert second[:2] == [first[0], "its code was on disk"]
    assert loads_the_compiler in (None, second[2])


@slow
def test_a_restart_compiles_no_program_that_only_moves_data_between_devices(tmp_path):
    script = """
        import os
        import minormajor as mm
        from minormajor.frontend.jax.takeover.executables import Request
        jax.config.update("jax_num_cpu_devices", 2)
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))
        x = jax.device_put(np.arange(8).reshape(2, 4), rows)
        if os.environ["IS_RESTART"]:
            Request.compile = jax._src.compiler.backend_compile_and_load = None
        print(json.dumps([np.asarray(x.T).tolist(), mm.jax.summary()[-1].reason]))
    """
    for is_restart in ("", "1"):
        found = python(script, MINORMAJOR_JAX="strict", MINORMAJOR_CACHE=str(tmp_path), IS_RESTART=is_restart)
        assert found == [[[0, 4], [1, 5], [2, 6], [3, 7]], "it only moves data"]
