"""Time minormajor beside jax.jit on workloads.py, in one process, taking turns.

    python benchmarks/speed.py numpy                   # or native, auto
    python benchmarks/speed.py native -k softmax

"first" is tracing, compiling and one call, once both libraries are loaded and warm on another function.
"steady" is the median call after that. Ratios are minormajor / jax.jit: below 1 is faster.
JAX gets its arguments already on the device. A result that disagrees with JAX's fails the run.
"""

import argparse
import os
import statistics
import sys
import time

import jax
import numpy as np
from workloads import WORKLOADS

import minormajor as mm


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def steady(calls, seconds):
    times = [[] for _ in calls]
    for _ in range(3):
        for call, samples in zip(calls, times):
            time.sleep(0.1)  # lets the other side's spinning threads go to sleep
            end = time.perf_counter() + seconds / 3
            while True:
                samples.append(timed(call)[0])
                if time.perf_counter() > end:
                    break
    return [statistics.median(samples) for samples in times]


def agree(ours, theirs, arguments):
    narrow = any(x.dtype.name == "bfloat16" for x in arguments)
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
        if got.shape != want.shape or not abs(got - want).max() <= (5e-2 if narrow else 2e-3) * abs(want).max():
            return False
    return True


def measure(build, backend, seconds):
    fn, arguments = build(mm.numpy, mm.lax)
    on_device = jax.block_until_ready(jax.device_put(arguments))
    ours, theirs = mm.jit(fn, backend=backend), jax.jit(build(jax.numpy, jax.lax)[0])
    calls = (lambda: ours(*arguments)), (lambda: jax.block_until_ready(theirs(*on_device)))
    (our_first, got), (their_first, want) = timed(calls[0]), timed(calls[1])
    times = steady(calls, seconds)
    return our_first, their_first, *times, agree(got, want, arguments) and agree(calls[0](), want, arguments)


def main(workloads=WORKLOADS):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend")
    parser.add_argument("-k", default="", help="only workloads whose name holds this")
    parser.add_argument("--seconds", type=float, default=0.6, help="timing per workload and side")
    for limit in ("first", "steady", "worst"):
        parser.add_argument(f"--{limit}", type=float, default=np.inf, help="fail above this ratio")
    args = parser.parse_args()

    warm = np.ones((64, 64), np.float32)
    mm.jit(lambda x: (x @ x.T + 1).sum(), backend=args.backend)(warm)
    jax.jit(lambda x: (x @ x.T + 1).sum())(warm).block_until_ready()

    print(f"{'ms':18}{'first':>9}{'jax':>9}{'ratio':>7}{'steady':>11}{'jax':>9}{'ratio':>7}")
    firsts, steadies, wrong = [], {}, []
    for name in (name for name in workloads if args.k in name):
        a, b, c, d, right = measure(workloads[name], args.backend, args.seconds)
        firsts.append(a / b)
        steadies[name] = c / d
        wrong += [] if right else [name]
        print(f"{name:18}{a * 1e3:9.1f}{b * 1e3:9.1f}{a / b:7.2f}{c * 1e3:11.3f}{d * 1e3:9.3f}{c / d:7.2f}", flush=True)
    first, typical = statistics.geometric_mean(firsts), statistics.geometric_mean(steadies.values())
    worst = max(steadies, key=steadies.get)
    print(f"median steady ratio {statistics.median(steadies.values()):.2f}")
    print(
        f"geometric means: first {first:.2f}, steady {typical:.2f}; worst {worst} {steadies[worst]:.2f}; wrong: {wrong}"
    )
    return bool(wrong) or first > args.first or typical > args.steady or steadies[worst] > args.worst


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(main())
