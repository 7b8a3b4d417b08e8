"""Where a call of `mnp` or `lax` goes: into the active trace, through a trace of its own that runs at once, or to JAX.

So every function is written once, on tracers, and has the same types and roundings inside `jit` and outside.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import optree

from ....ir.core.interpreter import evaluate
from ....ir.core.registry import Op, compute, handler
from ....ir.program.constants import Constants
from ....ir.program.trace import (
    Node,
    Trace,
    Tracer,
    Value,
    VaryingSize,
    instruction_of,
    is_size,
    size_in,
    with_weak_type,
)
from ....ir.support.context import setting
from ....ir.support.errors import BadIndex, BadType, BadValue, Error, Location, TooLarge, Unsupported
from ....ir.support.float_mode import in_ieee_mode
from ....ir.support.frames import OURS
from ....ir.support.hooks import Hook

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

_MISTAKES = {
    IndexError: BadIndex,
    TypeError: BadType,
    ValueError: BadValue,
    ArithmeticError: BadValue,
    AttributeError: BadType,
    RecursionError: TooLarge,
    MemoryError: TooLarge,
    NotImplementedError: Unsupported,
}
_CALLED_BY_US = ("numpy", "scipy", "ml_dtypes", "optree", "llvmlite", "enum", "contextlib", "functools", "concurrent")
NAMESPACES: dict[str, ModuleType] = {}  # ours, by the path of the one in JAX
Watcher = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any], Any], None]
_jax_watcher: ContextVar[Watcher | None] = ContextVar("jax_watcher", default=None)
# While JAX traces for us: what gives the `__jax_array__` method of one of our tracers, or None.
jax_conversion: ContextVar[Callable[[Any], Any]] = ContextVar("jax_conversion")
delegate = Hook()  # (JAX's function, args, kwargs, is_pure) -> its result on our values. That takes the compiler.


def to_jax(watcher: Watcher = lambda *_: None) -> contextlib.AbstractContextManager[None]:
    """Hand every call that no trace of ours records to the JAX function of the same name.

    `watcher` then sees our function, the call's arguments and keywords, and JAX's result.
    """
    return setting(_jax_watcher, watcher)


class LeftToJax(Exception):
    """A function of ours raises it for a case that only its namesake in JAX knows."""


class _PartialShape(Unsupported):
    """A function that is written for known sizes has met others."""


def jax_is_tracing() -> bool:
    """Whether this thread is inside `jax.jit`, `jax.grad` or the like. It never loads JAX."""
    if "jax.core" not in sys.modules:
        return False
    if is_clean := getattr(sys.modules.get("jax._src.core"), "trace_state_clean", None):
        return not is_clean()
    trace_state = importlib.import_module("jax.extend.core").get_opaque_trace_state  # public, but slower
    current = trace_state()
    with sys.modules["jax.core"].eval_context():
        return current != trace_state()


def is_jax_tracer(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def holds_jax_tracers(*trees: Any) -> bool:
    return jax_is_tracing() and any(map(is_jax_tracer, sys.modules["jax"].tree.leaves(trees)))


def goes_to_jax(*values: Any) -> bool:
    """Whether JAX takes a call with these arguments.

    Inside JAX's transformations it takes even those with no tracer, since `mnp.zeros(3).at[i]` must work there too.
    """
    active = handler.get()
    if isinstance(active, Trace):
        return holds_jax_tracers(values)
    return active is not compute or is_compared() or jax_is_tracing()


def is_compared() -> bool:
    """Whether JAX is running a function as `compare`'s reference."""
    return _jax_watcher.get() is not None


def jax_traces_for_us() -> bool:
    """Whether what JAX is tracing will become a graph of ours, as inside `mm.grad`."""
    return handler.get() is not compute and not is_compared() and jax_is_tracing()


@contextlib.contextmanager
def outside_jax() -> Iterator[None]:
    """For code that computes on NumPy arrays, and may be called while JAX is tracing something else."""
    untraced = sys.modules["jax.core"].eval_context() if jax_is_tracing() else contextlib.nullcontext()
    with setting(handler, compute), setting(_jax_watcher, None), untraced:
        yield


def public(function: Decorated, name: str | None = None, *, partial: bool = False, under_jax: Any = None) -> Decorated:
    """Make a function on tracers one of `mnp` or `lax`. Unless it is `partial`, JAX traces it on unknown sizes.

    `under_jax` takes the calls that go to JAX, in place of the namesake. A keyword that only the namesake has makes
    that one serve the call.
    """
    function.__name__ = function.__qualname__ = name or function.__name__

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if goes_to_jax(args, kwargs):
            if jax_traces_for_us():
                args = unseen_by_jax(args)
                kwargs = {key: unseen_by_jax(value) for key, value in kwargs.items()}
            result = hand_over(under_jax or _namesake(call), args, kwargs)
            if watcher := _jax_watcher.get():
                watcher(function, args, kwargs, result)
            return result
        try:
            if not partial and isinstance(handler.get(), Trace):
                _require_static(function, (*args, *kwargs.values()))
            return traced_or_at_once(function, *args, **kwargs)
        except LeftToJax:
            pass
        except (VaryingSize, _PartialShape):
            if not (under_jax or _found_in_jax(call)):
                raise
        except tuple(_MISTAKES) as error:
            if isinstance(error, Error) or from_users_code(error):
                raise
            if not (_lacks_keyword(function, kwargs) and _found_in_jax(call)):
                raise as_ours(function.__name__, error) from error
        return delegate(under_jax or _namesake(call), args, kwargs, True)

    return exported(call)  # pyright: ignore[reportReturnType]


def hand_over(theirs: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    return theirs(*map(for_jax, args), **{key: for_jax(value) for key, value in kwargs.items()})


def unseen_by_jax(value: Any) -> Any:
    """A user's function as a new object. JAX keeps its trace of one that it has seen, with the values read then."""
    if type(value) in (list, tuple):
        return type(value)(map(unseen_by_jax, value))
    if not callable(value) or isinstance(value, type) or not sys.modules["jax"].tree_util.all_leaves([value]):
        return value
    is_jaxs = str(getattr(value, "__module__", "")).partition(".")[0] == "jax"
    return value if is_jaxs or is_exported(value) or isinstance(value, np.ufunc) else functools.partial(value)


def as_ours(name: str, error: Exception, at: Location | None = None) -> Error:
    """One of Python's errors as ours of the same kind."""
    kind = next((ours for theirs, ours in _MISTAKES.items() if isinstance(error, theirs)), BadValue)
    return kind(f"{name}: {error}", at)


def _lacks_keyword(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return not takes_any and not kwargs.keys() <= parameters.keys()


def polymorphic(function: Decorated, name: str | None = None) -> Decorated:
    """A public function that infers through unknown sizes and ranks."""
    return public(function, name, partial=True)


def exported(thing: Decorated) -> Decorated:
    """Mark a function or a class that has a namesake in JAX."""
    thing._exported = True  # pyright: ignore[reportFunctionMemberAccess]
    return thing


@in_ieee_mode
def traced_or_at_once(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on tracers. Outside a trace it gets one of its own, and its results are new arrays."""
    if isinstance(handler.get(), Trace):
        return function(*args, **kwargs)
    constants = Constants(runs_at_once=not any(map(_calls_back, (*args, *kwargs.values()))))
    with Trace(constants=constants).active() as trace:
        leaves, tree = optree.tree_flatten(function(*args, **kwargs))
        computation = trace.finish(tuple(leaf for leaf in leaves if isinstance(leaf, Tracer)))
    arrays = (np.array(value, order="C") for value in evaluate(computation, ()))
    return tree.unflatten(next(arrays) if isinstance(leaf, Tracer) else leaf for leaf in leaves)


def numpy_level(op: Op) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Make a function on tracers of known sizes the expansion of an op of `ir/ops/deferred.py`.

    What comes back expands at once on known sizes, and records the op on others. Its result is weak when the first
    operand is.
    """

    def register(expansion: Callable[..., Value]) -> Callable[..., Value]:
        @cast(Hook, op.expand).implement
        def expand(*operands: Value, **attributes: Any) -> Value:
            return traced_or_at_once(lambda: expansion(*map(lifted, operands), **attributes))

        def call(*operands: Value, **attributes: Any) -> Value:
            known = all(instruction_of(x).shape.is_static for x in operands)
            result = expansion(*operands, **attributes) if known else op(*operands, **attributes)
            weak = operands[0].weak_type and result.dtype == operands[0].dtype
            return result if result.weak_type == weak else with_weak_type(result, weak)

        return call

    return register


def lifted(value: Value) -> Value:
    """A tracer of the active trace for an array, a literal or a node."""
    trace: Any = handler.get()
    return trace.wrap(trace.lift(value))


def _calls_back(argument: Any) -> bool:
    """Whether it is a function or a list with one, through which the user's code may write to an array in mid-trace."""
    parts = argument if isinstance(argument, tuple | list) else [argument]
    return any(callable(part) and not isinstance(part, type) for part in parts)


def _require_static(function: Callable[..., Any], values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Tracer | Node):
            if not instruction_of(value).shape.is_static:
                shape = instruction_of(value).shape
                raise _PartialShape(f"{function.__name__} has no rule for the partial shape {shape}")
        elif isinstance(value, tuple | list | dict):
            _require_static(function, value.values() if isinstance(value, dict) else value)


@contextlib.contextmanager
def within_limits(doing: str) -> Iterator[None]:
    """Running out of memory or of Python's stack is an error of ours, unless the user's own code did it."""
    try:
        yield
    except (MemoryError, RecursionError) as error:
        raise_past_limit(doing, error)


def raise_past_limit(doing: str, error: MemoryError | RecursionError) -> NoReturn:
    if isinstance(error, Error) or from_users_code(error):
        raise error
    lacked = "memory" if isinstance(error, MemoryError) else "room on Python's stack"
    raise TooLarge(f"there is not enough {lacked} to {doing}: {error}".removesuffix(": ")) from error


def from_users_code(error: BaseException) -> bool:
    """Whether a function that the user gave us, such as a loop's body, raised it. Then it passes unchanged."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    others = [frame for frame in frames if not frame.f_code.co_filename.startswith(OURS)]
    return any(str(frame.f_globals.get("__name__")).partition(".")[0] not in _CALLED_BY_US for frame in others)


def is_exported(value: Any) -> bool:
    return callable(value) and getattr(value, "_exported", False) is True


def _found_in_jax(ours: Any) -> Any:
    path = next((path for path, module in NAMESPACES.items() if vars(module).get(ours.__name__) is ours), None)
    return path and getattr(importlib.import_module(path), ours.__name__, None)


def _namesake(ours: Any) -> Any:
    theirs = _found_in_jax(ours)
    if theirs is None:
        raise Unsupported(f"this version of JAX has no {ours.__name__}")
    return theirs


def jax_array_method(value: Tracer | Node) -> Callable[[], Any]:
    """`__jax_array__`, which our tracers have only while JAX traces for us."""
    if (method := jax_conversion.get(lambda _: None)(value)) is None:
        raise AttributeError("__jax_array__")
    return method


def for_jax(value: Any) -> Any:
    """JAX knows its own reducers by identity, and its dimension numbers and enumerations by class."""
    if type(value) is slice:
        return slice(*map(for_jax, (value.start, value.stop, value.step)))
    if isinstance(value, Tracer) and is_size(value) and hasattr(value, "__jax_array__"):
        return size_in(value, lambda array, axis: for_jax(array).shape[axis])
    if isinstance(value, Tracer | Node):
        return value.__jax_array__() if hasattr(value, "__jax_array__") else value  # pyright: ignore[reportAttributeAccessIssue]
    if type(value) in (list, tuple):
        return type(value)(map(for_jax, value))
    if is_exported(value):
        return _namesake(value)
    if is_exported(type(value)):
        theirs = _namesake(type(value))
        return getattr(theirs, value.name) if isinstance(value, enum.Enum) else theirs(*value)
    return value
