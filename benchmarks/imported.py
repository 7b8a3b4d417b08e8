"""Time each workload written with jax.numpy and brought in by from_jax, beside its twin traced by minormajor.

    python benchmarks/imported.py numpy --steady 1.2

Ratios are imported / traced, for the median call. A result that disagrees with JAX's fails the run.
"""

import argparse
import os
import statistics
import sys

import jax
from speed import agree, steady
from workloads import WORKLOADS

import minormajor as mm


def measure(build, backend, seconds):
    (ours, arguments), (theirs, _) = build(mm.numpy, mm.lax), build(jax.numpy, jax.lax)
    imported = mm.compile(mm.from_jax(theirs, *arguments), backend=backend)
    traced = mm.compile(mm.trace(ours, *arguments), backend=backend)
    right = agree(imported(*arguments), jax.jit(theirs)(*arguments), arguments)
    traced(*arguments)
    return *steady([lambda: imported(*arguments), lambda: traced(*arguments)], seconds), right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend")
    parser.add_argument("-k", default="", help="only workloads whose name holds this")
    parser.add_argument("--seconds", type=float, default=0.3, help="timing per workload and side")
    parser.add_argument("--steady", type=float, default=float("inf"), help="fail above this geometric mean")
    args = parser.parse_args()

    print(f"{'ms':18}{'imported':>10}{'traced':>10}{'ratio':>7}")
    ratios, wrong = {}, []
    for name in (name for name in WORKLOADS if args.k in name):
        imported, traced, right = measure(WORKLOADS[name], args.backend, args.seconds)
        ratios[name] = imported / traced
        wrong += [] if right else [name]
        print(f"{name:18}{imported * 1e3:10.3f}{traced * 1e3:10.3f}{ratios[name]:7.2f}", flush=True)
    typical, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.get)
    print(f"geometric mean {typical:.2f}; worst {worst} {ratios[worst]:.2f}; wrong: {wrong}")
    return bool(wrong) or typical > args.steady


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(main())
