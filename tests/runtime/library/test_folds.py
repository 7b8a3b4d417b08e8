"""Reductions, windows and scatters that no fusion takes. Their bodies are associative, so any grouping agrees."""

import ml_dtypes
import numpy as np
import pytest
from in_native import check_native

from minormajor import lax
from minormajor import numpy as mnp
from minormajor.ir import ops
from minormajor.ir.program.trace import trace_region, type_of, unpack

LAYOUTS = [(2, 1, 0), (0, 2, 1)]


def numbers(*dims, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(-5, 6, dims).astype(dtype)


def composed(first, second):
    """Of two affine maps. It does not commute, so it shows the order."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reductions_and_windows_of_two_arrays(layout):
    def f(a, b):
        start = np.int32(3), np.int32(2)
        ones = (1, 1, 1)
        return (
            [lax.reduce((a, b), start, composed, axes) for axes in ((0,), (2,), (0, 1, 2))],
            lax.reduce_window(
                (a, b), start, composed, (2, 3, 1), (1, 2, 1), [(1, 0), (2, 2), (0, 0)], (2, 1, 1), (1, 2, 1)
            ),
            lax.reduce_window((a, b), start, composed, (1, 20, 1), ones, [(0, 0), (19, 0), (0, 0)]),
            lax.reduce_window((a, b), start, composed, (1, 20, 1), ones, [(0, 0), (0, 19), (0, 0)]),
        )

    check_native(f, numbers(3, 20, 11) | 1, numbers(3, 20, 11, seed=1), in_layouts=layout)


def test_a_dilated_sum_of_narrow_floats_rounds_once():
    def f(x):
        return lax.reduce_window(x, mnp.bfloat16(256), lax.add, (9,), (1,), "VALID", (2,))

    check_native(f, np.ones(40, ml_dtypes.bfloat16))


def test_a_body_with_a_loop_and_a_branch():
    def divisor(a, b):
        a, _ = lax.while_loop(lambda pair: pair[1] != 0, lambda pair: (pair[1], pair[0] % pair[1]), (a, b))
        return lax.cond(a < 0, lambda: -a, lambda: a)

    check_native(lambda x: lax.reduce(x, np.int32(0), divisor, (0,)), 6 * numbers(5, 9) + 36)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_select_and_scatter_with_overlap_padding_and_ties(layout, dtype):
    def f(x, source):
        scalars = [type_of(x).with_dims(())] * 2
        bodies = {"select": trace_region(lax.ge, scalars), "scatter": trace_region(lax.add, scalars)}
        window = {"window_size": (3, 2, 1), "window_stride": (2, 1, 1), "pad_low": (1, 0, 0), "pad_high": (1, 1, 0)}
        return ops.select_and_scatter(x, source, dtype(0.5), **window, **bodies)

    check_native(f, numbers(7, 5, 11, dtype=dtype), numbers(4, 5, 11, dtype=dtype) / dtype(3), in_layouts=layout)


def test_a_scatter_of_two_arrays_with_sliding_windows():
    def f(a, b, indices, c, d):
        body = trace_region(lambda *xs: composed(xs[:2], xs[2:]), [type_of(a).with_dims(())] * 4)
        axes = {
            "update_window_dims": (0,),
            "inserted_window_dims": (),
            "scatter_dims_to_operand_dims": (0,),
            "index_vector_dim": 1,
        }
        return unpack(ops.scatter(a, b, indices, c, d, **axes, to_apply=body))

    check_native(f, numbers(9), numbers(9, seed=1), np.int32([0, 7, 1, -1, 6, 1]), numbers(3, 6) | 1, numbers(3, 6))
