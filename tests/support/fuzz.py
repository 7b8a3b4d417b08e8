"""New random programs, at every vector width and between guard pages, held to the interpreter. `make fuzz` runs it.

A seed decides everything: the program, the width and the back end. Seeds run in child processes, so that a crash is
reported as a wrong value is.
"""

import argparse
import faulthandler
import itertools
import os
import random
import secrets
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from products import check_any_convolution, check_any_dot
from programs import random_program
from properties import check_backend, check_donation

from minormajor.ir.support.platform import usable_cpus

_LONGEST_CHECK = 120  # seconds, after which a seed counts as hung
_CHILDS_LIFE = 60  # seconds. Code that is compiled once in a process is then compiled afresh.
_MOST_FAILURES = 10  # for each job


def check_seed(seed):
    rng = random.Random(f"fuzz {seed}")
    os.environ["MINORMAJOR_CPU"] = rng.choice(["sse4", "avx2", "avx512"])
    os.environ["MINORMAJOR_VERIFY"] = "1"
    kind = rng.choices(["small", "large", "dot", "convolution"], [10, 3, 4, 2])[0]
    if kind == "dot":
        check_any_dot(np.random.default_rng(seed))
    elif kind == "convolution":
        check_any_convolution(np.random.default_rng(seed))
    else:
        program = random_program(seed, large=kind == "large")
        backend = rng.choices(["native", "numpy"], [5, 1])[0]
        check_backend(program, backend)
        check_donation(program, backend)


def check_from(first, seconds):
    """A child's work. It prints each seed before it starts on it, and stops at the first that fails."""
    faulthandler.enable()
    end = time.monotonic() + seconds
    for seed in itertools.count(first):
        print(seed, flush=True)
        faulthandler.dump_traceback_later(_LONGEST_CHECK, exit=True)
        try:
            check_seed(seed)
        except Exception:
            sys.exit(f"{traceback.format_exc()}with MINORMAJOR_CPU={os.environ['MINORMAJOR_CPU']}")
        if time.monotonic() >= end:
            return


def run_job(end):
    """Gives how many seeds it tried, and those that failed."""
    tried = 0
    failed = []
    while (left := end - time.monotonic()) > 0 and len(failed) < _MOST_FAILURES:
        first = secrets.randbelow(10**12)
        command = [sys.executable, __file__, "--seed", str(first), "--seconds", str(min(left, _CHILDS_LIFE))]
        child = subprocess.run(command, capture_output=True, text=True)
        seeds = child.stdout.split() or [first]
        tried += len(seeds)
        if child.returncode:
            failed.append(seeds[-1])
            print(
                f"{child.stderr}\nExit status {child.returncode}. To repeat it: make fuzz SEED={seeds[-1]}\n",
                flush=True,
            )
    return tried, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--jobs", type=int, default=min(usable_cpus(), 8))
    parser.add_argument("--seed", type=int, help="check this one alone, in this process")
    parser.add_argument("--seconds", type=float, default=0, help="go on from --seed for so long")
    options = parser.parse_args()
    if options.seed is not None:
        check_from(options.seed, options.seconds)
        return
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = list(pool.map(run_job, [time.monotonic() + 60 * options.minutes] * options.jobs))
    failed = [seed for _, seeds in jobs for seed in seeds]
    print(f"{sum(tried for tried, _ in jobs)} programs, {len(failed)} failed", *failed)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
