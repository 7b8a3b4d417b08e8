"""What `compare` is given, brought to one form: a graph, its arguments, and each side's results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optree

from ...ir.module import Module, program_of
from ...ir.program.program import Program
from ...ir.support.errors import BadType, Error
from ...ir.types.dtypes import real_type
from ...ir.types.shape import Shape
from ...ir.types.tuples import leaves_of, nest
from ...ir.values.arrays import as_array_like
from ..arrays.dispatch import Watcher
from ..jax_bridge.interop import from_jax
from ..jit.executable import Executable, argument_leaves, narrowed_arguments
from ..jit.jitted import Jitted, without_static
from ..jit.tracing import WEAK, WrittenForJax, argument_array, name_of, trace
from . import graphs, sides
from .sides import EAGER, JIT, Side


@dataclass(frozen=True)
class Subject:
    written: Program  # static, with a flat tuple of results, and before any pass
    history: tuple[Any, ...]  # the lists of passes that it has been through
    backend: str
    arguments: tuple[Any, ...]
    paths: list[str]
    ours: list[np.ndarray]
    theirs: dict[str, list[np.ndarray]]
    op_by_op: Side
    watch_calls: Callable[[Watcher], Any] = lambda _: None  # runs a function on eager JAX again


def of_module(module: Module, args: Sequence[Any], backend: str) -> Subject:
    """An optimized module would hand a rule's mistake to JAX as well, so JAX gets the module that it came from."""
    program = program_of(module)
    args = narrowed_arguments(program, args)
    origin, history = program.origin or (program, ())
    graphs.require_repeatable(origin)
    ours = leaves_of(sides.ours(program, backend=backend)(*args))
    shapes = Shape.tuple_of(module.parameter_shapes)
    arguments = nest(
        shapes, map(as_array_like, argument_leaves(args, shapes), (leaf.dtype for leaf in shapes.leaves()))
    )
    written, op_by_op = graphs.as_written(origin, arguments), sides.OpByOp()
    jitted = list(sides.jitted(written)(*arguments))
    theirs = {EAGER: list(op_by_op(written)(*arguments)), JIT: jitted}
    paths = [f"[{at}]" if len(ours) > 1 else "" for at in range(len(ours))]
    return Subject(written, history, backend, arguments, paths, ours, theirs, op_by_op)


def of_function(function: Callable[..., Any], args: Sequence[Any], backend: str) -> Subject:
    if isinstance(function, Executable):
        raise BadType("compare takes a function or a module: pass the executable's `.module`")
    name_of(function)
    if isinstance(function, Jitted):
        function, args = without_static(function, args)
    args = optree.tree_map(_concrete, tuple(args))  # pyright: ignore[reportArgumentType, reportAssignmentType]
    program, x64 = _graph_of(function, args)
    graphs.require_repeatable(program)
    with jax.enable_x64(x64):
        arguments = tuple(sides.host_leaves(args))
        written = graphs.as_written(program, arguments)
        ours = list(sides.ours(written, backend=backend)(*arguments))
        eagerly = functools.partial(sides.on_jax, function, args, x64)
        fresh = jax.jit(lambda *args: function(*args))  # JAX may hold a trace of `function` from other settings
        trees = {EAGER: eagerly(), JIT: sides.on_jax(fresh, args, x64)}
        theirs = {name: sides.host_leaves(tree) for name, tree in trees.items()}
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(trees[JIT])]
    return Subject(written, (), backend, arguments, paths, ours, theirs, sides.OpByOp(), eagerly)


def _concrete(leaf: Any) -> Any:
    """Python's scalars stay weak, and JAX's arrays and pytrees stay JAX's."""
    is_jax = isinstance(leaf, jax.Array) or not jax.tree_util.all_leaves([leaf])
    array = leaf if is_jax else argument_array(leaf)
    return leaf if type(leaf) in WEAK else array


def _graph_of(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Program, bool]:
    """The function's graph, and whether JAX needs 64-bit types for it. One that we cannot trace may be JAX's own."""
    try:
        with jax.enable_x64():
            return program_of(trace(function, *args)), True
    except Exception as our_error:
        types = [x.dtype for x in jax.tree.leaves(args) if isinstance(x, np.ndarray)]
        x64 = jax.enable_x64.value or any(real_type(dtype).itemsize == 8 for dtype in types)
        try:
            with jax.enable_x64(x64):
                return program_of(from_jax(function, *args)), x64
        except Exception:
            if isinstance(our_error, Error) and not isinstance(our_error, WrittenForJax):
                raise our_error from None
            raise
