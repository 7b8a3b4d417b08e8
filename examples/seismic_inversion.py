"""Finds a buried body from the echoes that it sends to the surface, by differentiating through the wave equation.

It is an ordinary JAX script but for the import of `jit`. `benchmarks/end_to_end.py` times it beside `jax.jit`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from minormajor.jax import jit  # in place of: from jax import jit

CELLS, TICKS = 96, 400
SPACING, TICK = 10.0, 0.002  # metres, seconds
SPONGE = 14  # cells at each edge that swallow the waves. Sources and receivers lie just below the top ones.
FREQUENCY = 12.0  # of the source, in hertz
SHOTS = np.linspace(SPONGE + 4, CELLS - SPONGE - 5, 4).astype(int)
REPORTS = 5

DEPTH, ACROSS = np.mgrid[:CELLS, :CELLS]
_FROM_EDGE = np.minimum.reduce([DEPTH, ACROSS, CELLS - 1 - DEPTH, CELLS - 1 - ACROSS])
DAMPING = np.exp(-((0.02 * np.maximum(SPONGE - _FROM_EDGE, 0)) ** 2)).astype(np.float32)
_PHASE = (np.pi * (FREQUENCY * TICK * np.arange(TICKS) - 1.2)) ** 2
RICKER_WAVELET = ((1 - 2 * _PHASE) * np.exp(-_PHASE)).astype(np.float32)


def laplacian(u):
    u = jnp.pad(u, 1)
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def record(speed, shot):
    """The pressure along the surface at each tick, after one shot. Speeds are in km/s."""
    courant = (1000 * speed * TICK / SPACING) ** 2

    def tick(fields, pulse):
        before, now = fields
        after = (2 * now - before + courant * laplacian(now)).at[SPONGE, shot].add(pulse)
        return (now * DAMPING, after * DAMPING), after[SPONGE, SPONGE:-SPONGE]

    return jax.lax.scan(tick, (jnp.zeros_like(speed),) * 2, RICKER_WAVELET)[1]


@jit
def survey(speed):
    return jax.lax.map(lambda shot: record(speed, shot), SHOTS)


@jit
def improve(speed, momentum, observed):
    def misfit(speed):
        return jnp.sum((survey(speed) - observed) ** 2)

    value, slope = jax.value_and_grad(misfit)(speed)
    momentum = 0.8 * momentum + jnp.where(DEPTH > SPONGE + 4, slope * DEPTH / CELLS, 0)
    return speed - 0.02 * momentum, momentum, value


def main(steps=100):
    layers = (2 + 0.5 * DEPTH / CELLS).astype(np.float32)
    truth = layers + np.float32(0.3) * (np.hypot(DEPTH - 45, ACROSS - 50) < 10)
    observed = survey(truth)
    speed, momentum = layers, np.zeros_like(layers)
    for step in range(1, steps + 1):
        speed, momentum, misfit = improve(speed, momentum, observed)
        if step % (steps // REPORTS) == 0:
            error = np.linalg.norm(np.asarray(speed) - truth)
            print(f"step {step}: misfit {misfit:.5f}, error of the speeds {error:.4f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
