"""Programs that go wrong in narrow types for a known reason, and sound ones. `# <-` marks the line to blame."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BF16, F16, F32 = jnp.bfloat16, np.float16, np.float32
FAULTY, SOUND = {}, {}


def normal(dtype, *shape, scale=1.0, mean=0.0, seed=0):
    return (mean + scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def faulty(kind, fix="f32"):
    """Register a function that gives (fn, *args). `fix` is the type that mends it, or None."""
    return lambda make: FAULTY.setdefault(make.__name__, (make, kind, fix))[0]


def sound(make):
    return SOUND.setdefault(make.__name__, make)


def marked_line(make):
    lines, first = inspect.getsourcelines(make)
    return inspect.getfile(make), first + next(at for at, line in enumerate(lines) if "# <-" in line)


@faulty("overflow")
def log_sum_exp_as_it_reads():
    def f(x):
        powers = jnp.exp(x)  # <-
        total = powers.sum(-1)
        return jnp.log(total)

    return f, normal(F16, 8, 32, scale=8)


@faulty("overflow")
def loss_scale_too_large():
    def gradient(w, x):
        def loss(w):
            y = x @ w
            squares = y * y  # <-
            return squares.astype(F32).mean() * 2.0**17

        return jax.grad(loss)(w).astype(F32) / 2.0**17

    return gradient, normal(F16, 8, 2, scale=2), normal(F16, 4, 8, seed=1)


@faulty("underflow")
def gradient_with_no_loss_scale():
    def gradient(w, x):
        def loss(w):
            y = x @ w.astype(F16)
            wide = y.astype(F32)  # <-
            return (wide * wide).mean() * 1e-6

        return jax.grad(loss)(w)

    return gradient, normal(F32, 16, 16, scale=0.2), normal(F16, 64, 16, seed=1)


@faulty("underflow")
def epsilon_that_is_zero_in_f16():
    def f(x):
        size = jnp.abs(x).sum(-1, keepdims=True)
        safe = size + 1e-8  # <-
        return x / safe

    return f, normal(F16, 4, 8) * np.array([[1], [0], [1], [1]], F16)


@faulty("rounding")
def decay_that_is_one_in_bf16():
    def f(x):
        decay = jnp.ones_like(x) * 0.999  # <-
        return x * decay**200

    return f, normal(BF16, 16)


@faulty("underflow")
def likelihood_as_a_product():
    def f(ps):
        def step(product, p):
            return product * p, None  # <-

        return jnp.log(lax.scan(step, jnp.ones(4, F16), ps)[0])

    return f, normal(F16, 40, 4, mean=0.4, scale=0.05)


@faulty("underflow")
def f8_with_no_scale():
    def f(x, w):
        stored = w.astype(jnp.float8_e4m3fn)  # <-
        return x @ stored.astype(BF16)

    return f, normal(BF16, 8, 64), normal(BF16, 64, 8, scale=1e-3, seed=1)


@faulty("overflow")
def f4_that_saturates():
    def f(x):
        stored = x.astype(jnp.float4_e2m1fn)  # <-
        return stored.astype(F32).sum()

    return f, normal(F32, 64, mean=20)


@faulty("absorption")
def long_accumulation():
    def f(xs):
        def step(total, x):
            return total + x, None  # <-

        return lax.scan(step, jnp.zeros((), BF16), xs)[0] / len(xs)

    return f, normal(BF16, 30_000, mean=1, scale=0.1)


@faulty("absorption")
def counts_by_scatter():
    def f(values, segments):
        return jax.ops.segment_sum(values, segments, 3)  # <-

    return f, np.ones(3000, BF16), np.arange(3000, dtype=np.int32) % 3


@faulty("absorption")
def log_of_one_plus_little():
    def f(x):
        near_one = 1 + x  # <-
        return jnp.log(near_one)

    return f, normal(BF16, 64, scale=0.004)


@faulty("absorption")
def momentum_on_bf16_weights():
    def f(w, target):
        def step(state, _):
            w, velocity = state
            velocity = 0.5 * velocity + (w - target)
            w = w - 5e-4 * velocity  # <-
            return (w, velocity), None

        return lax.scan(step, (w, jnp.zeros_like(w)), length=400)[0][0]

    return f, normal(BF16, 32, mean=3, scale=0.3), normal(BF16, 32, seed=1)


@faulty("overflow")
def overflow_late_in_a_loop():
    def f(x):
        def step(_, y):
            return y + x  # <-

        return lax.fori_loop(0, 1500, step, x).astype(F32)

    return f, np.array([1, 64], F16)


@faulty("overflow")
def overflow_in_a_branch():
    def f(x):
        def cubed(x):
            cube = x * x * x  # <-
            return jnp.cbrt(cube)

        return lax.cond(x.sum() > 0, cubed, jnp.negative, x)

    return f, normal(F16, 8, mean=50)


@faulty("cancellation")
def deviation_of_a_negative_variance():
    def f(x):
        mean = x.mean(-1)
        variance = (x * x).mean(-1) - mean * mean  # <-
        return jnp.sqrt(variance)

    return f, normal(BF16, 32, 64, mean=100)


@faulty("cancellation")
def finite_difference():
    def f(x):
        ahead = jnp.sin(x + 0.03125)
        here = jnp.sin(x)
        rise = ahead - here  # <-
        return rise * 32

    return f, normal(BF16, 64, mean=1, scale=0.1)


@faulty("cancellation")
def distances_subtracted_in_f32():
    def f(a, b):
        squares = (a * a).sum(-1).astype(F32)[:, None] + (b * b).sum(-1).astype(F32)
        products = (a @ b.T).astype(F32)
        return squares - 2 * products  # <-

    return f, normal(BF16, 8, 16, mean=20), normal(BF16, 8, 16, mean=20, seed=1)


@faulty("cancellation", fix="f64")
def variance_in_f32():
    def f(x):
        mean = x.mean(-1)
        return (x * x).mean(-1) - mean * mean  # <-

    return f, normal(F32, 8, 256, mean=1e4)


@faulty("rounding")
def angles_in_bf16():
    def f(times, rate):
        angles = times * rate  # <-
        return jnp.sin(angles)

    return f, np.arange(256).astype(BF16), BF16(1.37)


@faulty("rounding")
def positions_in_bf16():
    def f(frequencies):
        positions = jnp.arange(2048).astype(BF16)  # <-
        angles = positions.astype(F32)[:, None] * frequencies
        return jnp.sin(angles)

    return f, np.array([1, 0.1], F32)


@faulty("nan", fix=None)
def row_that_is_all_masked():
    def f(x, mask):
        scores = jnp.where(mask, x, -jnp.inf)
        shifted = scores - scores.max(-1, keepdims=True)  # <-
        return jnp.exp(shifted) / jnp.exp(shifted).sum(-1, keepdims=True)

    return f, normal(F32, 4, 4), np.tri(4, k=-1, dtype=bool)


@faulty("nan", fix=None)
def gradient_of_a_norm_at_zero():
    def loss(x):
        guarded = jnp.where(x > 5, jnp.log(x - 5), 0).sum()
        norms = jnp.sqrt((x * x).sum(-1))  # <-
        return norms.sum() + guarded

    return jax.value_and_grad(loss), np.array([[1, 2], [0, 0]], F32)


@faulty("nan", fix=None)
def nan_late_in_a_loop():
    def f(x):
        def step(_, state):
            left, total = state
            return left - 1, total + jnp.sqrt(left)  # <-

        return lax.fori_loop(0, 5000, step, (x, x))[1]

    return f, F32(3210)


@faulty("nan", fix=None)
def index_out_of_bounds():
    def f(x, at):
        picked = jnp.take(x, at)  # <-
        return picked.sum()

    return f, normal(F32, 4), np.array([1, 9], np.int32)


@faulty("overflow", fix=None)
def overflow_even_in_f64():
    def f(x):
        powers = jnp.exp(x)  # <-
        return powers / powers.sum()

    return f, np.array([1, 1000], F32)


@faulty("overflow", fix=None)
def result_too_large_for_its_type():
    def f(x):
        return (x * x).sum()  # <-

    return f, normal(F16, 4096, scale=10)


@faulty("rounding", fix=None)
def hilbert_matrix():
    def f(steps, b):
        matrix = 1 / (steps[:, None] + steps + 1)
        return jnp.linalg.solve(matrix, b)  # <-

    return f, np.arange(16, dtype=F32), np.ones(16, F32)


@faulty("rounding", fix=None)
def chaos():
    def f(x):
        return lax.fori_loop(0, 200, lambda _, x: 3.9 * x * (1 - x), x)  # <-

    return f, np.linspace(0.1, 0.4, 8, dtype=F32)


@sound
def guarded_nan():
    return lambda x: jnp.where(x > 0, jnp.sqrt(x) * jnp.log(x), 0), normal(F16, 64)


@sound
def log_probabilities_with_a_mask():
    def f(x, mask):
        return jax.nn.log_softmax(jnp.where(mask, x, -jnp.inf)), x + jnp.log(mask.astype(x.dtype))

    return f, normal(BF16, 8, 8, scale=4), np.tri(8, dtype=bool)


@sound
def mask_of_minus_a_billion_in_f16():
    def f(x):
        return jax.nn.softmax(jnp.where(jnp.tri(8, dtype=bool), x, -1e9))

    return f, normal(F16, 8, 8, scale=10)


@sound
def random_numbers():
    def f(key, x):
        first, second = jax.random.split(key)
        dropped = jnp.where(jax.random.bernoulli(first, 0.9, x.shape), x / 0.9, 0)
        return dropped, jax.random.normal(second, (4096,), BF16)

    return f, jax.random.key(0), normal(BF16, 64, 64)


@sound
def floats_that_are_integers():
    def f(x, table):
        rows = jnp.floor(x / 4).astype(np.int32)
        return table[rows] * (x % 2 == 0), jnp.sort(x), jnp.argmax(x), jnp.signbit(x)

    return f, np.arange(64).astype(BF16), normal(BF16, 16)


@sound
def gradient_that_is_zero():
    def loss(w, bias, x):
        return (jax.nn.softmax(x @ w + bias) * x).sum()

    return jax.grad(loss, (0, 1)), normal(F16, 8, 8, scale=0.3), F16(0.5), normal(F16, 16, 8, seed=1)


@sound
def newton_until_it_settles():
    def f(a):
        return lax.while_loop(lambda x: jnp.abs(x * x - a).max() > 0.1, lambda x: (x + a / x) / 2, a)

    return f, np.array([2, 3, 5], BF16)


@sound
def recurrent_network_with_remat():
    def loss(w, xs):
        step = jax.checkpoint(lambda h, x: (jnp.tanh(h @ w + x), None))
        return lax.scan(step, xs[0], xs)[0].astype(F32).sum()

    return jax.grad(loss), normal(BF16, 16, 16, scale=0.1), normal(BF16, 20, 4, 16, seed=1)


@sound
def linear_algebra_and_complex_numbers():
    def f(a):
        matrix = a @ a.T + 8 * jnp.eye(8)
        return jnp.linalg.solve(matrix, a), jnp.linalg.eigvalsh(matrix), jnp.fft.rfft(a) * 1j

    return f, normal(F32, 8, 8)
