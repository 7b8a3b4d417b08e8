"""The C pointers of SciPy's special functions, for those that JAX calls out for."""

from __future__ import annotations

import re

from ..host.capsules import offered_by, opened


def address_of(name: str) -> int:
    """A function of several types is offered once for each, with a number before its name."""
    offered = offered_by("scipy.special.cython_special")
    exports = (opened(offered[key]) for key in offered if re.fullmatch(rf"(__pyx_fuse_\d+)?{name}", key))
    return next(export.address for export in exports if export.signature.startswith("double (double,"))
