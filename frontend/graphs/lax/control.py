"""Branches and loops over pytrees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import optree

from ....ir import ops
from ....ir.program import control_flow
from ....ir.program.trace import Value, trace_closure, type_of, unpack, with_weak_type
from ....ir.signatures.arguments import integers
from ....ir.support.errors import BadShape, require
from ....ir.types.dtypes import KIND, PRED, S32, S64
from ....ir.types.shape import Shape
from ..arrays.dispatch import polymorphic, public
from ..arrays.promotion import common_type, convert, match, operand, reshaped
from .movement import full, position

_NO_OPERAND: Any = object()
_BRANCHES_DIFFER = "one branch gives {} and another {}"
_CARRY_CHANGED = "the loop starts with {}, but its body gives {}"


def _flatten(tree: Any) -> tuple[list[Value], Any]:
    leaves, structure = optree.tree_flatten(tree)
    return [operand(leaf) for leaf in leaves], structure


def _weakened(values: Sequence[Value], weak: Sequence[bool]) -> list[Value]:
    return [with_weak_type(x, flag) for x, flag in zip(values, weak)]


def _conformed(values: Sequence[Value], models: Sequence[Value], complaint: str) -> list[Value]:
    """`values` in the types of `models`, which they must have unless they are weak."""
    results = []
    for x, model in zip(values, models):
        if x.weak_type and common_type(x, model)[0] == model.dtype:
            x = convert(x, model.dtype, weak=True)
        require(type_of(x).is_compatible_with(type_of(model)), complaint, type_of(model), type_of(x))
        results.append(x)
    return results


@polymorphic
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _NO_OPERAND) -> Any:
    (index,) = match(index)
    require(len(branches), "switch needs at least one branch")
    require(index.ndim == 0 and KIND[index.dtype] in "iu", "switch takes an integer scalar, not {}", type_of(index))
    index = position(index, len(branches), wrap=False)
    index = ops.clamp(convert(0, index.dtype), index, convert(len(branches) - 1, index.dtype))
    return _branch(index, branches, operands if operand is _NO_OPERAND else (operand,))


@polymorphic
def cond(
    pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    pred = convert(pred, PRED)
    require(pred.ndim == 0, "cond takes a scalar, not {}: mnp.where picks element by element", type_of(pred))
    return _branch(pred, [false_fun, true_fun], operands if operand is _NO_OPERAND else (operand,))


def _branch(index: Value, branches: Sequence[Callable[..., Any]], operands: tuple[Any, ...]) -> Any:
    leaves, tree = _flatten(operands)
    bodies = [_Body(lambda *xs, branch=branch: branch(*tree.unflatten(xs)), leaves) for branch in branches]
    for body in bodies:
        require(body.tree == bodies[0].tree, _BRANCHES_DIFFER, bodies[0].tree, body.tree)
    models = [min(column, key=lambda x: x.weak_type) for column in zip(*(body.results for body in bodies))]

    def run(body: _Body, *values: Value) -> list[Value]:
        return _conformed(body(*values), models, _BRANCHES_DIFFER)

    results = control_flow.switch(convert(index, S32), [functools.partial(run, body) for body in bodies], leaves)
    return bodies[0].tree.unflatten(_weakened(results, [x.weak_type for x in models]))


class _Body:
    """A user's function, traced ahead so that its results' types are known before the loop or the branch is built."""

    results: list[Value]
    tree: Any

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Value], shapes: Sequence[Shape] = ()) -> None:
        def flat(*parameters: Value) -> tuple[Value, ...]:
            self.results, self.tree = _flatten(function(*_weakened(parameters, [x.weak_type for x in inputs])))
            return tuple(self.results)

        self._computation, self._captured = trace_closure(flat, shapes or [type_of(x) for x in inputs])

    def __call__(self, *arguments: Value) -> list[Value]:
        results = control_flow.inline_results(self._computation, [*arguments, *self._captured])
        return _weakened(results, [x.weak_type for x in self.results])


def _loop_body(function: Callable[..., Any], init: Any, xs: Any = None) -> tuple[_Body, list[Value], Any]:
    """Trace `function(carry, x) -> (carry, y)`, and again if a weak carry turns out to have another type."""
    carry, carry_tree = _flatten(init)
    rows, row_tree = _flatten(xs)
    count = len(carry)

    def step(*values: Value) -> Any:
        pair = function(carry_tree.unflatten(values[:count]), row_tree.unflatten(values[count:]))
        require(isinstance(pair, tuple | list) and len(pair) == 2, "the body of a scan must give a pair (carry, y)")
        after = optree.tree_structure(pair[0])
        require(after == carry_tree, _CARRY_CHANGED, carry_tree, after)
        return tuple(pair)

    while True:
        body = _Body(step, carry + rows, [type_of(x) for x in carry] + [type_of(x).subshape(1) for x in rows])
        types = [common_type(x, y) if x.weak_type else (x.dtype, False) for x, y in zip(carry, body.results)]
        if all(x.dtype == dtype for x, (dtype, _) in zip(carry, types)):
            return body, carry + rows, carry_tree
        carry = [convert(x, *promoted) for x, promoted in zip(carry, types)]


@polymorphic
def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    body, carry, tree = _loop_body(lambda state, _: (body_fun(state), None), init_val)

    def test(*state: Value) -> Value:
        return operand(cond_fun(tree.unflatten(_weakened(state, [x.weak_type for x in carry]))))

    final = control_flow.while_loop(test, lambda *state: _conformed(body(*state), carry, _CARRY_CHANGED), carry)
    return tree.unflatten(_weakened(final, [x.weak_type and y.weak_type for x, y in zip(carry, body.results)]))


@polymorphic
def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any, *, unroll: Any = None) -> Any:
    start, stop = match(lower, upper)
    scalars = start.ndim == stop.ndim == 0 and KIND[start.dtype] in "iu"
    require(scalars, "fori_loop takes integer scalars for its bounds, not {} and {}", type_of(start), type_of(stop))
    limit = upper if type(upper) is int else stop  # a constant in the condition shows the trip count
    return while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, body_fun(*s)), (start, init_val))[1]


@public
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> tuple[Any, Any]:
    xs = optree.tree_map(operand, xs)
    lengths = {x.shape[:1] for x in optree.tree_leaves(xs)} | (set() if length is None else {integers(length)})
    if len(lengths) != 1 or () in lengths:
        raise BadShape(f"scan needs `xs` with one leading size, or a `length`, but got the sizes {sorted(lengths)}")
    ((steps,),) = lengths
    body, inputs, tree = _loop_body(f, init, xs)
    count = tree.num_leaves
    carry = inputs[:count]
    arrays = inputs[count:]
    stacks = [full((steps, *y.shape), 0, y.dtype) for y in body.results[count:]]

    def step(counter: Value, *state: Value) -> list[Value]:
        at = steps - 1 - counter if reverse else counter
        zero = convert(0, S64)
        rows = [ops.dynamic_slice(x, at, *[zero] * (x.ndim - 1), dynamic_slice_sizes=(1, *x.shape[1:])) for x in arrays]
        results = body(*state[:count], *(reshaped(row, row.shape[1:]) for row in rows))
        written = [
            ops.dynamic_update_slice(stack, reshaped(y, (1, *y.shape)), at, *[zero] * y.ndim)
            for stack, y in zip(state[count:], results[count:])
        ]
        return [counter + 1, *_conformed(results, carry, _CARRY_CHANGED), *written]

    final = [*carry, *stacks]
    if steps:
        final = control_flow.while_loop(lambda counter, *_: counter < steps, step, [convert(0, S64), *final])[1:]
    weak = [y.weak_type and y.dtype == x.dtype for x, y in zip(final, body.results)]
    return body.tree.unflatten(_weakened(final, weak))


@public
def map(f: Callable[[Any], Any], xs: Any, *, batch_size: int | None = None) -> Any:
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


@public
def composite(decomposition: Callable[..., Any], name: str, version: int = 0) -> Callable[..., Any]:
    """A composite means its decomposition."""
    return decomposition


@polymorphic
def stop_gradient(x: Any) -> Any:
    return optree.tree_map(operand, x)


@polymorphic
def optimization_barrier(operand: Any, /) -> Any:
    leaves, tree = _flatten(operand)
    return tree.unflatten(_weakened(unpack(ops.opt_barrier(tuple(leaves))), [x.weak_type for x in leaves]))


__all__ = ["composite", "cond", "fori_loop", "map", "optimization_barrier", "scan", "stop_gradient", "switch"]
__all__ += ["while_loop"]
