"""What decides whether two calls may share a trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import optree

from ...ir.support.errors import BadType
from ...ir.types.shape import Shape
from .tracing import WEAK, describe

_PLAIN = frozenset({str, int, bool, type(None)})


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
    if not _is_hashable(value):
        raise BadType(f"a static argument must be hashable, and a {type(value).__name__} is not")
    return exact_key(value)


def exact_key(value: Any) -> Hashable:
    """Tells apart what Python calls equal but a trace does not: 1, 1.0 and True, or 0.0 and -0.0.

    It holds a container's present contents, so that a later change to the container makes another key.
    """
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(exact_key, value)
    if isinstance(value, float | complex | np.inexact):
        return kind, np.asarray(value).tobytes()
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(exact_key, value))
    if kind is dict:
        return kind, *map(exact_key, value.items())
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    whole = value if _is_hashable(value) else _ByEquality(value)
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        compared = [getattr(value, field.name, None) for field in dataclasses.fields(kind) if field.compare]
        return kind, exact_key(compared), whole
    return kind, whole


def is_constant(value: Any) -> bool:
    """Whether this very object is sure to have the same key at every call."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen:
        return all(is_constant(getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return isinstance(value, str | int | float | None) or type(value).__hash__ is object.__hash__


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


class _ByEquality:
    """Lets a node's metadata be in a key though it has no hash."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByEquality) and (self.value is other.value or self.value == other.value)
