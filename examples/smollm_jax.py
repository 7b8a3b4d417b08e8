"""SmolLM2 in plain JAX, with a `scan` over its layers. Nothing here knows of minormajor."""

import jax
import jax.numpy as jnp
from jax import lax


def linear(x, weight):
    matrix, *scales = weight
    y = x @ matrix.astype(x.dtype).T
    return y * scales[0] if scales else y


def embed(tokens, weight):
    table, *scales = weight
    return table[tokens] * scales[0][tokens, None] if scales else table[tokens]


def normalize(config, x, weight):
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.rms_norm_eps)
    return wide.astype(x.dtype) * weight[0]


def rotate(x, cos, sin):
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def attend(config, queries, keys, values, positions):
    """Several heads of queries share each head of keys and values."""
    queries = queries.reshape(len(keys), -1, *queries.shape[1:])
    scores = jnp.einsum("hgqd,hkd->hgqk", queries, keys, preferred_element_type=jnp.float32) * config.head_size**-0.5
    is_visible = jnp.arange(keys.shape[1]) <= positions[:, None]
    shares = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf)).astype(values.dtype)
    return jnp.einsum("hgqk,hkd->qhgd", shares, values).reshape(len(positions), -1)


def next_logits(config, weights, cache, tokens, start):
    """The scores of what follows these tokens, of which the first is at position `start`, and the new cache."""
    x = embed(tokens, weights["embed_tokens"])
    positions = start + jnp.arange(len(tokens))
    angles = positions[:, None] * config.frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)

    def layer(state, given):
        (x, keys, values), (at, w) = state, given
        y = normalize(config, x, w["attention_norm"])
        q, k, v = (
            linear(y, w[name]).reshape(len(x), -1, config.head_size).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        keys = lax.dynamic_update_slice(keys, rotate(k, cos, sin)[None], (at, 0, start, 0))
        values = lax.dynamic_update_slice(values, v[None], (at, 0, start, 0))
        x += linear(attend(config, rotate(q, cos, sin), keys[at], values[at], positions), w["output"])
        y = normalize(config, x, w["mlp_norm"])
        x += linear(jax.nn.silu(linear(y, w["gate"])) * linear(y, w["up"]), w["down"])
        return (x, keys, values), None

    (x, *cache), _ = lax.scan(layer, (x, *cache), (jnp.arange(config.num_hidden_layers), weights["layers"]))
    return linear(normalize(config, x[-1], weights["norm"]), weights["embed_tokens"]), tuple(cache)


def next_token(config, weights, cache, tokens, start):
    logits, cache = next_logits(config, weights, cache, tokens, start)
    return logits.argmax(), cache
