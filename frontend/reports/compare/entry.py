"""`mm.compare`: our results beside eager JAX's and `jax.jit`'s, and the first op on which they part."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from ....ir.core.registry import compute, handler
from ....ir.support.errors import BadType, BadValue
from ...jit.backends import backend_named
from ..rendering.progress import progress
from .report import Comparison


def compare(
    fn_or_module: Any, *args: Any, ulps: int | None = None, backend: str = "numpy", **kwargs: Any
) -> Comparison:
    """Run a program on a back end, on eager JAX and under `jax.jit`, and report the differences.

    `ulps=0` demands the same bits, and `ulps=n` at most n steps between floats. By default, rounding may differ.
    Other keywords go to the function.
    """
    if not isinstance(ulps, numbers.Integral | None):
        raise BadType(f"`ulps` is a whole number or None, not {ulps!r}")
    if ulps is not None and ulps < 0:
        raise BadValue(f"`ulps` is 0 or more, not {ulps}")
    backend_named(backend)
    if handler.get() is not compute:
        raise BadValue("compare needs concrete arrays: call it outside the traced function")
    from . import programs, verdict  # these load JAX

    with progress("comparing with JAX"), np.errstate(all="ignore"):
        runs = programs.executions_of(fn_or_module, args, kwargs, backend, wants_bits=ulps is not None)
        return verdict.judge(runs, None if ulps is None else int(ulps))
