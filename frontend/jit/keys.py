"""What decides whether two calls may share a trace."""

from __future__ import annotations

import dataclasses
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import optree

from ...ir.support.errors import BadType
from ...ir.types.shape import Shape
from .tracing import WEAK, describe

_PLAIN = frozenset({str, int, bool, type(None)})
_READ_BELOW = 1 << 12  # bytes of an array that a callable object holds


def leaf_key(leaf: Any) -> Hashable:
    if type(leaf) is np.ndarray and leaf.dtype.isnative:
        return leaf.dtype, leaf.shape
    if type(leaf) in WEAK:
        return type(leaf)
    if isinstance(leaf, Shape):
        raise BadType(f"a jit function takes arrays, not the shape {leaf}: mm.trace takes shapes")
    shape = describe(leaf)
    return shape.dtype, shape.dims


def structure_key(tree: optree.PyTreeSpec) -> Hashable:
    """Each node's type, metadata and number of children. The tree's own `==` takes {1: x} for {1.0: x}."""
    nodes: list[Hashable] = []

    def note(kind: type, metadata: Any, children: tuple[Any, ...]) -> bool:
        nodes.append((kind, exact_key(metadata), children))
        return True

    tree.walk([False] * tree.num_leaves, note)
    return tuple(nodes)


def static_key(value: Any) -> Hashable:
    if not is_hashable(value):
        raise BadType(f"a static argument must be hashable, and a {type(value).__name__} is not")
    return exact_key(value)


def exact_key(value: Any, array_key: Callable[[np.ndarray], Hashable] = np.ndarray.tobytes) -> Hashable:
    """Tells apart what Python calls equal but a trace does not: 1, 1.0 and True, or 0.0 and -0.0.

    It holds the present contents of whatever is compared by value, so that a later change makes another key.
    """
    return (type(value), value) if type(value) in _PLAIN else _key(value, array_key, ())


def _key(value: Any, array_key: Callable[[np.ndarray], Hashable], holders: tuple[int, ...]) -> Hashable:
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if id(value) in holders:
        return holders.index(id(value))
    holders += (id(value),)

    def keys(parts: Iterable[Any]) -> list[Hashable]:
        return [_key(part, array_key, holders) for part in parts]

    if isinstance(value, tuple | list):
        return kind, *keys(value)
    if isinstance(value, float | complex | np.inexact):
        return kind, np.asarray(value).tobytes()
    if isinstance(value, set | frozenset):
        return kind, frozenset(keys(value))
    if kind in (dict, types.MappingProxyType):
        return kind, *keys(value.items())
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, array_key(value)
    if isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):  # it cannot change
        return _Identity(value)
    if not is_hashable(value):
        return kind, *keys(_state(value))
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        compared = [getattr(value, field.name, None) for field in dataclasses.fields(kind) if field.compare]
        return kind, value, *keys(compared)
    return kind, hash(value), value  # an object equals itself however it has changed, but its hash tells


def _state(value: Any) -> list[Any]:
    """All that a copy of the object would be made from."""
    try:
        _, *parts = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except TypeError:
        raise BadType(f"a {type(value).__name__} can be neither hashed nor copied, so no trace can be kept") from None
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def is_constant(value: Any) -> bool:
    """Whether this very object is sure to have the same key at every call."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen:
        return all(is_constant(getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return isinstance(value, str | int | float | None) or type(value).__hash__ is object.__hash__


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def state_key(owner: Any) -> Hashable:
    """Of a callable object. Its large arrays are captured at the trace, as those are that a function closes over."""
    return exact_key(owner, lambda array: array.tobytes() if array.nbytes < _READ_BELOW else _Identity(array))


class _Identity:
    """The key of an array that is not read at every call. Holding it keeps its id from being reused."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __hash__(self) -> int:
        return id(self._array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._array is other._array
