"""Tokens, and the ops that trade values with the host in the order that tokens give them."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from ..core.registry import Layouts, define
from ..support.errors import BadValue, require
from ..types.shape import TOKEN, Shape


class Host(Protocol):
    """The other end of a running program's feeds."""

    def receive(self, shape: Shape) -> Any: ...

    def send(self, value: Any) -> None: ...


host: ContextVar[Host | None] = ContextVar("host", default=None)


def _host() -> Host:
    if (current := host.get()) is None:
        raise BadValue("feeds belong to an executable: use `exe = mm.compile(mm.trace(...))` and its queues")
    return current


def _token_shape(*tokens: Shape) -> Shape:
    for token in tokens:
        require(token == TOKEN, "it needs a token, not {}", token)
    return TOKEN


@define("after-all", "tokens: Ts -> token", shape=_token_shape, layouts=Layouts.FREE)
def after_all(*tokens: np.ndarray) -> np.ndarray:
    """A token that follows all of these."""
    return np.zeros((), TOKEN.dtype)


def _infeed_shape(token: Shape, *, shape: Shape) -> Shape:
    require(all(leaf.dims is not None for leaf in shape.leaves()), "it needs known ranks, not {}", shape)
    return Shape.tuple_of([shape, _token_shape(token)])


@define("infeed", "token: K -> x, token", "shape: shape", shape=_infeed_shape, layouts=Layouts.DECLARED, stateful=True)
def infeed(token: np.ndarray, *, shape: Shape) -> tuple[Any, np.ndarray]:
    """The host's next value. The layouts in `shape` are pins; layout assignment chooses the others."""
    return _host().receive(shape), token


@define(
    "outfeed",
    "x: T, token: K -> token",
    shape=lambda x, token: _token_shape(token),
    layouts=Layouts.FREE,
    stateful=True,
)
def outfeed(x: Any, token: np.ndarray) -> np.ndarray:
    """Hands the host a copy of `x`."""
    _host().send(x)
    return token
