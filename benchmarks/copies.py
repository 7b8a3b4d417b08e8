"""The bytes that one call copies, in minormajor's native plan and in XLA's, on workloads.py.

    python benchmarks/copies.py

XLA's are read from the text of its compiled program. "Layout" copies change a layout, and "other" ones keep it, as an
update of an argument does. Scratch is what our kernels copy for themselves, such as a convolution's padded input.
XLA's dump does not show its own.
"""

import os
import statistics
import sys

import jax
from workloads import WORKLOADS

import minormajor as mm

COLUMNS = ("XLA layout", "XLA other", "our layout", "our other", "our scratch")


def split(report, relaid):
    """The bytes of one call that change a layout, and the rest."""
    layout = sum(copy.nbytes * copy.runs for copy in relaid)
    return layout, report.bytes_per_call - layout


def main():
    print(f"JAX {jax.__version__}\n{'workload':18}" + "".join(f"{title:>14}" for title in COLUMNS))
    ratios = []
    above = []
    for name, build in WORKLOADS.items():
        function, arguments = build(jax.numpy, jax.lax)
        dump = mm.explain(mm.parse(jax.jit(function).lower(*arguments).compile().as_text()))
        function, arguments = build(mm.numpy, mm.lax)
        plan = mm.explain(mm.trace(function, *arguments), backend="native")
        theirs = split(dump, dump.given_copies)
        ours = split(plan, plan.copies)
        print(f"{name:18}" + "".join(f"{nbytes:14,}" for nbytes in (*theirs, *ours, plan.scratch_bytes)))
        ratios += [ours[0] / theirs[0]] if theirs[0] else []
        above += [name] if ours[0] > theirs[0] else []
    mean = statistics.mean(ratios)
    print(f"Where XLA changes layouts, we copy {mean:.2f} of its bytes. Above XLA: {', '.join(above) or 'none'}.")
    return int(bool(above) or mean > 0.5)


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(main())
