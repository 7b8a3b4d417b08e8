"""`jax.jit` does everything but run the code. It traces a function that only calls the user's, under a marked name.

Every transformation of JAX's turns a call of a jitted function into other such calls, and keeps its name. So the mark
is all that it takes to find the function in the lowered program, whatever has been done to it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend import source_info_util

from ....ir.support.hooks import PyFunction
from . import hook
from .segments import MARK

hook.install()
source_info_util.register_exclusion(__file__)

Statics = tuple[Any, Any]  # the numbers and the names of the static arguments, as they were given


def _name_of(function: PyFunction) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", "<unnamed function>")


class _Caller:
    """What JAX traces in place of a function, and so the key of its caches.

    There is one for as long as the function lives, so that `jit(f)(x)` compiles once however often it is written.
    It must not keep the function alive in turn. Whatever `jit` gives does that.
    Those of equal functions are equal, since each `model.apply` is a new object.
    """

    __slots__ = ("__name__", "__weakref__", "_function", "_hash", "_statics")

    def __init__(self, function: Callable[[], Any], statics: Statics) -> None:
        self.__name__ = _name_of(function())
        self._function = function
        self._statics = statics
        self._hash = hash(function())  # kept, since a cache may ask again when the function has gone

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Caller) or (self._hash, self._statics) != (other._hash, other._statics):
            return False
        mine = self.__wrapped__
        return self is other or (mine is not None and bool(mine == other.__wrapped__))

    @property
    def __wrapped__(self) -> PyFunction:
        """Where JAX finds the signature and the source line."""
        return self._function()

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _owning_caller, (self.__wrapped__, self._statics)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__

        @functools.wraps(function, assigned=(), updated=())
        def marked(*args: Any, **kwargs: Any) -> Any:  # a new one each time, so that `clear_cache` forgets it too
            return function(*args, **kwargs)

        marked.__name__ = MARK + self.__name__
        numbers, names = self._statics
        return jax.jit(marked, static_argnums=numbers, static_argnames=names)(*args, **kwargs)


def _owning_caller(function: PyFunction, statics: Statics) -> _Caller:
    return _Caller(lambda: function, statics)


_callers: dict[int, dict[Statics, _Caller]] = {}  # by the id of a living function


def _caller_of(function: PyFunction, statics: Statics) -> _Caller:
    try:
        reference = weakref.ref(function)
    except TypeError:
        return _owning_caller(function, statics)
    if id(function) not in _callers:
        weakref.finalize(function, _callers.pop, id(function), None).atexit = False
    return _callers.setdefault(id(function), {}).setdefault(statics, _Caller(reference, statics))


def _frozen(value: Any) -> Any:
    is_several = isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1)
    return tuple(value) if is_several else value


def _is_hashable(function: PyFunction) -> bool:
    try:
        hash(function)
    except TypeError:
        return False
    return True


def _pass_off_as(jitted: Any, function: PyFunction) -> None:
    """Make what `jax.jit` gave look as if it had been given this function. It and its copies keep that alive."""
    its_own = {name: value for name, value in vars(jitted).items() if not name.startswith("__")}
    functools.update_wrapper(jitted, function)
    vars(jitted).update(its_own)  # the function may be a jitted one, with fields of the same names
    getattr(jitted, "_cache_miss", jitted).function = function


def jit(function: PyFunction, /, *, static_argnums: Any, static_argnames: Any, **options: Any) -> Any:
    if not callable(function) or not _is_hashable(function):  # JAX says what is wrong
        return jax.jit(function, static_argnums=static_argnums, static_argnames=static_argnames, **options)
    numbers, names = statics = _frozen(static_argnums), _frozen(static_argnames)
    jitted = jax.jit(_caller_of(function, statics), static_argnums=numbers, static_argnames=names, **options)
    _pass_off_as(jitted, function)
    return jitted
