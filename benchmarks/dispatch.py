"""What it costs to call a small jit function, beside jax.jit with its arguments already on the device.

python benchmarks/dispatch.py [BACKEND]
"""

import sys
import timeit

import jax
import numpy as np

import minormajor as mm

CALLS_TIMED = 2000
X = np.ones(8, np.float32)
CALLS = {
    "one array": (lambda x: x + 1, [X]),
    "five arrays, two results": (lambda a, b, c, d, e: (a * b + c, d - e), [X] * 5),
    "an array and a Python float": (lambda x, scale: x * scale, [X, 0.5]),
    "a dict of three arrays": (lambda p: {"y": p["w"] * p["x"] + p["b"]}, [{"w": X, "x": X, "b": X}]),
    "a pytree of 100 arrays": (lambda layers: sum(p["w"] * p["b"] for p in layers), [[{"w": X, "b": X}] * 50]),
}


def microseconds(function, arguments):
    function(*arguments)
    return min(timeit.repeat(lambda: function(*arguments), number=CALLS_TIMED, repeat=5)) / CALLS_TIMED * 1e6


def main(backend="native"):
    print(f"{'µs a call':30}{backend:>8}{'jax':>8}{'ratio':>7}")
    ratios = []
    for name, (fn, arguments) in CALLS.items():
        on_device = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, arguments)
        ours, theirs = microseconds(mm.jit(fn, backend), arguments), microseconds(jax.jit(fn), on_device)
        ratios.append(ours / theirs)
        print(f"{name:30}{ours:8.2f}{theirs:8.2f}{ours / theirs:7.2f}")
    return max(ratios) >= 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
