"""A JAX function on our values: JAX traces it, and its graph is inlined into our trace, or compiled and run."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from ....ir import ops
from ....ir.core.graph import Computation, walk
from ....ir.core.registry import DEFAULT
from ....ir.module import Module
from ....ir.program.control_flow import inline_results
from ....ir.program.program import Program
from ....ir.program.trace import Value, asked_metadata, current_trace, instruction_of, trace_closure, with_weak_type
from ....ir.support.collector import collector_paused
from ....ir.support.context import setting
from ....ir.support.errors import NOWHERE, Error, Location, called_from, is_users_frame, with_metadata
from ...graphs.arrays.delegated import delegated
from ...graphs.arrays.dispatch import as_ours, hand_over
from ...graphs.arrays.promotion import operand
from ...jit.cache import Cache
from ...jit.executable import Executable, compile
from ..bridge import expansions, internals  # noqa: F401 (`expansions` registers its rules)
from ..bridge.importer import Importer
from ..bridge.private_names import version_hint
from .arguments import Arguments, LeafKind, fixed_functions, type_for_jax
from .closures import ClosureImporter, UnknownSizes, delegating_to_jax
from .unknown_sizes import call_symbolically, described_call, is_array, is_weak

_PASS_FROM = 1 << 8  # bytes; a larger constant is an argument, so that the program serves for other values of it
_COMPLAINTS = (TypeError, ValueError, IndexError, ArithmeticError, RuntimeError, AssertionError, NameError, KeyError)
_COMPLAINTS += (jax.errors.InconclusiveDimensionOperation,)
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_ARRAY = object()  # the place of an array among a result's leaves

_executables: Cache[Executable] = Cache()  # by their StableHLO, for the functions that are traced at every call

# So that JAX gives each op the line of the user's call of `mnp`, not ours inside it.
source_info_util.register_exclusion(os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), ""))


class _GivesFunction(Exception):
    """The result is a function, which may hold the tracers that it was made from."""


@dataclass
class _Kept:
    """What is known of one kind of call."""

    traced: _Traced | None = None
    needs_values: bool = False
    gives_function: bool = False
    function: Callable[..., Any] | None = None  # what it gave, for arguments that are all constants


@functools.lru_cache(maxsize=1024)
def _kept(function: Callable[..., Any], arguments: Hashable, settings: Hashable) -> _Kept:
    return _Kept()


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_pure: bool) -> Any:
    """JAX does not say which values a function must see: `unique` needs all, and `histogram` only `bins`. So we try."""
    name = getattr(function, "__name__", "call")
    with _as_our_errors(name):
        arguments = Arguments(function, args, kwargs, is_pure)
    if not arguments.has_unknown_sizes:
        with contextlib.suppress(UnknownSizes):
            return _call_on_known_sizes(function, arguments, is_pure, name)
    if function is jax.vjp:
        return _vjp_on_unknown_sizes(*args, **kwargs)
    try:
        with _as_our_errors(name):
            return call_symbolically(function, arguments)
    except Error:
        with contextlib.suppress(*_COMPLAINTS, SyntaxError):
            return described_call(function, args, kwargs)
        raise


def _vjp_on_unknown_sizes(fun: Callable[..., Any], *primals: Any, has_aux: bool) -> tuple[Any, ...]:
    """JAX's own pullback would hold the variables of one trace. This one runs the function again, which cse undoes."""

    def pulled_back(primals: Any, cotangent: Any) -> Any:
        return jax.vjp(fun, *primals, has_aux=has_aux)[1](cotangent)

    result = call(fun, primals, {}, False)
    pullback = functools.partial(delegated(pulled_back, is_pure=False), primals)
    return (result[0], pullback, result[1]) if has_aux else (result, pullback)


def _call_on_known_sizes(function: Callable[..., Any], arguments: Arguments, is_pure: bool, name: str) -> Any:
    is_eager = current_trace() is None
    attempts = arguments.attempts(LeafKind.ARRAY if is_eager else LeafKind.TRACER)

    def kept_for(up_to: LeafKind) -> _Kept | None:
        key = arguments.key(up_to) if is_pure else None
        return None if key is None else _kept(function, key, internals.trace_settings())

    for up_to in attempts:
        kept = kept_for(up_to) or _Kept()
        must_do = up_to is attempts[-1] and arguments.has_tracers
        traced = kept.traced
        if traced is None and not kept.gives_function and (must_do or not kept.needs_values):
            try:
                with _as_our_errors(name):
                    traced = _attempt(function, arguments, up_to, is_pure, must_do)
            except _GivesFunction:
                kept.gives_function = True
            kept.needs_values = traced is None
            kept.traced = traced if traced and traced.is_closed else None
        if traced is not None:
            return (traced.run if is_eager else traced.inline)(arguments.traced(up_to))

    constant = None if arguments.has_tracers else kept_for(LeafKind.TRACER)
    if constant and constant.function:
        return constant.function
    result = on_concrete_values(lambda: _directly(function, arguments), name)
    if constant and inspect.isfunction(result):
        constant.function = result
        fixed_functions.add(result)
    return result


def _directly(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Our tracers come here only to be held by a function that is made, so they stay ours."""
    arrays = [jax.numpy.array(x) if isinstance(x, np.ndarray) else x for x in arguments.traced(LeafKind.ARRAY)]
    args, kwargs = arguments.rebuilt(LeafKind.ARRAY, arrays)
    return function(*args, **kwargs) if arguments.has_tracers else hand_over(function, args, kwargs)


def _attempt(
    function: Callable[..., Any], arguments: Arguments, up_to: LeafKind, is_pure: bool, must_do: bool
) -> _Traced | None:
    """None if more concrete values may help. The user's code runs again only if JAX has asked for them."""
    is_users = not is_pure or arguments.has_functions
    try:
        return _Traced(function, arguments, up_to, is_users)
    except _COMPLAINTS as error:
        may_help = isinstance(error, _NEEDS_VALUES) or not is_users or "hashable" in str(error)
        if must_do or isinstance(error, Error) or not may_help:
            raise
        return None


def on_concrete_values(compute: Callable[[], Any], name: str) -> Any:
    """Let eager JAX do it: for results whose sizes depend on values, and for Python's `if` on one."""
    with _as_our_errors(name), delegating_to_jax():
        result = compute()
    convert = operand if current_trace() else lambda x: x

    def as_our_array(leaf: Any) -> Any:
        return convert(np.array(internals.stored(leaf))) if is_array(leaf) else leaf

    return jax.tree.map(as_our_array, result)


class _Traced:
    """What JAX makes of a call, as a graph from the traced arguments to the arrays in the result."""

    _tree: Any  # the result's
    _leaves: list[Any]
    _weak: list[bool]  # for each array among them

    def __init__(self, function: Callable[..., Any], arguments: Arguments, up_to: LeafKind, is_users: bool) -> None:
        """Where it `is_users`, the call runs code of the user's, whose ops keep their own lines."""

        def flat(*values: Any) -> list[Any]:
            leaves, self._tree = jax.tree.flatten(hand_over(function, *arguments.rebuilt(up_to, values)))
            if any(callable(leaf) and not isinstance(leaf, type) for leaf in leaves):
                raise _GivesFunction
            self._leaves = [_ARRAY if is_array(leaf) else leaf for leaf in leaves]
            arrays = [internals.stored(leaf) for leaf in leaves if is_array(leaf)]
            self._weak = [is_weak(jax.typeof(x)) for x in arrays]
            return arrays

        types = map(type_for_jax, arguments.traced(up_to))
        abstract = [jax.ShapeDtypeStruct(dims, dtype, weak_type=weak) for dims, dtype, weak in types]
        with delegating_to_jax() as captures:
            code, self._constants = internals.lower(flat, abstract, _PASS_FROM)
        self.is_closed = not captures
        is_all_in_text = self.is_closed and not code.callbacks
        self._text = code.text() if is_users and is_all_in_text and current_trace() is None else None
        self._executable = _executables.get(self._text)
        if self._executable is None:
            importer = ClosureImporter(code, captures) if captures else Importer(code, DEFAULT, is_users)
            self._graph, self._captured = _imported(importer, len(self._constants) + len(abstract))

    def run(self, values: Sequence[Any]) -> Any:
        if self._executable is None:
            self._executable = compile(Module(Program(self._graph.clone())))
            if self._text:
                _executables.put(self._text, self._executable)
        return self._result(self._executable(*self._constants, *values))

    def inline(self, values: Sequence[Any]) -> Any:
        inputs = [*map(operand, (*self._constants, *values)), *self._captured]
        with _at_this_line():
            results = inline_results(self._graph, inputs)
        return self._result(list(map(with_weak_type, results, self._weak)))

    def _result(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return self._tree.unflatten(next(given) if leaf is _ARRAY else leaf for leaf in self._leaves)


def _imported(importer: Importer, inputs: int) -> tuple[Computation, list[Value]]:
    """The graph of a program with so many inputs, and the values of the enclosing trace that it takes after those."""
    main = importer.program.functions["main"].regions[0]
    tokens = len(main.arguments) - inputs  # JAX's, which order its effects

    def body(*parameters: Value) -> tuple[Value, ...]:
        trace = current_trace()
        assert trace is not None
        trace.location = NOWHERE
        return tuple(importer.block(main, [*(ops.after_all() for _ in range(tokens)), *parameters])[tokens:])

    with collector_paused(), setting(asked_metadata, None):
        return trace_closure(body, main.shapes[tokens:])


@contextlib.contextmanager
def _at_this_line() -> Iterator[None]:
    """Give the user's line to what is copied into the trace meanwhile and has none, and `mm.metadata` to all of it."""
    first = instruction_of(ops.tuple_())
    yield
    last = instruction_of(ops.tuple_())
    for copy in walk(last.inserted_since(first)):
        copy.location = with_metadata(called_from(first.location, copy.location), asked_metadata.get())
    first.unlink()
    last.unlink()


@contextlib.contextmanager
def _as_our_errors(name: str) -> Iterator[None]:
    """JAX's complaints become ours, at the user's innermost line. What the user's own code raises passes unchanged."""
    try:
        with internals.whole_tracebacks():
            yield
    except _COMPLAINTS as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        if isinstance(error, Error) or is_users_frame(frames[-1][0]):
            raise
        lines = [Location(frame.f_code.co_filename, line) for frame, line in frames if is_users_frame(frame)]
        ours = as_ours(name, error)
        raise type(ours)(ours.cause + version_hint(), lines[-1] if lines else None) from error
