"""NumPy-level ops: on known sizes they expand at once, and on others they wait in the graph with a partial shape rule.

HLO's elementwise ops infer through unknown sizes by themselves, so a few of these ops carry all of `mnp`.
Each stands, with its rule, beside the function that uses it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ....ir.core.registry import define, handler
from ....ir.program.trace import Tracer, Value, instruction_of, with_weak_type
from ....ir.support.errors import require
from ....ir.types.shape import Dim, Shape
from .dispatch import traced_or_at_once


def numpy_level(
    name: str, form: str, *attrs: str, shape: Callable[..., Shape]
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Register a function on tracers of known sizes as the expansion of the op `mnp-<name>`.

    What comes back takes tracers of any shape. The result is weak when the first operand is.
    """

    def register(expansion: Callable[..., Value]) -> Callable[..., Value]:
        def expand(*operands: Value, **attributes: Any) -> Value:
            return traced_or_at_once(lambda: expansion(*map(lifted, operands), **attributes))

        target = f"mnp.{name}"
        doc = expansion.__doc__ or ""
        op = define(f"mnp-{name}", form, *attrs, expands=True, shape=shape, target=target, doc=doc)(expand)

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
    return Tracer(trace, trace.lift(value))


@functools.lru_cache(maxsize=4096)
def broadcast_dims(*operands: tuple[Dim, ...] | None) -> Any:
    """NumPy's broadcasting of sizes that may be unknown. An unknown size is 1 or agrees with the others."""
    ranked = [dims for dims in operands if dims is not None]
    result = []
    for axis in range(-max(map(len, ranked), default=0), 0):
        sizes = {dims[axis] for dims in ranked if -axis <= len(dims)} - {1}
        known = sizes - {None}
        require(len(known) <= 1, "the shapes {} do not broadcast together", " and ".join(map(str, ranked)))
        if known:
            result.append(known.pop())
        else:
            result.append(None if sizes else 1)
    return tuple(result) if len(ranked) == len(operands) else None
