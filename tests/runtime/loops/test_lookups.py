"""A short table is read whole, and never past its end."""

import numpy as np
import pytest
from in_native import check_native

from minormajor import numpy as mnp

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 5), ("i4", 33), ("f4", 101), ("u4", 256), ("f8", 17), ("c8", 40)])
def test_entries_of_one_table(dtype, size):
    table = RNG.integers(0, 999, size).astype(dtype)
    indices = RNG.integers(-size - 3, size + 3, 301, np.int32)
    check_native(lambda table, indices: table[indices], table, indices)


def test_entries_of_a_table_for_each_row():
    tables = RNG.random((7, 50), np.float32)
    check_native(lambda *xs: mnp.take_along_axis(*xs, 1), tables, RNG.integers(0, 50, (7, 90), np.int32))


@pytest.mark.parametrize("part", [slice(3, 40), slice(None, None, 2), slice(None, None, -1)])
def test_entries_of_a_part_of_a_table(part):
    table = RNG.random(40, np.float32)
    check_native(lambda table, indices: table[part][indices], table, RNG.integers(0, 40, 100, np.int32))
