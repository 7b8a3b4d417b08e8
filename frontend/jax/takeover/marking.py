"""`jax.jit` does everything but run the code. It traces a function that only calls the user's, under a marked name.

Every transformation of JAX's turns a call of a jitted function into other such calls, and keeps its name. So the mark
is all that it takes to find the function in the lowered program, whatever has been done to it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.core import Tracer
from jax.extend import source_info_util

from ....ir.support.hooks import PyFunction
from . import hook
from .segments import MARK

hook.install()
source_info_util.register_exclusion(__file__)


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

    __slots__ = ("__name__", "__weakref__", "_function", "_hash")

    def __init__(self, function: Callable[[], Any]) -> None:
        self.__name__ = _name_of(function())
        self._function = function
        self._hash = hash(function())  # kept, since a cache may ask again when the function has gone

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Caller) or self._hash != other._hash:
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
        return _owning_caller, (self.__wrapped__,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The inner call gets None for a static argument, so that JAX compares that only once, as it would alone."""
        function = self.__wrapped__

        @functools.wraps(function, assigned=(), updated=())
        def marked(*inner: Any, **named: Any) -> Any:  # a new one each time, so that `clear_cache` forgets it too
            keywords = {name: _restored(named[name], given) for name, given in kwargs.items()}
            return function(*map(_restored, inner, args), **keywords)

        marked.__name__ = MARK + self.__name__
        return jax.jit(marked)(*map(_if_traced, args), **{name: _if_traced(x) for name, x in kwargs.items()})


def _if_traced(argument: Any) -> Any:
    leaves = jax.tree.leaves(argument)
    return argument if leaves and all(isinstance(leaf, Tracer) for leaf in leaves) else None


def _restored(inner: Any, given: Any) -> Any:
    return given if inner is None else inner


def _owning_caller(function: PyFunction) -> _Caller:
    return _Caller(lambda: function)


_callers: dict[int, _Caller] = {}  # by the id of a living function


def _caller_of(function: PyFunction) -> _Caller:
    if id(function) not in _callers:
        weakref.finalize(function, _callers.pop, id(function), None).atexit = False
    return _callers.setdefault(id(function), _Caller(weakref.ref(function)))


def _can_be_a_key(function: PyFunction) -> bool:
    """Of JAX's caches, which refer to it weakly."""
    try:
        hash(weakref.ref(function))
    except TypeError:
        return False
    return True


def _pass_off_as(jitted: Any, function: PyFunction) -> None:
    """Make what `jax.jit` gave look as if it had been given this function. It and its copies keep that alive."""
    its_own = {name: value for name, value in vars(jitted).items() if not name.startswith("__")}
    functools.update_wrapper(jitted, function)
    vars(jitted).update(its_own)  # the function may be a jitted one, with fields of the same names
    getattr(jitted, "_cache_miss", jitted).function = function


def jit(function: PyFunction, /, **options: Any) -> Any:
    options = {name: tuple(x) if isinstance(x, Iterator) else x for name, x in options.items()}
    theirs = jax.jit(function, **options)  # so that JAX says what is wrong, now or at the first call
    if not _can_be_a_key(function):
        return theirs
    jitted = jax.jit(_caller_of(function), **options)
    _pass_off_as(jitted, function)
    return jitted
