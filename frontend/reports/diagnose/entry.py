"""`mm.diagnose`: why a result is NaN or off, and the fewest lines to keep in f32."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from ....ir.core.registry import compute, handler
from ....ir.support.errors import BadType, BadValue
from ..accuracy.measure import DEFAULT_TOLERANCE
from ..rendering.progress import progress
from .analysis import analyse
from .report import Diagnosis
from .tracing import prepared, with_every_rounding


def diagnose(fn_or_module: Any, *args: Any, tolerance: float = DEFAULT_TOLERANCE, **kwargs: Any) -> Diagnosis:
    """Run a program beside the same in f64. Report where it goes wrong, and which lines to keep in f32.

    A result may be off by `tolerance` times its largest magnitude. With `math.inf`, only NaNs and infinities count.
    Other keywords go to the function.
    """
    if not isinstance(tolerance, numbers.Real) or isinstance(tolerance, bool):
        raise BadType(f"`tolerance` is a number, such as 0.05 for 5%, not {tolerance!r}")
    if not tolerance > 0:
        raise BadValue(f"`tolerance` is a share above 0, such as 0.05 for 5%, not {tolerance}")
    if handler.get() is not compute:
        raise BadValue("diagnose needs concrete arrays: call it outside the traced function")
    with progress("diagnosing"), np.errstate(all="ignore"):
        with progress("tracing"):
            subject = with_every_rounding(fn_or_module, args, kwargs)
        arguments = subject.arguments("diagnose")
        return analyse(subject, prepared(subject.program), arguments, float(tolerance))
