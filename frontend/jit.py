"""`jit`: trace and compile a function once for each kind of call."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from ..ir.dtypes import KIND
from ..ir.errors import BadType, BadValue
from ..ir.memory import is_ready
from ..ir.registry import compute, handler
from ..ir.shape import Shape
from .backends import Compiled, check_name
from .cache import Cache
from .executable import Executable, may_donate, overlapping
from .optimize import pin_layouts
from .tracing import WEAK, argument_array, describe, name_of, trace_flat

Rebuild = Callable[[Sequence[Any]], Any]
_memory_of = operator.attrgetter("__class__", "dtype", "shape", "strides", "flags.aligned")


class _Entry(NamedTuple):
    executable: Executable
    rebuild: Rebuild  # the result's pytree, from its leaves
    donated: frozenset[int]


class _Shortcut(NamedTuple):
    """For a call whose leaves lie in memory as an earlier one's did, which needed no check and no copy."""

    compiled: Compiled
    entry: _Entry
    scalars: list[int]  # the leaves that are not arrays yet

    def run(self, leaves: list[Any]) -> Sequence[np.ndarray] | None:
        """None if a donated leaf cannot be given away this time."""
        compiled, (_, _, donated), scalars = self
        arrays = leaves.copy()
        for at in scalars:
            arrays[at] = np.array(leaves[at]) if type(leaves[at]) is float else argument_array(leaves[at])
        if donated and (not all(may_donate(arrays[at]) for at in donated) or donated & overlapping(arrays)):
            return None
        return compiled.run(*arrays)


def _memory(leaves: list[Any]) -> tuple[Hashable, ...]:
    return tuple([_memory_of(leaf) if type(leaf) is np.ndarray else type(leaf) for leaf in leaves])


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


def _check_positions(fn: Callable[..., Any], argnums: tuple[int, ...]) -> None:
    if isinstance(fn, types.FunctionType) and not fn.__code__.co_flags & inspect.CO_VARARGS:
        count = fn.__code__.co_argcount
        if wrong := [number for number in argnums if not -count <= number < count]:
            raise BadValue(f"there is no argument {wrong[0]}: the function takes only {count} by position")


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
        _check_positions(fn, static + donated)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._backend, self._static, self._donated = fn, backend, static, donated
        self._layouts = in_layouts, out_layouts
        self._entries: Cache[_Entry] = Cache()
        self._shortcuts: Cache[_Shortcut] = Cache()
        self._direct: Cache[tuple[Compiled, Rebuild]] = Cache()  # shorter still: just arrays, by position, not donated
        # To match a pytree against a known one takes a tenth of the time that it takes to flatten it.
        self._latest: tuple[optree.PyTreeSpec, Hashable, _Shortcut] | None = None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if handler.get() is not compute:
            return self._fn(*args, **kwargs)
        if (latest := self._latest) is not None:
            tree, memory, shortcut = latest
            try:
                leaves = tree.flatten_up_to((args, kwargs))  # pyright: ignore[reportArgumentType]
            except ValueError:
                self._latest = None
            else:
                if _memory(leaves) == memory and (results := shortcut.run(leaves)) is not None:
                    return shortcut.entry.rebuild(results)
        try:
            compiled, rebuild = self._direct[None if kwargs else tuple(map(_memory_of, args))]
        except (KeyError, AttributeError, TypeError):
            pass
        else:
            return rebuild(compiled.run(*args))
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        static = positions(self._static, args)
        dynamic = tuple(None if at in static else arg for at, arg in enumerate(args)) if static else args
        leaves, tree = optree.tree_flatten((dynamic, kwargs))  # pyright: ignore[reportArgumentType]
        structure = tree, *(_static_key(args[at]) for at in static)
        memory = _memory(leaves)
        if (shortcut := self._shortcuts.get((structure, memory))) and (results := shortcut.run(leaves)) is not None:
            self._latest = None if self._static else (tree, memory, shortcut)
            return shortcut.entry.rebuild(results)
        key = structure, *(type(leaf) if type(leaf) in WEAK else _concrete(leaf) for leaf in leaves)
        entry = self._entries.get(key) or self._entries.put(key, self._compile(args, static, leaves, tree))
        results = entry.executable._run(leaves, frozenset(at for at in entry.donated if may_donate(leaves[at])))
        compiled = entry.executable._latest
        if compiled is not None and all(map(_needs_no_check, leaves, compiled.module.parameter_shapes)):
            scalars = [at for at, leaf in enumerate(leaves) if type(leaf) is not np.ndarray]
            flat = not kwargs and not static and all(map(operator.is_, args, leaves)) and len(args) == len(leaves)
            if flat and not scalars and not entry.donated:
                self._direct.put(memory, (compiled, entry.rebuild))
            else:
                self._shortcuts.put((structure, memory), _Shortcut(compiled, entry, scalars))
        return entry.rebuild(results)

    def _compile(self, args: tuple[Any, ...], static: list[int], leaves: list[Any], tree: optree.PyTreeSpec) -> _Entry:
        def call(*tracers: Any) -> Any:
            traced, kwargs = tree.unflatten(tracers)
            return self._fn(*(args[at] if at in static else arg for at, arg in enumerate(traced)), **kwargs)

        module, result_tree = trace_flat(call, leaves, self._name, borrows=True)
        pin_layouts(module, *self._layouts)
        donated = positions(self._donated, args)
        if both := set(donated) & set(static):
            raise BadValue(f"argument {min(both)} cannot be both static and donated")
        owners = [at for at, child in enumerate(tree.child(0).children()) for _ in range(child.num_leaves)]
        module._donated = frozenset(leaf for leaf, at in enumerate(owners) if at in donated)
        rebuild = operator.itemgetter(0) if result_tree.is_leaf() else result_tree.unflatten
        executable = Executable(module, self._backend)
        if executable._feeds is not None:
            raise BadValue("a jit function has no queues to feed: use the executable of `mm.compile(mm.trace(...))`")
        return _Entry(executable, rebuild, module._donated)


def positions(argnums: tuple[int, ...], args: tuple[Any, ...]) -> list[int]:
    """Numbers past the last argument stand for ones that were left at their defaults."""
    return sorted({number % len(args) for number in argnums if -len(args) <= number < len(args)})


def _needs_no_check(leaf: Any, shape: Shape) -> bool:
    if type(leaf) is np.ndarray:
        return leaf.dtype == shape.dtype != object and is_ready(leaf, shape)
    return type(leaf) in (bool, *WEAK) or (type(leaf) is shape.dtype.type and KIND[shape.dtype] != "o")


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
