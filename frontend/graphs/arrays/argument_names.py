"""How a user spells each array among a function's arguments."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from ....ir.program.program import ArgumentName


def argument_names(function: Callable[..., Any], paths: Iterable[tuple[int | str, str]]) -> tuple[ArgumentName, ...]:
    """A path is an argument's position or keyword, and the code that leads on to a leaf: `(0, "['w']")`."""
    named, rest = _positional_names(function)

    def name(key: int | str) -> str:
        if isinstance(key, str):
            return key
        return named[key] if key < len(named) else f"{rest}[{key - len(named)}]"

    return tuple(ArgumentName(name(key) + double_quoted(path), key) for key, path in paths)


def double_quoted(code: str) -> str:
    return re.sub(r"""\[\\?'([^'"\\]*)\\?'\]""", r'["\1"]', code)


def _positional_names(function: Callable[..., Any]) -> tuple[list[str], str]:
    """The names of the positional parameters, and that of `*args`."""
    with contextlib.suppress(ValueError, TypeError):  # a built-in function may have no signature
        parameters = inspect.signature(function).parameters.values()
        named = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        return named, next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "args")
    return [], "args"
