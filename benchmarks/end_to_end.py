"""The examples that only change `jit`'s import, each timed from start to end in a new process, beside `jax.jit`.

python benchmarks/end_to_end.py [EXAMPLE [STEPS]]

No cache is used, and a time is the median of three runs that take turns. It fails if a printed number differs from
JAX's, or if an example takes too long.
"""

import compileall
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

FOLDER = Path(__file__).parents[1] / "examples"
EXAMPLES = "train_text_model", "ising_model"
OURS, THEIRS = "from minormajor.jax import jit", "from jax import jit"
COLD = {"MINORMAJOR_CACHE": "off", "JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
TOLERANCE = 0.01  # each step of a descent carries the last one's rounding on
GOAL = 0.7
ROUNDS = 3


class Run(NamedTuple):
    seconds: float
    numbers: np.ndarray  # that it prints


def run(example, import_line, *arguments):
    source = (FOLDER / f"{example}.py").read_text(encoding="utf-8").replace(OURS, import_line)
    command = [sys.executable, "-W", "error:minormajor cannot compile", "-c", source, *arguments]
    start = time.perf_counter()
    output = subprocess.run(command, env=os.environ | COLD, stdout=subprocess.PIPE, text=True, check=True).stdout
    return Run(time.perf_counter() - start, np.array(re.findall(r"\d+\.\d+|nan|inf", output), float))


def main(example=None, *arguments):
    for folder in "ir", "passes", "runtime", "frontend":  # pip did this for JAX, but does not for a checkout
        compileall.compile_dir(FOLDER.parent / folder, quiet=1)
    print(f"{'seconds':20}{'ours':>8}{'jax':>8}{'ratio':>7}  largest relative difference")
    passed = []
    for name in [example] if example else EXAMPLES:
        rounds = [(run(name, OURS, *arguments), run(name, THEIRS, *arguments)) for _ in range(ROUNDS)]
        our_time, their_time = np.median([(ours.seconds, theirs.seconds) for ours, theirs in rounds], axis=0)
        difference = np.max([np.abs(ours.numbers / theirs.numbers - 1) for ours, theirs in rounds])
        print(f"{name:20}{our_time:8.1f}{their_time:8.1f}{our_time / their_time:7.2f}  {difference:.1e}")
        passed.append(difference < TOLERANCE and our_time < GOAL * their_time)
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
