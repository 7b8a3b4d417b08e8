"""Shape inference, and the expansion of ops that are defined by other ops once their operands' sizes are known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from ...ir import ops
from ...ir.core.graph import CALLS, Computation, Instruction
from ...ir.ops import deferred
from ...ir.program.program import Program
from ...ir.program.size_values import size_values
from ...ir.program.trace import Value, trace_before
from ...ir.support.context import setting
from ...ir.support.errors import BadShape, Error, blame, require
from ...ir.types.bounds import is_symbolic
from ...ir.types.shape import MAX_NESTING, Shape

SizeNamer = Callable[[Instruction, int], Any]  # the symbolic size for a value of the program that has this bound
_name_size: ContextVar[SizeNamer | None] = ContextVar("name_size", default=None)


def infer_shapes(program: Program) -> bool:
    return _infer(program.entry, expanding=False)


def expand(program: Program, name_size: SizeNamer | None = None) -> bool:
    """An expansion may tell more than its op's rule did, so this infers as it goes."""
    with setting(_name_size, name_size):
        return _infer(program.entry, expanding=True)


def specialized(program: Program, shapes: Iterable[Shape]) -> Program:
    """A clone whose parameters also know what `shapes` tell. Inference has yet to spread that."""
    program = program.clone()
    for parameter, shape in zip(program.entry.parameters, shapes):
        parameter.shape = _refined(parameter.shape, shape)
    return program


def _refined(shape: Shape, news: Shape) -> Shape:
    """All that the two shapes tell, with the layouts of the first."""
    if not shape.is_compatible_with(news):
        raise BadShape(f"its shape is {shape}, but its operands give {news}")
    leaves = iter(news.leaves())
    return shape.map_leaves(lambda leaf: leaf.merge(next(leaves)).with_layout(leaf.layout))


def _infer(computation: Computation, expanding: bool, refined_parameters: bool = True) -> bool:
    changed = False
    stale = set(computation.parameters if refined_parameters else ())  # they may know more than their users do
    for written in computation:
        pending = [(written, 0)]
        while pending:
            instruction, depth = pending.pop()
            op = instruction.op
            if op is ops.parameter:
                continue
            try:
                learned = bool(op.region_attrs) and _infer_regions(instruction, expanding)
                changed |= learned
                if learned or not instruction.shape.is_static or not stale.isdisjoint(instruction.operands):
                    _, shape = op.infer(tuple([x.shape for x in instruction.operands]), instruction.attrs)
                    if _learn(instruction, shape):
                        stale.add(instruction)
                        changed = True
                if expanding and (expansion := _expansion_of(instruction)):
                    require(depth < MAX_NESTING, "the expansion of {} never ends", op.name)
                    made, result = _expand(instruction, expansion)
                    pending += [(new, depth + 1) for new in reversed(made)]
                    stale.add(result)
                    changed = True
            except Error as error:
                if not op.region_attrs:
                    blame(error, instruction.location)
                raise
    return changed


def _learn(instruction: Instruction, shape: Shape) -> bool:
    old = instruction.shape
    if old.without_layout() != shape:
        instruction.shape = _refined(old, shape)
    return instruction.shape != old


def _infer_regions(instruction: Instruction, expanding: bool) -> bool:
    changed = False
    for region, arguments in instruction.calls():
        learned = False
        if instruction.has(CALLS):
            for parameter, argument in zip(region.parameters, arguments):
                learned |= _learn(parameter, argument.shape.without_layout())
        changed |= learned | _infer(region, expanding, learned)
    return changed


def _expansion_of(instruction: Instruction) -> Callable[..., Value] | None:
    op = instruction.op
    is_resizing = op in (ops.set_dimension_size, ops.dynamic_reshape)
    if not is_resizing and (op.kernel is not None or (op is ops.opaque and instruction.attrs["refusal"])):
        return None
    if not all(x.shape.is_static for x in instruction.operands):
        return None
    if is_resizing:
        return _resizing(instruction)
    # JAX writes these expansions, for plain numbers, so they wait until the program is padded.
    waits = op in (deferred.special, deferred.jax_call) and any(is_symbolic(x.shape) for x in instruction.operands)
    return None if waits else op.expand


def _resizing(x: Instruction) -> Callable[..., Value] | None:
    """A `set-dimension-size` or a `dynamic-reshape` as plain ops, if its sizes are known."""
    axes = [x.attrs["dimension"]] if x.op is ops.set_dimension_size else range(len(x.operands) - 1)
    dims = dict(enumerate(x.operands[0].shape.dims)) if x.op is ops.set_dimension_size else {}
    for axis, size in zip(axes, x.operands[1:]):
        bound = x.attrs["bounds"][axis]
        if found := size_values(size):
            dims[axis] = found[0]
        elif name_size := _name_size.get():
            dims[axis] = name_size(size, bound)
        else:
            return None
        deferred.require_within_bound(dims[axis], bound)
    if x.op is ops.dynamic_reshape:
        return lambda operand, *_, **__: ops.reshape(operand, dims=tuple(dims.values()))
    none = (0,) * len(dims)
    high = tuple(new - old for new, old in zip(dims.values(), x.operands[0].shape.dims))
    return lambda operand, *_, **__: ops.pad(operand, np.zeros((), operand.dtype), low=none, high=high, interior=none)


def _expand(instruction: Instruction, expansion: Callable[..., Value]) -> tuple[list[Instruction], Instruction]:
    """Replace an op by its expansion. Gives the new instructions, and the one that has its value."""
    op = instruction.op
    previous = instruction.previous
    with trace_before(instruction) as trace:
        result = trace.lift(expansion(*map(trace.wrap, instruction.operands), **instruction.attrs))
    if not result.shape.is_compatible_with(instruction.shape):
        raise BadShape(f"{op.name} expands to {result.shape}, but its shape rule says {instruction.shape}")
    made = instruction.inserted_since(previous)
    if "sharding" in instruction.annotations and result.op is not ops.parameter:
        result.annotations = {**result.annotations, "sharding": instruction.annotations["sharding"]}
    instruction.replace_with(result)
    instruction.erase()
    return made, result
