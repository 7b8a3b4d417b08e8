"""Which of a call's arguments `static_argnums` or `donate_argnums` stands for."""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Callable, Sequence, Sized
from typing import Any

import numpy as np

from ...ir.support.errors import BadType, BadValue


def as_argnums(argnums: Any) -> tuple[int, ...]:
    if argnums is None:
        return ()
    try:
        return tuple(map(operator.index, [argnums] if isinstance(argnums, int | np.integer) else argnums))
    except TypeError:
        raise BadType(f"argument numbers are integers, not {argnums!r}") from None


class Argnums:
    """They number the function's parameters: in `f(a, b=1)`, -1 is `b`, however a call gives it, and if none does."""

    def __init__(self, fn: Callable[..., Any], numbers: tuple[int, ...]) -> None:
        _check_range(fn, numbers)
        self.numbers = numbers
        self._parameters = _positional_parameters(fn) if numbers else []

    def positions(self, given: int) -> list[int]:
        """Those among the arguments of a call that gives this many by position."""
        return [at for at in self._from_front(given) if at < given]

    def keywords(self, given: int) -> list[str]:
        """The names under which that call may give the others."""
        others = [self._parameters[at] for at in self._from_front(given) if given <= at < len(self._parameters)]
        return [parameter.name for parameter in others if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]

    def _from_front(self, given: int) -> list[int]:
        count = max(given, len(self._parameters))  # more may be given to a function with *args
        return positions(self.numbers, range(count))


def positions(numbers: Sequence[int], args: Sized) -> list[int]:
    """Counted from the front. Numbers past the last argument stand for ones that were left at their defaults."""
    return sorted({number % len(args) for number in numbers if -len(args) <= number < len(args)})


def _positional_parameters(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # a built-in function may have no signature
        return []
    return [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


def _check_range(fn: Callable[..., Any], numbers: tuple[int, ...]) -> None:
    if isinstance(fn, types.FunctionType) and not fn.__code__.co_flags & inspect.CO_VARARGS:
        count = fn.__code__.co_argcount
        if wrong := [number for number in numbers if not -count <= number < count]:
            raise BadValue(f"there is no argument {wrong[0]}: the function takes only {count} by position")
