"""Programs from JAX's own libraries. Each entry is a function and its arguments."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax, nn, random
from jax.example_libraries import optimizers, stax
from jax.experimental import ode, sparse
from jaxlib import _hlo

PROGRAMS = {}


def optimized_dump(compiled):
    """XLA's final text, and the constants that JAX 0.12 passes it ahead of the arguments."""
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    return compiled.runtime_executable().hlo_modules()[0].to_string(options), compiled._params.const_args


def normal(*dims):
    return np.random.default_rng(dims).standard_normal(dims).astype(np.float32)


def positive_definite(size):
    root = normal(size, size)
    return root @ root.T + size * np.eye(size, dtype=np.float32)


def program(*arguments):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments
        return function

    return register


KEY = np.array([0, 42], np.uint32)
LABELS = np.array([2, 0, 1, 2], np.int32)


@program({"w": normal(5, 3), "b": normal(3)}, normal(4, 5), LABELS)
def cross_entropy_gradient(params, x, labels):
    def loss(params):
        return -(nn.log_softmax(nn.gelu(x @ params["w"] + params["b"])) * nn.one_hot(labels, 3)).mean()

    return jax.value_and_grad(loss)(params)


@program(normal(2, 6, 6, 2), normal(3, 3, 2, 4))
def convolution_and_pooling_gradient(x, w):
    _, pool = stax.MaxPool((2, 2), strides=(2, 2))

    def loss(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return (pool((), y) ** 2).sum()

    return jax.grad(loss, (0, 1))(x, w)


@program(normal(7, 3), normal(3, 3))
def recurrent_gradient(xs, w):
    return jax.grad(lambda w: lax.scan(lambda h, x: (jnp.tanh(w @ h + x), h), xs[0], xs)[1].sum())(w)


@program(np.array([1, 6, 7, 27], np.int32))
def vmapped_while_and_cond(starts):
    def step(state):
        return lax.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[1] + 1

    return jax.vmap(lambda n: lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1])(starts)


@program(normal(3))
def hessian(x):
    return jax.hessian(lambda x: jnp.sum(jnp.sin(x[1:]) * x[:-1] ** 3))(x)


@program(KEY)
def random_bits(key):
    return random.bits(key, (5,)), random.uniform(random.fold_in(key, 3), (5,))


@program(KEY)
def random_permutation(key):
    return random.permutation(key, 9)


@program(KEY)
def random_normal(key):
    return random.normal(key, (3, 4))


@program(normal(2, 4, 2, 8), normal(2, 4, 2, 8) + 1)
def causal_attention(q, k):
    return nn.dot_product_attention(q, k, k, is_causal=True)


@program(normal(5, 6))
def image_resize(x):
    return jax.image.resize(x, (8, 3), "cubic"), jax.image.resize(x, (3, 9), "nearest")


@program(np.abs(normal(6)) + 0.1)
def special_functions(x):
    return jsp.special.gammaln(x), jsp.special.erf(x), jsp.special.logsumexp(x), jsp.stats.norm.cdf(x)


@program(normal(5, 5), normal(2, 7))
def map_coordinates(image, where):
    return jsp.ndimage.map_coordinates(image, list(2 + where), order=1, mode="nearest")


@program(positive_definite(4), normal(4))
def conjugate_gradients(a, b):
    return jsp.sparse.linalg.cg(lambda x: a @ x, b, maxiter=4)[0]


@program(np.triu(normal(4, 4)), normal(4, 2))
def sparse_product(a, b):
    return sparse.BCOO.fromdense(a, nse=10) @ b


@program(positive_definite(4), normal(4, 2))
def solve_and_determinant(a, b):
    return jnp.linalg.solve(a, b), jnp.linalg.slogdet(a)[1]


@program(positive_definite(4), normal(4))
def cholesky_solve(a, b):
    return jsp.linalg.cho_solve(jsp.linalg.cho_factor(a), b)


@program(normal(5, 3))
def decompositions(a):
    q, r = jnp.linalg.qr(a)
    return q @ r, jnp.linalg.svd(a, compute_uv=False), jnp.linalg.eigvalsh(a.T @ a)


@program(normal(4, 8))
def fourier_filter(x):
    return jnp.fft.irfft2(jnp.fft.rfft2(x) * 0.5j), jnp.fft.fft(x, axis=0)


@program(normal(4))
def adam_steps(x):
    start, update, read = optimizers.adam(0.1)
    return read(lax.fori_loop(0, 5, lambda i, state: update(i, 2 * read(state), state), start(x)))


@program(normal(2))
def pendulum(start):
    return ode.odeint(lambda y, t: jnp.array([y[1], -jnp.sin(y[0])]), start, jnp.arange(3.0), rtol=1e-6, atol=1e-6)


@program(normal(3, 9))
def order_statistics(x):
    return jnp.argsort(x), jnp.argmax(x, 1), lax.top_k(x, 2), jnp.cumsum(x, 1), jnp.median(x, 1)


@program(normal(4, 3), LABELS)
def segments_and_search(x, labels):
    return jax.ops.segment_sum(x, labels, 3), jnp.searchsorted(jnp.arange(5.0) - 2, x), jnp.bincount(labels, length=3)
