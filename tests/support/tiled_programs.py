"""Random JAX functions of the kinds that run by tiles, share their trips or stop early, at sizes that are quick.

`small_tiles` makes the compiler treat those sizes as it would large ones.
"""

import contextlib
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import stresses
from jax import lax
from properties import fenced, fenced_for, interpret
from varying import run_poisoned

import minormajor as mm
from minormajor.ir.types.tuples import leaves_of
from minormajor.runtime.llvm import engine

_SIZES = (6, 8, 12, 13, 17, 20, 24, 31, 32, 40)


@contextlib.contextmanager
def small_tiles(cache=256):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(engine, "cache_sizes", lambda: {2: cache}))
        for folder, thresholds in stresses.TILING.items():
            for name, value in thresholds.items():
                for module in stresses.holders_of(folder, name):
                    stack.enter_context(mock.patch.object(module, name, value))
        yield


def check_tiled(function, *arguments, tolerance=0, bounds=None):
    """Against the interpreter, within `tolerance` of the largest result. Gives the plan's steps.

    Each size that has an entry in `bounds` varies.
    """
    module = mm.from_jax(function, *arguments)
    with np.errstate(all="ignore"):
        expected = interpret(module, arguments)
    if bounds:
        texts = (",".join(f"<={bounds[n]}" if n in bounds else str(n) for n in x.shape) for x in arguments)
        shapes = (mm.Shape.parse(f"f32[{text}]").with_dtype(x.dtype) for text, x in zip(texts, arguments))
        executable = mm.compile(mm.from_jax(function, *shapes), "native")
        results = run_poisoned(executable, *(fenced(x, at_end=True) for x in arguments))
    else:
        executable = mm.compile(module, "native")
        results = executable(*fenced_for(executable, arguments, True))
    for result, wanted in zip(leaves_of(results), expected, strict=True):
        wanted = np.asarray(wanted, np.float64)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(np.asarray(result, np.float64), wanted, rtol=0, atol=tolerance * largest)
    return list(executable._latest_build().optimized().plan.entry.all_steps())


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _normal(rng, *dims):
    return rng.standard_normal(dims).astype(np.float32)


def _whole_numbers(rng, *dims):
    return rng.integers(-3, 4, dims).astype(np.float32)


def attention(rng):
    heads, rows, columns, depth = _pick(rng, 1, 2, 3), _pick(rng, *_SIZES), _pick(rng, *_SIZES), _pick(rng, 2, 4, 16)
    filler = _pick(rng, -np.inf, -1e9, -3.0, np.finfo(np.float32).min)
    kind = _pick(rng, "none", "causal", "shifted", "band", "given", "padding")
    spelling = _pick(rng, "hqd,hkd->hqk hqk,hkd->hqd", "qhd,khd->hqk hqk,khd->qhd", "hqd,hkd->hkq hkq,hkd->hqd").split()
    axis = spelling[0][-3:].index("k")
    is_inverted = rng.random() < 0.3

    def forward(q, k, v, given):
        scores = jnp.einsum(spelling[0], q, k) / math.sqrt(depth)
        i, j = jnp.arange(given.shape[0])[:, None], jnp.arange(given.shape[1])
        masks = {"causal": j <= i, "shifted": j < i - 3, "band": abs(i - j) < 4, "given": given & (j < i + 9)}
        if (mask := (masks | {"padding": given[:1]}).get(kind)) is not None:
            mask = mask if axis == 2 else mask.T
            scores = jnp.where(~mask, filler, scores) if is_inverted else jnp.where(mask, scores, filler)
        return jnp.einsum(spelling[1], jax.nn.softmax(scores, axis), v)

    def gradient(*arguments):
        return jax.grad(lambda *xs: jnp.sin(forward(*xs).sum(-1)).cumsum().sum(), (0, 1, 2))(*arguments)

    dims = [(heads, n, depth) if spelling[0][0] == "h" else (n, heads, depth) for n in (rows, columns, columns)]
    q, k, v = (_normal(rng, *each) for each in dims)
    function = _pick(rng, forward, forward, gradient)
    if function is forward and rng.random() < 0.3:
        _pick(rng, k, v).flat[-1] = _pick(rng, np.inf, np.nan)
    return function, (q, k, v, rng.random((rows, columns)) < 0.7), 1e-4


def product_chain(rng):
    rows, inner, wide = _pick(rng, *_SIZES) * 2, _pick(rng, 3, 8), _pick(rng, *_SIZES) * 2
    wide += 2 * (wide == rows)  # or it would vary with the rows, and could not always be halved
    between = _pick(
        rng, jax.nn.relu, jnp.abs, lambda h: h - h.max(1, keepdims=True), lambda h: h * jnp.arange(h.shape[1])
    )
    endings = [
        lambda h, x, w: h @ w.T,
        lambda h, x, w: h.T @ x,
        lambda h, x, w: (h.sum(0), h.min(0), h.sum(), h @ w.T),
        lambda h, x, w: lax.top_k(h, 3),
        lambda h, x, w: (jnp.sort(h, 1)[:, ::5], h),
        lambda h, x, w: (h.reshape(h.shape[0], 2, -1).sum(2), h.argmax(1)),
        lambda h, x, w: (h - h.sum(0)) @ w.T,
        lambda h, x, w: jnp.cumsum(h, 1)[:, 1::3] + lax.pad(h, np.float32(0), ((0, 0, 0), (2, -2, 0)))[:, 1::3],
        lambda h, x, w: jnp.matmul(h.T.astype(jnp.bfloat16), x.astype(jnp.bfloat16)),
    ]
    ending = _pick(rng, *endings)
    arguments = _whole_numbers(rng, rows, inner), _whole_numbers(rng, inner, wide), _whole_numbers(rng, wide)
    return (lambda x, w, b: ending(between(x @ w + b), x, w)), arguments, 0


def batched_loop(rng, varies=False):
    lanes = _pick(rng, 32, 37, 48, 70)
    table = _whole_numbers(rng, lanes)
    steps = [
        lambda x, w, c: (x * 3 + c) % 7,
        lambda x, w, c: jnp.stack([x[1] - c, x[2] * x[0] % 5, x[0] + 1]),
        lambda x, w, c: (w @ x) % 11,
        lambda x, w, c: x.at[x[0].astype(int) % 3].add(c) - x[x[1].astype(int) % 3] % 2,
        lambda x, w, c: jnp.sort(x[::-1] + c) % 9 + (x * x).sum() % 3,
        lambda x, w, c: lax.while_loop(lambda y: y.max() < c + 9, lambda y: y + 2, x) % 6,
    ]
    step = _pick(rng, *steps)
    loops = [
        lambda x, w, c: lax.fori_loop(0, 5, lambda _, x: step(x, w, c), x),
        lambda x, w, c: lax.while_loop(lambda s: s[1] < c * c, lambda s: (step(s[0], w, c), s[1] + 1), (x, x[0])),
        lambda x, w, c: lax.scan(lambda x, t: (step(x + t, w, c), x), x, jnp.arange(4.0)),
        lambda x, w, c: lax.fori_loop(0, 4, lambda i, x: lax.cond(i % 2, step, lambda x, *_: -x, x, w, c), x),
        lambda x, w, c: lax.fori_loop(0, 3, lambda _, x: step(x, w, c) + lax.psum(x, "lanes") % 3, x),
    ]
    batched = jax.vmap(_pick(rng, *loops[: -1 if varies else None]), (0, None, 0), axis_name="lanes")
    numbers = _pick(
        rng,
        lambda c: c,
        lambda c: jnp.asarray(table)[: c.shape[0]],
        lambda c: jnp.arange(c.shape[0], dtype=c.dtype) % 4,
    )
    arguments = _whole_numbers(rng, lanes, 3), _whole_numbers(rng, 3, 3), _whole_numbers(rng, lanes)
    return (lambda x, w, c: batched(x, w, numbers(c))), arguments, 0


def chained_loops(rng):
    lanes, length = _pick(rng, 32, 37, 48), _pick(rng, 3, 6, 32)

    def sweep(xs, reverse=False, first=0.0):
        return lax.scan(lambda c, x: ((c * 2 + x) % 7, c - x), np.float32(0) + first, xs, reverse=reverse)

    def halved(x):
        return lax.while_loop(lambda y: y.max() > 1, lambda y: y // 2, x)

    functions = [
        lambda xs, w: sweep(xs * w + 1),
        lambda xs, w: sweep(sweep(xs)[1] + xs, reverse=True),
        lambda xs, w: (ys := sweep(xs)[1], sweep(ys[::-1], first=ys.max())[0], ys @ w),
        lambda xs, w: halved(sweep(xs)[1]),
        lambda xs, w: sweep(sweep(xs)[1] - lax.pmax(sweep(xs)[1], "lanes")),
        lambda xs, w: lax.psum(sweep(jnp.sort(xs))[1], "lanes"),
        lambda xs, w: lax.scan(lambda c, y: (c + lax.psum(y, "lanes"), c), np.float32(0), sweep(xs)[1]),
        jax.grad(lambda xs, w: lax.scan(lambda c, x: (c * x % 5, c), np.float32(1), xs * w)[1][:4].sum(), (0, 1)),
    ]
    axis = _pick(rng, 0, 1)
    function = jax.vmap(_pick(rng, *functions), (axis, None), _pick(rng, 0, -1), axis_name="lanes")
    return function, (np.moveaxis(_whole_numbers(rng, lanes, length), 0, axis).copy(), _whole_numbers(rng, length)), 0


def plain_loop(rng):
    trips, side = _pick(rng, 2, 5, 8, 9), _pick(rng, *_SIZES)

    def into(place):
        def write(i, out, x):
            return lax.dynamic_update_slice(out, x[i, :2] @ x[i] + i, (place(i), 0))

        return lambda x, n: lax.fori_loop(0, trips, lambda i, out: write(i, out, x), jnp.ones((2 * trips + 1, side)))

    def smooth(u):
        return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[1:-1, :-2]) % 5)

    functions = [
        lambda x, n: lax.map(lambda y: (y @ y.T, y.sum()), x),
        lambda x, n: lax.scan(
            lambda _, y: (None, lax.fori_loop(0, n, lambda _, y: smooth(y), y)), None, x, reverse=True
        )[1],
        *map(into, (lambda i: 2 * i, lambda i: i, lambda i: 2 * (i // 2), lambda i: 2 * (trips - i), lambda i: 4 * i)),
        lambda x, n: lax.fori_loop(0, n, lambda _, u: smooth(u), x[0]),
        lambda x, n: lax.fori_loop(0, n, lambda _, s: (smooth(s[0]) - s[1], s[0]), (x[0], x[1])),
        lambda x, n: lax.fori_loop(0, n, lambda _, s: (s[1], smooth(s[1]) - s[0]), (x[0], x[1])),
        lambda x, n: lax.fori_loop(0, n, lambda _, s: (s[1], s[2], smooth(s[2]) - s[0]), (x[0], x[1], -x[0])),
        lambda x, n: lax.fori_loop(0, n, lambda _, s: (s[1], smooth(s[1]) - s[0], smooth(s[2])), (x[0], x[1], -x[0])),
        lambda x, n: lax.fori_loop(0, n, lambda _, s: (s[1], s[0], smooth(s[0])), (x[0], x[1], -x[0])),
        lambda x, n: lax.scan(lambda c, y: (c + y.sum(), (c * y, c)), n.astype(np.float32), x, reverse=trips > 5),
        lambda x, n: lax.fori_loop(0, n, lambda _, s: (smooth(s[1]),) * 2, (x[0], x[1])),
        lambda x, n: lax.scan(lambda y, w: ((y @ w[:, 1:]) @ w.T[1:] % 7, None), x[0], x)[0],
    ]
    return _pick(rng, *functions), (_whole_numbers(rng, trips, side, side), np.int32(rng.integers(0, 6))), 0


def masked(rng):
    rows, columns = _pick(rng, *_SIZES), _pick(rng, *_SIZES) * _pick(rng, 1, 9)

    def hidden(x, n, axis, filler=0):
        return jnp.where(lax.broadcasted_iota(np.int32, x.shape, axis) < n, x, filler)

    functions = [
        lambda x, n: hidden(x * 2, n, 0).sum(0),
        lambda x, n: (hidden(x * 2, n, 1).sum(1), x.sum(1), hidden(-x, n + 1, 1, -np.inf).max(1)),
        lambda x, n: hidden(hidden(x + 1, n, 0), n, 1).sum(),
        lambda x, n: hidden(x @ x.T, n, 1) @ hidden(x + 1, n, 0),
        lambda x, n: hidden(x.T - 1, n, 1, 5.0).sum(1),
        lambda x, n: jnp.where(jnp.arange(rows * columns) <= 7 * n, (x * x).ravel(), 1),
        lambda x, n: hidden(jnp.concatenate([x[1:] + 1, jnp.pad(x * 3, ((2, 0), (0, 0)))]), n, 0),
        lambda x, n: hidden(x - hidden(x, n, 1, np.inf).min(1, keepdims=True), n, 1),
    ]
    size = np.int32(_pick(rng, -2, 0, 1, 5, 16, 17, rows, 2**31 - 1))
    return _pick(rng, *functions), (_whole_numbers(rng, rows, columns), size), 0


def pairs(rng):
    axis = _pick(rng, 0, 1)

    def function(x, y):
        apart = x[None] - y[:, None]
        return (apart * (apart * apart).sum(-1, keepdims=True)).sum(axis), abs(apart).max(-1).min(1)

    short = _pick(rng, 2, 3, 4, 7)
    return function, [_whole_numbers(rng, _pick(rng, *_SIZES), short) for _ in range(2)], 0


KINDS = (attention, product_chain, batched_loop, chained_loops, plain_loop, masked, pairs)
# JAX cannot lower a psum over lanes that vary.
VARYING_KINDS = (attention, product_chain, functools.partial(batched_loop, varies=True))


def check_any(rng, kind=None, varies=False):
    function, arguments, tolerance = (kind or _pick(rng, *VARYING_KINDS if varies else (*KINDS, *KINDS[:3])))(rng)
    bounds = None
    if varies:  # attention's rows and columns, a chain's rows, or a loop's lanes
        sizes = arguments[-1].shape if arguments[-1].ndim == 2 else arguments[0].shape[:1]
        bounds = {n: _pick(rng, n, n + 5, n + 64, 128) for n in sizes[: _pick(rng, 1, 2)]}
    with small_tiles(_pick(rng, 128, 256, 1024)):
        return check_tiled(function, *arguments, tolerance=tolerance, bounds=bounds)
