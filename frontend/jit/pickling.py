"""Pickling a function whose name a decorator has taken.

Pickle stores a function as its name, but under `@mm.jit def f` the name `f` leads to the jit function. So it gets a
twin of the plain function, named `f.__twin__`. Picklers that store code, such as cloudpickle, store the twin's.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

DOTTED_NAMES_FROM = 4  # the protocol; an earlier one would store the jit function on the way to its twin
_SUFFIX = ".__twin__"


def bearer_of_name(fn: Callable[..., Any]) -> Any:
    """What the name of a function, or of a twin's original, leads to; None if nothing."""
    path = getattr(fn, "__qualname__", "").removesuffix(_SUFFIX).split(".")
    module = sys.modules.get(getattr(fn, "__module__", ""))
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)


def twin_of(fn: types.FunctionType) -> types.FunctionType:
    twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    twin.__kwdefaults__ = fn.__kwdefaults__
    twin.__dict__.update(fn.__dict__)
    twin.__module__ = fn.__module__
    twin.__qualname__ = fn.__qualname__.removesuffix(_SUFFIX) + _SUFFIX
    return twin
