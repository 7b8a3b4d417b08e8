"""A JAX function on tracers of unknown sizes. Its export becomes one op, which expands once more is known."""

from __future__ import annotations

import ast
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ....ir.ops import deferred
from ....ir.program.trace import Value, type_of, unpack, with_weak_type
from ....ir.support.context import setting
from ....ir.support.errors import BadValue, Error, Unsupported, require
from ....ir.types.bounds import limits, with_bounds
from ....ir.types.dtypes import C128, F64, S64
from ....ir.types.shape import Shape
from ....ir.types.tuples import one_or_tuple
from ...graphs.arrays.delegated import delegated
from ...graphs.arrays.dispatch import hand_over
from ...graphs.arrays.promotion import operand
from ..bridge.symbolic import SymbolicArguments, export_jaxpr, stored_shape, text_of
from .arguments import Arguments, LeafKind
from .closures import StandIns, UnknownSizes, delegating_to_jax, key_of, stand_ins

_NAMESPACES = (
    *("jax.numpy", "jax.numpy.fft", "jax.numpy.linalg", "jax.lax", "jax.lax.linalg", "jax.nn", "jax.random"),
    *("jax.scipy.fft", "jax.scipy.linalg", "jax.scipy.ndimage", "jax.scipy.signal", "jax.scipy.special"),
)
_SAMPLE_SIZE = 96  # for a size with no bound


def call_symbolically(function: Callable[..., Any], arguments: Arguments) -> Any:
    """JAX solves for its variables from the arguments, so each tracer that the function closes over becomes one."""
    inputs: dict[Any, Value] = {}
    types = SymbolicArguments()
    traced = arguments.traced(LeafKind.TRACER)
    missed = list(traced)
    results: list[Any] = []
    tree: Any = None

    def flat(*values: Any) -> list[Any]:
        nonlocal results, tree
        given = dict(zip(inputs, values))
        with setting(stand_ins, StandIns(given, missed)):
            call = arguments.rebuilt(LeafKind.TRACER, [given[key_of(x)] for x in traced])
            leaves, tree = jax.tree.flatten(hand_over(function, *call))
        results = [jax.numpy.asarray(x) if jax.export.is_symbolic_dim(x) else x for x in leaves]
        return list(filter(is_array, results))

    with delegating_to_jax() as captures:
        while True:
            for value in missed:
                if key_of(value) not in inputs:
                    inputs[key_of(value)] = value
                    types.add(type_of(value), getattr(value, "weak_type", False))
            missed.clear()
            try:
                closed, export = types.trace(flat, lambda closed: (closed, None if missed else export_jaxpr(closed)))
            except UnknownSizes:
                continue
            if export:
                break
    exported, constants = export
    if captures or exported.ordered_effects or any(callable(x) and not isinstance(x, type) for x in results):
        raise Unsupported("this call of JAX needs known sizes")
    shapes = list(map(stored_shape, exported.out_avals))
    operands = map(operand, (*constants, *inputs.values()))
    value = deferred.stablehlo_call(*operands, code=text_of(exported), result=one_or_tuple(shapes))
    arrays = map(with_weak_type, unpack(value), map(is_weak, closed.out_avals))
    return tree.unflatten(next(arrays) if is_array(leaf) else leaf for leaf in results)


def described_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record a call of one of JAX's own functions by name, if all that is no array in it is a literal.

    A size of the result is taken for unknown if it differs between two samples. The expansion checks the others.
    """
    name = function.__name__
    path = next((path for path in _NAMESPACES if getattr(importlib.import_module(path), name, None) is function), None)
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = [operand(leaf) for leaf in leaves if hasattr(leaf, "__array__") and not isinstance(leaf, type)]
    call = repr(tree.unflatten(... if hasattr(x, "__array__") and not isinstance(x, type) else x for x in leaves))
    call = call.replace("Ellipsis", "...")
    require(path, "it is none of JAX's own functions")
    shapes = list(map(type_of, arrays))

    def sampled(size_for: Callable[[int], int]) -> Any:
        types = [jax.ShapeDtypeStruct(_sample(x, size_for), x.dtype) for x in shapes]
        with delegating_to_jax():
            return jax.eval_shape(functools.partial(_with_arrays, function, call), *types)

    largest, result_tree = jax.tree.flatten(sampled(lambda size: size))
    smaller = jax.tree.leaves(sampled(lambda size: max(size // 2, 1)))
    is_bounded = not any(None in limits(shape) for shape in shapes)
    results = []
    for x, other in zip(largest, smaller, strict=True):
        shape = Shape(x.dtype, [size if size == its else None for size, its in zip(x.shape, other.shape, strict=True)])
        results.append(with_bounds(shape, x.shape) if is_bounded else shape)
    value = deferred.jax_call(*arrays, function=f"{path}.{name}", call=call, result=Shape.tuple_of(results))
    return result_tree.unflatten(unpack(value))


def _sample(shape: Shape, size_for: Callable[[int], int]) -> list[int]:
    return [size_for(bound or _SAMPLE_SIZE) if size is None else size for size, bound in zip(shape.dims, shape.bounds)]


def _with_arrays(function: Callable[..., Any], call: str, *arrays: Any) -> Any:
    given = iter(arrays)
    args, kwargs = jax.tree.map(lambda leaf: next(given) if leaf is ... else leaf, ast.literal_eval(call))
    return function(*args, **kwargs)


def expand_described_call(*arrays: Value, function: str, call: str, **_: Any) -> tuple[Value, ...]:
    """The text of a module may name any function, so only those that compute on arrays are looked up."""
    path, _dot, name = function.rpartition(".")
    is_allowed = path in _NAMESPACES and not name.startswith(("_", "from", "load", "save", "set_"))
    theirs: Any = getattr(importlib.import_module(path), name, None) if is_allowed else None
    require(callable(theirs), "there is no function called {}", function)
    try:
        return tuple(jax.tree.leaves(_with_arrays(delegated(theirs), call, *arrays)))
    except (SyntaxError, StopIteration, ValueError, TypeError) as error:
        if isinstance(error, Error):
            raise
        raise BadValue(f"{call!r} are no arguments for {function}") from None


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype != jax.dtypes.float0


def is_weak(aval: Any) -> bool:
    return aval.weak_type and aval.dtype in (S64, F64, C128)
