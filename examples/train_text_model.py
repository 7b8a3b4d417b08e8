"""Trains a small language model, with Flax and Optax, to predict the next byte of Python's reference manual.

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

EMBEDDING, WIDTH, LAYERS = 16, 64, 2
BATCH, CONTEXT, SYMBOLS = 32, 8, 128
REPORTS = 5


class TextModel(nn.Module):
    @nn.compact
    def __call__(self, tokens, training=False):
        x = nn.Dense(WIDTH)(nn.Embed(SYMBOLS, EMBEDDING)(tokens).reshape(len(tokens), -1))
        for _ in range(LAYERS):
            hidden = nn.gelu(nn.Dense(WIDTH)(nn.LayerNorm()(x)))
            x += nn.Dropout(0.1, deterministic=not training)(hidden)
        return nn.Dense(SYMBOLS)(nn.LayerNorm()(x))


def loss(params, text, starts, key=None):
    windows = text[starts[:, None] + jnp.arange(CONTEXT + 1)]
    logits = TextModel().apply(params, windows[:, :-1], key is not None, rngs=key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()


@jit(static_argnames="steps")
def initial_state(key, steps):
    params = TextModel().init(key, jnp.zeros((1, CONTEXT), int))
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps)
    return TrainState.create(apply_fn=None, params=params, tx=optax.adamw(schedule))


@jit(static_argnames="steps", donate_argnames="state")
def train(state, text, key, steps):
    def step(state, _):
        batch_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
        starts = jax.random.randint(batch_key, [BATCH], 0, len(text) - CONTEXT)
        return state.apply_gradients(grads=jax.grad(loss)(state.params, text, starts, dropout_key)), None

    return jax.lax.scan(step, state, length=steps)[0]


def main(steps=40_000):
    text = np.frombuffer("".join(topics.values()).encode("ascii", "replace"), np.uint8).astype(np.int32)
    training, held_out = np.split(text, [len(text) * 9 // 10])
    sample = np.arange(0, len(held_out) - CONTEXT, 10)

    key = jax.random.key(0)
    state = initial_state(key, steps)
    evaluate = jit(loss)
    for _ in range(REPORTS):
        state = train(state, training, key, steps // REPORTS)
        print(f"step {state.step}: held-out loss {evaluate(state.params, held_out, sample):.4f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
