"""What JAX's own tools say of an executable that calls our code. XLA alone would describe only the stub."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ....ir.support.errors import Unsupported
from ....runtime.xla.callables import XlaCallable
from .executables import Request
from .segments import copy_of

_described: dict[int, tuple[Request, int, int]] = {}  # by an executable's id, with its workspace's and code's bytes


class _Registration:
    """An executable keeps it alive, since it cannot be referred to weakly."""

    def __init__(self, key: int) -> None:
        self._forget = functools.partial(_described.pop, key, None)

    def __del__(self) -> None:
        self._forget()


def describe(executable: Any, request: Request, programs: Sequence[XlaCallable]) -> None:
    _correct(type(executable), type(request.backend))
    workspace = max(code.program.workspace_bytes for code in programs)
    code_bytes = sum(len(part) for code in programs for part in code.program.artifact.objects)
    executable.keep_alive(_Registration(id(executable)))
    twin = request.module.operation.clone(ip=False)  # JAX keeps the executable for as long as the module lives
    _described[id(executable)] = request._replace(module=twin), workspace, code_bytes


def _cost_analysis(executable: Any, _: Callable[[], Any]) -> Any:
    """A program's flops and bytes are its own whoever runs it, so XLA counts them for the program as JAX gave it."""
    request = _described[id(executable)][0]
    return request.compile(copy_of(request.module), request.callbacks).cost_analysis()


def _memory_stats(executable: Any, of_stub: Callable[[], Any]) -> Any:
    _, workspace, code_bytes = _described[id(executable)]
    stats = of_stub()
    stats.temp_size_in_bytes += workspace
    stats.peak_memory_in_bytes += workspace
    stats.generated_code_size_in_bytes += code_bytes
    return stats


def _refuse(*_: Any) -> NoReturn:
    raise Unsupported("only this process can run an executable that calls minormajor's code: use `jax.export`")


def _override(owner: type, name: str, ours: Callable[..., Any], position: int = 0) -> None:
    """`position` is that of the executable among the method's arguments."""
    theirs: Any = getattr(owner, name, None)

    def method(*args: Any) -> Any:
        return ours(args[position], lambda: theirs(*args)) if id(args[position]) in _described else theirs(*args)

    if theirs:
        setattr(owner, name, method)


@functools.cache
def _correct(executable: type, client: type) -> None:
    _override(executable, "cost_analysis", _cost_analysis)
    _override(executable, "get_compiled_memory_stats", _memory_stats)
    _override(executable, "serialize", _refuse)
    _override(client, "serialize_executable", _refuse, position=1)
