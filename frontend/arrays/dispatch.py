"""Where a call of `mnp` or `lax` goes: into the active trace, through a trace of its own that runs at once, or to JAX.

So every function is written once, on tracers, and has the same types and roundings inside `jit` and outside.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import optree

from ...ir.core.interpreter import evaluate
from ...ir.core.registry import handler
from ...ir.program.constants import Constants
from ...ir.program.trace import Node, Trace, Tracer, instruction_of
from ...ir.support.context import setting
from ...ir.support.errors import BadIndex, BadType, BadValue, Error, TooLarge, Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = __name__.partition(".")[0]
_MISTAKES = {
    IndexError: BadIndex,
    TypeError: BadType,
    ValueError: BadValue,
    ArithmeticError: BadValue,
    AttributeError: BadType,
    RecursionError: TooLarge,
}
_NAMESPACES: dict[str, ModuleType] = {}  # ours, by the path of the one in JAX
Watcher = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any], Any], None]
_jax_watcher: ContextVar[Watcher | None] = ContextVar("jax_watcher", default=None)


def to_jax(watcher: Watcher = lambda *_: None) -> contextlib.AbstractContextManager[None]:
    """Hand every call that no trace of ours records to the JAX function of the same name.

    `watcher` then sees our function, the call's arguments and keywords, and JAX's result.
    """
    return setting(_jax_watcher, watcher)


def public(function: Function, name: str | None = None, *, partial: bool = False, under_jax: Any = None) -> Function:
    """Make a function on tracers one of `mnp` or `lax`. Unless it is `partial`, it refuses unknown sizes."""
    function.__name__ = function.__qualname__ = name or function.__name__

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if isinstance(handler.get(), Trace):
                if not partial:
                    _require_static(function, (*args, *kwargs.values()))
                return function(*args, **kwargs)
            if (watcher := _jax_watcher.get()) is None:
                return traced_or_at_once(function, *args, **kwargs)
        except tuple(_MISTAKES) as error:
            if isinstance(error, Error) or from_users_code(error):
                raise
            kind = next(ours for theirs, ours in _MISTAKES.items() if isinstance(error, theirs))
            raise kind(f"{function.__name__}: {error}") from error
        keywords = {key: _for_jax(value) for key, value in kwargs.items()}
        result = (under_jax or _namesake(call))(*map(_for_jax, args), **keywords)
        watcher(function, args, kwargs, result)
        return result

    return exported(call)  # pyright: ignore[reportReturnType]


def polymorphic(function: Function, name: str | None = None) -> Function:
    """A public function that infers through unknown sizes and ranks."""
    return public(function, name, partial=True)


def exported(thing: Function) -> Function:
    """Mark a function or a class that has a namesake in JAX."""
    thing._exported = True  # pyright: ignore[reportFunctionMemberAccess]
    return thing


def mirror(module_name: str, jax_path: str) -> None:
    """Declare that one of our modules stands for this one of JAX's, name by name."""
    _NAMESPACES[jax_path] = sys.modules[module_name]


def traced_or_at_once(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on tracers. Outside a trace it gets one of its own, and its results are new arrays."""
    if isinstance(handler.get(), Trace):
        return function(*args, **kwargs)
    constants = Constants(borrows=True, watches=any(map(_calls_back, (*args, *kwargs.values()))))
    with Trace(constants=constants).active() as trace:
        leaves, tree = optree.tree_flatten(function(*args, **kwargs))
        computation = trace.finish(tuple(leaf for leaf in leaves if isinstance(leaf, Tracer)))
    arrays = (np.array(value, order="C") for value in evaluate(computation, ()))
    return tree.unflatten(next(arrays) if isinstance(leaf, Tracer) else leaf for leaf in leaves)


def _calls_back(argument: Any) -> bool:
    """Whether it is a function or a list with one, through which the user's code may write to an array in mid-trace."""
    parts = argument if isinstance(argument, tuple | list) else [argument]
    return any(callable(part) and not isinstance(part, type) for part in parts)


def _require_static(function: Callable[..., Any], values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Tracer | Node):
            if not instruction_of(value).shape.is_static:
                shape = instruction_of(value).shape
                raise Unsupported(f"{function.__name__} has no rule for the partial shape {shape}: give it every size")
        elif isinstance(value, tuple | list | dict):
            _require_static(function, value.values() if isinstance(value, dict) else value)


def from_users_code(error: BaseException) -> bool:
    """Whether a function that the user gave us, such as a loop's body, raised it. Then it passes unchanged."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] not in (_PACKAGE, "numpy", "ml_dtypes", "optree", "enum") for module in modules)


def _is_exported(value: Any) -> bool:
    return callable(value) and getattr(value, "_exported", False) is True


def _namesake(ours: Any) -> Any:
    path = next(path for path, namespace in _NAMESPACES.items() if vars(namespace).get(ours.__name__) is ours)
    theirs = getattr(importlib.import_module(path), ours.__name__, None)
    if theirs is None:
        raise Unsupported(f"this version of JAX has no {path}.{ours.__name__} to compare with")
    return theirs


def _for_jax(value: Any) -> Any:
    """JAX knows its own reducers by identity, and its dimension numbers and enumerations by class."""
    if _is_exported(value):
        return _namesake(value)
    if _is_exported(type(value)):
        theirs = _namesake(type(value))
        return getattr(theirs, value.name) if isinstance(value, enum.Enum) else theirs(*value)
    return value
