"""An op that is called on JAX's values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from ....ir.core.registry import Attrs, Op
from ....ir.module import Module
from ....ir.program.program import Program
from ....ir.program.trace import Trace
from ....ir.types.shape import Shape
from ...graphs.arrays.dispatch import for_jax
from .functions import to_jax


def op_on_jax(op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    """JAX traces a user's expansion, so it can differentiate that. Any other op is a module, which it can only map."""
    arrays = [jax.numpy.asarray(for_jax(x)) for x in operands]
    shapes = tuple(Shape(x.dtype, x.shape) for x in arrays)
    if op.expand is not None and not op.builtin:
        result = op.expand(*arrays, **op.infer(shapes, attrs)[0])
    else:
        with Trace().active() as trace:
            entry = trace.finish(trace(op, list(map(trace.parameter, shapes)), attrs))
        result = to_jax(Module(Program(entry)))(*arrays)
    return result if op.builtin or isinstance(result, tuple) else (result,)  # a user's op unpacks it
