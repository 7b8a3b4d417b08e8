"""Each rule of the padder, with poisoned padding, against the function traced for the exact size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from varying import check_lengths, codes_of

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

ROWS = mm.Shape.parse("f32[<=12,3]")
PICKS = mm.Shape.parse("s32[<=12]")
KERNEL = np.linspace(-1, 1, 18, dtype=np.float32).reshape(3, 3, 2)
CHANNELS_LAST = "NWC", "WIO", "NWC"


def arguments(n):
    rng = np.random.default_rng(n)
    return rng.standard_normal((n, 3), np.float32).round(1), rng.integers(-n - 2, n + 2, n, np.int32)


def loop(x, i):
    x = lax.fori_loop(0, 3, lambda _, x: x - x.mean(0) * 0.5, x)
    return lax.cond(i.sum() > 0, lambda: x[::-1], lambda: x / x.max())


OURS = {
    "elementwise": lambda x, i: mnp.where(x > 0, mnp.tanh(x), i[:, None]),
    "sums": lambda x, i: (x.sum(0), x.prod(), x.mean(), x.var(0), i.min(), (x > 0).all(0), x.max(0, keepdims=True)),
    "argmax": lambda x, i: (x.argmax(0), (x - mnp.inf).argmax(), i.argmin()),
    "complex product": lambda x, i: (x + 1j).prod(0),
    "products": lambda x, i: (x.T @ x, x @ x.T, mnp.einsum("nd,md,m->n", x, x, x[:, 0])),
    "cumulative": lambda x, i: (x.cumsum(0), x.cumprod(1), i.cumsum()),
    "sorts": lambda x, i: (mnp.sort(x, 0), mnp.argsort(x, 0, descending=True), mnp.sort(i), mnp.sort(x + 1j, 0)),
    "slices": lambda x, i: (x[1:] - x[:-1], x[-1], x[::2], x[::-1], x[-1::-3], x[0]),
    "reshapes": lambda x, i: (x.T.reshape(-1), x.reshape(-1), (x @ x.T).reshape(-1), x.reshape(3, -1)),
    "joins": lambda x, i: (mnp.concatenate([x, x[:1], x]), mnp.stack([x, x], 1), mnp.pad(x, 2, constant_values=7)),
    "gathers": lambda x, i: (x[i], x.take(i, 0), x[i, i], x[i[0]], x[1:][:, i]),
    "scatters": lambda x, i: (x.at[i].add(x), x.at[i].set(x), mnp.zeros(4).at[i].add(1), x.at[i[0]].set(5)),
    "updates": lambda x, i: (x.at[1:].set(x[:-1]), x.at[-1].add(1), x.at[::2].multiply(3)),
    "control flow": loop,
    "special": lambda x, i: lax.lgamma(x * x + 1),
}
THEIRS = {
    "softmax": lambda x, i: jax.nn.softmax(jnp.tril(x @ x.T), 1) @ jax.nn.gelu(x, approximate=False),
    "rolls": lambda x, i: (jnp.roll(x, -1, 0), jnp.roll(x.T, 7, 1), jnp.concatenate([x[1:], x[:1], x[1:]])),
    "positions": lambda x, i: (jnp.arange(x.shape[0]) / x.shape[0], jnp.eye(x.shape[0]), jnp.roll(x, 2, 0)),
    "scan": lambda x, i: jax.lax.scan(lambda c, row: (c * 0.5 + row, c), x[0], x, reverse=True),
    "gradient": lambda x, i: jax.grad(lambda x: (jnp.sin(x[i] * x[::-1]).sum(0) ** 2).sum() + x[1:].sum())(x),
    "cumulative": lambda x, i: (jnp.cumsum(x, 0), jax.lax.cummax(x, 0, reverse=True)),
    "top k": lambda x, i: (*jax.lax.top_k(jnp.log(x.T), 2), *jax.lax.top_k(i, i.shape[0] - 1)),
    "convolution": lambda x, i: tuple(
        jax.lax.conv_general_dilated(x[None], KERNEL, (step,), "SAME", None, None, CHANNELS_LAST) for step in (1, 2)
    ),
    "pooling": lambda x, i: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (3, 1), (2, 1), "SAME"),
    "windows": lambda x, i: (
        jax.lax.dynamic_slice(x, (i[0], 0), (x.shape[0] - 1, 2)),
        jax.lax.dynamic_update_slice(x, x[1:], (i[0], 0)),
        x.at[1:].set(x[:-1]),
        x.at[1:].add(x[:-1]),
    ),
    "padding": lambda x, i: (jnp.pad(x, ((12 - x.shape[0], 1), (0, 0))), jax.lax.pad(x, 2.0, [(-1, 2, 1), (0, 0, 0)])),
    "any reducer": lambda x, i: jax.lax.reduce(i, 5, lambda a, b: b, (0,)),
    "random": lambda x, i: jax.random.uniform(jax.random.key(1), x.shape),
}
BACKENDS = ["numpy", pytest.param("native", marks=pytest.mark.slow)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", OURS)
def test_our_functions(name, backend):
    reference = mm.jit(OURS[name], backend="interpreter")
    exe = check_lengths(mm.trace(OURS[name], ROWS, PICKS), arguments, (5, 12, 2), backend, reference)
    assert len(codes_of(exe)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "native"])
@pytest.mark.parametrize("name", THEIRS)
def test_an_export_with_symbolic_shapes(name, backend):
    (n,) = jax.export.symbolic_shape("n", constraints=["n >= 3", "n <= 12"])
    specs = jax.ShapeDtypeStruct((n, 3), np.float32), jax.ShapeDtypeStruct((n,), np.int32)
    module = mm.from_stablehlo(jax.export.export(jax.jit(THEIRS[name]))(*specs))
    exe = check_lengths(module, arguments, (5, 12, 4), backend)
    assert len(codes_of(exe)) == 1
