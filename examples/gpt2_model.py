"""GPT-2, written once over `(xp, lax)`: `minormajor.numpy` and `minormajor.lax`, or JAX's."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16, finfo, float8_e4m3fn
from safetensors import safe_open

# The type of the weight matrices, and that of all other weights, the activations and the cache.
DTYPES = {"f32": (np.float32, np.float32), "bf16": (bfloat16, bfloat16), "f8": (float8_e4m3fn, np.float32)}
_PREFIX = "transformer."  # which some checkpoints put before every name
_NOT_NEEDED = (".attn.bias", ".attn.masked_bias", "lm_head.weight")  # masks, and the embedding once more


class Config(NamedTuple):
    n_layer: int
    n_head: int
    n_embd: int
    n_positions: int
    layer_norm_epsilon: float

    @classmethod
    def load(cls, folder):
        settings = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
        if (settings.get("model_type"), settings.get("activation_function")) != ("gpt2", "gelu_new"):
            raise ValueError(f"{folder} holds no GPT-2: its config.json names another model type or activation")
        return cls(*(settings[field] for field in cls._fields))

    def empty_cache(self, length, dtype):
        """The keys and the values of each layer, as [head, position, feature]."""
        dims, element = (self.n_head, length, self.n_embd // self.n_head), DTYPES[dtype][1]
        return [(np.zeros(dims, element), np.zeros(dims, element)) for _ in range(self.n_layer)]


def narrowed(xp, weights, dtype):
    """Yields each pair of a name and an f32 array in its own type, and may overwrite the array to do so.

    An f8 matrix is scaled to fill f8's range, and its scale becomes one more weight.
    """
    matrix_type, other_type = DTYPES[dtype]
    for name, array in weights:
        if array.ndim == 2 and dtype == "f8":
            largest = xp.maximum(array.max(), -array.min())
            scale = xp.where(largest > 0, largest, 1) / float(finfo(matrix_type).max)
            array /= scale
            yield name.replace(".weight", ".scale"), scale
        yield name, xp.astype(array, matrix_type if array.ndim == 2 else other_type, copy=False)


def _open(folder):
    """A mapped file would stay in memory beside the arrays that are read from it, so this one is not mapped."""
    return safe_open(Path(folder, "model.safetensors"), "numpy", backend="pread")


def weight_sizes(folder):
    """Each weight's sizes, by its name."""
    with _open(folder) as file:
        keys = [key for key in file.offset_keys() if not key.endswith(_NOT_NEEDED)]
        return {key.removeprefix(_PREFIX): file.get_slice(key).get_shape() for key in keys}


def read_weights(folder):
    """Yields the names and the f32 arrays. The largest comes first, while the others do not yet take up memory."""
    sizes = weight_sizes(folder)
    with _open(folder) as file:
        keys = {key.removeprefix(_PREFIX): key for key in file.offset_keys()}
        for name in sorted(sizes, key=lambda name: -math.prod(sizes[name])):
            yield name, file.get_tensor(keys[name]).astype(np.float32, copy=False)


class GPT2(NamedTuple):
    """Weights go through `xp` first, so they may be traced arguments or NumPy arrays that are closed over."""

    xp: Any
    lax: Any
    config: Config

    def next_token(self, weights, cache, tokens, start):
        """The likeliest token after `tokens`, which stand from position `start` on, and the cache with them in it."""
        x, cache = self.hidden(weights, cache, tokens, start)
        return self.xp.argmax(self.logits(weights, x[-1:]), axis=-1).astype(np.int32), cache

    def hidden(self, weights, cache, tokens, start):
        positions = start + self.xp.arange(len(tokens), dtype=np.int32)
        x = self.embed(weights, "wte", tokens) + self.embed(weights, "wpe", positions)
        updated = []
        for layer, past in enumerate(cache):
            name = f"h.{layer}"
            qkv = self.linear(weights, f"{name}.attn.c_attn", self.normalize(weights, f"{name}.ln_1", x))
            attended, present = self.attend(qkv, past, positions)
            x = x + self.linear(weights, f"{name}.attn.c_proj", attended)
            wide = self.linear(weights, f"{name}.mlp.c_fc", self.normalize(weights, f"{name}.ln_2", x))
            x = x + self.linear(weights, f"{name}.mlp.c_proj", self.gelu(wide))
            updated.append(present)
        return self.normalize(weights, "ln_f", x), updated

    def logits(self, weights, x):
        table = self.xp.astype(weights["wte.weight"], x.dtype)
        return self.xp.dot(x, table.T, preferred_element_type=np.float32) * weights.get("wte.scale", 1)

    def embed(self, weights, name, rows):
        picked = self.xp.asarray(weights[f"{name}.weight"])[rows]
        return picked.astype(weights["ln_f.bias"].dtype) * weights.get(f"{name}.scale", 1)

    def linear(self, weights, name, x):
        product = x @ self.xp.astype(weights[f"{name}.weight"], x.dtype)
        return product * weights.get(f"{name}.scale", 1) + weights[f"{name}.bias"]

    def normalize(self, weights, name, x):
        wide = x.astype(np.float32)
        centred = wide - wide.mean(axis=-1, keepdims=True)
        variance = (centred * centred).mean(axis=-1, keepdims=True)
        normal = centred * self.lax.rsqrt(variance + self.config.layer_norm_epsilon)
        return (normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(x.dtype)

    def gelu(self, x):
        return 0.5 * x * (1 + self.xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def attend(self, qkv, past, positions):
        xp, count = self.xp, len(qkv)
        q, *new = (x.reshape(count, self.config.n_head, -1).transpose(1, 0, 2) for x in xp.split(qkv, 3, axis=-1))
        keys, values = (self.lax.dynamic_update_slice_in_dim(old, x, positions[0], 1) for old, x in zip(past, new))
        scores = xp.einsum("hqd,hkd->hqk", q, keys, preferred_element_type=np.float32) / math.sqrt(q.shape[-1])
        scores = xp.where(xp.arange(keys.shape[1], dtype=np.int32) <= positions[:, None], scores, -math.inf)
        shares = xp.exp(scores - scores.max(axis=-1, keepdims=True))
        shares = (shares / shares.sum(axis=-1, keepdims=True)).astype(values.dtype)
        return xp.einsum("hqk,hkd->qhd", shares, values).reshape(count, -1), (keys, values)


def generate(next_token, weights, cache, prompt, count):
    """Yields `count` tokens. `next_token` is `GPT2.next_token` under a jit that is given the cache to overwrite."""
    tokens, start = np.array(prompt, np.int32), 0
    for _ in range(count):
        (tokens, cache), start = next_token(weights, cache, tokens, np.int32(start)), start + len(tokens)
        yield tokens.item()
