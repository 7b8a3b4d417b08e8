"""Checks arrays of more than 2**31 elements. It needs 5 GB of memory, which is why it is no test.

python benchmarks/huge.py [backend ...]
"""

import os
import sys

import numpy as np

import minormajor as mm
from minormajor import lax
from minormajor import numpy as mnp

ROWS, COLUMNS = 2**15 + 1, 2**16 + 1
SIZE = ROWS * COLUMNS
LAST = np.int64(SIZE - 1)


def checks(x):
    """(name, function, arguments, what to look at in the result, what it must be). `x` is zeros that end in a 7."""
    matrix = x.reshape(ROWS, COLUMNS)
    yield "elementwise", lambda x: x * 2 + 1, [x], lambda y: (y[0], y[2**31], y[-1]), (1, 1, 15)
    yield "reverse", lambda x: x[::-1], [x], lambda y: (y[0], y[-1]), (7, 0)
    yield "max", lambda x: (x + 1).max(), [x], int, 8
    yield "argmax", mnp.argmax, [x], int, LAST
    yield "row max", lambda x: x.max(1), [matrix], lambda y: (y[0], y[-1]), (0, 7)
    yield "column max", lambda x: x.max(0), [matrix], lambda y: (y[0], y[-1]), (0, 7)
    yield "gather", lambda x, i: x[i], [x, np.array([LAST, 2**31, 0])], tuple, (7, 0, 0)
    yield "gather rows", lambda x, i: x[i], [matrix, np.int32([ROWS - 1, 0])], lambda y: tuple(y[:, -1]), (7, 0)
    yield "dynamic slice", lambda x, i: lax.dynamic_slice(x, [i], [2]), [x, LAST], tuple, (0, 7)
    yield "scatter", lambda x, i: x.at[i].add(1), [x, np.array([LAST, LAST])], lambda y: (y[0], y[-1]), (0, 9)


def main(backends):
    x = np.zeros(SIZE, np.uint8)
    x[-1] = 7
    wrong = 0
    for backend in backends:
        for name, function, arguments, look, expected in checks(x):
            try:
                verdict = "ok" if look(mm.jit(function, backend)(*arguments)) == expected else "WRONG"
            except MemoryError as error:
                verdict = f"OUT OF MEMORY: {error}"
            wrong += verdict != "ok"
            print(f"{backend:8}{name:15}{verdict}", flush=True)
    return int(wrong > 0)


if __name__ == "__main__":
    os.environ["MINORMAJOR_CACHE"] = "off"
    sys.exit(main(sys.argv[1:] or ["numpy", "native"]))
