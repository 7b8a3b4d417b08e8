"""Keeps Python's cycle collector from making work on a large graph cost more than its size."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from .platform import at_fork

_pauses: list[None] = []  # one for each thread that stopped the collector, and so will start it again


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A graph that grows holds no garbage, yet each full collection would walk all of it.

    Only the thread that found the collector running starts it again, so pauses may nest and overlap.
    """
    if not gc.isenabled():
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


def _resume_in_child() -> None:
    """The thread that stopped the collector may not have come along."""
    if _pauses:
        _pauses.clear()
        gc.enable()


at_fork(after_in_child=_resume_in_child)
