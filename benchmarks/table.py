"""The manual's table: each workload's first call, steady time and peak memory, in a process of its own. Linux only.

    python benchmarks/table.py [PYTHON_WITH_ANOTHER_JAX ...]

Each process first warms its library on another function. Peak memory is how far the resident set then grows.
Each figure is the median of three processes, and the columns take turns.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from workloads import WORKLOADS


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(side, name):
    if side == "jax":
        import jax

        def jit(fn):
            compiled = jax.jit(fn)
            return lambda *arguments: jax.block_until_ready(compiled(*arguments))

        title, (fn, arguments) = f"`jax.jit` {jax.__version__}", WORKLOADS[name](jax.numpy, jax.lax)
        arguments = jax.block_until_ready(jax.device_put(arguments))
    else:
        import minormajor as mm

        def jit(fn):
            return mm.jit(fn, side)

        title, (fn, arguments) = f"`{side}`", WORKLOADS[name](mm.numpy, mm.lax)
    jit(lambda x: (x @ x.T + 1).sum())(np.ones((64, 64), np.float32))
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, call, times = megabytes("VmRSS"), jit(fn), []
    while len(times) < 6 or sum(times[1:]) < 0.3:
        start = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - start)
    peak = megabytes("VmHWM") - before
    return title, (times[0] * 1e3, statistics.median(times[1:]) * 1e3, peak)


def in_own_process(python, side, name):
    return json.loads(subprocess.check_output([python, __file__, "--one", side, name]))


def column(runs):
    titles, figures = zip(*runs)
    first, steady, peak = np.median(figures, axis=0)
    return titles[0], f"{first:.0f} / {steady:.3g} / {peak:.0f}"


def main(others):
    sides = [(sys.executable, side) for side in ("numpy", "native", "jax")] + [(python, "jax") for python in others]
    for number, name in enumerate(WORKLOADS):
        rounds = [[in_own_process(python, side, name) for python, side in sides] for _ in range(3)]
        titles, cells = zip(*map(column, zip(*rounds)))
        if not number:
            print("| Workload |", " | ".join(titles), "|\n|---|" + "---:|" * len(sides))
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(sys.argv[1:])
