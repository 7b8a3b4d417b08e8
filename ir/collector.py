"""Keeps Python's cycle collector from making work on a large graph cost more than its size."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A graph that grows holds no garbage, yet each full collection would walk all of it.

    Only the thread that found the collector running starts it again, so pauses may nest and overlap.
    """
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
