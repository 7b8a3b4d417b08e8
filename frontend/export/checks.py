"""The steps that native code leaves to Python. In a library, a run-time check is a status; the rest are refused."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from ...ir import ops
from ...ir.core.graph import Instruction
from ...ir.ops.linalg import BAD_SPARSE_INDICES, csr_product
from ...ir.plan.steps import Plan
from ...ir.program.custom_calls import PYTHON_CALLBACK
from ...ir.support.errors import Unsupported
from ...runtime.native.lowerings import lowering_for

_REFUSALS = {csr_product: BAD_SPARSE_INDICES}  # of the ops whose native code may refuse its operands' values
# `equinox.error_if` calls the first of these, and the second on a device that ignores exceptions.
_EQUINOX_CALLBACKS = {("equinox._errors", "raises"), ("equinox._errors", "tpu_msg")}
_MOST_WRAPPERS = 8  # around a user's callback, of JAX's and ours


def checks_in(plan: Plan) -> dict[int, list[str]]:
    """The messages of each step that can fail, by its number. Among several, the step's last operand picks one."""
    checks = {}
    for step in plan.entry.all_steps():
        x = step.instruction
        if x.op in _REFUSALS:
            checks[step.number] = [_REFUSALS[x.op]]
        elif not step.blocks and lowering_for(x) is None:
            messages = _equinox_messages(x.op.kernel) if x.op.target == PYTHON_CALLBACK else None
            if not messages:
                raise Unsupported(_why_not(x), x.location)
            checks[step.number] = messages
    return checks


def _why_not(x: Instruction) -> str:
    if x.op is ops.elided_constant:
        return "the text leaves out this constant's values, so it cannot be exported"
    what = "this callback" if x.op.target == PYTHON_CALLBACK else f"this {x.op.name}"
    return f"{what} needs Python, so it cannot be exported"


def _equinox_messages(kernel: Any) -> list[str] | None:
    """They lie in the closure of Equinox's function, which lies in JAX's wrappers."""
    layer = [kernel]
    for _ in range(_MOST_WRAPPERS):
        for function in filter(inspect.isfunction, layer):
            if (function.__module__, function.__name__) in _EQUINOX_CALLBACKS:
                return list(map(str, inspect.getclosurevars(function).nonlocals["msgs"]))
        layer = [inner for outer in layer for inner in _wrapped_by(outer) if callable(inner)]
    return None


def _wrapped_by(function: Any) -> list[Any]:
    """The search stops at a user's own function, which may do anything with what it holds."""
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if not inspect.isfunction(function):
        return [getattr(function, field, None) for field in ("function", "callback_func")]
    is_jaxs = str(function.__module__).startswith("jax.")
    return list(inspect.getclosurevars(function).nonlocals.values()) if is_jaxs else []
