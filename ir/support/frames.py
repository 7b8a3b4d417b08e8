"""The frames of a chain of callers, and which of them to show as the source line."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
OURS = (*(os.path.join(_ROOT, folder, "") for folder in ("ir", "passes", "runtime", "frontend")), "<minormajor")

# Only the path can tell, since a dump's files are on another machine.
_INSTALLED = re.compile(r"(?:.*/(?:site-packages|dist-packages|third_party/py|lib/python[\d.]+t?)/|<frozen )(.+)")
# Their lines are shared by all models, and so say less than those of an installed model that calls them.
_TOOLKITS = ("chex", "einops", "equinox", "flax", "haiku", "jax", "jaxtyping", "keras", "optax")


class StackFrame(NamedTuple):
    file: str
    line: int
    column: int = 0
    function: str = ""


@functools.lru_cache(maxsize=4096)
def path_in_library(file: str) -> str:
    """Such as "flax/linen/linear.py"; or "", if the file is not an installed library's."""
    match = _INSTALLED.match(file.replace("\\", "/"))
    return match[1] if match else ""


def is_users(frame: StackFrame) -> bool:
    return not frame.file.startswith(OURS) and not path_in_library(frame.file)


def traced_frames(frames: Iterable[StackFrame]) -> tuple[StackFrame, ...]:
    """A stack, innermost first, without our own frames. It ends where the user's code asked us for the trace."""
    kept: list[StackFrame] = []
    has_users = False
    for frame in frames:
        if not frame.file.startswith(OURS):
            kept.append(frame)
            has_users = has_users or is_users(frame)
        elif has_users:
            break
    return tuple(kept)


def telling_frame(frames: Sequence[StackFrame]) -> StackFrame:
    """The innermost frame of the user's own; or else of an installed model; or else of a toolkit."""
    for frame in frames:
        if not path_in_library(frame.file):
            return frame
    models = (frame for frame in frames if _is_installed_model(frame.file))
    return next(models, frames[0])


def _is_installed_model(file: str) -> bool:
    return "-packages" in file and path_in_library(file).partition("/")[0] not in _TOOLKITS
