"""Train a policy that balances a pole on a cart, export it, and run it from C.

python examples/policy.py [FOLDER]      # leaves the library, its header and the program there (default: build)
"""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import minormajor as mm

SECONDS_PER_STEP = 0.02


def policy(params, observation):
    """The force on the cart, from its position and speed, and the pole's angle and its rate."""
    return 10 * jnp.tanh(jnp.tanh(observation @ params["hidden"]) @ params["output"])


def advance(state, force):
    _, speed, angle, rate = state
    acceleration = force - 0.1 * jnp.sin(angle)
    turning = 9.8 * jnp.sin(angle) - acceleration * jnp.cos(angle)
    return state + SECONDS_PER_STEP * jnp.array([speed, acceleration, rate, turning])


def cost(params, start):
    def step(state, _):
        state = advance(state, policy(params, state))
        return state, jnp.log1p(state @ (jnp.array([1, 0.1, 3, 0.1]) * state))

    return jax.lax.scan(step, start, length=100)[1].mean()


@jax.jit
def train(key):
    """By gradient descent through the simulation, with steps of a fixed length."""

    def update(params, key):
        starts = jax.random.uniform(key, (32, 4), minval=-0.2, maxval=0.2)
        gradient = jax.grad(lambda params: jax.vmap(cost, (None, 0))(params, starts).mean())(params)
        length = jnp.sqrt(sum((x**2).sum() for x in gradient.values()))
        return jax.tree.map(lambda x, slope: x - 0.03 * slope / length, params, gradient), None

    first, second, third = jax.random.split(key, 3)
    params = {"hidden": 0.3 * jax.random.normal(first, (4, 16)), "output": 0.1 * jax.random.normal(second, (16,))}
    return jax.lax.scan(update, params, jax.random.split(third, 400))[0]


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "build").absolute()
    trained = train(jax.random.key(0))
    mm.export(lambda observation: policy(trained, observation), jnp.zeros(4), to=folder / "libpolicy.a")

    source = Path(__file__).with_suffix(".c")
    program = folder / "balance"
    subprocess.run(
        ["cc", source, "-I", folder, "-L", folder, "-lpolicy", "-lm", "-lpthread", "-o", program], check=True
    )
    sys.exit(subprocess.run([program], check=False).returncode)
