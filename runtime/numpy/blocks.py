"""Cutting a kernel's arrays into pieces that fit a core's cache. No cut depends on the number of threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ...ir.types.dtypes import DType
from ...ir.types.layout import ceil_div, memory_order, unflatten
from ...ir.values.memory import ALLOCATOR
from ..host.threads import parallel

Kernel = Callable[..., object]  # takes the operands, then an array to fill for each result
Slices = tuple[slice, ...]
# Elements. Smaller tiles would fit a nearer cache, but each NumPy call that finds the GIL taken puts a thread to sleep.
TILE = 1 << 18
_LARGEST_TILE = TILE * 3 // 2  # what is not worth cutting
_COUNTED_FROM = 1 << 17  # bytes: from here, glibc by default maps fresh pages for each array


def even_slices(size: int, count: int) -> list[slice]:
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def _blocks(dims: Sequence[int], minor_to_major: Sequence[int]) -> list[Slices]:
    """Blocks of at most a `TILE` that cover an array."""
    cuts = [[slice(None)]] * len(dims)
    limit = TILE
    for axis in minor_to_major:
        cuts[axis] = even_slices(dims[axis], ceil_div(dims[axis], max(limit, 1)))
        limit //= max(dims[axis], 1)
    return list(itertools.product(*cuts))


def blockwise(function: Kernel, x: np.ndarray, out: np.ndarray) -> None:
    """Call `function(x, out)` on matching blocks of `out` and of `x`, broadcast to it, on threads."""
    if out.size <= _LARGEST_TILE:
        function(x, out)
        return
    x = np.broadcast_to(x, out.shape)
    pieces = _blocks(out.shape, memory_order(out))
    parallel(lambda _, i: function(x[pieces[i]], out[pieces[i]]), len(pieces))


def scratch(dims: Sequence[int], dtype: DType, minor_to_major: Sequence[int] | None = None) -> np.ndarray:
    """An uninitialized array, by default row-major. Large ones are counted, and their pages are reused."""
    size = math.prod(dims)
    nbytes = size * dtype.itemsize
    flat = np.empty(size, dtype) if nbytes < _COUNTED_FROM else ALLOCATOR.allocate(nbytes).view(dtype)
    return flat.reshape(dims) if minor_to_major is None else unflatten(flat, dims, minor_to_major)
