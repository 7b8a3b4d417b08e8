"""What the tests of single ops share: awkward values, regions, and exact comparison."""

import ml_dtypes
import numpy as np

from minormajor.ir.core import registry
from minormajor.ir.program.trace import trace_region
from minormajor.ir.types import dtypes
from minormajor.ir.types.shape import Shape, shape_of


def types(kinds):
    return [dtype for dtype in dtypes.NUMERIC if dtypes.KIND[dtype] in kinds]


def edge_values(dtype):
    """Extremes, zeros of both signs, NaN and a few plain numbers."""
    kind = dtypes.KIND[dtype]
    if kind == "b":
        return np.array([False, True])
    if kind in "iu":
        low, high = dtypes.integer_range(dtype)
        near = {low, low + 1, -3, -1, 0, 1, 2, 3, 7, dtypes.BITS[dtype], high // 3, high - 1, high}
        return np.array(sorted(n for n in near if low <= n <= high), dtypes.working_type(dtype)).astype(dtype)
    if kind == "c":
        return np.array([0, 1, -1, 1j, -2.5 + 0.5j, 0.25 - 3j, -0.5 - 0.75j, 1 + 2j], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = np.array([0, 0.5, 1, 1.5, 2.5, 3, float(info.max), np.inf, np.nan])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def sample(dtype, dims, seed=0):
    return np.asarray(np.random.default_rng(seed).choice(edge_values(np.dtype(dtype)), dims), dtype)


def small_numbers(dtype, dims, seed=0):
    """Whole numbers that add up exactly in any order."""
    return np.asarray(np.random.default_rng(seed).integers(-4, 5, dims)).astype(dtype)


def region(function, *types):
    return trace_region(function, [Shape(dtype) for dtype in types])


def run(op, *operands, **attrs):
    """Call an op, checking that its kernel keeps to its shape rule and its axis maps, and writes no operand."""
    operands = [np.array(operand) for operand in operands]
    for operand in operands:
        operand.flags.writeable = False
    shapes = tuple(map(shape_of, operands))
    attrs, shape = op.infer(shapes, attrs)
    result = registry.compute(op, operands, attrs)
    assert shape_of(result) == shape
    if op.index_maps:
        maps = [index_map.along for index_map in op.index_maps(*shapes, **attrs)]
        assert [len(axes) for axes in maps] == [x.ndim for x in operands]
        assert all(axis is None or axis < shape.leaves()[0].rank for axes in maps for axis in axes)
    return result


def assert_same(actual, expected, note=""):
    """Equal in type, sizes, values and the signs of zeros. Any NaN equals any other."""
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected):
            assert_same(ours, theirs, note)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    a, b = (x.astype(dtypes.working_type(x.dtype)) for x in (actual, expected))
    np.testing.assert_array_equal(a, b, err_msg=str(note))
    if a.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(a) & (a == 0), np.signbit(b) & (b == 0), err_msg=str(note))
