"""The same model in plain PyTorch, with its own kernels for attention, normalization and int8 weights."""

import numpy as np
import torch
from ml_dtypes import bfloat16
from torch.nn import functional


def place(array):
    is_bf16 = array.dtype == bfloat16
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bf16 else torch.from_numpy(array)


def linear(x, weight):
    matrix, *scales = weight
    if not scales:
        return functional.linear(x, matrix)
    if len(x) > 1:  # the int8 kernel is meant for one row
        return functional.linear(x, matrix.float()) * scales[0]
    return torch._weight_int8pack_mm(x.bfloat16(), matrix, scales[0].bfloat16()).float()  # it is slow in f32


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@torch.inference_mode()
def next_token(config, weights, cache, tokens, start):
    """It takes either a whole prompt or one further token."""

    def normalize(x, weight):
        return functional.rms_norm(x, x.shape[-1:], weight[0], config.rms_norm_eps)

    table, *scales = weights["embed_tokens"]
    tokens = torch.from_numpy(tokens)
    x = table[tokens] * scales[0][tokens, None] if scales else table[tokens]
    stop = start + len(tokens)
    angles = torch.arange(start, stop)[:, None] * torch.from_numpy(config.frequencies)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    for at, (keys, values) in enumerate(zip(*cache)):
        w = {name: [part[at] for part in weight] for name, weight in weights["layers"].items()}
        y = normalize(x, w["attention_norm"])
        q, k, v = (
            linear(y, w[name]).view(len(x), -1, config.head_size).transpose(0, 1) for name in ("query", "key", "value")
        )
        keys[:, start:stop], values[:, start:stop] = rotate(k, cos, sin), v
        heads = functional.scaled_dot_product_attention(
            rotate(q, cos, sin)[None],
            keys[None, :, :stop],
            values[None, :, :stop],
            is_causal=not start,
            enable_gqa=True,
        )
        x = x + linear(heads[0].transpose(0, 1).reshape(len(x), -1), w["output"])
        y = normalize(x, w["mlp_norm"])
        x = x + linear(functional.silu(linear(y, w["gate"])) * linear(y, w["up"]), w["down"])
    return linear(normalize(x[-1:], weights["norm"]), weights["embed_tokens"]).argmax(), cache
