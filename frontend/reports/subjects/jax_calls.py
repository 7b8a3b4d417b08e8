"""A call of JAX code as a pure function from arrays to arrays.

The libraries' own `jit`s take more than pytrees of arrays: Equinox modules that hold functions, NNX objects and refs
that are updated in place, and keywords. Here the arrays are taken out of all of them, and the function gets copies that
are rebuilt around its tracers, so the user's objects never change. What it leaves in those copies is a result too.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.extend import source_info_util

from ....ir.program.trace import asked_metadata
from ....ir.support.context import setting
from ....ir.support.errors import BadValue
from ....ir.support.frames import path_in_library
from ....ir.support.scopes import layer_in
from ....ir.types.shape import Shape
from ....ir.values.literal import Literal
from ...graphs.arrays.argument_names import argument_names
from ...jax.bridge.sources import jax_errors, jaxpr_of

_ARRAYS = (np.ndarray, jax.Array, jax.ShapeDtypeStruct, Shape, Literal)
_NUMBERS = (int, float, complex, np.generic)
_BOUND = "<bound>"  # a key that no keyword has
ArgumentPath = tuple[int | str, str]  # an argument's position or keyword, and the code that leads on to a leaf


class PureCall(NamedTuple):
    function: Callable[..., list[Any]]  # from the leaves to the results, and then to the new value of each state
    leaves: list[Any]
    paths: list[ArgumentPath]  # of the leaves
    result_names: list[str]
    states: dict[int, int]  # for a result that is the new value of a leaf: that leaf's number
    refs: list[int]  # the leaves that are refs' values, which are updated where they lie


def is_jax_only(function: Any, tree: Any) -> bool:
    """Whether a call has a part that our own tracing cannot take."""
    return any(map(_is_nnx, _bound_objects(function))) or any(
        isinstance(leaf, jax.Ref) or _is_nnx(leaf) or _is_equinox(leaf)
        for leaf in jax.tree.leaves(tree, is_leaf=lambda x: _is_nnx(x) or _is_equinox(x))
    )


def pure_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], static: Container[int]
) -> PureCall:
    """`static` has the positions of arguments that are handed on as they are."""
    parts = _FlatCall(function, args, kwargs, static)
    numbers = {path: number for number, path in enumerate(parts.paths)}
    result_names: list[str] = []
    states: dict[int, int] = {}

    def flat(*tracers: Any) -> list[Any]:
        results, objects = parts.call(tracers)
        named = _result_leaves(results)
        states.clear()
        for path, value in parts.state_of(objects):
            if (number := numbers.get(path)) is not None:
                if value is tracers[number]:
                    continue
                states[len(named)] = number
            named.append((_spelled(function, path), value))
        result_names[:] = [name for name, _ in named]
        return [value for _, value in named]

    flat.__name__ = getattr(function, "__name__", "main")
    with jax_errors("JAX cannot trace this function"):
        # `from_jax` asks for this very trace, so JAX makes it only once.
        closed = jaxpr_of(flat, parts.leaves)
    call = PureCall(flat, parts.leaves, parts.paths, result_names, states, [])
    return _with_refs_as_leaves(call, closed, function, parts.ref_paths)


class _FlatCall:
    """A call taken apart: the leaves to trace, and all that is needed to put it together again."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], static: Container[int]
    ) -> None:
        self._function = function
        self._args = args
        self._keywords = list(kwargs)
        # A model that is called, or whose method is, may update itself as well.
        bound = [x if _is_nnx(x) else None for x in _bound_objects(function)]
        given: dict[int | str, Any] = {at: x for at, x in enumerate(args) if at not in static}
        given |= {**kwargs, _BOUND: bound}
        self._keys = list(given)
        entries, self._tree = jax.tree.flatten_with_path(list(given.values()), is_leaf=_is_nnx)
        self._entries = [leaf for _, leaf in entries]
        paths = [self._path_of(path) for path, _ in entries]
        self._objects = [at for at, leaf in enumerate(self._entries) if _is_nnx(leaf)]
        self._object_paths = [paths[at] for at in self._objects]
        # One split for all the objects, so that those that share a variable still share it afterwards.
        self._graph, state = _nnx().split([self._entries[at] for at in self._objects]) if self._objects else (None, {})
        state_entries, self._state_tree = jax.tree.flatten_with_path(state)
        self._entries += [leaf for _, leaf in state_entries]
        paths += [self._path_in_state(path) for path, _ in state_entries]
        takes_numbers = [
            isinstance(key, int) and not _is_equinox(function) and not is_in_equinox
            for key, value in given.items()
            for is_in_equinox in _in_equinox(value)
        ] + [True] * len(state_entries)
        self._traced = [at for at, pair in enumerate(zip(self._entries, takes_numbers)) if _is_traced(*pair)]
        self.leaves = [self._entries[at] for at in self._traced]
        self.paths = [paths[at] for at in self._traced]
        self.ref_paths = {id(leaf): path for leaf, path in zip(self._entries, paths) if isinstance(leaf, jax.Ref)}

    def call(self, tracers: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The function's results, and the copies of the NNX objects that it was given."""
        entries = list(self._entries)
        for at, tracer in zip(self._traced, tracers):
            entries[at] = tracer
        entries, state = entries[: self._tree.num_leaves], entries[self._tree.num_leaves :]
        objects = _nnx().merge(self._graph, self._state_tree.unflatten(state)) if self._objects else []
        for at, copy in zip(self._objects, objects):
            entries[at] = copy
        given = dict(zip(self._keys, self._tree.unflatten(entries)))
        args = [given.get(at, x) for at, x in enumerate(self._args)]
        function = _rebound(self._function, iter(given[_BOUND]))
        return function(*args, **{key: given[key] for key in self._keywords}), objects

    def state_of(self, objects: list[Any]) -> list[tuple[ArgumentPath, Any]]:
        entries = jax.tree.leaves_with_path(_nnx().state(objects)) if objects else []
        return [(self._path_in_state(path), x) for path, x in entries if isinstance(x, (*_ARRAYS, *_NUMBERS))]

    def _path_of(self, path: Sequence[Any]) -> ArgumentPath:
        key = self._keys[path[0].idx]
        if key == _BOUND:
            return "self" if path[1].idx == 0 else f"self.args[{path[1].idx - 1}]", ""
        return key, jax.tree_util.keystr(tuple(path[1:]))

    def _path_in_state(self, path: Sequence[Any]) -> ArgumentPath:
        """NNX's state is a tree of dicts, whose first key is an object's number and whose others are its attributes."""
        first, *keys = (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey))
        argument, code = self._object_paths[first]
        return argument, code + "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in keys)


def _is_traced(leaf: Any, takes_numbers: bool) -> bool:
    """Arrays always are. So is any other data in a plain positional argument, which JAX may then refuse."""
    if isinstance(leaf, _ARRAYS):
        return True
    return takes_numbers and not (isinstance(leaf, str | jax.Ref) or callable(leaf) or _is_nnx(leaf))


def _result_leaves(results: Any) -> list[tuple[str, Any]]:
    """Each with its path. A model that is returned may hold functions and names, which are no results."""
    entries = jax.tree.leaves_with_path(results)
    return [
        (jax.tree_util.keystr(path), leaf)
        for (path, leaf), is_in_equinox in zip(entries, _in_equinox(results, opens_nnx=True))
        if _is_traced(leaf, not is_in_equinox)
    ]


def _with_refs_as_leaves(call: PureCall, closed: Any, function: Any, paths: Mapping[int, ArgumentPath]) -> PureCall:
    """A trace has among its constants every ref that it uses, whether passed or closed over. Each gets a copy."""
    places = [at for at, constant in enumerate(closed.consts) if isinstance(constant, jax.Ref)]
    if not places:
        return call
    refs = [closed.consts[at] for at in places]
    count = len(call.leaves)

    @functools.wraps(call.function, ("__name__",))
    def on_copies(*leaves: Any) -> list[Any]:
        copies = dict(zip(places, map(jax.new_ref, leaves[count:])))
        constants = [copies.get(at, constant) for at, constant in enumerate(closed.consts)]
        results = jax.core.eval_jaxpr(closed.jaxpr, constants, *leaves[:count])
        return [*results, *(copy[...] for copy in copies.values())]

    ref_paths = [paths.get(id(ref), ("refs", f"[{number}]")) for number, ref in enumerate(refs)]
    numbers = list(range(count, count + len(refs)))
    return PureCall(
        on_copies,
        [*call.leaves, *(ref[...] for ref in refs)],
        [*call.paths, *ref_paths],
        [*call.result_names, *(_spelled(function, path) for path in ref_paths)],
        call.states | dict(enumerate(numbers, len(call.result_names))),
        numbers,
    )


def _spelled(function: Callable[..., Any], path: ArgumentPath) -> str:
    return argument_names(function, [path])[0].text


def _bound_objects(function: Any) -> list[Any]:
    """The callable object, or the owner of the method; and then what `functools.partial` has fixed."""
    if isinstance(function, functools.partial):
        return [*_bound_objects(function.func), *function.args, *function.keywords.values()]
    return [function.__self__ if inspect.ismethod(function) else function]


def _rebound(function: Any, replacements: Iterator[Any]) -> Any:
    """The function with others in the places of its `_bound_objects`. None leaves one as it is."""

    def replaced(old: Any) -> Any:
        return old if (new := next(replacements)) is None else new

    if isinstance(function, functools.partial):
        inner = _rebound(function.func, replacements)
        args = list(map(replaced, function.args))
        return functools.partial(inner, *args, **{key: replaced(x) for key, x in function.keywords.items()})
    return function.__func__.__get__(replaced(function.__self__)) if inspect.ismethod(function) else replaced(function)


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _is_nnx(value: Any) -> bool:
    return _nnx() is not None and isinstance(value, _nnx().Pytree | _nnx().Variable)


def _is_equinox(value: Any) -> bool:
    """`eqx.filter_jit` gives a module too."""
    return isinstance(value, getattr(sys.modules.get("equinox"), "Module", ()))


def _in_equinox(tree: Any, opens_nnx: bool = False) -> list[bool]:
    """For each leaf, whether it lies in an Equinox module, where all but the arrays are settings."""
    is_whole = None if opens_nnx else _is_nnx
    parts = jax.tree.leaves(tree, is_leaf=lambda x: _is_equinox(x) or (not opens_nnx and _is_nnx(x)))
    return [_is_equinox(part) for part in parts for _ in jax.tree.leaves(part, is_leaf=is_whole)]


@contextlib.contextmanager
def refusing_closed_over_updates(function: Callable[..., Any]) -> Iterator[None]:
    """`nnx.jit` empties an object that the function closes over before it refuses to update it, so that is undone."""
    saved = [(x, dict(vars(x))) for x in _nnx_objects_reached(function)] if _nnx() else []
    try:
        yield
    except nnx_refusal() as error:
        for x, attributes in saved:
            vars(x).update({**attributes, **vars(x)})
        cure = "pass it as an argument, and the report will work on a copy"
        raise BadValue(f"the function updates an NNX object that it closes over: {cure}") from error


def nnx_refusal() -> Any:
    """The class of the error with which NNX refuses to update an object that was made outside the trace."""
    return getattr(sys.modules.get("flax.errors"), "TraceContextError", ())


def _nnx_objects_reached(function: Callable[..., Any]) -> list[Any]:
    """Through attributes, containers and closures, and through the globals that the user's own code names."""
    seen: dict[int, Any] = {}
    pending: list[Any] = [function]
    while pending:
        if id(x := pending.pop()) in seen or issubclass(type(x), type | types.ModuleType | types.FrameType):
            continue
        seen[id(x)] = x
        if type(x) is not types.FunctionType:
            pending += gc.get_referents(x)
            continue
        pending += [x.__closure__, x.__defaults__, x.__kwdefaults__]
        if not path_in_library(x.__code__.co_filename):
            pending += map(x.__globals__.get, _names_in(x.__code__))
    return [x for x in seen.values() if _nnx().Pytree in type(x).__mro__]


def _names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]


def without_jax(trace: Callable[[], Any]) -> Any:
    """What `trace` gives, or None if it computes anything with JAX.

    It runs inside a trace of JAX's, where nothing is computed: so no ref and no NNX object can change.
    """
    results = []
    try:
        equations = jax.make_jaxpr(lambda: results.append(trace()))().eqns
    except nnx_refusal():
        raise
    except Exception:  # JAX's values have met ours, or the function has a mistake that the next trace will report
        return None
    return None if equations else results[0]


class _NamedScopes(Mapping[str, str]):
    """The metadata that `jax.named_scope` asks for, at whichever moment it is read."""

    def __getitem__(self, key: str) -> str:
        return self._fields()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields())

    def __len__(self) -> int:
        return len(self._fields())

    @staticmethod
    def _fields() -> dict[str, str]:
        scopes = layer_in(f"{source_info_util.current_name_stack()}/")
        return {"op_name": scopes} if scopes else {}


def keeping_named_scopes() -> contextlib.AbstractContextManager[None]:
    """Have our own traces name each op after the `jax.named_scope`s around it."""
    return setting(asked_metadata, _NamedScopes())
