"""How much more `auto` spends than the better back end would have, at the worst number of calls.

    python benchmarks/auto.py [NAME_PART]

Each time includes compiling. The programs of real libraries are added where ../shared has them.
"""

import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path

from workloads import WORKLOADS

import minormajor as mm

SHARED = Path(__file__).parents[2] / "shared"
ROUNDS = 3  # the median counts
MOST_SECONDS = 3  # of calls, for a program that has not moved by then


def programs():
    for name, build in WORKLOADS.items():
        function, arguments = build(mm.numpy, mm.lax)
        yield name, lambda function=function, arguments=arguments: (mm.trace(function, *arguments), arguments)
    if SHARED.is_dir():
        sys.path.append(str(SHARED))
        from libraries import CORPUS, load

        for row in json.loads((CORPUS / "index.json").read_text()):
            yield row["name"], lambda row=row: (mm.from_stablehlo(load(row, CORPUS)[0]), load(row, CORPUS)[1])


def totals(module, arguments, backend, enough):
    """The seconds spent after each call, until `enough(executable, totals)`."""
    start = time.perf_counter()
    executable = mm.compile(module, backend)
    found = []
    while not found or not enough(executable, found):
        executable(*arguments)
        found.append(time.perf_counter() - start)
    return found


def extended(measured, calls):
    """After that many calls, from a few that were timed."""
    if calls <= len(measured):
        return measured[calls - 1]
    each = statistics.median(later - earlier for earlier, later in itertools.pairwise(measured))
    return measured[-1] + each * (calls - len(measured))


def measure(module, arguments):
    """The worst ratio, and the row that shows it."""
    fixed = [
        totals(module, arguments, backend, lambda _, found: len(found) > 1 and found[-1] - found[0] > 0.05)
        for backend in ("numpy", "native")
    ]
    auto = totals(module, arguments, "auto", lambda run, found: run.backend == "native" or found[-1] > MOST_SECONDS)
    worst = max(spent / min(extended(side, calls) for side in fixed) for calls, spent in enumerate(auto, 1))
    figures = "".join(f"{side[0] * 1e3:8.0f}{(side[-1] - side[0]) / (len(side) - 1) * 1e3:9.3f}" for side in fixed)
    return worst, f"{figures}{len(auto):10}{worst:7.2f}"


def main():
    os.environ["MINORMAJOR_CACHE"] = "off"
    for backend in ("numpy", "native"):
        mm.jit(lambda x: (x @ x).sum(), backend)(mm.numpy.ones((200, 200), "float32"))
    print(f"{'ms':30}{'numpy':>8}{'a call':>9}{'native':>8}{'a call':>9}{'moves at':>10}{'worst':>7}")
    worst = {}
    for name, make in programs():
        if sys.argv[1:] and sys.argv[1] not in name:
            continue
        module, arguments = make()
        worst[name], row = statistics.median_low(measure(module, arguments) for _ in range(ROUNDS))
        print(f"{name:30}{row}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(worst.values()):.2f}; worst {max(worst.values()):.2f}")


if __name__ == "__main__":
    main()
