"""The path of every call, of a jit function or an executable: find its specialization, and run that.

The fast path asks guards: the latest call's, and then those of calls whose arrays had the same sizes. The slow path
reads the call, and looks its key up in the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..graphs.arrays.dispatch import raise_past_limit
from .cache import CAPACITY, Cache
from .keys import state_key
from .specialization import Guard, Specialization

_CANDIDATES = 4  # guards that are asked before a key is made, which takes as long as five of them


class Call(NamedTuple):
    """One call, as the slow path reads it."""

    key: Hashable
    leaves: Sequence[Any]
    specialize: Callable[[], Specialization]
    write_guard: Callable[[Specialization], Guard]


CallReader = Callable[[tuple[Any, ...], dict[str, Any]], Call]
Found = tuple[Specialization, Sequence[Any]]  # with the arrays to run it on


class Dispatcher:
    """Threads share it with no lock: each change is one assignment, and the worst that a race does is compile twice."""

    def __init__(self) -> None:
        self.specializations: Cache[Specialization] = Cache()
        self.latest: Specialization | None = None
        self._candidates: Cache[tuple[Specialization, ...]] = Cache()  # an index into the cache, by sizes

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], read: CallReader) -> Any:
        try:
            found = self.latest
            if found is None or (arrays := found.guard(args, kwargs)) is None:
                found, arrays = self._find(args, kwargs, read)
                self.latest = found
            return found.rebuild(found.compiled.build.run(*arrays))
        except (MemoryError, RecursionError) as error:
            raise_past_limit("run this program", error)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], read: CallReader) -> Found:
        sizes = tuple([x.shape for x in args if type(x) is np.ndarray])
        candidates = self._candidates.get(sizes, ())
        for candidate in candidates:
            if (arrays := candidate.guard(args, kwargs)) is not None:
                return candidate, arrays
        call = read(args, kwargs)
        found = self._look_up(call)
        if found.has_guard and (arrays := found.guard(args, kwargs)) is not None:
            self._candidates.pop(sizes, None)
            self._candidates.put(sizes, (found, *candidates[: _CANDIDATES - 1]))
            return found, arrays
        return found, found.intake.arrays(call.leaves, range(len(call.leaves)))

    def _look_up(self, call: Call) -> Specialization:
        """A guard is written at the second call, so that a function that runs once never pays for it."""
        found = self.specializations.get(call.key)
        if found is None:
            if len(self.specializations) >= CAPACITY:
                self._candidates.clear()  # or they would keep alive the one that is about to be dropped
            return self.specializations.put(call.key, call.specialize())
        if not found.has_guard:
            found.guard = call.write_guard(found)
        return found


class DispatcherByState:
    """For a mutable object that is called, such as a dataclass: each state that it is in has its own traces."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._dispatchers: Cache[Dispatcher] = Cache()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], read: CallReader) -> Any:
        key = state_key(self._owner)
        dispatcher = self._dispatchers.get(key) or self._dispatchers.put(key, Dispatcher())
        return dispatcher.run(args, kwargs, read)
