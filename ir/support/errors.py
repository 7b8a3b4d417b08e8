"""Errors for users' mistakes, and the source locations that they point at."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple, Self

from . import scopes
from .frames import OURS, StackFrame, path_in_library, telling_frame, traced_frames

_PLUMBING = ("contextlib", "functools", "optree", "numpy", "jax")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal or end a comment."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class _LocationFields(NamedTuple):
    file: str = ""
    line: int = 0
    column: int = 0
    op_type: str = ""
    op_name: str = ""


class Location(_LocationFields):
    """Where an instruction came from: the user's line, and HLO's op metadata.

    It is a tuple of those five fields. The chain of callers lies beside them, and is neither compared nor saved.
    """

    frames: tuple[StackFrame, ...] = ()  # innermost first; empty where only the one line is known

    @property
    def library(self) -> StackFrame | None:
        """The line inside an installed library, such as Flax, that the user's line led to."""
        inner = list(itertools.takewhile(lambda frame: frame[:2] != self[:2], self.frames))
        return telling_frame(inner) if inner else None

    @functools.cached_property
    def layer(self) -> str:
        """The named scopes around the op, such as "Block_1/Dense_0"."""
        return scopes.layer_in(self.op_name)

    @property
    def is_backward(self) -> bool:
        """Whether the op belongs to a gradient's backward pass."""
        return scopes.is_backward(self.op_name)

    def _replace(self, /, **fields: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        changed = super()._replace(**fields)
        if self.frames and changed[:2] == self[:2]:
            changed.frames = self.frames
        return changed

    def __str__(self) -> str:
        if not self.file:
            return printable(self.op_name) or "an unknown line"
        return f"{printable(self.file)}:{self.line}" + (f":{self.column}" if self.column else "")


NOWHERE = Location()


def location_in(frames: tuple[StackFrame, ...], op_type: str = "", op_name: str = "") -> Location:
    """Of a chain of callers, innermost first."""
    if not frames:
        return Location(op_type=op_type, op_name=op_name)
    location = Location(*telling_frame(frames)[:3], op_type, op_name)
    location.frames = frames
    return location


def called_from(call: Location, inner: Location) -> Location:
    """Where an op of a function lies, once the function is inlined at `call`."""
    op_name = scopes.joined(call.op_name, inner.op_name)
    if not inner.file:
        return call if op_name == call.op_name else call._replace(op_name=op_name)
    if inner.frames and call.file:
        return location_in(inner.frames + (call.frames or (StackFrame(*call[:3]),)), inner.op_type, op_name)
    return inner._replace(op_name=op_name)


def with_metadata(location: Location, fields: Mapping[str, Any] | None) -> Location:
    """With the fields that `mm.metadata` asks for. A name that the user gives is a layer's, to its last word."""
    if not fields:
        return location
    changed = location._replace(**fields)
    if "op_name" in fields:
        changed.layer = fields["op_name"]
    return changed


def is_users_frame(frame: FrameType) -> bool:
    if frame.f_code.co_filename.startswith(OURS):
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


def traced_location() -> Location:
    """For an op that is being traced. The callers are looked at only where a library made it."""
    location = user_location()
    return location_in(traced_frames(_stack())) if path_in_library(location.file) else location


def _stack() -> Iterator[StackFrame]:
    frame = sys._getframe(1)
    while frame is not None:
        if is_users_frame(frame) or frame.f_code.co_filename.startswith(OURS):
            yield StackFrame(frame.f_code.co_filename, frame.f_lineno, 0, frame.f_code.co_qualname)
        frame = frame.f_back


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
