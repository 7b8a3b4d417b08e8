"""The ways to run a program. A side turns a module into a function from NumPy arrays to NumPy arrays."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ....ir import ops
from ....ir.core.graph import CALLS, Instruction, leaves_in
from ....ir.core.interpreter import evaluate, run
from ....ir.core.registry import Attrs, Op, handler
from ....ir.core.traits import Trait
from ....ir.module import Module
from ....ir.program.cse_keys import cse_key
from ....ir.program.program import Program
from ....ir.program.trace import Trace
from ....ir.support.context import setting
from ....ir.types.convert import widen
from ....ir.types.dtypes import KIND
from ....ir.types.shape import Shape
from ....ir.types.tuples import leaves_of
from ...graphs.arrays import dispatch
from ...graphs.optimizing.optimize import optimize
from ...jax.bridge.internals import stored
from ...jax.bridge.interop import to_jax
from ...jax.bridge.sources import jax_errors
from ...jax.real_xla import real_xla
from ...jit.executable import compile
from ..accuracy.widening import rounds
from . import graphs

Evaluator = Callable[[Program], Callable[..., Any]]
EAGER = "eager JAX"
JIT = "jax.jit"
_NOT_COMPUTED = (ops.constant, ops.tuple_, ops.get_tuple_element)
_BY_IEEE = (ops.add, ops.subtract, ops.multiply, ops.divide, ops.sqrt)


def ours(program: Program, history: Sequence[Any] = (), backend: str = "numpy") -> Callable[..., Any]:
    """Our side, after the lists of passes that the compared module went through."""
    module = Module(program)
    for passes in history:
        module = optimize(module, passes)
    return compile(module, backend)


def as_specified(program: Program) -> Callable[..., Any]:
    """Our side with none of the user's rules, and none of the user's kernels that an expansion can stand for."""
    return ours(graphs.by_expansions(program))


def jitted(program: Program, **options: Any) -> Callable[..., Any]:
    function = jax.jit(to_jax(Module(graphs.by_expansions(program))), compiler_options=options or None)

    def call(*arguments: Any) -> Any:
        with jax_errors("XLA cannot run this module"), jax.enable_x64(), real_xla():
            return jax.tree.map(np.asarray, function(*arguments))

    return call


class OpByOp:
    """A module as eager JAX runs a function: XLA compiles each op alone, and each loop or branch whole.

    With `skips_settled`, XLA is spared the ops that can have one result alone.
    """

    def __init__(self, skips_settled: bool = False) -> None:
        self._skips_settled = skips_settled
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, program: Program) -> Callable[..., Any]:
        entry = graphs.by_expansions(program).entry
        return lambda *arguments: evaluate(entry, arguments, self._step)

    def _step(self, instruction: Instruction, operands: list[Any]) -> Any:
        if instruction.op in _NOT_COMPUTED:
            return run(instruction, operands)
        if self._skips_settled and _is_settled(instruction):
            result = run(instruction, operands)
            if instruction.has(Trait.MOVES) or not any(map(_has_subnormals, leaves_of((*operands, result)))):
                return result
        key = cse_key(instruction), *(operand.shape for operand in instruction.operands)
        if key not in self._compiled:
            self._compiled[key] = jitted(graphs.alone(instruction))
        return self._compiled[key](*operands)[0]


def _is_settled(x: Instruction) -> bool:
    """Whether it rounds nothing, or as IEEE 754 says. XLA departs from that for subnormals alone."""
    if x.has(CALLS) or any(KIND[leaf.dtype] not in "biuf" for leaf in leaves_in([x, *x.operands])):
        return False
    if x.op is ops.convert:
        return x.operands[0].shape.dtype.itemsize < 8 and x.shape.dtype.itemsize > 1  # or else it may round twice
    return x.op in _BY_IEEE or not rounds(x)


def _has_subnormals(x: np.ndarray) -> bool:
    if KIND[x.dtype] != "f":
        return False
    sizes = np.abs(widen(x))
    return bool(((sizes > 0) & (sizes < np.finfo(sizes.dtype).smallest_normal)).any())


def on_jax(function: Callable[..., Any], args: Sequence[Any], x64: bool, *watcher: dispatch.Watcher) -> Any:
    """Call a function with `mnp`, `lax` and the ops redirected to JAX."""
    redirected = setting(handler, _call_op)
    running = jax_errors("JAX cannot run this function")
    with running, real_xla(), jax.enable_x64(x64), redirected, dispatch.to_jax(*watcher):
        return jax.tree.map(jax.numpy.asarray, function(*jax.tree.map(_copied, args)))


def _copied(leaf: Any) -> Any:
    """A jitted function may donate its arguments, and the user's must stay."""
    return leaf.copy() if isinstance(leaf, jax.Array) else jax.numpy.asarray(leaf)


def host_leaves(tree: Any) -> list[np.ndarray]:
    return [np.asarray(stored(jax.numpy.asarray(leaf))) for leaf in jax.tree.leaves(tree)]


def _call_op(op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    """An op that a function calls directly, on JAX's values. A kernel runs through `pure_callback`."""
    if op.kernel is not None and not op.builtin:
        op = dataclasses.replace(op, kernel=functools.partial(_outside_jax, op.kernel))
    arrays = [jax.numpy.asarray(x) for x in operands]
    with Trace().active() as trace:
        entry = trace.finish(trace(op, [trace.parameter(Shape(x.dtype, x.shape)) for x in arrays], attrs))
    result = to_jax(Module(graphs.by_expansions(Program(entry))))(*arrays)
    return result if op.builtin or isinstance(result, tuple) else (result,)  # a user's op unpacks it


def _outside_jax(kernel: Callable[..., Any], /, *operands: Any, **attrs: Any) -> Any:
    """XLA may call back on this thread, where a kernel's own calls of `mnp` would go to JAX again."""
    return contextvars.Context().run(np.errstate(all="ignore")(kernel), *operands, **attrs)
