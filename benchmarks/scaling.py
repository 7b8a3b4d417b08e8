"""What each stage of the compiler costs on a graph of 40,000 ops, beside one of 4,000.

    python benchmarks/scaling.py [--memory] [--graphs chain wide ...] [--stages trace fold ...] [--limit 14]

It exits 1 if any ratio is above the limit. Time is the process's CPU time; memory is the peak of Python's heap.
"""

import argparse
import gc
import sys
import time
import tracemalloc

import numpy as np

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.passes.pipeline import PASSES, Pipeline

X = np.ones((8, 16), np.float32)
NOISE = {"s": 0.02, "MB": 0.2}  # a large graph's cost below this says nothing about growth


def chain(ops):
    """One deep chain, with constants to fold and transposes to lay out."""

    def function(x):
        for step in range(ops // 8):
            x = mnp.abs(x * (mnp.float32(step) + 1) - x).T
        return x

    return function


def wide(ops):
    """Many short chains that read one value, and are all results."""
    return lambda x: [mnp.sum(mnp.abs(x * np.float32(step + 2) - x), axis=step % 2) for step in range(ops // 10)]


def loops(ops):
    """Many small loops, one after another."""

    def function(x):
        for step in range(ops // 20):
            x = lax.fori_loop(0, 3, lambda _, y, step=step: y * np.float32(step + 2) - y, x)
        return x

    return function


def state(ops):
    """One loop that carries many arrays."""

    def step(_, xs):
        return [x + y for x, y in zip(xs, xs[1:] + xs[:1])]

    return lambda x: lax.fori_loop(0, 3, step, [x] * (ops // 3))


GRAPHS = {graph.__name__: graph for graph in (chain, wide, loops, state)}
STAGES = ["trace", "print", "parse", *PASSES, "numpy", "native"]


def seconds(work):
    gc.collect()
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def megabytes(work):
    gc.collect()
    tracemalloc.start()
    result = work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6, result


def costs(function, stages, measure):
    """Each stage's cost. The passes run in order, and a back end's cost is all of `compile`."""
    found = {}

    def run(stage, work):
        if stage not in stages:
            return work()
        found[stage], result = measure(work)
        return result

    module = run("trace", lambda: mm.trace(function, X))
    if {"print", "parse"} & set(stages):
        text = run("print", lambda: str(module))
        run("parse", lambda: mm.parse(text))
    if PASSES.keys() & set(stages):
        pipeline = Pipeline(module._clone())
        for name in PASSES:
            run(name, lambda name=name: pipeline.run([name]))
    for backend in {"numpy", "native"} & set(stages):
        run(backend, lambda backend=backend: mm.compile(module, backend))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--ops", type=int, default=4000, help="the size of the smaller graph")
    parser.add_argument("--repeat", type=int, default=3, help="the least of so many times counts")
    parser.add_argument("--limit", type=float, default=14)
    options = parser.parse_args()
    measure, unit = (megabytes, "MB") if options.memory else (seconds, "s")

    def least_costs(function):
        runs = [costs(function, options.stages, measure) for _ in range(1 if options.memory else options.repeat)]
        return {stage: min(run[stage] for run in runs) for stage in options.stages}

    worst = 0.0
    print(f"{'graph':6} {'stage':15} {options.ops:>9,} {10 * options.ops:>9,}  ratio  ({unit})")
    for name in options.graphs:
        costs(GRAPHS[name](100), options.stages, measure)  # this only loads what the stages need
        small, large = (least_costs(GRAPHS[name](size)) for size in (options.ops, 10 * options.ops))
        for stage in options.stages:
            ratio = large[stage] / max(small[stage], NOISE[unit] / 10)
            worst = max(worst, ratio)
            print(f"{name:6} {stage:15} {small[stage]:9.3f} {large[stage]:9.3f} {ratio:6.1f}", flush=True)
    return int(worst > options.limit)


if __name__ == "__main__":
    sys.exit(main())
