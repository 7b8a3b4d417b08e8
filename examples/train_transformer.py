"""Trains a small transformer, with Flax and Optax, to predict the next byte of Python's reference manual.

It is an ordinary JAX script but for the import of `jit`. `benchmarks/end_to_end.py` times it beside `jax.jit`.
"""

import sys
from pydoc_data.topics import topics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from minormajor.jax import jit  # in place of: from jax import jit

WIDTH, HEADS, LAYERS = 64, 4, 2
BATCH, CONTEXT, SYMBOLS = 16, 64, 128
REPORTS = 5


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        causal = jnp.tril(jnp.ones((CONTEXT, CONTEXT), bool))
        x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x), mask=causal)
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.1, deterministic=not training)(nn.Dense(WIDTH)(hidden))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens, training=False):
        x = nn.Embed(SYMBOLS, WIDTH)(tokens) + nn.Embed(CONTEXT, WIDTH)(jnp.arange(CONTEXT))
        for _ in range(LAYERS):
            x = Block()(x, training)
        return nn.Dense(SYMBOLS)(nn.LayerNorm()(x))


def loss(params, windows, key=None):
    logits = Transformer().apply(params, windows[:, :-1], key is not None, rngs=key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@jit(static_argnames="steps")
def initial_state(key, steps):
    params = Transformer().init(key, jnp.zeros((1, CONTEXT), int))
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps)
    return TrainState.create(apply_fn=None, params=params, tx=optax.adamw(schedule))


@jit(donate_argnames="state")
def train_step(state, windows, key):
    grads = jax.grad(loss)(state.params, windows, jax.random.fold_in(key, state.step))
    return state.apply_gradients(grads=grads)


def main(steps=400):
    text = np.frombuffer("".join(topics.values()).encode("ascii", "replace"), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    training, held_out = np.split(windows, [len(windows) * 9 // 10])
    rng = np.random.default_rng(0)
    sample = held_out[rng.integers(len(held_out), size=4 * BATCH)]

    key = jax.random.key(0)
    state = initial_state(key, steps)
    evaluate = jit(loss)
    for step in range(1, steps + 1):
        state = train_step(state, training[rng.integers(len(training), size=BATCH)], key)
        if step % (steps // REPORTS) == 0:
            print(f"step {step}: held-out loss {evaluate(state.params, sample):.4f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
