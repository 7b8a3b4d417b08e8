"""Where we step between JAX and XLA: JAX has lowered a program, and is about to look in its cache or compile it."""

from __future__ import annotations

import functools
import importlib
import inspect
import time
import warnings
from collections.abc import Callable
from typing import Any

from ....ir.support.collector import collector_paused
from ....ir.support.errors import Error, Unsupported, user_location
from ..bridge.lowerings import lower_for_the_switch
from ..bridge.mlir_api import recent_context
from ..real_xla import wants_real_xla
from . import log
from .segments import MARK, functions_of
from .state import switch

_COMPILER = "jax._src.compiler"
_LOWERING = "jax._src.interpreters.mlir"


_warned: dict[Any, Any] = {}  # so that Python's default filter shows each message once


def _refuse(name: str, error: Exception) -> str:
    """A fault of ours must not stop a program that JAX can run, unless the user has asked for that."""
    cause = error.cause if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    location = error.location if isinstance(error, Error) else user_location()
    if switch.is_strict:
        raise _Refusal(f"minormajor cannot compile {name}: {cause}", location) from error
    message = Error(f"minormajor cannot compile {name}, so XLA runs it: {cause}", location)
    warnings.warn_explicit(str(message), UserWarning, location.file, location.line, registry=_warned)
    return cause


class _Refusal(Unsupported):
    pass


@functools.cache
def install() -> None:
    """Until the switch is on, only programs with a marked function are touched."""
    try:
        compiler = importlib.import_module(_COMPILER)
        theirs = compiler.compile_or_get_cached
        from . import programs  # which loads LLVM
    except (ImportError, AttributeError, OSError) as error:
        _refuse("any program here", error)
        return
    lower_for_the_switch()
    _share_contexts()
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def compile_or_get_cached(*args: Any, **kwargs: Any) -> Any:
        return _compile(programs, signature.bind(*args, **kwargs).arguments, lambda: theirs(*args, **kwargs))

    compiler.compile_or_get_cached = compile_or_get_cached  # pyright: ignore[reportAttributeAccessIssue]


def _share_contexts() -> None:
    """JAX 0.10 makes one for each program, and later releases for every ten."""
    lowering: Any = importlib.import_module(_LOWERING)
    fresh = lowering.make_ir_context
    lowering.make_ir_context = lambda: recent_context() if switch.is_on else fresh()


@collector_paused()  # JAX has made so many objects that one full collection takes as long as many small programs
def _compile(programs: Any, given: dict[str, Any], on_xla: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    name = "a program"
    executable = None
    runner = log.XLA
    reason = ""
    try:
        module = given["computation"]
        if wants_real_xla() or not (switch.is_on or any(name.startswith(MARK) for name in functions_of(module))):
            name = None
        else:
            backend = given["backend"]
            settings = (given[key] for key in ("executable_devices", "compile_options", "host_callbacks"))
            request = programs.Request(backend, module, *settings)
            name = request.name
            reason = f"it is for a {backend.platform.upper()}"
            if backend.platform == "cpu":
                executable, runner, reason = programs.take_over(request, switch.is_on, functools.partial(_refuse, name))
    except (_Refusal, Warning):
        raise
    except Exception as error:
        executable = on_xla()  # first, since the user's own mistake is XLA's to report
        reason = _refuse(name, error)
    executable = executable or on_xla()
    if name:
        log.compilations.append(log.CompileRecord(name, runner, reason, time.perf_counter() - start))
    return executable
