"""Room on Python's stack for the frames that we add to each level of a program's nesting."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from .platform import at_fork

_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


at_fork(after_in_child=_after_fork)


def _raise_limit(frames: int) -> None:
    with _lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + frames)


@contextlib.contextmanager
def extra_frames(count: int) -> Iterator[None]:
    """Raise the recursion limit meanwhile. Each block takes back only what it added, so threads may overlap."""
    _raise_limit(count)
    try:
        yield
    finally:
        _raise_limit(-count)
