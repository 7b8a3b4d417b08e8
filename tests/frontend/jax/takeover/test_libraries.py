"""Real libraries' programs, with `jax.jit` and with the stand-in. Each takes `jit`, and gives a pytree of arrays."""

import end_to_end
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minormajor as mm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:minormajor cannot compile")]

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
Y = np.sin(X.sum(1, keepdims=True))


def optax_adam(jit):
    import optax

    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))

    @jit(donate_argnums=(0, 1))
    def step(w, state):
        updates, state = optimizer.update(jax.grad(lambda w: jnp.mean((X @ w - Y) ** 2))(w), state)
        return optax.apply_updates(w, updates), state

    w = jnp.zeros((4, 1))
    return step(*step(w, optimizer.init(w)))


def flax_linen(jit):
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    model = nn.Sequential([nn.Dense(8), nn.LayerNorm(), nn.gelu, nn.Dropout(0.2, deterministic=False), nn.Dense(1)])
    optimizer = optax.sgd(0.1, momentum=0.9)

    @jit
    def step(state, key):
        grads = jax.grad(lambda params: jnp.mean((model.apply(params, X, rngs=key) - Y) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    key = jax.random.key(0)
    state = TrainState.create(apply_fn=None, params=jit(model.init)(key, X), tx=optimizer)
    return step(step(state, key), key).params


def flax_nnx(jit):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest JAX at times

    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        return nnx.split(nnx.Sequential(*layers))

    @jit
    def step(graph, state):
        model = nnx.merge(graph, state)
        grads = nnx.grad(lambda model: jnp.mean((model(X) - Y) ** 2))(model)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, nnx.state(model, nnx.Param), grads))
        return nnx.split(model)

    return jit(lambda *parts: nnx.merge(*parts)(X))(*step(*jit(build)()))


def equinox_mlp(jit):
    import equinox as eqx

    params, static = eqx.partition(eqx.nn.MLP(4, 1, 4, 1, key=jax.random.key(0)), eqx.is_array)
    return jax.grad(jit(lambda params: jnp.mean((jax.vmap(eqx.combine(params, static))(X) - Y) ** 2)))(params)


def diffrax_pendulum(jit):
    import diffrax

    def final(rate):
        term = diffrax.ODETerm(lambda t, y, rate: jnp.stack([y[1], -rate * jnp.sin(y[0])]))
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        solution = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, X[0, :2], rate, stepsize_controller=controller)
        return solution.ys[-1, 0]

    return jax.vmap(jit(final))(jnp.array([2.0, 9.0]))


def numpyro_svi(jit):
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    def model():
        w = numpyro.sample("w", dist.Normal(jnp.zeros(4)).to_event(1))
        noise = numpyro.sample("noise", dist.HalfNormal())
        numpyro.sample("y", dist.Normal(X @ w, noise).to_event(1), obs=Y[:, 0])

    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO())

    @jit
    def fit(key):
        state, losses = jax.lax.scan(lambda state, _: svi.update(state), svi.init(key), length=5)
        return svi.get_params(state), losses

    return fit(jax.random.key(0))


@pytest.mark.parametrize("program", [optax_adam, flax_linen, flax_nnx, equinox_mlp, diffrax_pendulum, numpyro_svi])
def test_one_changed_word_gives_the_results_of_jax(program):
    ours = program(mm.jax.jit)
    theirs = program(jax.jit)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert jax.typeof(a) == jax.typeof(b)
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)


def test_equinox_raises_from_inside_a_loop():
    import equinox as eqx

    @mm.jax.jit
    def count_down(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: eqx.error_if(x - 1, x < 1, "it went below zero"), x)

    for function in (count_down, eqx.filter_jit(lambda x: count_down(x))):
        with pytest.raises(Exception, match="it went below zero"):
            function(jnp.float32(2)).block_until_ready()
        assert function(jnp.float32(5)) == 2


def test_the_training_example_learns():
    _, losses = end_to_end.run("train_text_model", end_to_end.OURS, "500")
    assert len(losses) == 5 and (np.diff(losses) < 0).all()


def test_the_scientific_example_finds_the_exact_energies():
    _, numbers = end_to_end.run("ising_model", end_to_end.OURS, "2000")
    *_, energies, exact = numbers.reshape(6, 4).T
    np.testing.assert_allclose(energies, exact, rtol=0.01)
