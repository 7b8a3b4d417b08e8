"""Which of a call's arguments JAX traces, and which it sees as they are."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
import optree

from ....ir.program.trace import Node, Tracer, VaryingSize, is_size
from ....ir.values.arrays import as_array
from ...graphs.arrays.dispatch import for_jax, is_exported, unseen_by_jax
from ..bridge.internals import stored
from .closures import shape_for_jax

_WEAK = (int, float, complex)
_IMMUTABLE = (int, str, bytes, range, type, np.dtype, enum.Enum, type(...), type(None))
# What JAX has made from constants alone, such as `he_normal()`. Unlike the user's functions, they never change.
fixed_functions: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class LeafKind(enum.IntEnum):
    """A call is tried with all up to NUMBER traced, which serves the most calls, and then with one kind fewer."""

    TRACER = 0
    ARRAY = 1
    NUMBER = 2
    STATIC = 3


class _ArrayInt(int):
    """An integer where JAX takes an array, as in `fold_in(key, step)`. Any other is taken for an axis or a size."""


class _SizeArgument:
    """A tracer from `lax.dimension_size`, which JAX gets as a symbolic size."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer


def _as_number(leaf: Any) -> Any:
    if not isinstance(leaf, Tracer) or not is_size(leaf):
        return leaf
    try:
        return operator.index(leaf)
    except VaryingSize:
        return _SizeArgument(leaf)


class Arguments:
    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_jaxs: bool
    ) -> None:
        if int in map(type, (*args, *kwargs.values())):
            arrays = _array_parameters(function)
            args = tuple(_marked(x) if at in arrays else x for at, x in enumerate(args))
            kwargs = {name: _marked(x) if name in arrays else x for name, x in kwargs.items()}
        leaves, self._tree = _flatten((args, kwargs))
        leaves = list(map(_as_number, unseen_by_jax(leaves) if is_jaxs else leaves))
        self._has_users_nodes = _has_users_nodes(self._tree)
        self._kinds = list(map(_kind, leaves))
        self._leaves = list(map(_accepted, leaves, self._kinds))

    @property
    def has_tracers(self) -> bool:
        return LeafKind.TRACER in self._kinds

    @property
    def has_unknown_sizes(self) -> bool:
        return any(isinstance(leaf, _SizeArgument) for leaf in self._leaves)

    @property
    def has_functions(self) -> bool:
        return self._has_users_nodes or any(callable(leaf) and not _is_constant(leaf) for leaf in self._leaves)

    def attempts(self, last: LeafKind) -> list[LeafKind]:
        """How far to trace, from all the way down to `last`, less those that would repeat the next."""
        return [kind for kind in (LeafKind.NUMBER, LeafKind.ARRAY) if kind > last and kind in self._kinds] + [last]

    def traced(self, up_to: LeafKind) -> list[Any]:
        return [leaf for leaf, kind in zip(self._leaves, self._kinds) if kind <= up_to]

    def rebuilt(self, up_to: LeafKind, values: Sequence[Any]) -> Any:
        """The arguments and keywords, with `values` in place of the traced leaves."""
        given = iter(values)
        leaves = (next(given) if kind <= up_to else x for x, kind in zip(self._leaves, self._kinds))
        return self._tree.unflatten(for_jax(x.tracer) if isinstance(x, _SizeArgument) else x for x in leaves)

    def key(self, up_to: LeafKind) -> Hashable | None:
        """All that the trace depends on. None if a static value may change, as a function's globals do."""
        if self._has_users_nodes:
            return None
        parts: list[Any] = [self._tree]
        for leaf, kind in zip(self._leaves, self._kinds):
            if kind <= up_to:
                parts.append(type_for_jax(leaf))
            elif _is_constant(leaf):
                parts.append(
                    (type(leaf), repr(leaf) if isinstance(leaf, slice | float | complex | np.generic) else leaf)
                )
            else:
                return None
        return tuple(parts)


def type_for_jax(leaf: Any) -> tuple[tuple[int, ...], np.dtype, bool]:
    """A traced leaf's sizes, its element type, and whether that is weak."""
    if type(leaf) in _WEAK:
        return (), np.dtype(type(leaf)), True
    if isinstance(leaf, Tracer | Node):
        shape = shape_for_jax(leaf)
        return shape.dims, shape.dtype, getattr(leaf, "weak_type", False)
    return leaf.shape, leaf.dtype, False


def _marked(value: Any) -> Any:
    return _ArrayInt(value) if type(value) is int and -(2**63) <= value < 2**63 else value


@functools.lru_cache(maxsize=1024)
def _array_parameters(function: Callable[..., Any]) -> frozenset[int | str]:
    """The places and names of the parameters that JAX annotates as arrays. Users' annotations are not read."""
    try:
        is_jaxs = inspect.unwrap(function).__module__.startswith("jax.")
        parameters = inspect.signature(function).parameters.values() if is_jaxs else ()
    except (AttributeError, NameError, ValueError):
        return frozenset()
    arrays = [(at, x.name) for at, x in enumerate(parameters) if "Array" in str(x.annotation)]
    return frozenset(place for pair in arrays for place in pair)


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    """As JAX flattens it, once JAX knows the classes in it that the user has registered with optree."""
    leaves, structure = jax.tree.flatten(tree)
    unknown = {type(leaf) for leaf in leaves if not optree.tree_is_leaf(leaf)}
    for kind in unknown:
        entry: Any = optree.register_pytree_node.get(kind)  # pyright: ignore[reportFunctionMemberAccess]
        flatten = functools.partial(lambda entry, node: entry.flatten_func(node)[:2], entry)
        jax.tree_util.register_pytree_node(kind, flatten, entry.unflatten_func)
    return _flatten(tree) if unknown else (leaves, structure)


def _has_users_nodes(tree: Any) -> bool:
    """Whether a pytree's structure may hold the user's code or mutable data: in a class of theirs, or a `Partial`."""
    kind = (tree.node_data() or [tuple])[0]
    is_plain = kind in (tuple, list, dict, type(None)) or kind.__module__.startswith("jax.")
    return not is_plain or kind is jax.tree_util.Partial or any(map(_has_users_nodes, tree.children()))


def _kind(leaf: Any) -> LeafKind:
    if isinstance(leaf, Tracer | Node):
        return LeafKind.TRACER
    if isinstance(leaf, np.ndarray | np.generic) and (leaf.dtype.kind in "OSU" or leaf.dtype == jax.dtypes.float0):
        return LeafKind.STATIC
    if type(leaf) in (float, complex, _ArrayInt) or isinstance(leaf, np.generic):
        return LeafKind.NUMBER
    return LeafKind.ARRAY if hasattr(leaf, "__array__") and not inspect.isclass(leaf) else LeafKind.STATIC


def _accepted(leaf: Any, kind: LeafKind) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf.item() if getattr(leaf, "weak_type", False) and not leaf.ndim else stored(leaf)
    if isinstance(leaf, _ArrayInt):
        return int(leaf)
    return as_array(leaf) if kind is LeafKind.ARRAY else leaf


def _is_constant(leaf: Any) -> bool:
    if isinstance(leaf, slice):
        return all(map(_is_constant, (leaf.start, leaf.stop, leaf.step)))
    is_indexer = type(leaf).__module__ == "jax._src.numpy.index_tricks"
    return isinstance(leaf, (*_IMMUTABLE, float, complex, np.generic)) or is_indexer or _is_fixed_function(leaf)


def _is_fixed_function(leaf: Any) -> bool:
    return is_exported(leaf) or (inspect.isfunction(leaf) and leaf in fixed_functions)
