"""The path of every call, of a jit function or an executable: find its specialization, and run that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .cache import Cache
from .specialization import Guard, Specialization

# The guards that are tried before a key is made. One that fails takes some 0.4 µs, and a key at least 2.
_RECENT = 4


class Call(NamedTuple):
    """One call, as the slow path reads it."""

    key: Hashable
    leaves: Sequence[Any]
    specialize: Callable[[], Specialization]
    write_guard: Callable[[Specialization], Guard]


Read = Callable[[tuple[Any, ...], dict[str, Any]], Call]


class Dispatcher:
    """Threads share it with no lock: each change is one assignment, and the worst that a race does is compile twice."""

    def __init__(self) -> None:
        self.specializations: Cache[Specialization] = Cache()
        self.latest: Specialization | None = None
        self._recent: tuple[tuple[Guard, Specialization], ...] = ()

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], read: Read) -> Any:
        for guard, specialization in self._recent:  # noqa: B007 (it is used after the loop)
            if (arrays := guard(args, kwargs)) is not None:
                break
        else:
            specialization, arrays = self._look_up(read(args, kwargs), args, kwargs)
        self.latest = specialization
        return specialization.rebuild(specialization.compiled.build.run(*arrays))

    def _look_up(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Specialization, Sequence[Any]]:
        found = self.specializations.get(call.key) or self.specializations.put(call.key, call.specialize())
        if found.guard is None and found.was_called:
            found.guard = call.write_guard(found)
        found.was_called = True
        if found.guard is not None and (arrays := found.guard(args, kwargs)) is not None:
            self._recent = ((found.guard, found), *self._recent[: _RECENT - 1])
            return found, arrays
        return found, found.intake.arrays(call.leaves, range(len(call.leaves)))
