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

from ....ir.module import Module
from ....ir.program.trace import Node, Tracer
from ...graphs import lax, numpy
from ...graphs.arrays import dispatch
from .functions import Borrowed, borrowed, borrowed_later, borrowed_method, call, has_methods
from .modules import call_module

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
_UFUNCS = (
    "add bitwise_and bitwise_or bitwise_xor logaddexp logaddexp2 logical_and logical_or logical_xor maximum minimum "
    "multiply negative subtract"
)
_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_UFUNC_FACTS = ("identity", "nargs", "nin", "nout")
_ARRAY_METHODS = ("argpartition", "byteswap", "choose", "compress")


def install() -> list[ModuleType]:
    """Complete `mnp`, `lax`, arrays and modules, without loading JAX. Gives `nn`, `random` and `scipy`."""
    dispatch.borrow_with(call)
    Module.__call__ = call_module  # pyright: ignore[reportAttributeAccessIssue]
    for name in _UFUNCS.split():
        for method in _UFUNC_METHODS:
            setattr(getattr(numpy, name), method, borrowed_later(f"jax.numpy:{name}.{method}"))
        for fact in _UFUNC_FACTS:
            setattr(getattr(numpy, name), fact, getattr(getattr(np, name), fact))
    for name in _ARRAY_METHODS:
        for kind in (Tracer, Node):
            setattr(kind, name, borrowed_method(name))
    for path, module in {"numpy": numpy, "lax": lax, "lax.linalg": lax.linalg}.items():
        _complete(module, path)
        sys.modules[f"{_PACKAGE}.{path}"] = module
    sys.meta_path.insert(0, _Finder())
    return [importlib.import_module(f"{_PACKAGE}.{name}") for name in _ONLY_IN_JAX]


class _Finder:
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
        _complete(module, path)


def _theirs(path: str) -> ModuleType:
    return importlib.import_module(f"jax.{path}")


@functools.cache
def _submodules(path: str) -> frozenset[str]:
    return frozenset(found.name for found in pkgutil.iter_modules(getattr(_theirs(path), "__path__", [])))


def _complete(module: ModuleType, path: str) -> None:
    """Where the module has an `__all__`, that stays its own names, so that `import *` loads no JAX."""
    own = vars(module).get("__all__", [])

    def names() -> list[str]:
        return sorted({*own, *(name for name in (*dir(_theirs(path)), *_submodules(path)) if name[0] != "_")})

    def find(name: str) -> Any:
        if name == "__all__":
            return names()
        if name.startswith("_") or not (name in _submodules(path) or hasattr(_theirs(path), name)):
            raise AttributeError(f"module '{_PACKAGE}.{path}' has no attribute {name!r}", name=name, obj=module)
        return vars(module).setdefault(name, _ours(path, name))

    vars(module).update(__getattr__=find, __dir__=names)


def _ours(path: str, name: str) -> Any:
    """What stands for one of JAX's names. Types, enumerations and constants stand for themselves."""
    if name in _submodules(path):
        return importlib.import_module(f"{_PACKAGE}.{path}.{name}")
    theirs = getattr(_theirs(path), name)
    if path == "numpy" and name in _NUMPYS:
        return getattr(np, name)
    if path == "numpy" and name in _INDEXED:
        return Borrowed(theirs)
    if inspect.isclass(theirs):
        return Borrowed(theirs) if path.startswith("scipy") and has_methods(theirs) else theirs
    if not callable(theirs) or type(theirs).__module__ == "typing":
        return theirs
    if path == "random" and name in _KEY_MAKERS:
        theirs = _giving_bits(theirs)
    function = _reading(theirs) if path == "numpy" and name in _READERS else borrowed(theirs)
    function.__module__ = f"{_PACKAGE}.{path}"  # where pickle looks for it
    function.__name__ = function.__qualname__ = name
    return function


def _giving_bits(make_key: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(make_key)(lambda *args, **kwargs: _theirs("random").key_data(make_key(*args, **kwargs)))


def _reading(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def read(*args: Any, **kwargs: Any) -> Any:
        from . import calls

        if dispatch.goes_to_jax(args):
            return theirs(*args, **kwargs)
        return calls.on_concrete_values(lambda: theirs(*args, **kwargs), theirs.__name__)

    return read
