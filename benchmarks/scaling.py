"""What each stage of the compiler costs on a graph of 40,000 ops, beside one of 4,000.

    python benchmarks/scaling.py [--memory] [--graphs chain wide ...] [--stages trace fold ...] [--limit 14]

It exits 1 if any ratio is above the limit. Time is the process's CPU time; memory is the peak of Python's heap.
A round times ten small graphs around one large one, so that a machine's fast and slow spells reach both alike.
"""

import argparse
import gc
import os
import statistics
import sys
import time
import tracemalloc

import numpy as np

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir.module import program_of
from minormajor.passes.pipeline import PASSES, Pipeline

X = np.ones((8, 16), np.float32)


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
        pipeline = Pipeline(program_of(module).clone())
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
    parser.add_argument("--repeat", type=int, default=3, help="rounds, of which the median counts")
    parser.add_argument("--limit", type=float, default=14)
    options = parser.parse_args()
    measure, unit = (megabytes, "MB") if options.memory else (seconds, "s")

    def one_round(graph):
        """Each stage's cost on the small graph and on the large one."""
        sizes = [1, 10] if options.memory else [1] * 5 + [10] + [1] * 5
        runs = [costs(graph(size * options.ops), options.stages, measure) for size in sizes]
        large = runs.pop(sizes.index(10))
        return {stage: (statistics.mean(run[stage] for run in runs), large[stage]) for stage in options.stages}

    worst = 0.0
    print(f"{'graph':6} {'stage':15} {options.ops:>9,} {10 * options.ops:>9,}  ratio  ({unit})")
    for name in options.graphs:
        costs(GRAPHS[name](100), options.stages, measure)  # this only loads what the stages need
        rounds = [one_round(GRAPHS[name]) for _ in range(1 if options.memory else options.repeat)]
        for stage in options.stages:
            pairs = [found[stage] for found in rounds]
            ratio, small, large = statistics.median_low((large / small, small, large) for small, large in pairs)
            worst = max(worst, ratio)
            print(f"{name:6} {stage:15} {small:9.4f} {large:9.4f} {ratio:6.1f}", flush=True)
    print(f"worst ratio {worst:.1f}")
    return int(worst > options.limit)


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(main())
