"""The first result of functions of constants alone, which XLA is slow to fold, beside jax.jit's.

    python benchmarks/folding.py [backend]

It exits 1 unless each result is right and comes at least 20 times sooner.
"""

import os
import sys
from pathlib import Path

import jax
import numpy as np
from speed import timed

import minormajor as mm

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from hard_cases import SLOW

WANTED = 20


def main(backend="auto"):
    jax.config.update("jax_enable_x64", True)
    mm.jit(lambda x: x + 1, backend)(np.ones(3))
    jax.jit(lambda x: x + 1)(np.ones(3)).block_until_ready()
    print(f"{'ms':20}{'first':>9}{'jax':>9}{'sooner':>8}")
    passed = True
    for case in SLOW:
        ours, got = timed(mm.jit(case["build"](mm.numpy), backend))
        function = jax.jit(case["build"](jax.numpy))
        theirs, want = timed(lambda function=function: function().block_until_ready())
        right = np.array_equal(got, want)
        passed &= right and theirs >= WANTED * ours
        print(f"{case['id']:20}{ours * 1e3:9.1f}{theirs * 1e3:9.1f}{theirs / ours:8.0f}{'' if right else '  WRONG'}")
    return int(not passed)


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(main(*sys.argv[1:]))
