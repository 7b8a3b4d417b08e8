"""Random arrays, and the ops that keep a random program exact: see `programs`."""

import math

import ml_dtypes
import numpy as np

from minormajor.ir import ops
from minormajor.ir.program.trace import trace_region
from minormajor.ir.types.convert import convert
from minormajor.ir.types.dtypes import BITS, C64, F32, F64, KIND, integer_range
from minormajor.ir.types.shape import Shape


def random_array(rng, dtype, dims):
    """Ordinary values, and half the time a few that are NaNs, signed zeros, subnormals or extremes."""
    numbers, size, kind = np.random.default_rng(rng.getrandbits(32)), math.prod(dims), KIND[dtype]
    if kind == "c":
        parts = [random_array(rng, F32 if dtype.itemsize == 8 else F64, (size,)) for _ in range(2)]
        return np.stack(parts, -1).view(dtype).reshape(dims)
    if kind == "b":
        return (numbers.random(size) < 0.5).reshape(dims)
    if kind == "f":
        info = ml_dtypes.finfo(dtype)
        values = numbers.standard_normal(size, np.float32) * 3
        values = convert(np.round(values) if rng.random() < 0.3 else values, dtype)
        limits = [float(info.max), -float(info.max), float(info.smallest_subnormal)]
        odd = convert(np.array([np.nan, np.inf, -np.inf, -0.0, -0.0, 0.0, 1.0, *limits]), dtype)
    else:
        values = convert(numbers.integers(-9 * (kind == "i"), 40, size), dtype)
        odd = np.array([*integer_range(dtype), 0, 1], dtype if BITS[dtype] >= 8 else np.int8).astype(dtype)
    if size and rng.random() < 0.5:
        count = min(1 + size // 4, 6)
        values[numbers.integers(0, size, count)] = odd[numbers.integers(0, len(odd), count)]
    return values.reshape(dims)


def has_nan(dtype):
    return KIND[dtype] in "fc" and BITS[dtype] >= 8


def region(function, *types):
    return trace_region(function, [Shape(dtype) for dtype in types])


def full(number, dtype, dims=()):
    scalar = convert(np.array(number), dtype)
    return ops.broadcast(scalar, dims=dims, dimensions=()) if dims else scalar


def without_nans(x):
    if not has_nan(x.dtype):
        return x
    return ops.select(ops.compare(x, x, direction="EQ"), x, full(1, x.dtype, x.shape))


def converted(x, dtype):
    if x.dtype == dtype:
        return x
    keeps_sign = KIND[dtype] == "f" and not has_nan(dtype)
    return ops.convert(without_nans(x) if keeps_sign else x, dtype=dtype)


def summable(x):
    """Values whose sums and dot products are exact in any order."""
    if KIND[x.dtype] == "c":
        return ops.convert(summable(ops.real(x)), dtype=x.dtype)
    return ops.floor(ops.clamp(full(-4, x.dtype), x, full(4, x.dtype))) if KIND[x.dtype] == "f" else x


def exact_factor(z):
    """A complex64 product may round its four real ones, unless a factor's parts are -1, 0 or 1."""
    if z.dtype != C64:
        return z
    parts = (ops.floor(ops.clamp(full(-1, F32), part(z), full(1, F32))) for part in (ops.real, ops.imag))
    return ops.complex_(*parts)
