"""Our namespaces, each of which takes the names that it lacks from one of JAX's when they are first asked for."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from ....ir.support.hooks import Hook
from . import dispatch
from .delegated import DelegatedObject, delegated, has_methods

run_eagerly = Hook()  # (a function that calls JAX, its name) -> its result, with our arrays in the place of JAX's

_PACKAGE = __name__.partition(".")[0]
_ONLY_IN_JAX = ("nn", "random", "scipy")
# These of `jax.numpy` are NumPy's own but for their results' class. They read, write or print, so no trace holds them.
_NUMPYS = {
    "array_repr",
    "array_str",
    "get_printoptions",
    "iterable",
    "printoptions",
    "save",
    "savez",
    "set_printoptions",
}
_READERS = {"from_dlpack", "frombuffer", "fromfile", "fromiter", "fromstring", "load"}
_INDEXED = {"c_", "mgrid", "ogrid", "r_"}
_KEY_MAKERS = {"key", "wrap_key_data"}


class Finder:
    """Makes `minormajor.a.b` importable where JAX has the module `jax.a.b`."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, path = name.partition(".")
        parent, _dot, child = path.rpartition(".")
        if package != _PACKAGE or path.partition(".")[0] not in ("numpy", *_ONLY_IN_JAX):
            return None
        if parent and child not in _submodules(parent):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # pyright: ignore[reportArgumentType]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        module.__doc__ = f"`jax.{path}` with 64-bit types: recorded inside a trace, and computed at once outside one."
        vars(module).update(delegating(module.__name__, path))


def _theirs(path: str) -> ModuleType:
    return importlib.import_module(f"jax.{path}")


@functools.cache
def _submodules(path: str) -> frozenset[str]:
    return frozenset(found.name for found in pkgutil.iter_modules(getattr(_theirs(path), "__path__", [])))


def delegating(module_name: str, path: str) -> dict[str, Any]:
    """The `__getattr__` and `__dir__` of a module of ours that mirrors `jax.<path>`.

    Where the module has an `__all__`, that stays its own names, so that `import *` loads no JAX.
    """
    module = sys.modules[module_name]
    if own := vars(module).get("__all__", []):
        dispatch.NAMESPACES[f"jax.{path}"] = module

    def names() -> list[str]:
        return sorted({*own, *(name for name in (*dir(_theirs(path)), *_submodules(path)) if name[0] != "_")})

    def find(name: str) -> Any:
        if name == "__all__":
            return names()
        if name.startswith("_") or not (name in _submodules(path) or hasattr(_theirs(path), name)):
            raise AttributeError(f"module '{_PACKAGE}.{path}' has no attribute {name!r}", name=name, obj=module)
        return vars(module).setdefault(name, _ours(path, name))

    return {"__getattr__": find, "__dir__": names}


def _ours(path: str, name: str) -> Any:
    """What stands for one of JAX's names. Types, enumerations and constants stand for themselves."""
    if name in _submodules(path):
        return importlib.import_module(f"{_PACKAGE}.{path}.{name}")
    theirs = getattr(_theirs(path), name)
    if path == "numpy" and name in _NUMPYS:
        return getattr(np, name)
    if path == "numpy" and name in _INDEXED:
        return DelegatedObject(theirs)
    if inspect.isclass(theirs):
        return DelegatedObject(theirs) if path.startswith("scipy") and has_methods(theirs) else theirs
    if not callable(theirs) or type(theirs).__module__ == "typing":
        return theirs
    if path == "random" and name in _KEY_MAKERS:
        theirs = _giving_bits(theirs)
    function = _reading(theirs) if path == "numpy" and name in _READERS else delegated(theirs)
    function.__module__ = f"{_PACKAGE}.{path}"  # where pickle looks for it
    function.__name__ = function.__qualname__ = name
    return function


def _giving_bits(make_key: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(make_key)(lambda *args, **kwargs: _theirs("random").key_data(make_key(*args, **kwargs)))


def _reading(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def read(*args: Any, **kwargs: Any) -> Any:
        if dispatch.goes_to_jax(args):
            return theirs(*args, **kwargs)
        return run_eagerly(lambda: theirs(*args, **kwargs), theirs.__name__)

    return read
