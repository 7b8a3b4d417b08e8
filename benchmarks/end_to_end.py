"""The examples that only change `jit`'s import, each timed from start to end in a new process, beside `jax.jit`.

python benchmarks/end_to_end.py [EXAMPLE [STEPS]]

No cache is used. It fails if a printed number differs from JAX's, or if an example takes too long.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "examples"
EXAMPLES = "train_text_model", "ising_model"
OURS, THEIRS = "from minormajor.jax import jit", "from jax import jit"
COLD = {"MINORMAJOR_CACHE": "off", "JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
TOLERANCE = 0.01  # each step of a descent carries the last one's rounding on
GOAL = 0.7


def run(example, import_line, *arguments):
    """The seconds that it takes, and the numbers that it prints."""
    source = (FOLDER / f"{example}.py").read_text(encoding="utf-8").replace(OURS, import_line)
    command = [sys.executable, "-W", "error:minormajor cannot compile", "-c", source, *arguments]
    start = time.perf_counter()
    output = subprocess.run(command, env=os.environ | COLD, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, np.array(re.findall(r"\d+\.\d+|nan|inf", output), float)


def main(example=None, *arguments):
    print(f"{'seconds':20}{'ours':>8}{'jax':>8}{'ratio':>7}  largest relative difference")
    passed = []
    for name in [example] if example else EXAMPLES:
        our_time, ours = run(name, OURS, *arguments)
        their_time, theirs = run(name, THEIRS, *arguments)
        difference = np.max(np.abs(ours / theirs - 1))
        print(f"{name:20}{our_time:8.1f}{their_time:8.1f}{our_time / their_time:7.2f}  {difference:.1e}")
        passed.append(difference < TOLERANCE and our_time < GOAL * their_time)
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
