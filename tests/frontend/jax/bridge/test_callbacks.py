"""JAX's callbacks, as host steps: in an imported module on every back end, and under `minormajor.jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import minormajor as mm

pytestmark = pytest.mark.filterwarnings("error:minormajor cannot compile")
X = np.arange(3, dtype=np.float32)


@pytest.fixture(params=["interpreter", "numpy", "native", "xla", "stand-in"])
def compiled(request):
    if request.param == "stand-in":
        return mm.jax.jit
    return lambda function: mm.compile(mm.from_jax(function, X), request.param)


def test_callbacks_run_in_order_in_loops_and_branches(compiled, capsys):
    kept = []

    def keep(x):
        kept.append(x)
        return np.int32(len(kept))

    def step(i, x):
        jax.debug.print("step {}", i, ordered=True)
        count = io_callback(keep, jax.ShapeDtypeStruct((), np.int32), x, ordered=True)
        jax.lax.cond(i == 1, lambda: jax.debug.print("the middle", ordered=True), lambda: None)
        return jax.pure_callback(lambda x: np.asarray(x)[::-1], x, x) + count

    def function(x):
        jax.debug.callback(lambda x: print("start", x), x)
        return jax.lax.fori_loop(0, 3, step, x)

    np.testing.assert_array_equal(compiled(function)(X), [8, 7, 6])
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == ["start [0. 1. 2.]", "step 0", "step 1", "the middle", "step 2"]
    np.testing.assert_array_equal(kept, [[0, 1, 2], [3, 2, 1], [3, 4, 5]])


def test_an_exception_reaches_the_caller_and_the_function_stays_usable(compiled):
    def checked(x):
        if x[0] < 0:
            raise ValueError("a negative start")
        return x

    function = compiled(lambda x: jax.pure_callback(checked, x, x) * 2)
    for _ in range(2):
        with pytest.raises(Exception, match="a negative start"):
            np.asarray(function(X - 1))
        np.testing.assert_array_equal(function(X), X * 2)


def test_a_callback_in_a_branch_that_is_not_taken_never_runs(compiled):
    calls = []

    def note(x):
        calls.append(x)
        return x

    def function(x):
        return jax.lax.cond(x[0] > 0, lambda: jax.pure_callback(note, x, jnp.ones(3)), lambda: x)

    np.testing.assert_array_equal(compiled(function)(X), X)
    assert not calls


@pytest.mark.parametrize("backend", ["numpy", "xla"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_callback_keeps_the_64_bit_setting_that_it_was_traced_with(backend, dtype):
    x = X.astype(dtype) / 3
    with jax.enable_x64(dtype == np.float64):
        module = mm.from_jax(lambda x: jax.pure_callback(lambda x: np.asarray(x, np.float64), x, x), x)
    np.testing.assert_array_equal(mm.compile(module, backend)(x), x, strict=True)


def test_our_effects_keep_their_place_among_those_of_jax():
    seen = []

    def note(x):
        jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)

    ours = mm.jax.jit(note)
    jax.jit(lambda x: (note(x), ours(x + 1), note(x + 2), ours(x + 3)))(0)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


def test_a_callback_may_call_another_function_of_ours():
    inner = mm.jax.jit(lambda x: jnp.cumsum(x * 2)[::-1] + 1)
    outer = mm.jax.jit(lambda x: jax.pure_callback(inner, x, x + 1) * jnp.cumsum(x))
    np.testing.assert_array_equal(outer(X), [0, 7, 9])


def test_stablehlo_alone_does_not_hold_the_function():
    text = jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(X).as_text()
    with pytest.raises(mm.Error, match=r"mm\.from_jax"):
        mm.compile(mm.from_stablehlo(text))
