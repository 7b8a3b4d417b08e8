"""JAX rounds a Python scalar while it traces, so that a graph cannot tell `x * 0.999` in bf16 from `x * 1`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ....ir.types.dtypes import KIND
from ...graphs.arrays.promotion import is_rounded_in, shows_rounding
from . import internals


@contextlib.contextmanager
def heeding_shows_rounding() -> Iterator[None]:
    """Have JAX leave such a conversion in the graph, as `mnp` does while `shows_rounding` is set."""
    _install()
    with jax.default_device("cpu"):  # a part of the key of JAX's caches, whose earlier traces have lost the scalars
        yield


@functools.cache
def _install() -> None:
    internals.keep_conversions(_is_shown)


def _is_shown(constant: Any, dtype: Any) -> bool:
    if not shows_rounding.get() or dtype not in KIND or isinstance(constant, jax.Array):
        return False
    scalar = np.asarray(constant)
    return not scalar.ndim and scalar.dtype.kind in "iuf" and is_rounded_in(dtype, scalar.item())
