"""More programs of the kinds that users bring, timed beside jax.jit as speed.py does.

python benchmarks/families.py native [-k NAME]
"""

import os
import sys

import ml_dtypes
import numpy as np
import speed
from workloads import normal, softmax

FAMILIES = {}


def family(build):
    FAMILIES[build.__name__] = build
    return build


@family
def option_prices(xp, lax):
    def f(spot, strike, years):
        spot, strike, years = xp.abs(spot) + 1, xp.abs(strike) + 1, xp.abs(years) + 0.1
        d1 = (xp.log(spot / strike) + 0.065 * years) / (0.3 * xp.sqrt(years))
        d2 = d1 - 0.3 * xp.sqrt(years)
        up, down = (0.5 + 0.5 * lax.erf(d * 0.70710678) for d in (d1, d2))
        discounted = strike * xp.exp(-0.02 * years)
        return spot * up - discounted * down, discounted * (1 - down) - spot * (1 - up)

    return f, normal(*[(1 << 20,)] * 3)


def standardize(xp, x, axis):
    centred = x - xp.mean(x, axis=axis, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=axis, keepdims=True) + 1e-5)


@family
def norm_columns(xp, lax):
    return (lambda x: standardize(xp, x, 0)), normal((4096, 1024))


@family
def batch_norm(xp, lax):
    return (lambda x: xp.maximum(standardize(xp, x, (0, 2, 3)), 0)), normal((32, 64, 32, 32))


@family
def group_norm(xp, lax):
    def f(x):
        return standardize(xp, x.reshape(16, 32, 32, 8, 16), (1, 2, 4)).reshape(x.shape)

    return f, normal((16, 32, 32, 128))


@family
def softmax_middle(xp, lax):
    def f(x):
        e = xp.exp(x - xp.max(x, axis=1, keepdims=True))
        return e / xp.sum(e, axis=1, keepdims=True)

    return f, normal((64, 200, 100))


@family
def cross_entropy(xp, lax):
    def f(logits, labels):
        shifted = logits - xp.max(logits, axis=-1, keepdims=True)
        logp = shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))
        return -xp.mean(xp.take_along_axis(logp, labels[:, None], axis=1))

    return f, [*normal((2048, 1000)), np.arange(2048, dtype=np.int32) % 1000]


@family
def short_softmax(xp, lax):
    return (lambda x: softmax(xp, x)), normal((100_000, 10))


@family
def gated_bf16(xp, lax):
    def f(x, gate, up, down):
        h = x * lax.rsqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6)
        g = h @ gate
        return x + (g / (1 + xp.exp(-g)) * (h @ up)) @ down

    return f, normal((256, 512), (512, 1376), (512, 1376), (1376, 512), dtype=ml_dtypes.bfloat16)


@family
def rotary_bf16(xp, lax):
    def f(x, cos, sin):
        return x * cos + xp.concatenate([-x[..., 32:], x[..., :32]], axis=-1) * sin

    return f, normal((8, 16, 256, 64), (256, 64), (256, 64), dtype=ml_dtypes.bfloat16)


@family
def distances(xp, lax):
    def f(a, b):
        d = a[:, None, :] - b[None, :, :]
        return xp.sqrt(xp.sum(d * d, axis=-1))

    return f, normal((512, 64), (512, 64))


@family
def k_means(xp, lax):
    def f(points, centres):
        d = xp.sum((points[:, None, :] - centres[None]) ** 2, axis=-1)
        nearest = xp.argmin(d, axis=1)
        return xp.zeros_like(centres).at[nearest].add(points), xp.min(d, axis=1)

    return f, normal((20_000, 8), (32, 8))


@family
def lorenz(xp, lax):
    def slope(s):
        return xp.stack([10 * (s[1] - s[0]), s[0] * (8 - s[2]) - s[1], s[0] * s[1] - 2.5 * s[2]])

    def step(s, _):
        s = s + 0.001 * slope(s + 0.0005 * slope(s))
        return s, s

    return (lambda s: lax.scan(step, s, None, length=5000)[1]), normal((3,))


@family
def wave(xp, lax):
    def step(_, state):
        u, v = state
        v = v + 0.1 * (xp.roll(u, 1) - 2 * u + xp.roll(u, -1))
        return u + 0.1 * v, v

    return (lambda u, v: lax.fori_loop(0, 1000, step, (u, v))), normal((1000,), (1000,))


@family
def diffusion_loop(xp, lax):
    def step(_, u):
        return u.at[1:-1, 1:-1].set(0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]))

    return (lambda u: lax.fori_loop(0, 100, step, u)), normal((128, 128))


@family
def gru_scan(xp, lax):
    def f(xs, wx, wh):
        def step(h, x):
            (a, b, c), (d, e, g) = xp.split(x @ wx, 3, axis=-1), xp.split(h @ wh, 3, axis=-1)
            reset, keep = 1 / (1 + xp.exp(-a - d)), 1 / (1 + xp.exp(-b - e))
            h = keep * h + (1 - keep) * xp.tanh(c + reset * g)
            return h, h

        return lax.scan(step, xp.zeros((4, 64), np.float32), xs)[1]

    return f, normal((300, 4, 32), (32, 192), (64, 192))


@family
def paths(xp, lax):
    def f(noise):
        prices = xp.exp(xp.cumsum(0.0001 + 0.01 * noise, axis=1))
        return xp.mean(xp.maximum(xp.mean(prices, axis=1) - 1, 0)), xp.max(prices, axis=1)

    return f, normal((8192, 252))


@family
def transposed_sum(xp, lax):
    return (lambda a, b: a.T * 2 + b), normal((2048, 1500), (1500, 2048))


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(speed.main(FAMILIES))
