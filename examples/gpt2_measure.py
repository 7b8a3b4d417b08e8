"""Times one library on one type. `gpt2.py` runs this in a fresh process, which never loads the other library."""

import importlib
import json
import resource
import sys
import time

import numpy as np
from gpt2_model import GPT2, Config, generate, narrowed, read_weights


def measure(library, by_columns, folder, dtype, prompt, count):
    """Generates twice: once from cold, tracing and compiling on the way, and once more with what that left.

    The weights that `by_columns` names are stored column-major.
    """
    package, config = importlib.import_module(library), Config.load(folder)

    def place(arrays):
        return package.block_until_ready(package.device_put(arrays)) if library == "jax" else arrays

    weights, options = {}, {}
    for name, array in narrowed(np, read_weights(folder), dtype):
        weights[name] = place(np.asfortranarray(array) if name in by_columns else array)
    if by_columns:  # a dict's leaves are in the order of its keys, and then come the cache, the tokens and the start
        layouts = [(0, 1) if name in by_columns else None for name in sorted(weights)]
        options["in_layouts"] = layouts + [None] * (2 * config.n_layer + 2)
    next_token = package.jit(GPT2(package.numpy, package.lax, config).next_token, donate_argnums=1, **options)

    def timed_tokens():
        cache = place(config.empty_cache(len(prompt) + count, dtype))
        start = time.perf_counter()
        return [(token, time.perf_counter() - start) for token in generate(next_token, weights, cache, prompt, count)]

    (tokens, cold), (_, warm) = zip(*timed_tokens()), zip(*timed_tokens())
    return {
        "tokens": tokens,
        "first_seconds": cold[0],
        "all_seconds": cold[-1],
        "tokens_per_second": (count - 1) / (warm[-1] - warm[0]),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


if __name__ == "__main__":
    json.dump(measure(*json.load(sys.stdin)), sys.stdout)
