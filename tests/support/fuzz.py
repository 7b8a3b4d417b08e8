"""New random programs, held to the interpreter under every stress. `make fuzz` runs it.

A seed decides everything: see `fuzz_seeds`. Seeds run in child processes, so that one which ends its process is named
as one with a wrong value is, and the search goes on. At the end, the first failures are shrunk.
"""

import argparse
import os
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minormajor.ir.support.quotas import usable_cpus

CHILD = [sys.executable, str(Path(__file__).with_name("fuzz_seeds.py"))]
_CHILDS_LIFE = 60  # seconds. Code that is compiled once in a process is then compiled afresh.
_MOST_FAILURES = 10  # for each job
_MOST_SHRUNK = 3  # the later failures are often the same fault
_THREADS = (3, 3, 2, 1, 5)  # three divide few sizes
_SEEDS_PER_CHILD = 10**6  # at most. They share a number of threads, which is fixed for a process.


def _threads_for(seed):
    return _THREADS[seed // _SEEDS_PER_CHILD % len(_THREADS)]


def _spawn(seed, *arguments):
    settings = {"MINORMAJOR_THREADS": str(_threads_for(seed)), "MINORMAJOR_VERIFY": "1", "MINORMAJOR_CACHE": "off"}
    return subprocess.run([*CHILD, *map(str, arguments)], capture_output=True, text=True, env=os.environ | settings)


def run_child(first, count=_SEEDS_PER_CHILD, seconds=float("inf")):
    """Gives how many seeds it tried, and the one that failed, if any."""
    child = _spawn(first, first, count, seconds)
    begun = child.stdout.splitlines()
    if not child.returncode:
        return len(begun), None
    seed, _, conditions = (begun or [str(first)])[-1].partition(" ")
    ending = f"was ended by {signal.Signals(-child.returncode).name}" if child.returncode < 0 else "failed"
    print(f"{child.stderr}\nSeed {seed} {ending}, on {_threads_for(first)} threads: {conditions}")
    print(f"To repeat it: make fuzz SEED={seed}\n", flush=True)
    return len(begun), int(seed)


def run_job(end):
    outcomes = []
    while (left := end - time.monotonic()) > 0 and len(failures_in(outcomes)) < _MOST_FAILURES:
        outcomes.append(run_child(secrets.randbelow(10**6) * _SEEDS_PER_CHILD, seconds=min(left, _CHILDS_LIFE)))
    return outcomes


def failures_in(outcomes):
    return [seed for _, seed in outcomes if seed is not None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--jobs", type=int, default=min(usable_cpus(), 8))
    parser.add_argument("--seed", type=int, help="check this one alone")
    options = parser.parse_args()
    if options.seed is not None:
        outcomes = [run_child(options.seed, count=1)]
    else:
        with ThreadPoolExecutor(options.jobs) as pool:
            jobs = pool.map(run_job, [time.monotonic() + 60 * options.minutes] * options.jobs)
        outcomes = [outcome for job in jobs for outcome in job]
    failed = failures_in(outcomes)
    for seed in failed[:_MOST_SHRUNK]:
        print(f"The smallest program that fails as seed {seed} does:", flush=True)
        child = _spawn(seed, "shrink", seed)
        print(child.stdout or child.stderr, flush=True)
    print(f"{sum(tried for tried, _ in outcomes)} programs, {len(failed)} failed", *failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
