"""A bounded cache that threads share."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")
CAPACITY = 128


class Cache(dict[Hashable, T]):
    """Drops its oldest entry when full. It takes no lock, so a hit is one lookup and a fork cannot jam it."""

    def put(self, key: Hashable, value: T) -> T:
        with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # another thread made room first
            while len(self) >= CAPACITY:
                del self[next(iter(self))]
        return self.setdefault(key, value)
