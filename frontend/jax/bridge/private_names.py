"""Looking up JAX's private names, any of which a new release may move. The caller does without one if it can."""

from __future__ import annotations

import operator
import pkgutil
from typing import Any

import jax

TESTED_VERSIONS = "0.10.2 to 0.12"
_missing: set[str] = set()


def private(path: str, owner: Any = None) -> Any:
    """What lies at a path such as "jax._src.config:trace_context", or at "a.b" in `owner`. None if it has moved."""
    try:
        return pkgutil.resolve_name(path) if owner is None else operator.attrgetter(path)(owner)
    except (ImportError, AttributeError):
        _missing.add(path.replace(":", "."))
        return None


def version_hint() -> str:
    """The end of an error's message, if a name has been missed that may be its cause."""
    if not _missing:
        return ""
    lacked = ", ".join(sorted(_missing))
    return f"\nJAX {jax.__version__} lacks {lacked}, which minormajor uses. JAX {TESTED_VERSIONS} will work."
