"""Heats a two-dimensional magnet through its phase transition, by Monte Carlo, beside Onsager's exact solution.

It is an ordinary JAX script but for the import of `jit`. `benchmarks/end_to_end.py` times it beside `jax.jit`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ellipk

from minormajor.jax import jit  # in place of: from jax import jit

SIDE = 64
TEMPERATURES = 1.8, 2.0, 2.2, 2.4, 2.6, 3.0  # the order is lost at 2.269
BLACK = np.indices((SIDE, SIDE)).sum(axis=0) % 2 == 0


def neighbours(spins):
    return sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))


def sweep(spins, key, temperature):
    """Metropolis's rule. No two squares of one colour of a chessboard touch, so each colour flips at once."""
    luck = jax.random.uniform(key, spins.shape)
    for colour in (BLACK, ~BLACK):
        cost = 2 * spins * neighbours(spins)
        spins = jnp.where(colour & (luck < jnp.exp(-cost / temperature)), -spins, spins)
    return spins


@jit(static_argnames="sweeps", donate_argnames="spins")
def simulate(spins, key, temperature, sweeps):
    """The last spins, and the mean magnetization and energy of a site once the first tenth of the sweeps are over."""

    def step(spins, key):
        spins = sweep(spins, key, temperature)
        return spins, jnp.stack([abs(spins.mean()), -(spins * neighbours(spins)).mean() / 2])

    spins, samples = jax.lax.scan(step, spins, jax.random.split(key, sweeps))
    return spins, samples[sweeps // 10 :].mean(axis=0)


def exact_energy(temperature):
    b = 2 / temperature
    modulus = 2 * np.sinh(b) / np.cosh(b) ** 2
    return -(1 + 2 / np.pi * (2 * np.tanh(b) ** 2 - 1) * ellipk(modulus**2)) / np.tanh(b)


def main(sweeps=5000):
    spins = jnp.ones((SIDE, SIDE))
    for seed, temperature in enumerate(TEMPERATURES):
        spins, means = simulate(spins, jax.random.key(seed), temperature, sweeps)
        magnetization, energy = means.tolist()
        exact = exact_energy(temperature)
        print(f"at {temperature}: magnetization {magnetization:.4f}, energy {energy:.4f} (exactly {exact:.4f})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
