"""What a script's main thread is doing, as its stack shows, and for which of the user's lines."""

from __future__ import annotations

from types import FrameType

from ....ir.support.frames import StackFrame, is_users

ACTIVITIES = IMPORTING, TRACING, COMPILING, RUNNING = "importing", "tracing", "compiling", "running"

# By how the name of one of JAX's functions starts. To lower a trace is the first part of compiling it.
_OF_JAX = {
    "trace_to_jaxpr": TRACING,
    "lower_sharding_computation": COMPILING,
    "lower_jaxpr_to_module": COMPILING,
    "_cached_compilation": COMPILING,
    "from_hlo": COMPILING,
}


def _activity_of(frame: FrameType) -> str | None:
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("importlib._bootstrap"):
        return IMPORTING
    if module.startswith("jax._src"):
        return next((what for start, what in _OF_JAX.items() if frame.f_code.co_name.startswith(start)), None)
    return None


def observed(frame: FrameType | None) -> tuple[str, StackFrame | None]:
    """The activity, and the innermost line of the user's. Whatever compiling needs is part of it, even an import."""
    activity = None
    line = None
    while frame is not None:
        here = StackFrame(frame.f_code.co_filename, frame.f_lineno or 0)
        if line is None and is_users(here) and not here.file.startswith("<"):  # as in code that a library wrote
            line = here
        found = _activity_of(frame)
        activity = found if found == COMPILING else activity or found
        frame = frame.f_back
    return activity or RUNNING, line
