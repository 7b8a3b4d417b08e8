"""`jax.jit` does everything but run the code. It traces a function that only calls the user's, under a marked name."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax

from ..bridge import jit_internals
from .compiling import compile_or_warn

jit_internals.take_over_marked(compile_or_warn)
jit_internals.hide_from_tracebacks(__file__)

Function = Callable[..., Any]
Statics = tuple[Any, Any]  # the numbers and the names of the static arguments, as they were given


class _Caller:
    """What JAX traces in place of a function, and so the key of its caches.

    There is one for as long as the function lives, so that `jit(f)(x)` compiles once however often it is written.
    It must not keep the function alive in turn. Whatever `jit` gives does that.
    Those of equal functions are equal, since each `model.apply` is a new object.
    """

    __slots__ = ("__name__", "__weakref__", "_function", "_hash", "_statics")

    def __init__(self, function: Callable[[], Any], statics: Statics) -> None:
        self.__name__ = jit_internals.name_of(function())
        self._function = function
        self._statics = statics
        try:
            self._hash = hash(function())  # kept, since a cache may ask again when the function has gone
        except TypeError:
            self._hash = id(self)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Caller) or (self._hash, self._statics) != (other._hash, other._statics):
            return False
        mine = self.__wrapped__
        return self is other or (mine is not None and bool(mine == other.__wrapped__))

    @property
    def __wrapped__(self) -> Function:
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

        marked.__name__ = jit_internals.MARK + self.__name__
        numbers, names = self._statics
        return jax.jit(marked, static_argnums=numbers, static_argnames=names)(*args, **kwargs)


def _owning_caller(function: Function, statics: Statics) -> _Caller:
    return _Caller(lambda: function, statics)


_callers: dict[int, dict[Statics, _Caller]] = {}  # by the id of a living function, which need not be hashable


def _caller_of(function: Function, statics: Statics) -> _Caller:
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


def jit(function: Function, /, *, static_argnums: Any, static_argnames: Any, **options: Any) -> Any:
    if not callable(function):
        return jax.jit(function)  # which says what is wrong
    numbers, names = statics = _frozen(static_argnums), _frozen(static_argnames)
    jitted = jax.jit(_caller_of(function, statics), static_argnums=numbers, static_argnames=names, **options)
    jit_internals.pass_off_as(jitted, function)
    return jitted
