"""What lowerings build with, inside `trace_before`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.core.registry import Op
from ...ir.program.trace import Value, trace_before, trace_region
from ...ir.types.convert import convert
from ...ir.types.dtypes import DType
from ...ir.types.shape import array_shape
from ..cleanup.rewriting import Rule


def on_tracers(build: Callable[..., Value | None]) -> Rule:
    """A rule, from a function of an instruction and its traced operands. It leaves unknown sizes alone."""

    @functools.wraps(build)
    def rule(x: Instruction) -> Instruction | None:
        if not all(y.shape.is_static for y in (x, *x.operands)):
            return None
        with trace_before(x) as trace:
            value = build(x, *map(trace.wrap, x.operands))
            return None if value is None else trace.lift(value)

    return rule


def spread(scalar: Value, dims: Sequence[int]) -> Value:
    return ops.broadcast(scalar, dims=tuple(dims), dimensions=())


def full(number: Any, dtype: DType, dims: Sequence[int]) -> Value:
    return spread(convert(number, dtype), dims)


def like(number: Any, x: Value) -> Value:
    return full(number, x.dtype, x.shape)


def reduced(op: Op, x: Value, initial: Value, *axes: int) -> Value:
    return ops.reduce(x, initial, dimensions=axes, to_apply=trace_region(op, [array_shape(x.dtype)] * 2))
