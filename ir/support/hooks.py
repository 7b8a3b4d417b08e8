"""How a lower layer calls code that lies above it, since imports point only downward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

PyFunction = Callable[..., Any]
Implementation = TypeVar("Implementation", bound=Callable[..., Any])


class Hook:
    """A function that one layer declares and calls, and that a higher one implements, once."""

    _function: Callable[..., Any]

    def implement(self, function: Implementation) -> Implementation:
        assert not hasattr(self, "_function"), function
        self._function = function
        return function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)
