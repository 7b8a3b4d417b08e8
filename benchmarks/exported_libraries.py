"""Export the programs of ../shared/libraries.py, and call each from C: is it right, and how fast beside `native`?

python benchmarks/exported_libraries.py [-k NAME] [--time]

Results are compared with XLA's, within each program's tolerance, and bit for bit with `native`'s, on one thread and on
all of them. `--time` gives the median call on all threads: from C with a workspace, and from Python for `native`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import minormajor as mm
from minormajor.runtime.host.threads import thread_count

sys.path.append(str(Path(__file__).parents[2] / "shared"))
import libraries

SECONDS = 0.3  # of timed calls, on each side
CALLER = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* main THREADS SECONDS: reads the arguments, writes the results, and prints the time of each call. */
int main(int argc, char **argv) {
    size_t sizes[] = {%(sizes)s};
    void *arrays[%(count)d], *workspace = malloc(model_workspace_bytes());
    FILE *in = fopen("in", "rb"), *out = fopen("out", "wb");
    for (int i = 0; i < %(count)d; i++) {
        arrays[i] = aligned_alloc(64, sizes[i] / 64 * 64 + 64);
        if (i < %(arguments)d && fread(arrays[i], 1, sizes[i], in) != sizes[i]) return 99;
    }
    model_set_threads(atoi(argv[1]));
    double end = now() + atof(argv[2]);
    do {
        double start = now();
        int status = model(%(pointers)s, workspace);
        printf("%%g\\n", now() - start);
        if (status) return status;
    } while (now() < end);
    for (int i = %(arguments)d; i < %(count)d; i++) fwrite(arrays[i], 1, sizes[i], out);
}
"""


def build(folder, module, arguments, like):
    """Gives whether the library needs a LAPACK."""
    mm.export(module, to=folder / "libmodel.a")
    sizes = [x.nbytes for x in (*arguments, *like)]
    pointers = ", ".join(f"arrays[{at}]" for at in range(len(sizes)))
    fields = {"sizes": str(sizes)[1:-1], "count": len(sizes), "arguments": len(arguments), "pointers": pointers}
    (folder / "main.c").write_text(CALLER % fields)
    (folder / "in").write_bytes(b"".join(x.tobytes() for x in arguments))
    lapack = ["-llapack", "-lblas"] if "LAPACK" in (folder / "model.h").read_text() else []
    subprocess.run(["cc", "main.c", "libmodel.a", *lapack, "-lm", "-lpthread", "-o", "main"], cwd=folder, check=True)
    return bool(lapack)


def call(folder, like, threads, seconds):
    done = subprocess.run(["./main", str(threads), str(seconds)], cwd=folder, check=True, capture_output=True)
    with (folder / "out").open("rb") as out:
        results = [np.frombuffer(out.read(x.nbytes), x.dtype).reshape(x.shape) for x in like]
    return results, statistics.median(map(float, done.stdout.split()))


def check(row, folder, is_timed):
    text, arguments = libraries.load(row, libraries.CORPUS)
    wanted = list(map(np.asarray, libraries.with_xla(text, jax.device_put(arguments))()))
    module = mm.from_stablehlo(text)
    has_lapack = build(folder, module, arguments, wanted)
    alone, _ = call(folder, wanted, 1, 0)
    together, seconds = call(folder, wanted, thread_count(), SECONDS * is_timed)
    native = mm.compile(module, "native")
    ours = jax.tree.leaves(native(*arguments))
    has_bits = all(x.tobytes() == y.tobytes() == z.tobytes() for x, y, z in zip(alone, together, ours))
    error = np.max([libraries.error(row, results, wanted) for results in (alone, together)])
    line = f"{row['name']:30}{error:9.0e}{'same' if has_bits else 'other':>7}{'yes' if has_lapack else '':>8}"
    if is_timed:
        theirs = statistics.median(libraries.calls_for(lambda: native(*arguments), SECONDS))
        line += f"{1e3 * seconds:11.4f}{1e3 * theirs:11.4f}{seconds / theirs:7.2f}"
    print(line, flush=True)
    return error <= row["rtol"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", nargs="*", default=[""], help="only programs whose name holds one of these")
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    jax.numpy.linalg.cholesky(np.eye(2))  # so that JAX loads its LAPACK kernels
    rows = json.loads((libraries.CORPUS / "index.json").read_text())
    rows = [row for row in rows if any(part in row["name"] for part in options.k)]
    print(f"{'':30}{'error':>9}{'bits':>7}{'LAPACK':>8}" + f"{'C, ms':>11}{'native':>11}{'ratio':>7}" * options.time)
    wrong = []
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            try:
                is_right = check(row, Path(folder), options.time)
            except (mm.Error, subprocess.CalledProcessError) as error:
                print(f"{row['name']:30}{error}")
                is_right = False
        wrong += [] if is_right else [row["name"]]
    print(f"{len(rows) - len(wrong)} of {len(rows)} right; wrong: {wrong}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
