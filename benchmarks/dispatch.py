"""What it costs to call a small jit function, beside jax.jit with its arguments already on the device.

python benchmarks/dispatch.py [BACKEND]

The BACKEND `stand-in` is minormajor.jax.jit, which gets the very arguments that jax.jit does.
"""

import functools
import os
import sys
import timeit

import jax
import numpy as np

import minormajor as mm

CALLS_TIMED = 200
ROUNDS = 30
STAND_IN_ALLOWANCE = 1.25  # it goes through the dispatch of jax.jit
X = np.ones(8, np.float32)
CALLS = {
    "one array": (lambda x: x + 1, [X]),
    "five arrays, two results": (lambda a, b, c, d, e: (a * b + c, d - e), [X] * 5),
    "an array and a Python float": (lambda x, scale: x * scale, [X, 0.5]),
    "a dict of three arrays": (lambda p: {"y": p["w"] * p["x"] + p["b"]}, [{"w": X, "x": X, "b": X}]),
    "a pytree of 100 arrays": (lambda layers: sum(p["w"] * p["b"] for p in layers), [[{"w": X, "b": X}] * 50]),
}


def microseconds(*calls):
    """Of each (function, arguments). They take turns, so that a busy moment falls on all of them."""
    timers = [timeit.Timer(functools.partial(function, *arguments)) for function, arguments in calls]
    return np.min([[timer.timeit(CALLS_TIMED) for timer in timers] for _ in range(ROUNDS)], axis=0) / CALLS_TIMED * 1e6


def main(backend="native"):
    print(f"{'µs a call':30}{backend:>8}{'jax':>8}{'ratio':>7}")
    ratios = []
    for name, (fn, arguments) in CALLS.items():
        on_device = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, arguments)
        our_call = (mm.jax.jit(fn), on_device) if backend == "stand-in" else (mm.jit(fn, backend), arguments)
        ours, theirs = microseconds(our_call, (jax.jit(fn), on_device))
        ratios.append(ours / theirs)
        print(f"{name:30}{ours:8.2f}{theirs:8.2f}{ours / theirs:7.2f}")
    return int(max(ratios) >= (STAND_IN_ALLOWANCE if backend == "stand-in" else 1))


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(main(*sys.argv[1:]))
