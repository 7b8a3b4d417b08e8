"""Python files that give the command line the user's own ops, passes and targets."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from ...ir.plan.target import Target
from ...ir.support.errors import BadValue, Error, Location
from ...ir.support.files import accessing
from ...passes.pipeline import PASSES, PIPELINE, Pass

ALL_OURS = "default"  # among the names of passes


class Definitions:
    """What the files define, by name. Ops register themselves as the files run."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._passes: dict[str, Sequence[Any]] = {**{name: [name] for name in PASSES}, ALL_OURS: PIPELINE}
        self._targets: dict[str, Target] = {}
        for path in paths:
            for name, value in _run(path).items():
                if isinstance(value, Pass):
                    self._passes[name] = [value]
                elif isinstance(value, Target):
                    self._targets |= {name: value, value.name: value}

    def passes(self, names: Sequence[str] | None) -> list[Any] | None:
        for name in names or ():
            if name not in self._passes:
                raise BadValue(f"there is no pass called {name!r}; there are {', '.join(self._passes)}")
        return None if names is None else [stage for name in names for stage in self._passes[name]]

    def target(self, name: str | None) -> Target | str | None:
        return self._targets.get(name or "", name)


def _run(path: str) -> dict[str, Any]:
    with accessing(path, "read") as file:
        file.read_bytes()
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))  # as for a script, so that it finds its neighbours
    try:
        return runpy.run_path(path)
    except Error:
        raise
    except Exception as error:
        raise as_users_mistake(error, [path]) or BadValue(f"{path} did not run: {error}") from error


def as_users_mistake(error: Exception, paths: Sequence[str]) -> Error | None:
    """An exception that came through one of these files, told with its line there."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in paths]
    if not frames:
        return None
    cause = ": ".join([*getattr(error, "__notes__", ()), type(error).__name__, str(error)])
    return BadValue(cause, Location(frames[-1].filename, frames[-1].lineno or 0))
