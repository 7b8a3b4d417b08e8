"""A Llama-style model's settings and weights, from a folder in Hugging Face's format."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from safetensors import safe_open

ACTIVATIONS = {"f32": np.float32, "bf16": bfloat16, "int8": np.float32}  # by the type of the matrices

_LAYER = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_REQUIRED = {"model_type": "llama", "hidden_act": "silu", "tie_word_embeddings": True}
_UNSUPPORTED = ("attention_bias", "mlp_bias", "rope_interleaved", "rope_scaling")


class Config(NamedTuple):
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float

    @staticmethod
    def load(folder):
        settings = json.loads(Path(folder, "config.json").read_text())
        wrong = [name for name, value in _REQUIRED.items() if settings.get(name) != value]
        wrong += [name for name in _UNSUPPORTED if settings.get(name)]
        wrong += [name for name in Config._fields if name not in settings]
        if wrong:
            raise ValueError(f"{folder} holds no model like SmolLM2: see {', '.join(wrong)} in its config.json")
        return Config._make(settings[name] for name in Config._fields)

    @property
    def head_size(self):
        return self.hidden_size // self.num_attention_heads

    @property
    def frequencies(self):
        """Of the rotations that tell a head where its token is."""
        return np.float32(self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size))

    def empty_cache(self, length, dtype):
        """The keys and the values of every layer."""
        dims = self.num_hidden_layers, self.num_key_value_heads, length, self.head_size
        return tuple(np.zeros(dims, ACTIVATIONS[dtype]) for _ in range(2))


def narrowed(array, dtype):
    """A weight as a tuple: only itself, or else int8 numbers and a scale for each of their rows."""
    if dtype != "int8" or array.ndim == 1:
        return (array.astype(ACTIVATIONS[dtype], copy=False),)
    array = array.astype(np.float32)
    largest = np.maximum(array.max(1), -array.min(1))
    scales = np.where(largest > 0, largest / 127, 1)
    array /= scales[:, None]
    return np.rint(array, out=array).astype(np.int8), scales


def read_weights(folder, dtype, place):
    """Those of the layers are stacked. `place` makes a library's array of each, before the next is read."""
    layers = range(Config.load(folder).num_hidden_layers)
    # A mapped file would stay in memory beside the arrays that are read from it.
    with safe_open(Path(folder, "model.safetensors"), "numpy", backend="pread") as file:

        def read(name):
            return narrowed(file.get_tensor(f"model.{name}.weight"), dtype)

        def stacked(name):
            return map(np.stack, zip(*(read(f"layers.{at}.{name}") for at in layers)))

        weights = {name: tuple(map(place, read(name))) for name in ("embed_tokens", "norm")}
        return weights | {"layers": {name: tuple(map(place, stacked(stored))) for name, stored in _LAYER.items()}}
