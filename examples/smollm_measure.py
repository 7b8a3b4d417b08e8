"""Times one library on one type. `smollm.py` runs this in a fresh process, which loads no other library."""

import functools
import importlib
import json
import resource
import statistics
import sys
import time

import numpy as np
from smollm_weights import Config, read_weights

_WARM_ROUNDS = 3


def model_under(side, config):
    """Its `next_token`, and what makes one of its arrays."""
    if side == "torch":
        model = importlib.import_module("smollm_torch")
        return functools.partial(model.next_token, config), model.place
    model, jax = map(importlib.import_module, ("smollm_jax", "jax"))
    jit = importlib.import_module("minormajor.jax" if side == "minormajor" else "jax").jit
    next_token = jit(functools.partial(model.next_token, config), donate_argnums=1)
    return next_token, lambda array: jax.block_until_ready(jax.numpy.array(array))


def generate(next_token, weights, cache, prompt, count):
    """Yields the likeliest token, `count` times."""
    tokens, start = prompt, 0
    for _ in range(count):
        token, cache = next_token(weights, cache, np.array(tokens, np.int32), start)
        tokens, start = [int(token)], start + len(tokens)
        yield tokens[0]


def measure(side, folder, dtype, prompt, count):
    """Generates once from cold, tracing and compiling on the way, and then again with what that left."""
    config = Config.load(folder)
    next_token, place = model_under(side, config)
    weights = read_weights(folder, dtype, place)

    def timed_tokens():
        cache = tuple(map(place, config.empty_cache(len(prompt) + count, dtype)))
        start = time.perf_counter()
        return zip(*[(x, time.perf_counter() - start) for x in generate(next_token, weights, cache, prompt, count)])

    tokens, cold = timed_tokens()
    warm = [times for _, times in (timed_tokens() for _ in range(_WARM_ROUNDS))]
    return {
        "tokens": tokens,
        "cold_seconds": cold[-1],
        "prompt_seconds": statistics.median(times[0] for times in warm),
        "token_seconds": statistics.median(np.diff(warm).ravel()),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


if __name__ == "__main__":
    json.dump(measure(*json.load(sys.stdin)), sys.stdout)
