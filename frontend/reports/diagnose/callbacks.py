"""Python callbacks that raise, which is how Equinox, Diffrax and Optimistix report a failure from inside a program."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from ....ir.core.graph import Computation, Instruction, walk
from ....ir.program.custom_calls import PYTHON_CALLBACK
from ....ir.support.errors import BadValue
from .tracked import Origins

_JAXS_LOG = logging.getLogger("jax._src.callback")  # which gets a traceback of each failure


class CallbackRaised(BadValue):
    """On its way out of the shadow run, it gathers what led to the call."""

    def __init__(self, call: Instruction, error: Exception) -> None:
        first_paragraph = str(error).strip().partition("\n\n")[0]
        super().__init__(" ".join(first_paragraph.split()) or type(error).__name__, call.location)
        self.origins: Origins = frozenset()  # of the NaNs and infinities that it was given, or that chose its branch
        self.is_inherent = True  # the shadow takes the same branches


@dataclasses.dataclass(frozen=True)
class _GuardedCallback:
    call: Instruction
    kernel: Callable[..., Any]

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        def drop(_: logging.LogRecord) -> bool:
            return False

        _JAXS_LOG.addFilter(drop)
        try:
            return self.kernel(*operands, **attrs)
        except Exception as error:
            raise CallbackRaised(self.call, error) from error
        finally:
            _JAXS_LOG.removeFilter(drop)


def guard_callbacks(entry: Computation) -> None:
    """Have each callback raise `CallbackRaised` in place of its own error."""
    for x in walk(entry):
        if x.op.target == PYTHON_CALLBACK and x.op.kernel is not None:
            x.op = dataclasses.replace(x.op, kernel=_GuardedCallback(x, x.op.kernel))


def unguard_callbacks(entry: Computation) -> None:
    for x in walk(entry):
        if isinstance(x.op.kernel, _GuardedCallback):
            x.op = dataclasses.replace(x.op, kernel=x.op.kernel.kernel)
