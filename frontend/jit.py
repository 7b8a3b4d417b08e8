"""`jit`: trace and compile a function once for each kind of call."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from ..ir.errors import BadType, BadValue
from ..ir.registry import compute, handler
from ..ir.shape import Shape
from .backends import Compiled, check_name
from .cache import Cache
from .executable import Executable, is_ready, may_donate
from .optimize import pin_layouts
from .tracing import WEAK, describe, name_of, trace_flat

Rebuild = Callable[[Sequence[Any]], Any]
_memory_of = operator.attrgetter("__class__", "dtype", "shape", "strides", "flags.aligned")


class _Entry(NamedTuple):
    executable: Executable
    rebuild: Rebuild  # the result's pytree, from its leaves
    donated: frozenset[int]


def jit(
    fn: Callable[..., Any] | None = None,
    backend: str = "auto",
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    in_layouts: Any = None,
    out_layouts: Any = None,
) -> Any:
    """`fn`, compiled at its first call with each set of argument shapes and static values. Also a decorator."""
    options = check_name(backend), _numbers(static_argnums), _numbers(donate_argnums), in_layouts, out_layouts
    return (lambda fn: Jitted(fn, *options)) if fn is None else Jitted(fn, *options)


def _numbers(argnums: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, [argnums] if isinstance(argnums, int) else argnums))
    except TypeError:
        raise BadType(f"argument numbers are integers, not {argnums!r}") from None


class Jitted:
    def __init__(
        self,
        fn: Callable[..., Any],
        backend: str,
        static: tuple[int, ...],
        donated: tuple[int, ...],
        in_layouts: Any,
        out_layouts: Any,
    ) -> None:
        self._name = name_of(fn)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._backend, self._static, self._donated = fn, backend, static, donated
        self._layouts = in_layouts, out_layouts
        self._entries: Cache[_Entry] = Cache()
        # Calls whose leaves were all NumPy arrays that needed no check and no copy, by how these lie in memory.
        self._direct: Cache[tuple[Compiled, Rebuild]] = Cache()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if handler.get() is not compute:
            return self._fn(*args, **kwargs)
        try:
            compiled, rebuild = self._direct[None if kwargs else tuple(map(_memory_of, args))]
        except (KeyError, AttributeError, TypeError):
            pass
        else:
            return rebuild(compiled.run(*args))
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        static = _positions(self._static, args)
        dynamic = tuple(None if at in static else arg for at, arg in enumerate(args)) if static else args
        leaves, tree = optree.tree_flatten((dynamic, kwargs))  # pyright: ignore[reportArgumentType]
        structure = tree, *(_static_key(args[at]) for at in static)
        plain = not self._donated and all(type(leaf) is np.ndarray for leaf in leaves)
        memory = tuple(map(_memory_of, leaves)) if plain else None
        if plain and (known := self._direct.get((structure, memory))):
            return known[1](known[0].run(*leaves))
        key = structure, *(type(leaf) if type(leaf) in WEAK else _concrete(leaf) for leaf in leaves)
        entry = self._entries.get(key) or self._entries.put(key, self._compile(args, static, leaves, tree))
        executable = entry.executable
        results = executable._run(leaves, frozenset(at for at in entry.donated if may_donate(leaves[at])))
        compiled = executable._latest
        if plain and compiled is not None:
            shapes = compiled.module.parameter_shapes
            if all(x.dtype == shape.dtype != object and is_ready(x, shape) for x, shape in zip(leaves, shapes)):
                flat = not kwargs and not static and all(map(operator.is_, args, leaves)) and len(args) == len(leaves)
                self._direct.put(memory if flat else (structure, memory), (compiled, entry.rebuild))
        return entry.rebuild(results)

    def _compile(self, args: tuple[Any, ...], static: list[int], leaves: list[Any], tree: optree.PyTreeSpec) -> _Entry:
        def call(*tracers: Any) -> Any:
            traced, kwargs = tree.unflatten(tracers)
            return self._fn(*(args[at] if at in static else arg for at, arg in enumerate(traced)), **kwargs)

        module, result_tree = trace_flat(call, leaves, self._name, borrows=True)
        pin_layouts(module, *self._layouts)
        donated = _positions(self._donated, args)
        if both := set(donated) & set(static):
            raise BadValue(f"argument {min(both)} cannot be both static and donated")
        owners = [at for at, child in enumerate(tree.child(0).children()) for _ in range(child.num_leaves)]
        module._donated = frozenset(leaf for leaf, at in enumerate(owners) if at in donated)
        rebuild = operator.itemgetter(0) if result_tree.is_leaf() else result_tree.unflatten
        executable = Executable(module, self._backend)
        if executable._feeds is not None:
            raise BadValue("a jit function has no queues to feed: use the executable of `mm.compile(mm.trace(...))`")
        return _Entry(executable, rebuild, module._donated)


def _positions(argnums: tuple[int, ...], args: tuple[Any, ...]) -> list[int]:
    """Numbers past the last argument stand for ones that were left at their defaults."""
    return sorted({number % len(args) for number in argnums if -len(args) <= number < len(args)})


def _concrete(leaf: Any) -> Shape:
    if isinstance(leaf, Shape):
        raise BadType(f"a jit function takes arrays, not the shape {leaf}: mm.trace takes shapes")
    return describe(leaf)


def _static_key(value: Any) -> Hashable:
    """Tells apart what Python calls equal but a trace does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_static_key, value)
    if isinstance(value, float | complex | np.inexact):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        raise BadType(f"a static argument must be hashable, and a {type(value).__name__} is not") from None
    return type(value), value
