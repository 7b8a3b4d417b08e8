"""From a Python function to a module."""

from __future__ import annotations

import builtins
import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import optree

from ...ir.core.graph import walk
from ...ir.core.registry import DEFAULT, Registry, add_op
from ...ir.module import Module
from ...ir.program.constants import Constants
from ...ir.program.program import ArgumentName, Program
from ...ir.program.trace import Trace, Tracer, Value, asked_metadata, refuse_traced, unpack_all
from ...ir.support.collector import collector_paused
from ...ir.support.context import setting
from ...ir.support.errors import BadType, BadValue, Error, TooLarge
from ...ir.support.float_mode import in_ieee_mode
from ...ir.types import dtypes
from ...ir.types.shape import Shape, shape_of
from ...ir.types.tuples import pack
from ...ir.values.arrays import as_array
from ...ir.values.literal import Literal
from ..graphs.arrays.argument_names import argument_names
from ..graphs.arrays.dispatch import from_users_code, within_limits
from ..graphs.numpy.methods import ArrayTracer

WEAK = {int: dtypes.S64, float: dtypes.F64, complex: dtypes.C128}
_SORTED_DICTS: Any = (dict, getattr(builtins, "frozendict", dict))  # the second came with Python 3.15


@within_limits("trace this function")
def trace(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Module:
    """Record `fn` as a module, with nothing optimized. Arguments are pytrees of arrays, Python scalars or shapes."""
    leaves, tree = flattened((args, kwargs))

    def call(*tracers: Value) -> Any:
        traced_args, traced_kwargs = rebuilt(tree, tracers)
        return fn(*traced_args, **traced_kwargs)

    program, results = trace_flat(call, leaves, name_of(fn))
    program.result_names = tuple(path.codify("") for path in results.accessors())
    for parameter, name in zip(program.entry.parameters, _leaf_names(fn, args, kwargs)):
        parameter.name = name
    program.argument_names = names_in(fn, tree)
    return Module(program)


def names_in(fn: Callable[..., Any], tree: optree.PyTreeSpec) -> tuple[ArgumentName, ...]:
    """`tree` is the structure of a call's `(args, kwargs)`."""
    return argument_names(fn, ((path[1].entry, path[2:].codify("")) for path in tree.accessors()))


def flattened(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    try:
        return optree.tree_flatten(tree)
    except RecursionError:
        raise TooLarge(f"a pytree holds itself, or nests past the limit of {optree.MAX_RECURSION_DEPTH}") from None


def rebuilt(tree: optree.PyTreeSpec, leaves: Sequence[Any]) -> Any:
    """Each dict has its keys sorted, as in JAX, since one trace serves every order of them."""
    one_level: Any = optree.tree_flatten_one_level

    def in_order(node: Any) -> Any:
        if type(node) not in (*_SORTED_DICTS, collections.defaultdict):
            return node
        items = [(key, node[key]) for key in one_level(node).entries]
        if type(node) in _SORTED_DICTS:
            return type(node)(items)
        return collections.defaultdict(node.default_factory, items)

    return tree.traverse(leaves, in_order)


def _leaf_names(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[str]:
    """What the function calls each leaf of its arguments, as in `x` or `layers.0.bias`; "" if it has no name."""
    code = getattr(fn, "__code__", None)
    names = code.co_varnames[hasattr(fn, "__self__") : code.co_argcount] if code else ()
    positional = dict(enumerate(names))
    for is_keyword, key, *path in optree.tree_paths((args, kwargs)):  # pyright: ignore[reportArgumentType]
        name = key if is_keyword else positional.get(key, "")
        yield ".".join(map(str, [name, *path])) if name else ""


def name_of(fn: Callable[..., Any]) -> str:
    if not callable(fn):
        raise BadType(f"expected a function, not {type(fn).__name__}")
    name = getattr(fn, "__name__", "")
    return name if name.isidentifier() and name.isascii() else "main"


@in_ieee_mode
@collector_paused()
def trace_flat(
    call: Callable[..., Any], leaves: Sequence[Any], name: str, constants: Constants | None = None
) -> tuple[Program, optree.PyTreeSpec]:
    """The program, and the structure of what `call` returned."""
    with Trace(constants=constants).active() as recording:
        parameters = [recording.parameter(describe(leaf), type(leaf) in WEAK) for leaf in leaves]
        results, tree = flattened(_called(call, parameters))
        try:
            entry = recording.finish(pack(results))
        except BadType as error:
            raise BadType(f"the function must return a pytree of arrays: {error.cause}") from None
    program = Program(entry, name)
    program.registry = _registry_of(program)
    return program, tree


class WrittenForJax(BadType):
    """The traced function handed a tracer to another library."""


def _called(call: Callable[..., Any], parameters: Sequence[Tracer]) -> Any:
    try:
        return call(*map(unpack_all, parameters))
    except Error:
        raise
    except TypeError as error:
        if repr(ArrayTracer) in str(error):  # JAX names the class that it does not know
            cure = "use minormajor.numpy and minormajor.lax, or for JAX code minormajor.jax.jit or mm.from_jax"
            raise WrittenForJax(f"a function of another library got a traced array: {cure}") from error
        if from_users_code(error):
            raise
        raise BadType(f"the arguments do not fit the function: {error}") from error


def _registry_of(program: Program) -> Registry:
    """A registry that knows the module's ops, which may come from private ones."""
    used = {x.op for x in walk(program.entry) if not x.op.builtin}
    if all(DEFAULT.get(op.name) is op for op in used):
        return DEFAULT
    registry = Registry()
    for op in used:
        if op.name not in registry:
            add_op(registry, op)
    return registry


def describe(leaf: Any) -> Shape:
    """The shape of an argument's leaf, which may be only a description of an array."""
    if isinstance(leaf, Shape):
        return leaf
    if isinstance(leaf, Tracer):
        refuse_traced(leaf, "compiling a function", "call the function itself")
    if isinstance(shape := getattr(leaf, "shape", None), Shape):
        return shape.without_layout()
    if isinstance(shape, tuple) and hasattr(leaf, "dtype") and not isinstance(leaf, np.ndarray):
        return Shape(leaf.dtype, shape)
    return shape_of(argument_array(leaf))


def argument_array(leaf: Any) -> np.ndarray:
    if isinstance(leaf, Literal):
        return leaf.to_numpy()
    if type(leaf) is int and not -(2**63) <= leaf < 2**63:
        raise BadValue(f"the Python integer {leaf} does not fit in 64 bits")
    if isinstance(leaf, str | Shape):
        cure = "a jit function can take it in static_argnums, and mm.trace takes an mm.Shape, not its text"
        raise BadType(f"the argument {leaf!r} is not an array; {cure}")
    if isinstance(leaf, Tracer):
        refuse_traced(leaf, "an executable", "call the traced function itself, or its mm.jit")
    return as_array(leaf)


@contextlib.contextmanager
def metadata(
    *, op_type: str | None = None, op_name: str | None = None, file: str | None = None, line: int | None = None
) -> Iterator[None]:
    """Give these fields of `.location` to the ops that are traced inside. An inner block overrides an outer one."""
    texts = {"op_type": op_type, "op_name": op_name, "file": file}
    for name, text in texts.items():
        if not isinstance(text, str | None):
            raise BadType(f"the metadata {name} is text, not {text!r}")
    if line is not None and not (type(line) is int and 0 <= line < 2**31):
        raise BadValue(f"the metadata line is a line number, not {line!r}")
    fields: dict[str, Any] = {name: value for name, value in {**texts, "line": line}.items() if value is not None}
    jax = sys.modules.get("jax")
    scope = jax.named_scope(op_name) if jax and op_name else contextlib.nullcontext()  # under `mm.grad`, JAX traces
    with setting(asked_metadata, {**(asked_metadata.get() or {}), **fields}), scope:
        yield
