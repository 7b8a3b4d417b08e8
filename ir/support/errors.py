"""Errors for users' mistakes, and the source locations that they point at."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_OURS = (*(os.path.join(_ROOT, folder, "") for folder in ("ir", "passes", "runtime", "frontend")), "<minormajor")
_PLUMBING = ("contextlib", "functools", "optree", "numpy", "jax")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal or end a comment."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Location(NamedTuple):
    """Where an instruction came from. The last two fields are HLO's op metadata."""

    file: str = ""
    line: int = 0
    column: int = 0
    op_type: str = ""
    op_name: str = ""

    def __str__(self) -> str:
        if not self.file:
            return printable(self.op_name) or "an unknown line"
        return f"{printable(self.file)}:{self.line}" + (f":{self.column}" if self.column else "")


NOWHERE = Location()


def is_users_frame(frame: FrameType) -> bool:
    if frame.f_code.co_filename.startswith(_OURS):
        return False
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING


def user_location() -> Location:
    """The innermost frame that is the user's own."""
    frame = sys._getframe(1)
    while frame is not None:
        if is_users_frame(frame):
            return Location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return NOWHERE


class Error(Exception):
    """A mistake in what minormajor was given. The message names the cause and the user's line."""

    def __init__(self, cause: str, at: Location | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.location = at if at and at.file else user_location()

    def __str__(self) -> str:
        cause = "\n".join(map(printable, self.cause.split("\n")))
        return f"{cause}\n  at {self.location}" if self.location.file else cause


class BadValue(Error, ValueError):
    """The right kind of thing with the wrong content."""


class BadType(Error, TypeError):
    """The wrong kind of thing."""


class BadShape(Error, ValueError, TypeError):
    """Operands that do not fit an op. NumPy users expect a ValueError here, and JAX users a TypeError."""


class BadIndex(BadValue, IndexError):
    """An index or an axis that cannot apply."""


class Unsupported(BadValue, NotImplementedError):
    """A valid program that minormajor does not run."""


class TooLarge(BadValue, MemoryError):
    """Past a stated limit, or past this machine's memory."""


def require(condition: object, cause: str, *values: object) -> None:
    """Refuse operands unless `condition` holds. `values` fill the `{}` of `cause`, and are formatted only then."""
    if not condition:
        raise BadShape(cause.format(*values))


def blame(error: Error, location: Location) -> None:
    """Point `error` at this line instead, if it is known."""
    if location.file:
        error.location = location


def about(subject: str, error: Error) -> Error:
    """An error of the same kind, whose message starts with what it concerns."""
    return type(error)(f"{subject}: {error.cause}")


def hint_for_jax(value: object) -> str:
    """The end of a message that refuses `value`, if it is a tracer, a key's type or a pytree that only JAX knows."""
    if (jax := sys.modules.get("jax")) is None:
        return ""
    is_jaxs = type(value).__module__.partition(".")[0] in ("jax", "jaxlib")
    is_pytree = not isinstance(value, tuple | list | dict | None) and not jax.tree_util.all_leaves([value])
    return "\nFor JAX code, use minormajor.jax.jit in place of mm.jit." if is_jaxs or is_pytree else ""
