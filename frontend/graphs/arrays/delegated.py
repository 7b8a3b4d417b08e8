"""The functions and objects that we delegate to JAX, as users get them. Nothing here loads JAX before a call."""

from __future__ import annotations

import functools
import inspect
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np

from .dispatch import delegate, goes_to_jax, hand_over

_UFUNC_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_UFUNC_FACTS = ("identity", "nargs", "nin", "nout")


def call(theirs: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_pure: bool = True) -> Any:
    """Call JAX's function on our values. One that is not pure holds the user's code, so its trace is not kept."""
    args = tuple(map(_unwrapped, args))
    if goes_to_jax(args, kwargs):
        return hand_over(theirs, args, kwargs)
    result = delegate(theirs, args, kwargs, is_pure)
    return tuple(map(_wrapped, result)) if type(result) is tuple else _wrapped(result)


def delegated(theirs: Callable[..., Any], is_pure: bool = True) -> Callable[..., Any]:
    """A function with the name, the signature and the documentation of JAX's."""

    @functools.wraps(theirs, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return call(theirs, args, kwargs, is_pure)

    return function


def _delegated_later(path: str) -> Callable[..., Any]:
    """The function that JAX has at a path such as "jax.numpy:add.reduce"."""
    find = functools.cache(lambda: pkgutil.resolve_name(path))

    def function(*args: Any, **kwargs: Any) -> Any:
        return call(find(), args, kwargs)

    function.__name__ = function.__qualname__ = path.rpartition(".")[2]
    return function


def make_ufuncs(*functions: Callable[..., Any]) -> None:
    """Give each of these functions of `mnp` the methods and the attributes of its namesake."""
    for function in functions:
        name = function.__name__
        vars(function).update({method: _delegated_later(f"jax.numpy:{name}.{method}") for method in _UFUNC_METHODS})
        vars(function).update({fact: getattr(getattr(np, name), fact) for fact in _UFUNC_FACTS})


def delegated_method(name: str) -> Callable[..., Any]:
    """A method of JAX's arrays."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return delegated(method)


class DelegatedObject:
    """An object of JAX's that has behaviour, such as `mgrid`, a `gaussian_kde` or the pullback that `vjp` gives.

    Its arrays are ours. Each use hands it to JAX as one more argument.
    """

    def __init__(self, theirs: Any) -> None:
        self.__wrapped__ = theirs
        self.__doc__ = theirs.__doc__

    def __repr__(self) -> str:
        return f"<delegated {self.__wrapped__!r}>"

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = inspect.getattr_static(self.__wrapped__, name)
        if inspect.isclass(self.__wrapped__):
            return _wrapped(getattr(self.__wrapped__, name))
        if callable(member):
            return functools.partial(delegated_method(name), self)
        return call(getattr, (self, name), {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call(operator.call, (self, *args), kwargs)

    def __getitem__(self, index: Any) -> Any:
        return call(operator.getitem, (self, index), {})

    def __mul__(self, other: Any) -> Any:
        return call(operator.mul, (self, other), {})

    def __len__(self) -> int:
        return call(len, (self,), {})

    def __iter__(self) -> Any:
        return (self[at] for at in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(_unwrapped(value), self.__wrapped__)


def has_methods(kind: type) -> bool:
    """Whether a class of JAX's is more than a record."""
    members = (value for name, value in vars(kind).items() if name == "__call__" or not name.startswith("_"))
    return kind.__module__.startswith("jax.") and any(map(inspect.isfunction, members))


def _wrapped(result: Any) -> Any:
    is_function = callable(result) and not inspect.isclass(result)
    is_object = isinstance(result, tuple) and has_methods(type(result))
    return DelegatedObject(result) if is_function or is_object else result


def _unwrapped(value: Any) -> Any:
    return value.__wrapped__ if type(value) is DelegatedObject else value
