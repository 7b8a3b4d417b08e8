"""The bytes that layout changes copy, in minormajor and in XLA, on workloads.py.

    python benchmarks/copies.py

XLA's are read from the text of its compiled program. Scratch is what our kernels copy for themselves: a
convolution's patches, or a narrow dot's widened operands. XLA's dump does not show its own.
"""

import statistics
import sys

import jax
from workloads import WORKLOADS

import minormajor as mm


def xla_copies(function, arguments):
    dump = jax.jit(function).lower(*arguments).compile().as_text()
    return mm.explain(mm.parse(dump)).given_copies


def main():
    print(f"JAX {jax.__version__}\n{'workload':18}{'XLA':>14}{'minormajor':>14}{'our scratch':>14}")
    ratios, above = [], []
    for name, build in WORKLOADS.items():
        function, arguments = build(mm.numpy, mm.lax)
        report = mm.explain(mm.trace(function, *arguments))
        theirs = sum(copy.nbytes for copy in xla_copies(*build(jax.numpy, jax.lax)))
        print(f"{name:18}{theirs:14,}{report.bytes_copied:14,}{report.scratch_bytes:14,}")
        ratios += [report.bytes_copied / theirs] if theirs else []
        above += [name] if report.bytes_copied > theirs else []
    mean = statistics.mean(ratios)
    print(f"Where XLA copies, ours is {mean:.2f} of its bytes on average. Above XLA: {', '.join(above) or 'none'}.")
    return int(bool(above) or mean > 0.5)


if __name__ == "__main__":
    sys.exit(main())
