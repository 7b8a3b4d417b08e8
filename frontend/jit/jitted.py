"""`jit`: trace and compile a function once for each kind of call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from ...ir.core.registry import compute, handler
from ...ir.support.errors import BadType, BadValue
from ...ir.types.dtypes import KIND
from ...ir.types.shape import Shape
from ...ir.values.memory import is_ready
from ..numpy import asarray
from ..optimizing.optimize import pin_layouts
from .backends import Backend, Compiled, backend_named
from .cache import Cache
from .executable import Executable, may_donate, overlapping
from .tracing import WEAK, argument_array, describe, flattened, name_of, rebuilt, trace_flat

Rebuild = Callable[[Sequence[Any]], Any]
Static = dict[int | str, Any]  # by position or by keyword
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
        return compiled.build.run(*arrays)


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
    options = backend_named(backend), _numbers(static_argnums), _numbers(donate_argnums), in_layouts, out_layouts
    return (lambda fn: Jitted(fn, *options)) if fn is None else Jitted(fn, *options)


def _numbers(argnums: Any) -> tuple[int, ...]:
    if argnums is None:
        return ()
    try:
        return tuple(map(operator.index, [argnums] if isinstance(argnums, int | np.integer) else argnums))
    except TypeError:
        raise BadType(f"argument numbers are integers, not {argnums!r}") from None


def _check_positions(fn: Callable[..., Any], argnums: tuple[int, ...]) -> None:
    if isinstance(fn, types.FunctionType) and not fn.__code__.co_flags & inspect.CO_VARARGS:
        count = fn.__code__.co_argcount
        if wrong := [number for number in argnums if not -count <= number < count]:
            raise BadValue(f"there is no argument {wrong[0]}: the function takes only {count} by position")


def _names(fn: Callable[..., Any], argnums: tuple[int, ...]) -> list[str]:
    """What these arguments are called, for a call that gives them by keyword."""
    with contextlib.suppress(ValueError):  # a built-in function may have no signature
        parameters = inspect.signature(fn).parameters.values() if argnums else ()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        return [names[at] for at in positions(argnums, names)]
    return []


class Jitted:
    def __init__(
        self,
        fn: Callable[..., Any],
        backend: Backend,
        static: tuple[int, ...],
        donated: tuple[int, ...],
        in_layouts: Any,
        out_layouts: Any,
    ) -> None:
        self._name = name_of(fn)
        _check_positions(fn, static + donated)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._backend, self._static, self._donated = fn, backend, static, donated
        self._layouts, self._static_names = (in_layouts, out_layouts), _names(fn, static)
        self._entries: Cache[_Entry] = Cache()
        self._shortcuts: Cache[_Shortcut] = Cache()
        self._direct: Cache[tuple[Compiled, Rebuild]] = Cache()  # shorter still: just arrays, by position, not donated
        # To match a pytree against a known one takes a tenth of the time that it takes to flatten it.
        self._latest: tuple[optree.PyTreeSpec, Hashable, _Shortcut] | None = None
        self._matches = not static

    def __repr__(self) -> str:
        return f"<jit of {self._fn!r}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if handler.get() is not compute:
            static, dynamic = self._split(args, kwargs)
            leaves, tree = flattened(dynamic)
            return self._apply(static, rebuilt(tree, list(map(_as_traced, leaves))))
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
            return rebuild(compiled.build.run(*args))
        return self._call(args, kwargs)

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Static, Any]:
        """The static values, and the arguments and keywords with None in their places."""
        if not self._static:
            return {}, (args, kwargs)
        named = {name: kwargs[name] for name in self._static_names if name in kwargs}
        static: Static = {**{at: args[at] for at in positions(self._static, args)}, **named}
        return static, (tuple(None if at in static else x for at, x in enumerate(args)), kwargs | dict.fromkeys(named))

    def _apply(self, static: Static, dynamic: Any) -> Any:
        args, kwargs = dynamic
        keywords = {name: static.get(name, x) for name, x in kwargs.items()}
        return self._fn(*(static.get(at, x) for at, x in enumerate(args)), **keywords)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        static, dynamic = self._split(args, kwargs)
        leaves, tree = flattened(dynamic)
        structure = tree, *map(_static_key, static.values())
        memory = _memory(leaves)
        if (shortcut := self._shortcuts.get((structure, memory))) and (results := shortcut.run(leaves)) is not None:
            self._latest = (tree, memory, shortcut) if self._matches else None
            return shortcut.entry.rebuild(results)
        key = structure, *(type(leaf) if type(leaf) in WEAK else _concrete(leaf) for leaf in leaves)
        entry = self._entries.get(key) or self._entries.put(key, self._compile(args, static, leaves, tree))
        results = entry.executable._run(leaves, frozenset(at for at in entry.donated if may_donate(leaves[at])))
        compiled = entry.executable._latest
        if compiled is not None and all(map(_needs_no_check, leaves, compiled.build.program.parameter_shapes)):
            scalars = [at for at, leaf in enumerate(leaves) if type(leaf) is not np.ndarray]
            flat = not kwargs and not static and all(map(operator.is_, args, leaves)) and len(args) == len(leaves)
            if flat and not scalars and not entry.donated:
                self._direct.put(memory, (compiled, entry.rebuild))
            else:
                self._shortcuts.put((structure, memory), _Shortcut(compiled, entry, scalars))
        return entry.rebuild(results)

    def _compile(self, args: tuple[Any, ...], static: Static, leaves: list[Any], tree: optree.PyTreeSpec) -> _Entry:
        def call(*tracers: Any) -> Any:
            return self._apply(static, rebuilt(tree, tracers))

        program, result_tree = trace_flat(call, leaves, self._name, borrows=True)
        self._matches &= "OrderedDict" not in repr(tree)  # matching overlooks the order of its keys
        pin_layouts(program, *self._layouts)
        donated = positions(self._donated, args)
        if both := set(donated).intersection(static):
            raise BadValue(f"argument {min(both)} cannot be both static and donated")
        owners = [at for at, child in enumerate(tree.child(0).children()) for _ in range(child.num_leaves)]
        program.donated = frozenset(leaf for leaf, at in enumerate(owners) if at in donated)
        rebuild = operator.itemgetter(0) if result_tree.is_leaf() else result_tree.unflatten
        executable = Executable(program, self._backend)
        if executable._feeds is not None:
            raise BadValue("a jit function has no queues to feed: use the executable of `mm.compile(mm.trace(...))`")
        return _Entry(executable, rebuild, program.donated)


def positions(argnums: tuple[int, ...], args: Sequence[Any]) -> list[int]:
    """Numbers past the last argument stand for ones that were left at their defaults."""
    return sorted({number % len(args) for number in argnums if -len(args) <= number < len(args)})


def _as_traced(leaf: Any) -> Any:
    """Inside another trace too, a function gets traced values: NumPy's have no `.at`, and promote in another way."""
    return asarray(leaf) if isinstance(leaf, np.ndarray | np.generic | int | float | complex) else leaf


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


def without_static(function: Jitted, args: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The plain function with its static arguments fixed, and the arguments with None in their places."""
    static = positions(function._static, tuple(args))

    def call(*dynamic: Any) -> Any:
        return function._fn(*(args[at] if at in static else x for at, x in enumerate(dynamic)))

    return call, [None if at in static else x for at, x in enumerate(args)]


def demands_of(function: Jitted) -> tuple[Callable[..., Any], tuple[int, ...], tuple[int, ...], tuple[Any, Any]]:
    """The plain function, its static and its donated positions, and its `in_layouts` and `out_layouts`."""
    return function._fn, function._static, function._donated, function._layouts
