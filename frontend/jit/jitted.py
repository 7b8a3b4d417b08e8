"""`jit`: trace and compile a function once for each kind of call.

A call that no guard knows goes through the stages here: split off the static values, flatten the rest, make the key,
and for a new key trace and compile. `dispatcher.py` runs it.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import optree

from ...ir.core.registry import compute, handler
from ...ir.program.constants import Constants
from ...ir.program.program import Program
from ...ir.support.errors import BadValue, Error
from ...runtime.host.feeds import uses_feeds
from ..graphs.arrays.dispatch import holds_jax_tracers
from ..graphs.numpy import asarray
from ..graphs.optimizing.optimize import pin_layouts
from .argnums import Argnums, as_argnums
from .backends import backend_named
from .builds import Passes
from .dispatcher import Call, Dispatcher, DispatcherByState
from .guards import write_guard
from .keys import is_hashable, leaf_key, static_key, structure_key
from .pickling import DOTTED_NAMES_FROM, bearer_of_name, twin_of
from .specialization import Guard, Intake, Specialization
from .tracing import WEAK, flattened, name_of, names_in, rebuilt, trace_flat

Static = dict[int | str, Any]  # by position or by keyword
Positions = tuple[int, ...]
ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]


class Options(NamedTuple):
    """What `jit` was given beside the function."""

    backend: str
    static_argnums: Positions
    donate_argnums: Positions
    in_layouts: Any
    out_layouts: Any
    passes: Passes


def jit(
    fn: Callable[..., Any] | None = None,
    backend: str = "auto",
    static_argnums: int | Sequence[int] = (),
    donate_argnums: int | Sequence[int] = (),
    in_layouts: Any = None,
    out_layouts: Any = None,
    passes: Sequence[Any] | None = None,
) -> Any:
    """`fn`, compiled at its first call with each set of argument shapes and static values. Also a decorator."""
    options = Options(
        backend_named(backend).name,
        as_argnums(static_argnums),
        as_argnums(donate_argnums),
        in_layouts,
        out_layouts,
        tuple(passes) if isinstance(passes, list) else passes,  # the list may change before the first call
    )
    return (lambda fn: Jitted(fn, options)) if fn is None else Jitted(fn, options)


class Jitted:
    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self._name = name_of(fn)
        functools.update_wrapper(self, fn, updated=())
        self.options = options
        self._static = Argnums(fn, options.static_argnums)
        self._donated = Argnums(fn, options.donate_argnums)
        owner = fn.__self__ if isinstance(fn, types.MethodType) else fn
        self._dispatcher = Dispatcher() if is_hashable(owner) else DispatcherByState(owner)

    def __repr__(self) -> str:
        return f"<jit of {self.__wrapped__!r}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if handler.get() is compute:
            try:
                return self._dispatcher.run(args, kwargs, self._read)
            except Error:
                if not holds_jax_tracers(args, kwargs):  # asked only now, so that other calls pay nothing
                    raise
        static, dynamic = self._split(args, kwargs)
        leaves, tree = flattened(dynamic)
        return self._apply(static, rebuilt(tree, list(map(_as_traced, leaves))))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A copy holds no compiled code: it compiles for itself."""
        fn = self.__wrapped__
        if bearer_of_name(fn) is not self:
            return Jitted, (fn, self.options)
        if isinstance(fn, types.FunctionType) and int(protocol) >= DOTTED_NAMES_FROM:
            return _from_twin, (self.__twin__, self.options)
        return fn.__qualname__

    @functools.cached_property
    def __twin__(self) -> Callable[..., Any]:
        assert isinstance(self.__wrapped__, types.FunctionType)
        return twin_of(self.__wrapped__)

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Static, ArgsAndKwargs]:
        """The static values, and the arguments and keywords with None in their places."""
        if not self._static.numbers:
            return {}, (args, kwargs)
        by_position = {at: args[at] for at in self._static.positions(len(args))}
        by_keyword = {name: kwargs[name] for name in self._static.keywords(len(args)) if name in kwargs}
        dynamic_args = tuple(None if at in by_position else x for at, x in enumerate(args))
        return {**by_position, **by_keyword}, (dynamic_args, kwargs | dict.fromkeys(by_keyword))

    def _apply(self, static: Static, dynamic: ArgsAndKwargs) -> Any:
        """Call the plain function, with the static values back in their places."""
        args, kwargs = dynamic
        keywords = {name: static.get(name, x) for name, x in kwargs.items()}
        return self.__wrapped__(*(static.get(at, x) for at, x in enumerate(args)), **keywords)

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        static, dynamic = self._split(args, kwargs)
        leaves, structure = _leaves_and_structure(dynamic)
        if holds_jax_tracers(leaves):
            raise BadValue("JAX's tracers have no values to run on")
        leaf_keys = tuple(map(leaf_key, leaves))
        key = structure, leaf_keys, *map(static_key, static.values())

        def fits(number: int, leaf: Any) -> bool:
            return leaf_key(leaf) == leaf_keys[number]

        def guard_for(specialization: Specialization) -> Guard:
            weak = {number for number, leaf in enumerate(leaves) if type(leaf) in WEAK}
            return write_guard(args, kwargs, specialization.intake, fits, static, weak)

        return Call(key, leaves, lambda: self._specialize(static, dynamic), guard_for)

    def _specialize(self, static: Static, dynamic: ArgsAndKwargs) -> Specialization:
        program, result_tree = self._trace(static, dynamic)
        compiled = backend_named(self.options.backend).compile(program, self.options.passes)
        if uses_feeds(compiled.build.program):
            raise BadValue("a jit function has no queues to feed: use the executable of `mm.compile(mm.trace(...))`")
        rebuild = operator.itemgetter(0) if result_tree.is_leaf() else result_tree.unflatten
        names = functools.partial(names_in, self.__wrapped__, flattened(dynamic)[1])
        return Specialization(compiled, rebuild, Intake(compiled, donates=True, names=names))

    def _trace(self, static: Static, dynamic: ArgsAndKwargs) -> tuple[Program, optree.PyTreeSpec]:
        leaves, tree = flattened(dynamic)
        donated = self._donated_leaves(static, tree.child(0).children())

        def call(*tracers: Any) -> Any:
            return self._apply(static, rebuilt(tree, tracers))

        program, result_tree = trace_flat(call, leaves, self._name, Constants(may_retrace=True))
        pin_layouts(program, self.options.in_layouts, self.options.out_layouts)
        program.donated = donated
        return program, result_tree

    def _donated_leaves(self, static: Static, arguments: Sequence[optree.PyTreeSpec]) -> frozenset[int]:
        donated = self._donated.positions(len(arguments))
        if both := set(donated).intersection(static):
            raise BadValue(f"argument {min(both)} cannot be both static and donated")
        owners = [at for at, argument in enumerate(arguments) for _ in range(argument.num_leaves)]
        return frozenset(leaf for leaf, at in enumerate(owners) if at in donated)


def _leaves_and_structure(dynamic: ArgsAndKwargs) -> tuple[Sequence[Any], Hashable]:
    args, kwargs = dynamic
    if not kwargs and set(map(type, args)) <= {np.ndarray, *WEAK}:
        return args, None  # the usual call, which is its own list of leaves
    leaves, tree = flattened(dynamic)
    is_flat = not kwargs and len(leaves) == len(args) and all(map(operator.is_, leaves, args))
    return leaves, None if is_flat else structure_key(tree)


def _as_traced(leaf: Any) -> Any:
    """Inside another trace too, a function gets traced values: NumPy's have no `.at`, and promote in another way."""
    return asarray(leaf) if isinstance(leaf, np.ndarray | np.generic | int | float | complex) else leaf


def _from_twin(twin: Callable[..., Any], options: Options) -> Jitted:
    """The decorated function itself where this process has it, so that a worker compiles it only once."""
    decorated = bearer_of_name(twin)
    return decorated if isinstance(decorated, Jitted) and decorated.__twin__ is twin else Jitted(twin, options)


def demands_of(function: Jitted, given: int) -> tuple[Callable[..., Any], Positions, Positions, tuple[Any, Any]]:
    """The plain function, the static and the donated positions among so many, and `in_layouts` and `out_layouts`."""
    fn = function.__wrapped__
    options = function.options
    static = tuple(Argnums(fn, options.static_argnums).positions(given))
    donated = tuple(Argnums(fn, options.donate_argnums).positions(given))
    return fn, static, donated, (options.in_layouts, options.out_layouts)
